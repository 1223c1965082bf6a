//! Matches what gen says to the send that its ticket names.

use super::Core;
use crate::proto::closing::Voting;
use crate::proto::io::{Outputs, violation};
use crate::proto::send::revoke;
use crate::proto::session::{Phase, Session};
use crate::proto::{
    Ask, Attempt, Decline, Effect, Link, MAX_TEAM, ParkingKey, RequestId, Side, TicketEpoch, ToCtx,
};
use crate::{Cause, Error};

/// The send that a ticket names.
pub(super) enum Named {
    Open(Attempt),
    /// It may still be submitted.
    Future,
    Gone(Error),
}

impl<R> Core<R> {
    pub(super) fn handle_gen(
        &mut self,
        link: Link,
        message: ToCtx,
        out: &mut Outputs<R>,
    ) -> Effect {
        match message {
            ToCtx::Ask(ask) => self.ask(link, ask, out),
            ToCtx::Decline(decline) => self.declined(link, decline, out),
            ToCtx::Read { id, attempt, .. } | ToCtx::Confirm { id, attempt }
                if self.parked.find(id, link, attempt).is_some() =>
            {
                violation(link, "a read before any offer", out)
            }
            ToCtx::Read { id, attempt, digest } => {
                self.offering_of(id, out, |state, out| state.read(link, attempt, digest, out))
            }
            ToCtx::Confirm { id, attempt } => {
                self.offering_of(id, out, |state, out| state.confirm(link, attempt, out))
            }
            ToCtx::Withdraw { id, attempt, reason } => {
                self.withdraw(link, id, attempt, reason, out)
            }
            ToCtx::Hold { id, attempt, epoch } => self.grant_hold(link, id, attempt, epoch, out),
            ToCtx::Release { id, attempt } => self.release_hold(link, id, attempt, out),
        }
    }

    /// A ticket never names a send of another instance (R5), or a later one of its id (R6).
    pub(super) fn named(&self, id: RequestId, epoch: Option<TicketEpoch>) -> Named {
        let stale = |detail| Named::Gone(Error::new(Cause::StaleTicket, detail));
        let ended = || stale("the ticket's send has ended");
        if let Some(reason) = &self.stopped {
            return Named::Gone(reason.clone());
        }
        if epoch.is_some_and(|epoch| epoch.instance != self.config.rank_id.instance) {
            return stale("another instance issued the ticket; ctx has restarted");
        }
        let mut stamp = epoch.map(|epoch| epoch.stamp);
        // These tickets name the first send of their id, so any remembered end is that send's.
        if stamp == Some(TicketEpoch::UNSTAMPED) || self.config.independent {
            if self.history.remembers(id) {
                return ended();
            }
            stamp = None;
        }
        let stamped_before = |limit| stamp.is_some_and(|stamp| stamp < limit);
        let open = self.attempt(Side::Ctx, id);
        match open.and_then(|send| Some((send, &self.sessions.get(&send)?.phase))) {
            Some((_, Phase::Offering(state))) if stamped_before(state.born()) => ended(),
            Some((send, Phase::Offering(_))) => Named::Open(send),
            // The ticket's issuer has tallied a round that this rank has not, so the ticket may be
            // for the id's next send.
            Some(_) if stamp > Some(self.history.stamp()) => Named::Future,
            Some((_, closing)) => closing.error().cloned().map_or_else(ended, Named::Gone),
            None if stamped_before(self.history.fresh_from(id)) => ended(),
            None => Named::Future,
        }
    }

