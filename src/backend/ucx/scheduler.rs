//! Gives turns to the workers that have work. An idle one costs nothing until it signals.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};

use super::engine::Engine;
use super::worker::Worker;
use crate::Result;
use crate::backend::cuda::Device;
use crate::backend::{Chores, lock};
use crate::error::error;

/// While other work keeps the driver awake, a worker that has had none for this long is armed.
const DROWSY: Duration = Duration::from_millis(10);

pub struct Scheduler {
    /// An epoll set of every worker's wake-up descriptor.
    wakeups: OwnedFd,
    workers: Mutex<HashMap<u64, Arc<Worker>>>,
    /// Those that have become awake since the driver's last turn.
    roused: Mutex<Vec<Weak<Worker>>>,
    /// Those that are not armed, and when each last had work. Only the driver locks it.
    awake: Mutex<Vec<(Arc<Worker>, Instant)>>,
    /// A mailbox has had an event since the driver last meant to sleep.
    news: Arc<AtomicBool>,
    teardown: Chores,
    device: Option<Arc<Device>>,
    driver: Waker,
}

impl Scheduler {
    pub fn new(device: Option<Arc<Device>>, driver: Waker) -> Result<Self> {
        let wakeups = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|why| error!(Busy, "no descriptor for UCX's wake-ups: {why}"))?;
        let (workers, roused, awake, news, teardown) = Default::default();
        Ok(Self { wakeups, workers, roused, awake, news, teardown, device, driver })
    }

    pub fn descriptor(&self) -> RawFd {
        self.wakeups.as_raw_fd()
    }

    pub fn news(&self) -> Arc<AtomicBool> {
        self.news.clone()
    }

    pub fn wake_driver(&self) {
        self.driver.wake_by_ref();
    }

    /// UCX expects the GPU's context to be current on each thread that calls it.
    pub fn bind(&self) -> Result<()> {
        self.device.as_deref().map_or(Ok(()), Device::bind)
    }

    pub fn watch(&self, id: u64, engine: &Engine) -> Result<()> {
        let (data, flags) = (epoll::EventData::new_u64(id), epoll::EventFlags::IN);
        epoll::add(&self.wakeups, engine.wakeup()?, data, flags | epoll::EventFlags::ET)
            .map_err(|why| error!(Busy, "cannot watch UCX's wake-up descriptor: {why}"))
    }

    pub fn add(&self, worker: Arc<Worker>) {
        lock(&self.workers).insert(worker.id, worker);
    }

    pub fn dispose(self: &Arc<Self>, id: u64, engine: Engine) {
        if let Ok(wakeup) = engine.wakeup() {
            // Closing it is not enough while a forked child has a copy.
            let _ = epoll::delete(&self.wakeups, wakeup);
        }
        lock(&self.workers).remove(&id);
        let scheduler = self.clone();
        self.teardown.post(move || {
            // UCX reports what it cannot free without the context.
            let _ = scheduler.bind();
            engine.end();
            scheduler.wake_driver();
        });
    }

    pub fn rouse(&self, worker: &Arc<Worker>) {
        if !worker.is_awake.swap(true, Ordering::AcqRel) {
            lock(&self.roused).push(Arc::downgrade(worker));
        }
    }

    /// Rouses the workers that have signalled.
    pub fn notice(&self) {
        let (mut events, now) = (Vec::with_capacity(64), Timespec::default());
        while epoll::wait(&self.wakeups, spare_capacity(&mut events), Some(&now)).is_ok() {
            let (workers, is_all) = (lock(&self.workers), events.len() < events.capacity());
            let signalled = events.drain(..).filter_map(|event| workers.get(&event.data.u64()));
            signalled.for_each(|worker| self.rouse(worker));
            if is_all {
                return;
            }
        }
    }

    /// Returns whether there was any work.
    pub fn progress(&self) -> bool {
        let (mut awake, mut roused) = (lock(&self.awake), lock(&self.roused));
        if awake.is_empty() && roused.is_empty() {
            return false;
        }
        let (now, mut any) = (Instant::now(), false);
        awake.extend(roused.drain(..).filter_map(|worker| Some((worker.upgrade()?, now))));
        drop(roused);
        awake.retain_mut(|(worker, worked_at)| {
            if worker.with(Engine::progress) == Some(true) {
                (any, *worked_at) = (true, now);
            }
            now < *worked_at + DROWSY || !Self::rest(worker)
        });
        any
    }

    /// Returns whether the driver may sleep.
    pub fn arm(&self) -> bool {
        let mut awake = lock(&self.awake);
        awake.retain(|(worker, _)| !Self::rest(worker));
        let has_news = self.news.swap(false, Ordering::AcqRel);
        awake.is_empty() && lock(&self.roused).is_empty() && !has_news
    }

    /// Returns whether the worker is off the list: it will signal, or be roused by whoever has it.
    fn rest(worker: &Worker) -> bool {
        // Cleared first, so that no thread that rouses it meanwhile is missed.
        worker.is_awake.store(false, Ordering::Release);
        worker.with(|engine| engine.arm()).unwrap_or(true)
            || worker.is_awake.swap(true, Ordering::AcqRel)
    }

    pub fn shut_down(&self) {
        let workers = std::mem::take(&mut *lock(&self.workers));
        workers.values().for_each(|worker| worker.retire());
        lock(&self.awake).clear();
        self.teardown.finish();
    }
}
