//! Blocking on a rank's requests, polls and prepares, with rounds if its team votes.

use std::sync::Arc;
use std::time::Instant;

use super::voter::Voter;
use crate::config::FOREVER;
use crate::proto::{Attempt, Call};
use crate::shared::Shared;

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
            self.shared.update(|state| state.watch(attempt, None));
            voter.vote_until(move |state| !state.endpoint().outcomes().is_open(attempt));
        }
        self.shared.wait_for_ending(attempt, None);
    }

    /// Blocks until a call is over, and runs its rounds on this thread unless another is at it.
    pub fn run_call(&self, call: &Call, expires: Instant) {
        if let Some(voter) = &self.voter {
            let call = call.clone();
            voter.vote_until(move |state| state.endpoint().is_over(&call, false));
        }
        while !self.shared.wait_for_call(call, expires, Instant::now() + FOREVER) {}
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
