//! One rank as its callers see it: the [`Core`], the [`Outcomes`] of its requests, and its polls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::io::Outputs;
use super::rounds::{Conclusion, conclude};
use super::{
    Attempt, Collective, Core, CoreConfig, Effect, Entry, Input, Intent, Interest, Interests,
    Outcomes, Output, PollReport, Reported, RequestId, RequestResult, Side, Stage, Submission,
    Ticket,
};
use crate::Error;
use crate::error::ensure;

/// A poll or prepare that has begun.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    /// Its place among the team's collectives. Absent on a rank that does not vote.
    pub number: Option<u64>,
    pub collective: Collective,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint<R> {
    core: Core<R>,
    outcomes: Outcomes<R>,
    /// Open requests that need rounds although no thread is blocked on them.
    watched: BTreeSet<Attempt>,
    /// The collectives that no round has ended, oldest first. Rounds serve the oldest.
    calls: VecDeque<Collective>,
    /// How many collectives rounds have ended, which is also the number of the oldest above.
    calls_ended: u64,
    /// The answer to each prepare that still has a caller. It is empty until a round ends it.
    prepared: BTreeMap<u64, Interests>,
}

/// Requests.
impl<R> Endpoint<R> {
    pub fn new(config: CoreConfig) -> Self {
        let (outcomes, watched, calls, calls_ended, prepared) = Default::default();
        Self { core: Core::new(config), outcomes, watched, calls, calls_ended, prepared }
    }

    pub fn core(&self) -> &Core<R> {
        &self.core
    }

    pub fn outcomes(&self) -> &Outcomes<R> {
        &self.outcomes
    }

    /// The entries of every map but the history, for checks that nothing leaks.
    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        let calls = self.watched.len() + self.calls.len() + self.prepared.len();
        self.core.rows() + self.outcomes.rows() + calls
    }

    /// As [`Core::submit`]. The caller has the request's handle until it takes or drops it.
    pub fn submit(
        &mut self,
        submission: Submission,
        lease: R,
        detached: bool,
        out: &mut Vec<Output<R>>,
    ) -> Result<Attempt, (Error, R)> {
        let (side, id, first) = (submission.side(), submission.id, out.len());
        if let Err(error) = self.check_id(side, id) {
            return Err((error, lease));
        }
        let attempt = self.core.submit(submission, lease, out)?;
        self.outcomes.submitted(attempt, side, id, detached);
        self.note_endings(first, out);
        Ok(attempt)
    }

    /// Refuses the id of a detached request that has not been reported.
    pub fn check_id(&self, side: Side, id: RequestId) -> Result<(), Error> {
        ensure!(
            !self.outcomes.is_reserved(side, id),
            DuplicateId,
            "request {id} is open, or no wait or poll has reported it yet"
        );
        Ok(())
    }

    /// As [`Core::step`], but the lease of an [`Output::Finished`] stays here for its handle.
    pub fn step(&mut self, input: Input, out: &mut Vec<Output<R>>) -> Effect {
        if let Input::Await(attempt) = input
            && let Some(lease) = self.outcomes.reclaim(attempt)
        {
            self.core.quarantine_until_fired(attempt, lease);
            return Effect::Applied;
        }
        let first = out.len();
        let effect = self.core.step(input, out);
        self.note_endings(first, out);
        if !self.core.votes() {
            // No round will end them now.
            self.calls.clear();
        }
        effect
    }

    /// Passes the final states and releases among the outputs from `first` on to the outcomes.
    fn note_endings(&mut self, first: usize, out: &mut Outputs<R>) {
        let is_ending = |it: &Output<R>| matches!(it, Output::Finished(_) | Output::Release(..));
        let Some(skipped) = out[first..].iter().position(is_ending) else { return };
        for output in out.split_off(first + skipped) {
            match output {
                Output::Finished(mut finished) => {
                    self.watched.remove(&finished.attempt);
                    let (attempt, lease) = (finished.attempt, finished.lease.take());
                    let (result, in_quarantine) =
                        (finished.result.clone(), self.core.is_quarantined(attempt));
                    out.push(Output::Finished(finished));
                    self.outcomes.finished(attempt, result, lease, in_quarantine, out);
                }
                Output::Release(attempt, lease) => {
                    let unwanted = self.outcomes.released(attempt, lease);
                    out.extend(unwanted.map(|lease| Output::Release(attempt, lease)));
                }
                other => out.push(other),
            }
        }
    }

    /// As [`Core::hold`].
    pub fn hold(
        &mut self,
        ticket: Ticket,
        receive: Option<RequestId>,
        out: &mut Vec<Output<R>>,
    ) -> Result<Attempt, Error> {
        self.core.hold(ticket, receive, out)
    }

    /// A stream's lease, wherever it is, so that it can be made to cover more blocks.
    pub fn lease_mut(&mut self, attempt: Attempt) -> Option<&mut R> {
        self.outcomes.lease_mut(attempt).or_else(|| self.core.lease_mut(attempt))
    }

    /// The quiet leases that wait for a report, for a rank that has no caller left to tell.
    pub fn take_unreported_leases(&mut self) -> impl Iterator<Item = R> {
        self.outcomes.take_leases()
    }

    /// Spends an attached request's handle on its final state and lease, if it has ended.
    pub fn take(
        &mut self,
        attempt: Attempt,
        out: &mut Vec<Output<R>>,
    ) -> Option<(RequestResult, Option<R>)> {
        self.outcomes.take(attempt, out)
    }

    /// A detached request's final state, if it has ended, and whether this call reports it.
    pub fn show(&mut self, attempt: Attempt, out: &mut Vec<Output<R>>) -> Option<(Reported, bool)> {
        self.outcomes.show(attempt, out)
    }

    /// The report of a detached request never reached the caller, so the next poll repeats it.
    pub fn report_again(&mut self, reported: Reported) {
        self.outcomes.report_again(reported);
    }

    /// Cancels an attached request that is open. Teammates may be in a round for it already, so it
    /// is watched until its ruling.
    pub fn drop_handle(&mut self, attempt: Attempt, out: &mut Vec<Output<R>>) {
        if self.outcomes.drop_handle(attempt, out) {
            self.watch(attempt);
            self.step(Input::Abandon(attempt), out);
        }
    }

    /// Asks for rounds until an open request has its final state.
    pub fn watch(&mut self, attempt: Attempt) {
        if self.core.votes() && self.outcomes.is_open(attempt) {
            self.watched.insert(attempt);
        }
    }

    /// Whether a request needs nothing but a ruling, or has had one.
    pub fn ended_here(&self, attempt: Attempt) -> bool {
        self.core.stage(attempt).is_none_or(|stage| stage == Stage::Voting)
    }
}

