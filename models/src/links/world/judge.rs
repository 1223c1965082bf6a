//! Checks the properties that one rank cannot, and notes the hard cases.

use kvferry::internals::proto::link::TICKS_PER_TIMEOUT;
use kvferry::internals::proto::{CtxTeam, Stage, ToCtx};
use kvferry::internals::wire::Frame;
use kvferry::{Backend, Cause, Side};

use super::{GEN, LinkAction, LinkWorld, SharedRank};
use crate::links::network::{Target, Wire};
use crate::links::rank::{DEAD, LinkEnd, RankEvent};
use crate::links::scenario::GenCall;
use crate::links::{LinkCase, LinkProperty, LinkScenario};

/// More lookups and dials, and more frames from gen on one link, than any model needs.
const MAX_DIALS: u64 = 20;
const MAX_FRAMES: u8 = 20;

impl LinkWorld {
    /// The first property that breaks is kept.
    pub(super) fn require(&mut self, holds: bool, property: LinkProperty) {
        self.broken = self.broken.or((!holds).then_some(property));
    }

    fn note(&mut self, shows: bool, case: LinkCase) {
        self.shown |= u32::from(shows) << case as u8;
    }

    /// The lookup or dial that an action of gen's concerns.
    fn target(&self, action: LinkAction) -> Option<&Target> {
        use LinkAction::*;
        match action {
            Resolve(lookup) | FailLookup(lookup) => self.network.lookups.get(&lookup),
            Connect(link) | FailDial(link) | GenReads(link) => {
                Some(&self.network.wires[&link].target)
            }
            _ => None,
        }
    }

    fn is_one_team(&self, team: &CtxTeam) -> bool {
        let callees = team.links.iter().map(|link| self.network.wires.get(&link.id)?.callee);
        let places = callees.map(|callee| callee.map(|it| (it.rank, it.instance)));
        places.eq((GEN + 1..self.ranks.len()).map(|rank| Some((rank, team.instance))))
    }

