//! One rank: the real core, and around it a caller, a driver, a copy engine and ghost memory.

mod audit;
mod driver;
mod events;

use std::collections::{BTreeMap, VecDeque};

use kvferry::internals::proto::{
    Attempt, Ballot, Core, CoreConfig, Decline, Flow, RankId, Timer, ToCtx, ToGen,
};
use kvferry::{Side, Ticket};

pub(crate) use audit::Summary;
pub(crate) use driver::{Emitted, Turn};
pub(crate) use events::Event;

use crate::Scenario;
use crate::table::Table;

/// Most ranks in a team, and most parts in a send.
pub(crate) const MOST: usize = 3;

/// The lease that the models give the core: a block's number.
pub type Lease = u8;

/// For each part, the index of the send whose bytes these are, or else junk.
pub(crate) type Cells = [Option<u8>; MOST];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Frame {
    ToCtx(ToCtx),
    ToGen(ToGen),
}

/// The values that pass between ranks.
#[derive(Default)]
pub(crate) struct Values {
    pub frames: Table<Frame>,
    pub tickets: Table<Ticket>,
    pub ballots: Table<Ballot>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Block {
    /// The attempt that the caller gave it to.
    holder: Option<Attempt>,
    /// By source rank on gen. Ctx uses the first.
    cells: [Cells; MOST],
}

/// A request that the caller has no answer to yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Open {
    request: u8,
    block: Option<Lease>,
    /// Readiness events that have fired.
    gates: u8,
    locating: bool,
    abandoned: bool,
}

/// A flow, as its back end sees it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Engine {
    label: Attempt,
    block: Lease,
    /// The ctx block that a mapped flow reads.
    source: Option<Lease>,
    /// The parts below this have been moved.
    mark: u8,
    /// For each unended operation, the mark that it reaches.
    running: VecDeque<u8>,
    /// What ctx has pushed for the next operations.
    chunks: VecDeque<Cells>,
    ended: u32,
    halted: bool,
    stalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Outcome {
    Completed,
    Failed,
    Late,
    /// The rank had stopped or died, so its teammates may have another outcome.
    Stopped,
}

/// The ballots of a team, by number.
pub(crate) type Gathered = [u32; MOST];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Round {
    Cast(u32),
    Gathered(Gathered),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rank {
    index: u8,
    instance: u64,
    dead: bool,
    core: Core<Lease>,
    blocks: Vec<Block>,
    /// For each request of the script that has begun, how it ended.
    outcomes: Vec<Option<Outcome>>,
    open: BTreeMap<Attempt, Open>,
    /// The newest attempt.
    attempts: u64,
    /// On ctx rank 0, each send's ticket. The router keeps them through a crash.
    tickets: [Option<u32>; MOST],
    timers: Vec<Timer>,
    engines: BTreeMap<Flow, Engine>,
    declines: VecDeque<Decline>,
    round: Option<Round>,
}

impl Rank {
    pub fn new(scenario: &Scenario, index: u8, instance: u64) -> Self {
        let team = scenario.team(index);
        let rank_id =
            RankId { instance, rank: (index - team.start).into(), size: team.len() as u32 };
        let setup = CoreConfig {
            rank_id,
            max_requests: usize::from(scenario.blocks) + 1,
            independent: false,
            max_parked: scenario.capacity,
            max_holds: scenario.capacity,
            history: scenario.capacity,
        };
        Self {
            index,
            instance,
            dead: false,
            core: Core::new(setup),
            blocks: vec![Block::default(); scenario.blocks.into()],
            outcomes: Vec::new(),
            open: BTreeMap::new(),
            attempts: 0,
            tickets: [None; MOST],
            timers: Vec::new(),
            engines: BTreeMap::new(),
            declines: VecDeque::new(),
            round: None,
        }
    }

    pub fn instance(&self) -> u64 {
        self.instance
    }

    /// What a reader would find in a ctx block.
    pub fn cells(&self, block: Lease) -> Cells {
        self.blocks[usize::from(block)].cells[0]
    }

    /// The ctx block that a flow reads through a mapping.
    pub fn source(&self, flow: Flow) -> Option<Lease> {
        self.engines[&flow].source
    }

    fn next_request(&self) -> u8 {
        self.outcomes.len() as u8
    }

    fn is_down(&self) -> bool {
        self.dead || self.core.stopped().is_some()
    }

    fn gates(scenario: &Scenario, side: Side) -> u8 {
        if side == Side::Ctx { scenario.parts } else { 1 }
    }

    /// The id of the next request, once no request with that id is open.
    fn next_id(&self, scenario: &Scenario) -> Option<u64> {
        let side = scenario.side(self.index);
        let id = scenario.id(side, self.next_request())?;
        self.open.values().all(|open| scenario.id(side, open.request) != Some(id)).then_some(id)
    }

    fn free_block(&self) -> Option<Lease> {
        self.blocks.iter().position(|block| block.holder.is_none()).map(|block| block as Lease)
    }

    /// Whether an operation may still read or write a block.
    fn is_touched(&self, block: Lease) -> bool {
        self.engines.values().any(|engine| engine.block == block && !engine.running.is_empty())
    }
}
