//! One request's blocks, and whatever must live as long as they are in use.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use super::{Filled, Pool};
use crate::Result;
use crate::error::ensure;
use crate::proto::Tables;

/// One request's blocks, entered in the pool's ledger until this is dropped.
pub(crate) struct BlockSet {
    pub pool: Pool,
    pub tokens: u32,
    pub tables: Arc<Tables>,
    /// If this is a union, the sets that it is made of. They are in the ledger in its place.
    parts: Vec<Arc<BlockSet>>,
    /// The engine's owners of the blocks. They are dropped after the ledger has let go.
    owners: Mutex<Vec<Box<dyn Send>>>,
}

impl BlockSet {
    pub(super) fn new(pool: &Pool, tokens: u32, tables: Tables) -> Arc<Self> {
        let (parts, owners) = Default::default();
        Arc::new(Self { pool: pool.clone(), tokens, tables: Arc::new(tables), parts, owners })
    }

    /// Each block, with its group.
    pub fn blocks(&self) -> impl Iterator<Item = (u32, u32)> {
        let groups = (0..).zip(self.tables.iter());
        groups.flat_map(|(group, table)| table.iter().flatten().map(move |&block| (group, block)))
    }

    pub fn check_pool(&self, pool: &Pool) -> Result<()> {
        ensure!(self.pool.is(pool), InvalidInput, "the blocks belong to another pool");
        Ok(())
    }

    pub(super) fn is_union(&self) -> bool {
        !self.parts.is_empty()
    }

    pub(super) fn add_owner(&self, owner: Box<dyn Send>) {
        self.owners.lock().unwrap_or_else(PoisonError::into_inner).push(owner);
    }

    /// A set with the blocks of both. They may name the same block at a position, but not two.
    pub fn union(self: &Arc<Self>, more: &Arc<Self>) -> Result<Arc<Self>> {
        more.check_pool(&self.pool)?;
        let (have, need) = (more.tokens, self.tokens);
        ensure!(have <= need, InvalidInput, "blocks for {have} tokens, in a request of {need}");
        let mut tables = Tables::clone(&self.tables);
        for (group, (table, added)) in tables.iter_mut().zip(more.tables.iter()).enumerate() {
            for (position, (entry, &added)) in table.iter_mut().zip(added).enumerate() {
                if let (Some(old), Some(new)) = (*entry, added) {
                    ensure!(
                        old == new,
                        InvalidInput,
                        "group {group} has block {old} at position {position}, and cannot take {new}"
                    );
                }
                *entry = entry.or(added);
            }
        }
        // A union that nobody else has gives way to its parts, so that a long stream does not nest.
        let ownerless = self.owners.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
        let gives_way = self.is_union() && Arc::strong_count(self) == 1 && ownerless;
        let own = if gives_way { &self.parts[..] } else { std::slice::from_ref(self) };
        let parts = own.iter().chain([more]);
        let (pool, tables, parts) = (self.pool.clone(), Arc::new(tables), parts.cloned().collect());
        Ok(Arc::new(Self { pool, tokens: need, tables, parts, owners: Mutex::default() }))
    }

    /// Gives up the right to write. Nothing may use that right afterwards.
    pub fn into_filled(self: Arc<Self>) -> Filled {
        self.pool.ledger().freeze(&self.tables);
        Filled(self)
    }

    /// Drops a reference, but leaves in `owners` those that this frees, and the pool, which has the
    /// owners of its regions. Their destructors are the engine's code.
    pub fn release(self: Arc<Self>, owners: &mut Vec<Box<dyn Send>>) {
        if let Some(mut set) = Arc::into_inner(self) {
            owners.append(set.owners.get_mut().unwrap_or_else(PoisonError::into_inner));
            owners.push(Box::new(set.pool.clone()));
            if set.is_union() {
                // With its parts gone it would look like a set that is in the ledger.
                set.tables = Arc::default();
                set.parts.drain(..).for_each(|part| part.release(owners));
            }
        }
    }
}

impl Drop for BlockSet {
    fn drop(&mut self) {
        if !self.is_union() {
            self.pool.ledger().release(&self.tables);
        }
    }
}

impl fmt::Debug for BlockSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens in {} blocks", self.tokens, self.blocks().count())
    }
}