    /// Judges what gen did in one action, which led from `before` to this state.
    pub(super) fn judge_step(
        &mut self,
        scenario: &LinkScenario,
        before: &Self,
        action: LinkAction,
        events: &[RankEvent],
    ) {
        let (target, ticked) = (before.target(action), action == LinkAction::Tick { rank: GEN });
        let mut search_failed = false;
        for event in events {
            match event {
                RankEvent::Answered(_, Ok(team)) => {
                    let right = self.is_one_team(team) && !scenario.other_model;
                    self.require(right, LinkProperty::RightTeam);
                }
                // An incompatible team is the peer's answer, room is judged below, and a stop fails everything.
                RankEvent::Answered(attempt, Err(error)) => {
                    let shared = matches!(
                        error.cause(),
                        Cause::Incompatible | Cause::ShutDown | Cause::Busy
                    );
                    let own = target.is_some_and(|target| target.waiting.contains(attempt));
                    self.require(shared || own, LinkProperty::OwnDial);
                    self.note(error.detail().contains("has restarted"), LinkCase::MixedInstances);
                    search_failed |= !shared;
                }
                RankEvent::Lookup(number, _, waiting) | RankEvent::Dial(number, _, waiting) => {
                    self.require(*number < MAX_DIALS, LinkProperty::Finite);
                    self.note(search_failed && !waiting.is_empty(), LinkCase::SecondSearch);
                    self.note(target.is_some_and(|it| it.address == DEAD), LinkCase::NextAddress);
                }
                RankEvent::Interrupted { by_choice } => {
                    self.require(!by_choice && !self.must_complete, LinkProperty::KeptWhileNeeded);
                }
                RankEvent::Closed(link) => {
                    let heard =
                        before.network.wires.get(link).and_then(|it| it.to_gen.frames.front());
                    let asked =
                        action == LinkAction::GenReads(*link) && heard == Some(&Frame::Vacate);
                    self.note(ticked, LinkCase::Reaped);
                    self.note(asked, LinkCase::Vacated);
                }
                RankEvent::Send(_, Frame::InUse) => self.note(true, LinkCase::Crossed),
                RankEvent::Finished(Err(Cause::Busy)) => {
                    self.require(self.overlapped, LinkProperty::GivesWay);
                    self.note(true, LinkCase::Refused);
                    // Its decline may find no room either.
                    self.undisturbed = false;
                }
                RankEvent::Finished(Ok(())) => {
                    let ends = &before.ranks[GEN].ends;
                    let lost_one = ends.len() < scenario.ctx_ranks as usize;
                    // The first lookup and the first link have the first two numbers.
                    self.note(self.must_complete && !ends.contains_key(&1), LinkCase::Redialled);
                    self.note(true, LinkCase::Completed);
                    self.note(lost_one, LinkCase::Outlived);
                    self.note(self.instance > 1, LinkCase::Recovered);
                }
                RankEvent::Finished(Err(cause)) => {
                    self.require(!self.must_complete, LinkProperty::Completes);
                    self.note(*cause == Cause::Incompatible, LinkCase::Incompatible);
                }
                RankEvent::Opened(link, backend) if scenario.fabric => {
                    let is_later = self.must_complete && *link > 1;
                    self.note(*backend == Some(Backend::Tcp), LinkCase::Detoured);
                    self.note(*backend == Some(Backend::Ucx) && is_later, LinkCase::Healed);
                }
                RankEvent::Send(..) | RankEvent::Opened(..) | RankEvent::Broke(_) => {}
            }
        }
        let few = self.network.wires.values().all(|wire| wire.sent < MAX_FRAMES);
        self.require(few, LinkProperty::Finite);
        let within_limit = self.ranks.iter().all(|rank| {
            rank.ends.values().filter(|end| **end != LinkEnd::Bare).count() <= rank.max_peers
        });
        self.require(within_limit, LinkProperty::GivesWay);
        self.note_frame(before, action);
        if scenario.version == 1 && scenario.expiring == Some(Side::Gen) {
            self.judge_parking(ticked, events);
        }
        if scenario.fabric && scenario.budget == 0 && ticked {
            self.judge_trials(events);
        }
        if scenario.version == 1 {
            self.judge_asks(scenario);
        }
        if let LinkAction::Shortage { rank } = action {
            self.judge_shortage(before, rank);
        }
        // The driver ends a shutdown once its link core is empty.
        let has_work = |it: &SharedRank| !it.ends.is_empty() || !it.locating.is_empty();
        let ends_early = self.ranks.iter().any(|it| it.links.is_empty() && has_work(it));
        self.require(!ends_early, LinkProperty::KeptWhileNeeded);
    }

    /// A tick dials only for a trial, and the pause before each is twice the last.
    fn judge_trials(&mut self, events: &[RankEvent]) {
        let (trials, ticks) = (self.trials.0, self.trials.1 + 1);
        let dials = events.iter().any(|event| matches!(event, RankEvent::Dial(..)));
        self.require(!dials || ticks >= TICKS_PER_TIMEOUT << trials, LinkProperty::Finite);
        self.trials = if dials { (trials + 1, 0) } else { (trials, ticks) };
    }

    /// A ctx of version 1 cannot tell two receives of one send apart, so only one may be asking.
    fn judge_asks(&mut self, scenario: &LinkScenario) {
        let requests = &self.ranks[GEN].requests;
        let asking = requests.open_requests().map(|it| requests.stage(it.attempt));
        let asking = asking.filter(|&stage| stage == Some(Stage::Pulling)).count();
        self.require(asking <= scenario.ids().count(), LinkProperty::Orderly);
    }

    /// A rank that is short of descriptors gives up a link that nothing uses.
    fn judge_shortage(&mut self, before: &Self, rank: usize) {
        let is_bound = |end: &LinkEnd| matches!(end, LinkEnd::Bound(_));
        let at_rest = before.network.is_quiet() && before.ranks[GEN].requests.rows() == 0;
        let ends = &before.ranks[GEN].ends;
        if !at_rest || ends.is_empty() || !ends.values().all(is_bound) {
            return;
        }
        let asks = |wire: &Wire| wire.to_gen.frames.contains(&Frame::Vacate);
        let gives_way = match rank {
            GEN => self.ranks[GEN].ends.is_empty(),
            _ => self.network.wires.values().any(asks),
        };
        self.require(gives_way, LinkProperty::GivesWay);
    }

