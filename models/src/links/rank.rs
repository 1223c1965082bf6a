//! One rank: its two cores, and a stand-in for the driver that joins them.
//!
//! Back ends answer at once, but in the models of a fabric. So do operations, which the other models
//! delay.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use kvferry::internals::proto::link::{
    HandshakeEvent, LinkConfig, LinkCore, LinkId, LinkInput, LinkOutput, TICKS_PER_TIMEOUT,
};
use kvferry::internals::proto::{
    Attempt, Core, CoreConfig, CtxTeam, Effect, Flow, Input, Link, Output, Part, RankId,
    Submission, Timer, Want,
};
use kvferry::internals::wire::{Frame, Member, Terms, append_frame_in};
use kvferry::{
    Backend, Cause, Config, Element, Error, Geometry, Paging, RequestId, Shard, Side, Ticket,
};

use super::scenario::{Condition, Conditions, GenCall};
use super::{LinkProperty, LinkScenario};

/// Where nothing listens.
pub const DEAD: SocketAddr = address(u16::MAX);

/// A second address of ctx's first rank.
const ELSEWHERE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(127, 0, 0, 2)), 0);

/// A ctx rank's port is its number.
const fn address(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port)
}

/// What a rank does to the world, or shows to the properties.
pub enum RankEvent {
    /// A lookup or dial begins, while these attempts wait for links.
    Lookup(u64, SocketAddr, BTreeSet<Attempt>),
    Dial(LinkId, SocketAddr, BTreeSet<Attempt>),
    Send(LinkId, Frame),
    Opened(LinkId, Option<Backend>),
    Closed(LinkId),
    Answered(Attempt, Result<CtxTeam, Error>),
    /// A link went down under a request or a hold, because this rank closed it or not.
    Interrupted {
        by_choice: bool,
    },
    Finished(Result<(), Cause>),
    Broke(LinkProperty),
}

/// What the driver holds for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinkEnd {
    Bare,
    Prepared(Backend),
    Attached(Backend),
    /// Ctx has sent test bytes, or gen has checked them.
    Proved(Backend),
    Bound(Option<Backend>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinkRank {
    side: Side,
    pub max_peers: usize,
    pub requests: Core<()>,
    pub links: LinkCore,
    pub ends: BTreeMap<LinkId, LinkEnd>,
    /// Each open flow's next operation.
    flows: BTreeMap<Flow, u32>,
    pub timers: BTreeSet<Timer>,
    /// The attempts whose Locate has no answer yet.
    pub locating: BTreeSet<Attempt>,
    /// What back ends have yet to answer.
    pub answers: BTreeMap<LinkId, HandshakeEvent>,
}

impl LinkRank {
    pub fn new(scenario: &LinkScenario, side: Side, rank_id: RankId) -> Self {
        let RankId { rank, size, .. } = rank_id;
        let geometry = Geometry::attention(1, scenario.heads, 1, Element::U8);
        let member = |rank| {
            let shard = Shard::new(size, 1, rank);
            let layout = shard.and_then(|shard| geometry.layout(shard, Paging::new(1, 1)));
            let layout = Arc::new(layout.expect("the geometry is valid"));
            Member { address: address(rank as u16).to_string(), layout }
        };
        let mut config = Config::default();
        config.backends =
            vec![if scenario.fabric { Backend::Ucx } else { Backend::Shm }, Backend::Tcp];
        let differs = scenario.other_model && side == Side::Ctx && rank + 1 == size;
        config.model = Some(if differs { "other" } else { "same" }.into());
        if scenario.full == Some(side) {
            config.max_peers = if side == Side::Gen { scenario.ctx_ranks as usize } else { 1 };
        }
        // A decline then pins the links of a version 1 ctx for two ticks.
        config.kv_transfer_timeout = config.peer_timeout / TICKS_PER_TIMEOUT;
        let (members, max_peers) = ((0..size).map(member).collect(), config.max_peers);
        let config = LinkConfig::new(rank_id, member(rank).layout, members, &config);
        let mut config = config.expect("the settings are valid");
        config.idle_ticks = (scenario.expiring == Some(side)).then_some(0);
        let links = LinkCore::new(config, 0);
        let (max_requests, max_parked, max_holds, history) = (8, 8, 8, 8);
        let independent = size > 1;
        let config =
            CoreConfig { rank_id, independent, max_requests, max_parked, max_holds, history };
        let (ends, flows, timers, locating, answers) = Default::default();
        Self {
            side,
            max_peers,
            requests: Core::new(config),
            links,
            ends,
            flows,
            timers,
            locating,
            answers,
        }
    }
}

/// One action's work on one rank.
pub struct RankTurn<'a> {
    rank: &'a mut LinkRank,
    scenario: &'a LinkScenario,
    conditions: &'a mut Conditions,
    /// For the request core.
    inputs: VecDeque<Input>,
    events: Vec<RankEvent>,
}

