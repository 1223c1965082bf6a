//! Keeps a lease until its blocks are quiet: through its request, and then in quarantine.

use super::Core;
use crate::Error;
use crate::proto::busy::BusyLease;
use crate::proto::closing::Voting;
use crate::proto::io::Outputs;
use crate::proto::session::Phase;
use crate::proto::{Attempt, Effect, Flow, Output};

impl<R> Core<R> {
    pub fn quarantined(&self) -> impl Iterator<Item = &R> {
        self.quarantine.values().map(BusyLease::lease)
    }

    pub fn is_quarantined(&self, attempt: Attempt) -> bool {
        self.quarantine.contains_key(&attempt)
    }

    /// A stream's lease, so that it can be made to cover more blocks.
    pub fn lease_mut(&mut self, attempt: Attempt) -> Option<&mut R> {
        if let Some(busy) = self.quarantine.get_mut(&attempt) {
            return Some(busy.lease_mut());
        }
        match &mut self.sessions.get_mut(&attempt)?.phase {
            Phase::Voting(state) => state.lease.as_mut(),
            phase => phase.busy_lease().map(BusyLease::lease_mut),
        }
    }

    /// Takes a failed request's lease back until one [`Input::Fired`](crate::proto::Input::Fired).
    pub(in crate::proto) fn quarantine_until_fired(&mut self, attempt: Attempt, lease: R) {
        self.quarantine.insert(attempt, BusyLease::new(lease, true));
    }

    pub(super) fn await_event(&mut self, attempt: Attempt) -> Effect {
        let phase = self.sessions.get_mut(&attempt).map(|session| &mut session.phase);
        match (self.quarantine.get_mut(&attempt), phase) {
            (Some(busy), _) => busy.await_event(),
            // The rank may have voted already, so the request cannot go back to draining.
            (None, Some(Phase::Voting(Voting { lease, done: None, .. }))) => {
                let Some(lease) = lease.take() else { return Effect::Stale };
                self.quarantine_until_fired(attempt, lease);
            }
            (None, phase) => match phase.and_then(Phase::busy_lease) {
                Some(busy) => busy.await_event(),
                None => return Effect::Stale,
            },
        }
        Effect::Applied
    }

    pub(super) fn event_fired(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        self.in_quarantine(attempt, out, BusyLease::event_fired).unwrap_or_else(|| {
            self.transition(attempt, out, |phase, out| phase.fired(attempt, out))
        })
    }

    pub(super) fn operation_ended(
        &mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Effect {
        self.in_quarantine(flow.attempt, out, |busy| busy.operation_ended(flow, index, &result))
            .unwrap_or_else(|| {
                self.transition(flow.attempt, out, |phase, out| {
                    phase.ended(flow, index, result, out)
                })
            })
    }

    /// Changes a lease in quarantine, and releases it if that makes it quiet. `None` if the
    /// attempt has no lease there.
    fn in_quarantine(
        &mut self,
        attempt: Attempt,
        out: &mut Outputs<R>,
        change: impl FnOnce(&mut BusyLease<R>) -> bool,
    ) -> Option<Effect> {
        let mut busy = self.quarantine.remove(&attempt)?;
        let changed = change(&mut busy);
        match busy.into_quiet() {
            Ok(lease) => out.push(Output::Release(attempt, lease)),
            Err(busy) => drop(self.quarantine.insert(attempt, busy)),
        }
        Some(Effect::applied_if(changed))
    }

    pub(super) fn give_up_draining(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        let mut unquiet = None;
        let effect = self.transition(attempt, out, |phase, _| match phase {
            Phase::Draining(state) => {
                let (voting, busy) = state.give_up();
                unquiet = Some((attempt, busy));
                (Phase::Voting(voting), Effect::Applied)
            }
            other => (other, Effect::Stale),
        });
        self.quarantine.extend(unquiet);
        effect
    }
}
