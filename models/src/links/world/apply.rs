//! What each action does to the world.

use kvferry::internals::proto::link::{HandshakeEvent, LinkId, LinkInput};
use kvferry::internals::proto::{Input, RankId};
use kvferry::internals::wire::Frame;
use kvferry::{Cause, Error, Side};

use super::{GEN, LinkAction, LinkWorld, SharedRank};
use crate::links::network::{Callee, Target, Wire};
use crate::links::rank::{DEAD, LinkEnd, LinkRank, RankEvent, RankTurn};
use crate::links::{LinkProperty, LinkScenario};

/// What a rank's link core hears when it reads a frame, or the end of the stream.
fn read(link: LinkId, frame: Option<Frame>) -> LinkInput {
    match frame {
        Some(frame) => LinkInput::Handshake(link, HandshakeEvent::Frame(frame)),
        None => LinkInput::Close(link, Error::new(Cause::PeerLost, "lost")),
    }
}

impl LinkWorld {
    pub(in crate::links) fn after(&self, scenario: &LinkScenario, action: LinkAction) -> Self {
        let mut next = Self { shown: 0, ..self.clone() };
        let events = next.apply(scenario, action);
        next.judge_step(scenario, self, action, &events);
        next.network.sweep();
        next.ticked &= !next.network.is_quiet();
        next.judge_rest(scenario);
        next
    }

    /// Returns what gen did.
    fn apply(&mut self, scenario: &LinkScenario, action: LinkAction) -> Vec<RankEvent> {
        use LinkAction::*;
        let disturbs = matches!(action, FailLookup(_) | FailDial(_) | Break(_) | Restart);
        if disturbs || matches!(action, Cancel(_) | Stop) {
            self.budget -= 1;
            self.must_complete = false;
        }
        self.budget -= u8::from(matches!(action, Shortage { .. }));
        self.undisturbed &= !disturbs && !matches!(action, Expire { .. });
        let input = match action {
            Call => {
                let call = scenario.calls[self.calls];
                self.calls += 1;
                let LinkRank { requests, ends, .. } = &*self.ranks[GEN];
                let searching = ends.values().any(|end| !matches!(end, LinkEnd::Bound(_)));
                self.overlapped |= scenario.full.is_some() && (requests.rows() > 0 || searching);
                return self.run(scenario, GEN, |turn| turn.call(call));
            }
            Submit { rank, id } => {
                self.unsent.remove(&(rank, id));
                self.run(scenario, rank, |turn| turn.send(id));
                return Vec::new();
            }
            Resolve(lookup) | FailLookup(lookup) => {
                let found = self.network.lookups.remove(&lookup).filter(|_| !disturbs);
                let result = found
                    .map(|it| vec![DEAD, it.address])
                    .ok_or(Error::new(Cause::Unreachable, "no"));
                LinkInput::Resolved { lookup, result }
            }
            Connect(link) if self.wire(link).target.address != DEAD => {
                self.accept(scenario, link);
                LinkInput::Handshake(link, HandshakeEvent::Greeted { version: scenario.version })
            }
            Connect(link) | FailDial(link) => read(link, None),
            CtxReads(link) => {
                let wire = self.wire(link);
                if let (Some(callee), frame) = (wire.callee, wire.to_ctx.frames.pop_front()) {
                    self.run(scenario, callee.rank, |turn| turn.link(read(callee.link, frame)));
                }
                return Vec::new();
            }
            GenReads(link) => read(link, self.wire(link).to_gen.frames.pop_front()),
            Answer { rank, link } => {
                let events = self.run(scenario, rank, |turn| turn.hear_answer(link));
                return if rank == GEN { events } else { Vec::new() };
            }
            Shortage { rank: GEN } => LinkInput::Shortage,
            Shortage { rank } => {
                self.run(scenario, rank, |turn| turn.link(LinkInput::Shortage));
                return Vec::new();
            }
            Tick { rank: GEN } => LinkInput::Tick,
            Tick { rank } => {
                self.ticked = true;
                self.run(scenario, rank, |turn| turn.link(LinkInput::Tick));
                return Vec::new();
            }
            Expire { rank, timer } => {
                let events = self.run(scenario, rank, |turn| turn.request(Input::Expired(timer)));
                return if rank == GEN { events } else { Vec::new() };
            }
            Break(link) => {
                let wire = self.wire(link);
                for stream in [&mut wire.to_ctx, &mut wire.to_gen] {
                    stream.frames.clear();
                    stream.ended = true;
                }
                return Vec::new();
            }
            Restart => {
                for wire in self.network.wires.values_mut().filter(|it| it.callee.is_some()) {
                    wire.to_ctx.abandon();
                    wire.to_gen.ended = true;
                }
                self.start_ctx(scenario);
                return Vec::new();
            }
            Cancel(attempt) => {
                let error = Error::new(Cause::Cancelled, "cancelled");
                return self
                    .run(scenario, GEN, |turn| turn.request(Input::Fail { attempt, error }));
            }
            Stop => {
                return self.run(scenario, GEN, |turn| {
                    turn.request(Input::Stop(Error::new(Cause::ShutDown, "stopped")));
                    turn.link(LinkInput::Stop);
                });
            }
        };
        self.run(scenario, GEN, |turn| turn.link(input))
    }

