//! The command line of the model checks.

use std::collections::BTreeSet;
use std::error::Error;
use std::io::stdin;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use kvferry_models::links::{self, LinkScenario};
use kvferry_models::seeded::{self, Finding, Seeded};
use kvferry_models::{
    Property, Report, Scenario, Violation, World, catalog, check, find, groups, mutants, polls,
    properties, schedule, sim,
};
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
        /// Write each changed state count into the catalog and the manual, in place of failing
        #[arg(long)]
        pin: bool,
    },
    /// Stop at the first broken property, and print its model, its name and a run that breaks it
    Find {
        /// The models to search, in order
        #[arg(value_parser = checkable, required = true)]
        models: Vec<Checkable>,
        /// In a request model, check no other property
        #[arg(long, value_name = "PROPERTY", value_parser = property)]
        only: Option<String>,
        /// In a request model, search again for a shortest run
        #[arg(long)]
        shortest: bool,
    },
    /// Check a sample of the mutants on standard input, as `models/mutants.sh` lists them
    Mutants {
        /// Picks the sample
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// How many mutants that compile are in the sample
        #[arg(long, default_value_t = 60)]
        count: usize,
    },
    /// Seed faults in a copy of the core, and check that each breaks its property
    Seeded {
        /// Check only these faults
        #[arg(value_parser = fault)]
        faults: Vec<&'static Seeded>,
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
    Groups(&'static groups::GroupScenario),
    Schedule(&'static schedule::ScheduleScenario),
}

impl Checkable {
    fn name(&self) -> &'static str {
        match self {
            Self::World(it) => it.name,
            Self::Links(it) => it.name,
            Self::Polls(it) => it.name,
            Self::Groups(it) => it.name,
            Self::Schedule(it) => it.name,
        }
    }

    fn has_property(&self, name: &str) -> bool {
        match self {
            Self::World(_) => Property::ALL.iter().any(|it| it.name() == name),
            Self::Links(_) => links::LinkProperty::ALL.iter().any(|it| it.name() == name),
            Self::Polls(_) => polls::PROPERTIES.contains(&name),
            Self::Groups(_) => groups::PROPERTIES.contains(&name),
            Self::Schedule(_) => schedule::PROPERTIES.contains(&name),
        }
    }
}

fn checkable(name: &str) -> Result<Checkable, String> {
    let links = links::MODELS.iter().map(|it| (it.name, Checkable::Links(it)));
    let others = links.chain(polls::MODELS.iter().map(|it| (it.name, Checkable::Polls(it))));
    let others = others.chain(groups::MODELS.iter().map(|it| (it.name, Checkable::Groups(it))));
    let others = others.chain(schedule::MODELS.iter().map(|it| (it.name, Checkable::Schedule(it))));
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

fn property(name: &str) -> Result<String, String> {
    let names = properties();
    let known = names.contains(&name).then(|| name.into());
    known.ok_or_else(|| format!("the properties are {}", names.join(", ")))
}

fn fault(name: &str) -> Result<&'static Seeded, String> {
    let names = || seeded::all().map(|it| it.name).collect::<Vec<_>>().join(", ");
    seeded::all().find(|it| it.name == name).ok_or_else(|| format!("the faults are {}", names()))
}

fn check_all(models: &[Checkable], json: bool, pin: bool) -> bool {
    let (mut rows, mut passed) = (Vec::new(), true);
    for model in models {
        let began = Instant::now();
        let (name, bounds, report) = match *model {
            Checkable::World(scenario) => (scenario.name, scenario.to_string(), check(scenario)),
            Checkable::Links(it) => (it.name, it.to_string(), links::check(it)),
            Checkable::Polls(model) => (model.name, model.bounds.into(), polls::check(model)),
            Checkable::Groups(it) => (it.name, it.bounds.into(), groups::check(it)),
            Checkable::Schedule(it) => (it.name, it.bounds.into(), schedule::check(it)),
        };
        let Report { states, exhausted, mut violations } = report;
        if pin && exhausted && violations.iter().all(|it| it.name == "state-count") {
            let unpinned = kvferry_models::pin(name, states).err();
            let violation =
                |it: Box<dyn Error>| Violation { name: "state-count", evidence: it.to_string() };
            violations = Vec::from_iter(unpinned.map(violation));
        }
        passed &= violations.is_empty();
        if !json {
            let verdict = if violations.is_empty() { "ok" } else { "FAILED" };
            let extent = if exhausted { "exhausted" } else { "not exhausted" };
            let seconds = began.elapsed().as_secs_f64();
            let unit = if matches!(model, Checkable::Schedule(_)) { "workloads" } else { "states" };
            println!("{name}: {verdict}, {states} {unit}, {extent}, {seconds:.1} s\n    {bounds}");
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

/// The first broken property of a model. Counts and hard cases are no concern here.
fn find_in(model: &Checkable, only: Option<&str>, draws: bool) -> Option<Violation> {
    let report = match *model {
        Checkable::World(scenario) => {
            let only = Property::ALL.iter().copied().find(|it| Some(it.name()) == only);
            return find(Scenario { only, ..scenario }, draws);
        }
        Checkable::Links(it) => links::check(it),
        Checkable::Polls(it) => polls::check(it),
        Checkable::Groups(it) => groups::check(it),
        Checkable::Schedule(it) => schedule::check(it),
    };
    report.violations.into_iter().find(|it| properties().contains(&it.name))
}

fn check_seeded(faults: &[&Seeded], diagrams: bool) -> Result<bool, Box<dyn Error>> {
    let checker = seeded::checker()?;
    let unseeded = checker.find(
        "",
        &["checksums", "polls-other-side", "link-restart", "groups-both-send", "schedule-alone"],
        &[],
    )?;
    if !matches!(unseeded, Finding::Nothing) {
        return Err(format!("with every fault off, {unseeded}").into());
    }
    let mut caught = 0;
    for Seeded { name, model, breaks, .. } in faults {
        let flags = ["--only", breaks, "--shortest"];
        let began = Instant::now();
        let finding = checker.find(name, &[model], &flags[..if diagrams { 3 } else { 2 }])?;
        match finding {
            Finding::Broken { property, evidence, .. } if property == *breaks => {
                caught += 1;
                let seconds = began.elapsed().as_secs_f64();
                println!("{name}: caught; `{model}` fails `{breaks}`, {seconds:.1} s");
                if diagrams {
                    println!("{evidence}");
                }
            }
            other => println!("{name}: MISSED; `{model}` must fail `{breaks}`, and {other}"),
        }
    }
    println!("{caught} of {} seeded faults caught", faults.len());
    Ok(caught == faults.len())
}

fn check_mutants(seed: u64, count: usize) -> Result<bool, Box<dyn Error>> {
    let (checker, sample) = mutants::sample(serde_json::from_reader(stdin().lock())?, seed, count)?;
    // A model that fails by itself would count as a catch.
    let models: BTreeSet<_> = sample.iter().flat_map(|mutant| mutant.models()).collect();
    for model in models {
        let unchanged = checker.find("", &[model], &[])?;
        if !matches!(unchanged, Finding::Nothing) {
            return Err(format!("with every mutant off, {unchanged}").into());
        }
    }
    let mut caught = 0;
    for mutant in &sample {
        let finding = checker.find(&mutant.name, &mutant.models(), &[])?;
        caught += usize::from(matches!(finding, Finding::Broken { .. }));
        println!("{}: {finding}", mutant.name);
    }
    println!("{caught} of {} mutants break a property", sample.len());
    Ok(true)
}

fn run(command: Command) -> Result<bool, Box<dyn Error>> {
    Ok(match command {
        Command::Check { mut models, deep, json, pin } => {
            if models.is_empty() {
                let deep = if deep { catalog::DEEP } else { &[] };
                let worlds = [catalog::SMALL, catalog::FEATURES, catalog::LARGE, deep];
                models.extend(polls::MODELS.iter().map(Checkable::Polls));
                models.extend(worlds.concat().into_iter().map(Checkable::World));
                models.extend(links::MODELS.iter().map(Checkable::Links));
                models.extend(groups::MODELS.iter().map(Checkable::Groups));
                models.extend(schedule::MODELS.iter().map(Checkable::Schedule));
            }
            check_all(&models, json, pin)
        }
        Command::Explore { model, port } => {
            println!("exploring {} at http://127.0.0.1:{port}/", model.name);
            World::new(model).checker().serve((Ipv4Addr::LOCALHOST, port));
            true
        }
        Command::Find { models, only, shortest } => {
            for (model, only) in models.iter().zip(only.iter().cycle()) {
                if !model.has_property(only) {
                    return Err(format!("`{}` has no property `{only}`", model.name()).into());
                }
            }
            let search = |model| Some((model, find_in(model, only.as_deref(), shortest)?));
            let found = models.iter().find_map(search);
            if let Some((model, Violation { name, evidence })) = &found {
                println!("{} {name}\n{evidence}", model.name());
            }
            found.is_none()
        }
        Command::Mutants { seed, count } => check_mutants(seed, count)?,
        Command::Seeded { mut faults, diagrams } => {
            if faults.is_empty() {
                faults.extend(seeded::all());
            }
            check_seeded(&faults, diagrams)?
        }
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
