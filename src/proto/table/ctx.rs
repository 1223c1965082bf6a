//! Matches what gen says to the send that its ticket names.

use super::{Core, applied_if};
use crate::proto::closing::Voting;
use crate::proto::io::{Outputs, violation};
use crate::proto::send::revoke;
use crate::proto::session::{Phase, Session};
use crate::proto::{
    Ask, Attempt, Decline, Effect, Link, MAX_TEAM, RequestId, Side, TicketEpoch, ToCtx,
};
use crate::{Cause, Error};

/// The send that a ticket names.
enum Named {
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
            ToCtx::Decline(decline) => self.decline(link, decline, out),
            ToCtx::Read { id, attempt, digest } => {
                if self.parked.attempt(id, link) == Some(attempt) {
                    return violation(link, "a read before any offer", out);
                }
                self.attempt(Side::Ctx, id).map_or(Effect::Stale, |send| {
                    self.offering(send, out, |state, out| state.read(link, attempt, digest, out))
                })
            }
            ToCtx::Withdraw { id, attempt, reason } => {
                if self.parked.attempt(id, link) == Some(attempt)
                    && let Some(Ask { epoch, rank_id, .. }) = self.parked.unpark(id, link)
                {
                    let decline = Decline { id, epoch, instance: rank_id.instance, reason };
                    self.parked.remember(link, decline, out);
                    return Effect::Applied;
                }
                self.attempt(Side::Ctx, id).map_or(Effect::Stale, |send| {
                    self.offering(send, out, |state, out| {
                        state.withdraw(link, attempt, reason, out)
                    })
                })
            }
        }
    }

    /// A ticket never names a send of another instance (R5), or a later one of its id (R6).
    fn named(&self, id: RequestId, epoch: Option<TicketEpoch>) -> Named {
        let stale = |detail| Named::Gone(Error::new(Cause::StaleTicket, detail));
        let ended = || stale("the ticket's send has ended");
        if let Some(reason) = &self.stopped {
            return Named::Gone(reason.clone());
        }
        if epoch.is_some_and(|epoch| epoch.instance != self.config.rank_id.instance) {
            return stale("another instance issued the ticket; ctx has restarted");
        }
        let stamp = epoch.map(|epoch| epoch.stamp);
        let open = self.attempt(Side::Ctx, id);
        match open.and_then(|send| Some((send, &self.sessions.get(&send)?.phase))) {
            Some((send, Phase::Offering(state))) if state.is_named_by(epoch) => Named::Open(send),
            Some((_, Phase::Offering(_))) => ended(),
            // The issuer has seen a ruling that is on its way here, perhaps on this very send.
            Some(_) if stamp > Some(self.history.stamp()) => Named::Future,
            Some((_, closing)) => closing.error().cloned().map_or_else(ended, Named::Gone),
            None if stamp.is_some_and(|stamp| stamp < self.history.fresh_from(id)) => ended(),
            None => Named::Future,
        }
    }

    fn ask(&mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> Effect {
        if ask.rank_id.rank >= ask.rank_id.size || ask.rank_id.size > MAX_TEAM {
            return violation(link, "a rank outside its team", out);
        }
        if self.parked.attempt(ask.id, link).is_some() {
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

    fn decline(&mut self, link: Link, decline: Decline, out: &mut Outputs<R>) -> Effect {
        match self.named(decline.id, decline.epoch) {
            Named::Open(send) => self.offering(send, out, |state, out| state.decline(decline, out)),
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
        let declines = self.parked.take_declines(id, out);
        for (link, ask) in self.parked.take_asks(id) {
            let attempt = ask.attempt;
            if self.offering(send, out, |state, out| state.ask(link, ask, out)) == Effect::Stale {
                let reason = Error::new(Cause::StaleTicket, "the ticket's send has failed");
                out.push(revoke(link, attempt, reason));
            }
        }
        for (_, decline) in declines {
            self.offering(send, out, |state, out| state.decline(decline, out));
        }
    }

    /// Hears an id's parked messages again, after a change that may have made them stale.
    pub(super) fn reconsider_parked(&mut self, id: RequestId, out: &mut Outputs<R>) {
        let declines = self.parked.take_declines(id, out);
        for (link, ask) in self.parked.take_asks(id) {
            self.ask(link, ask, out);
        }
        for (link, decline) in declines {
            self.decline(link, decline, out);
        }
    }

    /// Ends an id's send before it begins, so that its tickets go stale on every rank.
    pub(super) fn reject(&mut self, id: RequestId, out: &mut Outputs<R>) -> Effect {
        // It holds no blocks and frees gen's, so a full table does not refuse it.
        let refusal = self.check_admission(Side::Ctx, id).err();
        let admitted = refusal.is_none_or(|error| error.cause() == Cause::Busy);
        if admitted {
            let reason = Error::new(Cause::Declined, "ctx rejected the request");
            self.parked.take_declines(id, out);
            for (link, ask) in self.parked.take_asks(id) {
                out.push(revoke(link, ask.attempt, reason.clone()));
            }
            let attempt = self.enter(Side::Ctx, id, out);
            let phase = Phase::Voting(Voting::failed(None, reason));
            self.store(attempt, Session::new(Side::Ctx, id, phase), out);
        }
        applied_if(admitted)
    }
}
