//! A rank's cache memory, and the account of who holds each block.

mod access;
mod block_set;
mod lease;
mod ledger;
mod region;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use block_set::BlockSet;
pub use lease::{Filled, Lease};
use ledger::{Access, Ledger};
pub use region::{Memory, Region};

use crate::Result;
use crate::backend::cuda::Device;
use crate::error::{ensure, error};
use crate::layout::{Layout, check_tokens};

#[derive(Debug)]
struct Inner {
    layout: Arc<Layout>,
    regions: Vec<Region>,
    ledger: Mutex<Ledger>,
}

/// A paged KV cache. Clones share it.
///
/// Blocks come from kvferry's own allocator, through [`allocate`](Self::allocate), or from the
/// engine's, through [`claim`](Self::claim) and [`share`](Self::share). Either way, a block that
/// may be written has one holder.
///
/// ```
/// use kvferry::{Cause, Element, Geometry, Memory, Paging, Pool, Shard};
///
/// let layout = Geometry::mla(2, 576, Element::Bf16).layout(Shard::WHOLE, Paging::new(8, 16))?;
/// let pool = Pool::new(layout, Memory::Host)?;
///
/// let lease = pool.claim(20, vec![vec![Some(5), Some(2)]])?; // 20 tokens in blocks 5 and 2
/// assert_eq!(pool.share(16, vec![vec![Some(5)]]).unwrap_err().cause(), Cause::BlockInUse);
/// drop(lease);
/// assert_eq!(pool.usage().held, 0);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pool(Arc<Inner>);

/// How many of a pool's blocks are held, over all its groups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// All blocks.
    pub blocks: u64,
    /// Blocks held by a lease, a request or the quarantine.
    pub held: u64,
}

impl Pool {
    /// Allocates zeroed memory for a layout.
    ///
    /// # Errors
    /// Those of [`Region::allocate`] and [`from_regions`](Self::from_regions).
    pub fn new(layout: Layout, memory: Memory) -> Result<Self> {
        let sizes = layout.region_sizes().into_iter();
        let regions = sizes.map(|bytes| Region::allocate(memory, bytes.max(1)));
        Self::from_regions(layout, regions.collect::<Result<_>>()?)
    }

    /// Lays a layout over existing memory, which is all on the host or all on one GPU.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if regions are missing, too small, mixed or
    /// overlapping, or if two values of the layout share a byte.
    pub fn from_regions(layout: Layout, regions: Vec<Region>) -> Result<Self> {
        let sizes = layout.region_sizes();
        let (have, need) = (regions.len(), sizes.len());
        ensure!(have == need, InvalidInput, "{have} regions for a layout that has {need}");
        for (index, (region, need)) in regions.iter().zip(sizes).enumerate() {
            let have = region.bytes();
            ensure!(have >= need, InvalidInput, "region {index} has {have} bytes and needs {need}");
            let same = region.memory() == regions[0].memory();
            ensure!(same, InvalidInput, "regions 0 and {index} are in different kinds of memory");
            if let Some(other) = regions[..index].iter().position(|other| other.overlaps(region)) {
                return Err(error!(InvalidInput, "regions {other} and {index} overlap"));
            }
        }
        layout.check_disjoint()?;
        let ledger = Mutex::new(Ledger::new(layout.groups()));
        Ok(Self(Arc::new(Inner { layout: Arc::new(layout), regions, ledger })))
    }

    /// Where each value lies.
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The memory, for an engine's own kernels.
    pub fn regions(&self) -> &[Region] {
        &self.0.regions
    }

    /// How many blocks are held.
    pub fn usage(&self) -> Usage {
        self.ledger().usage()
    }

    /// Takes free blocks for a request of `tokens` tokens.
    ///
    /// # Errors
    /// [`OutOfBlocks`](crate::Cause::OutOfBlocks), or [`InvalidInput`](crate::Cause::InvalidInput)
    /// for no tokens or too many. It then takes no block.
    pub fn allocate(&self, tokens: u32) -> Result<Lease> {
        self.allocate_after(0, tokens)
    }

    /// Takes free blocks for a request whose first `cached` tokens this rank already has.
    ///
    /// # Errors
    /// Those of [`allocate`](Self::allocate), and [`InvalidInput`](crate::Cause::InvalidInput) if
    /// `cached` exceeds `tokens`.
    pub fn allocate_after(&self, cached: u32, tokens: u32) -> Result<Lease> {
        check_tokens(tokens)?;
        ensure!(cached <= tokens, InvalidInput, "{cached} cached tokens of {tokens}");
        let tables = self.ledger().allocate(self.layout().groups(), cached, tokens, &Vec::new())?;
        Ok(Lease(BlockSet::new(self, tokens, tables)))
    }

    /// Takes blocks that the engine has chosen, to be written.
    ///
    /// `tables` has, for each group, an entry for each of its [positions](crate::Group::positions).
    /// `None` says that this rank does not want that block.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if the tables do not fit the layout, and
    /// [`BlockInUse`](crate::Cause::BlockInUse) if a block is held. It then takes no block.
    pub fn claim(&self, tokens: u32, tables: Vec<Vec<Option<u32>>>) -> Result<Lease> {
        self.acquire(tokens, tables, Access::Write).map(Lease)
    }

    /// Takes blocks that the engine has filled, to be sent. Other sends may hold them too.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if the tables do not fit the layout, and
    /// [`BlockInUse`](crate::Cause::BlockInUse) if a block may be written. It then takes no block.
    pub fn share(&self, tokens: u32, tables: Vec<Vec<Option<u32>>>) -> Result<Filled> {
        self.acquire(tokens, tables, Access::Read).map(Filled)
    }

    /// A copy of a region's raw bytes. Refused while any block may be written.
    pub fn dump(&self, region: usize) -> Result<Vec<u8>> {
        let found = self.regions().get(region);
        let found = found.ok_or_else(|| error!(InvalidInput, "no region {region}"))?;
        let ledger = self.ledger();
        ensure!(!ledger.has_writers(), BlockInUse, "a block of the pool may be being written");
        // SAFETY: no block has a writer, and the ledger stays locked so that none can get one.
        unsafe { found.to_vec() }
    }

    fn acquire(
        &self,
        tokens: u32,
        tables: crate::proto::Tables,
        access: Access,
    ) -> Result<Arc<BlockSet>> {
        self.layout().check_tables(tokens, &tables)?;
        self.ledger().acquire(&tables, access)?;
        Ok(BlockSet::new(self, tokens, tables))
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn shared_layout(&self) -> Arc<Layout> {
        self.0.layout.clone()
    }

    pub(crate) fn device(&self) -> Option<&Arc<Device>> {
        self.regions()[0].device()
    }

    pub(crate) fn bases(&self) -> Vec<u64> {
        self.regions().iter().map(|region| region.address() as u64).collect()
    }
}