    fn ask(&mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> Effect {
        if ask.rank_id.rank >= ask.rank_id.size || ask.rank_id.size > MAX_TEAM {
            return violation(link, "a rank outside its team", out);
        }
        if self.parked.has_ask(ParkingKey::of_ask(link, &ask)) {
            return violation(link, "a second ask before the first was withdrawn", out);
        }
        let attempt = ask.attempt;
        match self.named(ask.id, ask.epoch) {
            Named::Open(send) => {
                return self.offering(send, out, |state, out| state.ask(link, ask, out));
            }
            Named::Gone(reason) => out.push(revoke(link, attempt, reason)),
            Named::Future => {
                if !self.parked.park(link, ask, out) {
                    let reason = "too many asks wait for their sends (max_unclaimed_asks)";
                    out.push(revoke(link, attempt, Error::new(Cause::Busy, reason)));
                }
            }
        }
        Effect::Applied
    }

    fn withdraw(
        &mut self,
        link: Link,
        id: RequestId,
        attempt: Attempt,
        reason: Error,
        out: &mut Outputs<R>,
    ) -> Effect {
        let parked = self.parked.find(id, link, attempt).and_then(|key| self.parked.unpark(key));
        let Some((_, Ask { epoch, rank_id, receive, version_1, .. })) = parked else {
            return self
                .offering_of(id, out, |state, out| state.withdraw(link, attempt, reason, out));
        };
        // The send must learn of it when it comes, unless the ticket stays usable (R16).
        if reason.cause() != Cause::Unreachable {
            let (instance, rank) = (rank_id.instance, (!version_1).then_some(rank_id.rank));
            self.parked.remember(link, Decline { id, epoch, instance, reason, receive, rank }, out);
        }
        Effect::Applied
    }

    fn declined(&mut self, link: Link, decline: Decline, out: &mut Outputs<R>) -> Effect {
        match self.named(decline.id, decline.epoch) {
            Named::Open(send) => {
                self.offering(send, out, |state, out| state.decline(link, decline, out))
            }
            Named::Gone(_) => Effect::Stale,
            Named::Future => {
                self.parked.remember(link, decline, out);
                Effect::Applied
            }
        }
    }

    /// Gives a new send what waited for it. Those tickets were checked when they came, and again
    /// whenever a send of this id ended.
    pub(super) fn claim_parked(&mut self, id: RequestId, send: Attempt, out: &mut Outputs<R>) {
        if !self.granted_holds.is_empty() {
            self.apply_holds(id, out);
        }
        let declines = self.parked.take_declines(id, out);
        for (link, ask) in self.parked.take_asks(id) {
            let attempt = ask.attempt;
            if self.offering(send, out, |state, out| state.ask(link, ask, out)) == Effect::Stale {
                let reason = Error::new(Cause::StaleTicket, "the ticket's send has failed");
                out.push(revoke(link, attempt, reason));
            }
        }
        for (link, decline) in declines {
            self.offering(send, out, |state, out| state.decline(link, decline, out));
        }
    }

    /// Answers what waits for an id again, after a change that may have made its tickets stale.
    pub(super) fn reconsider_parked(&mut self, id: RequestId, out: &mut Outputs<R>) {
        self.revoke_stale_holds(id, out);
        let declines = self.parked.take_declines(id, out);
        for (link, ask) in self.parked.take_asks(id) {
            self.ask(link, ask, out);
        }
        for (link, decline) in declines {
            self.declined(link, decline, out);
        }
    }

    /// Ends an id's send before it begins, so that its tickets go stale on every rank.
    pub(super) fn reject(&mut self, id: RequestId, out: &mut Outputs<R>) -> Effect {
        // It holds no blocks and frees gen's, so a full table does not refuse it.
        let refusal = self.check_admission(Side::Ctx, id).err();
        let admitted = refusal.is_none_or(|error| error.cause() == Cause::Busy);
        if admitted {
            let reason = Error::new(Cause::Declined, "ctx rejected the request");
            self.revoke_holds(id, &reason, out);
            self.parked.take_declines(id, out);
            for (link, ask) in self.parked.take_asks(id) {
                out.push(revoke(link, ask.attempt, reason.clone()));
            }
            let attempt = self.enter(Side::Ctx, id, out);
            let phase = Phase::Voting(Voting::failed(None, reason));
            self.store(attempt, Session::new(Side::Ctx, id, phase), out);
        }
        Effect::applied_if(admitted)
    }
}
