//! A send's live state, `Offering`.
//!
//! An ordinary send has one claim, and shares its fate. A send with [`Receivers`] has any number,
//! and outlives those that fail.

mod claim;

use std::collections::BTreeSet;
use std::sync::Arc;

use self::claim::{Asker, Claim, ClaimName, Receiver};
use super::busy::BusyLease;
use super::closing::{Done, Draining, Voting};
use super::io::{Outputs, violation};
use super::session::{Phase, Transition};
use super::{
    Ask, Attempt, Aux, Content, Decline, Effect, Flow, FlowDeadline, Link, MAX_PARTS, Output, Part,
    Tables, Timer, ToGen,
};
use crate::error::error;
use crate::limits::MAX_RECEIVES;
use crate::{Cause, Error, Origin, wire};

pub(super) fn revoke<R>(link: Link, attempt: Attempt, reason: Error) -> Output<R> {
    Output::ToGen(link, ToGen::Revoke { attempt, reason })
}

/// What a send has to give.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SendData {
    pub tokens: u32,
    pub tables: Arc<Tables>,
    pub aux: Option<Arc<Aux>>,
}

/// The count kept by a send that outlives receives (R27).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Receivers {
    expected: u32,
    /// Those that have completed or declined. A set, so that a repeated decline counts once.
    finished: BTreeSet<Receiver>,
    any_completed: bool,
}

impl Receivers {
    fn all_finished(&self) -> bool {
        self.finished.len() >= self.expected as usize
    }

    fn finish(&mut self, receiver: Receiver) {
        if !self.all_finished() {
            self.finished.insert(receiver);
        }
    }
}

/// Keeps its blocks until its receivers have read them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Offering<R> {
    lease: BusyLease<R>,
    attempt: Attempt,
    /// Tickets stamped below this name an earlier send of the same id.
    born: u64,
    data: SendData,
    ready: Vec<Part>,
    /// In order of name.
    claims: Vec<Claim>,
    /// Claims that the send has outlived. A slow rank's ask must not open one again.
    failed: BTreeSet<ClaimName>,
    receivers: Option<Receivers>,
    held: bool,
    /// The deadline has yet to start again.
    restarts_deadline: bool,
    /// It has started again.
    restarted: bool,
}

impl<R> Offering<R> {
    pub fn new(
        lease: BusyLease<R>,
        attempt: Attempt,
        born: u64,
        data: SendData,
        receivers: Option<u32>,
        restarts_deadline: bool,
    ) -> Self {
        let count =
            |expected| Receivers { expected, finished: BTreeSet::new(), any_completed: false };
        let (ready, claims, failed) = Default::default();
        Self {
            lease,
            attempt,
            born,
            data,
            ready,
            claims,
            failed,
            receivers: receivers.map(count),
            held: false,
            restarts_deadline,
            restarted: false,
        }
    }

    pub fn lease(&self) -> &R {
        self.lease.lease()
    }

    pub fn busy_lease(&mut self) -> &mut BusyLease<R> {
        &mut self.lease
    }

    pub fn born(&self) -> u64 {
        self.born
    }

    pub fn all_ready(&self) -> bool {
        self.ready == [Part::ALL]
    }

    pub fn awaits_askers(&self) -> bool {
        self.restarts_deadline
    }

