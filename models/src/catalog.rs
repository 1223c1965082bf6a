//! The models that are checked.

use kvferry::Side;

use crate::Case::*;
use crate::{Fault, Links, Receive, Scenario, TicketKind};

const fn stamped(send: u8) -> Receive {
    Receive::of(send, TicketKind::Issued)
}

const fn unstamped(send: u8) -> Receive {
    Receive::of(send, TicketKind::Unstamped)
}

const fn plain(send: u8) -> Receive {
    Receive::of(send, TicketKind::Plain)
}

/// A receive of the first send under an id of its own.
const fn numbered(id: u64) -> Receive {
    Receive { id: Some(id), ..stamped(0) }
}

const PREFIX: Receive = Receive { prefix: true, ..stamped(0) };

/// One rank on each side and one request, with nothing left out.
const PAIR: Scenario = Scenario {
    name: "",
    ctx: 1,
    gen_size: 1,
    gen_teams: 1,
    links: Links::Mapped,
    sends: &[7],
    receives: &[stamped(0)],
    other_receives: &[],
    independent: &[],
    tokens: 1,
    receivers: None,
    holders: &[],
    declines: 0,
    grows: false,
    blocks: 1,
    parts: 1,
    gen_first: true,
    checksums: false,
    slow: true,
    instant: &[],
    split_rounds: true,
    capacity: 2,
    ask_weight: 1,
    budget: 2,
    faults: Fault::ALL,
    only: None,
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
            EventAfterFailure,
        ],
        states: 17_973,
        ..PAIR
    },
    Scenario {
        name: "streamed",
        links: Links::Streamed,
        parts: 2,
        reaches: &[Completed, PartLanded, CopyAfterHalt, Quarantined],
        states: 26_531,
        ..PAIR
    },
    Scenario {
        name: "checksums",
        checksums: true,
        gen_first: false,
        reaches: &[Completed, Mismatch],
        states: 4_410,
        ..PAIR
    },
    Scenario {
        name: "announced",
        faults: Fault::ANNOUNCED,
        reaches: &[CompletedAfterFailure, StaleTicket, LateFrame],
        states: 3_580,
        ..REUSE
    },
    Scenario {
        name: "reuse",
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, WrongBytesLanded],
        states: 35_260,
        ..REUSE
    },
    Scenario { name: "vote", gen_size: 2, budget: 1, states: 31_568, ..TEAM },
];

/// Two gen ranks, whose rounds are single steps.
const QUICK: Scenario =
    Scenario { gen_size: 2, split_rounds: false, reaches: &[Completed], ..TEAM };

