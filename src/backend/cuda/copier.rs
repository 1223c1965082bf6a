//! The copier for device memory: jobs become steps, which wait here until the launcher has room.

use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Device;
use super::context::Fault;
use super::launcher::{Flight, Launcher};
use super::step::{self, KernelStep, TileCursor};
use super::waiter::EventWaiter;
use crate::Result;
use crate::backend::{Copier, JobId, Task, Wake};
use crate::layout::Tile;

/// After this long without a job, the next launch is taken to be a slow one.
const COLD_AFTER: Duration = Duration::from_millis(2);

struct KernelJob {
    id: JobId,
    task: Task,
    /// The first step that is not launched yet.
    next: Option<TileCursor>,
}

pub struct DeviceCopier {
    device: Arc<Device>,
    launcher: ManuallyDrop<Launcher>,
    multiprocessors: u32,
    /// Steps in flight, oldest first. A job's last one names it.
    flights: VecDeque<(Flight, Option<JobId>)>,
    backlog: VecDeque<(KernelJob, Tile)>,
    /// The result of the oldest job's retired steps.
    so_far: Result<u64, Fault>,
    /// Once the stream has failed, no job is taken.
    failure: Option<Fault>,
    waiter: EventWaiter<()>,
    /// Whether the waiter has the oldest step's event.
    watched: bool,
    /// When a step last ended, or it last warmed up.
    used_at: Instant,
}

impl DeviceCopier {
    pub fn new(device: Arc<Device>, multiprocessors: u32, wake: Wake) -> Result<Self> {
        Ok(Self {
            waiter: EventWaiter::spawn(device.context, move |(), _| wake.wake_by_ref())?,
            launcher: ManuallyDrop::new(device.take_launcher()?),
            device,
            multiprocessors,
            flights: VecDeque::new(),
            backlog: VecDeque::new(),
            so_far: Ok(0),
            failure: None,
            watched: false,
            used_at: Instant::now(),
        })
    }

    /// Launches a job's steps while there is room, and says whether that was all of them.
    fn advance(&mut self, job: &mut KernelJob, tile: &Tile) -> bool {
        while let Some(cursor) = job.next {
            let step = KernelStep::at(tile, cursor, self.launcher.is_idle());
            // SAFETY: the caller of `start` vouches for the tile until its job is reported.
            let flight = unsafe { self.launcher.launch(job.task, &step, self.multiprocessors) };
            let Some(flight) = flight else { return false };
            job.next = step.next;
            self.flights.push_back((flight, job.next.is_none().then_some(job.id)));
        }
        true
    }

    /// How the oldest step ended, if it can be shown to have.
    fn oldest_ended(&mut self) -> Option<Result<(), Fault>> {
        let (flight, _) = self.flights.front()?;
        let query = |_entered| self.launcher.event(flight)?.has_fired();
        match self.device.context.enter().and_then(query) {
            Ok(fired) => fired.then_some(Ok(())),
            Err(fault) => {
                if self.failure.replace(fault).is_none() {
                    tracing::error!(%fault, "the CUDA copier has failed");
                }
                fault.ended_all_work().then_some(Err(fault))
            }
        }
    }
}

impl Copier for DeviceCopier {
    unsafe fn start(&mut self, id: JobId, task: Task, tile: &Tile) -> Result<()> {
        self.failure.map_or(Ok(()), Err)?;
        step::check_size(tile)?;
        let mut job = KernelJob { id, task, next: Some(TileCursor::default()) };
        let _entered = self.device.context.enter()?;
        if !(self.backlog.is_empty() && self.advance(&mut job, tile)) {
            self.backlog.push_back((job, tile.clone()));
        }
        Ok(())
    }

    fn warm_up(&mut self) {
        if self.launcher.is_idle() && self.used_at.elapsed() > COLD_AFTER {
            self.used_at = Instant::now();
            // A failure here is the next job's too, which reports it.
            let _ = self.device.context.enter().and_then(|_entered| self.launcher.warm_up());
        }
    }

    fn poll(&mut self, ended: &mut Vec<(JobId, Result<u64>)>) {
        while let Some(outcome) = self.oldest_ended()
            && let Some((flight, last_of)) = self.flights.pop_front()
        {
            (self.watched, self.used_at) = (false, Instant::now());
            let part = outcome.and(self.launcher.retire(&flight));
            self.so_far = self.so_far.and_then(|sum| Ok(sum.wrapping_add(part?)));
            if let Some(job) = last_of {
                ended.push((job, mem::replace(&mut self.so_far, Ok(0)).map_err(Into::into)));
            }
        }
        if self.backlog.is_empty() {
            return;
        }
        // If the context cannot be entered then the launches fail, and their jobs say so.
        let _entered = self.device.context.enter();
        while let Some((mut job, tile)) = self.backlog.pop_front() {
            if !self.advance(&mut job, &tile) {
                return self.backlog.push_front((job, tile));
            }
        }
    }

    fn arm(&mut self) -> bool {
        if self.oldest_ended().is_some() {
            return false;
        }
        if let Some((flight, _)) = self.flights.front()
            && let Ok(event) = self.launcher.event(flight)
            && !mem::replace(&mut self.watched, true)
        {
            self.waiter.watch(event.clone(), ());
        }
        true
    }
}

impl Drop for DeviceCopier {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        self.device.put_launcher(unsafe { ManuallyDrop::take(&mut self.launcher) });
    }
}
