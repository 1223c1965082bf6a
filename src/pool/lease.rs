//! Blocks in a caller's hands.

use std::fmt;
use std::sync::Arc;

use super::Pool;
use crate::proto::Tables;
use crate::{Result, Role};

/// One request's blocks, entered in the pool's ledger until this is dropped.
pub(crate) struct BlockSet {
    pub pool: Pool,
    pub tokens: u32,
    pub tables: Arc<Tables>,
}

impl BlockSet {
    pub(super) fn new(pool: &Pool, tokens: u32, tables: Tables) -> Arc<Self> {
        Arc::new(Self { pool: pool.clone(), tokens, tables: Arc::new(tables) })
    }

    /// Each block, with its group.
    pub fn blocks(&self) -> impl Iterator<Item = (u32, u32)> {
        let groups = (0..).zip(self.tables.iter());
        groups.flat_map(|(group, table)| table.iter().flatten().map(move |&block| (group, block)))
    }

    /// Gives up the right to write. Nothing may use that right afterwards.
    pub fn into_filled(self: Arc<Self>) -> Filled {
        self.pool.ledger().freeze(&self.tables);
        Filled(self)
    }
}

impl Drop for BlockSet {
    fn drop(&mut self) {
        self.pool.ledger().release(&self.tables);
    }
}

impl fmt::Debug for BlockSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens in {} blocks", self.tokens, self.blocks().count())
    }
}

/// Blocks that one holder may write, and that hold nothing to read yet. Dropping it frees them.
#[derive(Debug)]
pub struct Lease(pub(crate) Arc<BlockSet>);

impl Lease {
    /// The request's length.
    pub fn tokens(&self) -> u32 {
        self.0.tokens
    }

    /// For each layer group, the block at each position.
    pub fn tables(&self) -> &[Vec<Option<u32>>] {
        &self.0.tables
    }

    /// Writes one buffer from a dense `[this rank's heads, tokens, head_dim]` array on the host.
    /// Recurrent state has one token. Tokens that this rank does not keep are skipped.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if this rank has no such buffer or `values` has
    /// another size, and [`Backend`](crate::Cause::Backend) if the GPU fails.
    pub fn write(&mut self, layer: u32, role: Role, values: &[u8]) -> Result<()> {
        // SAFETY: a lease is its blocks' only holder, and it is borrowed alone.
        unsafe { self.0.write(layer, role, None, values) }
    }

    /// Declares the blocks written, so that they can be read and shared.
    pub fn into_filled(self) -> Filled {
        self.0.into_filled()
    }
}

/// Blocks with valid data, which nothing may write. Clones share them; the last frees them.
#[derive(Clone, Debug)]
pub struct Filled(pub(crate) Arc<BlockSet>);

impl Filled {
    /// The request's length.
    pub fn tokens(&self) -> u32 {
        self.0.tokens
    }

    /// For each layer group, the block at each position.
    pub fn tables(&self) -> &[Vec<Option<u32>>] {
        &self.0.tables
    }

    /// Reads one buffer as [`Lease::write`] takes it. Tokens that this rank does not keep are zeros.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if this rank has no such buffer, and
    /// [`Backend`](crate::Cause::Backend) if the GPU fails.
    pub fn read(&self, layer: u32, role: Role) -> Result<Vec<u8>> {
        // SAFETY: the ledger gives filled blocks no writer.
        unsafe { self.0.read(layer, role) }
    }
}
