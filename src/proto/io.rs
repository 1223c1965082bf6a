//! What goes into the core and what comes out.

use std::sync::Arc;

use super::{
    Attempt, Aux, Ballot, Decline, Link, Part, RequestId, Side, Tables, Ticket, ToCtx, ToGen, Want,
};
use crate::Error;

/// A new request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Submission {
    /// Nothing is offered until an [`Input::Ready`].
    Send { id: RequestId, tokens: u32, tables: Arc<Tables> },
    /// Nothing is asked for until an [`Input::Writable`].
    Receive { ticket: Ticket, want: Arc<Want>, tables: Arc<Tables> },
}

impl Submission {
    pub fn key(&self) -> (Side, RequestId) {
        match self {
            Self::Send { id, .. } => (Side::Ctx, *id),
            Self::Receive { ticket, .. } => (Side::Gen, ticket.id),
        }
    }
}

/// The bytes that one local request exchanges over one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    pub attempt: Attempt,
    pub link: Link,
}

/// What a back end needs to know about a flow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FlowSpec {
    /// Gen's attempt, which labels the flow's chunks.
    pub label: Attempt,
    pub want: Arc<Want>,
    /// This rank's blocks.
    pub tables: Arc<Tables>,
}

/// A ctx team that this rank has reached.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CtxTeam {
    pub instance: u64,
    /// The wire version of its links. A team's ranks run one release.
    pub version: u16,
    /// A ready link to each rank, in rank order.
    pub links: Vec<Link>,
}

#[cfg(any(test, feature = "internals"))]
impl From<Vec<Link>> for CtxTeam {
    fn from(links: Vec<Link>) -> Self {
        Self { instance: 0, version: 2, links }
    }
}

/// The core names timers; the driver knows their lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Timer {
    Deadline(Attempt),
    /// How long a failed request waits for its operations before its blocks are quarantined.
    Drain(Attempt),
    /// How long a decline is kept for a send that has not come.
    Forget(RequestId, Link),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// The producer has finished writing a part of a send.
    Ready {
        attempt: Attempt,
        part: Part,
        aux: Option<Arc<Aux>>,
    },
    /// Earlier work on a receive's blocks has finished.
    Writable(Attempt),
    /// Answers [`Output::Locate`] with the team that it found.
    Located {
        attempt: Attempt,
        team: CtxTeam,
    },
    /// A cancel, a failed readiness event, or a failed [`Output::Locate`].
    Fail {
        attempt: Attempt,
        error: Error,
    },
    /// The request's handle was dropped.
    Abandon(Attempt),
    /// Ctx turns down a request that it has not submitted.
    Reject(RequestId),
    /// Gen turns down a ticket that it has not submitted.
    Decline(Ticket),
    FromGen(Link, ToCtx),
    FromCtx(Link, ToGen),
    /// Nothing more will come from or go to this link.
    LinkDown(Link, Error),
    /// Operation `index` of a flow touches the pool no more. Success carries its digest.
    Ended {
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
    },
    Expired(Timer),
    /// One all-gather's result: each rank's [`Core::ballot`](super::Core::ballot), in rank order.
    Tally(Vec<Ballot>),
    /// Shutdown, or the loss of a rank. All requests fail without a vote; none is admitted (R24).
    Stop(Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output<R> {
    /// Find the ctx team at this address.
    Locate {
        attempt: Attempt,
        address: Arc<str>,
    },
    /// Tell every rank of the ctx team at this address, if it can be reached.
    Decline {
        address: Arc<str>,
        decline: Decline,
    },
    ToCtx(Link, ToCtx),
    ToGen(Link, ToGen),
    /// A flow begins. It lasts until its [`Part::ALL`] operation ends, or until it is halted.
    Open(Flow, FlowSpec),
    /// Start a flow's next operation: copy on gen; push or checksum on ctx. A flow's operations
    /// are numbered from 0, and end once each and in order.
    Start {
        flow: Flow,
        part: Part,
        peer_tables: Option<Arc<Tables>>,
    },
    /// End a flow's operations as soon as they can be shown to have stopped. A flow whose
    /// last operation failed is halted although it is over.
    Halt(Flow),
    /// Start a timer, or start it afresh.
    Arm(Timer),
    /// Stop a timer, unless it has fired.
    Disarm(Timer),
    /// A request's one final state.
    Finished(Finished<R>),
    /// A lease that nobody waits for is safe to reuse.
    Release(R),
    /// The peer broke the protocol. Close the link and report [`Input::LinkDown`].
    Sever(Link, Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finished<R> {
    pub attempt: Attempt,
    pub side: Side,
    pub id: RequestId,
    /// A completed receive's aux data, or why the request failed.
    pub result: Result<Option<Arc<Aux>>, Error>,
    /// Absent if the lease is in quarantine, or was released when the handle was dropped.
    pub lease: Option<R>,
}

/// What an input did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    Applied,
    /// It came too late, and changed nothing (R20).
    Stale,
    /// No correct peer sends it. The only output is [`Output::Sever`] (R3).
    Violation,
}

pub(super) type Outputs<R> = Vec<Output<R>>;

pub(super) fn violation<R>(link: Link, what: &'static str, out: &mut Outputs<R>) -> Effect {
    out.push(Output::Sever(link, Error::new(crate::Cause::Protocol, what)));
    Effect::Violation
}
