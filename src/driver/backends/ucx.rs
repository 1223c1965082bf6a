//! Sets up `ucx`: the two ends swap the addresses of a worker each.

use std::sync::Arc;

use mio::Interest;
use mio::unix::SourceFd;

use super::provider::{Connect, Half, Join, LinkEnd, Provider, Resources};
use crate::Result;
use crate::backend::ucx::Worker;
use crate::config::is_loopback;
use crate::driver::UCX;
use crate::error::{ensure, error};

#[derive(Default)]
pub struct UcxProvider {
    /// A failure to start is kept, so that each link does not try again.
    worker: Option<Result<Worker>>,
}

impl UcxProvider {
    fn started(&self) -> Option<&Worker> {
        self.worker.as_ref()?.as_ref().ok()
    }

    fn worker(&mut self, resources: &Resources) -> Result<&Worker> {
        let start = || {
            let device = resources.pool.device().map(Arc::as_ref);
            let worker = Worker::open(resources.loopback_only, device)?;
            let wakeups = worker.descriptor();
            let watched =
                resources.registry.register(&mut SourceFd(&wakeups), UCX, Interest::READABLE);
            watched.map_err(|why| error!(Backend, "cannot watch UCX: {why}"))?;
            Ok(worker)
        };
        self.worker.get_or_insert_with(start).as_ref().map_err(Clone::clone)
    }
}

impl Provider for UcxProvider {
    fn probe(&self) -> Result<String> {
        Worker::open(true, None).map(|worker| worker.describe())
    }

    fn loads_library(&self) -> bool {
        true
    }

    fn start(&mut self, resources: &mut Resources) -> Result<()> {
        self.worker(resources).map(drop)
    }

    fn prepare(&mut self, resources: &mut Resources, end: &LinkEnd) -> Result<Half> {
        ensure!(
            is_loopback(&end.peer) || !resources.loopback_only,
            Unavailable,
            "UCX keeps to loopback while this rank listens there"
        );
        let worker = self.worker(resources)?;
        let on_device = resources.pool.device().is_some() && worker.takes_device_memory();
        let half = worker.half_link()?;
        let connect_info = half.connect_info();
        let connect: Connect = Box::new(move |theirs| half.join(theirs));
        let staging = resources.staging(end.side, on_device)?;
        Ok(Half { connect_info, join: Join::Carried { connect, staging } })
    }

    fn progress(&self) -> bool {
        self.started().is_some_and(Worker::progress)
    }

    fn arm(&self) -> bool {
        self.started().is_none_or(Worker::arm)
    }
}
