//! Compares what a core says of itself with the rank's record.

use kvferry::Side;
use kvferry::internals::proto::{Attempt, Interest, Link, Progress, Stage, Timer};

use super::record::Exchange;
use super::{Lease, Outcome, Rank};
use crate::Scenario;

impl Rank {
    pub(super) fn has_true_status(&self, scenario: &Scenario) -> bool {
        let (core, side) = (&self.core, scenario.side(self.index));
        let mut copy = core.clone();
        let lent = (0..).zip(&self.blocks).filter_map(|(block, it)| Some((block, it.holder?)));
        let leases_found = lent.into_iter().all(|(block, attempt)| {
            let quarantined = core.quarantined().any(|&it| it == block);
            core.is_quarantined(attempt) == quarantined
                && (side == Side::Gen || copy.lease_mut(attempt).copied() == Some(block))
        });
        let closing = self.open.iter().filter(|(_, open)| !open.live).map(|it| it.0);
        leases_found
            && closing.eq(core.closing())
            && core.stopped().is_some() == self.stopped
            && core.parked() >= self.record.asks.len()
            && scenario.sends.iter().all(|&id| self.has_true_interest(scenario, id))
            && core.open_requests().all(|progress| {
                core.side(progress.attempt) == Some(side)
                    && core.attempt(side, progress.id) == Some(progress.attempt)
                    && self.has_true_progress(scenario, &progress)
            })
    }

    fn has_true_interest(&self, scenario: &Scenario, id: u64) -> bool {
        let asks = self.record.asks.values().filter(|ask| ask.0 == id);
        let tries = asks.map(|ask| ask.1);
        let size = usize::from(scenario.gen_size);
        let asked =
            tries.clone().any(|it| tries.clone().filter(|&other| other == it).count() == size);
        let declined =
            self.timers.iter().any(|it| matches!(it, Timer::Forget(key) if key.id == id));
        match self.core.interest(id) {
            Interest::Asked => asked,
            Interest::Withdrawn => !asked && declined,
            Interest::Pending => !asked && (!declined || tries.count() > 0),
        }
    }

    fn has_true_progress(&self, scenario: &Scenario, progress: &Progress<Lease>) -> bool {
        let Some(open) = self.open.get(&progress.attempt) else { return false };
        let (on_ctx, words) = (progress.side == Side::Ctx, progress.describe());
        let flows = self.record.flows_of(progress.attempt);
        let running = |link| {
            let mut engines = self.engines.iter();
            engines.any(|(flow, it)| {
                (flow.attempt, flow.link) == (progress.attempt, link)
                    && !(it.running.is_empty() || it.halted)
            })
        };
        let peer = |link: Link| {
            let rank = scenario.ends(link.id as u8)[usize::from(on_ctx)];
            u32::from(rank - scenario.team(rank).start)
        };
        let settled =
            |(link, it): &(Link, Exchange)| it.read && !running(*link) && (on_ctx || it.sealed);
        let size = if on_ctx { scenario.gen_size } else { scenario.ctx };
        let awaited = (0..size.into()).filter(|&rank| {
            flows.clone().count() > 0 && !flows.clone().filter(settled).any(|it| peer(it.0) == rank)
        });
        // A send with receivers lists the ranks of several receives, which the record does not follow.
        let lists = on_ctx && scenario.receivers.is_some();
        let said = |(rank, what): &(u32, &str)| {
            words.contains(&format!(
                "{what} from {} rank {rank}",
                if on_ctx { "gen" } else { "ctx" }
            ))
        };
        let worded = match progress.stage {
            Stage::Offering if progress.producing => words.contains("ready"),
            Stage::Offering if progress.awaited.is_empty() => {
                words.contains("to ask") && words.contains("holds") == progress.held
            }
            _ => progress.awaited.iter().all(said),
        };
        worded
            && (lists || awaited.eq(progress.awaited.iter().map(|it| it.0)))
            && progress.producing == (on_ctx && open.live && open.gates < scenario.parts)
            && progress.held == (open.live && self.record.is_held(progress.id))
    }

    /// Whether the core has the holds of the record, and something will end each.
    pub(super) fn holds_will_end(&self, scenario: &Scenario) -> bool {
        let limited = |&attempt: &Attempt| self.timers.contains(&Timer::HoldLimit(attempt));
        let granted = self.record.granted.values().all(|&id| {
            let begun = scenario.sends[..self.outcomes.len()].contains(&id);
            let send = self.core.attempt(Side::Ctx, id).filter(|&send| self.is_live(send));
            !self.stopped && (!begun || self.has_quit || send.as_ref().is_some_and(limited))
        });
        let own = self.holds.iter().all(|(attempt, hold)| {
            let asking = self.open.iter().any(|(&receive, open)| {
                open.request == hold.request && self.core.stage(receive) != Some(Stage::Pulling)
            });
            // A refused submission changes nothing, so its hold is the caller's to release.
            let unused = self.outcomes.get(usize::from(hold.request));
            let unused = unused.is_none_or(|it| *it == Some(Outcome::Late)) || self.has_quit;
            limited(attempt) && (unused || asking)
        });
        let counts = (self.holds.len(), self.record.granted.len());
        granted && own && self.core.holds() == counts && counts.1 <= scenario.capacity
    }
}
