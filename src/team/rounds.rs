//! Runs rounds of the vote for whoever waits or polls.
//!
//! Every round carries all of a rank's votes, whatever made the rank enter it. So ranks need not
//! wait on the same request at the same time, only on each request at some time.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{AllGather, gather};
use crate::error::{ensure, error};
use crate::proto::{Attempt, Ballot, Call, Input, Interest, RequestId, Side, Stance};
use crate::shared::{Shared, State};
use crate::{Error, Result};

/// A rank with no news still enters a round this often, so that it hears of others' failures.
const SLICE: Duration = Duration::from_millis(50);

/// The first pause after a round that nobody waited before, and that ended no wait.
const FIRST_PAUSE: Duration = Duration::from_micros(200);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Purpose {
    Call(Call),
    Prepare { interest: Vec<(RequestId, Interest)>, expired: bool },
}

/// One rank's value in a round.
#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    purpose: Purpose,
    /// The rank did not wait before this round, since it had what it needed or had no time left.
    eager: bool,
    ballot: Ballot,
}

struct Round {
    purposes: Vec<Purpose>,
    ballots: Vec<Ballot>,
}

type Communicator = Option<Box<dyn AllGather>>;

pub struct Team {
    shared: Arc<Shared>,
    /// Absent in a team of one, whose requests need no vote.
    communicator: Option<Mutex<Communicator>>,
    timeout: Duration,
    helper_runs: AtomicBool,
}

/// Paces one caller's rounds, so that waiting costs no CPU and news is not held back.
#[derive(Default)]
struct Pace {
    pause: Duration,
    eager: bool,
}

impl Pace {
    fn before_round(
        &mut self,
        shared: &Shared,
        until: Option<Instant>,
        ready: impl Fn(&State) -> bool,
    ) {
        let after = |wait| Some(until.into_iter().fold(Instant::now() + wait, Instant::min));
        if !self.pause.is_zero() {
            let votes = shared.read(|state| state.core().closing());
            shared.wait(after(self.pause), |state| state.core().closing() != votes);
        }
        let ready = |state: &State| ready(state) || state.core().stopped().is_some();
        self.eager =
            shared.wait(after(SLICE), ready) || until.is_some_and(|until| until <= Instant::now());
    }

    fn after_round(&mut self, all_eager: bool) {
        self.pause =
            if all_eager { (self.pause * 2).clamp(FIRST_PAUSE, SLICE) } else { Duration::ZERO };
    }
}

/// Stops the core if the caller's all-gather panics, so that no request waits for a vote.
struct StopOnPanic<'a>(&'a Shared);

impl StopOnPanic<'_> {
    /// `thread::panicking` would not do: a caller may wait in a destructor, as its thread unwinds.
    fn around<T>(self, call: impl FnOnce() -> T) -> T {
        let result = call();
        std::mem::forget(self);
        result
    }
}

impl Drop for StopOnPanic<'_> {
    fn drop(&mut self) {
        self.0.step(Input::Stop(error!(RankLost, "the team's all-gather panicked")));
    }
}

