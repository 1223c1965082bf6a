//! The state of a link model, and what can happen in it.

mod apply;
mod judge;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use kvferry::internals::proto::link::{LinkId, LinkInput};
use kvferry::internals::proto::{Attempt, Interest, RankId, Timer};
use kvferry::{RequestId, Side};

use super::network::Network;
use super::rank::{DEAD, LinkRank};
use super::scenario::{Condition, Conditions, LinkFault};
use super::{LinkProperty, LinkScenario};

/// Gen's place among the ranks. Ctx's follow it.
const GEN: usize = 0;

/// A rank and its hash, shared by all the states in which it has not changed.
#[derive(Clone, Debug, PartialEq, Eq)]
struct SharedRank(u64, Arc<LinkRank>);

impl SharedRank {
    fn new(rank: LinkRank) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(&rank), Arc::new(rank))
    }
}

impl Hash for SharedRank {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

impl Deref for SharedRank {
    type Target = LinkRank;

    fn deref(&self) -> &LinkRank {
        &self.1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkAction {
    /// Gen's engine makes its next call.
    Call,
    Submit {
        rank: usize,
        id: RequestId,
    },
    Resolve(u64),
    /// A dial gets through its greeting, unless its address is dead.
    Connect(LinkId),
    /// The next frame arrives, or the end of the stream.
    CtxReads(LinkId),
    GenReads(LinkId),
    /// A back end ends a step of its set-up.
    Answer {
        rank: usize,
        link: LinkId,
    },
    Tick {
        rank: usize,
    },
    Expire {
        rank: usize,
        timer: Timer,
    },
    FailLookup(u64),
    FailDial(LinkId),
    Break(LinkId),
    Restart,
    Cancel(Attempt),
    Stop,
    Shortage {
        rank: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinkWorld {
    ranks: Vec<SharedRank>,
    network: Network,
    pub(super) conditions: Conditions,
    /// Ctx's present instance.
    instance: u64,
    /// How many calls gen has made.
    calls: usize,
    /// The sends that ctx's ranks have yet to submit.
    unsent: BTreeSet<(usize, RequestId)>,
    budget: u8,
    /// Every receive must complete: a back end works, the models match, and there was no fault.
    must_complete: bool,
    /// No network fault or restart has happened, and no timer has fired.
    undisturbed: bool,
    /// Gen has made a call during another's request or search, so one may have found no room.
    overlapped: bool,
    /// Ctx has ticked since the network was last quiet. Its next tick waits for that, which assumes
    /// that gen answers Vacate within a tick.
    ticked: bool,
    /// The ticks of gen's that a ctx of version 1 may still keep a decline for.
    parked_ticks: u8,
    /// The trials that gen has begun, and its ticks since the last. Counted in models without faults.
    trials: (u32, u32),
    pub(super) broken: Option<LinkProperty>,
    /// The hard cases that the last action showed, a bit each.
    pub(super) shown: u32,
}

impl LinkWorld {
    pub(super) fn new(scenario: &LinkScenario, conditions: Conditions) -> Self {
        let gen_rank = LinkRank::new(scenario, Side::Gen, RankId { instance: 0, rank: 0, size: 1 });
        let mut world = Self {
            ranks: vec![SharedRank::new(gen_rank)],
            network: Network::default(),
            conditions,
            instance: 0,
            calls: 0,
            unsent: BTreeSet::new(),
            budget: scenario.budget,
            must_complete: conditions.contains(&Condition::Works) && !scenario.must_fail(),
            undisturbed: true,
            overlapped: false,
            ticked: false,
            parked_ticks: 0,
            trials: (0, 0),
            broken: None,
            shown: 0,
        };
        world.start_ctx(scenario);
        world
    }

    pub(super) fn actions(&self, scenario: &LinkScenario, actions: &mut Vec<LinkAction>) {
        if self.broken.is_some() {
            return;
        }
        self.moves(scenario, actions);
        if actions.is_empty() {
            actions.extend(self.next_timer());
        }
        if self.budget > 0 {
            scenario.faults.iter().for_each(|&fault| self.faults(fault, actions));
        }
    }

    /// What happens by itself, with no fault and no timer of a request.
    fn moves(&self, scenario: &LinkScenario, actions: &mut Vec<LinkAction>) {
        let decode = &self.ranks[GEN];
        if self.calls < scenario.calls.len() && decode.requests.stopped().is_none() {
            actions.push(LinkAction::Call);
        }
        for &(rank, id) in &self.unsent {
            let asked = || self.ranks[rank].requests.interest(id) == Interest::Asked;
            if !scenario.is_reconsidered(id) || asked() {
                actions.push(LinkAction::Submit { rank, id });
            }
        }
        actions.extend(self.network.lookups.keys().map(|&lookup| LinkAction::Resolve(lookup)));
        for (rank, it) in self.ranks.iter().enumerate() {
            actions.extend(it.answers.keys().map(|&link| LinkAction::Answer { rank, link }));
        }
        for (&link, wire) in &self.network.wires {
            if wire.callee.is_none() {
                actions.push(LinkAction::Connect(link));
            }
            actions.extend(wire.to_ctx.is_readable().then_some(LinkAction::CtxReads(link)));
            actions.extend(wire.to_gen.is_readable().then_some(LinkAction::GenReads(link)));
        }
        for (rank, it) in self.ranks.iter().enumerate().filter(|it| it.0 == GEN || !self.ticked) {
            let mut links = it.links.clone();
            links.step(LinkInput::Tick, &mut Default::default());
            actions.extend((links != it.links).then_some(LinkAction::Tick { rank }));
        }
    }

    fn next_timer(&self) -> Option<LinkAction> {
        let mut ranks = self.ranks.iter().enumerate();
        ranks.find_map(|(rank, it)| Some(LinkAction::Expire { rank, timer: *it.timers.first()? }))
    }

    fn faults(&self, fault: LinkFault, actions: &mut Vec<LinkAction>) {
        let (requests, wires) = (&self.ranks[GEN].requests, self.network.wires.iter());
        match fault {
            LinkFault::Refuse => {
                actions.extend(self.network.lookups.keys().map(|&it| LinkAction::FailLookup(it)));
                let dials =
                    wires.filter(|(_, it)| it.callee.is_none() && it.target.address != DEAD);
                actions.extend(dials.map(|(&link, _)| LinkAction::FailDial(link)));
            }
            LinkFault::Break => {
                let whole = wires.filter(|(_, it)| it.callee.is_some() && !it.to_gen.ended);
                actions.extend(whole.map(|(&link, _)| LinkAction::Break(link)));
            }
            LinkFault::Restart => actions.push(LinkAction::Restart),
            LinkFault::Cancel => {
                actions.extend(requests.open_requests().map(|it| LinkAction::Cancel(it.attempt)));
            }
            LinkFault::Stop => {
                actions.extend(requests.stopped().is_none().then_some(LinkAction::Stop))
            }
            LinkFault::Shortage => {
                actions.extend((0..self.ranks.len()).map(|rank| LinkAction::Shortage { rank }));
            }
        }
    }

    /// One line of a counterexample.
    pub(super) fn describe(&self, action: LinkAction) -> String {
        let (LinkAction::CtxReads(link) | LinkAction::GenReads(link)) = action else {
            return format!("{action:?}");
        };
        let wire = &self.network.wires[&link];
        let stream = if action == LinkAction::CtxReads(link) { &wire.to_ctx } else { &wire.to_gen };
        let frame = stream.frames.front().map_or("the end".into(), |frame| format!("{frame:?}"));
        format!("{action:?}: {frame:.90}")
    }
}
