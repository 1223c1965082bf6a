//! Where callers' threads and the driver meet: the core, under one lock.
//!
//! Any thread may step the core. Final states go to their handles from here, and every other
//! output is queued for the driver.
#![forbid(unsafe_code)]

mod driver_queue;
#[cfg(all(test, kvferry_loom))]
mod races;
mod state;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use driver_queue::{DriverCommand, DriverEvent, InFlight};
pub use state::{Ending, State};

use crate::Config;
use crate::proto::{Input, RankId};
use crate::sync::{AtomicBool, AtomicU64, Condvar, Mutex, MutexGuard, yield_now};

pub struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    /// Hints for spinning threads, which spare them the lock. Nothing depends on them.
    news: AtomicU64,
    has_work: AtomicBool,
    driver: Waker,
    spin: Duration,
}

impl Shared {
    /// `driver` is woken when work is queued after [`rest`](Self::rest) has returned true.
    pub fn new(rank_id: RankId, config: &Config, driver: Waker) -> Self {
        Self {
            state: Mutex::new(State::new(rank_id, config)),
            changed: Condvar::new(),
            news: AtomicU64::new(0),
            has_work: AtomicBool::new(false),
            driver,
            spin: config.spin,
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.lock())
    }

    /// Changes the state, and then wakes whoever that concerns, outside the lock.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let before = state.outline();
        let result = change(&mut state);
        let (changed, has_work) = (state.outline() != before, !state.work.is_empty());
        let wake_driver = has_work && std::mem::take(&mut state.driver_asleep);
        let wake_waiters = changed && state.waiters > 0;
        let tasks = std::mem::take(&mut state.woken);
        let discarded = std::mem::take(&mut state.discarded);
        self.has_work.store(has_work, Ordering::Relaxed);
        drop(state);
        if wake_driver {
            self.driver.wake_by_ref();
        }
        if changed {
            self.news.fetch_add(1, Ordering::Relaxed);
        }
        if wake_waiters {
            self.changed.notify_all();
        }
        // Wakers are the caller's code. One's panic must stop neither the driver nor other wakes.
        for task in tasks {
            let _ = catch_unwind(AssertUnwindSafe(|| task.wake()));
        }
        let _ = catch_unwind(AssertUnwindSafe(|| drop(discarded)));
        result
    }

    pub fn step(&self, input: Input) {
        self.update(|state| state.step(input));
    }

    /// Blocks until `done` holds, or until the instant if there is one. Returns whether it held.
    pub fn wait(&self, until: Option<Instant>, done: impl Fn(&State) -> bool) -> bool {
        let spin_end = Instant::now() + self.spin;
        let spin_end = until.map_or(spin_end, |until| until.min(spin_end));
        let mut state = self.lock();
        while !done(&state) {
            let now = Instant::now();
            if until.is_some_and(|until| until <= now) {
                return false;
            }
            if now < spin_end {
                let seen = self.news.load(Ordering::Relaxed);
                drop(state);
                while self.news.load(Ordering::Relaxed) == seen && Instant::now() < spin_end {
                    yield_now();
                }
                state = self.lock();
                continue;
            }
            state.waiters += 1;
            state = match until {
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(until) => {
                    let waited = self.changed.wait_timeout(state, until - now);
                    waited.unwrap_or_else(PoisonError::into_inner).0
                }
            };
            state.waiters -= 1;
        }
        true
    }

    /// For the driver: applies its reports, and takes all queued work.
    pub fn exchange(&self, reports: &mut Vec<DriverEvent>) -> Vec<DriverCommand> {
        self.update(|state| {
            state.driver_asleep = false;
            reports.drain(..).for_each(|report| state.hear(report));
            std::mem::take(&mut state.work)
        })
    }

    /// Wakes the driver, as a back end does when a job ends.
    #[cfg(feature = "internals")]
    pub fn wake_driver(&self) {
        self.driver.wake_by_ref();
    }

    pub fn may_have_work(&self) -> bool {
        self.has_work.load(Ordering::Relaxed)
    }

    /// For the driver: whether it may sleep until it is woken.
    pub fn rest(&self) -> bool {
        let mut state = self.lock();
        state.driver_asleep = state.work.is_empty();
        state.driver_asleep
    }
}