fn lock(communicator: &Mutex<Communicator>) -> MutexGuard<'_, Communicator> {
    communicator.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Team {
    pub fn new(shared: Arc<Shared>, communicator: Communicator, timeout: Duration) -> Self {
        let communicator = communicator.filter(|it| it.size() > 1).map(|it| Mutex::new(Some(it)));
        Self { shared, communicator, timeout, helper_runs: AtomicBool::new(false) }
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    /// If this rank has stopped, lets the others see that at once. A thread that holds the
    /// communicator is not waited for, so each calls this after it has let go.
    pub fn leave(&self) {
        if let Some(communicator) = &self.communicator
            && self.shared.read(|state| state.core().stopped().is_some())
            && let Ok(mut communicator) = communicator.try_lock()
        {
            *communicator = None;
        }
    }

    /// Blocks until a request has its final state.
    pub fn wait(&self, attempt: Attempt) {
        let ruled = |state: &State| state.ending(attempt).is_some();
        self.vote_until(ruled, |state| state.ended_here(attempt));
        self.shared.wait(None, ruled);
    }

    /// Has a helper thread vote for as long as any request is watched.
    pub fn vote_in_background(self: &Arc<Self>) {
        if self.communicator.is_none() || self.helper_runs.swap(true, Ordering::SeqCst) {
            return;
        }
        let team = self.clone();
        let idle = |state: &State| state.awaited().is_empty() || state.core().stopped().is_some();
        let vote = move || {
            let ready = |state: &State| state.awaited().iter().any(|&it| state.ended_here(it));
            team.vote_until(idle, |state| idle(state) || ready(state));
            team.helper_runs.store(false, Ordering::SeqCst);
            // A request watched just now found this thread still running.
            if !team.shared.read(idle) {
                team.vote_in_background();
            }
        };
        if let Err(why) = std::thread::Builder::new().name("kvferry-vote".into()).spawn(vote) {
            self.shared.step(Input::Stop(error!(RankLost, "cannot start a thread to vote: {why}")));
        }
    }

    fn vote_until(&self, done: impl Fn(&State) -> bool, ready: impl Fn(&State) -> bool) {
        let Some(communicator) = &self.communicator else { return };
        let mut pace = Pace::default();
        while !self.shared.read(&done) {
            pace.before_round(&self.shared, None, &ready);
            let mut communicator = lock(communicator);
            // Another thread's round may have settled it, and then no other rank expects this one.
            if self.shared.read(&done)
                || self.round(&mut communicator, Purpose::Call(Call::Wait), &mut pace).is_err()
            {
                break;
            }
        }
        self.leave();
    }

    /// Waits until `wanted` of a side's requests have ended, or until the instant, and takes the
    /// report of those that have.
    pub fn poll(
        &self,
        side: Side,
        wanted: usize,
        until: Instant,
    ) -> Vec<(RequestId, Option<Error>)> {
        let enough = |state: &State| state.short_of(side, wanted) == 0;
        // Held to the end, so that no other thread's round adds to this rank's report.
        let mut communicator = self.communicator.as_ref().map(lock);
        let mut pace = Pace::default();
        let agreed = communicator.as_mut().is_some_and(|communicator| {
            loop {
                let ready =
                    |state: &State| state.short_of(side, wanted) <= state.core().closing() as u64;
                pace.before_round(&self.shared, Some(until), ready);
                let short = self.shared.read(|state| rulings_needed(state, side, wanted));
                let call = Call::Poll { side, short, expired: Instant::now() >= until };
                let Ok(round) = self.round(communicator, Purpose::Call(call), &mut pace) else {
                    return false;
                };
                let calls: Vec<Call> = round.purposes.iter().map(Purpose::call).collect();
                if Call::poll_is_over(&calls, side, Call::ruled(&round.ballots, side)) {
                    return true;
                }
            }
        });
        if !agreed {
            self.shared.wait(Some(until), enough);
        }
        let report = self.shared.update(|state| state.report(side));
        drop(communicator);
        self.leave();
        report
    }

    /// What the whole team has heard of these requests, once it has heard something of one, or
    /// at the instant. Those that are still pending are left out.
    pub fn prepare(&self, ids: &[RequestId], until: Instant) -> Result<Vec<(RequestId, Interest)>> {
        let heard = |state: &State| -> Vec<_> {
            let all = ids.iter().map(|&id| (id, state.core().interest(id)));
            all.filter(|(_, interest)| *interest != Interest::Pending).collect()
        };
        let ready = |state: &State| ids.is_empty() || !heard(state).is_empty();
        let Some(communicator) = &self.communicator else {
            self.shared.wait(Some(until), |state| ready(state) || state.core().stopped().is_some());
            return self
                .shared
                .read(|state| state.core().stopped().cloned().map_or(Ok(heard(state)), Err));
        };
        let (mut communicator, mut pace) = (lock(communicator), Pace::default());
        loop {
            pace.before_round(&self.shared, Some(until), ready);
            let expired = ids.is_empty() || Instant::now() >= until;
            let purpose = Purpose::Prepare { interest: self.shared.read(heard), expired };
            let round = self.round(&mut communicator, purpose, &mut pace)?;
            let prepares = round.purposes.into_iter().map(|purpose| match purpose {
                Purpose::Prepare { interest, expired } => Some((interest, expired)),
                Purpose::Call(_) => None,
            });
            if let Some((lists, expired)) = prepares.collect::<Option<(Vec<_>, Vec<_>)>>() {
                let agreed = Interest::agreed(&lists);
                if !agreed.is_empty() || expired.contains(&true) {
                    drop(communicator);
                    self.leave();
                    return Ok(agreed);
                }
            }
        }
    }

    /// One all-gather. Its failure stops the core, and ends the communicator.
    fn round(
        &self,
        communicator: &mut Communicator,
        purpose: Purpose,
        pace: &mut Pace,
    ) -> Result<Round> {
        let mut over = communicator.take();
        let ballot = self.shared.read(|state| match state.core().stopped() {
            None => Ok(state.core().ballot()),
            Some(reason) => Err(reason.clone()),
        })?;
        let entry = Entry { purpose, eager: pace.eager, ballot: abridged(ballot) };
        let gathered =
            over.as_deref_mut().ok_or_else(|| error!(RankLost, "this rank has left its team"));
        let entries = gathered
            .and_then(|over| {
                StopOnPanic(&self.shared).around(|| gather(over, &entry, self.timeout))
            })
            .and_then(in_step);
        let entries = entries.inspect_err(|error| self.shared.step(Input::Stop(error.clone())))?;
        *communicator = over;
        pace.after_round(entries.iter().all(|entry| entry.eager));
        let (purposes, ballots): (_, Vec<_>) =
            entries.into_iter().map(|it| (it.purpose, it.ballot)).unzip();
        self.shared.step(Input::Tally(ballots.clone()));
        Ok(Round { purposes, ballots })
    }
}

/// Keeps a mass failure's ballot small: past the first votes, an error is its cause alone.
fn abridged(mut ballot: Ballot) -> Ballot {
    const DETAILED_VOTES: usize = 32;
    for vote in ballot.iter_mut().filter(|vote| vote.stance != Stance::Done).skip(DETAILED_VOTES) {
        if let Stance::Failed(error) | Stance::Draining(error) = &mut vote.stance {
            *error = Error::new(error.cause(), "");
        }
    }
    ballot
}

/// How many rulings of the next round are sure to satisfy a poll. Rejections and requests whose
/// handles are gone get rulings too, but no poll reports them.
fn rulings_needed(state: &State, side: Side, wanted: usize) -> u64 {
    let short = state.short_of(side, wanted);
    if short == 0 {
        return 0;
    }
    let votes = state.core().ballot().into_iter().filter(|vote| vote.side == side);
    let attempts = votes.filter_map(|vote| state.core().attempt(side, vote.id));
    short + attempts.filter(|&attempt| !state.has_handle(attempt)).count() as u64
}

impl Purpose {
    fn call(&self) -> Call {
        match self {
            Self::Call(call) => *call,
            Self::Prepare { .. } => Call::Wait,
        }
    }

    /// The collective that a rank is in. A wait is in none, and fits beside any.
    fn collective(&self) -> Option<&'static str> {
        match self {
            Self::Call(Call::Wait) => None,
            Self::Call(Call::Poll { side: Side::Ctx, .. }) => Some("check_context_transfer_status"),
            Self::Call(Call::Poll { side: Side::Gen, .. }) => Some("check_gen_transfer_status"),
            Self::Prepare { .. } => Some("prepare_context_requests"),
        }
    }
}

