//! Blocks in a caller's hands.

use std::ops::Range;
use std::sync::Arc;

use super::BlockSet;
use super::ledger::Access;
use crate::error::{ensure, error};
use crate::layout::check_tokens;
use crate::proto::Tables;
use crate::{Result, Role};

/// The entries of `tables` that `other` does not have at the same position.
fn not_in(tables: &Tables, other: &Tables) -> Tables {
    let only = |(table, other): (&Vec<Option<u32>>, &Vec<Option<u32>>)| {
        let entries = table.iter().enumerate();
        entries.map(|(at, entry)| entry.filter(|_| other.get(at) != Some(entry))).collect()
    };
    tables.iter().zip(other).map(only).collect()
}

/// Blocks that one holder may write. Dropping it frees them.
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
    /// Recurrent state has one token, and a compressed or opaque cache has its
    /// [entries](crate::Layout::entries) in place of tokens. Tokens that this rank does not keep are skipped.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if this rank has no such buffer or `values` has
    /// another size, and [`Backend`](crate::Cause::Backend) if the GPU fails.
    pub fn write(&mut self, layer: u32, role: Role, values: &[u8]) -> Result<()> {
        // SAFETY: a lease is its blocks' only holder, and it is borrowed alone.
        unsafe { self.0.write(layer, role, None, values) }
    }

    /// As [`write`](Self::write), for some of the request's tokens. The array has only those.
    pub fn write_tokens(
        &mut self,
        layer: u32,
        role: Role,
        tokens: Range<u32>,
        values: &[u8],
    ) -> Result<()> {
        // SAFETY: a lease is its blocks' only holder, and it is borrowed alone.
        unsafe { self.0.write(layer, role, Some(tokens), values) }
    }

    /// Ties the engine's owner of the blocks to them, such as a guard from its allocator.
    ///
    /// The owner is dropped once the blocks are free: no lease, [`Filled`] or request has them, and no
    /// copy can touch them. That holds when a handle or its future is dropped, and through
    /// quarantine. The drop may run on any thread, kvferry's own included, so it should be brief.
    ///
    /// ```
    #[doc = include_str!("../api/two_ranks.txt")]
    /// let guard = std::sync::Arc::new(()); // stands for the engine's reference count
    /// let lease = decode.pool().claim(20, vec![vec![Some(5), Some(2)]])?.with_owner(guard.clone());
    /// assert_eq!(std::sync::Arc::strong_count(&guard), 2);
    /// drop(lease);
    /// assert_eq!(std::sync::Arc::strong_count(&guard), 1);
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    #[must_use]
    pub fn with_owner(self, owner: impl Send + 'static) -> Self {
        self.0.add_owner(Box::new(owner));
        self
    }

    /// Lengthens the request to `tokens`, with free blocks from the pool, as decode does.
    ///
    /// # Errors
    /// Those of [`Pool::allocate`](crate::Pool::allocate), and
    /// [`InvalidInput`](crate::Cause::InvalidInput) for fewer tokens. The lease is then unchanged.
    pub fn allocate_more(&mut self, tokens: u32) -> Result<()> {
        let set = self.lengthened_to(tokens)?;
        let groups = set.pool.layout().groups();
        let tables = set.pool.ledger().allocate(groups, set.tokens, tokens, &set.tables)?;
        (set.tokens, set.tables) = (tokens, Arc::new(tables));
        Ok(())
    }

    /// Lengthens the request to `tokens`, with blocks that the engine has chosen. `tables` are the
    /// whole request's; blocks that they no longer list are freed.
    ///
    /// # Errors
    /// Those of [`Pool::claim`](crate::Pool::claim), and
    /// [`InvalidInput`](crate::Cause::InvalidInput) for fewer tokens. The lease is then unchanged.
    pub fn claim_more(&mut self, tokens: u32, tables: Vec<Vec<Option<u32>>>) -> Result<()> {
        let set = self.lengthened_to(tokens)?;
        set.pool.layout().check_tables(tokens, &tables)?;
        let mut ledger = set.pool.ledger();
        ledger.acquire(&not_in(&tables, &set.tables), Access::Write)?;
        ledger.release(&not_in(&set.tables, &tables));
        (set.tokens, set.tables) = (tokens, Arc::new(tables));
        Ok(())
    }

    fn lengthened_to(&mut self, tokens: u32) -> Result<&mut BlockSet> {
        check_tokens(tokens)?;
        let have = self.0.tokens;
        ensure!(have <= tokens, InvalidInput, "a lease of {have} tokens cannot shrink to {tokens}");
        Arc::get_mut(&mut self.0).ok_or_else(|| error!(BlockInUse, "the lease has another holder"))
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

    /// As [`Lease::with_owner`]. The owner is dropped with the last clone.
    #[must_use]
    pub fn with_owner(self, owner: impl Send + 'static) -> Self {
        self.0.add_owner(Box::new(owner));
        self
    }

    /// Makes the blocks writable again, with their contents and owners, so that decode can append to
    /// what it has received and send the longer cache on.
    ///
    /// # Errors
    /// It hands itself back if a clone, a send or another [`share`](crate::Pool::share) has any of the
    /// blocks, or if a stream [added](crate::Streaming::add_blocks) to them.
    ///
    /// ```
    #[doc = include_str!("../api/two_ranks.txt")]
    /// # let sending = ctx.respond_and_send_async(SendRequest::new(7, ctx.pool().allocate(100)?))?;
    /// # let request = ReceiveRequest::new(sending.ticket().clone(), decode.pool().allocate(100)?);
    /// let received = decode.request_and_receive_sync(request)?;
    /// let mut lease = received.into_blocks().try_into_lease().expect("nothing else has them");
    /// lease.allocate_more(130)?;
    /// lease.write_tokens(0, Role::Key, 100..130, &vec![1; 4 * 30 * 64 * 2])?;
    /// let next_turn = decode.respond_and_send_async(SendRequest::new(8, lease))?;
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    pub fn try_into_lease(mut self) -> Result<Lease, Self> {
        let alone = Arc::get_mut(&mut self.0).is_some_and(|set| !set.is_union());
        if alone && self.0.pool.ledger().thaw(&self.0.tables) {
            Ok(Lease(self.0))
        } else {
            Err(self)
        }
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
