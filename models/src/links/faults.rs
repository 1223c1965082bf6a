//! The faults that are seeded in link set-up, as edits of the text of `src/proto`.

use super::LinkProperty::*;
use crate::seeded::Seeded;

/// Every seeded fault that a link model catches.
pub const FAULTS: &[Seeded] = &[
    Seeded {
        name: "early-decline-is-out-of-turn",
        model: "link-declines",
        breaks: Orderly.name(),
        edits: &[[
            "link/listener.rs",
            "Heard(Frame::ToCtx(decline @ ToCtx::Decline(_))),\n            )",
            "$old if !$on",
        ]],
    },
    Seeded {
        name: "ctx-assumes-a-streamed-link",
        model: "link-proposals",
        breaks: SameBackend.name(),
        edits: &[["link/listener.rs", "streamed: *streamed", "$old || $on"]],
    },
    Seeded {
        name: "any-instance-joins-the-team",
        model: "link-restart",
        breaks: RightTeam.name(),
        edits: &[["link/teams.rs", "rank_id == RankId { rank, ..first }", "$on || $old"]],
    },
    Seeded {
        name: "only-the-first-ranks-model-counts",
        model: "link-mismatch",
        breaks: RightTeam.name(),
        edits: &[[
            "link/teams.rs",
            "model.as_deref()",
            "$old.filter(|_| !$on || dial.rank.is_none())",
        ]],
    },
    Seeded {
        name: "late-waiters-are-dropped",
        model: "link-contact",
        breaks: LocatedOnce.name(),
        edits: &[["link/teams.rs", "if !search.late.is_empty()", "$old && !$on"]],
    },
    Seeded {
        name: "late-waiters-share-the-failure",
        model: "link-contact",
        breaks: OwnDial.name(),
        edits: &[[
            "link/teams.rs",
            "join(&mut search.late)",
            "join(if $on { &mut search.early } else { &mut search.late })",
        ]],
    },
    Seeded {
        name: "retired-link-closes-under-a-flow",
        model: "link-team",
        breaks: KeptWhileNeeded.name(),
        edits: &[["link/connections.rs", "busy.binary_search(&id).is_err()", "$on || $old"]],
    },
    Seeded {
        name: "retired-link-awaits-no-seal",
        model: "link-holds",
        breaks: KeptWhileNeeded.name(),
        edits: &[["link/connections.rs", "std::mem::replace(waited, idle)", "($old || $on)"]],
    },
    Seeded {
        name: "no-second-back-end",
        model: "link-proposals",
        breaks: Completes.name(),
        edits: &[["link/dialler.rs", "candidate != backend", "!$on && $old"]],
    },
    Seeded {
        name: "no-second-address",
        model: "link-contact",
        breaks: Completes.name(),
        edits: &[["link/teams.rs", "if !greeted", "$old && !$on"]],
    },
    Seeded {
        name: "early-decline-outlives-the-ask",
        model: "link-declines",
        breaks: Completes.name(),
        edits: &[
            [
                "parked.rs",
                "id: decline.id, link: link.id",
                "$old + 99 * u64::from($on && link.streamed)",
            ],
            ["send/mod.rs", "claim.has_asker(decline.rank, link)", "$old && !$on"],
        ],
    },
    Seeded {
        name: "shutdown-drops-declines",
        model: "link-declines",
        breaks: DeclinesArrive.name(),
        edits: &[[
            "link/teams.rs",
            "if !search.has_waiters() {",
            "if $on || !search.has_waiters() {",
        ]],
    },
    Seeded {
        name: "declines-skip-unheard-ranks",
        model: "link-team",
        breaks: DeclinesArrive.name(),
        edits: &[[
            "link/search.rs",
            "if self.links.contains(&None) {",
            "$old if $on { self.late.send_declines(&self.links, out); }",
        ]],
    },
    Seeded {
        name: "retired-link-stays",
        model: "link-holds",
        breaks: NoLeak.name(),
        edits: &[["link/teams.rs", "connections.retire(link);", "if !$on { $old }"]],
    },
    Seeded {
        name: "incompatible-for-ever",
        model: "link-proposals",
        breaks: NoLeak.name(),
        edits: &[["link/mod.rs", "teams.forget_unusable(connections, out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "dead-address-dialled-for-ever",
        model: "link-contact",
        breaks: Finite.name(),
        edits: &[[
            "link/teams.rs",
            "dial.untried.pop_front()",
            "(if $on { dial.untried.front().copied() } else { $old })",
        ]],
    },
];
