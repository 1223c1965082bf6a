//! Requests in state IN_PROGRESS.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::{Failed, Received, Sent, State};
use crate::config::FOREVER;
use crate::pool::BlockSet;
use crate::proto::{Attempt, Input};
use crate::shared::{Ending, SharedState};
use crate::team::Team;
use crate::{Cause, Error, Filled, Lease, RequestId, Ticket};

/// The right to one request's final state. Dropping it first cancels the request.
pub(crate) struct RequestHandle {
    pub team: Arc<Team>,
    pub id: RequestId,
    pub attempt: Attempt,
    taken: bool,
}

impl RequestHandle {
    pub fn new(team: Arc<Team>, id: RequestId, attempt: Attempt) -> Self {
        Self { team, id, attempt, taken: false }
    }

    fn state_in(&self, state: &SharedState) -> State {
        match state.endpoint().outcomes().result(self.attempt) {
            None => State::InProgress,
            Some(Ok(_)) => State::Completed,
            Some(Err(_)) => State::TransError,
        }
    }

    pub fn state(&self) -> State {
        self.team.shared.read(|state| self.state_in(state))
    }

    pub fn cancel(&self) {
        self.team.shared.step(cancellation(self.attempt));
    }

    fn take(&mut self) -> Ending {
        let ending = self.team.shared.update(|state| state.take(self.attempt));
        self.taken = true;
        ending.expect("the request has ended, and only its handle takes the ending")
    }

    /// Has the team vote until the request ends, and returns its state now.
    fn watch(&self, task: Option<Waker>) -> State {
        let state = self.team.shared.update(|state| {
            state.watch(self.attempt, task);
            self.state_in(state)
        });
        if state == State::InProgress {
            self.team.vote_in_background();
        }
        state
    }

    fn wait_timeout(&self, timeout: Duration) -> State {
        let until = Instant::now() + timeout.min(FOREVER);
        self.watch(None);
        self.team.shared.wait_for_ending(self.attempt, Some(until));
        self.state()
    }

    fn poll_state(&self, context: &Context<'_>) -> Poll<State> {
        match self.watch(Some(context.waker().clone())) {
            State::InProgress => Poll::Pending,
            last => Poll::Ready(last),
        }
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        if !self.taken && self.team.shared.update(|state| state.drop_handle(self.attempt)) {
            self.team.vote_in_background();
        }
    }
}

impl fmt::Debug for RequestHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "request {}", self.id)
    }
}

pub(super) fn cancellation(attempt: Attempt) -> Input {
    Input::Fail { attempt, error: Error::new(Cause::Cancelled, "the request was cancelled") }
}

/// A receive in progress. Wait on it, await it, or poll for it.
///
/// Dropping it, or the future that it turns into, cancels it; but a copy may go on for a moment.
/// An engine that allocates its own blocks must therefore give the lease their
/// [owner](Lease::with_owner), or wait by reference with [`ended`](Self::ended).
#[derive(Debug)]
#[must_use = "dropping a handle cancels its request"]
pub struct Receiving {
    pub(crate) handle: RequestHandle,
}

/// A send in progress. Wait on it, await it, or poll for it. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a handle cancels its request"]
pub struct Sending {
    pub(crate) handle: RequestHandle,
    pub(super) ticket: Ticket,
}

impl Sending {
    /// What gen needs to receive this request. Any rank's ticket serves the whole team.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }
}

fn filled(set: Option<Arc<BlockSet>>) -> Filled {
    set.expect("only a failed or abandoned request ends without its blocks").into_filled()
}

fn received(id: RequestId, ending: Ending) -> Result<Received, Failed<Lease>> {
    let Ending { result, set, shipments, duration } = ending;
    match result {
        Ok(aux) => {
            let aux = aux.map(Arc::unwrap_or_clone).unwrap_or_default();
            Ok(Received { id, blocks: filled(set), aux, shipments, duration })
        }
        Err(error) => Err(Failed { id, error, blocks: set.map(Lease), duration }),
    }
}

fn sent(id: RequestId, ending: Ending) -> Result<Sent, Failed<Filled>> {
    let Ending { result, set, shipments, duration } = ending;
    match result {
        Ok(_) => Ok(Sent { id, blocks: filled(set), shipments, duration }),
        Err(error) => Err(Failed { id, error, blocks: set.map(BlockSet::into_filled), duration }),
    }
}

macro_rules! handle {
    ($handle:ident, $future:ident, $outcome:ty, $conclude:ident) => {
        impl $handle {
            /// The request's id.
            pub fn id(&self) -> RequestId {
                self.handle.id
            }

            /// The state now. In a voting team, it changes only in a round of the vote.
            pub fn state(&self) -> State {
                self.handle.state()
            }

            /// Asks for the request to fail. It may have completed already.
            pub fn cancel(&self) {
                self.handle.cancel();
            }

            /// Blocks until the final state, and returns at once if there is one already.
            ///
            /// In a voting team it votes meanwhile, so every rank must wait on this request or poll.
            pub fn wait(mut self) -> $outcome {
                self.handle.team.wait_for_request(self.handle.attempt);
                $conclude(self.handle.id, self.handle.take())
            }

            /// Blocks until the final state or the timeout, and returns the state.
            ///
            /// In a voting team, a background thread votes from now until the request ends.
            pub fn wait_timeout(&self, timeout: Duration) -> State {
                self.handle.wait_timeout(timeout)
            }

            /// Resolves to the final state, after which [`wait`](Self::wait) returns at once. It is
            /// safe to cancel: dropping the future leaves the request and its handle as they were.
            ///
            /// In a voting team, a background thread votes from its first poll until the request ends.
            pub async fn ended(&mut self) -> State {
                std::future::poll_fn(|context| self.poll_state(context)).await
            }

            /// [`ended`](Self::ended), for a future written by hand. Only the task that called it
            /// last is woken.
            pub fn poll_state(&self, context: &mut Context<'_>) -> Poll<State> {
                self.handle.poll_state(context)
            }
        }

        /// An awaited handle. It needs no particular runtime.
        #[derive(Debug)]
        #[must_use = "dropping it cancels its request"]
        pub struct $future(RequestHandle);

        impl Future for $future {
            type Output = $outcome;

            fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
                self.0.poll_state(context).map(|_| $conclude(self.0.id, self.0.take()))
            }
        }

        impl IntoFuture for $handle {
            type Output = $outcome;
            type IntoFuture = $future;

            fn into_future(self) -> $future {
                $future(self.handle)
            }
        }
    };
}

handle!(Receiving, ReceiveFuture, Result<Received, Failed<Lease>>, received);
handle!(Sending, SendFuture, Result<Sent, Failed<Filled>>, sent);
