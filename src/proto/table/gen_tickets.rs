//! What gen does with tickets besides receiving them: holds (R28) and declines (R29).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::Core;
use crate::error::{ensure, error};
use crate::limits::MAX_RECEIVERS;
use crate::proto::io::{Outputs, violation};
use crate::proto::receive::decline;
use crate::proto::session::Phase;
use crate::proto::{
    Attempt, AttemptMap, CtxTeam, Effect, Link, Output, ReceiveName, RequestId, Side, Ticket,
    Timer, ToCtx, ToGen,
};
use crate::{Cause, Error, Origin};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct OwnHold {
    ticket: Ticket,
    /// If it names a receive, only that receive or its decline ends it.
    receive: Option<RequestId>,
    /// The ctx ranks that have been told. Empty until the team is located.
    links: Vec<Link>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct OpenReceive {
    ticket: Ticket,
    /// The receive ids of declines that wait for this receive to end.
    declines: BTreeSet<RequestId>,
}

/// This rank's holds and open receives, found by their ticket's id.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tickets {
    holds: BTreeMap<(RequestId, Attempt), OwnHold>,
    /// The ticket id of each hold.
    ids: BTreeMap<Attempt, RequestId>,
    receives: AttemptMap<OpenReceive>,
    /// The receives whose id is not their ticket's. The session table finds the others.
    renamed: BTreeSet<(RequestId, Attempt)>,
}

fn entries_of(id: RequestId) -> RangeInclusive<(RequestId, Attempt)> {
    (id, Attempt(0))..=(id, Attempt(u64::MAX))
}

impl Tickets {
    pub fn holds(&self) -> usize {
        self.holds.len()
    }

    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        self.holds.len() + self.receives.len() + self.ids.len() + self.renamed.len()
    }

    pub fn is_hold(&self, attempt: Attempt) -> bool {
        self.ids.contains_key(&attempt)
    }

    pub fn open_receive(&mut self, attempt: Attempt, id: RequestId, ticket: Ticket) {
        if id != ticket.id {
            self.renamed.insert((ticket.id, attempt));
        }
        self.receives.insert(attempt, OpenReceive { ticket, declines: BTreeSet::new() });
    }

    fn key(&self, attempt: Attempt) -> Option<(RequestId, Attempt)> {
        Some((*self.ids.get(&attempt)?, attempt))
    }
}

