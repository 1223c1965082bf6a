//! A seeded simulation of a world too large to enumerate: eight ranks on each side move real
//! bytes through the real core, planner and copier.
//!
//! The seed picks the sharding, the paging, the links, which teams vote, each request's features,
//! the fault rate and every delay. Faults strike during the first three quarters of the requests.
//! Then the world must come to rest with nothing leaked, and every later request must complete.

mod caller;
mod copies;
mod driver;
mod pool;
mod router;

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use fastrand::Rng;
use kvferry::internals::layout::{Pairing, route};
use kvferry::internals::proto::{
    Attempt, Ballot, Core, CoreConfig, Flow, Input, Link, Part, RankId, Timer,
};
use kvferry::{Element, Geometry, Order, Paging, RequestId, Shard, Ticket};

use caller::Open;
use copies::Engine;
use pool::{Lease, Pool};
use router::Lane;

/// Ranks on each side. Ctx's are numbered first.
const TEAM: usize = 8;
/// Requests in flight on each side.
const LANES: usize = 4;
const LAYERS: u32 = 4;
const MAX_TOKENS: u32 = 20;
/// Lengths of time, in ticks. An ordinary delay is at most `STEP`.
const STEP: u64 = 16;
const DRAIN: u64 = 500;
const DEADLINE: u64 = 4000;
/// How long gen queues a receive whose ticket it holds.
const QUEUE: u64 = DEADLINE + 500;
/// Long enough for a send's three receivers to be queued one after another.
const HOLD_LIMIT: u64 = 3 * QUEUE + 2000;

/// What a simulation did. The same seed gives the same summary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Receives that were begun or declined. A send may have several.
    pub receives: u64,
    /// Receives that completed, with every byte checked.
    pub completed: u64,
    /// How many of those used each feature.
    pub completed_with: BTreeMap<&'static str, u64>,
    /// Receives that failed, by cause.
    pub failed: BTreeMap<&'static str, u64>,
    /// Faults that were injected.
    pub faults: u64,
    /// Leases that went through quarantine.
    pub quarantined: u64,
    /// Bytes that were checked.
    pub bytes: u64,
    /// A hash of every input to every core, and of its time.
    pub fingerprint: u64,
}

/// What a simulation found wrong.
pub type Failure = String;

type Checked = Result<(), Failure>;

fn require(holds: bool, what: &str) -> Checked {
    if holds { Ok(()) } else { Err(what.into()) }
}

enum Event {
    Submit {
        lane: usize,
        tries: u32,
    },
    Hold(Ticket, RequestId),
    Produce(Attempt, Part),
    Locate(Attempt),
    Step(Input),
    Timer(Timer),
    /// A frame, or news of a break, on a link that may have closed since.
    Hear(Link, Input),
    Chunk(Flow, Vec<u8>),
    Work(Flow),
    Cast,
    Tally(Vec<Ballot>),
}

struct Rank {
    core: Core<Lease>,
    pool: Pool,
    open: BTreeMap<Attempt, Open>,
    /// When each armed timer is due.
    timers: BTreeMap<Timer, u64>,
    engines: BTreeMap<Flow, Engine>,
    ballot: Option<Ballot>,
}

/// One connection. Each array has the ctx end first.
struct Wire {
    ends: [usize; 2],
    open: [bool; 2],
    /// When the last frame reaches each end, and the last chunk reaches gen.
    clear: [u64; 3],
}

struct Pair {
    pairing: Arc<Pairing>,
    streamed: bool,
    link: Option<Link>,
}

struct Simulation {
    rng: Rng,
    now: u64,
    /// By time and then by number, each with its rank.
    events: BTreeMap<(u64, u64), (usize, Event)>,
    numbered: u64,
    ranks: Vec<Rank>,
    /// By gen rank and then ctx rank.
    pairs: Vec<Pair>,
    wires: Vec<Wire>,
    lanes: [Lane; LANES],
    /// Requests that have begun, and how many may.
    begun: u64,
    limit: u64,
    /// One in this many requests brings a fault. None do once the world has healed.
    rarity: Option<u32>,
    /// Whether each side's ranks do not vote.
    independent: [bool; 2],
    checksums: bool,
    tile_bytes: u64,
    summary: Summary,
}

fn core(rank: usize, instance: u64, independent: bool) -> Core<Lease> {
    let rank_id = RankId { instance, rank: (rank % TEAM) as u32, size: TEAM as u32 };
    Core::new(CoreConfig {
        rank_id,
        independent,
        max_holds: 2 * LANES,
        max_requests: LANES,
        max_parked: 2 * LANES,
        history: 256,
    })
}

fn team(side: usize) -> std::ops::Range<usize> {
    side * TEAM..(side + 1) * TEAM
}