/// Models of what serving engines use. They are small too.
pub const FEATURES: &[Scenario] = &[
    Scenario {
        name: "unstamped",
        sends: &[7, 8],
        receives: &[unstamped(0), unstamped(1)],
        faults: Fault::ANNOUNCED,
        reaches: &[Completed, Parked, StaleTicket],
        states: 6_119,
        ..PAIR
    },
    Scenario {
        name: "unstamped-restart",
        receives: &[unstamped(0), unstamped(1)],
        reaches: &[CompletedAfterRestart, StaleTicket],
        sends: &[7, 8],
        states: 49_862,
        ..PAIR
    },
    Scenario {
        name: "history",
        sends: &[7, 8, 7],
        receives: &[stamped(0), stamped(1), stamped(2)],
        faults: Fault::ANNOUNCED,
        slow: false,
        reaches: &[CompletedAfterFailure, StaleTicket],
        states: 2_836,
        ..PAIR
    },
    Scenario {
        name: "long-history",
        sends: &[7, 7, 8, 7],
        receives: &[stamped(1)],
        faults: &[Fault::Refuse, Fault::Timer],
        slow: false,
        reaches: &[Completed, StaleTicket],
        states: 421,
        ..PAIR
    },
    Scenario {
        name: "late-rank",
        ctx: 2,
        instant: &[1],
        faults: &[Fault::Timer, Fault::Refuse],
        reaches: &[RankLate, CompletedAfterFailure],
        states: 6_029,
        ..TEAM_REUSE
    },
    Scenario {
        name: "neighbours",
        sends: &[7, 8],
        receives: &[stamped(0), stamped(1)],
        blocks: 2,
        slow: false,
        states: 34_037,
        ..PAIR
    },
    Scenario {
        name: "heavy-asks",
        sends: &[7, 8],
        receives: &[plain(0), plain(1)],
        blocks: 2,
        ask_weight: 2,
        slow: false,
        budget: 1,
        reaches: &[Completed, Busy],
        states: 3_702,
        ..PAIR
    },
    Scenario {
        name: "team-retry",
        receives: &[stamped(0), stamped(0)],
        faults: &[Fault::Unreachable, Fault::Cancel],
        budget: 1,
        slow: true,
        reaches: &[CompletedAfterFailure],
        states: 80_716,
        ..QUICK
    },
    Scenario {
        name: "team-stream",
        ctx: 2,
        gen_size: 1,
        parts: 2,
        instant: &[1],
        faults: Fault::ANNOUNCED,
        reaches: &[Completed, Quarantined],
        states: 9_320,
        ..QUICK
    },
    Scenario {
        name: "rival-teams",
        gen_teams: 2,
        instant: &[1, 3],
        faults: &[Fault::Cancel, Fault::Refuse, Fault::Unreachable],
        reaches: &[Completed, Rival],
        states: 14_263,
        ..QUICK
    },
    Scenario {
        name: "mixed-tickets",
        sends: &[7, 8],
        other_receives: &[Receive { id: Some(7), ..stamped(1) }],
        blocks: 2,
        budget: 0,
        reaches: &[DifferentContent],
        states: 108,
        ..QUICK
    },
    Scenario {
        name: "mixed-stamps",
        sends: &[7, 7],
        other_receives: &[stamped(1)],
        faults: &[Fault::Cancel, Fault::Timer],
        reaches: &[DifferentContent],
        states: 11_961,
        ..QUICK
    },
    Scenario {
        name: "mixed-lengths",
        tokens: 2,
        receives: &[Receive { tokens: 2, ..PREFIX }],
        other_receives: &[PREFIX],
        budget: 0,
        reaches: &[DifferentContent],
        states: 89,
        ..QUICK
    },
    Scenario {
        name: "independent-ctx",
        ctx: 2,
        gen_size: 1,
        independent: &[Side::Ctx],
        sends: &[7, 7],
        reaches: &[Completed, SplitOutcome],
        states: 93_753,
        ..QUICK
    },
    Scenario {
        name: "independent-gen",
        independent: &[Side::Gen],
        declines: 1,
        reaches: &[Completed, SplitOutcome],
        states: 169_075,
        ..QUICK
    },
    Scenario {
        name: "independent-both",
        ctx: 2,
        independent: &[Side::Ctx, Side::Gen],
        instant: &[2, 3],
        faults: Fault::ANNOUNCED,
        reaches: &[Completed, SplitOutcome],
        states: 8_574,
        ..QUICK
    },
    Scenario {
        name: "holds",
        holders: &[0],
        reaches: &[Completed, HeldPastDeadline, HoldTimeSpent],
        states: 36_367,
        ..PAIR
    },
    Scenario {
        name: "team-holds",
        holders: &[0, 1],
        receives: &[numbered(11)],
        instant: &[1],
        faults: &[Fault::Cancel, Fault::Break, Fault::Timer],
        reaches: &[Completed, HeldPastDeadline],
        states: 39_718,
        ..QUICK
    },
    Scenario {
        name: "hold-quota",
        gen_teams: 2,
        holders: &[0],
        capacity: 1,
        slow: false,
        budget: 0,
        reaches: &[Completed, Busy],
        states: 852,
        ..PAIR
    },
    Scenario {
        name: "held-team",
        ctx: 2,
        gen_size: 1,
        holders: &[0],
        instant: &[1],
        reaches: &[Completed, HeldPastDeadline, RankLate],
        states: 151_257,
        ..QUICK
    },
    Scenario {
        name: "other-decode",
        gen_teams: 2,
        receivers: Some(1),
        slow: false,
        reaches: &[Completed, SecondReceive],
        states: 25_293,
        ..PAIR
    },
    Scenario {
        name: "spare-receiver",
        gen_teams: 2,
        receivers: Some(1),
        links: Links::Streamed,
        slow: false,
        budget: 1,
        reaches: &[Completed, SecondReceive],
        states: 5_600,
        ..PAIR
    },
    Scenario {
        name: "receivers",
        receives: &[numbered(11), numbered(12)],
        receivers: Some(2),
        blocks: 2,
        links: Links::Streamed,
        slow: false,
        reaches: &[Completed, SecondReceive],
        states: 54_170,
        ..PAIR
    },
    Scenario {
        name: "receivers-retry",
        receives: &[stamped(0), stamped(0)],
        receivers: Some(1),
        instant: &[1],
        reaches: &[CompletedAfterFailure],
        states: 161_091,
        ..QUICK
    },
    Scenario {
        name: "declines",
        receives: &[Receive { declines: true, ..numbered(11) }, numbered(12)],
        receivers: Some(2),
        holders: &[0],
        declines: 1,
        capacity: 3,
        slow: false,
        faults: &[Fault::Cancel, Fault::Refuse, Fault::Break],
        reaches: &[Completed, DeclineWaits],
        states: 32_695,
        ..PAIR
    },
    Scenario {
        name: "lengths",
        tokens: 2,
        receives: &[
            Receive { id: Some(11), ..stamped(0) },
            Receive { id: Some(12), tokens: 3, ..PREFIX },
            PREFIX,
        ],
        receivers: Some(1),
        slow: false,
        states: 11_775,
        ..PAIR
    },
    Scenario { name: "prefix", tokens: 2, receives: &[PREFIX], parts: 2, states: 17_973, ..PAIR },
    Scenario {
        name: "growing",
        grows: true,
        parts: 3,
        reaches: &[Completed, TableGrew],
        states: 144_652,
        ..PAIR
    },
    Scenario {
        name: "growing-streamed",
        links: Links::Streamed,
        grows: true,
        parts: 3,
        reaches: &[Completed, PartLanded],
        states: 198_070,
        ..PAIR
    },
];

