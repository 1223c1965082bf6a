//! The ranks and their links: what can happen, and whether it was right.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use kvferry::internals::proto::{
    CtxTeam, Direction, Effect, Input, Link, Output, Part, RankId, Stage, Submission, Timer, ToCtx,
    Want,
};
use kvferry::{Cause, Error, RequestId, Ticket};

use super::rank::{ATTEMPT, GroupRank};
use super::{ANY_TEAM, FORGOTTEN, GroupScenario, ONE_TEAM, PROMPT, RESTARTS, SETTLES};
use crate::Fault;

const ID: RequestId = 7;

/// Ranks, teams and links are named by number. Gen's team comes after ctx's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupAction {
    Submit {
        rank: u8,
    },
    Locate {
        rank: u8,
    },
    /// The rank hears its oldest frame on the link, or that the link is lost.
    Hear {
        rank: u8,
        link: u64,
    },
    Round {
        team: u8,
    },
    Expire {
        rank: u8,
        timer: Timer,
        early: bool,
    },
    Cancel {
        rank: u8,
    },
    Unreachable {
        rank: u8,
    },
    /// The frames on their way are lost.
    Break {
        link: u64,
    },
}

impl GroupAction {
    fn fault(self) -> Option<Fault> {
        match self {
            Self::Cancel { .. } => Some(Fault::Cancel),
            Self::Unreachable { .. } => Some(Fault::Unreachable),
            Self::Break { .. } => Some(Fault::Break),
            Self::Expire { early: true, .. } => Some(Fault::Timer),
            _ => None,
        }
    }
}

impl GroupScenario {
    fn ctx_ranks(&self) -> u8 {
        self.teams * self.ctx_size
    }

    fn team_of(&self, rank: u8) -> u8 {
        (rank / self.ctx_size).min(self.teams)
    }

    fn members(&self, team: u8) -> Range<u8> {
        let first = team * self.ctx_size;
        first..first + if team < self.teams { self.ctx_size } else { self.gen_size }
    }

    fn link(&self, ctx: u8, decode: u8) -> Link {
        let id = (decode - self.ctx_ranks()) * self.ctx_ranks() + ctx;
        Link { id: id.into(), streamed: (ctx + decode) % 2 == 1 }
    }

    /// A link's ctx rank and its gen rank.
    fn ends(&self, link: u64) -> [u8; 2] {
        [link as u8 % self.ctx_ranks(), self.ctx_ranks() + link as u8 / self.ctx_ranks()]
    }

    fn ctx_team_of(&self, link: u64) -> u8 {
        self.team_of(self.ends(link)[0])
    }

    fn submission(&self, rank: u8) -> Submission {
        let tables = Arc::new(vec![vec![Some(0)]]);
        if rank < self.ctx_ranks() {
            let restarts_deadline = self.restarts;
            let direction = Direction::Send { tokens: 1, receivers: None, restarts_deadline };
            return Submission { id: ID, tables, awaits: false, direction };
        }
        let each = |team: u8| Ticket::for_instance(&format!("ctx:{team}"), team.into(), ID);
        let ticket = Ticket::any_of((0..self.teams).map(each)).expect("the teams differ");
        Submission::receive(ticket, Arc::new(Want { tokens: 1, ranges: Vec::new() }), tables)
    }
}

