//! The faults that these models must find, in the form of [`crate::seeded`].

use super::{ANY_TEAM, FORGOTTEN, ONE_TEAM, PROMPT, RESTARTS, SETTLES};
use crate::seeded::Seeded;

/// Every seeded fault of tickets that name several teams, and of deadlines that start again.
pub const FAULTS: &[Seeded] = &[
    Seeded {
        name: "every-team-s-offer-is-taken",
        model: "groups-both-send",
        breaks: ONE_TEAM,
        edits: &[["receive.rs", "self.choose(instance, out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "only-the-first-team-is-asked",
        model: "groups",
        breaks: ANY_TEAM,
        edits: &[[
            "receive.rs",
            ".nth(self.found.len())",
            "$old.filter(|_| !$on || self.found.is_empty())",
        ]],
    },
    Seeded {
        name: "other-teams-keep-a-decline",
        model: "groups",
        breaks: FORGOTTEN,
        edits: &[[
            "receive.rs",
            "Cause::Unreachable, \"another",
            "if $on { Cause::Cancelled } else { Cause::Unreachable }, \"another",
        ]],
    },
    Seeded {
        name: "only-the-first-team-is-declined",
        model: "groups",
        breaks: PROMPT,
        edits: &[[
            "receive.rs",
            "(address, epoch) in ticket.candidates()",
            "$old.take(if $on { 1 } else { usize::MAX })",
        ]],
    },
    Seeded {
        name: "located-team-s-loss-goes-unnoticed",
        model: "groups",
        breaks: PROMPT,
        edits: &[["receive.rs", "team.links.contains(&link)", "!$on && $old"]],
    },
    Seeded {
        name: "other-teams-flows-stay-open",
        model: "groups",
        breaks: SETTLES,
        edits: &[["receive.rs", "ops.halt(out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "first-ask-restarts-the-deadline",
        model: "groups-two-gen",
        breaks: RESTARTS,
        edits: &[["send/mod.rs", "it.is_whole()", "$on || $old"]],
    },
];
