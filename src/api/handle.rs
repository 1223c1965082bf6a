//! Requests in state IN_PROGRESS.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::{Failed, Received, Sent, State};
use crate::config::FOREVER;
use crate::pool::BlockSet;
use crate::proto::{Attempt, Input};
use crate::shared::Ending;
use crate::team::Team;
use crate::{Cause, Error, Filled, Lease, RequestId, Ticket};

/// The right to one request's final state. Dropping it first cancels the request.
pub(super) struct RequestHandle {
    pub team: Arc<Team>,
    pub id: RequestId,
    pub attempt: Attempt,
    taken: bool,
}

impl RequestHandle {
    pub fn new(team: Arc<Team>, id: RequestId, attempt: Attempt) -> Self {
        Self { team, id, attempt, taken: false }
    }

    pub fn state(&self) -> State {
        self.team.shared().read(|state| match state.ending(self.attempt).map(|it| &it.result) {
            None => State::InProgress,
            Some(Ok(_)) => State::Completed,
            Some(Err(_)) => State::TransError,
        })
    }

    pub fn cancel(&self) {
        self.team.shared().step(cancellation(self.attempt));
    }

    fn take(&mut self) -> Option<Ending> {
        let ending = self.team.shared().update(|state| state.take(self.attempt));
        self.taken |= ending.is_some();
        ending
    }

    fn wait(&mut self) -> Ending {
        self.team.wait(self.attempt);
        self.take().expect("the request has ended, and only its handle takes the ending")
    }

    fn wait_timeout(&self, timeout: Duration) -> State {
        let until = Instant::now() + timeout.min(FOREVER);
        self.team.shared().update(|state| state.watch(self.attempt, None));
        self.team.vote_in_background();
        self.team.shared().wait(Some(until), |state| state.ending(self.attempt).is_some());
        self.state()
    }

    fn poll_state(&self, context: &Context<'_>) -> Poll<State> {
        let task = context.waker().clone();
        self.team.shared().update(|state| state.watch(self.attempt, Some(task)));
        match self.state() {
            State::InProgress => {
                self.team.vote_in_background();
                Poll::Pending
            }
            last => Poll::Ready(last),
        }
    }

    fn poll(&mut self, context: &Context<'_>) -> Poll<Ending> {
        let task = context.waker().clone();
        self.team.shared().update(|state| state.watch(self.attempt, Some(task)));
        self.take().map_or_else(
            || {
                self.team.vote_in_background();
                Poll::Pending
            },
            Poll::Ready,
        )
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        if !self.taken {
            self.team.shared().update(|state| state.abandon(self.attempt));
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

/// A receive in progress. Wait on it, await it, or poll for it. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a handle cancels its request"]
pub struct Receiving {
    pub(super) handle: RequestHandle,
}

/// A send in progress. Wait on it, await it, or poll for it. Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping a handle cancels its request"]
pub struct Sending {
    pub(super) handle: RequestHandle,
    pub(super) ticket: Ticket,
}

impl Sending {
    /// What gen needs to receive this request. Any rank's ticket serves the whole team.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }
}

fn held(set: Option<Arc<BlockSet>>) -> Filled {
    set.expect("only a failed or abandoned request ends without its blocks").into_filled()
}

fn received(id: RequestId, ending: Ending) -> Result<Received, Failed<Lease>> {
    let Ending { result, set, shipments } = ending;
    match result {
        Ok(aux) => {
            let aux = aux.map(Arc::unwrap_or_clone).unwrap_or_default();
            Ok(Received { id, blocks: held(set), aux, shipments })
        }
        Err(error) => Err(Failed { id, error, blocks: set.map(Lease) }),
    }
}

fn sent(id: RequestId, ending: Ending) -> Result<Sent, Failed<Filled>> {
    let Ending { result, set, shipments } = ending;
    match result {
        Ok(_) => Ok(Sent { id, blocks: held(set), shipments }),
        Err(error) => Err(Failed { id, error, blocks: set.map(BlockSet::into_filled) }),
    }
}

macro_rules! handle {
    ($handle:ident, $future:ident, $outcome:ty, $conclude:ident) => {
        impl $handle {
            /// The request's id.
            pub fn id(&self) -> RequestId {
                self.handle.id
            }

            /// The state now. In a team, it changes only through a poll or a wait.
            pub fn state(&self) -> State {
                self.handle.state()
            }

            /// Asks for the request to fail. It may have completed already.
            pub fn cancel(&self) {
                self.handle.cancel();
            }

            /// Blocks until the final state, and returns at once if there is one already.
            ///
            /// In a team it votes meanwhile, so every rank must wait on this request or poll.
            pub fn wait(mut self) -> $outcome {
                $conclude(self.handle.id, self.handle.wait())
            }

            /// Blocks until the final state or the timeout, and returns the state.
            ///
            /// In a team, a helper thread votes from now until the request ends.
            pub fn wait_timeout(&self, timeout: Duration) -> State {
                self.handle.wait_timeout(timeout)
            }

            /// The final state, or else the task is woken when there is one. Unlike awaiting, it
            /// keeps the handle, so a task that gives up can still cancel and get its blocks back.
            ///
            /// In a team, a helper thread votes from now until the request ends.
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
                self.0.poll(context).map(|ending| $conclude(self.0.id, ending))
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
