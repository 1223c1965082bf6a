//! A send's live state, `Offering`.

use std::sync::Arc;

use super::closing::{Draining, Voting};
use super::io::{Outputs, violation};
use super::ops::Ops;
use super::session::{Phase, Transition};
use super::{
    Ask, Attempt, Aux, Decline, Effect, Flow, FlowSpec, Link, MAX_PARTS, Offer, Output, Part,
    RankId, Tables, TicketEpoch, ToGen,
};
use crate::error::error;
use crate::{Cause, Error, Origin};

pub(super) fn revoke<R>(link: Link, attempt: Attempt, reason: Error) -> Output<R> {
    Output::ToGen(link, ToGen::Revoke { attempt, reason })
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Asker {
    attempt: Attempt,
    rank_id: RankId,
    ops: Ops,
    read: Option<u64>,
    sealed: bool,
}

impl Asker {
    fn is(&self, link: Link, attempt: Attempt) -> bool {
        self.ops.link() == link && self.attempt == attempt
    }

    fn settled(&self) -> bool {
        self.ops.agrees_with(self.read) == Ok(true)
    }

    /// Offers a part that is ready (R10).
    fn offer<R>(&mut self, part: &Part, data: &SendData, out: &mut Outputs<R>) {
        let link = self.ops.link();
        let tables = (self.ops.started() == 0 && !link.streamed).then(|| data.tables.clone());
        let aux = data.aux.clone();
        let offer = Offer { attempt: self.attempt, part: part.clone(), tables, aux };
        out.push(Output::ToGen(link, ToGen::Offer(offer)));
        self.ops.start(part.clone(), None, out);
    }

    /// Seals once the blocks have been read for the last time: by our own push, or by gen (R12).
    fn seal_if_due<R>(&mut self, out: &mut Outputs<R>) {
        let link = self.ops.link();
        if let Some(digest) = self.ops.finished()
            && (link.streamed || self.read.is_some())
            && !self.sealed
        {
            self.sealed = true;
            out.push(Output::ToGen(link, ToGen::Sealed { attempt: self.attempt, digest }));
        }
    }
}

/// What a send has to give.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SendData {
    pub tokens: u32,
    pub tables: Arc<Tables>,
    pub aux: Option<Arc<Aux>>,
}

/// Holds its blocks until every rank of one gen team has read them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Offering<R> {
    lease: R,
    attempt: Attempt,
    /// Tickets stamped below this name an earlier send of the same id.
    born: u64,
    data: SendData,
    ready: Vec<Part>,
    askers: Vec<Asker>,
}

impl<R> Offering<R> {
    pub fn new(lease: R, attempt: Attempt, born: u64, data: SendData) -> Self {
        Self { lease, attempt, born, data, ready: Vec::new(), askers: Vec::new() }
    }

    pub fn lease(&self) -> &R {
        &self.lease
    }

    pub fn is_named_by(&self, epoch: Option<TicketEpoch>) -> bool {
        epoch.is_none_or(|epoch| epoch.stamp >= self.born)
    }

    pub fn all_ready(&self) -> bool {
        self.ready == [Part::ALL]
    }

    /// Each unsettled rank of the gen team, and what is awaited from it. Empty before any ask.
    pub fn awaited(&self) -> Vec<(u32, &'static str)> {
        let size = self.askers.first().map_or(0, |asker| asker.rank_id.size);
        let awaited = |rank| match self.askers.iter().find(|asker| asker.rank_id.rank == rank) {
            None => Some((rank, "an ask")),
            Some(asker) => (!asker.settled()).then_some((rank, "its read")),
        };
        (0..size).filter_map(awaited).collect()
    }

    pub fn depends_on(&self, link: Link) -> bool {
        self.askers.iter().any(|asker| asker.ops.link() == link && asker.read.is_none())
    }

    pub fn ready(
        mut self,
        part: Part,
        aux: Option<Arc<Aux>>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        if self.all_ready() {
            return (Phase::Offering(self), Effect::Stale);
        }
        if part == Part::ALL {
            // A late asker needs only this part.
            self.ready.clear();
            self.data.aux = aux;
        } else if self.ready.len() + 1 == MAX_PARTS as usize {
            // The last part covers whatever is skipped here.
            return (Phase::Offering(self), Effect::Stale);
        }
        for asker in &mut self.askers {
            asker.offer(&part, &self.data, out);
        }
        self.ready.push(part);
        (Phase::Offering(self), Effect::Applied)
    }

