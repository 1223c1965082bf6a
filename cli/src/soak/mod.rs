//! `kvferry soak`: real processes under random faults, with every byte and block accounted for.
//!
//! This process is the router. It steps each instance's ranks in lockstep, as an engine's scheduler
//! does, and they use only the library's public API.

mod blocks;
mod content;
mod engine;
mod fleet;
mod instance;
mod lull;
mod owners;
pub mod rank;
mod release;
mod request;
mod router;
mod script;
mod stream;
mod surge;
mod talk;
mod tally;
mod traffic;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kvferry::Backend;
use tempfile::TempDir;

use self::fleet::{Fleet, Plant, Timing};
use self::router::Length;
use crate::exit::{BadInput, Summary, require};
use crate::job::MemoryKind;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How long requests and faults go on. Starting and two audits add about ten seconds
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Go on for this many requests instead, with eight audits
    #[arg(long, conflicts_with = "seconds", value_parser = clap::value_parser!(u64).range(1..))]
    requests: Option<u64>,
    /// Make nearly all requests a few tokens long, and keep more of them open
    #[arg(long)]
    tiny: bool,
    /// The first release's `kvferry` program, which then runs some of the instances
    #[arg(long, value_name = "PATH")]
    release: Option<PathBuf>,
    /// Seeds the requests and faults. Their timing differs from run to run
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// `auto` mixes all that work here
    #[arg(long, default_value = "auto", value_parser = ["auto", "tcp", "shm", "cuda", "ucx"])]
    backend: String,
    /// Where the pools are [default: cuda for that back end, else host]
    #[arg(long)]
    memory: Option<MemoryKind>,
    /// Give the soak's own ranks a defect, to show that it is found
    #[arg(long, hide = true)]
    plant: Option<Plant>,
    /// Seconds past its bound at which something counts as hung
    #[arg(long, hide = true, default_value_t = 30)]
    patience: u32,
    /// Go on until every feature has been seen to work, for up to this many seconds more
    #[arg(long, hide = true, default_value_t = 0)]
    overtime: u32,
}

/// Keeps killed ranks from making a mess: UCX logs every request that it loses with a peer, and
/// leaves a file behind if it is killed while it sets up shared memory.
fn confine_ucx() -> Option<TempDir> {
    let files = tempfile::Builder::new().prefix("kvferry-soak-").tempdir_in("/dev/shm").ok();
    let directory = files.as_ref().map(|it| ("UCX_POSIX_DIR", it.path().as_os_str()));
    for (name, value) in directory.into_iter().chain([("UCX_LOG_LEVEL", "fatal".as_ref())]) {
        if std::env::var_os(name).is_none() {
            // SAFETY: no other thread has started.
            unsafe { std::env::set_var(name, value) };
        }
    }
    files
}

pub fn run(args: Args) -> Result<Summary> {
    let _files = ["auto", "ucx"].contains(&args.backend.as_str()).then(confine_ucx);
    let chosen: Option<Backend> = args.backend.parse().ok();
    let on_device =
        args.memory.map_or(chosen == Some(Backend::Cuda), |memory| memory == MemoryKind::Cuda);
    let (unfit, memory) = if on_device { (Backend::Shm, "host") } else { (Backend::Cuda, "cuda") };
    require!(chosen != Some(unfit), "--backend {unfit} needs --memory {memory}");
    for needed in chosen.into_iter().chain(on_device.then_some(Backend::Cuda)) {
        kvferry::probe(needed).map_err(|why| BadInput(format!("{needed}: {}", why.detail())))?;
    }
    if let Some(path) = &args.release {
        require!(path.is_file(), "--release {} is no file", path.display());
    }
    let usable = |&backend: &Backend| {
        chosen
            .map_or_else(|| backend != unfit && kvferry::probe(backend).is_ok(), |it| it == backend)
    };
    let backends: Vec<_> = Backend::ALL.iter().copied().filter(usable).collect();
    let patience = Duration::from_secs(args.patience.into());
    let fleet = Fleet {
        on_device,
        backends: backends.iter().map(Backend::to_string).collect(),
        timing: Timing::new(on_device || args.tiny, &backends, patience),
        tiny: args.tiny,
        release: args.release,
        plant: args.plant,
        network: [fastrand::u8(1..255), fastrand::u8(..)],
        secret: fastrand::u128(..).to_le_bytes(),
    };
    let [length, overtime] = [args.seconds, args.overtime].map(|it| Duration::from_secs(it.into()));
    let length = args.requests.map_or(Length::Time(length), Length::Requests);
    router::run(fleet, args.seed, length, overtime)?.summary()
}
