//! `kvferry bench`: times receives beside the fastest plain copy, and checks every byte.

mod ceiling;
mod fragments;
mod memory;
pub mod rank;
mod shuffle;
mod streams;

use std::time::Duration;

use anyhow::{Context, Result};
use clap::value_parser;
use kvferry::{Side, Ticket};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::ceiling::Kind;
use self::shuffle::WARM_UP_ROUNDS;
use crate::exit::{BadInput, Summary};
use crate::job::{CacheArgs, Job, MemoryKind, TransportArgs, Workload};
use crate::ranks::{Assignment, Exchange, Ranks};
use crate::units::{parse_bytes, show_bytes};

/// The time that several gen ranks are given to hear when to start.
const NOTICE: Duration = Duration::from_micros(500);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The size of each contiguous run, in place of a model
    #[arg(long, value_parser = parse_bytes, value_name = "BYTES")]
    #[arg(requires = "total", conflicts_with = "CacheArgs")]
    fragment: Option<u64>,
    /// The size of the request, rounded down to whole fragments
    #[arg(long, value_parser = parse_bytes, value_name = "BYTES")]
    #[arg(requires = "fragment", conflicts_with = "CacheArgs")]
    total: Option<u64>,
    /// Make a fragment below 4 KiB a block of its own, and not a head's slice of a block
    #[arg(long, requires = "fragment")]
    whole_blocks: bool,
    /// How many timed runs follow the warm-up
    #[arg(long, default_value_t = 7, value_parser = value_parser!(u32).range(1..=1_000_000))]
    #[arg(value_name = "N")]
    runs: u32,
    /// The share of the GPU that copies may use, in (0, 1]
    #[arg(long, default_value_t = 1.0, value_name = "SHARE")]
    gpu_share: f32,
    /// How long threads poll before they sleep [default: the library's]
    #[arg(long, value_name = "MICROSECONDS")]
    spin_us: Option<u32>,
    /// Each rank's scratch memory for packing chunks [default: the library's]
    #[arg(long, value_parser = parse_bytes, value_name = "BYTES")]
    staging: Option<u64>,
    /// On the GPU, time a request that finds the ranks idle, and not one that follows another
    #[arg(long)]
    cold: bool,
    /// Keep host pools on the heap, as an engine does, and not in memory that peers can map
    #[arg(long)]
    engine_memory: bool,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    transport: TransportArgs,
}

/// The clock that all processes of a host share.
fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// What the ranks are to run.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Schedule {
    rounds: u32,
    /// Each timed request directly follows an untimed one, as on a busy server. A GPU transfer is
    /// so short that waking threads and refilling their caches after a check would be much of it.
    lead_in: bool,
    engine_memory: bool,
}

/// When one gen rank began and ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Lap {
    start: Duration,
    end: Duration,
}

