//! Holds, as ctx grants them (R28). While a send has one, its deadline does not fail it.
//!
//! A hold may come before its send. Whenever an id has a send in `Offering`, all of the id's holds
//! are for that send: the others were revoked when the previous send ended.

use std::ops::RangeInclusive;

use super::Core;
use super::ctx::Named;
use crate::Error;
use crate::error::error;
use crate::proto::io::{Outputs, violation};
use crate::proto::send::revoke;
use crate::proto::session::{HoldTime, Phase, Session};
use crate::proto::{
    Attempt, Effect, FlowDeadline, Link, Output, RequestId, Side, TicketEpoch, Timer,
};

/// The send's id, the holder's link, and the holder's number for the hold.
pub(super) type HoldKey = (RequestId, Link, Attempt);

fn holds_of(id: RequestId) -> RangeInclusive<HoldKey> {
    let (first, last) = (Link { id: 0, streamed: false }, Link { id: u64::MAX, streamed: true });
    (id, first, Attempt(0))..=(id, last, Attempt(u64::MAX))
}

fn held_too_long() -> Error {
    error!(TimedOut, "the send has been held for as long as ctx allows (max_hold_time)")
}

impl<R> Core<R> {
    pub fn flow_deadline(&self, attempt: Attempt) -> FlowDeadline {
        match self.sessions.get(&attempt).map(|session| &session.phase) {
            Some(Phase::Offering(state)) => state.flow_deadline(),
            _ => FlowDeadline::Timer,
        }
    }

    /// Whether a send's deadline has yet to start again for its askers.
    pub fn awaits_askers(&self, send: Attempt) -> bool {
        let phase = self.sessions.get(&send).map(|session| &session.phase);
        matches!(phase, Some(Phase::Offering(state)) if state.awaits_askers())
    }

    pub(super) fn grant_hold(
        &mut self,
        link: Link,
        id: RequestId,
        attempt: Attempt,
        epoch: Option<TicketEpoch>,
        out: &mut Outputs<R>,
    ) -> Effect {
        if self.granted_holds.contains_key(&(id, link, attempt)) {
            return violation(link, "a repeated hold", out);
        }
        let limit = self.config.max_holds;
        let spent =
            |send| self.sessions.get(&send).is_some_and(|it| it.hold_time == HoldTime::Spent);
        let refusal = match self.named(id, epoch) {
            Named::Gone(reason) => Some(reason),
            Named::Open(send) if spent(send) => Some(held_too_long()),
            _ if self.granted_holds.len() >= limit => {
                Some(error!(Busy, "ctx has granted {limit} holds (max_holds)"))
            }
            Named::Open(_) | Named::Future => None,
        };
        match refusal {
            Some(reason) => out.push(revoke(link, attempt, reason)),
            None => {
                self.granted_holds.insert((id, link, attempt), epoch);
                self.apply_holds(id, out);
            }
        }
        Effect::Applied
    }

    pub(super) fn release_hold(
        &mut self,
        link: Link,
        id: RequestId,
        attempt: Attempt,
        out: &mut Outputs<R>,
    ) -> Effect {
        let was_granted = self.granted_holds.remove(&(id, link, attempt)).is_some();
        self.apply_holds(id, out);
        Effect::applied_if(was_granted)
    }

    /// Drops a lost link's holds, and says whether it had any.
    pub(super) fn drop_granted_holds(&mut self, link: Link, out: &mut Outputs<R>) -> bool {
        let dropped = self.granted_holds.extract_if(.., |key, _| key.1 == link);
        let ids: Vec<RequestId> = dropped.map(|(key, _)| key.0).collect();
        ids.iter().for_each(|&id| self.apply_holds(id, out));
        !ids.is_empty()
    }

    /// Tells an id's send, if it is in `Offering`, that its first hold has come or its last has gone.
    pub(super) fn apply_holds(&mut self, id: RequestId, out: &mut Outputs<R>) {
        let held = self.granted_holds.range(holds_of(id)).next().is_some();
        let Some(send) = self.attempt(Side::Ctx, id) else { return };
        let Some(Session { phase: Phase::Offering(state), hold_time, .. }) =
            self.sessions.get_mut(&send)
        else {
            return;
        };
        if state.is_held() == held {
            return;
        }
        if !held {
            // The receive that follows a hold gets a whole transfer timeout.
            out.push(Output::Arm(Timer::Deadline(send)));
        } else if *hold_time == HoldTime::Unused {
            *hold_time = HoldTime::Running;
            out.push(Output::Arm(Timer::HoldLimit(send)));
        }
        self.offering(send, out, |state, out| state.set_held(held, out));
    }

    pub(super) fn hold_time_is_up(&mut self, send: Attempt, out: &mut Outputs<R>) -> Effect {
        let running = self.sessions.get_mut(&send).filter(|it| it.hold_time == HoldTime::Running);
        let Some(session) = running else { return Effect::Stale };
        session.hold_time = HoldTime::Spent;
        let id = session.id;
        self.revoke_holds(id, &held_too_long(), out);
        self.apply_holds(id, out);
        Effect::Applied
    }

    /// A send has left `Offering`, so its holds are over.
    pub(super) fn end_hold_time(
        &mut self,
        send: Attempt,
        session: &mut Session<R>,
        out: &mut Outputs<R>,
    ) {
        if session.hold_time == HoldTime::Running {
            session.hold_time = HoldTime::Spent;
            // The deadline may have passed under a hold, and it also bounds the wait for late ranks.
            out.extend([
                Output::Disarm(Timer::HoldLimit(send)),
                Output::Arm(Timer::Deadline(send)),
            ]);
            let ended = error!(StaleTicket, "the ticket's send has ended");
            self.revoke_holds(session.id, session.phase.error().unwrap_or(&ended), out);
        }
    }

    pub(super) fn revoke_holds(&mut self, id: RequestId, reason: &Error, out: &mut Outputs<R>) {
        for ((_, link, attempt), _) in self.granted_holds.extract_if(holds_of(id), |_, _| true) {
            out.push(revoke(link, attempt, reason.clone()));
        }
    }

    /// Revokes the holds that wait for a send which can no longer come.
    pub(super) fn revoke_stale_holds(&mut self, id: RequestId, out: &mut Outputs<R>) {
        let holds: Vec<_> =
            self.granted_holds.range(holds_of(id)).map(|(&key, &it)| (key, it)).collect();
        for (key @ (_, link, attempt), epoch) in holds {
            if let Named::Gone(reason) = self.named(id, epoch) {
                self.granted_holds.remove(&key);
                out.push(revoke(link, attempt, reason));
            }
        }
    }
}
