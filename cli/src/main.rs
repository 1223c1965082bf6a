//! The `kvferry` command.

mod bench;
mod cache;
mod children;
mod doctor;
mod exit;
mod image;
mod job;
mod ranks;
mod shape;
mod soak;
mod transfer;
mod units;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use exit::Summary;
use ranks::Rank;

/// Moves an LLM's paged KV cache from prefill (ctx) ranks to decode (gen) ranks.
///
/// Exits with 0 on success, 1 on a failed transfer, and 2 on bad usage or input.
#[derive(Debug, Parser)]
#[command(name = "kvferry", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output, on failure too
    #[arg(long, global = true)]
    json: bool,
    /// What to log on standard error, such as `debug` or `kvferry=trace`
    #[arg(
        long,
        global = true,
        env = "KVFERRY_LOG",
        default_value = "error",
        value_name = "FILTER"
    )]
    log: Targets,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Move a request between rank processes, and check every byte
    Transfer(Box<transfer::Args>),
    /// Time receives beside the fastest plain copy, and check every byte
    Bench(bench::Args),
    /// Try a transfer on each back end, and say what this host has and lacks
    Doctor,
    #[command(hide = true)]
    TransferRank,
    #[command(hide = true)]
    BenchRank,
    /// Run many requests under random faults, and check every byte and block
    Soak(soak::Args),
    #[command(hide = true)]
    SoakRank,
}

impl Command {
    fn run(self) -> anyhow::Result<Summary> {
        match self {
            Self::Transfer(args) => transfer::run(*args),
            Self::Bench(args) => bench::run(args),
            Self::Doctor => Ok(doctor::run()),
            Self::TransferRank => Rank::serve(transfer::rank::run),
            Self::BenchRank => Rank::serve(bench::rank::run),
            Self::Soak(args) => soak::run(args),
            Self::SoakRank => soak::rank::run(),
        }
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return exit::bad_usage(&error),
    };
    // SAFETY: no other thread has started.
    unsafe {
        // Rank processes inherit both. UCX would otherwise log to standard output.
        std::env::set_var("KVFERRY_LOG", cli.log.to_string());
        if std::env::var_os("UCX_LOG_FILE").is_none() {
            std::env::set_var("UCX_LOG_FILE", "stderr");
        }
    }
    let to_stderr = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    tracing_subscriber::registry().with(to_stderr).with(cli.log).init();
    exit::conclude(cli.command.run(), cli.json)
}
