//! What a back end must do to be set up, and what it may use for that.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;

use mio::Registry;

use crate::backend::staging::Arena;
use crate::backend::tcp::Connection;
use crate::backend::{Carrier, Mapping};
use crate::{Config, Pool, Result, Side};

/// One back end on one rank.
pub trait Provider {
    /// Says what it would run on here, or why it cannot be used.
    fn probe(&self) -> Result<String>;

    /// Whether `start` loads a library, which only a rank that uses it should pay for.
    fn loads_library(&self) -> bool {
        false
    }

    /// Fails if it cannot serve this rank's pool. It may be called again, or never.
    fn start(&mut self, resources: &mut Resources) -> Result<()>;

    /// Makes this rank's half of one link.
    fn prepare(&mut self, resources: &mut Resources, end: &LinkEnd) -> Result<Half>;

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
pub struct LinkEnd<'a> {
    pub side: Side,
    pub peer: SocketAddr,
    pub connection: &'a Connection,
}

/// One end of a back end that has not met the other yet.
pub struct Half {
    /// What the peer needs to reach this end.
    pub connect_info: Vec<u8>,
    pub join: Join,
}

/// Maps ctx's regions, given its connect info and their sizes.
pub type Import = Box<dyn FnOnce(&[u8], &[u64]) -> Result<Box<dyn Mapping>>>;

/// Connects to the peer, given its connect info.
pub type Connect = Box<dyn FnOnce(&[u8]) -> Result<Box<dyn Carrier>>>;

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
    },
    Carried {
        connect: Connect,
        staging: Rc<Arena>,
    },
}

/// What a rank's back ends share.
pub struct Resources {
    pub pool: Pool,
    pub config: Config,
    /// The rank listens on loopback, so no back end may listen elsewhere.
    pub loopback_only: bool,
    pub registry: Registry,
    /// By side, and whether on the device. So neither side can starve the other.
    arenas: HashMap<(Side, bool), Rc<Arena>>,
}

impl Resources {
    pub fn new(pool: &Pool, config: &Config, loopback_only: bool, registry: Registry) -> Self {
        let (pool, config) = (pool.clone(), config.clone());
        Self { pool, config, loopback_only, registry, arenas: HashMap::new() }
    }

    pub fn trim_staging(&self, now: std::time::Instant) {
        self.arenas.values().for_each(|arena| arena.trim(now));
    }

    /// The staging memory of one side's chunks. It is allocated at its first use.
    pub fn staging(&mut self, side: Side, on_device: bool) -> Result<Rc<Arena>> {
        if let Some(arena) = self.arenas.get(&(side, on_device)) {
            return Ok(arena.clone());
        }
        let share = self.config.staging_bytes / 2;
        let arena = match self.pool.device() {
            None => Arena::host(share),
            Some(device) => {
                Arena::cuda(device, if on_device { share / 8 * 7 } else { share / 8 }, on_device)
            }
        }?;
        self.arenas.insert((side, on_device), arena.clone());
        Ok(arena)
    }
}
