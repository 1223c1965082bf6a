//! Runs a team's rounds. The core says what each carries and ends; this only chooses when.
//!
//! A thread that blocks in a poll or a wait runs the rounds that it needs, unless it finds another at
//! it. A background thread runs all the others, so any number of threads wait for the price of one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{AllGather, gather};
use crate::Result;
use crate::error::{ensure, error};
use crate::proto::{Entry, Input, awaited_teammate};
use crate::shared::{Shared, SharedState};

/// A rank with no news still enters a round this often, so that it hears of others' failures.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The first pause after a round that every rank entered at once and that ended no call.
const FIRST_PAUSE: Duration = Duration::from_micros(200);

/// A rank enters at least this many rounds in one agreement timeout, even with nothing to do. It
/// cannot know whether a teammate is in a round, which would otherwise time out and end the team.
const ROUNDS_PER_TIMEOUT: u32 = 4;

/// A condition on the shared state.
pub trait Condition: Fn(&SharedState) -> bool + Clone + Send + 'static {}
impl<T: Fn(&SharedState) -> bool + Clone + Send + 'static> Condition for T {}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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

/// The current call and the number of votes. While neither changes, a round would repeat the last.
type Agenda = (Option<u64>, usize);

fn agenda(state: &SharedState) -> Agenda {
    (state.endpoint().current_call(), state.core().closing().len())
}

/// If all ranks had news and their round ended nothing, they would spin. So they pause for this
/// long, or until the agenda changes.
type Backoff = Option<(Duration, Agenda)>;

pub struct Voter {
    shared: Arc<Shared>,
    /// Locked only during an all-gather, and empty once this rank has left its team.
    communicator: Mutex<Option<Box<dyn AllGather>>>,
    interrupter: Option<Waker>,
    timeout: Duration,
    /// Since when this rank has been in a call while some teammate had nothing to do.
    alone_since: Mutex<Option<Instant>>,
    background: OnceLock<Thread>,
    /// Until it is asked, the background thread leaves rounds to the threads that block for them.
    background_asked: AtomicBool,
}

impl Voter {
    pub fn start(
        shared: Arc<Shared>,
        communicator: Box<dyn AllGather>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let voter = Arc::new(Self {
            shared,
            interrupter: communicator.interrupter(),
            communicator: Mutex::new(Some(communicator)),
            timeout,
            alone_since: Mutex::new(None),
            background: OnceLock::new(),
            background_asked: AtomicBool::new(false),
        });
        let for_thread = voter.clone();
        let thread = std::thread::Builder::new().name("kvferry-vote".into());
        let thread = thread.spawn(move || for_thread.run_in_background());
        let thread =
            thread.map_err(|why| error!(Backend, "cannot start a thread to vote: {why}"))?;
        voter.background.get_or_init(|| thread.thread().clone());
        Ok(voter)
    }

    /// Has the background thread run rounds for as long as the core needs any.
    pub fn wake_background(&self) {
        self.background_asked.store(true, Ordering::Release);
        self.background.get().into_iter().for_each(Thread::unpark);
    }

    fn run_in_background(&self) {
        while let Some(last) = self.shared.read(|it| it.core().votes().then(|| it.last_round())) {
            let rest = (self.timeout / ROUNDS_PER_TIMEOUT).saturating_sub(last.elapsed());
            if self.background_asked.swap(false, Ordering::Acquire) {
                self.vote_until(|state| !state.endpoint().needs_rounds());
            } else if rest.is_zero() {
                self.vote_until(move |state| state.last_round() != last);
            } else {
                std::thread::park_timeout(rest);
            }
        }
        self.leave();
    }