impl<'a> RankTurn<'a> {
    pub fn new(
        rank: &'a mut LinkRank,
        scenario: &'a LinkScenario,
        conditions: &'a mut Conditions,
    ) -> Self {
        Self { rank, scenario, conditions, inputs: VecDeque::new(), events: Vec::new() }
    }

    pub fn finish(mut self) -> Vec<RankEvent> {
        self.sync();
        self.events
    }

    pub fn send(&mut self, id: RequestId) {
        if let Some(attempt) = self.submit(Submission::send(id, 1, Arc::new(vec![vec![Some(0)]]))) {
            self.request(Input::Ready { attempt, part: Part::ALL, aux: None });
        }
    }

    pub fn call(&mut self, call: GenCall) {
        let places: &[_] = match call {
            GenCall::ReceiveElsewhere(_) => &[ELSEWHERE],
            GenCall::ReceiveAtBoth(_) => &[address(0), ELSEWHERE],
            _ => &[address(0)],
        };
        let ticket = |id| {
            let each = places.iter().map(|place| Ticket::new(&place.to_string(), id));
            Ticket::any_of(each).expect("the addresses differ")
        };
        match call {
            GenCall::Receive(id)
            | GenCall::ReceiveElsewhere(id)
            | GenCall::ReceiveAtBoth(id)
            | GenCall::ReceiveAgain(id) => {
                let want = Want { tokens: 1, ranges: vec![Vec::from_iter(Some(0..1))] };
                let tables = Arc::new(vec![vec![Some(0)]]);
                let receive = Submission::receive(ticket(id), want.into(), tables);
                let id = if call == GenCall::ReceiveAgain(id) { RequestId::MAX } else { id };
                let attempt = self.submit(Submission { id, ..receive });
                self.inputs.extend(attempt.map(Input::Writable));
            }
            GenCall::Decline(id) => self.request(Input::Decline(ticket(id), id)),
            GenCall::Hold(id) => {
                let mut outputs = Vec::new();
                let held = self.rank.requests.hold(ticket(id), None, &mut outputs);
                self.require(held.is_ok(), LinkProperty::Orderly);
                outputs.into_iter().for_each(|output| self.carry_out(output));
            }
        }
    }

    fn submit(&mut self, submission: Submission) -> Option<Attempt> {
        let mut outputs = Vec::new();
        let attempt = self.rank.requests.submit(submission, (), &mut outputs).ok();
        self.require(attempt.is_some(), LinkProperty::Orderly);
        outputs.into_iter().for_each(|output| self.carry_out(output));
        attempt
    }

    /// A connection arrives, and proves the secret.
    pub fn accept(&mut self) -> LinkId {
        let mut outputs = VecDeque::new();
        let link = self.rank.links.accept(address(0), &mut outputs);
        self.require(outputs.is_empty(), LinkProperty::Orderly);
        self.rank.ends.insert(link, LinkEnd::Bare);
        self.link(LinkInput::Handshake(
            link,
            HandshakeEvent::Greeted { version: self.scenario.version },
        ));
        link
    }

    pub fn request(&mut self, input: Input) {
        self.inputs.push_back(input);
        self.sync();
    }

    fn sync(&mut self) {
        while let Some(input) = self.inputs.pop_front() {
            if let Input::Expired(timer) = &input {
                self.rank.timers.remove(timer);
            }
            let lost =
                if let Input::LinkDown(_, error) = &input { Some(error.cause()) } else { None };
            let mut outputs = Vec::new();
            if self.rank.requests.step(input, &mut outputs) == Effect::Applied
                && let Some(cause) = lost
            {
                self.events.push(RankEvent::Interrupted { by_choice: cause == Cause::ShutDown });
            }
            outputs.into_iter().for_each(|output| self.carry_out(output));
        }
    }

