//! Threads that wait in a poll or a prepare, or for their moment to vote.
//!
//! Any number may wait in calls, so those are filed under what would end them, and an update looks
//! only at the first of each file. Threads and tasks that wait for one request are kept with it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::SharedState;
use crate::proto::{Call, Collective, Input, Interest, RequestId, Side, ToCtx};
use crate::shared::signal::Signal;

type BoxedCondition = Box<dyn Fn(&SharedState) -> bool + Send>;

/// What ends a call. Among rounds, and among one side's polls, the least comes true first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CallGoal {
    /// A round has ended the team's call of this number, or the rank has stopped voting.
    Round(u64),
    /// This many of a side's requests have ended, or all of them.
    Endings(Side, usize),
    /// Gen has asked for this request or given it up, or the rank has stopped.
    Interest(RequestId),
}

/// The number tells apart threads that await the same.
type Key = (CallGoal, u64);

/// Where one thread's call is filed.
pub(in crate::shared) struct Filing(Vec<Key>);

#[derive(Default)]
pub(super) struct WaitingThreads {
    calls: BTreeMap<Key, Arc<Signal>>,
    filings: u64,
    /// The ids whose interest may have changed in this update.
    touched: Vec<RangeInclusive<RequestId>>,
    /// Every update tests these. A rank has at most two: its voting threads.
    conditions: Vec<(Arc<Signal>, BoxedCondition)>,
}

impl WaitingThreads {
    /// Notes whose interest an input may change, other than by ending a send.
    pub fn note_input(&mut self, input: &Input) {
        match input {
            Input::FromGen(_, ToCtx::Ask(ask)) => self.touch(ask.id),
            Input::FromGen(_, ToCtx::Decline(decline)) => self.touch(decline.id),
            Input::FromGen(_, ToCtx::Withdraw { id, .. }) => self.touch(*id),
            Input::LinkDown(..) | Input::Stop(_) => self.touched.push(0..=RequestId::MAX),
            _ => {}
        }
    }

    pub fn touch(&mut self, id: RequestId) {
        self.touched.extend((!self.calls.is_empty()).then_some(id..=id));
    }

    fn among(&self, first: CallGoal, last: CallGoal) -> impl Iterator<Item = Key> {
        self.calls.range((first, 0)..=(last, u64::MAX)).map(|(&key, _)| key)
    }

    #[cfg(all(test, kvferry_loom))]
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.conditions.is_empty()
    }
}

impl SharedState {
    pub(in crate::shared) fn add_condition(
        &mut self,
        signal: Arc<Signal>,
        condition: BoxedCondition,
    ) {
        self.waiters.conditions.push((signal, condition));
    }

    /// Returns whether it has held.
    pub(in crate::shared) fn remove_condition(&mut self, signal: &Arc<Signal>) -> bool {
        let conditions = &mut self.waiters.conditions;
        conditions.extract_if(.., |(other, _)| Arc::ptr_eq(other, signal)).count() == 0
    }

    /// For a call that is not over.
    pub(in crate::shared) fn file_call(&mut self, call: &Call, signal: &Arc<Signal>) -> Filing {
        let goal = match (call.number.filter(|_| self.core().votes()), &call.collective) {
            (Some(number), _) => vec![CallGoal::Round(number)],
            (None, &Collective::Poll { side, wanted }) => vec![CallGoal::Endings(side, wanted)],
            (None, Collective::Prepare(ids)) => {
                let ids: std::collections::BTreeSet<_> = ids.iter().copied().collect();
                ids.into_iter().map(CallGoal::Interest).collect()
            }
        };
        let WaitingThreads { calls, filings, .. } = &mut self.waiters;
        *filings += 1;
        let keys: Vec<Key> = goal.into_iter().map(|goal| (goal, *filings)).collect();
        calls.extend(keys.iter().map(|&key| (key, signal.clone())));
        Filing(keys)
    }

    /// Returns whether a call that its rank decides alone has been over since it was filed. Other
    /// threads may have undone that by now, with a submission or a poll of their own.
    pub(in crate::shared) fn unfile_call(&mut self, Filing(keys): Filing) -> bool {
        let woken = keys.iter().filter(|key| self.waiters.calls.remove(key).is_none());
        woken.filter(|(goal, _)| !matches!(goal, CallGoal::Round(_))).count() > 0
    }

    fn has_come(&self, goal: CallGoal) -> bool {
        match goal {
            CallGoal::Round(number) => self.endpoint.current_call().is_none_or(|it| number < it),
            CallGoal::Endings(side, wanted) => {
                self.endpoint.outcomes().remaining(side, wanted) == 0
            }
            CallGoal::Interest(id) => {
                self.core().stopped().is_some() || self.core().interest(id) != Interest::Pending
            }
        }
    }

    pub(in crate::shared) fn signal_satisfied_waiters(&mut self) {
        for place in (0..self.waiters.conditions.len()).rev() {
            if (self.waiters.conditions[place].1)(self) {
                self.deferred.signals.push(self.waiters.conditions.swap_remove(place).0);
            }
        }
        if !self.waiters.calls.is_empty() {
            self.signal_ended_calls();
        }
        self.waiters.touched.clear();
    }

    fn signal_ended_calls(&mut self) {
        use CallGoal::{Endings, Interest, Round};
        let (waiters, has_come) = (&self.waiters, |key: &Key| self.has_come(key.0));
        let polls =
            [Side::Ctx, Side::Gen].map(|side| (Endings(side, 0), Endings(side, usize::MAX)));
        let ordered = polls.into_iter().chain([(Round(0), Round(u64::MAX))]);
        let ordered = ordered.flat_map(|(a, z)| waiters.among(a, z).take_while(has_come));
        let prepares = waiters.touched.iter().flat_map(|ids| {
            waiters.among(Interest(*ids.start()), Interest(*ids.end())).filter(has_come)
        });
        for key in ordered.chain(prepares).collect::<Vec<_>>() {
            self.deferred.signals.extend(self.waiters.calls.remove(&key));
        }
        debug_assert!(
            !self.waiters.calls.keys().any(|key| self.has_come(key.0)),
            "a thread sleeps in a call that is over"
        );
    }
}
