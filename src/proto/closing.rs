//! The states that both sides end in: `Draining` -> `Voting`.

use std::sync::Arc;

use super::busy::BusyLease;
use super::io::Outputs;
use super::session::{Phase, Transition};
use super::{Attempt, Aux, Content, Effect, Flow, Link, Output, Timer, ToCtx};
use crate::Error;

/// Has failed, and waits until nothing touches its blocks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Draining<R> {
    lease: BusyLease<R>,
    error: Error,
}

impl<R> Draining<R> {
    /// Skips to `Voting` if the blocks are quiet already.
    pub fn begin(
        attempt: Attempt,
        lease: BusyLease<R>,
        error: Error,
        out: &mut Outputs<R>,
    ) -> Phase<R> {
        match lease.into_quiet() {
            Ok(lease) => Phase::Voting(Voting::failed(Some(lease), error)),
            Err(lease) => {
                out.push(Output::Arm(Timer::Drain(attempt)));
                Phase::Draining(Self { lease, error })
            }
        }
    }

    pub fn lease(&self) -> &R {
        self.lease.lease()
    }

    pub fn busy_lease(&mut self) -> &mut BusyLease<R> {
        &mut self.lease
    }

    pub fn error(&self) -> &Error {
        &self.error
    }

    pub fn ended(
        mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        let due = self.lease.operation_ended(flow, index, &result);
        (self.advance(flow.attempt, out), Effect::applied_if(due))
    }

    pub fn advance(self, attempt: Attempt, out: &mut Outputs<R>) -> Phase<R> {
        match self.lease.into_quiet() {
            Ok(lease) => {
                out.push(Output::Disarm(Timer::Drain(attempt)));
                Phase::Voting(Voting::failed(Some(lease), self.error))
            }
            Err(lease) => Phase::Draining(Self { lease, ..self }),
        }
    }

    /// Lets the request end without its lease, which goes to quarantine (R18).
    pub fn give_up(self) -> (Voting<R>, BusyLease<R>) {
        (Voting::failed(None, self.error), self.lease)
    }
}

/// What a rank has to show for a request once it has done all of its part.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Done {
    pub content: Content,
    pub aux: Option<Arc<Aux>>,
    /// In a receive, the link to each ctx rank, and whether its seal asked for a confirmation.
    pub sources: Vec<(Link, bool)>,
}

impl Done {
    /// Tells ctx a receive's final state where the reads would mislead it: the team failed after
    /// all, or the send counts its receivers (R16).
    pub fn tell_ctx<R>(&self, attempt: Attempt, error: Option<&Error>, out: &mut Outputs<R>) {
        let Some(send) = self.content.source else { return };
        for &(link, confirm) in &self.sources {
            let message = match error {
                Some(error) => ToCtx::Withdraw { id: send.id, attempt, reason: error.clone() },
                None if confirm => ToCtx::Confirm { id: send.id, attempt },
                None => continue,
            };
            out.push(Output::ToCtx(link, message));
        }
    }
}

/// Has ended on this rank, and waits for the team's ruling. Its blocks are quiet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Voting<R> {
    pub lease: Option<R>,
    /// Kept through a later cancel, because a ballot already cast may still complete the request.
    pub done: Option<Done>,
    pub error: Option<Error>,
}

impl<R> Voting<R> {
    pub fn done(lease: R, done: Done) -> Self {
        Self { lease: Some(lease), done: Some(done), error: None }
    }

    pub fn failed(lease: Option<R>, error: Error) -> Self {
        Self { lease, done: None, error: Some(error) }
    }
}
