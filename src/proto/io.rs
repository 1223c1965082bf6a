//! What goes into the core and what comes out.

use std::sync::Arc;

use super::{
    Attempt, Aux, Ballot, Decline, Link, ParkingKey, Part, RequestId, Side, Tables, Ticket, ToCtx,
    ToGen, Want,
};
use crate::Error;

/// A new request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Submission {
    pub id: RequestId,
    /// This rank's blocks.
    pub tables: Arc<Tables>,
    /// It comes with a readiness event, as if [`Input::Await`] followed at once.
    pub awaits: bool,
    pub direction: Direction,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Nothing is offered until an [`Input::Ready`]. With `receivers`, it outlives receives.
    /// With `restarts_deadline`, its deadline starts again once all its askers are in.
    Send { tokens: u32, receivers: Option<u32>, restarts_deadline: bool },
    /// Nothing is asked for until an [`Input::Writable`].
    Receive { ticket: Ticket, want: Arc<Want>, prefix: bool },
}

impl Submission {
    /// A send that its first receive ends.
    #[cfg(any(test, feature = "internals"))]
    pub fn send(id: RequestId, tokens: u32, tables: Arc<Tables>) -> Self {
        let direction = Direction::Send { tokens, receivers: None, restarts_deadline: false };
        Self { id, tables, awaits: false, direction }
    }

    /// A receive of a whole send, under the ticket's id.
    #[cfg(any(test, feature = "internals"))]
    pub fn receive(ticket: Ticket, want: Arc<Want>, tables: Arc<Tables>) -> Self {
        let id = ticket.id;
        let direction = Direction::Receive { ticket, want, prefix: false };
        Self { id, tables, awaits: false, direction }
    }

    pub fn side(&self) -> Side {
        match self.direction {
            Direction::Send { .. } => Side::Ctx,
            Direction::Receive { .. } => Side::Gen,
        }
    }
}

/// The bytes that one receive takes over one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    /// This rank's request.
    pub attempt: Attempt,
    pub link: Link,
    /// Gen's attempt, which labels the flow's chunks. One send may serve a link several times.
    pub label: Attempt,
}

impl Flow {
    /// A flow as gen names it.
    pub fn of_receive(attempt: Attempt, link: Link) -> Self {
        Self { attempt, link, label: attempt }
    }
}

/// What a back end needs to know about a flow.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FlowSpec {
    pub want: Arc<Want>,
    /// This rank's blocks.
    pub tables: Arc<Tables>,
}

/// By when a flow that opens now must end, as far as shedding is concerned (R47).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowDeadline {
    /// When its request's timer expires.
    Timer,
    /// A transfer timeout from now, since its send's timer starts again with the last ask or when
    /// the last hold goes.
    WholeTimeout,
    /// Its send waits for more askers, and nobody knows when they will come.
    Unknown,
}

/// One part of a flow, for a back end to move.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    pub part: Part,
    /// The send's length, which exceeds the want's in a receive of a prefix.
    pub send_tokens: u32,
    /// Ctx's tables, if this end needs them and they are new to the flow.
    pub source: Option<Arc<Tables>>,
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
    /// A request's transfer timeout.
    Deadline(Attempt),
    /// How long a failed request waits for its operations before its blocks are quarantined.
    Drain(Attempt),
    /// How long a decline is kept for a send that has not come.
    Forget(ParkingKey),
    /// How long a hold may last on gen, and how long holds may keep a send on ctx.
    HoldLimit(Attempt),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// The caller's work on a request's blocks goes on until a readiness event fires.
    Await(Attempt),
    /// One awaited event has fired, well or not.
    Fired(Attempt),
    /// A send has gained blocks. These tables replace its own, and keep every block of those.
    AddBlocks {
        attempt: Attempt,
        tables: Arc<Tables>,
    },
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
    /// Gen says that its receive of this id will not take the ticket.
    Decline(Ticket, RequestId),
    /// Gen ends one of its holds.
    EndHold(Attempt),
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
    Start(Flow, Operation),
    /// End a flow's operations as soon as they can be shown to have stopped. A flow whose
    /// last operation failed is halted although it is over.
    Halt(Flow),
    /// Start a timer, or start it afresh.
    Arm(Timer),
    /// Stop a timer, unless it has fired.
    Disarm(Timer),
    /// A request's one final state.
    Finished(Finished<R>),
    /// A lease that no handle will get is safe to reuse.
    Release(Attempt, R),
    /// One of gen's holds is over. It has an error unless this rank ended it.
    HoldEnded(Attempt, Option<Error>),
    /// Something about a request that is legal, and probably a mistake.
    Warn(Attempt, &'static str),
    /// Neither a handle nor a poll can name the request again. Only an
    /// [`Endpoint`](super::Endpoint) says this.
    Forgotten(Attempt),
    /// The peer broke the protocol. Close the link and report [`Input::LinkDown`].
    Sever(Link, Error),
}

/// A completed receive's aux data, or why the request failed.
pub type RequestResult = Result<Option<Arc<Aux>>, Error>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finished<R> {
    pub attempt: Attempt,
    pub side: Side,
    pub id: RequestId,
    pub result: RequestResult,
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

impl Effect {
    pub(super) fn applied_if(changed: bool) -> Self {
        if changed { Self::Applied } else { Self::Stale }
    }
}

pub(super) type Outputs<R> = Vec<Output<R>>;

pub(super) fn violation<R>(link: Link, what: &'static str, out: &mut Outputs<R>) -> Effect {
    out.push(Output::Sever(link, Error::new(crate::Cause::Protocol, what)));
    Effect::Violation
}
