//! A receive's live states: `Gated` -> `Locating` -> `Pulling`.

use std::sync::Arc;

use super::busy::BusyLease;
use super::closing::{Done, Draining, Voting};
use super::io::{Outputs, violation};
use super::ops::Ops;
use super::session::{Phase, Transition};
use super::{
    Ask, Attempt, Aux, Content, CtxTeam, Decline, Effect, Flow, FlowSpec, Link, MAX_AUX_BYTES,
    MAX_PARTS, Offer, Operation, Output, Part, RankId, ReceiveName, RequestId, Seal, SendName,
    Tables, Ticket, ToCtx, ToGen, Want, updates,
};
use crate::{Cause, Error, Origin, wire};

/// What a receive will ask for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ReceiveSpec {
    pub attempt: Attempt,
    pub rank_id: RankId,
    pub name: ReceiveName,
    pub ticket: Ticket,
    pub want: Arc<Want>,
    pub prefix: bool,
    pub tables: Arc<Tables>,
}

impl ReceiveSpec {
    /// Fails before any ask. Ctx is told, unless it was out of reach: then the ticket stays usable.
    fn give_up<R>(self, lease: BusyLease<R>, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        if error.cause() != Cause::Unreachable {
            decline(&self.ticket, self.rank_id, self.name, &error, out);
        }
        Draining::begin(self.attempt, lease, error, out)
    }
}

/// Tells each team that a ticket names.
pub(super) fn decline<R>(
    ticket: &Ticket,
    RankId { instance, rank, .. }: RankId,
    receive: ReceiveName,
    reason: &Error,
    out: &mut Outputs<R>,
) {
    for (address, epoch) in ticket.candidates() {
        let (id, reason) = (ticket.id, reason.clone());
        let decline = Decline { id, epoch, instance, reason, receive, rank: Some(rank) };
        out.push(Output::Decline { address: address.clone(), decline });
    }
}

/// Waits for earlier work on its blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gated<R> {
    lease: BusyLease<R>,
    spec: ReceiveSpec,
}

impl<R> Gated<R> {
    pub fn new(lease: BusyLease<R>, spec: ReceiveSpec) -> Self {
        Self { lease, spec }
    }

    pub fn lease(&self) -> &R {
        self.lease.lease()
    }

    pub fn busy_lease(&mut self) -> &mut BusyLease<R> {
        &mut self.lease
    }

    /// No byte can land before this, since ctx has not been asked (R9).
    pub fn writable(self, out: &mut Outputs<R>) -> Transition<R> {
        let Self { lease, spec } = self;
        match lease.into_quiet() {
            Ok(lease) => {
                (Locating { lease, spec, found: Vec::new() }.advance(out), Effect::Applied)
            }
            Err(lease) => (Phase::Gated(Self { lease, spec }), Effect::Stale),
        }
    }

    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.spec.give_up(self.lease, error, out)
    }
}

/// Waits for links to each ctx team that the ticket names, one team after another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Locating<R> {
    lease: R,
    spec: ReceiveSpec,
    /// In the ticket's order.
    found: Vec<CtxTeam>,
}

impl<R> Locating<R> {
    pub fn lease(&self) -> &R {
        &self.lease
    }

    pub fn depends_on(&self, link: Link) -> bool {
        self.found.iter().any(|team| team.links.contains(&link))
    }

    pub fn located(mut self, team: CtxTeam, out: &mut Outputs<R>) -> Phase<R> {
        if team.links.is_empty() {
            return self.fail(Error::new(Cause::Protocol, "the ctx team has no ranks"), out);
        }
        if self.spec.prefix && team.version < 2 {
            let detail = "receiving a prefix needs wire version 2, and ctx speaks version 1";
            return self.fail(Error::new(Cause::Incompatible, detail), out);
        }
        if let Err(error) = wire::check_want(team.version, &self.spec.want) {
            return self.fail(error, out);
        }
        if self.found.iter().any(|earlier| earlier.instance == team.instance) {
            let detail = "the ticket names one ctx team at two addresses";
            return self.fail(Error::new(Cause::InvalidInput, detail), out);
        }
        self.found.reserve_exact(1);
        self.found.push(team);
        self.advance(out)
    }

