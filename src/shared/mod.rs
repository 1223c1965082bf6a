//! Where callers' threads and the driver meet: the core, under one lock.
//!
//! Any thread may step the core. Nothing is decided here: this module times requests, wakes the
//! threads that wait for them, and queues the core's other outputs for the driver.
#![forbid(unsafe_code)]

mod deferred;
mod driver_queue;
mod in_flight;
#[cfg(all(test, kvferry_loom))]
mod races;
mod signal;
mod state;

use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

pub use deferred::RequestSpan;
pub use driver_queue::{DriverCommand, DriverEvent};
pub use in_flight::InFlight;
use signal::Signal;
pub use state::{Ending, NewRequest, Receipt, SharedState};

use crate::Config;
use crate::proto::{Attempt, Call, Input, RankId};
use crate::sync::{AtomicBool, Mutex, MutexGuard};

pub struct Shared {
    state: Mutex<SharedState>,
    /// A hint that spares a spinning driver the lock. Nothing depends on it.
    has_work: AtomicBool,
    driver: Waker,
    spin: Duration,
}

impl Shared {
    /// `driver` is woken when a command is queued after [`try_sleep`](Self::try_sleep) said yes.
    pub fn new(rank_id: RankId, config: &Config, driver: Waker) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(SharedState::new(this.clone(), rank_id, config)),
            has_work: AtomicBool::new(false),
            driver,
            spin: config.spin,
        })
    }

    fn lock(&self) -> MutexGuard<'_, SharedState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, look: impl FnOnce(&SharedState) -> T) -> T {
        look(&self.lock())
    }

    /// Changes the state, and then wakes whoever that concerns, outside the lock.
    pub fn update<T>(&self, change: impl FnOnce(&mut SharedState) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.signal_satisfied_waiters();
        let has_work = !state.commands.is_empty();
        let wake_driver = has_work && std::mem::take(&mut state.driver_asleep);
        let deferred = std::mem::take(&mut state.deferred);
        self.has_work.store(has_work, Ordering::Relaxed);
        drop(state);
        if wake_driver {
            self.driver.wake_by_ref();
        }
        deferred.run();
        result
    }

    pub fn step(&self, input: Input) {
        self.update(|state| state.step(input));
    }

    /// If the driver sleeps, wakes it and the ctx team at this address.
    #[cfg(feature = "bindings")]
    pub fn expect_receive(&self, address: Arc<str>) {
        let expect = DriverCommand::Expect(address);
        self.update(|state| state.commands.extend(state.driver_asleep.then_some(expect)));
    }

    /// Blocks until `condition` has held, or until the instant. Returns whether it has held.
    ///
    /// Every update tests the condition, so it must be cheap, and few threads may wait like this.
    pub fn wait(
        &self,
        until: Option<Instant>,
        condition: impl Fn(&SharedState) -> bool + Send + 'static,
    ) -> bool {
        let mut state = self.lock();
        if condition(&state) {
            return true;
        }
        if until.is_some_and(|until| until <= Instant::now()) {
            return false;
        }
        let signal = Arc::<Signal>::default();
        state.add_condition(signal.clone(), Box::new(condition));
        drop(state);
        signal.wait(Instant::now() + self.spin, until);
        self.lock().remove_condition(&signal)
    }

    /// Blocks until a poll or a prepare is over, and says whether it is. The call expires at
    /// `expires`, and the wait ends at `until`. It costs other requests nothing.
    pub fn wait_for_call(&self, call: &Call, expires: Instant, until: Instant) -> bool {
        let mut state = self.lock();
        loop {
            let now = Instant::now();
            let over = state.endpoint().is_over(call, expires <= now);
            if over || until <= now {
                return over;
            }
            // Rounds end a voting rank's call, so its expiry is no reason to wake.
            let wake = if state.core().votes() { until } else { until.min(expires) };
            let signal = Arc::<Signal>::default();
            let filing = state.file_call(call, &signal);
            drop(state);
            signal.wait(now + self.spin, Some(wake));
            state = self.lock();
            if state.unfile_call(filing) {
                return true;
            }
        }
    }

    /// Blocks until a request has its final state, or until the instant. It costs other requests
    /// nothing.
    pub fn wait_for_ending(&self, attempt: Attempt, until: Option<Instant>) {
        let signal = self.lock().signal_at_ending(attempt);
        if let Some(signal) = signal {
            signal.wait(Instant::now() + self.spin, until);
            if until.is_some() {
                self.lock().cancel_signal(attempt, &signal);
            }
        }
    }

    /// For the driver: applies its events, and swaps its empty list for the queued commands.
    pub fn exchange(&self, events: &mut Vec<DriverEvent>, commands: &mut Vec<DriverCommand>) {
        self.update(|state| {
            state.driver_asleep = false;
            events.drain(..).for_each(|event| state.handle_event(event));
            std::mem::swap(&mut state.commands, commands);
        });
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
    pub fn try_sleep(&self) -> bool {
        let mut state = self.lock();
        state.driver_asleep = state.commands.is_empty();
        state.driver_asleep
    }
}
