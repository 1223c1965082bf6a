//! A rank's use of its pool: it fills, checks, and overwrites whatever comes back at once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvferry::{Filled, Lease, Pool, Result};

use super::content::Content;
use super::fleet::Plant;

/// How long a receive's released blocks are watched for late writes.
const WATCH: Duration = Duration::from_millis(40);

pub type Tables = Vec<Vec<Option<u32>>>;

pub struct Blocks {
    pub pool: Pool,
    /// How many bytes were wrong, and where.
    pub wrong: Vec<(u64, String)>,
    watched: VecDeque<(Instant, Content, Lease)>,
    plant: Option<Plant>,
}

impl Blocks {
    pub fn new(pool: Pool, plant: Option<Plant>) -> Self {
        Self { pool, wrong: Vec::new(), watched: VecDeque::new(), plant }
    }

    pub fn watching(&self) -> u64 {
        self.watched.len() as u64
    }

    pub fn allocate(&mut self, content: Content) -> Result<Lease> {
        loop {
            let lease = self.pool.allocate_after(content.cached, content.tokens);
            if lease.is_ok() || !self.end_watch(None)? {
                return lease;
            }
        }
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
        let mut values = content.values(layout, buffer).0.to_vec();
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
        // Blocks are in quarantine, or a dropped handle's have gone to a new request.
        let Ok(mut lease) = self.pool.claim(content.tokens, tables) else { return Ok(()) };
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
