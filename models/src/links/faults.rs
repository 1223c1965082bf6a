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
        edits: &[["link/teams/mod.rs", "rank_id == RankId { rank, ..first }", "$on || $old"]],
    },
    Seeded {
        name: "only-the-first-ranks-model-counts",
        model: "link-mismatch",
        breaks: RightTeam.name(),
        edits: &[[
            "link/teams/mod.rs",
            "model.as_deref()",
            "$old.filter(|_| !$on || dial.rank.is_none())",
        ]],
    },
    Seeded {
        name: "late-waiters-are-dropped",
        model: "link-contact",
        breaks: LocatedOnce.name(),
        edits: &[["link/teams/mod.rs", "if !search.late.is_empty()", "$old && !$on"]],
    },
    Seeded {
        name: "late-waiters-share-the-failure",
        model: "link-contact",
        breaks: OwnDial.name(),
        edits: &[[
            "link/teams/mod.rs",
            "join(&mut search.late)",
            "join(if $on { &mut search.early } else { &mut search.late })",
        ]],
    },
    Seeded {
        name: "retired-link-closes-under-a-flow",
        model: "link-team",
        breaks: KeptWhileNeeded.name(),
        edits: &[["link/teams/mod.rs", "self.users.need(team)", "$old && !$on"]],
    },
    Seeded {
        name: "links-in-use-expire",
        model: "link-idle-gen",
        breaks: KeptWhileNeeded.name(),
        edits: &[
            [
                "link/teams/idle.rs",
                "search.is_settled() && !self.users.need(team)",
                "$old || ($on && search.is_settled())",
            ],
            ["link/teams/mod.rs", "Some(Ok(_)))", "$old && !$on"],
        ],
    },
    Seeded {
        name: "ctx-closes-idle-links-itself",
        model: "link-idle-ctx",
        breaks: KeptWhileNeeded.name(),
        edits: &[[
            "link/connections.rs",
            "out.push_back(LinkOutput::Send(id, Frame::Vacate));",
            "if $on { return self.close_unneeded(id, out); } $old",
        ]],
    },
    Seeded {
        name: "version-1-is-asked-to-vacate",
        model: "link-idle-version-1",
        breaks: Orderly.name(),
        edits: &[["link/connections.rs", "open.version >= Some(2)", "($old || $on)"]],
    },
    Seeded {
        name: "expiry-drops-waiting-declines",
        model: "link-idle-gen",
        breaks: DeclinesArrive.name(),
        edits: &[[
            "link/search.rs",
            "!self.has_waiters() &&",
            "(!self.has_waiters() || ($on && self.early.attempts.is_empty() && self.late.attempts.is_empty())) &&",
        ]],
    },
    Seeded {
        name: "unused-is-never-said",
        model: "link-idle-ctx",
        breaks: NoLeak.name(),
        edits: &[["link/teams/idle.rs", "search.kept.push(link);", "if !$on { $old }"]],
    },
    Seeded {
        name: "gen-keeps-idle-teams",
        model: "link-full-gen",
        breaks: GivesWay.name(),
        edits: &[["link/teams/mod.rs", "self.close_idlest(connections, out)", "(!$on && $old)"]],
    },
    Seeded {
        name: "ctx-asks-nobody-to-vacate",
        model: "link-full-ctx",
        breaks: GivesWay.name(),
        edits: &[["link/room.rs", "!connections.ask_idlest(out)", "($on || $old)"]],
    },
    Seeded {
        name: "caller-enters-before-room-is-made",
        model: "link-full-ctx",
        breaks: GivesWay.name(),
        edits: &[[
            "link/room.rs",
            "if connections.has_room()",
            "$old || ($on && connections.unanswered() > 0)",
        ]],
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
        edits: &[["link/teams/mod.rs", "if !greeted", "$old && !$on"]],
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
            "link/teams/mod.rs",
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
        edits: &[["link/teams/mod.rs", "self.users.retire(team, links);", "if !$on { $old }"]],
    },
    Seeded {
        name: "second-team-needed-for-ever",
        model: "link-any-of",
        breaks: NoLeak.name(),
        edits: &[[
            "link/teams/idle.rs",
            "for number in 0.. {",
            "$old if $on && number > 0 { break; }",
        ]],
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
            "link/teams/mod.rs",
            "dial.untried.pop_front()",
            "(if $on { dial.untried.front().copied() } else { $old })",
        ]],
    },
    Seeded {
        name: "trials-do-not-back-off",
        model: "link-trials",
        breaks: Finite.name(),
        edits: &[["link/teams/trials.rs", "<< detours.failures", "$old * u32::from(!$on)"]],
    },
    Seeded {
        name: "shortage-frees-nothing",
        model: "link-shortage",
        breaks: GivesWay.name(),
        edits: &[["link/mod.rs", "if is_short", "$old && !$on"]],
    },
    Seeded {
        name: "version-1-is-asked-twice",
        model: "link-twice-version-1",
        breaks: Orderly.name(),
        edits: &[["table/gen_tickets.rs", "if !has_asked", "$old || $on"]],
    },
    Seeded {
        name: "commit-without-a-proof",
        model: "link-paths",
        breaks: BestPath.name(),
        edits: &[[
            "link/dialler.rs",
            "(Awaited::Attachment, Unproven(_)) => {",
            "$old if $on { return Ok(Some(Ok(Link { id, streamed: true }))); }",
        ]],
    },
    Seeded {
        name: "a-detour-is-for-ever",
        model: "link-paths",
        breaks: BestPath.name(),
        edits: &[["link/mod.rs", "teams.try_again(connections, out);", "if !$on { $old }"]],
    },
];