/// Runs this many requests.
pub fn simulate(seed: u64, requests: u64) -> Result<Summary, Failure> {
    let mut sim = Simulation::new(seed).map_err(|error| error.to_string())?;
    for limit in [requests * 3 / 4, requests] {
        sim.limit = limit;
        sim.run().map_err(|what| format!("seed {seed}, tick {}: {what}", sim.now))?;
        sim.rarity = None;
    }
    Ok(sim.summary)
}

impl Simulation {
    fn new(seed: u64) -> kvferry::Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let geometry = Geometry::attention(LAYERS, [1, 3, 8][rng.usize(..3)], 4, Element::Bf16);
        // Any four seeds in a row have every pairing of voting and independent teams.
        let (mut ranks, independent) = (Vec::new(), [seed & 2 != 0, seed & 1 == 0]);
        for (side, independent) in independent.into_iter().enumerate() {
            let (pp, block_tokens) = (1 << rng.u32(..3), rng.u32(2..=8));
            let blocks = (LANES as u32 + 1) * MAX_TOKENS.div_ceil(block_tokens);
            let order = if rng.bool() { Order::Hnd } else { Order::Nhd };
            for rank in team(side) {
                let shard = Shard::new(TEAM as u32 / pp, pp, (rank % TEAM) as u32)?;
                let paging = Paging::new(blocks, block_tokens).with_order(order);
                let pool = Pool::new(geometry.layout(shard, paging)?);
                let (open, timers, engines, ballot) = Default::default();
                ranks.push(Rank {
                    core: core(rank, side as u64, independent),
                    pool,
                    open,
                    timers,
                    engines,
                    ballot,
                });
            }
        }
        let (sources, takers) = ranks.split_at(TEAM);
        let layouts: Vec<_> = sources.iter().map(|rank| &*rank.pool.layout).collect();
        let (mut pairs, streams) = (Vec::new(), rng.u8(..=4));
        for (place, Rank { pool: to, .. }) in (0..).zip(takers) {
            let routes = route(&to.layout, place, TEAM as u32, &layouts)?;
            for (Rank { pool: from, .. }, routes) in sources.iter().zip(routes) {
                let (src, dst) = (from.layout.clone(), to.layout.clone());
                let pairing =
                    Pairing::new((src, &[from.base()]), (dst, &[to.base()]), &routes)?.into();
                pairs.push(Pair { pairing, streamed: rng.u8(..4) < streams, link: None });
            }
        }
        Ok(Self {
            now: 0,
            events: BTreeMap::new(),
            numbered: 0,
            ranks,
            pairs,
            wires: Vec::new(),
            lanes: std::array::from_fn(|id| Lane::new(id as u64)),
            begun: 0,
            limit: 0,
            rarity: Some(rng.u32(2..8)),
            independent,
            checksums: rng.bool(),
            tile_bytes: rng.u64(16..512),
            summary: Summary::default(),
            rng,
        })
    }

    fn at(&mut self, time: u64, rank: usize, event: Event) {
        self.numbered += 1;
        self.events.insert((time, self.numbered), (rank, event));
    }

    fn shortly(&mut self) -> u64 {
        self.now + self.rng.u64(1..=STEP)
    }

    fn soon(&mut self, rank: usize, event: Event) {
        let time = self.shortly();
        self.at(time, rank, event);
    }

    /// Whether a fault strikes, at a place that a request passes about this many times.
    fn strikes(&mut self, passes: u32) -> bool {
        let struck = self.rarity.is_some_and(|rarity| self.rng.u32(..rarity * passes) == 0);
        self.summary.faults += u64::from(struck);
        struck
    }

    fn note(&mut self, rank: usize, input: &Input) {
        let mut hasher = rustc_hash::FxHasher::default();
        (self.summary.fingerprint, self.now, rank, input).hash(&mut hasher);
        self.summary.fingerprint = hasher.finish();
    }

    /// Runs until only empty rounds of voting have happened for a while.
    fn run(&mut self) -> Checked {
        if self.now == 0 {
            (0..2 * TEAM).for_each(|rank| self.soon(rank, Event::Cast));
        }
        (0..LANES).for_each(|lane| self.advance(lane));
        let mut active = self.now;
        while self.now < active + 4 * DEADLINE {
            let ((time, _), (rank, event)) = self.events.pop_first().ok_or("the rounds stopped")?;
            self.now = time;
            if !matches!(event, Event::Cast | Event::Tally(_)) {
                active = time;
            }
            self.handle(rank, event).map_err(|what| format!("rank {rank}: {what}"))?;
        }
        require(
            self.begun == self.limit && self.lanes.iter().all(Lane::is_idle),
            "a request hangs",
        )?;
        self.ranks.iter_mut().try_for_each(|rank| {
            let empty = rank.core.rows() == 0 && rank.timers.is_empty() && rank.engines.is_empty();
            require(empty, "a table is not empty at rest")?;
            require(rank.pool.is_whole(), "a block has leaked, or was written after its release")
        })
    }
}
