//! Sets up a back end for one link: gen proposes, ctx accepts, gen attaches.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry};

use super::UCX;
use crate::backend::host::HostCopier;
use crate::backend::staging::Arena;
use crate::backend::tcp::Connection;
use crate::backend::{Carrier, Copier, Mapping, Wake, cuda, shm, ucx};
use crate::error::{ensure, error};
use crate::layout::Layout;
use crate::wire::{self, Terms};
use crate::{Backend, Config, Pool, Result, Side};

/// Chunks and copies on the host are sized to stay in a core's cache.
const HOST_CHUNK: u64 = 256 << 10;

/// One kernel's work through a mapping: enough to hide its launch, and no long wait for others.
const DEVICE_TILE: u64 = 512 << 20;

/// A link has at most three large chunks in staging, so one stalled peer leaves room for the others.
const CHUNKS_PER_ARENA: u64 = 4;

const LARGEST_CHUNK: u64 = 1 << 30;

/// How a link's bytes move.
pub enum TransportKind {
    /// The two ranks share no bytes.
    Idle,
    /// Gen reads ctx's pool. Only gen's end has the mapping.
    Mapped(Option<Box<dyn Mapping>>),
    Carried(Box<dyn Carrier>, Rc<Arena>),
}

/// What the two ends of a link have agreed on.
pub struct Transport {
    pub backend: Option<Backend>,
    pub kind: TransportKind,
    pub checksums: bool,
    /// The size that tiles are cut to.
    pub tile_bytes: u64,
    /// Whether a carrier can reach the pool's own memory.
    pub may_go_direct: bool,
}

impl Transport {
    pub const IDLE: Self = Self {
        backend: None,
        kind: TransportKind::Idle,
        checksums: false,
        tile_bytes: 1,
        may_go_direct: false,
    };

    /// Another tile may start while fewer bytes than this are in flight: three large tiles, or
    /// enough small ones to cover a rendezvous.
    pub fn window(&self) -> u64 {
        (2 * self.tile_bytes + 1).max(8 * HOST_CHUNK)
    }

    pub fn describe(&self) -> String {
        match &self.kind {
            TransportKind::Idle => String::new(),
            TransportKind::Mapped(_) if self.backend == Some(Backend::Cuda) => "CUDA IPC".into(),
            TransportKind::Mapped(_) => "shared memory".into(),
            TransportKind::Carried(carrier, _) => carrier.describe(),
        }
    }
}

/// One end's half of a path.
pub struct Proposal {
    pub backend: Backend,
    pub terms: Terms,
    half_link: Option<ucx::HalfLink>,
    arena: Option<Rc<Arena>>,
}

/// This rank's back ends. Each starts when a link first needs it.
pub struct Backends {
    cuda_export: Option<cuda::Export>,
    ucx: Option<Result<ucx::Worker>>,
    /// By side, and whether on the device. The sides are apart so that neither can starve the other.
    arenas: HashMap<(Side, bool), Rc<Arena>>,
    pool: Pool,
    config: Config,
    loopback_only: bool,
    registry: Registry,
}