    /// Locates the next team, or asks them all.
    fn advance(self, out: &mut Outputs<R>) -> Phase<R> {
        let next = self.spec.ticket.candidates().nth(self.found.len()).map(|it| it.0.clone());
        let Some(address) = next else { return self.ask(out) };
        out.push(Output::Locate { attempt: self.spec.attempt, address });
        Phase::Locating(self)
    }

    /// Asks every ctx rank, even one that holds nothing wanted, because each waits to hear from
    /// every gen rank.
    fn ask(self, out: &mut Outputs<R>) -> Phase<R> {
        let ReceiveSpec { attempt, rank_id, name, ticket, want, prefix, tables } = self.spec;
        let (id, tokens) = (ticket.id, want.tokens);
        let mut sources = Vec::with_capacity(self.found.iter().map(|it| it.links.len()).sum());
        let spec = FlowSpec { want: want.clone(), tables };
        let (receive, version_1) = (name, false);
        let ask = Ask { id, attempt, epoch: None, rank_id, want, receive, prefix, version_1 };
        for (team, (_, epoch)) in self.found.into_iter().zip(ticket.candidates()) {
            sources.extend(team.links.into_iter().map(|link| {
                let (instance, flow) = (team.instance, Flow::of_receive(attempt, link));
                out.push(Output::Open(flow, spec.clone()));
                out.push(Output::ToCtx(link, ToCtx::Ask(Ask { epoch, ..ask.clone() })));
                Source { instance, ops: Ops::new(flow), tables: None, seal: None, aux: None }
            }));
        }
        Phase::Pulling(Pulling { lease: self.lease, attempt, id, tokens, sources })
    }

    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        self.spec.give_up(BusyLease::new(self.lease, false), error, out)
    }

    /// Fails without telling ctx, where a decline would end another receive's send.
    pub fn fail_silently(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        Draining::begin(self.spec.attempt, BusyLease::new(self.lease, false), error, out)
    }
}

/// One ctx rank's part in a receive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Source {
    /// Its team's.
    instance: u64,
    ops: Ops,
    /// Ctx's blocks so far, on a mapped link whose last offer has not come.
    tables: Option<Arc<Tables>>,
    seal: Option<Seal>,
    aux: Option<Arc<Aux>>,
}

impl Source {
    /// Whether every byte has landed and is sealed. An error if the digests differ.
    fn check(&self) -> Result<bool, Error> {
        self.ops.agrees_with(self.seal.map(|seal| seal.digest))
    }

    fn settled(&self) -> bool {
        self.check() == Ok(true)
    }

    fn offer<R>(
        &mut self,
        offer: Offer,
        wanted: u32,
        out: &mut Outputs<R>,
    ) -> Result<(), &'static str> {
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
        if offer.send_tokens.is_some_and(|tokens| tokens <= wanted) {
            return Err("a send that is no longer than its prefix");
        }
        let source = if offer.updates.is_empty() {
            offer.tables
        } else {
            let updated = self.tables.as_ref().and_then(|it| updates::apply(it, &offer.updates));
            Some(Arc::new(updated.ok_or("an update outside the block tables")?))
        };
        self.tables = source.clone().or(self.tables.take()).filter(|_| offer.part != Part::ALL);
        self.aux = offer.aux.filter(|aux| aux.bytes() > 0);
        let send_tokens = offer.send_tokens.unwrap_or(wanted);
        self.ops.start(Operation { part: offer.part, send_tokens, source }, out);
        Ok(())
    }

    fn seal(&mut self, seal: Seal) -> Result<(), &'static str> {
        // Through a mapping, a seal vouches only for reads that ended before ctx sent it.
        let due = if self.ops.link().streamed {
            self.ops.last_started()
        } else {
            self.ops.finished().is_some()
        };
        if !due || self.seal.is_some() {
            return Err("a seal out of turn");
        }
        self.seal = Some(seal);
        Ok(())
    }
}

