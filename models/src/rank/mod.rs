//! One rank: the real core, and around it a caller, a driver, a copy engine and ghost memory.

mod audit;
mod caller;
mod driver;
mod events;
mod record;
mod review;
mod status;

use std::collections::{BTreeMap, VecDeque};

use kvferry::Ticket;
use kvferry::internals::proto::{
    Attempt, Ballot, Core, CoreConfig, Decline, Flow, Link, RankId, Stage, Timer, ToCtx, ToGen,
};

pub(crate) use audit::Summary;
pub(crate) use driver::{Emitted, Turn};
pub(crate) use events::Event;

use self::record::Record;
use crate::Scenario;
use crate::table::Table;

/// Most ranks in a team, parts in a send, and requests in a script.
pub(crate) const MOST: usize = 4;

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
    /// The holder's readiness event has yet to fire.
    awaited: bool,
    /// By source rank on gen. Ctx uses the first.
    cells: [Cells; MOST],
}

/// A request that the caller has no answer to yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Open {
    request: u8,
    block: Option<Lease>,
    /// Readiness events that have fired.
    gates: u8,
    /// The entries that a send's table has gained.
    grown: u8,
    /// It has neither failed nor finished on this rank.
    live: bool,
    locating: bool,
    abandoned: bool,
    hold_time_spent: bool,
    /// The caller has declined its ticket since.
    declined: bool,
}

/// One of gen's holds that has not ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Hold {
    /// The receive that it is for.
    request: u8,
    /// Empty until ctx has been told.
    links: Vec<Link>,
}

/// A flow, as its back end sees it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Engine {
    label: Attempt,
    block: Lease,
    /// The ctx block that a mapped flow reads.
    source: Option<Lease>,
    /// The parts below this have their entry in the table that the flow knows.
    known: u8,
    /// An operation has started without its entry, so the flow moves junk.
    astray: bool,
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
    /// The script declined it, or every receiver did.
    Declined,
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
    stopped: bool,
    /// Noted only where there are holds, which a caller that quits leaves behind.
    has_quit: bool,
    core: Core<Lease>,
    blocks: Vec<Block>,
    /// For each request of the script that has begun, how it ended.
    outcomes: Vec<Option<Outcome>>,
    open: BTreeMap<Attempt, Open>,
    holds: BTreeMap<Attempt, Hold>,
    /// The next request's ticket has been held.
    held_next: bool,
    /// How many of the scenario's further declines have been made.
    declined: u8,
    record: Record,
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
            independent: scenario.independent.contains(&scenario.side(index)),
            max_parked: scenario.capacity,
            max_holds: scenario.capacity,
            history: scenario.capacity,
        };
        Self {
            index,
            instance,
            dead: false,
            stopped: false,
            has_quit: false,
            holds: BTreeMap::new(),
            held_next: false,
            declined: 0,
            record: Record::default(),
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
        self.dead || self.stopped
    }

    fn has_restarted(&self, scenario: &Scenario) -> bool {
        self.instance != u64::from(scenario.team(self.index).start)
    }

    fn is_live(&self, attempt: Attempt) -> bool {
        self.core.stage(attempt).is_some_and(|stage| stage < Stage::Draining)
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

    /// Whether an operation, or the work behind a readiness event, may still read or write a block.
    fn is_touched(&self, block: Lease) -> bool {
        self.blocks[usize::from(block)].awaited
            || self
                .engines
                .values()
                .any(|engine| engine.block == block && !engine.running.is_empty())
    }
}