    fn require(&mut self, holds: bool, property: LinkProperty) {
        self.events.extend((!holds).then_some(RankEvent::Broke(property)));
    }

    fn carry_out(&mut self, output: Output<()>) {
        match output {
            Output::Locate { attempt, address } => {
                self.rank.locating.insert(attempt);
                self.link(LinkInput::Locate { attempt, address });
            }
            Output::Decline { address, decline } => {
                self.link(LinkInput::Decline { address, decline })
            }
            Output::ToCtx(link, message) => self.send_on(link, Frame::ToCtx(message)),
            Output::ToGen(link, message) => self.send_on(link, Frame::ToGen(message)),
            Output::Open(flow, _) => drop(self.rank.flows.insert(flow, 0)),
            Output::Start(flow, operation) => {
                let index = self.rank.flows.remove(&flow).unwrap_or_default();
                self.rank.flows.extend((operation.part != Part::ALL).then_some((flow, index + 1)));
                self.inputs.push_back(Input::Ended { flow, index, result: Ok(0) });
            }
            Output::Halt(flow) => drop(self.rank.flows.remove(&flow)),
            Output::Arm(timer) => drop(self.rank.timers.insert(timer)),
            Output::Disarm(timer) => drop(self.rank.timers.remove(&timer)),
            Output::Finished(finished) => {
                let result = finished.result.map(drop).map_err(|error| error.cause());
                self.events.push(RankEvent::Finished(result));
                if finished.side == Side::Gen {
                    self.link(LinkInput::Ended {
                        attempt: finished.attempt,
                        failed: result.is_err(),
                    });
                }
            }
            Output::HoldEnded(attempt, _) => self.link(LinkInput::Ended { attempt, failed: false }),
            Output::Sever(..) => self.require(false, LinkProperty::Orderly),
            _ => {}
        }
    }

    /// The request core may still write to a link that has gone down, which the driver ignores.
    fn send_on(&mut self, link: Link, frame: Frame) {
        let Some(&end) = self.rank.ends.get(&link.id) else { return };
        let LinkEnd::Bound(backend) = end else {
            return self.require(false, LinkProperty::Orderly);
        };
        self.require(link.streamed == is_streamed(backend), LinkProperty::SameBackend);
        self.events.push(RankEvent::Send(link.id, frame));
    }

    pub fn link(&mut self, input: LinkInput) {
        let mut outputs = VecDeque::new();
        self.rank.links.step(input, &mut outputs);
        while let Some(output) = outputs.pop_front() {
            match self.carry_out_link(output) {
                Ok(Some(answer)) => self.rank.links.step(answer, &mut outputs),
                Ok(None) => {}
                Err(property) => self.require(false, property),
            }
        }
    }

