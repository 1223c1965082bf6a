//! Owners that ride on leases, and take the blocks again the moment that they are dropped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use kvferry::{Lease, Pool, Result};

use super::blocks::Tables;
use super::content::Content;

#[derive(Default)]
pub struct Owners {
    /// Each block, by group, that has an owner and that this rank has not taken since.
    owned: HashMap<(usize, u32), u64>,
    made: u64,
    pub alive: u64,
    /// For each owner that was dropped, its blocks, or why they were not free.
    pub dropped: Vec<(Content, Result<Lease>)>,
}

/// The library may drop an owner on any thread.
#[derive(Clone, Default)]
pub struct SharedOwners(Arc<Mutex<Owners>>);

pub struct Owner {
    number: u64,
    content: Content,
    tables: Tables,
    pool: Pool,
    owners: SharedOwners,
}

fn blocks_of(tables: &[Vec<Option<u32>>]) -> impl Iterator<Item = (usize, u32)> {
    let groups = tables.iter().enumerate();
    groups.flat_map(|(group, table)| table.iter().flatten().map(move |&block| (group, block)))
}

impl SharedOwners {
    pub fn lock(&self) -> MutexGuard<'_, Owners> {
        self.0.lock().expect("no holder of the lock panics")
    }

    /// Every lease is taken through this, since blocks are free just before their owner is dropped.
    pub fn take(&self, take: impl FnOnce() -> Result<Lease>) -> Result<Lease> {
        let mut owners = self.lock();
        let lease = take()?;
        for block in blocks_of(lease.tables()) {
            owners.owned.remove(&block);
        }
        Ok(lease)
    }

    pub fn owner(&self, pool: &Pool, content: Content, lease: &Lease) -> Owner {
        let mut owners = self.lock();
        let (number, tables) = (owners.made, lease.tables().to_vec());
        (owners.made, owners.alive) = (number + 1, owners.alive + 1);
        owners.owned.extend(blocks_of(&tables).map(|block| (block, number)));
        Owner { number, content, tables, pool: pool.clone(), owners: self.clone() }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let mut owners = self.owners.lock();
        owners.alive -= 1;
        if blocks_of(&self.tables).all(|block| owners.owned.get(&block) == Some(&self.number)) {
            let lease = self.pool.claim(self.content.tokens, self.tables.clone());
            owners.dropped.push((self.content, lease));
        }
    }
}
