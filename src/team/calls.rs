//! Blocking on a rank's requests, polls and prepares, with rounds if its team votes.

use std::sync::Arc;
use std::time::Instant;

use super::voter::Voter;
use crate::proto::{Attempt, Call};
use crate::shared::{Shared, SharedState};

/// One rank's view of its team.
pub struct Team {
    pub shared: Arc<Shared>,
    /// Absent if the rank is alone or independent.
    pub voter: Option<Arc<Voter>>,
}

impl Team {
    /// Blocks until a request has its final state.
    pub fn wait_for_request(&self, attempt: Attempt) {
        if let Some(voter) = &self.voter {
            let ended = move |state: &SharedState| !state.endpoint().outcomes().is_open(attempt);
            voter.vote_until(ended, move |state| state.endpoint().ended_here(attempt));
        }
        self.shared.wait_for_ending(attempt, None);
    }

    /// Blocks until a call is over, and runs its rounds on this thread.
    pub fn run_call(&self, call: &Call, expires: Instant) {
        if let Some(voter) = &self.voter {
            let call = call.clone();
            voter.vote_until(move |state| state.endpoint().is_over(&call, false), |_| false);
        }
        self.wait_for_call(call, expires, expires);
    }

    /// Waits for a call whose rounds another thread runs, or until `until`. Says whether it is over.
    pub fn wait_for_call(&self, call: &Call, expires: Instant, until: Instant) -> bool {
        let (votes, watched) = (self.shared.read(|state| state.core().votes()), call.clone());
        // Rounds end a voting rank's call, so its expiry is no reason to wake unless the rank stops.
        let wake = if votes { until } else { until.min(expires) };
        self.shared.wait(Some(wake), move |state| state.endpoint().is_over(&watched, false))
            || self.shared.read(|state| state.endpoint().is_over(call, expires <= Instant::now()))
    }

    /// Makes sure that the rounds which the core needs will happen, though no thread blocks for them.
    pub fn vote_in_background(&self) {
        self.voter.iter().for_each(|voter| voter.wake_background());
    }

    /// For a rank that has stopped. Afterwards no thread is inside its all-gather.
    pub fn leave(&self) {
        self.voter.iter().for_each(|voter| voter.leave());
    }
}