/// The other models that CI checks.
pub const LARGE: &[Scenario] = &[
    Scenario {
        name: "reuse-mapped",
        parts: 2,
        budget: 3,
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, LateFrame],
        states: 978_324,
        ..REUSE
    },
    Scenario {
        name: "reuse-streamed",
        links: Links::Streamed,
        parts: 2,
        budget: 3,
        reaches: &[CompletedAfterFailure, CompletedAfterRestart, LateFrame],
        states: 1_595_471,
        ..REUSE
    },
    Scenario {
        name: "checksums-streamed",
        links: Links::Streamed,
        checksums: true,
        parts: 3,
        reaches: &[Completed, Mismatch],
        states: 144_808,
        ..PAIR
    },
    Scenario {
        name: "retry",
        receives: &[plain(0), plain(0)],
        reaches: &[CompletedAfterFailure, Parked],
        states: 34_209,
        ..PAIR
    },
    Scenario {
        name: "rivals",
        gen_teams: 2,
        reaches: &[Completed, Rival],
        states: 128_779,
        ..PAIR
    },
    Scenario {
        name: "full-table",
        sends: &[7, 8],
        receives: &[plain(0), plain(1)],
        blocks: 2,
        capacity: 1,
        slow: false,
        reaches: &[Completed, Busy],
        states: 43_173,
        ..PAIR
    },
    Scenario {
        name: "short-history",
        sends: &[7, 8, 7],
        receives: &[stamped(0), stamped(1), stamped(2)],
        capacity: 1,
        reaches: &[CompletedAfterFailure, StaleTicket],
        states: 171_744,
        ..PAIR
    },
    Scenario { name: "two-ctx", ctx: 2, states: 652_710, ..TEAM },
    Scenario { name: "two-gen", gen_size: 2, states: 704_450, ..TEAM },
    Scenario { name: "two-ctx-slow", ctx: 2, slow: true, budget: 1, states: 274_662, ..TEAM },
    Scenario { name: "two-gen-slow", gen_size: 2, slow: true, budget: 1, states: 260_439, ..TEAM },
    Scenario {
        name: "two-ctx-reuse",
        ctx: 2,
        instant: &[1],
        split_rounds: true,
        states: 632_883,
        ..TEAM_REUSE
    },
    Scenario { name: "two-gen-reuse", gen_size: 2, states: 1_104_842, ..TEAM_REUSE },
    Scenario { name: "three-ctx", ctx: 3, instant: &[1, 2], budget: 1, states: 52_741, ..TEAM },
    Scenario {
        name: "three-gen",
        gen_size: 3,
        instant: &[1, 2],
        budget: 1,
        states: 73_330,
        ..TEAM
    },
    Scenario { name: "square", budget: 1, states: 1_755_979, ..SQUARE },
    Scenario { name: "square-pairs", instant: &[1, 3], states: 1_796_145, ..SQUARE },
    Scenario {
        name: "square-rounds",
        instant: &[2, 3],
        split_rounds: true,
        budget: 1,
        reaches: TEAM.reaches,
        states: 1_014_707,
        ..SQUARE
    },
    Scenario {
        name: "square-announced",
        instant: &[2, 3],
        faults: Fault::ANNOUNCED,
        reaches: &[CompletedAfterFailure],
        states: 419_394,
        ..SQUARE_REUSE
    },
    Scenario {
        name: "square-restart",
        instant: &[1, 2, 3],
        budget: 1,
        states: 83_042,
        ..SQUARE_REUSE
    },
];

/// Models that are checked on demand.
pub const DEEP: &[Scenario] = &[
    Scenario { name: "square-reuse", instant: &[1, 2, 3], states: 5_279_141, ..SQUARE_REUSE },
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
    SMALL.iter().chain(FEATURES).chain(LARGE).chain(DEEP)
}

/// The model with this name.
pub fn named(name: &str) -> Option<Scenario> {
    all().find(|scenario| scenario.name == name).copied()
}
