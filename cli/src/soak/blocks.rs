//! A rank's use of its pool: it fills, checks, and overwrites whatever comes back at once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvferry::{Filled, Lease, Lifetime, Pool, Result};

use super::content::Content;
use super::fleet::Plant;
use super::owners::SharedOwners;
use super::talk::Reply;

/// How long a receive's released blocks are watched for late writes.
const WATCH: Duration = Duration::from_millis(40);

pub type Tables = Vec<Vec<Option<u32>>>;

pub struct Blocks {
    pub pool: Pool,
    /// How many bytes were wrong, and where.
    pub wrong: Vec<(u64, String)>,
    watched: VecDeque<(Instant, Content, Lease)>,
    owners: SharedOwners,
    plant: Option<Plant>,
}

impl Blocks {
    pub fn new(pool: Pool, plant: Option<Plant>) -> Self {
        Self {
            pool,
            wrong: Vec::new(),
            watched: VecDeque::new(),
            owners: Default::default(),
            plant,
        }
    }

    /// How many leases are under watch or have an owner.
    pub fn pending(&self) -> u64 {
        let owners = self.owners.lock();
        (self.watched.len() + owners.dropped.len()) as u64 + owners.alive
    }

    pub fn allocate(&mut self, content: Content) -> Result<Lease> {
        loop {
            let lease = self.owners.take(|| self.take_free(content));
            if lease.is_ok() || !(self.end_watch(None)? || self.free_owned()) {
                return lease;
            }
        }
    }

    fn take_free(&self, content: Content) -> Result<Lease> {
        let lease = self.pool.allocate_after(content.cached, content.tokens)?;
        if !content.is_prefix {
            return Ok(lease);
        }
        let mut tables = lease.tables().to_vec();
        drop(lease);
        for (table, group) in tables.iter_mut().zip(self.pool.layout().groups()) {
            if matches!(group.lifetime, Lifetime::Recurrent | Lifetime::Window { .. }) {
                table.fill(None);
            }
        }
        self.pool.claim(content.tokens, tables)
    }

    /// Frees, unwatched, the blocks that one dropped owner has taken. Says if there were any.
    fn free_owned(&self) -> bool {
        self.owners.lock().dropped.pop_if(|(_, lease)| lease.is_ok()).is_some()
    }

    pub fn add_owner(&self, content: Content, lease: Lease) -> Lease {
        let owner = self.owners.owner(&self.pool, content, &lease);
        if self.plant == Some(Plant::EarlyOwner) { lease } else { lease.with_owner(owner) }
    }

    pub fn fill(&mut self, content: Content) -> Result<Lease> {
        let mut lease = self.allocate(content)?;
        content.write(self.pool.layout(), &mut lease)?;
        self.spoil(Plant::WrongByte, content, &mut lease)?;
        Ok(lease)
    }

    fn spoil(&self, plant: Plant, content: Content, lease: &mut Lease) -> Result<()> {
        if self.plant != Some(plant) {
            return Ok(());
        }
        let (layout, buffer) = (self.pool.layout(), &self.pool.layout().buffers()[0]);
        let mut values = content.values(layout, buffer).to_vec();
        *values.last_mut().expect("a request has a token") ^= 1;
        lease.write(buffer.layer, buffer.role, &values)
    }

    pub fn check(&mut self, content: Content, blocks: &Filled) -> Result<()> {
        let what = || format!("request {} completed with wrong bytes", content.seed);
        let wrong = content.count_wrong(self.pool.layout(), blocks)?;
        self.wrong.extend((wrong > 0).then(|| (wrong, what())));
        Ok(())
    }

    /// Takes released blocks again and overwrites them, so that a straggling reader gets garbage
    /// and, if they are to be watched, a straggling writer leaves a trace.
    pub fn reuse(&mut self, content: Content, tables: Tables, watch: bool) -> Result<()> {
        // The blocks may be in quarantine, with their owner, or in a new request already.
        let lease = self.owners.take(|| self.pool.claim(content.tokens, tables));
        lease.map_or(Ok(()), |lease| self.overwrite(content, lease, watch))
    }

    /// Does the same with the blocks that dropped owners have taken.
    pub fn reuse_owned(&mut self, reply: &mut Reply) -> Result<()> {
        let dropped = std::mem::take(&mut self.owners.lock().dropped);
        for (content, lease) in dropped {
            match lease {
                Ok(lease) => {
                    reply.owners += 1;
                    self.overwrite(content, lease, true)?;
                }
                Err(why) => {
                    reply.violations.push(format!("{content:?} lost its owner early: {why}"));
                }
            }
        }
        Ok(())
    }

    fn overwrite(&mut self, content: Content, mut lease: Lease, watch: bool) -> Result<()> {
        content.scribble().write(self.pool.layout(), &mut lease)?;
        if self.plant.take_if(|plant| *plant == Plant::Leak).is_some() {
            std::mem::forget(lease);
        } else if watch {
            self.spoil(Plant::LateWrite, content.scribble(), &mut lease)?;
            self.watched.push_back((Instant::now() + WATCH, content, lease));
        }
        Ok(())
    }

    /// Checks and frees the blocks watched longest, if they are due by then. Says if it did.
    pub fn end_watch(&mut self, by: Option<Instant>) -> Result<bool> {
        let due = self.watched.pop_front_if(|(end, ..)| by.is_none_or(|by| *end <= by));
        let Some((_, content, lease)) = due else { return Ok(false) };
        let what = || format!("request {} wrote to blocks after releasing them", content.seed);
        let wrong = content.scribble().count_wrong(self.pool.layout(), &lease.into_filled())?;
        self.wrong.extend((wrong > 0).then(|| (wrong, what())));
        Ok(true)
    }
}
