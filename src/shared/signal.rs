//! Wakes one blocked thread.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::sync::{AtomicBool, Condvar, Mutex, yield_now};

/// Raised once, by whoever makes its thread's condition true.
#[derive(Default)]
pub struct Signal {
    raised: AtomicBool,
    /// Whether the thread sleeps. A spinning one needs no system call to wake.
    asleep: Mutex<bool>,
    wake: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        if *self.asleep.lock().unwrap_or_else(PoisonError::into_inner) {
            self.wake.notify_one();
        }
    }

    /// Spins until `spin_end` and then sleeps, until it is raised or `until` has come.
    pub fn wait(&self, spin_end: Instant, until: Option<Instant>) {
        let raised = || self.raised.load(Ordering::Acquire);
        let spin_end = until.map_or(spin_end, |until| until.min(spin_end));
        while !raised() && Instant::now() < spin_end {
            yield_now();
        }
        let mut asleep = self.asleep.lock().unwrap_or_else(PoisonError::into_inner);
        while !raised() {
            *asleep = true;
            asleep = match until.map(|until| until.saturating_duration_since(Instant::now())) {
                None => self.wake.wait(asleep).unwrap_or_else(PoisonError::into_inner),
                Some(left) if left.is_zero() => return,
                Some(left) => {
                    self.wake.wait_timeout(asleep, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
    }
}
