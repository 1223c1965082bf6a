//! A receive's live states: `Gated` -> `Locating` -> `Pulling`.

use std::sync::Arc;

use super::closing::{Draining, Voting};
use super::io::{Outputs, violation};
use super::ops::Ops;
use super::session::{Phase, Transition};
use super::{
    Ask, Attempt, Aux, Decline, Effect, Flow, FlowSpec, Link, MAX_AUX_BYTES, MAX_PARTS, Offer,
    Output, Part, RankId, RequestId, Tables, Ticket, ToCtx, ToGen, Want,
};
use crate::{Cause, Error, Origin};

/// What a receive will ask for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ReceiveSpec {
    pub attempt: Attempt,
    pub rank_id: RankId,
    pub ticket: Ticket,
    pub want: Arc<Want>,
    pub tables: Arc<Tables>,
}

impl ReceiveSpec {
    /// Frees ctx, which has heard nothing yet. A ticket whose ctx was out of reach stays usable.
    fn give_up<R>(self, lease: R, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        if error.cause() != Cause::Unreachable {
            out.push(decline(self.ticket, self.rank_id, error.clone()));
        }
        Draining::begin(self.attempt, lease, error, Vec::new(), out)
    }
}

pub(super) fn decline<R>(ticket: Ticket, rank_id: RankId, reason: Error) -> Output<R> {
    let Ticket { address, id, epoch } = ticket;
    Output::Decline { address, decline: Decline { id, epoch, instance: rank_id.instance, reason } }
}

/// Waits for earlier work on its blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gated<R> {
    lease: R,
    spec: ReceiveSpec,
}

impl<R> Gated<R> {
    pub fn new(lease: R, spec: ReceiveSpec) -> Self {
        Self { lease, spec }
    }

    pub fn lease(&self) -> &R {
        &self.lease
    }

    /// Nothing can land before this, since ctx has not been asked (R9).
    pub fn writable(self, out: &mut Outputs<R>) -> Locating<R> {
        let Self { lease, spec } = self;
        out.push(Output::Locate { attempt: spec.attempt, address: spec.ticket.address.clone() });
        Locating { lease, spec }
    }

    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.spec.give_up(self.lease, error, out)
    }
}

/// Waits for links to the ctx team.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Locating<R> {
    lease: R,
    spec: ReceiveSpec,
}

impl<R> Locating<R> {
    pub fn lease(&self) -> &R {
        &self.lease
    }

    /// Asks every ctx rank, even one that holds nothing wanted: each counts its askers.
    pub fn located(self, links: Vec<Link>, out: &mut Outputs<R>) -> Phase<R> {
        if links.is_empty() {
            return self.fail(Error::new(Cause::Protocol, "the ctx team has no ranks"), out);
        }
        let ReceiveSpec { attempt, rank_id, ticket: Ticket { id, epoch, .. }, want, tables } =
            self.spec;
        let sources = links.into_iter().map(|link| {
            let flow = Flow { attempt, link };
            let job = FlowSpec { label: attempt, want: want.clone(), tables: tables.clone() };
            let ask = Ask { id, attempt, epoch, rank_id, want: want.clone() };
            out.extend([Output::Open(flow, job), Output::ToCtx(link, ToCtx::Ask(ask))]);
            Source { ops: Ops::new(flow), seal: None, aux: None }
        });
        Phase::Pulling(Pulling { lease: self.lease, id, attempt, sources: sources.collect() })
    }

    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.spec.give_up(self.lease, error, out)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Source {
    ops: Ops,
    seal: Option<u64>,
    aux: Option<Arc<Aux>>,
}

impl Source {
    fn settled(&self) -> bool {
        self.ops.agrees_with(self.seal) == Ok(true)
    }

    fn offer<R>(&mut self, offer: Offer, out: &mut Outputs<R>) -> Result<(), &'static str> {
        if self.ops.last_started() {
            return Err("an offer after the last");
        }
        if self.ops.started() == MAX_PARTS {
            return Err("too many offers");
        }
        if offer.tables.is_some() != (self.ops.started() == 0 && !self.ops.link().streamed) {
            return Err("block tables belong in the first offer of a mapped link alone");
        }
        if offer.aux.is_some() && offer.part != Part::ALL {
            return Err("aux data before the last offer");
        }
        if offer.aux.as_ref().is_some_and(|aux| aux.bytes() > MAX_AUX_BYTES) {
            return Err("aux data over the limit");
        }
        self.aux = offer.aux;
        self.ops.start(offer.part, offer.tables, out);
        Ok(())
    }

