//! The states that both sides end in: `Draining` -> `Voting`.

use std::sync::Arc;

use super::io::Outputs;
use super::ops::Ops;
use super::session::{Phase, Transition};
use super::{Attempt, Aux, Effect, Flow, Output, Timer};
use crate::Error;

/// A lease that operations may still touch. Only their completions get it out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct BusyLease<R> {
    lease: R,
    flows: Vec<Ops>,
}

impl<R> BusyLease<R> {
    pub fn lease(&self) -> &R {
        &self.lease
    }

    pub fn end(&mut self, flow: Flow, index: u32, result: &Result<u64, Error>) -> Effect {
        if self.flows.iter_mut().any(|ops| ops.end(flow, index, result)) {
            Effect::Applied
        } else {
            Effect::Stale
        }
    }

    /// The only way out for the lease (R17).
    pub fn into_quiet(self) -> Result<R, Self> {
        if self.flows.iter().all(Ops::quiet) { Ok(self.lease) } else { Err(self) }
    }
}

/// Has failed, and waits for its own operations to end.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Draining<R> {
    held: BusyLease<R>,
    error: Error,
}

impl<R> Draining<R> {
    pub fn begin(
        attempt: Attempt,
        lease: R,
        error: Error,
        mut flows: Vec<Ops>,
        out: &mut Outputs<R>,
    ) -> Phase<R> {
        flows.retain(|ops| ops.finished().is_none());
        flows.iter().for_each(|ops| ops.halt(out));
        flows.retain(|ops| !ops.quiet());
        match (BusyLease { lease, flows }).into_quiet() {
            Ok(lease) => Phase::Voting(Voting::failed(Some(lease), error)),
            Err(held) => {
                out.push(Output::Arm(Timer::Drain(attempt)));
                Phase::Draining(Self { held, error })
            }
        }
    }

    pub fn lease(&self) -> &R {
        self.held.lease()
    }

    pub fn error(&self) -> &Error {
        &self.error
    }

    pub fn ended(
        self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let Self { mut held, error } = self;
        let effect = held.end(flow, index, &result);
        match held.into_quiet() {
            Ok(lease) => {
                out.push(Output::Disarm(Timer::Drain(flow.attempt)));
                (Phase::Voting(Voting::failed(Some(lease), error)), effect)
            }
            Err(held) => (Phase::Draining(Self { held, error }), effect),
        }
    }

    /// Lets the request end without its lease, which goes to quarantine (R18).
    pub fn give_up(self) -> (Voting<R>, BusyLease<R>) {
        (Voting::failed(None, self.error), self.held)
    }
}

/// Has ended on this rank, and waits for the team's ruling. Its blocks are quiet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Voting<R> {
    pub lease: Option<R>,
    /// Present, with any aux data, if this rank did all of its part. It is kept through a later
    /// cancel, because a ballot already cast may still complete the request.
    pub done: Option<Option<Arc<Aux>>>,
    pub error: Option<Error>,
}

impl<R> Voting<R> {
    pub fn done(lease: R, aux: Option<Arc<Aux>>) -> Self {
        Self { lease: Some(lease), done: Some(aux), error: None }
    }

    pub fn failed(lease: Option<R>, error: Error) -> Self {
        Self { lease, done: None, error: Some(error) }
    }
}
