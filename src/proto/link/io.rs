//! What goes into the link core and what comes out.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::layout::{HeadRoute, Layout};
use crate::proto::{Attempt, Decline, Input};
use crate::wire::{Frame, Terms};
use crate::{Backend, Cause, Error, Result};

/// A connection's number. It becomes [`Link::id`](crate::proto::Link::id) once the link is bound.
pub type LinkId = u64;

/// The peer's rank and layout, and the head routes between it and this rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub rank: u32,
    pub layout: Arc<Layout>,
    pub routes: Vec<HeadRoute>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LinkInput {
    /// The request core's [`Output::Locate`](crate::proto::Output::Locate).
    Locate {
        attempt: Attempt,
        address: Arc<str>,
    },
    /// The request core's [`Output::Decline`](crate::proto::Output::Decline).
    Decline {
        address: Arc<str>,
        decline: Decline,
    },
    /// Answers [`LinkOutput::Resolve`] with the name's addresses, or with why it has none.
    Resolved {
        lookup: u64,
        result: Result<Vec<SocketAddr>>,
    },
    Handshake(LinkId, HandshakeEvent),
    /// The connection broke or timed out, its back end failed, or the request core severed it.
    Close(LinkId, Error),
    /// A receive or a hold is over, and the request core has put out its last frame.
    Ended {
        attempt: Attempt,
        failed: bool,
    },
    /// A heartbeat period has passed.
    Tick,
    /// A connection could not be made or accepted for want of descriptors or memory.
    Shortage,
    /// The rank shuts down, and accepts no more connections.
    Stop,
}

impl LinkInput {
    /// Whether this rank has run out of something that idle links may hold.
    pub(super) fn is_shortage(&self) -> bool {
        use HandshakeEvent::{Attached, Prepared};
        match self {
            Self::Handshake(_, Prepared(Err(why)) | Attached(Err(why))) => {
                why.cause() == Cause::Busy
            }
            other => matches!(other, Self::Shortage),
        }
    }
}

/// Something that has happened on one connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HandshakeEvent {
    /// The greeting is complete: the peer knows the secret, and speaks this wire version.
    Greeted { version: u16 },
    /// Any frame after the greeting, but a heartbeat or a chunk.
    Frame(Frame),
    /// Answers [`LinkOutput::Prepare`] with this end's terms.
    Prepared(Result<Terms>),
    /// Answers [`LinkOutput::Attach`] with whether the link is streamed.
    Attached(Result<bool>),
    /// Answers it instead for a streamed link whose path is not its socket, since wire version 2.
    /// These terms replace the prepared ones.
    Unproven(Terms),
    /// Answers [`LinkOutput::Prove`], on gen.
    Proved(Result<()>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LinkOutput {
    /// Look up a `host:port`.
    Resolve {
        lookup: u64,
        name: Arc<str>,
    },
    /// Connect and greet. A failure is a [`LinkInput::Close`] with `peer_lost` or `busy`.
    Connect(LinkId, SocketAddr),
    Send(LinkId, Frame),
    /// Make this end's half of a back end, in place of any earlier one.
    Prepare(LinkId, Backend),
    /// Join the prepared half to the peer's. Gen passes the layout of the pool that it may map.
    Attach {
        link: LinkId,
        theirs: Terms,
        source: Option<Arc<Layout>>,
    },
    /// Ctx sends test bytes over the attached path, and gen checks them.
    Prove(LinkId),
    /// The link is bound: give it to the mover, with its attached back end unless it has no routes.
    Open {
        link: LinkId,
        binding: Binding,
        why: String,
    },
    /// Close the connection after the frames already sent. No later output names it.
    Close(LinkId, Closure),
    /// For the request core.
    Deliver(Input),
}

/// How a connection ended.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Closure {
    /// What this rank's requests and logs say. It names the peer.
    pub error: Error,
    /// What the metrics count. A peer that shuts down is lost to a request, but is no fault.
    pub counted_as: Cause,
    /// Whether the peer had proved the secret.
    pub greeted: bool,
}

pub(super) type LinkOutputs = VecDeque<LinkOutput>;
