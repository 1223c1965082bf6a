//! Requests in state INIT.

use std::sync::Arc;
use std::time::Duration;

use crate::pool::BlockSet;
use crate::{Aux, Filled, Lease, Readiness, RequestId, Ticket};

/// A send that has not been submitted.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct SendRequest {
    pub(super) id: RequestId,
    pub(super) set: Arc<BlockSet>,
    /// The hold still has the right to write.
    pub(super) writable: bool,
    pub(super) aux: Option<Aux>,
    pub(super) readiness: Option<Readiness>,
    pub(super) timeout: Option<Duration>,
}

impl SendRequest {
    /// A send of filled blocks, which other sends may share.
    pub fn new(id: RequestId, blocks: impl Into<Filled>) -> Self {
        let set = blocks.into().0;
        Self { id, set, writable: false, aux: None, readiness: None, timeout: None }
    }

    /// A send of blocks that [`Streaming::write`](crate::Streaming::write) will fill.
    pub fn unfilled(id: RequestId, lease: Lease) -> Self {
        Self { id, set: lease.0, writable: true, aux: None, readiness: None, timeout: None }
    }

    /// Adds values that arrive with the cache.
    pub fn with_aux(self, aux: Aux) -> Self {
        Self { aux: Some(aux), ..self }
    }

    /// Offers nothing until the work that fills the blocks has finished.
    pub fn after(self, readiness: Readiness) -> Self {
        Self { readiness: Some(readiness), ..self }
    }

    /// Sets the deadline, from the submission, in place of the configured one.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl From<Lease> for Filled {
    fn from(lease: Lease) -> Self {
        lease.into_filled()
    }
}

/// A receive that has not been submitted.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct ReceiveRequest {
    pub(super) ticket: Ticket,
    pub(super) lease: Lease,
    pub(super) readiness: Option<Readiness>,
    pub(super) timeout: Option<Duration>,
}

impl ReceiveRequest {
    /// A receive of the ticket's request into the lease's blocks, which must be for as many tokens
    /// as ctx sends.
    pub fn new(ticket: Ticket, lease: Lease) -> Self {
        Self { ticket, lease, readiness: None, timeout: None }
    }

    /// Writes nothing until earlier work on the blocks has finished.
    pub fn after(self, readiness: Readiness) -> Self {
        Self { readiness: Some(readiness), ..self }
    }

    /// Sets the deadline, from the submission, in place of the configured one.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
