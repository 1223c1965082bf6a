//! The command line of the model checks.

use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use kvferry_models::{Scenario, World, catalog, check};
use serde_json::json;
use stateright::Model;

/// Checks kvferry's protocol core.
#[derive(Parser)]
enum Command {
    /// Check every state of each model
    Check {
        /// Check only these models
        #[arg(value_parser = model)]
        models: Vec<Scenario>,
        /// Also check the models that are too large for CI
        #[arg(long, conflicts_with = "models")]
        deep: bool,
        /// Print one JSON object, and counterexamples on standard error
        #[arg(long)]
        json: bool,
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

fn model(name: &str) -> Result<Scenario, String> {
    let names = || catalog::all().map(|it| it.name).collect::<Vec<_>>().join(", ");
    catalog::named(name).ok_or_else(|| format!("the models are {}", names()))
}

fn check_all(models: &[Scenario], json: bool) -> bool {
    let (mut rows, mut passed) = (Vec::new(), true);
    for scenario in models {
        let (name, began) = (scenario.name, Instant::now());
        let report = check(*scenario);
        let (states, exhausted, violations) = (report.states, report.exhausted, report.violations);
        passed &= violations.is_empty();
        if !json {
            let verdict = if violations.is_empty() { "ok" } else { "FAILED" };
            let extent = if exhausted { "exhausted" } else { "not exhausted" };
            let seconds = began.elapsed().as_secs_f64();
            println!(
                "{name}: {verdict}, {states} states, {extent}, {seconds:.1} s\n    {scenario}"
            );
        }
        for violation in &violations {
            eprintln!("{name} fails `{}`:\n{}", violation.name, violation.evidence);
        }
        let failed: Vec<_> = violations.iter().map(|violation| violation.name).collect();
        rows.push(json!({
            "name": name,
            "bounds": scenario.to_string(),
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

fn main() -> ExitCode {
    let passed = match Command::parse() {
        Command::Check { mut models, deep, json } => {
            if models.is_empty() {
                models = [catalog::SMALL, catalog::LARGE, if deep { catalog::DEEP } else { &[] }]
                    .concat();
            }
            check_all(&models, json)
        }
        Command::Explore { model, port } => {
            println!("exploring {} at http://127.0.0.1:{port}/", model.name);
            World::new(model).checker().serve((Ipv4Addr::LOCALHOST, port));
            true
        }
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