    fn seal(&mut self, digest: u64) -> Result<(), &'static str> {
        // Through a mapping, a seal vouches only for reads that ended before ctx sent it.
        let due = if self.ops.link().streamed {
            self.ops.last_started()
        } else {
            self.ops.finished().is_some()
        };
        if !due || self.seal.is_some() {
            return Err("a seal out of turn");
        }
        self.seal = Some(digest);
        Ok(())
    }
}

/// Copies what is offered, and collects a seal from every ctx rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pulling<R> {
    lease: R,
    id: RequestId,
    attempt: Attempt,
    sources: Vec<Source>,
}

impl<R> Pulling<R> {
    pub fn lease(&self) -> &R {
        &self.lease
    }

    /// Each unsettled ctx rank, and what is awaited from it.
    pub fn awaited(&self) -> Vec<(u32, &'static str)> {
        let open = (0..).zip(&self.sources).filter(|(_, source)| !source.settled());
        open.map(|(rank, Source { ops, .. })| match (ops.quiet(), ops.last_started()) {
            (false, _) => (rank, "bytes"),
            (true, false) => (rank, "an offer"),
            (true, true) => (rank, "the seal"),
        })
        .collect()
    }

    pub fn depends_on(&self, link: Link) -> bool {
        self.sources.iter().any(|source| source.ops.link() == link && !source.settled())
    }

    pub fn handle(mut self, link: Link, message: ToGen, out: &mut Outputs<R>) -> Transition<R> {
        let Some(source) = self.sources.iter_mut().find(|source| source.ops.link() == link) else {
            return (Phase::Pulling(self), Effect::Stale);
        };
        let heard = match message {
            ToGen::Offer(offer) => source.offer(offer, out),
            ToGen::Sealed { digest, .. } => source.seal(digest),
            ToGen::Revoke { .. } if source.seal.is_some() => Err("a revocation after the seal"),
            ToGen::Revoke { reason, .. } => {
                return (self.fail(reason.at(Origin::Peer), out), Effect::Applied);
            }
        };
        match heard {
            Ok(()) => (self.advance(out), Effect::Applied),
            Err(what) => (Phase::Pulling(self), violation(link, what, out)),
        }
    }

    pub fn ended(
        mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let mut all = self.sources.iter_mut().map(|source| &mut source.ops);
        let Some(whole) = all.find_map(|ops| ops.end(flow, index, &result).then(|| ops.finished()))
        else {
            return (Phase::Pulling(self), Effect::Stale);
        };
        if let Err(error) = result {
            return (self.fail(error, out), Effect::Applied);
        }
        // The whole flow has landed (R11).
        if let Some(digest) = whole {
            let read = ToCtx::Read { id: self.id, attempt: self.attempt, digest };
            out.push(Output::ToCtx(flow.link, read));
        }
        (self.advance(out), Effect::Applied)
    }

    /// Done takes every byte and every seal (R13).
    fn advance(self, out: &mut Outputs<R>) -> Phase<R> {
        let mut checks = self.sources.iter().map(|source| source.ops.agrees_with(source.seal));
        match checks.try_fold(true, |all, check| check.map(|agrees| all && agrees)) {
            Ok(false) => Phase::Pulling(self),
            Ok(true) => {
                let aux = self.sources.into_iter().find_map(|source| source.aux);
                Phase::Voting(Voting::done(self.lease, aux))
            }
            Err(mismatch) => self.fail(mismatch, out),
        }
    }

    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        let Self { lease, id, attempt, sources } = self;
        for source in sources.iter().filter(|source| !source.settled()) {
            let withdraw = ToCtx::Withdraw { id, attempt, reason: error.clone() };
            out.push(Output::ToCtx(source.ops.link(), withdraw));
        }
        let flows = sources.into_iter().map(|source| source.ops).collect();
        Draining::begin(attempt, lease, error, flows, out)
    }
}
