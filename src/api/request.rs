//! Requests in state INIT.

use std::sync::Arc;
use std::time::Duration;

use crate::pool::BlockSet;
use crate::{Aux, Filled, Lease, Readiness, RequestId, Ticket};

/// What sends and receives have in common besides their blocks.
#[derive(Debug, Default)]
pub(crate) struct RequestOptions {
    pub readiness: Option<Readiness>,
    pub timeout: Option<Duration>,
    /// Only sends set it.
    pub ask_timeout: Option<Duration>,
    /// Only language bindings set it.
    pub detached: bool,
}

/// A send that has not been submitted.
#[derive(Debug)]
#[must_use = "a request does nothing until it is submitted"]
pub struct SendRequest {
    pub(super) id: RequestId,
    pub(super) set: Arc<BlockSet>,
    /// The blocks came from a lease, so a stream may still write them.
    pub(super) writable: bool,
    pub(super) aux: Option<Aux>,
    pub(super) receivers: Option<u32>,
    pub(crate) options: RequestOptions,
}

impl SendRequest {
    /// A send of filled blocks, which other sends may share.
    pub fn new(id: RequestId, blocks: impl Into<Filled>) -> Self {
        Self::of(id, blocks.into().0, false)
    }

    /// A send of blocks that [`Streaming::write`](crate::Streaming::write) will fill.
    pub fn unfilled(id: RequestId, lease: Lease) -> Self {
        Self::of(id, lease.0, true)
    }

    fn of(id: RequestId, set: Arc<BlockSet>, writable: bool) -> Self {
        Self { id, set, writable, aux: None, receivers: None, options: RequestOptions::default() }
    }

    /// Makes the send outlive receives. Without this, the first receive claims the send and ends it,
    /// even by failing.
    ///
    /// A failed receive then changes nothing, so any gen may retry. The send ends once `count`
    /// receivers have each completed or declined, and no receive or hold is under way. A receiver is
    /// one gen team and [receive id](ReceiveRequest::with_id). The send completes if any of them did.
    pub fn with_receivers(self, count: u32) -> Self {
        Self { receivers: Some(count), ..self }
    }

    /// Adds values that arrive with the cache.
    pub fn with_aux(self, aux: Aux) -> Self {
        Self { aux: Some(aux), ..self }
    }

    /// Offers nothing until the work that fills the blocks has finished. If the request fails first,
    /// its blocks still come back only after that. A refused submission hands them back at once.
    pub fn after(mut self, readiness: Readiness) -> Self {
        self.options.readiness = Some(readiness);
        self
    }

    /// Sets the deadline, from the submission, in place of the configured one.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Times the wait for gen apart from the transfer. Gen has `timeout`, from the submission, to ask
    /// on all its ranks. The send's own [timeout](Self::with_timeout) starts only then.
    ///
    /// A send with [receivers](Self::with_receivers) waits so until all have asked or declined.
    /// The end of its last [hold](crate::Transceiver::hold) also starts its own timeout.
    pub fn with_ask_timeout(mut self, timeout: Duration) -> Self {
        self.options.ask_timeout = Some(timeout);
        self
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
    pub(super) id: RequestId,
    pub(super) ticket: Ticket,
    pub(super) lease: Lease,
    pub(super) prefix: bool,
    pub(crate) options: RequestOptions,
}

impl ReceiveRequest {
    /// A receive of the ticket's request into the lease's blocks, which must be for as many tokens
    /// as ctx sends.
    pub fn new(ticket: Ticket, lease: Lease) -> Self {
        Self { id: ticket.id(), ticket, lease, prefix: false, options: RequestOptions::default() }
    }

    /// Gives the receive an id of gen's choosing, in place of the ticket's. Two ctx instances may then
    /// use the same id, and one ticket may have several receives. All ranks must choose the same.
    pub fn with_id(self, id: RequestId) -> Self {
        Self { id, ..self }
    }

    /// Lets the lease be for fewer tokens than ctx sends, and takes the first that many. Recurrent
    /// state has no prefix, so a lease that wants any fails as
    /// [`Incompatible`](crate::Cause::Incompatible) unless the lengths are equal.
    pub fn prefix(self) -> Self {
        Self { prefix: true, ..self }
    }

    /// Writes nothing until earlier work on the blocks has finished. If the request fails first, its
    /// blocks still come back only after that. A refused submission hands them back at once.
    pub fn after(mut self, readiness: Readiness) -> Self {
        self.options.readiness = Some(readiness);
        self
    }

    /// Sets the deadline, from the submission, in place of the configured one.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }
}