    /// The first team to ask claims the send (R8).
    pub fn ask(mut self, link: Link, ask: Ask, out: &mut Outputs<R>) -> Transition<R> {
        let Ask { attempt, rank_id, want, .. } = ask;
        if self.askers.iter().any(|asker| asker.is(link, attempt)) {
            return (Phase::Offering(self), violation(link, "a repeated ask", out));
        }
        let rival = |asker: &Asker| {
            (asker.rank_id.instance, asker.rank_id.size) != (rank_id.instance, rank_id.size)
                || asker.rank_id.rank == rank_id.rank
                || asker.ops.link() == link
        };
        if self.askers.iter().any(rival) {
            let reason = Error::new(Cause::DuplicateId, "another receive has claimed this send");
            out.push(revoke(link, attempt, reason));
            return (Phase::Offering(self), Effect::Applied);
        }
        if want.tokens != self.data.tokens {
            let (ours, theirs) = (self.data.tokens, want.tokens);
            let error = error!(Incompatible, "tokens: ctx has {ours}, gen has {theirs}");
            out.push(revoke(link, attempt, error.clone()));
            return (self.fail(error, out), Effect::Applied);
        }
        let flow = Flow { attempt: self.attempt, link };
        out.push(Output::Open(
            flow,
            FlowSpec { label: attempt, want, tables: self.data.tables.clone() },
        ));
        let mut asker = Asker { attempt, rank_id, ops: Ops::new(flow), read: None, sealed: false };
        for part in &self.ready {
            asker.offer(part, &self.data, out);
        }
        let place = self.askers.partition_point(|other| other.rank_id.rank < rank_id.rank);
        self.askers.insert(place, asker);
        (Phase::Offering(self), Effect::Applied)
    }

    pub fn read(
        mut self,
        link: Link,
        attempt: Attempt,
        digest: u64,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let Some(asker) = self.askers.iter_mut().find(|asker| asker.is(link, attempt)) else {
            return (Phase::Offering(self), Effect::Stale);
        };
        if !asker.ops.last_started() || asker.read.is_some() {
            return (Phase::Offering(self), violation(link, "a read out of turn", out));
        }
        asker.read = Some(digest);
        (self.advance(out), Effect::Applied)
    }

    pub fn withdraw(
        self,
        link: Link,
        attempt: Attempt,
        reason: Error,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        if self.askers.iter().any(|asker| asker.is(link, attempt)) {
            (self.fail(reason.at(Origin::Peer), out), Effect::Applied)
        } else {
            (Phase::Offering(self), Effect::Stale)
        }
    }

    pub fn decline(self, decline: Decline, out: &mut Outputs<R>) -> Transition<R> {
        if self.askers.iter().all(|asker| asker.rank_id.instance == decline.instance) {
            (self.fail(decline.reason.at(Origin::Peer), out), Effect::Applied)
        } else {
            (Phase::Offering(self), Effect::Stale)
        }
    }

    pub fn ended(
        mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        if !self.askers.iter_mut().any(|asker| asker.ops.end(flow, index, &result)) {
            return (Phase::Offering(self), Effect::Stale);
        }
        match result {
            Ok(_) => (self.advance(out), Effect::Applied),
            Err(error) => (self.fail(error, out), Effect::Applied),
        }
    }

    /// Done takes a read from every rank of gen's team (R14).
    fn advance(mut self, out: &mut Outputs<R>) -> Phase<R> {
        for asker in &mut self.askers {
            asker.seal_if_due(out);
        }
        let all_in =
            self.askers.iter().all(|asker| asker.rank_id.size as usize == self.askers.len());
        let mut checks = self.askers.iter().map(|asker| asker.ops.agrees_with(asker.read));
        match checks.try_fold(all_in, |all, check| check.map(|agrees| all && agrees)) {
            Ok(false) => Phase::Offering(self),
            Ok(true) => Phase::Voting(Voting::done(self.lease, None)),
            Err(mismatch) => self.fail(mismatch, out),
        }
    }

    /// Tells each asker that waits for a seal (R16).
    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        for asker in self.askers.iter().filter(|asker| !asker.sealed) {
            out.push(revoke(asker.ops.link(), asker.attempt, error.clone()));
        }
        let flows = self.askers.into_iter().map(|asker| asker.ops).collect();
        Draining::begin(self.attempt, self.lease, error, flows, out)
    }
}
