//! The models that are checked.

use crate::Case::*;
use crate::{Fault, Links, Receive, Scenario};

const fn stamped(send: u8) -> Receive {
    Receive { send, stamped: true }
}

const fn unstamped(send: u8) -> Receive {
    Receive { send, stamped: false }
}

/// One rank on each side and one request, with nothing left out.
const PAIR: Scenario = Scenario {
    name: "",
    ctx: 1,
    gen_size: 1,
    gen_teams: 1,
    links: Links::Mapped,
    sends: &[7],
    receives: &[stamped(0)],
    blocks: 1,
    parts: 1,
    gen_first: true,
    checksums: false,
    slow: true,
    instant: &[],
    split_rounds: true,
    capacity: 2,
    budget: 2,
    faults: Fault::ALL,
    reaches: &[Completed],
    states: 0,
};

/// Two requests that reuse an id and a block.
const REUSE: Scenario = Scenario { sends: &[7, 7], receives: &[stamped(0), stamped(1)], ..PAIR };

/// Teams have one link of each kind.
const TEAM: Scenario = Scenario {
    links: Links::Mixed,
    slow: false,
    reaches: &[Completed, OutdatedBallot, RankLate, SplitByStop],
    ..PAIR
};

const TEAM_REUSE: Scenario = Scenario {
    links: Links::Mixed,
    slow: false,
    split_rounds: false,
    reaches: &[CompletedAfterFailure, CompletedAfterRestart, StaleTicket, RankLate],
    ..REUSE
};

/// Two ranks on each side. Pairs 0 and 3 are mapped, and pairs 1 and 2 streamed.
const SQUARE: Scenario =
    Scenario { ctx: 2, gen_size: 2, split_rounds: false, reaches: &[Completed, RankLate], ..TEAM };

const SQUARE_REUSE: Scenario = Scenario { ctx: 2, gen_size: 2, ..TEAM_REUSE };

/// Models that take a moment even in a debug build.
pub const SMALL: &[Scenario] = &[
    Scenario {
        name: "mapped",
        parts: 2,
        reaches: &[
            Completed,
            Parked,
            PartLanded,
            CopyAfterHalt,
            Quarantined,
            WrongBytesLanded,
            HalfOpen,
        ],
        states: 14_749,
        ..PAIR
    },
    Scenario {
        name: "streamed",
        links: Links::Streamed,
        parts: 2,
        reaches: &[Completed, PartLanded, CopyAfterHalt, Quarantined],
        states: 22_873,
        ..PAIR
    },
    Scenario {
        name: "checksums",
        checksums: true,
        gen_first: false,
        reaches: &[Completed, Mismatch],
        states: 3_464,
        ..PAIR
    },
    Scenario {
        name: "announced",
        faults: Fault::ANNOUNCED,
        reaches: &[CompletedAfterFailure, StaleTicket, LateFrame],
        states: 2_524,
        ..REUSE
    },
    Scenario {
        name: "reuse",
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, WrongBytesLanded],
        states: 28_551,
        ..REUSE
    },
    Scenario { name: "vote", gen_size: 2, budget: 1, states: 31_647, ..TEAM },
];

/// The other models that CI checks.
pub const LARGE: &[Scenario] = &[
    Scenario {
        name: "reuse-mapped",
        parts: 2,
        budget: 3,
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, LateFrame],
        states: 748_790,
        ..REUSE
    },
    Scenario {
        name: "reuse-streamed",
        links: Links::Streamed,
        parts: 2,
        budget: 3,
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, LateFrame],
        states: 1_276_449,
        ..REUSE
    },
    Scenario {
        name: "checksums-streamed",
        links: Links::Streamed,
        checksums: true,
        parts: 3,
        reaches: &[Completed, Mismatch],
        states: 124_050,
        ..PAIR
    },
    Scenario {
        name: "retry",
        receives: &[unstamped(0), unstamped(0)],
        reaches: &[CompletedAfterFailure, Parked],
        states: 27_191,
        ..PAIR
    },
    Scenario { name: "rivals", gen_teams: 2, reaches: &[Completed, Rival], states: 98_041, ..PAIR },
    Scenario {
        name: "full-table",
        sends: &[7, 8],
        receives: &[unstamped(0), unstamped(1)],
        blocks: 2,
        capacity: 1,
        slow: false,
        reaches: &[Completed, Busy],
        states: 41_332,
        ..PAIR
    },
    Scenario {
        name: "short-history",
        sends: &[7, 8, 7],
        receives: &[stamped(0), stamped(1), stamped(2)],
        capacity: 1,
        reaches: &[CompletedAfterFailure, StaleTicket],
        states: 149_622,
        ..PAIR
    },
    Scenario { name: "two-ctx", ctx: 2, states: 752_559, ..TEAM },
    Scenario { name: "two-gen", gen_size: 2, states: 703_559, ..TEAM },
    Scenario { name: "two-ctx-slow", ctx: 2, slow: true, budget: 1, states: 266_164, ..TEAM },
    Scenario { name: "two-gen-slow", gen_size: 2, slow: true, budget: 1, states: 308_240, ..TEAM },
    Scenario {
        name: "two-ctx-reuse",
        ctx: 2,
        instant: &[1],
        split_rounds: true,
        states: 625_001,
        ..TEAM_REUSE
    },
    Scenario { name: "two-gen-reuse", gen_size: 2, states: 1_078_385, ..TEAM_REUSE },
    Scenario { name: "three-ctx", ctx: 3, instant: &[1, 2], budget: 1, states: 52_740, ..TEAM },
    Scenario {
        name: "three-gen",
        gen_size: 3,
        instant: &[1, 2],
        budget: 1,
        states: 72_996,
        ..TEAM
    },
    Scenario { name: "square", budget: 1, states: 2_291_665, ..SQUARE },
    Scenario { name: "square-pairs", instant: &[1, 3], states: 1_810_168, ..SQUARE },
    Scenario {
        name: "square-rounds",
        instant: &[2, 3],
        split_rounds: true,
        budget: 1,
        reaches: TEAM.reaches,
        states: 1_121_150,
        ..SQUARE
    },
    Scenario {
        name: "square-announced",
        instant: &[2, 3],
        faults: Fault::ANNOUNCED,
        reaches: &[CompletedAfterFailure],
        states: 441_261,
        ..SQUARE_REUSE
    },
    Scenario { name: "square-reuse", instant: &[1, 2, 3], states: 5_279_141, ..SQUARE_REUSE },
];

/// Models that are checked on demand.
pub const DEEP: &[Scenario] = &[
    Scenario { name: "deep-two-ctx", ctx: 2, slow: true, states: 7_396_494, ..TEAM },
    Scenario { name: "deep-two-gen", gen_size: 2, slow: true, states: 8_279_056, ..TEAM },
    Scenario {
        name: "deep-square-streamed",
        instant: &[0, 2, 3],
        states: 6_836_908,
        ..SQUARE_REUSE
    },
];

/// Every model.
pub fn all() -> impl Iterator<Item = &'static Scenario> {
    SMALL.iter().chain(LARGE).chain(DEEP)
}

/// The model with this name.
pub fn named(name: &str) -> Option<Scenario> {
    all().find(|scenario| scenario.name == name).copied()
}
