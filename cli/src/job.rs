//! What `transfer` and `bench` have in common: a cache, two sides, and a way between them.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use kvferry::limits::MAX_TCP_SOCKETS;
use kvferry::limits::MAX_TOKENS;
use kvferry::{Backend, Config, Layout, Order, Paging, Side};
use serde::{Deserialize, Serialize};

use crate::cache::{Cache, Model, Source};
use crate::exit::{BadInput, require};
use crate::shape::Shape;
use crate::units::{parse_seconds, show_bytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Axes {
    Hnd,
    Nhd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryKind {
    Host,
    Cuda,
}

fn token_count() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(1..=i64::from(MAX_TOKENS))
}

/// The flags that describe a model and its two sides.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cache")]
pub struct CacheArgs {
    /// Seeded random data in this model's geometry
    #[arg(long, default_value = "tiny", value_name = "NAME")]
    model: Model,
    /// The request's length, with --model
    #[arg(long, default_value_t = 500, value_parser = token_count(), value_name = "N")]
    tokens: u32,
    /// Ctx's ranks, as in tp4, pp2, tp2pp2, dp2pp2 or tp2cp2
    #[arg(long, default_value = "tp1", value_name = "SHAPE")]
    ctx: Shape,
    /// Gen's ranks
    #[arg(long = "gen", default_value = "tp1", value_name = "SHAPE")]
    r#gen: Shape,
    /// The order of a ctx block's axes
    #[arg(long, default_value = "hnd", value_name = "ORDER")]
    ctx_layout: Axes,
    /// The order of a gen block's axes
    #[arg(long, default_value = "hnd", value_name = "ORDER")]
    gen_layout: Axes,
    /// Tokens in a ctx block
    #[arg(long, default_value_t = 16, value_parser = token_count(), value_name = "N")]
    ctx_block: u32,
    /// Tokens in a gen block
    #[arg(long, default_value_t = 16, value_parser = token_count(), value_name = "N")]
    gen_block: u32,
}

impl CacheArgs {
    pub fn workload(&self) -> Workload {
        Workload {
            source: Source::Model { model: self.model, tokens: self.tokens },
            ctx: Sharding { shape: self.ctx, axes: self.ctx_layout, block_tokens: self.ctx_block },
            r#gen: Sharding {
                shape: self.r#gen,
                axes: self.gen_layout,
                block_tokens: self.gen_block,
            },
        }
    }
}

/// The flags that say how bytes move.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Transport")]
pub struct TransportArgs {
    /// What moves the bytes; auto takes the best that both sides have
    #[arg(long, default_value = "auto")]
    #[arg(value_parser = PossibleValuesParser::new(["auto", "tcp", "shm", "cuda", "ucx"]))]
    backend: String,
    /// Where the pools are [default: cuda with --backend cuda, else host]
    #[arg(long)]
    memory: Option<MemoryKind>,
    /// Have the library compare checksums of the two pools
    #[arg(long)]
    checksums: bool,
    /// How many sockets carry a tcp link's large chunks [default: 6 with a pool on the GPU, else 1]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_TCP_SOCKETS)))]
    tcp_sockets: Option<u32>,
    /// The longest wait for a request, and for other ranks to start
    #[arg(long, default_value = "60", value_parser = parse_seconds, value_name = "SECONDS")]
    timeout: Duration,
    /// Decides the random data and the block tables
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
}

/// How one side divides and pages a cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sharding {
    pub shape: Shape,
    pub axes: Axes,
    pub block_tokens: u32,
}

impl Sharding {
    /// Twice the blocks that a rank needs.
    pub fn blocks(self, tokens: u32) -> u32 {
        2 * tokens.div_ceil(self.block_tokens).div_ceil(self.shape.cp)
    }

    pub fn layout(self, cache: &Cache, rank: u32) -> kvferry::Result<Layout> {
        let order = if self.axes == Axes::Hnd { Order::Hnd } else { Order::Nhd };
        let paging = Paging::new(self.blocks(cache.tokens), self.block_tokens).with_order(order);
        cache.geometry.layout(self.shape.shard(rank)?, paging.with_slots(Self::SLOTS))
    }

    /// Room for recurrent state, of which a request needs one slot.
    pub const SLOTS: u32 = 2;
}

impl fmt::Display for Sharding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = if self.axes == Axes::Hnd { "hnd" } else { "nhd" };
        write!(f, "{} ({axes}, {}-token blocks)", self.shape, self.block_tokens)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    pub source: Source,
    pub ctx: Sharding,
    pub r#gen: Sharding,
}

/// One rank of one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankId {
    pub side: Side,
    pub rank: u32,
}

impl fmt::Display for RankId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rank {}", if self.side == Side::Ctx { "ctx" } else { "gen" }, self.rank)
    }
}

