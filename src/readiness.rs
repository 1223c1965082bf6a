//! Events that say when earlier work on a request's blocks has finished.

use std::sync::{Arc, PoisonError};
use std::task::Waker;

use crate::sync::{Mutex, MutexGuard};
use crate::{Cause, Error, Result};

#[derive(Debug, Default)]
struct State {
    result: Option<Result<()>>,
    waker: Option<Waker>,
}

/// Holds a transfer back until earlier work on its blocks has finished: the kernels that fill
/// them on ctx, or those that clear or still read them on gen.
#[derive(Debug)]
pub struct Readiness(Arc<Mutex<State>>);

/// Fires a [`Readiness`]. Dropping it unfired fails the request.
#[derive(Debug)]
pub struct Trigger(Readiness);

impl Readiness {
    /// An event that the caller fires, from any thread.
    pub fn manual() -> (Self, Trigger) {
        let state = Arc::default();
        (Self(Arc::clone(&state)), Trigger(Self(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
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
