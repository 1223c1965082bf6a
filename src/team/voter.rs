//! Runs a team's rounds. The core says what each carries and ends; this only chooses when.
//!
//! A thread that blocks in a poll or a wait runs the rounds that it needs. A background thread runs
//! those that nobody blocks for.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::{AllGather, gather};
use crate::Result;
use crate::error::error;
use crate::proto::{Entry, Input};
use crate::shared::{Shared, SharedState};

/// A rank with no news still enters a round this often, so that it hears of others' failures.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The first pause after a round that every rank entered at once and that ended no call.
const FIRST_PAUSE: Duration = Duration::from_micros(200);

/// How often in one agreement timeout the background thread checks that rounds still happen.
const CHECKS_PER_TIMEOUT: u32 = 4;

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

pub struct Voter {
    shared: Arc<Shared>,
    /// Held from taking an entry until its tally, so that rounds do not overlap.
    turn: Mutex<()>,
    /// Locked only during an all-gather, and empty once this rank has left its team.
    communicator: Mutex<Option<Box<dyn AllGather>>>,
    interrupter: Option<Waker>,
    timeout: Duration,
    rounds: AtomicU64,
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
            turn: Mutex::new(()),
            interrupter: communicator.interrupter(),
            communicator: Mutex::new(Some(communicator)),
            timeout,
            rounds: AtomicU64::new(0),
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
        let interval = self.timeout / CHECKS_PER_TIMEOUT;
        let (mut next_check, mut rounds_seen) = (Instant::now() + interval, 0);
        while self.shared.read(|state| state.core().votes()) {
            std::thread::park_timeout(next_check.saturating_duration_since(Instant::now()));
            if self.background_asked.swap(false, Ordering::Acquire) {
                self.vote_until(|state| !state.endpoint().needs_rounds(), |_| false);
            }
            if next_check <= Instant::now() {
                // A teammate may be in a round for an open request that nobody here waits for.
                // Left alone there, it would time out and end the team.
                let had_round = || self.rounds.load(Ordering::Relaxed) != rounds_seen;
                self.round(false, |state| had_round() || state.core().open_requests().len() == 0);
                (next_check, rounds_seen) =
                    (Instant::now() + interval, self.rounds.load(Ordering::Relaxed));
            }
        }
        self.leave();
    }

    /// Runs rounds until `done`, or until this rank stops. `has_news` says that a round now could
    /// make it so; without news, rounds are spaced out so that waiting costs no CPU.
    pub fn vote_until(&self, done: impl Condition, has_news: impl Condition) {
        let done = move |state: &SharedState| done(state) || !state.core().votes();
        let mut pause = Duration::ZERO;
        while !self.shared.read(&done) {
            let (call, bound, votes) = self.shared.read(|state| {
                (
                    state.endpoint().current_call(),
                    state.current_bound(),
                    state.core().closing().len(),
                )
            });
            let after = |wait| Some(bound.into_iter().fold(Instant::now() + wait, Instant::min));
            let (finished, has_news) = (done.clone(), has_news.clone());
            let moved_on = move |state: &SharedState| {
                finished(state) || state.endpoint().current_call() != call
            };
            if !pause.is_zero() {
                let moved_on = moved_on.clone();
                self.shared.wait(after(pause), move |state| {
                    moved_on(state) || state.core().closing().len() != votes
                });
            }
            let ready = move |state: &SharedState| {
                moved_on(state) || has_news(state) || state.endpoint().has_news()
            };
            let eager = self.shared.wait(after(LONGEST_PAUSE), ready)
                || bound.is_some_and(|it| it <= Instant::now());
            // If all ranks had news and the call goes on, they would spin: back off until a vote changes.
            let all_eager = self.round(eager, &done);
            let same_call = self.shared.read(|state| state.endpoint().current_call() == call);
            pause = if all_eager && same_call {
                (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE)
            } else {
                Duration::ZERO
            };
        }
        if !self.shared.read(|state| state.core().votes()) {
            // It drops the communicator, which may mean waiting for another thread's all-gather.
            self.wake_background();
        }
    }

    /// One all-gather and its tally. Returns whether every rank entered eagerly.
    ///
    /// It is skipped if `needless` holds once this thread has its turn: another thread's round may
    /// have settled the matter, and then no teammate expects this one.
    fn round(&self, eager: bool, needless: impl Fn(&SharedState) -> bool) -> bool {
        let _turn = lock(&self.turn);
        let entry = self.shared.read(|state| (!needless(state)).then(|| state.entry(eager))?);
        let Some(entry) = entry else { return false };
        let gathered = StopOnPanic(&self.shared).around(|| self.gather(&entry));
        self.rounds.fetch_add(1, Ordering::Relaxed);
        let all_eager = gathered.as_ref().is_ok_and(|all| all.iter().all(|entry| entry.eager));
        match gathered {
            Ok(entries) => self.shared.update(|state| state.tally(entries)),
            Err(error) => self.shared.step(Input::Stop(error)),
        }
        all_eager
    }

    /// A failure or a panic drops the communicator, which is never called again.
    fn gather(&self, entry: &Entry) -> Result<Vec<Entry>> {
        let mut slot = lock(&self.communicator);
        let mut communicator =
            slot.take().ok_or_else(|| error!(RankLost, "this rank has left its team"))?;
        let entries = gather(communicator.as_mut(), entry, self.timeout)?;
        *slot = Some(communicator);
        Ok(entries)
    }

    /// For a rank that has stopped: drops the communicator, so that teammates notice at once. It
    /// returns only when no thread is inside the all-gather.
    pub fn leave(&self) {
        self.interrupter.iter().for_each(Waker::wake_by_ref);
        *lock(&self.communicator) = None;
        self.wake_background();
    }
}
