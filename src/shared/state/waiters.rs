//! Threads that wait for a condition on the shared state.
//!
//! Each update tests their conditions, so nothing has to guess which changes matter to whom.

use std::sync::Arc;

use super::SharedState;
use crate::shared::signal::Signal;

type Condition = Box<dyn Fn(&SharedState) -> bool + Send>;

pub(super) struct Waiter {
    signal: Arc<Signal>,
    condition: Condition,
}

impl SharedState {
    pub(in crate::shared) fn add_waiter(&mut self, signal: Arc<Signal>, condition: Condition) {
        self.waiters.push(Waiter { signal, condition });
    }

    /// Returns whether it was still waiting.
    pub(in crate::shared) fn remove_waiter(&mut self, signal: &Arc<Signal>) -> bool {
        let place = self.waiters.iter().position(|waiter| Arc::ptr_eq(&waiter.signal, signal));
        place.map(|place| self.waiters.swap_remove(place)).is_some()
    }

    pub(in crate::shared) fn signal_satisfied_waiters(&mut self) {
        for place in (0..self.waiters.len()).rev() {
            if (self.waiters[place].condition)(self) {
                self.deferred.signals.push(self.waiters.swap_remove(place).signal);
            }
        }
    }
}