/// Polls and prepares. `expired` always says that the call has waited as long as it may.
impl<R> Endpoint<R> {
    pub fn begin(&mut self, collective: Collective) -> Call {
        let number = self.core.votes().then(|| self.calls_ended + self.calls.len() as u64);
        if let Some(number) = number {
            if matches!(collective, Collective::Prepare(_)) {
                self.prepared.insert(number, Interests::new());
            }
            self.calls.push_back(collective.clone());
        }
        Call { number, collective }
    }

    /// Whether a call may return. A rank that votes waits for a round to say so; any other decides
    /// by itself.
    pub fn is_over(&self, call: &Call, expired: bool) -> bool {
        let over_here = || match &call.collective {
            Collective::Poll { side, wanted } => self.outcomes.remaining(*side, *wanted) == 0,
            Collective::Prepare(ids) => self.core.stopped().is_some() || self.has_interest(ids),
        };
        self.was_agreed(call) || (!self.core.votes() && (expired || over_here()))
    }

    /// The report of a poll that is over.
    pub fn end_poll(&mut self, call: Call, out: &mut Vec<Output<R>>) -> PollReport {
        let Collective::Poll { side, .. } = call.collective else { return PollReport::default() };
        if !self.core.votes() && !self.was_agreed(&call) {
            self.outcomes.poll_ended(side);
        }
        self.outcomes.take_report(side, out)
    }

    /// The answer to a prepare that is over.
    pub fn end_prepare(&mut self, call: Call) -> Result<Interests, Error> {
        let agreed = call.number.and_then(|number| self.prepared.remove(&number));
        match (agreed.filter(|_| self.was_agreed(&call)), self.core.stopped(), &call.collective) {
            (Some(agreed), ..) => Ok(agreed),
            (None, Some(reason), _) => Err(reason.clone()),
            (None, None, Collective::Prepare(ids)) => Ok(self.interests(ids).collect()),
            (None, None, Collective::Poll { .. }) => Ok(Interests::new()),
        }
    }

