//! The command line of the model checks.

use std::error::Error;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use kvferry_models::links::{self, LinkScenario};
use kvferry_models::seeded::{self, Seeded};
use kvferry_models::{Scenario, World, catalog, check, polls, sim};
use serde_json::json;
use stateright::Model;

/// Checks kvferry's protocol core.
#[derive(Parser)]
enum Command {
    /// Check every state of each model
    Check {
        /// Check only these models
        #[arg(value_parser = checkable)]
        models: Vec<Checkable>,
        /// Also check the models that are too large for CI
        #[arg(long, conflicts_with = "models")]
        deep: bool,
        /// Print one JSON object, and counterexamples on standard error
        #[arg(long)]
        json: bool,
    },
    /// Seed faults in a copy of the core, and check that each breaks its property
    Seeded {
        /// Print each counterexample
        #[arg(long)]
        diagrams: bool,
    },
    /// Simulate 8 x 8 ranks that move real bytes
    Simulate {
        /// The first run's seed; each further run takes the next
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// How many runs
        #[arg(long, default_value_t = 8)]
        runs: u64,
        /// Requests in each run
        #[arg(long, default_value_t = 2000)]
        requests: u32,
    },
    /// Serve stateright's explorer on loopback
    Explore {
        /// The model to explore
        #[arg(value_parser = model, default_value = "mapped")]
        model: Scenario,
        /// The port to listen on
        #[arg(long, default_value_t = 3000, value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
    },
}

#[derive(Clone)]
enum Checkable {
    World(Scenario),
    Links(&'static LinkScenario),
    Polls(&'static polls::Model),
}

fn checkable(name: &str) -> Result<Checkable, String> {
    let links = links::MODELS.iter().map(|it| (it.name, Checkable::Links(it)));
    let others = links.chain(polls::MODELS.iter().map(|it| (it.name, Checkable::Polls(it))));
    if let Some((_, found)) = others.clone().find(|(other, _)| *other == name) {
        return Ok(found);
    }
    let listed = |names| others.fold(names, |names, (other, _)| format!("{names}, {other}"));
    model(name).map(Checkable::World).map_err(listed)
}

fn model(name: &str) -> Result<Scenario, String> {
    let names = || catalog::all().map(|it| it.name).collect::<Vec<_>>().join(", ");
    catalog::named(name).ok_or_else(|| format!("the models are {}", names()))
}

fn check_all(models: &[Checkable], json: bool) -> bool {
    let (mut rows, mut passed) = (Vec::new(), true);
    for model in models {
        let began = Instant::now();
        let (name, bounds, report) = match *model {
            Checkable::World(scenario) => (scenario.name, scenario.to_string(), check(scenario)),
            Checkable::Links(it) => (it.name, it.to_string(), links::check(it)),
            Checkable::Polls(model) => (model.name, model.bounds.into(), polls::check(model)),
        };
        let (states, exhausted, violations) = (report.states, report.exhausted, report.violations);
        passed &= violations.is_empty();
        if !json {
            let verdict = if violations.is_empty() { "ok" } else { "FAILED" };
            let extent = if exhausted { "exhausted" } else { "not exhausted" };
            let seconds = began.elapsed().as_secs_f64();
            println!("{name}: {verdict}, {states} states, {extent}, {seconds:.1} s\n    {bounds}");
        }
        for violation in &violations {
            eprintln!("{name} fails `{}`:\n{}", violation.name, violation.evidence);
        }
        let failed: Vec<_> = violations.iter().map(|violation| violation.name).collect();
        rows.push(json!({
            "name": name,
            "bounds": bounds,
            "states": states,
            "exhausted": exhausted,
            "violations": failed.len(),
            "failed": failed,
        }));
    }
    if json {
        println!("{}", json!({ "models": rows }));
    }
    passed
}

fn check_seeded(diagrams: bool) -> Result<bool, Box<dyn Error>> {
    let checker = seeded::Checker::build()?;
    let (failed, evidence) = checker.check("mapped", None)?;
    if !failed.is_empty() {
        return Err(format!("the copy fails with every fault off:\n{evidence}").into());
    }
    let mut caught = 0;
    for Seeded { name, model, breaks, .. } in seeded::all() {
        let (failed, evidence) = checker.check(model, Some(name))?;
        let found = failed == [*breaks];
        caught += usize::from(found);
        let verdict = if found { "caught" } else { "MISSED" };
        println!("{name}: {verdict}; `{model}` must fail `{breaks}`, and fails {failed:?}");
        if diagrams || !found {
            println!("{evidence}");
        }
    }
    println!("{caught} of {} seeded faults caught", seeded::all().count());
    Ok(caught == seeded::all().count())
}

fn run(command: Command) -> Result<bool, Box<dyn Error>> {
    Ok(match command {
        Command::Check { mut models, deep, json } => {
            if models.is_empty() {
                let worlds =
                    [catalog::SMALL, catalog::LARGE, if deep { catalog::DEEP } else { &[] }];
                models.extend(polls::MODELS.iter().map(Checkable::Polls));
                models.extend(worlds.concat().into_iter().map(Checkable::World));
                models.extend(links::MODELS.iter().map(Checkable::Links));
            }
            check_all(&models, json)
        }
        Command::Explore { model, port } => {
            println!("exploring {} at http://127.0.0.1:{port}/", model.name);
            World::new(model).checker().serve((Ipv4Addr::LOCALHOST, port));
            true
        }
        Command::Seeded { diagrams } => check_seeded(diagrams)?,
        Command::Simulate { seed, runs, requests } => {
            for seed in (0..runs).map(|run| seed.wrapping_add(run)) {
                println!("seed {seed}: {:?}", sim::simulate(seed, requests.into())?);
            }
            true
        }
    })
}

fn main() -> ExitCode {
    let passed = run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error}");
        false
    });
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
