//! `kvferry transfer`: moves a request between rank processes and checks every byte.

mod dump;
mod hosts;
mod launcher;
pub mod rank;
mod summary;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use kvferry::{Side, Ticket};
use serde::{Deserialize, Serialize};

use crate::cache::Source;
use crate::exit::{BadInput, Summary, note, require};
use crate::job::{CacheArgs, Job, RankId, TransportArgs};
use crate::ranks::{Exchange, Ranks};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A safetensors file of layers.N.key(s) and layers.N.value(s), each [heads, tokens, head_dim],
    /// with any key_scale and value_scale. Layers with fewer tokens are sliding windows
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "tokens"])]
    input: Option<PathBuf>,
    #[command(flatten)]
    task: Task,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    transport: TransportArgs,
    #[command(flatten)]
    hosts: hosts::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Workflow {
    /// Ctx sends, and gen receives in one blocking call
    Sync,
    /// Ctx sends, gen asks, and both poll
    Async,
    /// Ctx sends once it has learnt that every gen rank has asked
    GenFirst,
    /// Gen asks before ctx knows the request
    AskFirst,
}

/// What ranks are told beside their job.
#[derive(Debug, clap::Args, Serialize, Deserialize)]
pub struct Task {
    /// Who goes first, and how ranks wait
    #[arg(long, default_value = "sync")]
    workflow: Workflow,
    /// Gen already has this prefix, so its whole gen blocks are not moved
    #[arg(long, default_value_t = 0, value_name = "N")]
    cached_tokens: u32,
    /// Write each gen rank's raw pool to DIR/rankR.safetensors
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
}

/// A rank's account of its completed requests.
#[derive(Debug, Serialize, Deserialize)]
struct Moved {
    exchanges: Vec<Exchange>,
    seconds: f64,
}

/// How far a run got.
#[derive(Default)]
struct Account {
    moved: Vec<(RankId, Moved)>,
    checked_bytes: u64,
}

pub fn run(Args { input, task, cache, transport, hosts }: Args) -> Result<Summary> {
    let mut workload = cache.workload();
    workload.source = input.map_or(workload.source, Source::File);
    let job = Job::new(workload, transport)?;
    let cache = job.open_cache()?;
    let (cached, tokens) = (task.cached_tokens, cache.tokens);
    require!(
        cached <= tokens,
        "--cached-tokens {cached} is more than the request's {tokens} tokens"
    );
    // The other side's shape must be possible too, wherever it runs.
    job.all_ranks().into_iter().try_for_each(|rank_id| job.layout(&cache, rank_id).map(drop))?;
    let assignments = hosts.assignments(&job)?;
    let rank_ids: Vec<_> = assignments.iter().map(|it| it.rank_id).collect();
    let buffers = cache.geometry.tensors().len() as u64 / u64::from(job.workload.ctx.shape.pp);
    // Gen checks a copy of its pool, and ctx makes one buffer's values at a time.
    job.check_memory(&cache, &rank_ids, |rank_id, pool| match rank_id.side {
        Side::Gen => Ok(pool),
        Side::Ctx => Ok(pool / buffers.max(1)),
    })?;
    if let Some(directory) = &task.dump {
        let unusable = |why| BadInput(format!("--dump {}: {why}", directory.display()));
        std::fs::create_dir_all(directory).map_err(unusable)?;
    }
    let mut account = Account::default();
    let ranks = Ranks::start("transfer-rank", &assignments, &task)?;
    match coordinate(ranks, &job, hosts.tickets(&job), &mut account) {
        Err(error) if error.is::<BadInput>() => Err(error),
        ended => Ok(summary::summarise(&job, &cache, &task, account, ended.err())),
    }
}

/// Plays the router. `tickets` are for a ctx that runs elsewhere.
fn coordinate(
    mut ranks: Ranks,
    job: &Job,
    mut tickets: Vec<Ticket>,
    account: &mut Account,
) -> Result<()> {
    let teams = ranks.form_teams()?.into_iter();
    let addresses: BTreeMap<_, _> =
        teams.map(|(rank_id, address)| (job.group(rank_id), address)).collect();
    ranks.tell(Some(Side::Ctx), |_| ());
    let issued = ranks.gather::<Vec<Ticket>>(Some(Side::Ctx), "sending")?;
    tickets.extend(issued.into_iter().flat_map(|(_, tickets)| tickets));
    if !ranks.runs(Side::Gen) {
        note(&format!(
            "ctx is ready: --connect {}",
            Vec::from_iter(addresses.into_values()).join(",")
        ));
    }
    ranks.tell(Some(Side::Gen), |rank_id| {
        tickets.iter().find(|it| it.id() == u64::from(job.group(rank_id)))
    });
    account.moved = ranks.gather(None, "waiting for the transfer")?;
    ranks.tell(None, |_| ());
    let checked = ranks.gather::<u64>(None, "checking every byte")?;
    account.checked_bytes = checked.iter().map(|(_, bytes)| bytes).sum();
    ranks.dismiss();
    Ok(())
}