impl<R> Core<R> {
    /// Starts holding a ticket's send. It ends with one [`Output::HoldEnded`].
    pub fn hold(
        &mut self,
        ticket: Ticket,
        receive: Option<RequestId>,
        out: &mut Vec<Output<R>>,
    ) -> Result<Attempt, Error> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        let one_team = ticket.candidates().count() == 1;
        ensure!(one_team, InvalidInput, "a hold needs the ticket of the team that has the send");
        let limit = self.config.max_holds;
        ensure!(self.tickets.holds() < limit, Busy, "{limit} tickets are held (max_holds)");
        let (attempt, address) = (self.next_attempt(), ticket.address.clone());
        out.extend([Output::Arm(Timer::HoldLimit(attempt)), Output::Locate { attempt, address }]);
        self.tickets.ids.insert(attempt, ticket.id);
        self.tickets
            .holds
            .insert((ticket.id, attempt), OwnHold { ticket, receive, links: Vec::new() });
        Ok(attempt)
    }

    /// The open receives whose tickets have this id, in no order.
    fn receives_of(&self, id: RequestId) -> impl Iterator<Item = (Attempt, &Ticket)> {
        let renamed = self.tickets.renamed.range(entries_of(id)).map(|key| key.1);
        let attempts = renamed.chain(self.attempt(Side::Gen, id));
        let open = attempts.filter_map(|it| Some((it, &self.tickets.receives.get(&it)?.ticket)));
        open.filter(move |(_, ticket)| ticket.id == id)
    }

    fn own_hold(&mut self, attempt: Attempt) -> Option<&mut OwnHold> {
        self.tickets.holds.get_mut(&self.tickets.key(attempt)?)
    }

    pub(super) fn hold_located(
        &mut self,
        attempt: Attempt,
        team: CtxTeam,
        out: &mut Outputs<R>,
    ) -> Effect {
        let Some(hold) = self.own_hold(attempt).filter(|hold| hold.links.is_empty()) else {
            return Effect::Stale;
        };
        if team.version < 2 {
            let error = error!(Incompatible, "holds need wire version 2, and ctx speaks version 1");
            return self.end_hold(attempt, Some(error), out);
        }
        let Ticket { id, epoch, .. } = hold.ticket;
        hold.links = team.links;
        out.extend(
            hold.links.iter().map(|&link| Output::ToCtx(link, ToCtx::Hold { id, attempt, epoch })),
        );
        Effect::Applied
    }

    /// Ctx has only one thing to say about a hold: that it is over.
    pub(super) fn hold_answered(
        &mut self,
        link: Link,
        message: ToGen,
        out: &mut Outputs<R>,
    ) -> Effect {
        if !self.own_hold(message.attempt()).is_some_and(|hold| hold.links.contains(&link)) {
            return Effect::Stale;
        }
        match message {
            ToGen::Revoke { attempt, reason } => {
                self.end_hold(attempt, Some(reason.at(Origin::Peer)), out)
            }
            ToGen::Offer(_) | ToGen::Sealed { .. } => {
                violation(link, "an offer or seal for a hold", out)
            }
        }
    }

    pub(super) fn end_hold(
        &mut self,
        attempt: Attempt,
        error: Option<Error>,
        out: &mut Outputs<R>,
    ) -> Effect {
        let hold = self.tickets.key(attempt).and_then(|key| self.tickets.holds.remove(&key));
        let Some(OwnHold { ticket: Ticket { id, .. }, links, .. }) = hold else {
            return Effect::Stale;
        };
        self.tickets.ids.remove(&attempt);
        out.extend(
            links.into_iter().map(|link| Output::ToCtx(link, ToCtx::Release { id, attempt })),
        );
        out.extend([Output::Disarm(Timer::HoldLimit(attempt)), Output::HoldEnded(attempt, error)]);
        Effect::Applied
    }

    /// Ends the holds that run over a link, or all of them. Says whether there were any.
    pub(super) fn fail_holds(
        &mut self,
        over: Option<Link>,
        error: &Error,
        out: &mut Outputs<R>,
    ) -> bool {
        let holds = self.tickets.holds.iter();
        let affected = holds.filter(|(_, hold)| over.is_none_or(|link| hold.links.contains(&link)));
        let affected: Vec<Attempt> = affected.map(|(key, _)| key.1).collect();
        for &attempt in &affected {
            self.end_hold(attempt, Some(error.clone()), out);
        }
        !affected.is_empty()
    }

    fn end_holds_of(&mut self, ticket: &Ticket, receive: RequestId, out: &mut Outputs<R>) {
        let holds = self.tickets.holds.range(entries_of(ticket.id));
        let own = holds.filter(|(_, it)| {
            it.ticket.matches(ticket) && it.receive.is_none_or(|it| it == receive)
        });
        for attempt in own.map(|(key, _)| key.1).collect::<Vec<_>>() {
            self.end_hold(attempt, None, out);
        }
    }

    /// A ctx of version 1 knows no receive ids, and severs a link with two asks for one send. So a
    /// receive fails if another has asked there for the same id (R32). Says whether this one did.
    pub(super) fn refuse_second_receive(
        &mut self,
        attempt: Attempt,
        team: &CtxTeam,
        out: &mut Outputs<R>,
    ) -> bool {
        let Some(own) = (team.version < 2).then(|| self.tickets.receives.get(&attempt)).flatten()
        else {
            return false;
        };
        let others = self.receives_of(own.ticket.id).filter(|it| it.0 != attempt);
        let has_asked = others
            .filter_map(|(other, _)| self.sessions.get(&other))
            .any(|other| team.links.iter().any(|&link| other.phase.depends_on(link)));
        if !has_asked {
            return false;
        }
        let detail = "several receives of one send need wire version 2, and ctx speaks version 1";
        let error = Error::new(Cause::Incompatible, detail);
        let effect = self.transition(attempt, out, |phase, out| match phase {
            Phase::Locating(state) => (state.fail_silently(error, out), Effect::Applied),
            other => (other, Effect::Stale),
        });
        effect == Effect::Applied
    }

    /// A receive has asked, so its holds can go without leaving the send unclaimed in between.
    pub(super) fn receive_asked(&mut self, attempt: Attempt, out: &mut Outputs<R>) {
        if let Some(receive) = self.tickets.receives.get(&attempt)
            && let Some(session) = self.sessions.get(&attempt)
        {
            self.end_holds_of(&receive.ticket.clone(), session.id, out);
        }
    }

    /// A receive has its final state, so the declines that waited for it can go.
    pub(super) fn receive_ended(&mut self, attempt: Attempt, id: RequestId, out: &mut Outputs<R>) {
        let Some(OpenReceive { ticket, declines }) = self.tickets.receives.remove(&attempt) else {
            return;
        };
        self.tickets.renamed.remove(&(ticket.id, attempt));
        declines.into_iter().for_each(|id| self.decline(ticket.clone(), id, out));
        self.end_holds_of(&ticket, id, out);
    }

    /// Declines a ticket, once this rank has no open receive of it.
    pub(super) fn decline(&mut self, ticket: Ticket, id: RequestId, out: &mut Outputs<R>) {
        let open = self.receives_of(ticket.id).filter(|(_, theirs)| theirs.matches(&ticket));
        let oldest = open.map(|(attempt, _)| attempt).min();
        if let Some(receive) = oldest.and_then(|it| self.tickets.receives.get_mut(&it)) {
            // No send waits for more receivers than this.
            if receive.declines.len() < MAX_RECEIVERS as usize {
                receive.declines.insert(id);
            }
        } else {
            let name = ReceiveName { id, retry: self.history.retries(id) };
            let reason = Error::new(Cause::Declined, "gen declined the ticket");
            decline(&ticket, self.config.rank_id, name, &reason, out);
        }
        self.end_holds_of(&ticket, id, out);
    }
}
