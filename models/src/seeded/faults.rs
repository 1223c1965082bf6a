//! The faults. Each edit replaces text that occurs once in a file of `src/proto`. In the
//! replacement, `$old` is that text and `$on` is true only when this fault is switched on.

use super::Seeded;
use crate::Property::*;

/// Every seeded fault.
pub const FAULTS: &[Seeded] = &[
    Seeded {
        name: "gen-needs-no-seal",
        model: "mapped",
        breaks: RightBytes.name(),
        edits: &[[
            "receive.rs",
            "agrees_with(source.seal)",
            "agrees_with(if $on { source.ops.finished() } else { source.seal })",
        ]],
    },
    Seeded {
        name: "seal-before-the-read",
        model: "mapped",
        breaks: RightBytes.name(),
        edits: &[
            ["send.rs", "link.streamed || self.read.is_some()", "$on || $old"],
            ["receive.rs", "let due = if ", "$old $on || "],
        ],
    },
    Seeded {
        name: "no-incarnation-check",
        model: "reuse",
        breaks: RightBytes.name(),
        edits: &[["table/ctx.rs", "epoch.instance != self.config.rank_id.instance", "!$on && $old"]],
    },
    Seeded {
        name: "old-ticket-fetches-a-reused-id",
        model: "reuse",
        breaks: RightBytes.name(),
        edits: &[["send.rs", "epoch.stamp >= self.born", "$on || $old"]],
    },
    Seeded {
        name: "forgotten-sends-look-unsent",
        model: "short-history",
        breaks: RightBytes.name(),
        edits: &[[
            "history.rs",
            "unwrap_or(self.floor())",
            "unwrap_or(if $on { 0 } else { self.floor() })",
        ]],
    },
    Seeded {
        name: "checksum-ignored",
        model: "checksums",
        breaks: RightBytes.name(),
        edits: &[["ops.rs", "ours != theirs", "!$on && $old"]],
    },
    Seeded {
        name: "release-before-the-drain",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[["closing.rs", "flows.retain(|ops| !ops.quiet());", "$old if $on { flows.clear() }"]],
    },
    Seeded {
        name: "drain-timer-frees-the-blocks",
        model: "streamed",
        breaks: QuietBlocks.name(),
        edits: &[
            ["closing.rs", "    lease: R,\n    flows", "pub $old"],
            [
                "table/mod.rs",
                "self.quarantine.extend(unquiet);",
                "out.extend(unquiet.take_if(|_| $on).map(|it| Output::Release(it.1.lease))); $old",
            ],
        ],
    },
    Seeded {
        name: "offer-before-ready",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[["send.rs", "ready: Vec::new()", "ready: Vec::from_iter($on.then_some(Part::ALL))"]],
    },
    Seeded {
        name: "ask-before-writable",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[[
            "table/mod.rs",
            "Phase::Gated(Gated::new(lease, order))",
            "if $on { Phase::Locating(Gated::new(lease, order).writable(out)) } else { $old }",
        ]],
    },
    Seeded {
        name: "quarantine-drops-the-lease",
        model: "mapped",
        breaks: OnePlace.name(),
        edits: &[["table/mod.rs", "unquiet = Some((attempt, held))", "$old.filter(|_| !$on)"]],
    },
    Seeded {
        name: "cancel-reports-at-once",
        model: "mapped",
        breaks: OneFinalState.name(),
        edits: &[[
            "table/mod.rs",
            "self.closing.insert(attempt);",
            "if $on && let Some(error) = session.phase.error().cloned() {
                let (side, id, result) = (session.side, session.id, Err(error));
                out.push(Output::Finished(super::Finished { attempt, side, id, result, lease: None }));
            } $old",
        ]],
    },
    Seeded {
        name: "duplicate-completion-counts",
        model: "streamed",
        breaks: StaleIsInert.name(),
        edits: &[["ops.rs", "index == self.ended", "($old || $on && index < self.ended)"]],
    },
    Seeded {
        name: "failure-skips-the-clean-up",
        model: "mapped",
        breaks: NoLeak.name(),
        edits: &[[
            "table/rulings.rs",
            "self.by_id.remove(&(side, id));",
            "if !($on && ruled.is_some()) { $old }",
        ]],
    },
    Seeded {
        name: "asks-outlive-their-link",
        model: "mapped",
        breaks: NoLeak.name(),
        edits: &[["table/mod.rs", "self.parked.link_down(link)", "!$on && $old"]],
    },
    Seeded {
        name: "seal-sent-twice",
        model: "vote",
        breaks: Orderly.name(),
        edits: &[["send.rs", "&& !self.sealed", "&& ($on || !self.sealed)"]],
    },
    Seeded {
        name: "ranks-do-not-vote",
        model: "vote",
        breaks: Agreement.name(),
        edits: &[["table/mod.rs", "self.config.rank_id.size == 1", "$on || $old"]],
    },
    Seeded {
        name: "cancel-overrules-the-vote",
        model: "vote",
        breaks: Agreement.name(),
        edits: &[["table/rulings.rs", "done.ok_or(own)", "done.filter(|_| !$on).ok_or(own)"]],
    },
    Seeded {
        name: "send-ends-with-its-first-reader",
        model: "square-announced",
        breaks: Completes.name(),
        edits: &[["send.rs", "let all_in = ", "$old $on || "]],
    },
    Seeded {
        name: "ctx-fails-in-silence",
        model: "announced",
        breaks: Prompt.name(),
        edits: &[["send.rs", "|asker| !asker.sealed", "$old && !$on"]],
    },
    Seeded {
        name: "gen-fails-in-silence",
        model: "announced",
        breaks: Prompt.name(),
        edits: &[["receive.rs", "filter(|source| !source.settled()", "$old && !$on"]],
    },
    Seeded {
        name: "no-deadline",
        model: "mapped",
        breaks: Settles.name(),
        edits: &[["table/mod.rs", "out.push(Output::Arm(Timer::Deadline(attempt)));", "if !$on { $old }"]],
    },
    Seeded {
        name: "late-rank-awaited-for-ever",
        model: "vote",
        breaks: Settles.name(),
        edits: &[["table/rulings.rs", "vote.patience == Patience::Overdue", "!$on && $old"]],
    },
    Seeded {
        name: "drain-retried-for-ever",
        model: "mapped",
        breaks: NoCycle.name(),
        edits: &[[
            "table/mod.rs",
            "let mut unquiet = None;",
            "if $on && self.stage(attempt) == Some(Stage::Draining) {
                out.push(Output::Arm(Timer::Drain(attempt)));
                return Effect::Applied;
            } $old",
        ]],
    },
];