impl Lap {
    /// From the earlier start to the later end.
    fn covering(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

/// The seconds that each run took, sorted.
struct Times(Vec<f64>);

impl Times {
    fn new(mut seconds: Vec<f64>) -> Self {
        seconds.sort_by(f64::total_cmp);
        Self(seconds)
    }

    fn median(&self) -> f64 {
        self.0[self.0.len() / 2].midpoint(self.0[(self.0.len() - 1) / 2])
    }

    /// The median, lowest and highest speeds, in 10^9 bytes a second.
    fn gbps(&self, bytes: u64) -> [f64; 3] {
        [self.median(), self.0[self.0.len() - 1], self.0[0]].map(|it| bytes as f64 / it / 1e9)
    }

    fn describe(&self, bytes: u64) -> String {
        let ([median, low, high], time) =
            (self.gbps(bytes), Duration::from_secs_f64(self.median()));
        format!("{median:8.2} GB/s ({low:.2} to {high:.2}), {time:.1?}")
    }
}

pub fn run(args: Args) -> Result<Summary> {
    let workload = match args.fragment.zip(args.total) {
        Some((fragment, total)) => fragments::workload(fragment, total, args.whole_blocks)?,
        None => args.cache.workload(),
    };
    let mut job = Job::new(workload, args.transport)?;
    job.gpu_share = args.gpu_share;
    job.staging_bytes = args.staging;
    job.spin = args.spin_us.map(|micros| Duration::from_micros(micros.into()));
    job.config().validate().map_err(|why| BadInput(why.detail().into()))?;
    let cache = job.open_cache()?;
    job.check_memory(&cache, &job.all_ranks(), |rank_id, _| {
        ceiling::scratch_bytes(&job, &cache, rank_id)
    })?;

    let rounds = WARM_UP_ROUNDS + args.runs;
    let on_gpu = job.memory == MemoryKind::Cuda;
    if args.engine_memory && on_gpu {
        return Err(BadInput("--engine-memory is for pools on the host".into()).into());
    }
    let schedule =
        Schedule { rounds, lead_in: on_gpu && !args.cold, engine_memory: args.engine_memory };
    let mut ranks = Ranks::start("bench-rank", &Assignment::all_local(&job)?, &schedule)?;
    ranks.form_teams()?;
    let (mut ours, mut ceiling, mut exchanges) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..rounds {
        let step = format!("round {} of {rounds}", round + 1);
        let (receive, copy) = run_round(&mut ranks, &job, &step, &mut exchanges).context(step)?;
        if round >= WARM_UP_ROUNDS {
            ours.push(receive);
            ceiling.push(copy);
        }
    }
    ranks.tell(None, |_| ());
    ranks.gather::<()>(None, "shutting down")?;
    ranks.dismiss();
    Ok(summarise(&job, args.fragment, &exchanges, &Times::new(ours), &Times::new(ceiling)))
}

/// One receive and one plain copy. Returns the seconds that each took.
fn run_round(
    ranks: &mut Ranks,
    job: &Job,
    step: &str,
    exchanges: &mut Vec<Exchange>,
) -> Result<(f64, f64)> {
    let (ctx, r#gen) = (Some(Side::Ctx), Some(Side::Gen));
    let start = || if job.workload.r#gen.shape.ranks() > 1 { now() + NOTICE } else { now() };
    // Gen does its slow work first, so that ctx has not gone cold when the clock starts.
    ranks.tell(r#gen, |_| ());
    ranks.gather::<()>(r#gen, step)?;
    ranks.tell(ctx, |_| ());
    let tickets: Vec<Ticket> =
        ranks.gather::<Vec<_>>(ctx, step)?.into_iter().flat_map(|it| it.1).collect();
    let at = start();
    ranks.tell(r#gen, |rank_id| {
        (at, tickets.iter().find(|it| it.id() == u64::from(job.group(rank_id))))
    });
    let receive = span(ranks, step)?;

    // No rank checks until all have finished, or it would slow the others.
    ranks.tell(None, |_| ());
    *exchanges =
        ranks.gather::<Vec<Exchange>>(None, step)?.into_iter().flat_map(|it| it.1).collect();
    let at = start();
    ranks.tell(r#gen, |_| at);
    Ok((receive, span(ranks, step)?))
}

/// The seconds from the first gen rank's start to the last one's end.
fn span(ranks: &mut Ranks, step: &str) -> Result<f64> {
    let laps = ranks.gather::<Lap>(Some(Side::Gen), step)?;
    let whole = laps.into_iter().map(|(_, lap)| lap).reduce(Lap::covering);
    Ok(whole.map_or(0.0, |lap| (lap.end - lap.start).as_secs_f64()))
}

fn summarise(
    job: &Job,
    fragment: Option<u64>,
    exchanges: &[Exchange],
    ours: &Times,
    ceiling: &Times,
) -> Summary {
    let bytes = exchanges.iter().map(|exchange| exchange.bytes).sum();
    let ([gbps, gbps_min, gbps_max], [limit, limit_min, limit_max]) =
        (ours.gbps(bytes), ceiling.gbps(bytes));
    let (backend, transport) = (
        Exchange::backends(exchanges, job),
        Exchange::distinct(exchanges, |exchange| exchange.transport.clone(), "; "),
    );
    let (Workload { source, ctx, r#gen }, kind) = (&job.workload, Kind::of(job).describe());
    let what = match fragment {
        Some(fragment) => format!("in fragments of {}", show_bytes(fragment)),
        None => format!("of {source}, ctx {ctx} -> gen {gen}"),
    };
    let (runs, ratio) = (ours.0.len(), gbps / limit);
    let text = [
        format!("{} {what}, by {backend} over {transport}", show_bytes(bytes)),
        format!("kvferry {}", ours.describe(bytes)),
        format!("ceiling {}: {kind}", ceiling.describe(bytes)),
        format!(
            "{:.0}% of the ceiling; medians of {runs} runs, every byte checked\n",
            ratio * 100.0
        ),
    ];
    let json = json!({
        "state": kvferry::State::Completed.to_string(),
        "backend": backend,
        "transport": transport,
        "memory": job.memory,
        "fragment": fragment,
        "bytes": bytes,
        "runs": runs,
        "seconds": ours.median(),
        "gbps": gbps,
        "gbps_min": gbps_min,
        "gbps_max": gbps_max,
        "ceiling": kind,
        "ceiling_seconds": ceiling.median(),
        "ceiling_gbps": limit,
        "ceiling_gbps_min": limit_min,
        "ceiling_gbps_max": limit_max,
        "ratio": ratio,
    });
    Summary { text: text.join("\n"), json, failure: None }
}
