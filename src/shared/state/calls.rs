//! Polls, prepares and rounds: the core's calls, with the clock that it lacks.

use std::time::Instant;

use super::{Receipt, SharedState};
use crate::Result;
use crate::proto::{Call, Collective, Entry, Interests, RequestId};

impl SharedState {
    pub fn begin(&mut self, collective: Collective, until: Instant) -> Call {
        let call = self.endpoint.begin(collective);
        self.call_bounds.extend(call.number.map(|number| (number, until)));
        call
    }

    /// The requests that a poll reports, and those whose quarantine has ended.
    pub fn end_poll(&mut self, call: Call) -> (Vec<Receipt>, Vec<RequestId>) {
        let report = self.endpoint.end_poll(call, &mut self.outputs);
        // Before the outputs, which may forget these requests.
        let receipts = report.ended.into_iter().map(|reported| self.receipt(reported)).collect();
        self.carry_out();
        (receipts, report.released)
    }

    pub fn end_prepare(&mut self, call: Call) -> Result<Interests> {
        self.endpoint.end_prepare(call)
    }

    pub fn leave(&mut self, call: Call) {
        self.endpoint.leave(call);
    }

    /// When the call that the next round serves expires.
    pub fn current_bound(&self) -> Option<Instant> {
        self.call_bounds.get(&self.endpoint.current_call()?).copied()
    }

    /// Whether the calling thread is the one to run the next round. Rounds must not overlap.
    pub fn take_turn(&mut self) -> bool {
        !std::mem::replace(&mut self.turn_taken, true)
    }

    pub fn end_turn(&mut self) {
        self.turn_taken = false;
    }

    pub fn is_turn_taken(&self) -> bool {
        self.turn_taken
    }

    /// When the last round ended, or else when the rank started.
    pub fn last_round(&self) -> Instant {
        self.last_round
    }

    pub fn entry(&self, eager: bool) -> Option<Entry> {
        let expired = self.current_bound().is_some_and(|until| until <= Instant::now());
        self.endpoint.entry(eager, expired)
    }

    pub fn tally(&mut self, entries: Vec<Entry>) {
        self.last_round = Instant::now();
        self.drive(|endpoint, out| endpoint.tally(entries, out));
        let current = self.endpoint.current_call().unwrap_or(u64::MAX);
        self.call_bounds.retain(|&number, _| number >= current);
    }
}
