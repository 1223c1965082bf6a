//! Events that say when earlier work on a request's blocks has finished.

use std::sync::{Arc, PoisonError};
use std::task::Waker;

use crate::sync::{Mutex, MutexGuard};
use crate::{Cause, Error, Result};

#[derive(Debug, Default)]
struct EventState {
    result: Option<Result<()>>,
    waker: Option<Waker>,
}

/// Holds a transfer back until earlier work on its blocks has finished: the kernels that fill
/// them on ctx, or those that clear or still read them on gen.
///
/// ```
#[doc = include_str!("api/two_ranks.txt")]
/// let (readiness, trigger) = Readiness::manual();
/// let request = SendRequest::new(7, ctx.pool().allocate(100)?).after(readiness);
/// let sending = ctx.respond_and_send_async(request)?;
/// let request = ReceiveRequest::new(sending.ticket().clone(), decode.pool().allocate(100)?);
/// let receiving = decode.request_and_receive_async(request)?;
/// assert_eq!(receiving.state(), State::InProgress);
///
/// trigger.fire();
/// receiving.wait()?;
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "it holds nothing back until a request has it"]
pub struct Readiness(Arc<Mutex<EventState>>);

/// Fires a [`Readiness`]. Dropping it unfired fails the request.
#[derive(Debug)]
#[must_use = "dropping a trigger fails its request"]
pub struct Trigger(Readiness);

impl Readiness {
    /// An event that the caller fires, from any thread.
    pub fn manual() -> (Self, Trigger) {
        let state = Arc::default();
        (Self(Arc::clone(&state)), Trigger(Self(state)))
    }

    fn state(&self) -> MutexGuard<'_, EventState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The event's result. If it has none yet, `waker` is woken when it does.
    pub(crate) fn poll(&self, waker: &Waker) -> Option<Result<()>> {
        let mut state = self.state();
        state.waker = state.result.is_none().then(|| waker.clone());
        state.result.clone()
    }
}

impl Trigger {
    /// Says that the work has finished.
    pub fn fire(self) {
        self.settle(Ok(()));
    }

    /// Says that the work has failed, which fails the request with this error.
    pub fn fail(self, error: Error) {
        self.settle(Err(error));
    }

    fn settle(&self, result: Result<()>) {
        let mut state = self.0.state();
        state.result.get_or_insert(result);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        self.settle(Err(Error::new(Cause::Cancelled, "the readiness trigger was dropped")));
    }
}