    /// The caller has left a call, as on Ctrl-C. Rounds still end it, which keeps the team in step,
    /// and the next poll reports what this one would have.
    pub fn leave(&mut self, call: Call) {
        call.number.and_then(|number| self.prepared.remove(&number));
    }

    fn was_agreed(&self, call: &Call) -> bool {
        call.number.is_some_and(|number| number < self.calls_ended)
    }

    fn interests(&self, ids: &[RequestId]) -> impl Iterator<Item = (RequestId, Interest)> {
        let all = ids.iter().map(|&id| (id, self.core.interest(id)));
        all.filter(|(_, interest)| *interest != Interest::Pending)
    }

    fn has_interest(&self, ids: &[RequestId]) -> bool {
        ids.is_empty() || self.interests(ids).next().is_some()
    }
}

/// Rounds. They must not overlap: tally one before taking the next entry.
impl<R> Endpoint<R> {
    /// The number of the call that the next round serves.
    pub fn current_call(&self) -> Option<u64> {
        (self.core.votes() && !self.calls.is_empty()).then_some(self.calls_ended)
    }

    /// Whether a call or a watched request waits for a round.
    pub fn needs_rounds(&self) -> bool {
        self.core.votes() && !(self.calls.is_empty() && self.watched.is_empty())
    }

    /// Whether a round now could end the current call or a watched request. It only paces rounds.
    pub fn has_news(&self) -> bool {
        let closing = self.core.closing();
        let for_call = self.calls.front().is_some_and(|call| match call {
            Collective::Poll { side, wanted } => {
                self.outcomes.remaining(*side, *wanted) <= closing.len()
            }
            Collective::Prepare(ids) => self.has_interest(ids),
        });
        for_call || closing.intersection(&self.watched).any(|&attempt| self.ended_here(attempt))
    }

    /// This rank's part of the next round, unless it no longer votes.
    pub fn entry(&self, eager: bool, expired: bool) -> Option<Entry> {
        let intent = match self.calls.front() {
            None => Intent::Vote,
            Some(&Collective::Poll { side, wanted }) => {
                Intent::Poll { side, remaining: self.rulings_needed(side, wanted), expired }
            }
            Some(Collective::Prepare(ids)) => Intent::Prepare {
                interests: self.interests(ids).collect(),
                expired: expired || ids.is_empty(),
            },
        };
        let has_requests = self.core.open_requests().len() > 0;
        self.core.votes().then(|| Entry::new(intent, eager, has_requests, self.core.ballot()))
    }

    /// How many final states of the next round are sure to satisfy a poll. Rejections and abandoned
    /// requests get final states too, but no poll reports those.
    fn rulings_needed(&self, side: Side, wanted: usize) -> u64 {
        let remaining = self.outcomes.remaining(side, wanted);
        if remaining == 0 {
            return 0;
        }
        let closing = self.core.closing().iter().filter(|&&it| self.core.side(it) == Some(side));
        (remaining + closing.filter(|&&it| !self.outcomes.is_reportable(it)).count()) as u64
    }

    /// Applies a round: every rank's entry, in rank order.
    pub fn tally(&mut self, entries: Vec<Entry>, out: &mut Vec<Output<R>>) {
        if !self.core.votes() {
            return;
        }
        let (intents, ballots): (Vec<_>, Vec<_>) =
            entries.into_iter().map(|it| (it.intent, it.ballot)).unzip();
        let conclusion = match conclude(&intents, &ballots) {
            Ok(conclusion) => conclusion,
            Err(out_of_step) => {
                self.step(Input::Stop(out_of_step), out);
                return;
            }
        };
        self.step(Input::Tally(ballots), out);
        let Some(conclusion) = conclusion.filter(|_| self.calls.pop_front().is_some()) else {
            return;
        };
        match conclusion {
            Conclusion::Poll(side) => self.outcomes.poll_ended(side),
            Conclusion::Prepare(agreed) => {
                self.prepared.entry(self.calls_ended).and_modify(|answer| *answer = agreed);
            }
        }
        self.calls_ended += 1;
    }
}
