//! Model checks of link set-up, together with the requests that use the links.
//!
//! Each rank holds the link core and the request core that ship, joined as the driver joins them.
//! One gen rank reaches a ctx team through name lookups, dials and the real frames.

mod catalog;
mod faults;
mod network;
mod property;
mod rank;
mod scenario;
mod world;

use stateright::{Checker, HasDiscoveries, Model, Path};

pub use self::catalog::MODELS;
pub use self::faults::FAULTS;
pub use self::property::{LinkCase, LinkProperty};
pub use self::scenario::LinkScenario;
use self::world::{LinkAction, LinkWorld};
use crate::{Report, Violation};

impl Model for LinkScenario {
    type State = LinkWorld;
    type Action = LinkAction;

    fn init_states(&self) -> Vec<LinkWorld> {
        self.conditions().map(|conditions| LinkWorld::new(self, conditions)).collect()
    }

    fn actions(&self, world: &LinkWorld, actions: &mut Vec<LinkAction>) {
        world.actions(self, actions);
    }

    fn next_state(&self, world: &LinkWorld, action: LinkAction) -> Option<LinkWorld> {
        Some(world.after(self, action))
    }

    fn properties(&self) -> Vec<stateright::Property<Self>> {
        let cases = LinkCase::sometimes().into_iter();
        let required = cases.filter(|(case, _)| self.reaches.contains(case)).map(|it| it.1);
        LinkProperty::always().into_iter().chain(required).collect()
    }
}

fn counterexample(run: Path<LinkWorld, LinkAction>) -> String {
    let steps = run.into_vec();
    let mut text = format!("back ends: {:?}\n", steps[0].0.conditions);
    for (world, action) in &steps {
        text.extend(action.map(|action| world.describe(action) + "\n"));
    }
    text
}

/// Checks every property in every state, and that the hard cases and the pinned count are reached.
pub fn check(scenario: &LinkScenario) -> Report {
    // It stops at the first violation, which a breadth-first search finds by a shortest run.
    let checker = scenario.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let (states, mut found) = (checker.unique_state_count(), checker.discoveries());
    let broken = LinkProperty::ALL.iter().filter_map(|it| found.remove_entry(it.name()));
    if let Some((name, run)) = broken.min_by_key(|(_, run)| run.clone().into_actions().len()) {
        let violations = vec![Violation { name, evidence: counterexample(run) }];
        return Report { states, exhausted: false, violations };
    }
    let missed = scenario.reaches.iter().filter(|case| !found.contains_key(case.name()));
    let mut violations: Vec<_> = missed
        .map(|case| Violation { name: case.name(), evidence: "no run reaches this case".into() })
        .collect();
    if states != scenario.states {
        let evidence = format!("stateright saw {states}; {} are pinned", scenario.states);
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted: true, violations }
}
