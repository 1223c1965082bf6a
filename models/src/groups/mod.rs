//! Model checks of a generation-first receive that asks several ctx teams, such as DP groups, and
//! of a send whose deadline starts again when its askers are in.
//!
//! Each rank holds the core that ships. Operations end at once here; the request models delay them.

mod faults;
mod rank;
mod world;

use stateright::{Checker, HasDiscoveries, Model, Property};

pub use self::faults::FAULTS;
use self::world::{GroupAction, GroupWorld};
use crate::{Fault, Report, Violation};

/// A receive copies from one team alone, and completes only with bytes from each of its ranks.
/// Ranks that complete have had the same team.
const ONE_TEAM: &str = "one-team-serves";
/// Without a fault, the receive and the send complete, whichever team sends.
const ANY_TEAM: &str = "any-team-serves";
/// A team that has not served keeps nothing of a served receive, and its loss does that no harm.
const FORGOTTEN: &str = "other-teams-forget";
/// No receive waits for its deadline. Nor does a send, if every fault was a cancel.
const PROMPT: &str = "groups-prompt";
/// No correct peer is severed, and at rest no request, flow or parked frame is left.
const SETTLES: &str = "groups-settle";
/// A send's deadline starts again once if it is to, when every gen rank has asked, and not otherwise.
const RESTARTS: &str = "deadline-restarts";

/// The names of the properties that every one of these models checks.
pub const PROPERTIES: &[&str] = &[ONE_TEAM, ANY_TEAM, FORGOTTEN, PROMPT, SETTLES, RESTARTS];

/// One receive, whose ticket names each of some ctx teams.
#[derive(Clone, Copy, Debug)]
pub struct GroupScenario {
    /// Its name on the command line.
    pub name: &'static str,
    /// Its bounds, in words.
    pub bounds: &'static str,
    /// How many states it has.
    pub states: usize,
    teams: u8,
    /// Ranks in each ctx team. They are numbered first.
    ctx_size: u8,
    gen_size: u8,
    /// The teams that send, in each initial state. Callers should let only one.
    senders: &'static [&'static [u8]],
    /// Sends have an ask timeout.
    restarts: bool,
    budget: u8,
    faults: &'static [Fault],
}

const FAULT_KINDS: &[Fault] = &[Fault::Cancel, Fault::Break, Fault::Unreachable, Fault::Timer];

const BASE: GroupScenario = GroupScenario {
    name: "groups",
    bounds: "3 ctx teams of 1 x 1 gen, any one sends, up to 2 faults",
    states: 25_408,
    teams: 3,
    ctx_size: 1,
    gen_size: 1,
    senders: &[&[0], &[1], &[2]],
    restarts: false,
    budget: 2,
    faults: FAULT_KINDS,
};

/// Every model of this family.
pub const MODELS: &[GroupScenario] = &[
    BASE,
    GroupScenario {
        name: "groups-two-ctx",
        bounds: "2 ctx teams of 2 x 1 gen, either sends, with an ask timeout, up to 1 fault",
        states: 88_440,
        teams: 2,
        ctx_size: 2,
        senders: &[&[0], &[1]],
        restarts: true,
        budget: 1,
        ..BASE
    },
    GroupScenario {
        name: "groups-two-gen",
        bounds: "2 ctx teams of 1 x 2 gen, the second sends, with an ask timeout, up to 1 fault",
        states: 56_988,
        teams: 2,
        gen_size: 2,
        senders: &[&[1]],
        restarts: true,
        budget: 1,
        ..BASE
    },
    GroupScenario {
        name: "groups-both-send",
        bounds: "2 ctx teams of 1 x 2 gen, both send, no other fault",
        states: 12_152,
        teams: 2,
        gen_size: 2,
        senders: &[&[0, 1]],
        budget: 0,
        ..BASE
    },
];

/// Without this, the properties could hold because nothing is ever served.
const COMPLETED: &str = "completed";

impl Model for GroupScenario {
    type State = GroupWorld;
    type Action = GroupAction;

    fn init_states(&self) -> Vec<GroupWorld> {
        self.senders.iter().map(|senders| GroupWorld::new(self, senders)).collect()
    }

    fn actions(&self, world: &GroupWorld, actions: &mut Vec<GroupAction>) {
        world.actions(self, actions);
    }

    fn next_state(&self, world: &GroupWorld, action: GroupAction) -> Option<GroupWorld> {
        Some(world.after(self, action))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        macro_rules! unbroken {
            ($($name:ident)*) => {
                vec![$(Property::<Self>::always($name, |_, world| world.broken != Some($name))),*]
            };
        }
        let mut all = unbroken!(ONE_TEAM ANY_TEAM FORGOTTEN PROMPT SETTLES RESTARTS);
        all.push(Property::<Self>::sometimes(COMPLETED, |it, world| world.is_received(it)));
        all
    }
}

/// Checks every property in every state, and that a completion and the pinned count are reached.
pub fn check(scenario: &GroupScenario) -> Report {
    let checker = scenario.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let (states, mut found) = (checker.unique_state_count(), checker.discoveries());
    if let Some((name, run)) = PROPERTIES.iter().find_map(|name| found.remove_entry(name)) {
        let evidence = run.into_actions().iter().map(|action| format!("{action:?}\n")).collect();
        return Report { states, exhausted: false, violations: vec![Violation { name, evidence }] };
    }
    let mut violations = Vec::new();
    if !found.contains_key(COMPLETED) {
        violations.push(Violation { name: COMPLETED, evidence: "no run reaches this case".into() });
    }
    if states != scenario.states {
        let evidence = format!("stateright saw {states}; {} are pinned", scenario.states);
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted: true, violations }
}
