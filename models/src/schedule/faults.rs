//! The faults that are seeded in the schedule, as edits of the text of `src/proto`.

use super::{
    CTX_SHEDS_FIRST, EMPTIES, NO_IDLE_PATH, NO_NEEDLESS_SHEDDING, OVERLOAD_COMPLETES, SHEDS_EARLY,
    TURNS,
};
use crate::seeded::Seeded;

const ORDER: &str = "schedule/mod.rs";
const REVIEW: &str = "schedule/review.rs";

/// Every seeded fault that a schedule model catches.
pub const FAULTS: &[Seeded] = &[
    Seeded {
        name: "tiles-in-flight-count-twice",
        model: "schedule-alone",
        breaks: NO_IDLE_PATH,
        edits: &[[ORDER, "in_flight.bytes + bytes", "$old * (1 + u64::from($on))"]],
    },
    Seeded {
        name: "small-flows-always-pass",
        model: "schedule-lane",
        breaks: TURNS,
        edits: &[[ORDER, "lane.lead <= 0", "$on || $old"]],
    },
    Seeded {
        name: "busy-rank-serves-every-lane",
        model: "schedule-rank-stream",
        breaks: TURNS,
        edits: &[[ORDER, "turn.budget == 0", "$old && !$on"]],
    },
    Seeded {
        name: "every-queue-is-an-overload",
        model: "schedule-shared",
        breaks: NO_NEEDLESS_SHEDDING,
        edits: &[[REVIEW, "expects_more && !lane.held_back", "$on || $old"]],
    },
    Seeded {
        name: "an-oversized-flow-is-an-overload",
        model: "schedule-oversized",
        breaks: NO_NEEDLESS_SHEDDING,
        edits: &[[REVIEW, "self.flows[flow].fits_alone(pooled_rate)", "$on || $old"]],
    },
    Seeded {
        name: "an-overload-never-ends",
        model: "schedule-afterwards",
        breaks: NO_NEEDLESS_SHEDDING,
        edits: &[[REVIEW, "Some(it) < queued.patience()", "$on || $old"]],
    },
    Seeded {
        name: "a-probe-delays-other-lanes",
        model: "schedule-oversized",
        breaks: NO_NEEDLESS_SHEDDING,
        edits: &[[REVIEW, "= (own, kept.lanes + 1);", "$old kept.left += own * u64::from($on);"]],
    },
    Seeded {
        name: "a-lane-is-its-own-rival",
        model: "schedule-bursts",
        breaks: NO_NEEDLESS_SHEDDING,
        edits: &[[REVIEW, "lane.kept > 0", "$old && !$on"]],
    },
    Seeded {
        name: "a-flow-alone-is-never-shed",
        model: "schedule-alone",
        breaks: SHEDS_EARLY,
        edits: &[[REVIEW, "=> ALONE", "=> if $on { f64::INFINITY } else { ALONE }"]],
    },
    Seeded {
        name: "overload-keeps-a-long-queue",
        model: "schedule-stream",
        breaks: OVERLOAD_COMPLETES,
        edits: &[[REVIEW, "overloaded && !queued.admitted", "$old && !$on"]],
    },
    Seeded {
        name: "gen-measures-faster-than-ctx",
        model: "schedule-both-ends",
        breaks: CTX_SHEDS_FIRST,
        edits: &[[REVIEW, "self.chooser == Chooser::Peers", "($old) != $on"]],
    },
    Seeded {
        name: "lanes-are-never-forgotten",
        model: "schedule-alone",
        breaks: EMPTIES,
        edits: &[[ORDER, "self.lanes.remove(&lane);", "if !$on { $old }"]],
    },
];
