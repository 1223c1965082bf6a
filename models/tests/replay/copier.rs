//! A back end that holds each operation's job until the run ends that operation.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kvferry::internals::backend::{Copier, JobId, Task, host};
use kvferry::internals::layout::{End, Tile};
use kvferry::{Cause, Error, Pool, Result, Side};
use kvferry_models::Lease;

use crate::cache;

/// A block of the subject's, and a peer's number in its team. They have one flow at a time.
pub type Place = (Lease, u8);

/// How an operation ends.
#[derive(Clone, Copy)]
pub struct Verdict {
    pub copies: bool,
    /// Absent if it fails.
    pub digest: Option<u64>,
}

#[derive(Default)]
struct Jobs {
    held: HashMap<Place, (JobId, Task, Tile)>,
    ended: Vec<(JobId, Result<u64>)>,
    /// The run is over, so jobs fail at once.
    closed: bool,
}

impl Jobs {
    fn run(&mut self, (job, task, tile): (JobId, Task, Tile), verdict: Verdict) {
        if verdict.copies && !matches!(task, Task::Digest(_)) {
            // SAFETY: the driver keeps a tile mapped until its job is reported.
            unsafe { host::copy(&tile) };
        }
        let digest = verdict.digest.map(|digest| if task == Task::Copy { 0 } else { digest });
        self.ended.push((job, digest.ok_or(Error::new(Cause::Backend, "scripted"))));
    }
}

const FAIL: Verdict = Verdict { copies: false, digest: None };

#[derive(Clone)]
pub struct Scripted {
    jobs: Arc<Mutex<Jobs>>,
    base: u64,
    own_end: End,
}

impl Scripted {
    pub fn new(pool: &Pool, side: Side) -> Self {
        let own_end = if side == Side::Ctx { End::Src } else { End::Dst };
        Self { jobs: Arc::default(), base: pool.regions()[0].address() as u64, own_end }
    }

    fn jobs(&self) -> MutexGuard<'_, Jobs> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn holds(&self, place: Place) -> bool {
        self.jobs().held.contains_key(&place)
    }

    pub fn held(&self) -> usize {
        self.jobs().held.len()
    }

    pub fn end(&self, place: Place, verdict: Verdict) {
        let mut jobs = self.jobs();
        let job = jobs.held.remove(&place).expect("the operation is with the copier");
        jobs.run(job, verdict);
    }

    pub fn close(&self) {
        let mut jobs = self.jobs();
        jobs.closed = true;
        std::mem::take(&mut jobs.held).into_values().for_each(|job| jobs.run(job, FAIL));
    }
}

impl Copier for Scripted {
    unsafe fn start(&mut self, job: JobId, task: Task, tile: &Tile) -> Result<()> {
        let cell = tile.cell(self.own_end, &tile.copies()[0], &tile.spans()[0]);
        let (place, job) = (cache::place(cell.address - self.base), (job, task, tile.clone()));
        let mut jobs = self.jobs();
        if jobs.closed {
            jobs.run(job, FAIL);
        } else {
            assert!(jobs.held.insert(place, job).is_none(), "two jobs in one place");
        }
        Ok(())
    }

    fn poll(&mut self, ended: &mut Vec<(JobId, Result<u64>)>) {
        ended.append(&mut self.jobs().ended);
    }

    fn arm(&mut self) -> bool {
        self.jobs().ended.is_empty()
    }
}
