//! Sets up `ucx`: the two ends swap the addresses of a worker each.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::Interest;
use mio::unix::SourceFd;

use super::provider::{Connect, Connected, Half, Join, LinkEnd, OwnPath, Provider, Resources};
use super::transport::largest_chunk;
use crate::backend::ucx::{HalfLink, JoinedLink, LinkOptions, RDMA_DEVICES, Ucx, UcxOptions};
use crate::backend::{Pending, lock};
use crate::config::is_loopback;
use crate::driver::UCX;
use crate::error::{ensure, error};
use crate::{Backend, Cause, Config, Error, Result, Side};

/// How long a failure to start is given as the answer, so that each link does not try again.
const START_PAUSE: Duration = Duration::from_secs(10);

/// UCX once it has started, or else the last failure and its time.
type Started = Option<Result<Arc<Ucx>, (Error, Instant)>>;

#[derive(Default)]
pub struct UcxProvider {
    started: Arc<Mutex<Started>>,
    /// The driver's copy, once it watches UCX's descriptor.
    running: Rc<OnceCell<Arc<Ucx>>>,
}

impl UcxProvider {
    /// Returns what gives the rank's UCX, starting it if need be. That may block.
    fn starter(&self, resources: &Resources) -> impl FnOnce() -> Result<Arc<Ucx>> + use<> {
        let (loopback_only, staging_bytes) =
            (resources.loopback_only, resources.config.staging_bytes);
        let options = UcxOptions { loopback_only, staging_bytes, transports: None };
        let (device, driver) = (resources.pool.device().cloned(), resources.driver.clone());
        let started = self.started.clone();
        move || match &mut *lock(&started) {
            Some(Ok(ucx)) => Ok(ucx.clone()),
            Some(Err((why, at))) if why.cause() != Cause::Busy && at.elapsed() < START_PAUSE => {
                Err(why.clone())
            }
            started => {
                let opened = Ucx::open(&options, device, driver).map(Arc::new);
                *started = Some(opened.clone().map_err(|why| (why, Instant::now())));
                opened
            }
        }
    }
}

/// Has the driver's thread take UCX on.
fn watch(running: &OnceCell<Arc<Ucx>>, ucx: &Arc<Ucx>, resources: &Resources) -> Result<()> {
    if running.get().is_none() {
        resources.pool.device().map_or(Ok(()), |device| device.bind())?;
        let source = &mut SourceFd(&ucx.descriptor());
        let watched = resources.registry.register(source, UCX, Interest::READABLE);
        watched.map_err(|why| error!(Busy, "cannot watch UCX: {why}"))?;
        running.get_or_init(|| ucx.clone());
    }
    Ok(())
}

async fn connect(
    (ucx, half): (Arc<Ucx>, HalfLink),
    theirs: Vec<u8>,
    side: Side,
    resources: Rc<Resources>,
) -> Result<Connected> {
    let chores = resources.chores(Backend::Ucx);
    let JoinedLink { carrier, path, connect_info, on_device, peer_chunk } =
        chores.ask(move || half.join(&theirs)).await?;
    let staging = resources.staging(side, on_device).await?;
    let (address, bytes) = (staging.address(), staging.bytes());
    // SAFETY: the resources keep their staging memory, and outlive the provider.
    chores.ask(move || unsafe { ucx.register(address, bytes, on_device) }).await?;
    let own_path = path.map(|path| OwnPath { path: Box::new(path), connect_info, peer_chunk });
    Ok(Connected { carrier: Box::new(carrier), staging, own_path, preferred_chunk: 0 })
}

impl Provider for UcxProvider {
    fn probe(&self) -> Result<String> {
        let staging_bytes = Config::default().staging_bytes;
        let options = UcxOptions { loopback_only: true, staging_bytes, transports: None };
        Ucx::open(&options, None, Waker::noop().clone()).map(|ucx| ucx.describe())
    }

    fn loads_library(&self) -> bool {
        true
    }

    fn is_expected(&self) -> bool {
        std::fs::read_dir(RDMA_DEVICES).is_ok_and(|mut devices| devices.next().is_some())
    }

    fn start(&mut self, resources: &Resources) -> Result<()> {
        self.starter(resources)().map(drop)
    }

    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half> {
        let (start, running) = (self.starter(resources), self.running.clone());
        let (LinkEnd { side, peer, version, .. }, resources) = (end, resources.clone());
        Box::pin(async move {
            ensure!(
                is_loopback(&peer) || !resources.loopback_only,
                Unavailable,
                "UCX keeps to loopback while this rank listens there"
            );
            let host_chunk = largest_chunk(resources.staging_bytes(false));
            let make = move || {
                let ucx = start()?;
                let half = ucx.half_link(LinkOptions { side, version, host_chunk });
                Ok((ucx, half?))
            };
            let (ucx, half) = resources.chores(Backend::Ucx).ask(make).await?;
            watch(&running, &ucx, &resources)?;
            let staging_bytes = resources.staging_bytes(ucx.takes_device_memory());
            let connect_info = half.connect_info()?;
            let connect: Connect =
                Box::new(move |theirs| Box::pin(connect((ucx, half), theirs, side, resources)));
            Ok(Half { connect_info, join: Join::Carried { connect, staging_bytes } })
        })
    }

    fn notice(&self) {
        self.running.get().into_iter().for_each(|ucx| ucx.notice());
    }

    fn progress(&self) -> bool {
        self.running.get().is_some_and(|ucx| ucx.progress())
    }

    fn arm(&self) -> bool {
        self.running.get().is_none_or(|ucx| ucx.arm())
    }
}

impl Drop for UcxProvider {
    fn drop(&mut self) {
        if let Some(Ok(ucx)) = &*lock(&self.started) {
            ucx.shut_down();
        }
    }
}
