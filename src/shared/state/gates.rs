//! Holds a request's inputs back until their readiness events have fired.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::SharedState;
use crate::Readiness;
use crate::proto::{Attempt, Effect, Input};
use crate::shared::Shared;

/// One request's events and inputs, in order. An input waits for the event beside it, and for all
/// earlier ones. The first entry has an event.
pub(super) type Gate = VecDeque<(Option<Readiness>, Option<Input>)>;

/// Steps the core on the thread that fires the event. It keeps the state alive, so that an event
/// that fires after shutdown still frees its blocks.
struct GateWaker(Arc<Shared>, Attempt);

impl Wake for GateWaker {
    fn wake(self: Arc<Self>) {
        self.0.update(|state| state.open_gate(self.1));
    }
}

impl SharedState {
    /// Steps once an event has fired, and not before the request's earlier events. The request's
    /// blocks do not come back before then, even if it fails.
    pub fn step_after(&mut self, attempt: Attempt, event: Option<Readiness>, input: Option<Input>) {
        if event.is_none() || self.step(Input::Await(attempt)) == Effect::Applied {
            self.step_after_awaited(attempt, event, input);
        }
    }

    /// As [`step_after`](Self::step_after), for an event that the core already awaits.
    pub(super) fn step_after_awaited(
        &mut self,
        attempt: Attempt,
        event: Option<Readiness>,
        input: Option<Input>,
    ) {
        if let Some(gate) = self.gates.get_mut(&attempt) {
            gate.push_back((event, input));
        } else if event.is_some() {
            self.gates.insert(attempt, Gate::from([(event, input)]));
            self.open_gate(attempt);
        } else if let Some(input) = input {
            self.step(input);
        }
    }

    fn open_gate(&mut self, attempt: Attempt) {
        let Some((mut gate, shared)) = self.gates.remove(&attempt).zip(self.this.upgrade()) else {
            return;
        };
        let waker = Waker::from(Arc::new(GateWaker(shared, attempt)));
        while let Some((event, input)) = gate.pop_front() {
            let Some(result) = event.as_ref().map_or(Some(Ok(())), |event| event.poll(&waker))
            else {
                gate.push_front((event, input));
                self.gates.insert(attempt, gate);
                return;
            };
            if event.is_some() {
                self.step(Input::Fired(attempt));
            }
            if let Some(input) = result.err().map(|error| Input::Fail { attempt, error }).or(input)
            {
                self.step(input);
            }
        }
    }
}
