//! The copier for host memory. Jobs run on the driver's thread, so callers keep tiles small.
//!
//! One core cannot fill the memory's bandwidth, so helper threads share the jobs that stay in pools.

use std::sync::Arc;
use std::thread::JoinHandle;

use super::backlog::Backlog;
use super::{checksum, copy, copy_through_cache};
use crate::Result;
use crate::backend::shm::private;
use crate::backend::{Copier, JobId, Task, Wake};
use crate::layout::{End, Tile};

/// A smaller job is not worth handing over.
const SHARED_FROM: u64 = 64 << 10;

/// There is one helper for this many cores, and at least one.
const CORES_PER_HELPER: usize = 4;
const MOST_HELPERS: usize = 3;

type Jobs = Arc<Backlog<(Task, Tile), Result<u64>>>;

pub struct HostCopier {
    ended: Vec<(JobId, Result<u64>)>,
    backlog: Jobs,
    /// Started by the first job that they could take. If that fails, the driver works alone.
    helpers: Option<Vec<JoinHandle<()>>>,
}

impl HostCopier {
    pub fn new(wake: Wake) -> Self {
        Self { ended: Vec::new(), backlog: Arc::new(Backlog::new(wake)), helpers: None }
    }
}

/// # Safety
/// As [`Copier::start`].
unsafe fn run(task: Task, tile: &Tile) -> Result<u64> {
    // SAFETY: the caller makes the same promise.
    unsafe {
        match (task, tile.source_process) {
            (Task::Digest(_), _) => {}
            (_, Some(process)) => private::read(process, tile)?,
            (Task::CopyAndDigest(End::Dst), None) => copy_through_cache(tile),
            (_, None) => copy(tile),
        }
        Ok(match task {
            Task::Copy => 0,
            Task::Digest(end) | Task::CopyAndDigest(end) => checksum(tile, end),
        })
    }
}

fn start_helpers(backlog: &Jobs) -> Vec<JoinHandle<()>> {
    let start = |backlog: Jobs| {
        // SAFETY: the caller of `start` vouches for a tile until its job is reported.
        let help = move || backlog.help(|(task, tile)| unsafe { run(task, &tile) });
        let helper = std::thread::Builder::new().name("kvferry-copy".into()).spawn(help);
        helper.inspect_err(|why| tracing::warn!(%why, "cannot start a thread for copies")).ok()
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let count = (cores / CORES_PER_HELPER).clamp(1, MOST_HELPERS);
    std::iter::repeat_n(backlog, count).cloned().map_while(start).collect()
}

impl Copier for HostCopier {
    unsafe fn start(&mut self, job: JobId, task: Task, tile: &Tile) -> Result<()> {
        // A packed tile stays on this core, whose cache the carrier shares.
        if tile.packed().is_none() && tile.bytes() >= SHARED_FROM {
            self.helpers.get_or_insert_with(|| start_helpers(&self.backlog));
            self.backlog.push(job, (task, tile.clone()));
        } else {
            // SAFETY: the caller makes the same promise.
            self.ended.push((job, unsafe { run(task, tile) }));
        }
        Ok(())
    }

    fn poll(&mut self, ended: &mut Vec<(JobId, Result<u64>)>) {
        ended.append(&mut self.ended);
        if self.helpers.is_some() {
            // SAFETY: the caller of `start` vouches for a tile until its job is reported.
            ended.extend(self.backlog.work(|(task, tile)| unsafe { run(task, &tile) }));
        }
    }

    fn arm(&mut self) -> bool {
        self.ended.is_empty() && self.backlog.rest()
    }
}

impl Drop for HostCopier {
    fn drop(&mut self) {
        self.backlog.close();
        for helper in self.helpers.take().into_iter().flatten() {
            let _ = helper.join();
        }
    }
}
