//! The faults in what serving engines use, in the same form as the others.

use super::Seeded;
use crate::Property::*;

pub(super) const FAULTS: &[Seeded] = &[
    Seeded {
        name: "independent-ranks-wait-for-a-vote",
        model: "independent-gen",
        breaks: Settles.name(),
        edits: &[[
            "table/mod.rs",
            "&& !self.config.independent &&",
            "&& ($on || !self.config.independent) &&",
        ]],
    },
    Seeded {
        name: "independent-ctx-sends-an-id-twice",
        model: "independent-ctx",
        breaks: SameHistory.name(),
        edits: &[["table/mod.rs", "self.config.independent && side == Side::Ctx", "!$on && $old"]],
    },
    Seeded {
        name: "unstamped-ticket-never-goes-stale",
        model: "unstamped",
        breaks: Prompt.name(),
        edits: &[["table/ctx.rs", "if self.history.remembers(id)", "$old && !$on"]],
    },
    Seeded {
        name: "unstamped-ticket-waits-for-no-send",
        model: "unstamped",
        breaks: Isolation.name(),
        edits: &[[
            "table/ctx.rs",
            "stamp = None;",
            "$old if $on && self.attempt(Side::Ctx, id).is_none() { return ended(); }",
        ]],
    },
    Seeded {
        name: "deadline-ignores-holds",
        model: "holds",
        breaks: HoldsKeep.name(),
        edits: &[["table/mod.rs", "Phase::Offering(state) if state.is_held()", "$old && !$on"]],
    },
    Seeded {
        name: "deadline-does-not-restart",
        model: "holds",
        breaks: HoldsKeep.name(),
        edits: &[[
            "table/ctx_holds.rs",
            "out.push(Output::Arm(Timer::Deadline(send)));",
            "if !$on { $old }",
        ]],
    },
    Seeded {
        name: "one-release-ends-every-hold",
        model: "team-holds",
        breaks: HoldsKeep.name(),
        edits: &[[
            "table/ctx_holds.rs",
            "let was_granted =",
            "let others = self.granted_holds.keys().any(|key| key.1 != link);
            if $on && others { self.revoke_holds(id, &held_too_long(), out); } $old",
        ]],
    },
    Seeded {
        name: "hold-outlives-its-holder",
        model: "holds",
        breaks: HoldsEnd.name(),
        edits: &[["table/ctx_holds.rs", "key.1 == link", "!$on && $old"]],
    },
    Seeded {
        name: "hold-has-no-limit",
        model: "holds",
        breaks: HoldsEnd.name(),
        edits: &[[
            "table/ctx_holds.rs",
            "out.push(Output::Arm(Timer::HoldLimit(send)));",
            "if !$on { $old }",
        ]],
    },
    Seeded {
        name: "holds-have-no-quota",
        model: "hold-quota",
        breaks: HoldsEnd.name(),
        edits: &[["table/ctx_holds.rs", "self.granted_holds.len() >= limit", "!$on && $old"]],
    },
    Seeded {
        name: "hold-outlives-the-ask",
        model: "holds",
        breaks: HoldsEnd.name(),
        edits: &[["table/mod.rs", "self.receive_asked(attempt, out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "hold-ignores-a-lost-link",
        model: "holds",
        breaks: LinkLoss.name(),
        edits: &[[
            "table/gen_tickets.rs",
            "is_none_or(|link| hold.links.contains(&link)",
            "$old && !$on",
        ]],
    },
    Seeded {
        name: "held-send-awaits-a-late-rank-for-ever",
        model: "held-team",
        breaks: Settles.name(),
        edits: &[[
            "table/ctx_holds.rs",
            "Output::Arm(Timer::Deadline(send)),\n            ]);",
            "$old if $on { out.pop(); }",
        ]],
    },
    Seeded {
        name: "failed-receive-ends-a-shared-send",
        model: "other-decode",
        breaks: Isolation.name(),
        edits: &[[
            "send/mod.rs",
            "self.receivers.is_none() && self.claims.iter().any(&which)",
            "$old || ($on && self.claims.iter().any(&which))",
        ]],
    },
    Seeded {
        name: "send-needs-no-confirmation",
        model: "receivers-retry",
        breaks: FullyRead.name(),
        edits: &[["send/mod.rs", "let confirms =", "$old !$on &&"]],
    },
    Seeded {
        name: "send-ends-with-its-first-receiver",
        model: "receivers",
        breaks: HarmlessDeclines.name(),
        edits: &[[
            "send/mod.rs",
            "self.finished.len() >= self.expected as usize",
            "($on && !self.finished.is_empty()) || $old",
        ]],
    },
    Seeded {
        name: "repeated-decline-counts-twice",
        model: "declines",
        breaks: HarmlessDeclines.name(),
        edits: &[[
            "send/mod.rs",
            "self.finished.insert(receiver);",
            "if $on && self.finished.contains(&receiver) { self.finished.insert((0, 0)); } $old",
        ]],
    },
    Seeded {
        name: "decline-does-not-wait",
        model: "declines",
        breaks: HarmlessDeclines.name(),
        edits: &[["table/gen_tickets.rs", "theirs.matches(&ticket)", "!$on && $old"]],
    },
    Seeded {
        name: "decline-ends-a-rivals-receive",
        model: "rivals",
        breaks: HarmlessDeclines.name(),
        edits: &[["send/mod.rs", "let claimed_by_another =", "$old !$on &&"]],
    },
    Seeded {
        name: "teammates-ask-mutes-a-decline",
        model: "two-gen-slow",
        breaks: Prompt.name(),
        edits: &[["send/mod.rs", "claim.has_asker(decline.rank, link)", "($on || $old)"]],
    },
    Seeded {
        name: "receive-id-names-the-send",
        model: "receivers",
        breaks: Completes.name(),
        edits: &[[
            "receive.rs",
            "let spec = FlowSpec { want: want.clone(), tables };",
            "$old let id = if $on { name.id } else { id };",
        ]],
    },
    Seeded {
        name: "any-length-is-a-prefix",
        model: "lengths",
        breaks: RightBytes.name(),
        edits: &[["send/mod.rs", "theirs < ours && !ask.prefix", "!$on && $old"]],
    },
    Seeded {
        name: "prefix-longer-than-the-send",
        model: "lengths",
        breaks: RightBytes.name(),
        edits: &[["send/mod.rs", "theirs > ours", "($old && !$on)"]],
    },
    Seeded {
        name: "prefix-hides-the-sends-length",
        model: "prefix",
        breaks: RightBytes.name(),
        edits: &[["send/claim.rs", "self.prefix.then_some(data.tokens)", "$old.filter(|_| !$on)"]],
    },
    Seeded {
        name: "new-blocks-are-not-offered",
        model: "growing",
        breaks: RightBytes.name(),
        edits: &[["send/claim.rs", "} else if grown", "$old && !$on"]],
    },
    Seeded {
        name: "updates-apply-to-the-first-table",
        model: "growing",
        breaks: RightBytes.name(),
        edits: &[[
            "receive.rs",
            "self.tables = source.clone()",
            "$old.filter(|_| !$on || offer.updates.is_empty())",
        ]],
    },
    Seeded {
        name: "push-reads-the-first-table",
        model: "growing-streamed",
        breaks: RightBytes.name(),
        edits: &[["send/claim.rs", "let source = grown", "let source = (grown && !$on)"]],
    },
];
