//! The properties and cases that span ranks.

use kvferry::internals::proto::{Stance, Timer};

use super::Cursor;
use crate::rank::{MOST, Outcome, Round, Summary};
use crate::{Case, Property};

impl Cursor<'_> {
    pub(super) fn judge(&mut self) {
        let mut cases = 0;
        for rank in 0..self.scenario.ranks() {
            cases |= self.rank(rank).cases | self.compare_with_first(rank);
            if self.fails_without_cause(rank) {
                self.note_broken(Property::Isolation);
            }
            let completed = self.rank(rank).outcomes.map(|it| it == Some(Outcome::Completed));
            for request in (0..MOST).filter(|&request| completed[request]) {
                for mate in self.scenario.team(rank) {
                    cases |= self.compare(rank, mate, request);
                }
            }
        }
        for wire in self.state.wires.iter().filter(|wire| wire.inbound != [0; 2]) {
            cases |= Case::HalfOpen.bit_if(wire.open != [true; 2]);
            cases |= wire
                .inbound
                .iter()
                .fold(0, |all, &queue| all | self.store.queues[usize::from(queue)].cases);
        }
        let reopened = |rank| rank >= self.scenario.ctx && self.rank(rank).busy;
        let late =
            self.scenario.slow && self.waiting().any(|(_, rank, late)| late && reopened(rank));
        self.state.cases = cases | Case::LateFrame.bit_if(late);
    }

    fn note_broken(&mut self, property: Property) {
        if self.scenario.checks(property) {
            self.state.broken.get_or_insert(property);
        }
    }

    /// Two ranks of a voting team that have tallied the same rounds remember the same.
    fn compare_with_first(&mut self, rank: u8) -> u32 {
        let first = self.scenario.team(rank).start;
        if rank == first || !self.scenario.votes(rank) {
            return 0;
        }
        let (ours, theirs) = (self.rank(rank), self.rank(first));
        let behind = |it: &Summary| matches!(it.round, Some(Round::Gathered(_)));
        let in_step = !ours.down && !theirs.down && behind(ours) == behind(theirs);
        let content = |it: &Summary| match self.store.values.ballots[it.ballot].first()?.stance {
            Stance::Done(content) => Some(content),
            _ => None,
        };
        let differs = !self.scenario.other_receives.is_empty()
            && content(ours).zip(content(theirs)).is_some_and(|(ours, theirs)| ours != theirs);
        if in_step && ours.history != theirs.history {
            self.note_broken(Property::SameHistory);
        }
        Case::DifferentContent.bit_if(differs)
    }

    /// Checks a teammate of a rank that has completed a request.
    fn compare(&mut self, rank: u8, mate: u8, request: usize) -> u32 {
        let theirs = self.rank(mate);
        let outcome = theirs.outcomes[request];
        if !self.scenario.votes(rank) {
            return Case::SplitOutcome.bit_if(outcome == Some(Outcome::Failed));
        }
        let agrees = match outcome {
            Some(Outcome::Completed | Outcome::Stopped) => true,
            Some(Outcome::Failed | Outcome::Declined | Outcome::Late) => false,
            None => theirs.down || matches!(theirs.round, Some(Round::Gathered(_))),
        };
        if !agrees {
            self.note_broken(Property::Agreement);
        }
        Case::SplitByStop.bit_if(rank != mate && outcome == Some(Outcome::Stopped))
    }

    pub(super) fn broken_at_rest(&mut self) -> Option<Property> {
        let ranks = || (0..self.scenario.ranks()).map(|rank| self.rank(rank));
        let timers = || ranks().flat_map(|rank| &rank.timers);
        let waits = timers().any(|timer| matches!(timer, Timer::Deadline(_)));
        let over = timers().next().is_none();
        let served =
            |it: &Option<Outcome>| matches!(it, Some(Outcome::Completed | Outcome::Declined));
        let mut ctx = ranks().take(self.scenario.ctx.into());
        let completed = ctx
            .all(|rank| rank.outcomes[..self.scenario.sends.len()].iter().all(served))
            && (self.scenario.receives.len() > self.scenario.sends.len()
                || !ranks().any(|rank| rank.busy));
        let spared = (self.state.budget, self.state.concerned) == (self.scenario.budget, 0)
            && self.scenario.is_supplied();
        [
            (over && ranks().any(|rank| rank.busy), Property::Settles),
            (over && !ranks().all(|rank| rank.clean), Property::NoLeak),
            (spared && !completed, Property::Completes),
            (
                (0..self.scenario.ranks()).any(|it| self.waits_without_cause(it)),
                Property::Isolation,
            ),
            (waits && self.scenario.is_announced(), Property::Prompt),
        ]
        .into_iter()
        .find_map(|(broken, property)| {
            (broken && self.scenario.checks(property)).then_some(property)
        })
    }
}