/// Ranks in different collectives would wait for each other for ever.
fn in_step(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let mut calls = entries.iter().filter_map(|entry| entry.purpose.collective());
    if let Some(first) = calls.next() {
        for other in calls {
            ensure!(other == first, RankLost, "the ranks are out of step: {first} met {other}");
        }
    }
    Ok(entries)
}

#[test]
fn entries_have_the_bytes_of_their_examples() {
    use crate::proto::{Patience, Stance, Vote};
    let no = || error!(Cancelled, "no");
    let vote = |side, id, stance, echo, patience| Vote { side, id, stance, echo, patience };
    let polling = Entry {
        purpose: Purpose::Call(Call::Poll { side: Side::Gen, short: 2, expired: false }),
        eager: true,
        ballot: vec![
            vote(Side::Gen, 7, Stance::Done, false, Patience::Waiting),
            vote(Side::Ctx, 8, Stance::Draining(no()), true, Patience::Spent),
        ],
    };
    let interest = vec![(7, Interest::Asked), (8, Interest::Withdrawn)];
    let preparing = Entry {
        purpose: Purpose::Prepare { interest, expired: true },
        eager: false,
        ballot: vec![vote(Side::Gen, 7, Stance::Failed(no()), false, Patience::Overdue)],
    };
    for (name, entry) in [("Entry, polling", polling), ("Entry, preparing", preparing)] {
        assert_eq!(crate::wire::encode(&entry), Ok(crate::golden::example(name)), "{name}");
    }
}