impl Backends {
    /// Fails if none of the configured back ends can serve this pool.
    pub fn new(
        pool: &Pool,
        config: &Config,
        loopback_only: bool,
        registry: Registry,
    ) -> Result<Self> {
        let (pool, config, arenas) = (pool.clone(), config.clone(), HashMap::new());
        let mut backends =
            Self { cuda_export: None, ucx: None, arenas, pool, config, loopback_only, registry };
        let configured = backends.config.backends.clone();
        if !configured.contains(&Backend::Tcp) {
            let results = configured.iter().map(|&backend| backends.check(backend));
            results.reduce(Result::or).unwrap_or(Ok(()))?;
        }
        Ok(backends)
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn copier(&self, wake: Wake) -> Result<Box<dyn Copier>> {
        match self.pool.device() {
            Some(device) => device.copier(self.config.gpu_share, wake),
            None => Ok(Box::new(HostCopier::new(wake))),
        }
    }

    /// The UCX worker, if it has started.
    pub fn worker(&self) -> Option<&ucx::Worker> {
        self.ucx.as_ref()?.as_ref().ok()
    }

    fn start_worker(&mut self) -> Result<&ucx::Worker> {
        let start = || {
            let worker =
                ucx::Worker::open(self.loopback_only, self.pool.device().map(Arc::as_ref))?;
            let watched = self.registry.register(
                &mut SourceFd(&worker.descriptor()),
                UCX,
                Interest::READABLE,
            );
            watched.map_err(|why| error!(Backend, "cannot watch UCX: {why}"))?;
            Ok(worker)
        };
        self.ucx.get_or_insert_with(start).as_ref().map_err(Clone::clone)
    }

    fn check(&mut self, backend: Backend) -> Result<()> {
        ensure!(
            self.config.backends.contains(&backend),
            Unavailable,
            "not among the configured back ends"
        );
        let on_device = self.pool.device().is_some();
        match backend {
            Backend::Cuda => ensure!(on_device, Unavailable, "the pool is not in device memory"),
            Backend::Shm => ensure!(!on_device, Unavailable, "the pool is not in host memory"),
            Backend::Ucx => drop(self.start_worker()?),
            Backend::Tcp => {}
        }
        Ok(())
    }

    fn arena(&mut self, side: Side, on_device: bool) -> Result<Rc<Arena>> {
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

    /// What a peer needs to map the pool.
    fn export(&mut self) -> Result<Vec<u8>> {
        let regions = self.pool.regions();
        let Some(device) = self.pool.device() else {
            let locators: Option<Vec<_>> = regions.iter().map(|region| region.locator()).collect();
            let foreign = || error!(Unavailable, "the engine's own host memory cannot be shared");
            return wire::encode(&locators.ok_or_else(foreign)?);
        };
        let export = match &mut self.cuda_export {
            Some(export) => export,
            none => {
                let ranges: Vec<_> =
                    regions.iter().map(|it| (it.address() as u64, it.bytes())).collect();
                none.insert(device.export(&ranges, Arc::new(self.pool.clone()))?)
            }
        };
        Ok(export.connect_info().to_vec())
    }

    /// Readies this end for a back end, on a link whose peer may be on another host.
    pub fn propose(
        &mut self,
        side: Side,
        backend: Backend,
        peer_is_loopback: bool,
    ) -> Result<Proposal> {
        ensure!(
            backend != Backend::Ucx || peer_is_loopback || !self.loopback_only,
            Unavailable,
            "UCX keeps to loopback while this rank listens there"
        );
        self.check(backend)?;
        let on_device = self.pool.device().is_some();
        let (connect_info, half_link, arena) = match backend {
            Backend::Cuda | Backend::Shm if side == Side::Ctx => (self.export()?, None, None),
            Backend::Cuda | Backend::Shm => (Vec::new(), None, None),
            Backend::Ucx => {
                let worker = self.start_worker()?;
                let (half_link, device_chunks) =
                    (worker.half_link()?, on_device && worker.takes_device_memory());
                (half_link.connect_info(), Some(half_link), Some(self.arena(side, device_chunks)?))
            }
            Backend::Tcp => (Vec::new(), None, Some(self.arena(side, false)?)),
        };
        let room = arena.as_ref().map_or(LARGEST_CHUNK, |arena| arena.bytes() / CHUNKS_PER_ARENA);
        let largest_chunk = room.min(LARGEST_CHUNK) as u32;
        let preferred_chunk = if on_device { largest_chunk } else { HOST_CHUNK as u32 };
        let terms = Terms {
            connect_info,
            checksums: self.config.checksums,
            preferred_chunk,
            largest_chunk,
        };
        Ok(Proposal { backend, terms, half_link, arena })
    }

    /// Joins this end to the peer's. Gen passes the layout of the pool that it may map.
    pub fn attach(
        &self,
        Proposal { backend, terms: ours, half_link, arena }: Proposal,
        theirs: &Terms,
        source: Option<&Layout>,
        connection: &Connection,
    ) -> Result<Transport> {
        let preferred = ours.preferred_chunk.max(theirs.preferred_chunk);
        let chunk = u64::from(preferred.min(ours.largest_chunk).min(theirs.largest_chunk));
        ensure!(chunk >= HOST_CHUNK, Protocol, "chunks of {chunk} bytes are too small");
        let device = self.pool.device();
        let (kind, tile_bytes) = match (arena, half_link) {
            (Some(arena), Some(half_link)) => {
                (TransportKind::Carried(half_link.join(&theirs.connect_info)?, arena), chunk)
            }
            (Some(arena), None) => {
                (TransportKind::Carried(Box::new(connection.clone()), arena), chunk)
            }
            (None, _) => {
                let map = |layout: &Layout| match device {
                    Some(device) => device.import(&theirs.connect_info, &layout.region_sizes()),
                    None => shm::import(&theirs.connect_info, &layout.region_sizes()),
                };
                let tile_bytes = if device.is_some() { DEVICE_TILE } else { HOST_CHUNK };
                (TransportKind::Mapped(source.map(map).transpose()?), tile_bytes)
            }
        };
        let checksums = ours.checksums || theirs.checksums;
        Ok(Transport {
            backend: Some(backend),
            kind,
            checksums,
            tile_bytes,
            may_go_direct: device.is_none(),
        })
    }
}