    fn wire(&mut self, link: LinkId) -> &mut Wire {
        self.network.wires.get_mut(&link).expect("an action names an open connection")
    }

    /// Starts the ctx team as a new instance.
    pub(super) fn start_ctx(&mut self, scenario: &LinkScenario) {
        self.instance += 1;
        self.ranks.truncate(GEN + 1);
        for rank in 0..scenario.ctx_ranks {
            let rank_id = RankId { instance: self.instance, rank, size: scenario.ctx_ranks };
            self.ranks.push(SharedRank::new(LinkRank::new(scenario, Side::Ctx, rank_id)));
            let index = self.ranks.len() - 1;
            if scenario.ctx_first {
                self.run(scenario, index, |turn| scenario.ids().for_each(|id| turn.send(id)));
            } else {
                self.unsent.extend(scenario.ids().map(|id| (index, id)));
            }
        }
    }

    fn accept(&mut self, scenario: &LinkScenario, gen_link: LinkId) {
        let rank = GEN + 1 + usize::from(self.wire(gen_link).target.address.port());
        let mut link = 0;
        let events = self.turn(scenario, rank, |turn| link = turn.accept());
        self.wire(gen_link).callee = Some(Callee { rank, instance: self.instance, link });
        events.iter().for_each(|event| self.ctx_did(rank, event));
    }

    fn turn(
        &mut self,
        scenario: &LinkScenario,
        rank: usize,
        work: impl FnOnce(&mut RankTurn),
    ) -> Vec<RankEvent> {
        let mut changed = LinkRank::clone(&self.ranks[rank]);
        let mut turn = RankTurn::new(&mut changed, scenario, &mut self.conditions);
        work(&mut turn);
        let events = turn.finish();
        self.ranks[rank] = SharedRank::new(changed);
        events
    }

    /// Gives a rank a turn, and passes what it does on to the network.
    fn run(
        &mut self,
        scenario: &LinkScenario,
        rank: usize,
        work: impl FnOnce(&mut RankTurn),
    ) -> Vec<RankEvent> {
        let events = self.turn(scenario, rank, work);
        for event in &events {
            if rank == GEN { self.gen_did(event) } else { self.ctx_did(rank, event) }
        }
        events
    }

    fn gen_did(&mut self, event: &RankEvent) {
        match *event {
            RankEvent::Lookup(lookup, address, ref waiting) => {
                self.network.lookups.insert(lookup, Target { address, waiting: waiting.clone() });
            }
            RankEvent::Dial(link, address, ref waiting) => {
                let wire = Wire::new(Target { address, waiting: waiting.clone() });
                self.network.wires.insert(link, wire);
            }
            RankEvent::Send(link, ref frame) => {
                let wire = self.wire(link);
                wire.sent += 1;
                wire.to_ctx.push(frame.clone());
            }
            RankEvent::Opened(link, backend) => self.wire(link).backend = backend,
            RankEvent::Closed(link) => {
                let wire = self.wire(link);
                wire.to_gen.abandon();
                wire.to_ctx.ended = true;
            }
            RankEvent::Broke(property) => self.require(false, property),
            RankEvent::Answered(..) | RankEvent::Interrupted { .. } | RankEvent::Finished(..) => {}
        }
    }

    fn ctx_did(&mut self, rank: usize, event: &RankEvent) {
        let callee = |link| Callee { rank, instance: self.instance, link };
        match *event {
            RankEvent::Send(link, ref frame) => {
                let wire = self.network.accepted_as(callee(link));
                wire.into_iter().for_each(|wire| wire.to_gen.push(frame.clone()));
            }
            RankEvent::Opened(link, backend) => {
                let wire = self.network.accepted_as(callee(link));
                let same = wire.is_some_and(|wire| wire.backend == backend);
                self.require(same, LinkProperty::SameBackend);
            }
            RankEvent::Closed(link) => {
                if let Some(wire) = self.network.accepted_as(callee(link)) {
                    wire.to_ctx.abandon();
                    wire.to_gen.ended = true;
                }
            }
            RankEvent::Interrupted { .. } => {
                self.require(!self.must_complete, LinkProperty::KeptWhileNeeded)
            }
            RankEvent::Broke(property) => self.require(false, property),
            _ => {}
        }
    }
}
