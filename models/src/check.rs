//! Runs both checkers on a scenario.

use stateright::{Checker, Model};

use crate::walk::{shorten, walk};
use crate::{Action, Property, Scenario, World, diagram};

/// One way in which a model failed.
#[derive(Debug)]
pub struct Violation {
    /// The name of the property, of the case that was not reached, or `state-count`.
    pub name: &'static str,
    /// A sequence diagram, or a sentence.
    pub evidence: String,
}

/// The result of checking one model.
#[derive(Debug)]
pub struct Report {
    /// How many distinct states were visited.
    pub states: usize,
    /// Whether those are all that there are.
    pub exhausted: bool,
    /// Empty if the model passed.
    pub violations: Vec<Violation>,
}

/// The first property that the walk finds broken. Drawing it takes a second search, for a short run.
pub fn find(scenario: Scenario, draws: bool) -> Option<Violation> {
    let world = World::new(scenario);
    let (property, run) = walk(&world).violation?;
    let run = if draws { shorten(&world, property, run) } else { run };
    let evidence = diagram::draw(&scenario, &world.trace(&run));
    Some(Violation { name: property.name(), evidence })
}

/// Checks every property in every state, and that the hard cases and the pinned count are reached.
pub fn check(scenario: Scenario) -> Report {
    let world = World::new(scenario);
    let counterexample = |property: Property, run: &[Action]| Violation {
        name: property.name(),
        evidence: diagram::draw(&scenario, &world.trace(run)),
    };
    let walked = walk(&world);
    if let Some((property, run)) = walked.violation {
        let violations = vec![counterexample(property, &shorten(&world, property, run))];
        return Report { states: walked.states, exhausted: false, violations };
    }
    // No depth, time or state limit is set, so the checker ends only when it has seen everything.
    let checker = world.clone().checker().spawn_dfs().join();
    let (states, mut found) = (checker.unique_state_count(), checker.discoveries());
    let mut violations = Vec::new();
    for &property in Property::ALL {
        let run = found.remove(property.name());
        violations.extend(run.map(|run| counterexample(property, &run.into_actions())));
    }
    for case in scenario.reaches.iter().filter(|case| !found.contains_key(case.name())) {
        let evidence = "no run reaches this case".into();
        violations.push(Violation { name: case.name(), evidence });
    }
    if [states, walked.states] != [scenario.states; 2] {
        let (walked, pinned) = (walked.states, scenario.states);
        let evidence = format!("stateright saw {states}, the walk {walked}; {pinned} are pinned");
        violations.push(Violation { name: "state-count", evidence });
    }
    Report { states, exhausted: states == walked.states, violations }
}