    /// A link of version 1 stays open for a transfer timeout after a decline. Here that is one
    /// whole tick, so it ends with the second.
    fn judge_parking(&mut self, ticked: bool, events: &[RankEvent]) {
        self.parked_ticks = self.parked_ticks.saturating_sub(ticked.into());
        for event in events {
            match event {
                RankEvent::Send(link, Frame::ToCtx(ToCtx::Decline(_)))
                    if matches!(self.ranks[GEN].ends.get(link), Some(LinkEnd::Bound(_))) =>
                {
                    self.parked_ticks = 2;
                }
                RankEvent::Closed(_) => {
                    let early = std::mem::take(&mut self.parked_ticks) > 0 && ticked;
                    self.require(!early, LinkProperty::KeptWhileNeeded);
                }
                _ => {}
            }
        }
    }

    fn note_frame(&mut self, before: &Self, action: LinkAction) {
        let (LinkAction::CtxReads(link) | LinkAction::GenReads(link)) = action else { return };
        let wire = &before.network.wires[&link];
        if action == LinkAction::GenReads(link) {
            let rejected = matches!(wire.to_gen.frames.front(), Some(Frame::Reject(_)));
            return self.note(rejected, LinkCase::Rejected);
        }
        let end = wire.callee.and_then(|callee| before.ranks[callee.rank].ends.get(&callee.link));
        match wire.to_ctx.frames.front() {
            Some(Frame::Propose { .. }) => {
                self.note(matches!(end, Some(LinkEnd::Attached(_))), LinkCase::Unattachable);
            }
            Some(Frame::ToCtx(ToCtx::Decline(_))) => {
                self.note(!matches!(end, Some(LinkEnd::Bound(_))), LinkCase::EarlyDecline);
                self.note(before.ranks[GEN].requests.stopped().is_some(), LinkCase::PartingDecline);
            }
            _ => {}
        }
    }

    /// Judges a state that only a fault or a request's timer can leave.
    pub(super) fn judge_rest(&mut self, scenario: &LinkScenario) {
        let mut moves = Vec::new();
        self.moves(scenario, &mut moves);
        if !moves.is_empty() {
            return;
        }
        let (decode, ctx) = (self.ranks[GEN].clone(), self.ranks[GEN + 1..].to_vec());
        self.require(decode.locating.is_empty(), LinkProperty::LocatedOnce);
        let receiving = decode.requests.open_requests().len() > 0;
        self.require(!(self.must_complete && receiving), LinkProperty::Completes);
        let still_sent = |call: &GenCall| match *call {
            GenCall::Receive(id)
            | GenCall::ReceiveElsewhere(id)
            | GenCall::ReceiveAtBoth(id)
            | GenCall::ReceiveAgain(id)
            | GenCall::Decline(id) => {
                ctx.iter().any(|rank| rank.requests.attempt(Side::Ctx, id).is_some())
            }
            GenCall::Hold(_) => false,
        };
        let untold = scenario.calls[..self.calls].iter().any(still_sent);
        self.require(!(self.undisturbed && untold), LinkProperty::DeclinesArrive);
        if self.next_timer().is_some() {
            return;
        }
        let detours = decode.ends.values().any(|end| *end == LinkEnd::Bound(Some(Backend::Tcp)));
        self.require(!(scenario.fabric && detours), LinkProperty::BestPath);
        // Either the whole team is linked, or nothing is.
        let linked = !decode.ends.is_empty();
        let expires =
            scenario.expiring.is_some_and(|side| side == Side::Gen || scenario.version >= 2);
        let may_link = decode.requests.stopped().is_none() && !scenario.other_model && !expires;
        let tidy = self.ranks.iter().enumerate().all(|(index, rank)| {
            let links = usize::from(linked) * if index == GEN { ctx.len() } else { 1 };
            let bound = rank.ends.values().filter(|end| matches!(end, LinkEnd::Bound(_))).count();
            let empty = rank.requests.rows() == 0 && rank.links.is_empty() != linked;
            empty && [rank.ends.len(), bound] == [links; 2]
        });
        self.require(tidy && (may_link || !linked), LinkProperty::NoLeak);
    }
}
