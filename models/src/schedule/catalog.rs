//! The schedule models, with their pinned numbers of workloads.

use std::ops::Range;

use super::workload::{Burst, Path, STALLED};
use super::{PATIENCE, ScheduleScenario};

const SIX_LANES: &[u64] = &[0, 1, 2, 3, 4, 5];
const MANY_LANES: &[u64] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];

/// One transfer, from a sliver of what fits in its patience to more than twice that.
const ONE: Burst =
    Burst { lanes: &[0], counts: &[1], tiles: &[2, 25, 60, 125, 220, 400], gaps: &[0, 15, 70] };
const FIRST: Burst = Burst { gaps: &[0], ..ONE };
const NEWCOMER: Burst = Burst { lanes: &[6], ..ONE };
const LATECOMER: Burst = Burst { lanes: &[7], tiles: &[25, 60], gaps: &[0, 15], ..ONE };
const AT_ONCE: Burst =
    Burst { lanes: &[0], counts: &[2, 4, 6, 9, 12, 18], tiles: &[10, 20, 30, 60], gaps: &[0] };
const CROWD: Burst = Burst { lanes: SIX_LANES, ..AT_ONCE };

/// From half of the path's capacity to six times it.
const STREAM: Burst =
    Burst { lanes: &[0], counts: &[180], tiles: &[8, 12, 18], gaps: &[3, 4, 6, 9, 16] };

const NO_PAUSE: Range<u32> = 0..0;
const PAUSES: &[Range<u32>] = &[NO_PAUSE, 1..30, 10..70, 30..55, 50..110];

const BASE: ScheduleScenario = ScheduleScenario {
    name: "",
    bounds: "",
    states: 0,
    path: Path::Shared,
    bursts: &[],
    pauses: &[NO_PAUSE],
    gen_sheds: false,
};

/// Every model of this family.
pub const MODELS: &[ScheduleScenario] = &[
    ScheduleScenario {
        name: "schedule-alone",
        bounds: "1 lane that may pause, 1 transfer",
        states: 40,
        bursts: &[Burst { tiles: &[2, 60, 125, 155, 220, 280, 400, 800], ..FIRST }],
        pauses: PAUSES,
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-lane",
        bounds: "1 lane, 3 transfers",
        states: 1_944,
        bursts: &[FIRST, ONE, ONE],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-bursts",
        bounds: "1 lane that may pause, a burst",
        states: 120,
        bursts: &[AT_ONCE],
        pauses: PAUSES,
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-small",
        bounds: "1 lane, a burst and then some small transfers",
        states: 288,
        bursts: &[AT_ONCE, Burst { counts: &[1, 4], tiles: &[2, 4], gaps: &[0, 1, 30], ..ONE }],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-both-ends",
        bounds: "1 lane on which gen sheds too, a burst",
        states: 24,
        bursts: &[AT_ONCE],
        gen_sheds: true,
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-stream",
        bounds: "1 lane, a stream",
        states: 15,
        bursts: &[STREAM],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-shared",
        bounds: "7 lanes that share a network, a burst and a newcomer",
        states: 432,
        bursts: &[CROWD, NEWCOMER],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-oversized",
        bounds: "8 lanes that share a network, a hopeless transfer and then some that may fit",
        states: 216,
        bursts: &[
            Burst { lanes: &[6], tiles: &[400, 800], ..FIRST },
            Burst { counts: &[2, 4, 6], tiles: &[10, 20, 30], gaps: &[0, 10, 25], ..CROWD },
            LATECOMER,
        ],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-afterwards",
        bounds: "8 lanes that share a network, a burst and, after a lull, a smaller one",
        states: 384,
        bursts: &[
            CROWD,
            Burst { tiles: &[2], gaps: &[2 * PATIENCE], ..NEWCOMER },
            Burst { counts: &[2, 6], tiles: &[10, 30], ..CROWD },
            LATECOMER,
        ],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-shared-stream",
        bounds: "12 lanes that share a network, a stream",
        states: 15,
        bursts: &[Burst { lanes: MANY_LANES, ..STREAM }],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-rank",
        bounds: "7 lanes of a busy rank, a burst and a newcomer",
        states: 432,
        path: Path::Rank,
        bursts: &[CROWD, NEWCOMER],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-rank-stream",
        bounds: "6 lanes of a busy rank, a stream",
        states: 15,
        path: Path::Rank,
        bursts: &[Burst { lanes: SIX_LANES, ..STREAM }],
        ..BASE
    },
    ScheduleScenario {
        name: "schedule-separate",
        bounds: "a burst on 5 slow lanes and a stalled one, and a newcomer on a fast one",
        states: 432,
        path: Path::Separate(&[8, 8, 8, 8, STALLED, 8, 1]),
        bursts: &[CROWD, NEWCOMER],
        ..BASE
    },
];
