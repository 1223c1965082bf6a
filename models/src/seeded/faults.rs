//! The faults in transfers, failure and voting. Each edit replaces text that occurs once in a file
//! of `src/proto`. In the replacement, `$old` is that text and `$on` is true only when this fault
//! is switched on.

use super::Seeded;
use crate::Property::*;

pub(super) const FAULTS: &[Seeded] = &[
    Seeded {
        name: "gen-needs-no-seal",
        model: "mapped",
        breaks: RightBytes.name(),
        edits: &[[
            "receive.rs",
            "self.seal.map(|seal| seal.digest)",
            "if $on { self.ops.finished() } else { $old }",
        ]],
    },
    Seeded {
        name: "seal-before-the-read",
        model: "mapped",
        breaks: RightBytes.name(),
        edits: &[
            ["send/claim.rs", "link.streamed || self.read.is_some()", "$on || $old"],
            ["receive.rs", "let due = if", "$old $on ||"],
        ],
    },
    Seeded {
        name: "no-incarnation-check",
        model: "reuse",
        breaks: RightBytes.name(),
        edits: &[[
            "table/ctx.rs",
            "epoch.instance != self.config.rank_id.instance",
            "!$on && $old",
        ]],
    },
    Seeded {
        name: "old-ticket-fetches-a-reused-id",
        model: "reuse",
        breaks: RightBytes.name(),
        edits: &[["table/ctx.rs", "stamped_before(state.born())", "!$on && $old"]],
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
        name: "history-keeps-the-first-end",
        model: "long-history",
        breaks: RightBytes.name(),
        edits: &[[
            "history.rs",
            "self.latest.insert(id, self.stamp);",
            "if !($on && self.remembers(id)) { $old }",
        ]],
    },
    Seeded {
        name: "eviction-forgets-a-later-end",
        model: "long-history",
        breaks: RightBytes.name(),
        edits: &[[
            "history.rs",
            "self.latest.get(&oldest) == Some(&self.floor())",
            "($on || $old)",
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
        edits: &[[
            "busy.rs",
            "(!ops.quiet()).then_some(ops)",
            "(!$on && !ops.quiet()).then_some(ops)",
        ]],
    },
    Seeded {
        name: "release-before-the-event",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[["busy.rs", "self.events == 0", "($on || $old)"]],
    },
    Seeded {
        name: "drain-timer-frees-the-blocks",
        model: "streamed",
        breaks: QuietBlocks.name(),
        edits: &[
            ["busy.rs", "lease: R,\n    /// Halted", "pub $old"],
            [
                "table/quiet.rs",
                "self.quarantine.extend(unquiet);",
                "let freed = unquiet.take_if(|_| $on);
                out.extend(freed.map(|it| Output::Release(it.0, it.1.lease))); $old",
            ],
        ],
    },
    Seeded {
        name: "offer-before-ready",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[[
            "send/mod.rs",
            "self.claims[place].add(asker);",
            "if $on && self.ready.is_empty() {
                asker.offer(&Part::ALL, &self.data, out)
            } $old",
        ]],
    },
    Seeded {
        name: "ask-before-writable",
        model: "mapped",
        breaks: QuietBlocks.name(),
        edits: &[
            [
                "table/mod.rs",
                "BusyLease::new(lease, awaits)",
                "BusyLease::new(lease, awaits && !($on && side == Side::Gen))",
            ],
            [
                "table/mod.rs",
                "Phase::Gated(Gated::new(lease, spec))",
                "if $on { Gated::new(lease, spec).writable(out).0 } else { $old }",
            ],
        ],
    },
    Seeded {
        name: "quarantine-drops-the-lease",
        model: "mapped",
        breaks: OnePlace.name(),
        edits: &[["table/quiet.rs", "unquiet = Some((attempt, busy))", "$old.filter(|_| !$on)"]],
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
                let finished = super::Finished { attempt, side, id, result, lease: None };
                out.push(Output::Finished(finished));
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
        edits: &[["send/claim.rs", "&& !self.sealed", "&& ($on || !self.sealed)"]],
    },
    Seeded {
        name: "ranks-do-not-vote",
        model: "vote",
        breaks: Agreement.name(),
        edits: &[["table/mod.rs", "self.config.rank_id.size > 1", "!$on && $old"]],
    },
    Seeded {
        name: "cancel-overrules-the-vote",
        model: "vote",
        breaks: Agreement.name(),
        edits: &[["table/rulings.rs", "aux.ok_or(own)", "aux.filter(|_| !$on).ok_or(own)"]],
    },
    Seeded {
        name: "lost-link-fails-every-receive",
        model: "reuse",
        breaks: Isolation.name(),
        edits: &[["table/mod.rs", "session.phase.depends_on(link)", "$on || $old"]],
    },
    Seeded {
        name: "lost-link-fails-every-send",
        model: "neighbours",
        breaks: Isolation.name(),
        edits: &[
            ["session.rs", "Self::Offering(state) => state.depends_on(link)", "$old || $on"],
            [
                "send/mod.rs",
                "self.fail_claims(|claim| claim.depends_on(link), error, out)",
                "if $on { self.fail(error, out) } else { $old }",
            ],
        ],
    },
    Seeded {
        name: "retries-are-not-counted",
        model: "team-retry",
        breaks: Isolation.name(),
        edits: &[["table/mod.rs", "retry: self.history.retries(id)", "$old * u32::from(!$on)"]],
    },
    Seeded {
        name: "full-quota-drops-earlier-asks",
        model: "full-table",
        breaks: Isolation.name(),
        edits: &[["parked.rs", "if load > self.limit {", "$old if $on { self.link_down(link); }"]],
    },
    Seeded {
        name: "stray-withdrawal-ends-the-send",
        model: "rivals",
        breaks: Isolation.name(),
        edits: &[[
            "send/mod.rs",
            "claim.askers.iter().any(|asker| asker.is(link, attempt))",
            "$old || $on",
        ]],
    },
    Seeded {
        name: "unreachable-rank-ends-the-send",
        model: "team-retry",
        breaks: Isolation.name(),
        edits: &[["send/mod.rs", "reason.cause() == Cause::Unreachable", "!$on && $old"]],
    },
    Seeded {
        name: "receive-ignores-a-lost-link",
        model: "mapped",
        breaks: LinkLoss.name(),
        edits: &[["receive.rs", "source.ops.link() == link && !source.settled()", "!$on && $old"]],
    },
    Seeded {
        name: "send-ignores-a-lost-link",
        model: "mapped",
        breaks: LinkLoss.name(),
        edits: &[["send/claim.rs", "|asker| asker.ops.link() == link", "$old && !$on"]],
    },
    Seeded {
        name: "late-rank-records-no-end",
        model: "late-rank",
        breaks: SameHistory.name(),
        edits: &[["table/rulings.rs", "self.record_end(side, id, true, out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "missed-id-is-taken-again",
        model: "late-rank",
        breaks: SameHistory.name(),
        edits: &[["table/mod.rs", "!self.history.was_missed(side, id)", "$on || $old"]],
    },
    Seeded {
        name: "ranks-mix-tickets",
        model: "mixed-tickets",
        breaks: SameContent.name(),
        edits: &[[
            "vote.rs",
            "content != expected",
            "if $on { content.tokens != expected.tokens } else { $old }",
        ]],
    },
    Seeded {
        name: "ranks-mix-sends-of-one-id",
        model: "mixed-stamps",
        breaks: SameContent.name(),
        edits: &[["receive.rs", "attempt: seal.send", "attempt: if $on { 0 } else { seal.send }"]],
    },
    Seeded {
        name: "ranks-mix-lengths",
        model: "mixed-lengths",
        breaks: SameContent.name(),
        edits: &[["receive.rs", "Content { tokens: self.tokens", "$old * u32::from(!$on)"]],
    },
    Seeded {
        name: "send-ends-with-its-first-reader",
        model: "vote",
        breaks: FullyRead.name(),
        edits: &[["send/claim.rs", "let all_asked =", "$old $on ||"]],
    },
    Seeded {
        name: "rival-rank-joins-the-claim",
        model: "rival-teams",
        breaks: FullyRead.name(),
        edits: &[["send/mod.rs", "instance: ask.rank_id.instance", "$old * u64::from(!$on)"]],
    },
    Seeded {
        name: "retry-joins-the-failed-try",
        model: "team-retry",
        breaks: FullyRead.name(),
        edits: &[
            [
                "send/mod.rs",
                "receive: ask.receive",
                "receive: if $on { ask.receive.id.into() } else { ask.receive }",
            ],
            ["closing.rs", "let Some(send) = self.content.source", "$old.filter(|_| !$on)"],
        ],
    },
    Seeded {
        name: "part-of-a-team-counts-as-asked",
        model: "vote",
        breaks: TrueStatus.name(),
        edits: &[["parked.rs", "asks().any(whole_team)", "$old || ($on && asks().count() > 0)"]],
    },
    Seeded {
        name: "echo-hides-the-cause",
        model: "vote",
        breaks: TrueStatus.name(),
        edits: &[["session.rs", "let echo =", "$old !$on &&"]],
    },
    Seeded {
        name: "early-ask-is-forgotten",
        model: "mapped",
        breaks: Completes.name(),
        edits: &[["table/mod.rs", "self.claim_parked(id, attempt, out);", "if !$on { $old }"]],
    },
    Seeded {
        name: "ctx-fails-in-silence",
        model: "announced",
        breaks: Prompt.name(),
        edits: &[["send/claim.rs", "|asker| !asker.sealed", "$old && !$on"]],
    },
    Seeded {
        name: "gen-fails-in-silence",
        model: "announced",
        breaks: Prompt.name(),
        edits: &[[
            "receive.rs",
            "out.push(Output::ToCtx(source.ops.link(), withdraw));",
            "if !$on { $old }",
        ]],
    },
    Seeded {
        name: "no-deadline",
        model: "mapped",
        breaks: Settles.name(),
        edits: &[[
            "table/mod.rs",
            "out.push(Output::Arm(Timer::Deadline(attempt)));",
            "if !$on { $old }",
        ]],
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
            "table/quiet.rs",
            "let mut unquiet = None;",
            "if $on && self.stage(attempt) == Some(crate::proto::Stage::Draining) {
                out.push(Output::Arm(crate::proto::Timer::Drain(attempt)));
                return Effect::Applied;
            } $old",
        ]],
    },
];