    fn carry_out_link(&mut self, output: LinkOutput) -> Result<Option<LinkInput>, LinkProperty> {
        let end =
            |rank: &LinkRank, link| rank.ends.get(&link).copied().ok_or(LinkProperty::Orderly);
        let event = match output {
            LinkOutput::Resolve { lookup, name } => {
                let to = name.parse().map_err(|_| LinkProperty::Orderly)?;
                if !self.scenario.names {
                    return Ok(Some(LinkInput::Resolved { lookup, result: Ok(vec![to]) }));
                }
                RankEvent::Lookup(lookup, to, self.rank.locating.clone())
            }
            LinkOutput::Connect(link, to) => {
                self.rank.ends.insert(link, LinkEnd::Bare);
                RankEvent::Dial(link, to, self.rank.locating.clone())
            }
            LinkOutput::Send(link, frame) => {
                let known = append_frame_in(self.scenario.version, &frame, &mut Vec::new()).is_ok();
                self.require(known, LinkProperty::Orderly);
                end(self.rank, link).map(|_| RankEvent::Send(link, frame))?
            }
            LinkOutput::Prepare(link, backend) => {
                end(self.rank, link)?;
                let terms = self.set_up(link, LinkEnd::Prepared(backend)).map(|()| terms());
                return Ok(self.answer(link, HandshakeEvent::Prepared(terms)));
            }
            LinkOutput::Attach { link, .. } => {
                let LinkEnd::Prepared(backend) = end(self.rank, link)? else {
                    return Err(LinkProperty::Orderly);
                };
                let attached = self.set_up(link, LinkEnd::Attached(backend));
                let event = match attached {
                    Ok(()) if backend == Backend::Ucx => HandshakeEvent::Unproven(terms()),
                    _ => HandshakeEvent::Attached(attached.map(|()| is_streamed(Some(backend)))),
                };
                return Ok(self.answer(link, event));
            }
            LinkOutput::Prove(link) => {
                let LinkEnd::Attached(backend @ Backend::Ucx) = end(self.rank, link)? else {
                    return Err(LinkProperty::Orderly);
                };
                let proved = HandshakeEvent::Proved(self.set_up(link, LinkEnd::Proved(backend)));
                let checks = self.rank.side == Side::Gen;
                return Ok(if checks { self.answer(link, proved) } else { None });
            }
            LinkOutput::Open { link, binding, .. } => {
                let backend = match (end(self.rank, link)?, binding.routes.is_empty()) {
                    (LinkEnd::Bare, true) => None,
                    (LinkEnd::Attached(Backend::Ucx), _) => return Err(LinkProperty::BestPath),
                    (LinkEnd::Attached(backend) | LinkEnd::Proved(backend), false) => Some(backend),
                    _ => return Err(LinkProperty::SameBackend),
                };
                self.rank.ends.insert(link, LinkEnd::Bound(backend));
                RankEvent::Opened(link, backend)
            }
            LinkOutput::Close(link, closure) => {
                self.rank.answers.remove(&link);
                let was_open = self.rank.ends.remove(&link).is_some();
                self.require(
                    was_open && closure.error.cause() != Cause::Protocol,
                    LinkProperty::Orderly,
                );
                RankEvent::Closed(link)
            }
            LinkOutput::Deliver(input) => {
                self.inputs.push_back(input.clone());
                let (attempt, answer) = match input {
                    Input::Located { attempt, team } => (attempt, Ok(team)),
                    Input::Fail { attempt, error } => (attempt, Err(error)),
                    _ => return Ok(None),
                };
                let was_waiting = self.rank.locating.remove(&attempt);
                self.require(was_waiting, LinkProperty::LocatedOnce);
                RankEvent::Answered(attempt, answer)
            }
        };
        self.events.push(event);
        Ok(None)
    }

    fn answer(&mut self, link: LinkId, event: HandshakeEvent) -> Option<LinkInput> {
        if !self.scenario.fabric {
            return Some(LinkInput::Handshake(link, event));
        }
        let earlier = self.rank.answers.insert(link, event);
        self.require(earlier.is_none(), LinkProperty::Orderly);
        None
    }

    pub fn hear_answer(&mut self, link: LinkId) {
        if let Some(event) = self.rank.answers.remove(&link) {
            self.link(LinkInput::Handshake(link, event));
        }
    }

    /// Takes a back end one step further, if its condition allows.
    fn set_up(&mut self, link: LinkId, step: LinkEnd) -> Result<(), Error> {
        use Condition::*;
        let tcp = matches!(step, LinkEnd::Prepared(Backend::Tcp) | LinkEnd::Attached(Backend::Tcp));
        let condition = &mut self.conditions[usize::from(tcp)];
        let fails = match (*condition, self.rank.side, step) {
            (GenCannotPrepare, Side::Gen, LinkEnd::Prepared(_))
            | (CtxCannotPrepare, Side::Ctx, LinkEnd::Prepared(_))
            | (CtxCannotAttach, Side::Ctx, LinkEnd::Attached(_))
            | (GenCannotAttach, Side::Gen, LinkEnd::Attached(_)) => true,
            (GenCannotAttachOnce, Side::Gen, LinkEnd::Attached(_)) => {
                *condition = Works;
                true
            }
            (PathFails(times), Side::Gen, LinkEnd::Proved(_)) => {
                *condition = if times > 1 { PathFails(times - 1) } else { Works };
                true
            }
            _ => false,
        };
        self.rank.ends.insert(link, if fails { LinkEnd::Bare } else { step });
        let proves = matches!(step, LinkEnd::Proved(_));
        let cause = if proves { Cause::Unreachable } else { Cause::Unavailable };
        if fails { Err(Error::new(cause, "no")) } else { Ok(()) }
    }
}

fn is_streamed(backend: Option<Backend>) -> bool {
    backend != Some(Backend::Shm)
}

fn terms() -> Terms {
    Terms { connect_info: Vec::new(), checksums: false, preferred_chunk: 0, largest_chunk: 0 }
}