/// Copies what is offered, and collects a seal from every ctx rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pulling<R> {
    lease: R,
    attempt: Attempt,
    /// Ctx's id for the send.
    id: RequestId,
    tokens: u32,
    /// By team and then rank. From the first offer on, there is one team.
    sources: Vec<Source>,
}

impl<R> Pulling<R> {
    pub fn lease(&self) -> &R {
        &self.lease
    }

    /// Each unsettled ctx rank, and what is awaited from it.
    pub fn awaited(&self) -> Vec<(u32, &'static str)> {
        let team = self.sources.iter().take_while(|it| it.instance == self.sources[0].instance);
        let open = (0..).zip(team).filter(|(_, source)| !source.settled());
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
        let instance = source.instance;
        let accepted = match message {
            ToGen::Offer(offer) => source.offer(offer, self.tokens, out),
            ToGen::Sealed { seal, .. } => source.seal(seal),
            ToGen::Revoke { .. } if source.seal.is_some() => Err("a revocation after the seal"),
            ToGen::Revoke { reason, .. } => {
                return (self.fail(reason.at(Origin::Peer), out), Effect::Applied);
            }
        };
        match accepted {
            Ok(()) => {
                self.choose(instance, out);
                (self.advance(out), Effect::Applied)
            }
            Err(what) => (Phase::Pulling(self), violation(link, what, out)),
        }
    }

    /// Keeps the team that has offered, and withdraws from the ticket's others (R49). No operation
    /// has started on their flows.
    fn choose(&mut self, instance: u64, out: &mut Outputs<R>) {
        let (id, attempt) = (self.id, self.attempt);
        for Source { ops, .. } in self.sources.extract_if(.., |it| it.instance != instance) {
            // Any other cause would stay on ctx as a decline.
            let reason = Error::new(Cause::Unreachable, "another ctx team serves the receive");
            out.push(Output::ToCtx(ops.link(), ToCtx::Withdraw { id, attempt, reason }));
            ops.halt(out);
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

    /// The receive is done once every byte has landed and every ctx rank has sealed (R13).
    fn advance(self, out: &mut Outputs<R>) -> Phase<R> {
        let mut checks = self.sources.iter().map(Source::check);
        match checks.try_fold(true, |all, check| check.map(|settled| all && settled)) {
            Ok(false) => Phase::Pulling(self),
            Ok(true) => {
                let done = self.summarise(out);
                Phase::Voting(Voting::done(self.lease, done))
            }
            Err(mismatch) => self.fail(mismatch, out),
        }
    }

    fn summarise(&self, out: &mut Outputs<R>) -> Done {
        let mut given = self.sources.iter().filter_map(|source| source.aux.as_ref());
        let aux = given.next();
        if given.any(|other| Some(other) != aux) {
            let warning = "ctx ranks gave different aux data; the lowest rank's is used";
            out.push(Output::Warn(self.attempt, warning));
        }
        let seals = self.sources.iter().filter_map(|it| Some((it.ops.link(), it.seal?)));
        let (instance, id) = (self.sources[0].instance, self.id);
        let source =
            seals.clone().next().map(|(_, seal)| SendName { instance, id, attempt: seal.send });
        Done {
            content: Content { tokens: self.tokens, source },
            aux: aux.cloned(),
            sources: seals.map(|(link, seal)| (link, seal.confirm)).collect(),
        }
    }

    /// Withdraws from every ctx rank. One that has sealed may still wait for other gen ranks (R16).
    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Phase<R> {
        let Self { lease, id, attempt, sources, .. } = self;
        for source in &sources {
            let withdraw = ToCtx::Withdraw { id, attempt, reason: error.clone() };
            out.push(Output::ToCtx(source.ops.link(), withdraw));
        }
        let mut lease = BusyLease::new(lease, false);
        lease.halt(sources.into_iter().map(|source| source.ops), out);
        Draining::begin(attempt, lease, error, out)
    }
}
