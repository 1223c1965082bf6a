//! What a back end must do to be set up, and what it may use for that.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Poll, Waker};

use mio::Registry;

use crate::backend::staging::Arena;
use crate::backend::tcp::Connection;
use crate::backend::tcp::data::Lobby;
use crate::backend::{Backend, Carrier, Chores, Mapping, Path, Pending};
use crate::error::error;
use crate::{Config, Layout, Pool, Result, Side};

/// The most pinned host memory that one side of a device pool stages in.
const MOST_PINNED: u64 = 64 << 20;

/// One back end on one rank. What may block goes to its [chores](Resources::chores), and a want of
/// descriptors or memory is `busy`.
pub trait Provider {
    /// Says what it would run on here, or why it cannot be used.
    fn probe(&self) -> Result<String>;

    /// Whether `start` loads a library, which only a rank that uses it should pay for.
    fn loads_library(&self) -> bool {
        false
    }

    /// Fails if it cannot serve this rank's pool. It is called before the driver's first turn, or
    /// never, and may block.
    fn start(&mut self, resources: &Resources) -> Result<()>;

    /// Whether this machine has hardware for it, so that doing without it deserves a warning.
    fn is_expected(&self) -> bool {
        false
    }

    /// Makes this rank's half of one link.
    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half>;

    /// Its descriptor has become readable.
    fn notice(&self) {}

    /// Does a bounded amount of the work that its links share. Returns whether there was any.
    fn progress(&self) -> bool {
        false
    }

    /// The driver is about to sleep. Returns false if it should call `progress` again instead.
    fn arm(&self) -> bool {
        true
    }
}

/// The link that a back end is prepared for.
pub struct LinkEnd {
    pub id: u64,
    pub side: Side,
    pub peer: SocketAddr,
    pub version: u16,
    pub connection: Connection,
}

/// One end of a back end that has not met the other yet.
pub struct Half {
    /// What the peer needs to reach this end.
    pub connect_info: Vec<u8>,
    pub join: Join,
}

/// Maps ctx's regions, given its connect info and layout. It may block.
pub type Import = Box<dyn FnOnce(&[u8], &Layout) -> Result<Box<dyn Mapping>> + Send>;

/// Fails if what gen has mapped is ctx's pool no more.
pub type ExportCheck = Box<dyn Fn() -> Result<()> + Send>;

/// Connects to the peer, given its connect info.
pub type Connect = Box<dyn FnOnce(Vec<u8>) -> Pending<Connected>>;

/// How a half is joined to the peer's.
pub enum Join {
    Mapped {
        /// Only gen calls it.
        import: Import,
        /// The size that copies are cut to.
        tile_bytes: u64,
        description: &'static str,
        /// Ctx must not free its pool while gen has it mapped.
        pins_pool: bool,
        /// Only ctx has one.
        check: Option<ExportCheck>,
    },
    Carried {
        connect: Connect,
        /// The most that it may stage.
        staging_bytes: u64,
    },
}

pub struct Connected {
    pub carrier: Box<dyn Carrier>,
    pub staging: Rc<Arena>,
    pub own_path: Option<OwnPath>,
    /// A preference for chunks that both ends have learnt from each other's connect info, or 0.
    pub preferred_chunk: u32,
}

/// A carrier's way to the peer, where that is not the link's socket and can be proved.
pub struct OwnPath {
    pub path: Box<dyn Path>,
    /// In place of the half's.
    pub connect_info: Vec<u8>,
    /// The peer's limit on a chunk, if that has turned out lower than its terms say.
    pub peer_chunk: Option<u32>,
}

/// What a rank's back ends share.
pub struct Resources {
    pub pool: Pool,
    pub config: Config,
    /// The rank listens on loopback, so no back end may listen elsewhere.
    pub loopback_only: bool,
    pub registry: Registry,
    pub driver: Waker,
    pub lobby: Lobby,
    /// A queue for each, so that one that waits for a device holds up no other.
    chores: BTreeMap<Backend, Chores>,
    /// By side, and whether on the device. So neither side can starve the other.
    arenas: RefCell<HashMap<(Side, bool), Rc<Arena>>>,
    /// The wakers of those that wait while an arena is being allocated.
    allocating: RefCell<Option<Vec<Waker>>>,
}

/// Keeps links that join together from allocating an arena each.
struct AllocationGuard<'a>(&'a RefCell<Option<Vec<Waker>>>);

impl<'a> AllocationGuard<'a> {
    fn take(of: &'a RefCell<Option<Vec<Waker>>>) -> impl Future<Output = Self> {
        std::future::poll_fn(move |context| match &mut *of.borrow_mut() {
            Some(waiting) => {
                if !waiting.iter().any(|waker| waker.will_wake(context.waker())) {
                    waiting.push(context.waker().clone());
                }
                Poll::Pending
            }
            free => {
                *free = Some(Vec::new());
                Poll::Ready(Self(of))
            }
        })
    }
}

impl Drop for AllocationGuard<'_> {
    fn drop(&mut self) {
        self.0.take().into_iter().flatten().for_each(Waker::wake);
    }
}

impl Resources {
    pub fn new(
        pool: &Pool,
        config: &Config,
        loopback_only: bool,
        registry: Registry,
        driver: Waker,
    ) -> Self {
        let (pool, config) = (pool.clone(), config.clone());
        let chores = Backend::ALL.iter().map(|&it| (it, Chores::default())).collect();
        let (lobby, arenas, allocating) = Default::default();
        Self { pool, config, loopback_only, registry, driver, lobby, chores, arenas, allocating }
    }

    pub fn chores(&self, backend: Backend) -> &Chores {
        &self.chores[&backend]
    }

    /// The size of one side's staging memory of a kind.
    pub fn staging_bytes(&self, on_device: bool) -> u64 {
        let share = self.config.staging_bytes / 2;
        // In whole MiB, so that chunks of a quarter each are aligned and fill it.
        let pinned = MOST_PINNED.min(share / 3) >> 20 << 20;
        match self.pool.device() {
            None => share,
            Some(_) if on_device => share - pinned,
            Some(_) => pinned,
        }
    }

    pub fn trim_staging(&self, now: std::time::Instant) {
        self.arenas.borrow().values().for_each(|arena| arena.trim(now));
    }

    /// The staging memory of one side's chunks. It is allocated at its first use.
    pub async fn staging(&self, side: Side, on_device: bool) -> Result<Rc<Arena>> {
        let _guard = AllocationGuard::take(&self.allocating).await;
        if let Some(arena) = self.arenas.borrow().get(&(side, on_device)) {
            return Ok(arena.clone());
        }
        let bytes = self.staging_bytes(on_device);
        let arena = match self.pool.device() {
            None => Arena::host(bytes),
            Some(device) => Arena::cuda(device, bytes, on_device, self.chores(Backend::Tcp)).await,
        }
        .map_err(|why| error!(Busy, "{}", why.detail()))?;
        self.arenas.borrow_mut().insert((side, on_device), arena.clone());
        Ok(arena)
    }
}
