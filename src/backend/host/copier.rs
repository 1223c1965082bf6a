//! The copier for host memory. Jobs run on the driver's thread, so callers keep tiles small.
//!
//! One core cannot fill the memory's bandwidth, so a second thread shares pool-to-pool copies.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use super::backlog::Backlog;
use super::{checksum, copy};
use crate::Result;
use crate::backend::shm::private;
use crate::backend::{Copier, JobId, Task, Wake};
use crate::layout::Tile;

/// A smaller copy is not worth handing over.
const SHARED_FROM: u64 = 64 << 10;

pub struct HostCopier {
    ended: Vec<(JobId, Result<u64>)>,
    backlog: Arc<Backlog<Tile, Result<u64>>>,
    /// Started by the first copy that it could take. If that fails, the driver copies alone.
    helper: Option<io::Result<JoinHandle<()>>>,
}

impl HostCopier {
    pub fn new(wake: Wake) -> Self {
        Self { ended: Vec::new(), backlog: Arc::new(Backlog::new(wake)), helper: None }
    }
}

/// # Safety
/// As [`copy`], but a source in another process may be anything.
unsafe fn run(tile: &Tile) -> Result<u64> {
    // SAFETY: the caller makes the same promise.
    unsafe {
        match tile.source_process {
            Some(process) => private::read(process, tile)?,
            None => copy(tile),
        }
    }
    Ok(0)
}

fn start_helper(backlog: Arc<Backlog<Tile, Result<u64>>>) -> io::Result<JoinHandle<()>> {
    // SAFETY: the caller of `start` vouches for a tile until its job is reported.
    let help = move || backlog.help(|tile| unsafe { run(&tile) });
    let helper = std::thread::Builder::new().name("kvferry-copy".into()).spawn(help);
    helper.inspect_err(|why| tracing::warn!(%why, "cannot start a second thread for copies"))
}

impl Copier for HostCopier {
    unsafe fn start(&mut self, job: JobId, task: Task, tile: &Tile) -> Result<()> {
        match task {
            // A packed tile stays on this core, whose cache the carrier shares.
            Task::Copy if tile.packed().is_none() && tile.bytes() >= SHARED_FROM => {
                self.helper.get_or_insert_with(|| start_helper(self.backlog.clone()));
                self.backlog.push(job, tile.clone());
            }
            // SAFETY: the caller vouches for both ends.
            Task::Copy => self.ended.push((job, unsafe { run(tile) })),
            // SAFETY: the caller vouches for this end.
            Task::Digest(end) => self.ended.push((job, Ok(unsafe { checksum(tile, end) }))),
        }
        Ok(())
    }

    fn poll(&mut self, ended: &mut Vec<(JobId, Result<u64>)>) {
        ended.append(&mut self.ended);
        // SAFETY: the caller of `start` vouches for a tile until its job is reported.
        ended.extend(self.backlog.work(|tile| unsafe { run(&tile) }));
    }

    fn arm(&mut self) -> bool {
        self.ended.is_empty() && self.backlog.rest()
    }
}

impl Drop for HostCopier {
    fn drop(&mut self) {
        self.backlog.close();
        if let Some(Ok(helper)) = self.helper.take() {
            let _ = helper.join();
        }
    }
}
