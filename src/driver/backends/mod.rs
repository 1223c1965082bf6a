//! Sets back ends up for links. Each is a [`Provider`], and only [`provider`] tells them apart.

mod cuda;
mod mapped;
mod provider;
mod setup;
mod shm;
mod tcp;
mod transport;
mod ucx;

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use mio::Registry;

use self::mapped::Mappings;
use self::provider::Provider;
pub use self::provider::{LinkEnd, Resources};
pub use self::setup::Setup;
use self::transport::Proposal;
pub use self::transport::{Attachment, Transport, TransportKind};
use crate::backend::Pending;
use crate::error::error;
use crate::layout::Layout;
use crate::wire::Terms;
use crate::{Backend, Cause, Config, Pool, Result};

fn provider(backend: Backend) -> Box<dyn Provider> {
    match backend {
        Backend::Cuda => Box::<cuda::CudaProvider>::default(),
        Backend::Shm => Box::<shm::ShmProvider>::default(),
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
    mappings: Mappings,
    /// Dropped after the providers, which may have registered its memory.
    pub resources: Rc<Resources>,
}

impl Backends {
    /// Fails if none of the configured back ends can serve this pool.
    pub fn new(
        pool: &Pool,
        config: &Config,
        loopback_only: bool,
        registry: Registry,
        driver: Waker,
    ) -> Result<Self> {
        let mappings = Mappings::new(driver.clone());
        let resources = Rc::new(Resources::new(pool, config, loopback_only, registry, driver));
        let mut providers: Vec<_> = config.backends.iter().map(|&it| (it, provider(it))).collect();
        // A library is loaded now only if nothing else will do.
        providers.sort_by_key(|(_, provider)| provider.loads_library());
        let mut usable = Ok(());
        for (_, provider) in &mut providers {
            usable = provider.start(&resources);
            if usable.is_ok() {
                break;
            }
        }
        usable.map(|()| Self { providers, mappings, resources })
    }

    /// Makes this rank's half of a back end for one link.
    fn prepare(&mut self, backend: Backend, end: LinkEnd) -> Pending<Proposal> {
        let (link, resources) = (end.id, self.resources.clone());
        let configured = self.providers.iter_mut().find(|it| it.0 == backend);
        let half = configured.map(|(_, provider)| provider.prepare(&resources, end));
        Box::pin(async move {
            let half =
                half.ok_or_else(|| error!(Unavailable, "not among the configured back ends"));
            Ok(Proposal::new(link, backend, half?.await?, &resources))
        })
    }

    fn attach(
        &self,
        ours: Proposal,
        theirs: Terms,
        source: Option<Arc<Layout>>,
    ) -> Pending<Attachment> {
        Box::pin(ours.attach(theirs, source, self.mappings.clone()))
    }

    /// Whether a back end's failure to be set up is worth a warning. One that cannot serve these two
    /// ranks, such as `shm` between hosts, is passed over in silence.
    pub fn is_missed(&self, backend: Backend, cause: Cause) -> bool {
        matches!(cause, Cause::Busy | Cause::Unreachable)
            || self.providers.iter().any(|it| it.0 == backend && it.1.is_expected())
    }

    /// Whether a link's peer has its pool mapped here, or may soon.
    pub fn maps(&self, link: u64) -> bool {
        self.mappings.has(link)
    }

    /// A back end's descriptor has become readable.
    pub fn notice(&self) {
        self.providers.iter().for_each(|(_, provider)| provider.notice());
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

impl Drop for Backends {
    fn drop(&mut self) {
        Backend::ALL.iter().for_each(|&backend| self.resources.chores(backend).finish());
    }
}
