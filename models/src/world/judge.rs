//! The properties and cases that span ranks.

use kvferry::internals::proto::Timer;

use super::Cursor;
use crate::rank::{MOST, Outcome, Round};
use crate::{Case, Property};

impl Cursor<'_> {
    pub(super) fn judge(&mut self) {
        let mut cases = 0;
        for rank in 0..self.scenario.ranks() {
            cases |= self.rank(rank).cases;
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

    /// Checks a teammate of a rank that has completed a request.
    fn compare(&mut self, rank: u8, mate: u8, request: usize) -> u32 {
        let theirs = self.rank(mate);
        let outcome = theirs.outcomes[request];
        let agrees = match outcome {
            Some(Outcome::Completed | Outcome::Stopped) => true,
            Some(Outcome::Failed | Outcome::Late) => false,
            None => theirs.down || matches!(theirs.round, Some(Round::Gathered(_))),
        };
        if !agrees {
            self.state.broken.get_or_insert(Property::Agreement);
        }
        Case::SplitByStop.bit_if(rank != mate && outcome == Some(Outcome::Stopped))
    }

    pub(super) fn broken_at_rest(&mut self) -> Option<Property> {
        let ranks = || (0..self.scenario.ranks()).map(|rank| self.rank(rank));
        let timers = || ranks().flat_map(|rank| &rank.timers);
        let waits = timers().any(|timer| matches!(timer, Timer::Deadline(_)));
        let over = timers().next().is_none();
        let requests = self.scenario.sends.len();
        let completed = ranks()
            .all(|rank| rank.outcomes[..requests].iter().all(|&it| it == Some(Outcome::Completed)));
        let spared = self.state.budget == self.scenario.budget && self.scenario.is_matched();
        [
            (over && ranks().any(|rank| rank.busy), Property::Settles),
            (over && !ranks().all(|rank| rank.clean), Property::NoLeak),
            (spared && !completed, Property::Completes),
            (waits && self.scenario.is_announced(), Property::Prompt),
        ]
        .into_iter()
        .find_map(|(broken, property)| broken.then_some(property))
    }
}
