//! Sets back ends up for links. Each is a [`Provider`], and only [`provider`] tells them apart.

mod cuda;
mod provider;
mod shm;
mod tcp;
mod transport;
mod ucx;

use mio::Registry;

use self::provider::Provider;
pub use self::provider::{LinkEnd, Resources};
pub use self::transport::{Attachment, Proposal, Transport, TransportKind};
use crate::error::error;
use crate::{Backend, Config, Pool, Result};

fn provider(backend: Backend) -> Box<dyn Provider> {
    match backend {
        Backend::Cuda => Box::<cuda::CudaProvider>::default(),
        Backend::Shm => Box::new(shm::ShmProvider),
        Backend::Ucx => Box::<ucx::UcxProvider>::default(),
        Backend::Tcp => Box::new(tcp::TcpProvider),
    }
}

/// Says what a back end would run on here, or why it cannot be used. It loads the back end's
/// library; for `cuda` it opens GPU 0.
pub fn probe(backend: Backend) -> Result<String> {
    provider(backend).probe()
}

/// This rank's configured back ends. Each starts when a link first needs it.
pub struct Backends {
    providers: Vec<(Backend, Box<dyn Provider>)>,
    pub resources: Resources,
}

impl Backends {
    /// Fails if none of the configured back ends can serve this pool.
    pub fn new(
        pool: &Pool,
        config: &Config,
        loopback_only: bool,
        registry: Registry,
    ) -> Result<Self> {
        let mut resources = Resources::new(pool, config, loopback_only, registry);
        let mut providers: Vec<_> = config.backends.iter().map(|&it| (it, provider(it))).collect();
        // A library is loaded now only if nothing else will do.
        providers.sort_by_key(|(_, provider)| provider.loads_library());
        let mut usable = Ok(());
        for (_, provider) in &mut providers {
            usable = provider.start(&mut resources);
            if usable.is_ok() {
                break;
            }
        }
        usable.map(|()| Self { providers, resources })
    }

    /// Makes this rank's half of a back end for one link.
    pub fn prepare(&mut self, backend: Backend, end: &LinkEnd) -> Result<Proposal> {
        let configured = self.providers.iter_mut().find(|it| it.0 == backend);
        let (_, provider) =
            configured.ok_or_else(|| error!(Unavailable, "not among the configured back ends"))?;
        let half = provider.prepare(&mut self.resources, end)?;
        Ok(Proposal::new(backend, half, &self.resources))
    }

    /// Does a bounded amount of work. Returns whether there was any.
    pub fn progress(&self) -> bool {
        self.providers.iter().fold(false, |busy, (_, provider)| provider.progress() | busy)
    }

    /// Whether the driver may sleep.
    pub fn arm(&self) -> bool {
        self.providers.iter().all(|(_, provider)| provider.arm())
    }
}