    pub fn flow_deadline(&self) -> FlowDeadline {
        if self.restarts_deadline {
            FlowDeadline::Unknown
        } else if self.held || self.restarted {
            FlowDeadline::WholeTimeout
        } else {
            FlowDeadline::Timer
        }
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    /// Each gen rank that has not finished, and what is awaited from it. Empty before any ask.
    pub fn awaited(&self) -> Vec<(u32, &'static str)> {
        self.claims.iter().flat_map(Claim::awaited).collect()
    }

    pub fn depends_on(&self, link: Link) -> bool {
        self.claims.iter().any(|claim| claim.depends_on(link))
    }

    fn askers(&mut self) -> impl Iterator<Item = &mut Asker> {
        self.claims.iter_mut().flat_map(|claim| &mut claim.askers)
    }

    fn unchanged(self, effect: Effect) -> Transition<R> {
        (Phase::Offering(self), effect)
    }

    pub fn set_held(mut self, held: bool, out: &mut Outputs<R>) -> Transition<R> {
        self.held = held;
        (self.advance(out), Effect::Applied)
    }

    /// The new blocks reach each asker with its next offer (R30).
    pub fn add_blocks(mut self, tables: Arc<Tables>, out: &mut Outputs<R>) -> Transition<R> {
        if self.all_ready() || self.data.tables == tables {
            return self.unchanged(Effect::Stale);
        }
        self.data.tables = tables;
        let detail = "block tables that grow need wire version 2, and gen speaks version 1";
        let outdated =
            |claim: &Claim| claim.version_1 && claim.askers.iter().any(Asker::has_tables);
        (self.fail_claims(outdated, Error::new(Cause::Incompatible, detail), out), Effect::Applied)
    }

    pub fn ready(
        mut self,
        part: Part,
        aux: Option<Arc<Aux>>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        if self.all_ready() {
            return self.unchanged(Effect::Stale);
        }
        if part == Part::ALL {
            // A late asker needs only this part.
            self.ready.clear();
            self.data.aux = aux;
        } else if self.ready.len() + 1 == MAX_PARTS as usize {
            // The last part covers whatever is skipped here.
            return self.unchanged(Effect::Stale);
        }
        for asker in self.claims.iter_mut().flat_map(|claim| &mut claim.askers) {
            asker.offer(&part, &self.data, out);
        }
        self.ready.push(part);
        (Phase::Offering(self), Effect::Applied)
    }

    pub fn ask(mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> Transition<R> {
        let flow = Flow { attempt: self.attempt, link, label: ask.attempt };
        if self.lease.waits_for(flow) || self.askers().any(|asker| asker.is(link, ask.attempt)) {
            return self.unchanged(violation(link, "a repeated ask", out));
        }
        let name = ClaimName { instance: ask.rank_id.instance, receive: ask.receive };
        if let Some(reason) = self.refusal(name, link, &ask) {
            out.push(revoke(link, ask.attempt, reason));
            return (Phase::Offering(self), Effect::Applied);
        }
        let retried = Error::new(Cause::StaleTicket, "the receive has been retried");
        self.drop_claims(|claim| name.supersedes(claim.name), &retried, out);
        let place =
            self.claims.binary_search_by_key(&name, |claim| claim.name).unwrap_or_else(|place| {
                self.claims.reserve_exact(1);
                self.claims.insert(place, Claim::new(name, &ask));
                place
            });
        if let Err(error) = self.check_ask(link, &ask) {
            out.push(revoke(link, ask.attempt, error.clone()));
            return (self.fail_claims(|claim| claim.name == name, error, out), Effect::Applied);
        }
        let confirms = self.receivers.is_some() && !ask.version_1;
        let mut asker = Asker::open(flow, ask, &self.data, confirms, out);
        self.ready.iter().for_each(|part| asker.offer(part, &self.data, out));
        self.claims[place].add(asker);
        self.restart_deadline_if_due(out);
        (Phase::Offering(self), Effect::Applied)
    }

    /// Fails if this send cannot give what is asked for.
    fn check_ask(&self, link: Link, ask: &Ask) -> Result<(), Error> {
        let (ours, theirs) = (self.data.tokens, ask.want.tokens);
        if theirs > ours || (theirs < ours && !ask.prefix) {
            return Err(error!(Incompatible, "tokens: ctx has {ours}, gen has {theirs}"));
        }
        let version = if ask.version_1 { 1 } else { wire::VERSION };
        if link.streamed { Ok(()) } else { wire::check_tables(version, &self.data.tables) }
    }

    /// It is due once, when each expected receiver has asked on all its ranks or has finished (R50).
    fn restart_deadline_if_due(&mut self, out: &mut Outputs<R>) {
        if !self.restarts_deadline {
            return;
        }
        let asking = self.claims.iter().filter(|it| it.is_whole()).map(|it| it.name.receiver());
        let finished = self.receivers.iter().flat_map(|it| it.finished.iter().copied());
        let expected = self.receivers.as_ref().map_or(1, |it| it.expected as usize);
        if BTreeSet::from_iter(asking.chain(finished)).len() >= expected {
            self.restarts_deadline = false;
            self.restarted = true;
            out.push(Output::Arm(Timer::Deadline(self.attempt)));
        }
    }

    /// Why an ask is not served, if it is not (R8).
    fn refusal(&self, name: ClaimName, link: Link, ask: &Ask) -> Option<Error> {
        if self.failed.contains(&name) || self.claims.iter().any(|it| it.name.supersedes(name)) {
            let detail = "this receive has failed or was declined; retry under a new id";
            return Some(Error::new(Cause::StaleTicket, detail));
        }
        let own = self.claims.iter().find(|claim| claim.name == name);
        let rival = self.claims.iter().any(|claim| claim.name.receiver() != name.receiver());
        if own.is_some_and(|claim| !claim.has_room_for(link, ask))
            || (rival && self.receivers.is_none())
        {
            return Some(Error::new(Cause::DuplicateId, "another receive has claimed this send"));
        }
        (own.is_none() && self.claims.len() + self.failed.len() >= MAX_RECEIVES).then(|| {
            error!(Busy, "{MAX_RECEIVES} receives of this send are under way or have failed")
        })
    }

    pub fn read(
        mut self,
        link: Link,
        attempt: Attempt,
        digest: u64,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let Some(asker) = self.askers().find(|asker| asker.is(link, attempt)) else {
            return self.unchanged(Effect::Stale);
        };
        if !asker.ops.last_started() || asker.read.is_some() {
            return self.unchanged(violation(link, "a read out of turn", out));
        }
        asker.read = Some(digest);
        (self.advance(out), Effect::Applied)
    }

    pub fn confirm(mut self, link: Link, attempt: Attempt, out: &mut Outputs<R>) -> Transition<R> {
        let Some(asker) = self.askers().find(|asker| asker.is(link, attempt)) else {
            return self.unchanged(Effect::Stale);
        };
        if !(asker.unconfirmed && asker.sealed && asker.read.is_some()) {
            return self.unchanged(violation(link, "a confirmation out of turn", out));
        }
        asker.unconfirmed = false;
        (self.advance(out), Effect::Applied)
    }

    pub fn withdraw(
        mut self,
        link: Link,
        attempt: Attempt,
        reason: Error,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let theirs = |claim: &Claim| claim.askers.iter().any(|asker| asker.is(link, attempt));
        let Some(claim) = self.claims.iter().find(|claim| theirs(claim)) else {
            return self.unchanged(Effect::Stale);
        };
        let reason = reason.at(Origin::Peer);
        // A ticket stays usable after one of gen's ranks could not reach ctx (R16).
        if reason.cause() == Cause::Unreachable && !claim.version_1 {
            self.drop_claims(theirs, &reason, out);
            return (self.advance(out), Effect::Applied);
        }
        (self.fail_claims(theirs, reason, out), Effect::Applied)
    }

    /// A decline ends no claim but its own receive's, and that only if its rank has not asked (R29).
    pub fn decline(mut self, link: Link, decline: Decline, out: &mut Outputs<R>) -> Transition<R> {
        let name = ClaimName { instance: decline.instance, receive: decline.receive };
        let own = self.claims.iter().find(|claim| claim.name.receiver() == name.receiver());
        let too_late = own.is_some_and(|claim| {
            claim.name.supersedes(name)
                || (claim.name == name && claim.has_asker(decline.rank, link))
        });
        let reason = decline.reason.at(Origin::Peer);
        let Some(receivers) = &mut self.receivers else {
            let claimed_by_another = own.is_none() && !self.claims.is_empty();
            return if too_late || claimed_by_another {
                self.unchanged(Effect::Stale)
            } else {
                (self.fail(reason, out), Effect::Applied)
            };
        };
        if reason.cause() == Cause::Declined {
            receivers.finish(name.receiver());
        }
        if !too_late {
            self.drop_claims(|claim| claim.name.receiver() == name.receiver(), &reason, out);
            if decline.rank.is_some() && self.failed.len() < MAX_RECEIVES {
                self.failed.insert(name);
            }
        }
        self.restart_deadline_if_due(out);
        (self.advance(out), Effect::Applied)
    }

    pub fn link_down(self, link: Link, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.fail_claims(|claim| claim.depends_on(link), error, out)
    }

    pub fn ended(
        mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        if self.lease.operation_ended(flow, index, &result) {
            return (self.advance(out), Effect::Applied);
        }
        if !self.askers().any(|asker| asker.ops.end(flow, index, &result)) {
            return self.unchanged(Effect::Stale);
        }
        let theirs = |claim: &Claim| claim.askers.iter().any(|asker| asker.ops.flow() == flow);
        match result {
            Ok(_) => (self.advance(out), Effect::Applied),
            Err(error) => (self.fail_claims(theirs, error, out), Effect::Applied),
        }
    }

    /// Seals what is due, and ends the send if it has nobody left to serve.
    pub fn advance(mut self, out: &mut Outputs<R>) -> Phase<R> {
        self.claims.iter_mut().for_each(|claim| claim.seal_what_is_due(out));
        let mismatch = self.claims.iter().find_map(|it| Some((it.name, it.is_served().err()?)));
        if let Some((name, error)) = mismatch {
            return self.fail_claims(|claim| claim.name == name, error, out);
        }
        let served = |claim: &Claim| claim.is_served() == Ok(true);
        let Some(receivers) = &mut self.receivers else {
            return if self.claims.iter().any(served) {
                self.finish()
            } else {
                Phase::Offering(self)
            };
        };
        for claim in self.claims.extract_if(.., |claim| served(claim)) {
            receivers.finish(claim.name.receiver());
            receivers.any_completed = true;
        }
        if !receivers.all_finished() || self.held || self.claims.iter().any(Claim::is_under_way) {
            Phase::Offering(self)
        } else if receivers.any_completed {
            self.finish()
        } else {
            self.fail(Error::new(Cause::Declined, "every receiver declined").at(Origin::Peer), out)
        }
    }

    /// The send is done, as soon as the operations of its dropped claims have ended.
    fn finish(self) -> Phase<R> {
        match self.lease.into_quiet() {
            Ok(lease) => {
                let content = Content { tokens: self.data.tokens, source: None };
                Phase::Voting(Voting::done(lease, Done { content, aux: None, sources: Vec::new() }))
            }
            Err(lease) => Phase::Offering(Self { lease, ..self }),
        }
    }

    /// Ends some claims, and leaves the send open.
    fn drop_claims(
        &mut self,
        which: impl Fn(&Claim) -> bool,
        reason: &Error,
        out: &mut Outputs<R>,
    ) {
        for claim in self.claims.extract_if(.., |claim| which(claim)) {
            // A version 1 retry has its predecessor's name, so that name cannot be barred.
            self.failed.extend((!claim.version_1).then_some(claim.name));
            self.lease.halt(claim.revoke(reason, out), out);
        }
    }

    /// Ends some claims, and with them the send unless it outlives receives.
    fn fail_claims(
        mut self,
        which: impl Fn(&Claim) -> bool,
        error: Error,
        out: &mut Outputs<R>,
    ) -> Phase<R> {
        if self.receivers.is_none() && self.claims.iter().any(&which) {
            return self.fail(error, out);
        }
        self.drop_claims(which, &error, out);
        self.advance(out)
    }

    pub fn fail(mut self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.drop_claims(|_| true, &error, out);
        Draining::begin(self.attempt, self.lease, error, out)
    }
}
