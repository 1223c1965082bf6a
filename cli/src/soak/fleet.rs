//! The instances that a soak runs, and their settings.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use kvferry::{Backend, Config, Memory, Order, Paging, Pool, Secret, Shard, Side};
use serde::{Deserialize, Serialize};

use super::content;
use super::talk::Feature;

/// The most requests, and tokens, open between one ctx instance and one gen instance.
pub const PAIR_REQUESTS: usize = 10;
pub const TINY_PAIR_REQUESTS: usize = 80;
pub const PAIR_TOKENS: u32 = content::MAX_TOKENS + 1024;

/// The most receives in a surge, which come on top of those.
pub const MAX_SURGE: u32 = 96;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InstanceSpec {
    pub side: Side,
    tp: u32,
    pp: u32,
    block_tokens: u32,
    token_major: bool,
    /// Never killed or restarted, so that whatever it leaks adds up. Its idle links expire.
    pub lasting: bool,
    checksums: bool,
    tcp_sockets: Option<u32>,
}

const fn instance(side: Side, tp: u32, pp: u32, block_tokens: u32) -> InstanceSpec {
    let (token_major, lasting, checksums) = (false, false, false);
    InstanceSpec { side, tp, pp, block_tokens, token_major, lasting, checksums, tcp_sockets: None }
}

pub const INSTANCES: [InstanceSpec; 6] = [
    InstanceSpec { lasting: true, ..instance(Side::Ctx, 2, 1, 16) },
    InstanceSpec { tcp_sockets: Some(2), ..instance(Side::Ctx, 1, 1, 64) },
    InstanceSpec { token_major: true, ..instance(Side::Ctx, 1, 2, 32) },
    InstanceSpec { lasting: true, token_major: true, ..instance(Side::Gen, 1, 2, 24) },
    instance(Side::Gen, 1, 1, 64),
    InstanceSpec { checksums: true, ..instance(Side::Gen, 3, 1, 48) },
];

/// Every ctx instance with every gen instance, by their places in [`INSTANCES`].
pub fn pairs() -> impl Iterator<Item = [usize; 2]> {
    let of = |side| (0..INSTANCES.len()).filter(move |&place| INSTANCES[place].side == side);
    of(Side::Ctx).flat_map(move |ctx| of(Side::Gen).map(move |generation| [ctx, generation]))
}

impl InstanceSpec {
    pub fn size(&self) -> u32 {
        self.tp * self.pp
    }

    pub fn name(&self) -> String {
        let side = if self.side == Side::Ctx { "ctx" } else { "gen" };
        format!("{side} tp{}pp{}", self.tp, self.pp)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timing {
    pub peer_timeout: Duration,
    pub deadline: Duration,
    /// The mean time between process faults.
    pub fault_interval: Duration,
    /// How far past its own bound anything may run before it counts as hung.
    pub patience: Duration,
}

impl Timing {
    pub fn new(is_slow: bool, backends: &[Backend], patience: Duration) -> Self {
        let milliseconds = match (is_slow, backends.contains(&Backend::Ucx)) {
            // With a GPU a process takes a second to start, and waits for its turn at the card.
            // With many tiny requests a step is long.
            (true, _) => [2000, 6000, 1000],
            // Making a UCX worker for each new link keeps a rank from its heartbeats.
            (false, true) => [1000, 3000, 300],
            (false, false) => [500, 3000, 200],
        };
        let [peer_timeout, deadline, fault_interval] = milliseconds.map(Duration::from_millis);
        Self { peer_timeout, deadline, fault_interval, patience }
    }

    /// One heartbeat period, the shortest that has an effect.
    pub fn idle_timeout(&self) -> Duration {
        self.peer_timeout / 4
    }
}

/// A defect in the soak's own ranks, which the soak must report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Plant {
    WrongByte,
    LateWrite,
    Leak,
    LostRequest,
    FrozenRank,
    Disagreement,
    Crash,
    EarlyOwner,
}

/// What all ranks of a run share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fleet {
    pub on_device: bool,
    pub backends: Vec<String>,
    pub timing: Timing,
    pub tiny: bool,
    pub release: Option<PathBuf>,
    pub plant: Option<Plant>,
    /// With the secret, keeps this run's dead addresses from leading to another program.
    pub network: [u8; 2],
    pub secret: [u8; 16],
}

