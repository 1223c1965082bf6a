//! A lease whose blocks may be in use, and the only way to get it back.

use super::Flow;
use super::io::Outputs;
use super::ops::Ops;
use crate::Error;

/// A lease that halted operations, or the caller's own kernels, may still touch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct BusyLease<R> {
    lease: R,
    /// Halted flows with operations that have not ended.
    flows: Vec<Ops>,
    /// Readiness events that have not fired.
    events: u32,
}

impl<R> BusyLease<R> {
    pub fn new(lease: R, awaits_event: bool) -> Self {
        Self { lease, flows: Vec::new(), events: awaits_event.into() }
    }

    pub fn lease(&self) -> &R {
        &self.lease
    }

    pub fn lease_mut(&mut self) -> &mut R {
        &mut self.lease
    }

    /// Halts each flow that has not finished, and waits for its running operations.
    pub fn halt(&mut self, flows: impl IntoIterator<Item = Ops>, out: &mut Outputs<R>) {
        for ops in flows.into_iter().filter(|ops| ops.finished().is_none()) {
            ops.halt(out);
            self.flows.extend((!ops.quiet()).then_some(ops));
        }
    }

    pub fn waits_for(&self, flow: Flow) -> bool {
        self.flows.iter().any(|ops| ops.flow() == flow)
    }

    /// Counts the end of a halted operation. False if it is not one that is due.
    pub fn operation_ended(&mut self, flow: Flow, index: u32, result: &Result<u64, Error>) -> bool {
        let due = self.flows.iter_mut().any(|ops| ops.end(flow, index, result));
        self.flows.retain(|ops| !ops.quiet());
        due
    }

    pub fn await_event(&mut self) {
        self.events += 1;
    }

    /// False if no event was awaited.
    pub fn event_fired(&mut self) -> bool {
        let awaited = self.events > 0;
        self.events -= u32::from(awaited);
        awaited
    }

    /// The lease, once nothing can touch its blocks (R17).
    pub fn into_quiet(self) -> Result<R, Self> {
        if self.flows.is_empty() && self.events == 0 { Ok(self.lease) } else { Err(self) }
    }
}
