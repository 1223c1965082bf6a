//! Requests in their final states, COMPLETED and TRANS_ERROR.

use std::fmt;
use std::time::Duration;

use crate::{Aux, Error, Filled, RequestId, Shipment};

/// The states of a request, by the names that TensorRT-LLM gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// Not submitted: a [`SendRequest`](crate::SendRequest) or a
    /// [`ReceiveRequest`](crate::ReceiveRequest).
    Init,
    /// Submitted, and kvferry holds its blocks.
    InProgress,
    /// Every byte has landed on every rank: [`Sent`] or [`Received`].
    Completed,
    /// [`Failed`].
    TransError,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Init => "INIT",
            Self::InProgress => "IN_PROGRESS",
            Self::Completed => "COMPLETED",
            Self::TransError => "TRANS_ERROR",
        })
    }
}

/// A completed receive: the only way to get at the blocks' new contents.
#[derive(Debug)]
pub struct Received {
    pub(super) id: RequestId,
    pub(super) blocks: Filled,
    pub(super) aux: Aux,
    pub(super) shipments: Vec<Shipment>,
    pub(super) duration: Duration,
}

impl Received {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The blocks, with valid data.
    pub fn blocks(&self) -> &Filled {
        &self.blocks
    }

    /// Keeps the blocks alone.
    pub fn into_blocks(self) -> Filled {
        self.blocks
    }

    /// What ctx sent along. Empty if it sent nothing.
    pub fn aux(&self) -> &Aux {
        &self.aux
    }

    /// What came from each ctx rank that gave bytes.
    pub fn shipments(&self) -> &[Shipment] {
        &self.shipments
    }

    /// The time from its submission to its final state.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

/// A completed send: every gen rank has said that its bytes have landed.
#[derive(Debug)]
pub struct Sent {
    pub(super) id: RequestId,
    pub(super) blocks: Filled,
    pub(super) shipments: Vec<Shipment>,
    pub(super) duration: Duration,
}

impl Sent {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The blocks, as they were sent.
    pub fn blocks(&self) -> &Filled {
        &self.blocks
    }

    /// Keeps the blocks. Dropping the send instead frees them.
    pub fn into_blocks(self) -> Filled {
        self.blocks
    }

    /// What went to each gen rank that took bytes.
    pub fn shipments(&self) -> &[Shipment] {
        &self.shipments
    }

    /// The time from its submission to its final state.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

/// A request that was refused or has failed, with its blocks: a [`Lease`](crate::Lease) for a
/// receive, whose contents are garbage, or [`Filled`] for a send. Dropping it frees them.
#[derive(Debug, thiserror::Error)]
#[error("request {id} failed: {error}")]
pub struct Failed<B> {
    pub(super) id: RequestId,
    pub(super) error: Error,
    pub(super) blocks: Option<B>,
    pub(super) duration: Duration,
}

impl<B> Failed<B> {
    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Why it failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The time from its submission to its final state. Zero for a refusal.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Whether a copy, or the work behind a readiness event, could not be shown to have stopped. The
    /// pool then holds the blocks until it has. An engine that allocates them must not reuse them
    /// until their [owner](crate::Lease::with_owner) is dropped, or a poll lists the request as
    /// [released](crate::Report::released).
    pub fn is_quarantined(&self) -> bool {
        self.blocks.is_none()
    }

    /// The blocks, safe to reuse, unless they are in quarantine.
    pub fn into_blocks(self) -> Option<B> {
        self.blocks
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