    /// Sees to it that rounds happen until `done`, for which the core must need them. It returns
    /// once that holds, the rank has stopped, or the background thread has taken over.
    pub fn vote_until(&self, done: impl Condition) {
        let done = move |state: &SharedState| done(state) || !state.core().votes();
        let mut backoff = None;
        while let Some(has_turn) = self.shared.update(|it| (!done(it)).then(|| it.take_turn())) {
            if has_turn {
                let eager = self.await_news(done.clone(), backoff);
                backoff = self.round(eager, &done, backoff);
            } else if self.background.wait().id() == std::thread::current().id() {
                let done = done.clone();
                self.shared.wait(None, move |state| done(state) || !state.is_turn_taken());
            } else {
                return self.wake_background();
            }
        }
        if !self.shared.read(|state| state.core().votes()) {
            // It drops the communicator, which may mean waiting for another thread's all-gather.
            self.wake_background();
        }
    }

    /// Spaces rounds out, so that waiting costs no CPU. Returns whether the next has a reason.
    fn await_news(&self, done: impl Condition, backoff: Backoff) -> bool {
        let (call, bound) =
            self.shared.read(|state| (state.endpoint().current_call(), state.current_bound()));
        let after = |wait| Some(bound.into_iter().fold(Instant::now() + wait, Instant::min));
        if let Some((pause, last)) = backoff {
            let done = done.clone();
            self.shared.wait(after(pause), move |state| done(state) || agenda(state) != last);
        }
        let ready = move |state: &SharedState| {
            done(state) || state.endpoint().current_call() != call || state.endpoint().has_news()
        };
        self.shared.wait(after(LONGEST_PAUSE), ready)
            || bound.is_some_and(|it| it <= Instant::now())
    }

    /// One all-gather and its tally, unless `done` holds. The turn ends in the same update as the
    /// round, so the caller's code that this wakes may itself poll or wait.
    fn round(&self, eager: bool, done: &impl Condition, backoff: Backoff) -> Backoff {
        let entered = self.shared.read(|state| {
            let entry = (!done(state)).then(|| state.entry(eager))??;
            Some((entry, agenda(state)))
        });
        let Some((ours, entered_with)) = entered else {
            self.shared.update(SharedState::end_turn);
            return None;
        };
        let gathered = StopOnPanic(&self.shared).around(|| self.gather(&ours));
        let all_eager = gathered.as_ref().is_ok_and(|all| all.iter().all(|entry| entry.eager));
        let unchanged = self.shared.update(|state| {
            let before = agenda(state);
            match gathered {
                Ok(entries) => state.tally(entries),
                Err(error) => drop(state.step(Input::Stop(error))),
            }
            state.end_turn();
            [before, agenda(state)] == [entered_with; 2]
        });
        let pause = backoff.map_or(FIRST_PAUSE, |(pause, _)| LONGEST_PAUSE.min(pause * 2));
        (all_eager && unchanged).then_some((pause, entered_with))
    }

    /// A failure or a panic drops the communicator, which is never called again.
    fn gather(&self, ours: &Entry) -> Result<Vec<Entry>> {
        let (mut slot, began) = (lock(&self.communicator), Instant::now());
        let mut communicator =
            slot.take().ok_or_else(|| error!(RankLost, "this rank has left its team"))?;
        let all = gather(communicator.as_mut(), ours, self.timeout)?;
        self.time_absence(awaited_teammate(ours, &all), began)?;
        *slot = Some(communicator);
        Ok(all)
    }

    /// Fails once every round for an agreement timeout has awaited a teammate.
    fn time_absence(&self, awaited: Option<usize>, began: Instant) -> Result<()> {
        let mut since = lock(&self.alone_since);
        *since = awaited.map(|_| since.unwrap_or(began));
        if let Some((rank, since)) = awaited.zip(*since) {
            ensure!(
                since.elapsed() < self.timeout,
                RankLost,
                "rank {rank} has not made this poll or prepare in time (agreement_timeout)"
            );
        }
        Ok(())
    }

    /// For a rank that has stopped: drops the communicator, so that teammates notice at once. It
    /// returns only when no thread is inside the all-gather.
    pub fn leave(&self) {
        self.interrupter.iter().for_each(Waker::wake_by_ref);
        *lock(&self.communicator) = None;
        self.wake_background();
    }
}