/// All that every rank is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    pub backend: String,
    pub memory: MemoryKind,
    pub checksums: bool,
    pub tcp_sockets: Option<u32>,
    pub timeout: Duration,
    pub seed: u64,
    pub gpu_share: f32,
    pub spin: Option<Duration>,
    pub staging_bytes: Option<u64>,
}

impl Job {
    pub fn new(workload: Workload, args: TransportArgs) -> Result<Self> {
        let TransportArgs { backend, memory, checksums, tcp_sockets, timeout, seed } = args;
        let implied = if backend == "cuda" { MemoryKind::Cuda } else { MemoryKind::Host };
        let memory = memory.unwrap_or(implied);
        let fits = memory == implied || !["cuda", "shm"].contains(&backend.as_str());
        let needed = if implied == MemoryKind::Cuda { "cuda" } else { "host" };
        require!(fits, "--backend {backend} needs --memory {needed}");
        Ok(Self {
            workload,
            backend,
            memory,
            checksums,
            tcp_sockets,
            timeout,
            seed,
            gpu_share: 1.0,
            spin: None,
            staging_bytes: None,
        })
    }

    pub fn open_cache(&self) -> Result<Cache> {
        Cache::open(&self.workload.source, self.seed)
    }

    pub fn sharding(&self, side: Side) -> Sharding {
        if side == Side::Ctx { self.workload.ctx } else { self.workload.r#gen }
    }

    pub fn ranks(&self, side: Side) -> impl Iterator<Item = RankId> + use<> {
        (0..self.sharding(side).shape.ranks()).map(move |rank| RankId { side, rank })
    }

    pub fn all_ranks(&self) -> Vec<RankId> {
        self.ranks(Side::Ctx).chain(self.ranks(Side::Gen)).collect()
    }

    /// A rank's DP group.
    pub fn group(&self, rank_id: RankId) -> u32 {
        self.sharding(rank_id.side).shape.place(rank_id.rank).0
    }

    /// Each gen DP group receives one request, whose id is the group's number, from this ctx group.
    pub fn sender_of(&self, request: u32) -> u32 {
        request % self.workload.ctx.shape.dp
    }

    /// The requests that a rank takes part in.
    pub fn requests(&self, rank_id: RankId) -> Vec<u32> {
        let group =
            |request| if rank_id.side == Side::Ctx { self.sender_of(request) } else { request };
        (0..self.workload.r#gen.shape.dp).filter(|&it| group(it) == self.group(rank_id)).collect()
    }

    pub fn layout(&self, cache: &Cache, rank_id: RankId) -> Result<Layout> {
        let sharding = self.sharding(rank_id.side);
        let impossible = |why: kvferry::Error| format!("{rank_id} of {sharding}: {}", why.detail());
        Ok(sharding.layout(cache, rank_id.rank).map_err(|why| BadInput(impossible(why)))?)
    }

    pub fn pool_bytes(&self, cache: &Cache, rank_id: RankId) -> Result<u64> {
        Ok(self.layout(cache, rank_id)?.region_sizes().iter().sum())
    }

    /// The library's settings, but for addresses and the secret.
    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.backends = self.backend.parse().map_or(Backend::ALL.to_vec(), |only| vec![only]);
        config.checksums = self.checksums;
        config.tcp_sockets = self.tcp_sockets;
        config.kv_transfer_timeout = self.timeout;
        config.agreement_timeout = self.timeout;
        config.gpu_share = self.gpu_share;
        config.spin = self.spin.unwrap_or(config.spin);
        config.staging_bytes = self.staging_bytes.unwrap_or(config.staging_bytes);
        config
    }

    /// Refuses a job that the host cannot hold, before it can wake the out-of-memory killer.
    /// `scratch` is the host memory that a rank needs beside its pool, given the pool's size.
    pub fn check_memory(
        &self,
        cache: &Cache,
        rank_ids: &[RankId],
        scratch: impl Fn(RankId, u64) -> Result<u64>,
    ) -> Result<()> {
        let mut needed = 0u64;
        for &rank_id in rank_ids {
            let pool = self.pool_bytes(cache, rank_id)?;
            let on_host = if self.memory == MemoryKind::Host { pool } else { 0 };
            needed = needed.saturating_add(on_host).saturating_add(scratch(rank_id, pool)?);
        }
        let available = available_memory().context("cannot read /proc/meminfo")?;
        let (need, have) = (show_bytes(needed), show_bytes(available));
        require!(needed <= available, "this needs {need} of host memory, and {have} is available");
        Ok(())
    }
}

/// What the kernel can still give out, within the container's limit if there is one.
fn available_memory() -> Option<u64> {
    let number = |text: &str| text.split_whitespace().next()?.parse::<u64>().ok();
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    Some(
        (number(info.split_once("MemAvailable:")?.1)? << 10)
            .min(number(&limit).unwrap_or(u64::MAX)),
    )
}
