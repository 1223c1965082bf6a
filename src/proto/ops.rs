//! Counts one flow's operations. A flow is *quiet* when all that have started have ended.

use super::io::Outputs;
use super::{Flow, Link, Operation, Output, Part};
use crate::{Cause, Error};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Ops {
    flow: Flow,
    started: u32,
    ended: u32,
    last_started: bool,
    /// The sum of the operations' digests, while all have succeeded.
    digest: Option<u64>,
}

impl Ops {
    pub fn new(flow: Flow) -> Self {
        Self { flow, started: 0, ended: 0, last_started: false, digest: Some(0) }
    }

    pub fn flow(&self) -> Flow {
        self.flow
    }

    pub fn link(&self) -> Link {
        self.flow.link
    }

    pub fn started(&self) -> u32 {
        self.started
    }

    pub fn last_started(&self) -> bool {
        self.last_started
    }

    pub fn quiet(&self) -> bool {
        self.started == self.ended
    }

    /// The digest of the whole flow, once all of it has been moved.
    pub fn finished(&self) -> Option<u64> {
        self.digest.filter(|_| self.last_started && self.quiet())
    }

    pub fn start<R>(&mut self, operation: Operation, out: &mut Outputs<R>) {
        self.started += 1;
        self.last_started = operation.part == Part::ALL;
        out.push(Output::Start(self.flow, operation));
    }

    /// Counts a completion, unless it is not the one that is due.
    pub fn end(&mut self, flow: Flow, index: u32, result: &Result<u64, Error>) -> bool {
        let due = flow == self.flow && index == self.ended && !self.quiet();
        if due {
            self.ended += 1;
            let both = self.digest.zip(result.as_ref().ok());
            self.digest = both.map(|(sum, digest)| sum.wrapping_add(*digest));
        }
        due
    }

    pub fn halt<R>(&self, out: &mut Outputs<R>) {
        out.push(Output::Halt(self.flow));
    }

    /// Whether this rank and its peer have each moved all of the flow, and seen the same bytes (R15).
    pub fn agrees_with(&self, theirs: Option<u64>) -> Result<bool, Error> {
        match (self.finished(), theirs) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Err(Error::new(Cause::ChecksumMismatch, "gen's bytes differ from ctx's"))
            }
            (ours, theirs) => Ok(ours.is_some() && theirs.is_some()),
        }
    }
}