fn team_at(address: &str) -> u8 {
    address["ctx:".len()..].parse().expect("the port is the team")
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Wire {
    /// What is on its way to ctx, and to gen.
    inbound: [VecDeque<Input>; 2],
    broken: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupWorld {
    senders: &'static [u8],
    ranks: Vec<Arc<GroupRank>>,
    wires: Vec<Wire>,
    faults: u8,
    /// There has been a fault other than a cancel.
    unannounced: bool,
    pub(super) broken: Option<&'static str>,
}

impl GroupWorld {
    pub(super) fn new(scenario: &GroupScenario, senders: &'static [u8]) -> Self {
        let ranks = (0..=scenario.teams).flat_map(|team| {
            let (instance, size) = (team.into(), scenario.members(team).len() as u32);
            (0..size).map(move |rank| Arc::new(GroupRank::new(RankId { instance, rank, size })))
        });
        let wires = vec![Wire::default(); usize::from(scenario.ctx_ranks() * scenario.gen_size)];
        Self { senders, ranks: ranks.collect(), wires, faults: 0, unannounced: false, broken: None }
    }

    fn rank(&self, rank: u8) -> &GroupRank {
        &self.ranks[usize::from(rank)]
    }

    fn rank_mut(&mut self, rank: u8) -> &mut GroupRank {
        Arc::make_mut(&mut self.ranks[usize::from(rank)])
    }

    fn team(&self, scenario: &GroupScenario, team: u8) -> impl Iterator<Item = &GroupRank> {
        scenario.members(team).map(|rank| self.rank(rank))
    }

    pub(super) fn is_received(&self, scenario: &GroupScenario) -> bool {
        self.team(scenario, scenario.teams).all(|rank| rank.completed == Some(true))
    }

    fn tally(&self, scenario: &GroupScenario, team: u8) -> Input {
        Input::Tally(self.team(scenario, team).map(|rank| rank.core.ballot()).collect())
    }

    /// What can happen, other than timers and faults.
    fn moves(&self, scenario: &GroupScenario) -> Vec<GroupAction> {
        let mut moves = Vec::new();
        for (rank, state) in (0..).zip(&self.ranks) {
            let team = scenario.team_of(rank);
            let has_request = team == scenario.teams || self.senders.contains(&team);
            moves.extend(
                (has_request && state.deadlines == 0).then_some(GroupAction::Submit { rank }),
            );
            moves.extend(state.locating.is_some().then_some(GroupAction::Locate { rank }));
        }
        for (link, wire) in (0..).zip(&self.wires) {
            let waiting = scenario.ends(link).into_iter().zip(&wire.inbound);
            let waiting = waiting.filter(|(_, queue)| !queue.is_empty());
            moves.extend(waiting.map(|(rank, _)| GroupAction::Hear { rank, link }));
        }
        // A round that changes no core is left out.
        for team in 0..=scenario.teams {
            let changes = |rank: &GroupRank| {
                let mut core = rank.core.clone();
                core.step(self.tally(scenario, team), &mut Vec::new());
                core != rank.core
            };
            let voted = self.team(scenario, team).any(|rank| !rank.core.closing().is_empty());
            let matters = voted && self.team(scenario, team).any(changes);
            moves.extend(matters.then_some(GroupAction::Round { team }));
        }
        moves
    }

    pub(super) fn actions(&self, scenario: &GroupScenario, actions: &mut Vec<GroupAction>) {
        if self.broken.is_some() {
            return;
        }
        let mut all = self.moves(scenario);
        let early = !all.is_empty();
        for (rank, state) in (0..).zip(&self.ranks) {
            // A rank that submits after its team's deadline is left to the request models.
            let submitted = |it: &GroupRank| it.deadlines > 0;
            if !submitted(state) || self.team(scenario, scenario.team_of(rank)).all(submitted) {
                let expire = |&timer| GroupAction::Expire { rank, timer, early };
                all.extend(state.timers.iter().map(expire));
            }
            all.extend(state.is_open().then_some(GroupAction::Cancel { rank }));
            all.extend(state.locating.is_some().then_some(GroupAction::Unreachable { rank }));
        }
        let whole = (0..).zip(&self.wires).filter(|(_, wire)| !wire.broken);
        all.extend(whole.map(|(link, _)| GroupAction::Break { link }));
        let allowed = |fault| self.faults < scenario.budget && scenario.faults.contains(&fault);
        actions.extend(all.into_iter().filter(|action| action.fault().is_none_or(allowed)));
    }

    pub(super) fn after(&self, scenario: &GroupScenario, action: GroupAction) -> Self {
        let mut next = self.clone();
        next.faults += u8::from(action.fault().is_some());
        next.unannounced |= action.fault().is_some_and(|fault| fault != Fault::Cancel);
        next.apply(scenario, action);
        next.judge(scenario);
        if next.moves(scenario).is_empty() {
            next.judge_idle(scenario);
        }
        next
    }

    fn apply(&mut self, scenario: &GroupScenario, action: GroupAction) {
        let fail = |cause| Input::Fail { attempt: ATTEMPT, error: Error::new(cause, "") };
        let (rank, input) = match action {
            GroupAction::Submit { rank } => {
                let (state, mut outputs) = (self.rank_mut(rank), Vec::new());
                state
                    .core
                    .submit(scenario.submission(rank), (), &mut outputs)
                    .expect("it has room");
                self.carry_out(scenario, rank, outputs);
                let ready = Input::Ready { attempt: ATTEMPT, part: Part::ALL, aux: None };
                (rank, if rank < scenario.ctx_ranks() { ready } else { Input::Writable(ATTEMPT) })
            }
            GroupAction::Locate { rank } | GroupAction::Unreachable { rank } => {
                let team = team_at(&self.rank_mut(rank).locating.take().expect("it is locating"));
                let links: Vec<_> =
                    scenario.members(team).map(|ctx| scenario.link(ctx, rank)).collect();
                let cut_off = links.iter().any(|link| self.wires[link.id as usize].broken);
                let team = CtxTeam { instance: team.into(), ..links.into() };
                if cut_off || action.fault().is_some() {
                    (rank, fail(Cause::Unreachable))
                } else {
                    (rank, Input::Located { attempt: ATTEMPT, team })
                }
            }
            GroupAction::Hear { rank, link } => return self.hear(scenario, rank, link),
            GroupAction::Round { team } => {
                let tally = self.tally(scenario, team);
                for rank in scenario.members(team) {
                    self.step(scenario, rank, tally.clone());
                }
                return;
            }
            GroupAction::Expire { rank, timer, .. } => {
                self.rank_mut(rank).timers.remove(&timer);
                (rank, Input::Expired(timer))
            }
            GroupAction::Cancel { rank } => (rank, fail(Cause::Cancelled)),
            GroupAction::Break { link } => {
                let [ctx, decode] = scenario.ends(link);
                let lost =
                    Input::LinkDown(scenario.link(ctx, decode), Error::new(Cause::PeerLost, ""));
                let inbound = [[lost.clone()].into(), [lost].into()];
                return self.wires[link as usize] = Wire { inbound, broken: true };
            }
        };
        self.step(scenario, rank, input);
    }

    fn hear(&mut self, scenario: &GroupScenario, rank: u8, link: u64) {
        let on_gen = rank >= scenario.ctx_ranks();
        let input = self.wires[link as usize].inbound[usize::from(on_gen)].pop_front();
        let of_another_team = |used| scenario.ctx_team_of(used) != scenario.ctx_team_of(link);
        let irrelevant = on_gen && self.rank(rank).used_links().any(of_another_team);
        let effect = self.step(scenario, rank, input.expect("something is on its way"));
        // Bytes from a second team are the graver fault, so they are judged first.
        self.judge(scenario);
        self.require(FORGOTTEN, !irrelevant || effect == Effect::Stale);
    }

    fn step(&mut self, scenario: &GroupScenario, rank: u8, input: Input) -> Effect {
        let mut outputs = Vec::new();
        let state = self.rank_mut(rank);
        let effect = state.core.step(input, &mut outputs);
        state.locating.take_if(|_| state.core.stage(ATTEMPT) != Some(Stage::Locating));
        self.carry_out(scenario, rank, outputs);
        effect
    }

    fn carry_out(&mut self, scenario: &GroupScenario, rank: u8, outputs: Vec<Output<()>>) {
        let mut inputs = Vec::new();
        for output in outputs {
            match output {
                Output::ToCtx(link, message) => self.post(link, 0, Input::FromGen(link, message)),
                Output::ToGen(link, message) => self.post(link, 1, Input::FromCtx(link, message)),
                Output::Decline { address, decline } => {
                    for ctx in scenario.members(team_at(&address)) {
                        let link = scenario.link(ctx, rank);
                        self.post(link, 0, Input::FromGen(link, ToCtx::Decline(decline.clone())));
                    }
                }
                Output::Sever(..) => self.require(SETTLES, false),
                other => inputs.extend(self.rank_mut(rank).carry_out(other)),
            }
        }
        for input in inputs {
            self.step(scenario, rank, input);
        }
    }

    fn post(&mut self, link: Link, end: usize, input: Input) {
        let wire = &mut self.wires[link.id as usize];
        wire.inbound[end].extend((!wire.broken).then_some(input));
    }

    /// The first property to break counts.
    fn require(&mut self, property: &'static str, holds: bool) {
        self.broken = self.broken.or((!holds).then_some(property));
    }

    fn judge(&mut self, scenario: &GroupScenario) {
        let (mut served_by, mut one_team) = (BTreeSet::new(), true);
        for rank in self.team(scenario, scenario.teams) {
            let teams: BTreeSet<_> = rank.used_links().map(|it| scenario.ctx_team_of(it)).collect();
            one_team &= teams.len() <= 1;
            if rank.completed == Some(true) {
                one_team &= rank.used_links().count() == usize::from(scenario.ctx_size);
                served_by.extend(teams);
            }
        }
        self.require(ONE_TEAM, one_team && served_by.len() <= 1);
        let on_time = (0..scenario.ctx_ranks()).map(|rank| self.rank(rank)).all(|rank| {
            let all_asked = rank.links.len() == usize::from(scenario.gen_size);
            (rank.deadlines == 0) || rank.deadlines == 1 + u8::from(scenario.restarts && all_asked)
        });
        self.require(RESTARTS, on_time);
    }

    /// For a state in which only a timer or a fault can follow.
    fn judge_idle(&mut self, scenario: &GroupScenario) {
        let has_ended = |team| !self.team(scenario, team).any(GroupRank::is_open);
        let mut verdicts = Vec::new();
        if let &[sender] = self.senders {
            let sent = self.team(scenario, sender).all(|rank| rank.completed == Some(true));
            let received = self.is_received(scenario);
            let others = (0..scenario.teams).filter(|&team| team != sender);
            let mut others = others.flat_map(|team| self.team(scenario, team));
            verdicts.extend([
                (ANY_TEAM, self.faults > 0 || (sent && received)),
                (FORGOTTEN, !received || others.all(|rank| rank.core.rows() == 0)),
                (PROMPT, has_ended(scenario.teams) && (self.unannounced || has_ended(sender))),
            ]);
        }
        let at_rest = self.ranks.iter().all(|rank| rank.timers.is_empty());
        let clean = self.ranks.iter().all(|rank| rank.core.rows() == 0 && rank.flows.is_empty());
        verdicts.push((SETTLES, !at_rest || clean));
        verdicts.into_iter().for_each(|(property, holds)| self.require(property, holds));
    }
}
