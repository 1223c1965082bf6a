//! The small models, and the checks of the checker.

use kvferry::internals::proto::Output;
use kvferry_models::{
    Case, Fault, Property, Receive, Scenario, TicketKind, World, catalog, check, draw,
};

fn named(name: &str) -> Scenario {
    catalog::named(name).unwrap()
}

#[test]
fn small_models_hold_in_every_state() {
    for &scenario in catalog::SMALL {
        let report = check(scenario);
        for violation in &report.violations {
            println!("{} fails {}:\n{}", scenario.name, violation.name, violation.evidence);
        }
        assert!(report.violations.is_empty() && report.exhausted, "{}", scenario.name);
    }
}

#[test]
fn some_model_must_reach_each_hard_case() {
    for case in Case::ALL {
        let mut models = catalog::SMALL.iter().chain(catalog::FEATURES).chain(catalog::LARGE);
        assert!(models.any(|model| model.reaches.contains(case)), "{case:?}");
    }
}

#[test]
fn a_model_that_shrinks_fails() {
    let report = check(Scenario { faults: &[Fault::Cancel], ..named("checksums") });
    let failed: Vec<_> = report.violations.iter().map(|violation| violation.name).collect();
    assert_eq!(failed, [Case::Mismatch.name(), "state-count"]);
}

#[test]
fn a_counterexample_is_a_sequence_diagram() {
    // A ticket made without ctx must not name a reused id, and this caller's does.
    const PLAIN: &[Receive] = &[Receive::of(0, TicketKind::Plain)];
    let only = Some(Property::RightBytes);
    let report = check(Scenario { receives: PLAIN, only, ..named("reuse") });
    let [violation] = &report.violations[..] else { panic!("{report:?}") };
    assert_eq!(violation.name, Property::RightBytes.name());
    println!("{}", violation.evidence);
    for expected in ["ctx0", "gen0", "<---", " Ask(id 7, #1) ", "--->", "#1 COMPLETED"] {
        assert!(violation.evidence.contains(expected), "{expected}");
    }
}

#[test]
fn a_random_run_follows_from_its_seed() {
    let traced = |seed| {
        let world = World::new(named("square-reuse"));
        world.trace(&world.random_run(seed))
    };
    assert_eq!(traced(1), traced(1));
    assert_ne!(traced(1), traced(2));
    let run = traced(3);
    let mut outputs = run.iter().flat_map(|step| &step.calls).flat_map(|call| &call.outputs);
    assert!(
        outputs.any(|it| matches!(it, Output::Finished(_))),
        "{}",
        draw(&named("square"), &run)
    );
}

#[test]
fn every_seeded_fault_fits_the_core_and_each_property_has_one() {
    kvferry_models::seeded::edited().unwrap();
    for property in Property::ALL {
        assert!(
            kvferry_models::seeded::all().any(|fault| fault.breaks == property.name()),
            "{property:?}"
        );
    }
}

#[test]
fn a_simulation_follows_from_its_seed() {
    let run = |seed| kvferry_models::sim::simulate(seed, 60).unwrap();
    let summary = run(1);
    assert!(summary.completed >= 15 && summary.faults > 0 && summary.bytes > 0, "{summary:?}");
    assert_eq!(summary.completed + summary.failed.values().sum::<u64>(), summary.receives);
    assert!(summary.receives >= 60, "{summary:?}");
    assert_eq!(summary, run(1));
    assert_ne!(summary.fingerprint, run(2).fingerprint);
}

#[test]
fn the_simulation_completes_receives_with_every_feature() {
    let used = kvferry_models::sim::simulate(2, 300).unwrap().completed_with;
    assert!(used.len() == 9 && used.values().all(|&count| count > 0), "{used:?}");
}