impl Fleet {
    pub fn pair_requests(&self) -> usize {
        if self.tiny { TINY_PAIR_REQUESTS } else { PAIR_REQUESTS }
    }

    /// Whether a long enough run comes to use the feature.
    pub fn reaches(&self, feature: Feature) -> bool {
        match feature {
            Feature::ReleaseCtx | Feature::ReleaseGen => self.release.is_some(),
            // A GPU, or `shm` on a fast host, moves the largest surge in time.
            Feature::Overload => !self.on_device && self.backends == ["tcp"],
            _ => true,
        }
    }

    /// A run with a planted defect has no surges, which would only delay the finding.
    pub fn takes_surges(&self, place: usize) -> bool {
        INSTANCES[place].lasting && INSTANCES[place].side == Side::Gen && self.plant.is_none()
    }

    /// Each rank has a loopback address to itself, so no other takes its port while it is down.
    pub fn host(&self, place: usize, rank: u32) -> String {
        let [b, c] = self.network;
        format!("127.{b}.{c}.{}", 10 * (place as u32 + 1) + rank)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankSpec {
    pub fleet: Fleet,
    pub place: usize,
    pub rank: u32,
}

impl RankSpec {
    pub fn instance(&self) -> InstanceSpec {
        INSTANCES[self.place]
    }

    /// A planted defect is in the first rank of one lasting instance.
    pub fn plant(&self) -> Option<Plant> {
        let side = |plant| if plant == Plant::WrongByte { Side::Ctx } else { Side::Gen };
        let host = self.instance().lasting && self.rank == 0;
        self.fleet.plant.filter(|&plant| host && side(plant) == self.instance().side)
    }

    pub fn pool(&self) -> Result<Pool> {
        let InstanceSpec { tp, pp, block_tokens, token_major, .. } = self.instance();
        let partners = pairs().filter(|pair| pair.contains(&self.place)).count() as u32;
        let surge = if self.fleet.takes_surges(self.place) { MAX_SURGE } else { 0 };
        let requests = partners * self.fleet.pair_requests() as u32 + surge;
        let tokens = partners * PAIR_TOKENS + surge * content::MAX_TOKENS;
        let blocks = tokens / block_tokens + requests + 1;
        let order = if token_major { Order::Nhd } else { Order::Hnd };
        let paging = Paging::new(blocks, block_tokens).with_order(order).with_slots(2 * requests);
        let layout = content::model().layout(Shard::new(tp, pp, self.rank)?, paging)?;
        Ok(Pool::new(layout, if self.fleet.on_device { Memory::Cuda(0) } else { Memory::Host })?)
    }

    pub fn config(&self) -> Result<Config> {
        let Fleet { timing, secret, backends, .. } = &self.fleet;
        let mut config = Config::default();
        config.secret = Some(Secret::new(secret)?);
        config.backends =
            backends.iter().map(|name| name.parse()).collect::<Result<Vec<Backend>, _>>()?;
        // Gen takes its first choice, so ranks that differ put every back end to use.
        config.backends.rotate_left((self.place + self.rank as usize) % backends.len());
        // Requests set their own deadlines. This is how long a stray decline holds up an audit.
        config.kv_transfer_timeout = 2 * timing.peer_timeout;
        config.peer_timeout = timing.peer_timeout;
        if self.instance().lasting {
            config.idle_timeout = timing.idle_timeout();
        }
        config.drain_timeout = timing.deadline;
        config.checksums = self.instance().checksums;
        config.tcp_sockets = self.instance().tcp_sockets;
        config.staging_bytes = 64 << 20;
        // The ranks outnumber the cores.
        config.spin = Duration::ZERO;
        Ok(config)
    }
}
