//! The faults that these models must find, in the form of [`crate::seeded`].

use super::{
    ABSENCE, DROP_CANCELS, ID_KEPT, NOT_STRANDED, NOTHING_LEFT, ON_TIME, ONE_RELEASE,
    REPORTED_ONCE, TOGETHER, TRUE_INTERESTS, WHEN_QUIET,
};
use crate::seeded::Seeded;

/// Every seeded fault of polls and reports.
pub const FAULTS: &[Seeded] = &[
    Seeded {
        name: "poll-ends-without-a-waiting-rank",
        model: "polls-three",
        breaks: TOGETHER,
        edits: &[["rounds.rs", "intents.contains(&Intent::Vote)", "!$on && $old"]],
    },
    Seeded {
        name: "poll-reports-later-endings",
        model: "polls-drops",
        breaks: TOGETHER,
        edits: &[["endpoint.rs", "!self.core.votes() && !self.was_agreed(&call)", "$on || $old"]],
    },
    Seeded {
        name: "different-calls-go-unnoticed",
        model: "polls-other-side",
        breaks: TOGETHER,
        edits: &[["rounds.rs", "other == first", "$on || $old"]],
    },
    Seeded {
        name: "poll-ignores-its-bound",
        model: "polls",
        breaks: ON_TIME,
        edits: &[["rounds.rs", "expired || remaining", "!$on && $old"]],
    },
    Seeded {
        name: "poll-counts-unended-requests",
        model: "polls",
        breaks: ON_TIME,
        edits: &[["vote.rs", "!matches!(ruling, Ruling::Doomed(_))", "$on || $old"]],
    },
    Seeded {
        name: "poll-counts-abandoned-requests",
        model: "polls-drops",
        breaks: ON_TIME,
        edits: &[["endpoint.rs", "!self.outcomes.is_reportable(it)", "!$on && $old"]],
    },
    Seeded {
        name: "poll-counts-a-teammates-request",
        model: "polls-late",
        breaks: ON_TIME,
        edits: &[["rounds.rs", "own.count()", "(if $on { endings.len() } else { $old })"]],
    },
    Seeded {
        name: "withdrawal-counts-as-an-ask",
        model: "polls-prepare",
        breaks: TRUE_INTERESTS,
        edits: &[[
            "rounds.rs",
            "Some((id, Interest::Withdrawn))",
            "if $on { Some((id, Interest::Asked)) } else { $old }",
        ]],
    },
    Seeded {
        name: "dropped-handle-gets-no-rounds",
        model: "reports-team",
        breaks: NOT_STRANDED,
        edits: &[["endpoint.rs", "self.watch(attempt);", "if !$on { $old }"]],
    },
    Seeded {
        name: "busy-teammate-counts-as-absent",
        model: "polls-other-call",
        breaks: ABSENCE,
        edits: &[["rounds.rs", "!has_requests", "($on || $old)"]],
    },
    Seeded {
        name: "drop-cancels-a-detached-request",
        model: "reports-detached",
        breaks: DROP_CANCELS,
        edits: &[["outcomes.rs", "        open && !wanted", "$old || open && $on"]],
    },
    Seeded {
        name: "handle-and-poll-both-report",
        model: "reports-detached",
        breaks: REPORTED_ONCE,
        edits: &[["outcomes.rs", "self.dequeue(attempt, reported.side);", "if !$on { $old }"]],
    },
    Seeded {
        name: "lost-report-stays-lost",
        model: "reports-detached",
        breaks: REPORTED_ONCE,
        edits: &[[
            "outcomes.rs",
            "self.queues[side as usize].due.insert(attempt);",
            "if !$on { $old }",
        ]],
    },
    Seeded {
        name: "detached-report-in-quarantine",
        model: "reports-detached",
        breaks: WHEN_QUIET,
        edits: &[["outcomes.rs", "detached && reported.quarantined", "!$on && $old"]],
    },
    Seeded {
        name: "quarantine-ends-unannounced",
        model: "reports",
        breaks: WHEN_QUIET,
        edits: &[["outcomes.rs", "announced.is_some()", "$on || $old"]],
    },
    Seeded {
        name: "id-freed-before-its-report",
        model: "reports-detached",
        breaks: ID_KEPT,
        edits: &[["endpoint.rs", "self.outcomes.is_reserved(side, id)", "($old && !$on)"]],
    },
    Seeded {
        name: "release-is-never-reported",
        model: "reports",
        breaks: ONE_RELEASE,
        edits: &[["outcomes.rs", "released.push_back(id);", "if !$on { $old }"]],
    },
    Seeded {
        name: "record-outlives-its-handle",
        model: "reports",
        breaks: NOTHING_LEFT,
        edits: &[["outcomes.rs", "!open && !wanted", "!$on && $old"]],
    },
];
