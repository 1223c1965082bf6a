//! Everything that goes over a socket. The order of variants and fields is the wire format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Purpose;
use crate::Error;
use crate::bounded::at_most;
use crate::error::{error, on_wire};
use crate::layout::{HeadRoute, Layout};
use crate::limits::{MAX_LEGS, MAX_TEAM};
use crate::proto::{Attempt, Decline, RankId, ToCtx, ToGen};

/// Names a chunk on its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    /// Gen's attempt.
    pub attempt: Attempt,
    /// Counts the flow's chunks from 0.
    pub index: u64,
}

const RANKS: usize = MAX_TEAM as usize;

/// One rank of a team.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub layout: Arc<Layout>,
}

/// One side's conditions for a back end.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Terms {
    /// What the back end needs to reach this side.
    pub connect_info: Vec<u8>,
    /// Checksums are on if either side wants them.
    pub checksums: bool,
    /// The chunk size is the larger preference, but no more than either limit.
    pub preferred_chunk: u32,
    pub largest_chunk: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Frame {
    /// The dialler's first frame. It and `Bye` are the same in every version.
    Hello {
        magic: [u8; 4],
        oldest: u16,
        newest: u16,
        purpose: Purpose,
        nonce: [u8; 32],
    },
    /// The sender's last frame, and why.
    Bye(#[serde(with = "on_wire")] Error),
    Challenge {
        version: u16,
        nonce: [u8; 32],
    },
    Proof([u8; 32]),
    /// Who the listener is, in a link. Who the dialler is, in the built-in all-gather.
    Welcome(RankId),
    Ping,
    Pong,
    Discover,
    Directory(#[serde(deserialize_with = "at_most::<RANKS, _, _, _>")] Arc<Vec<Member>>),
    /// What gen takes from this ctx rank. With no head routes, the link needs no back end.
    Bind {
        rank: u32,
        layout: Arc<Layout>,
        #[serde(deserialize_with = "at_most::<MAX_LEGS, _, _, _>")]
        routes: Vec<HeadRoute>,
    },
    Propose {
        backend: String,
        terms: Terms,
    },
    Accept(Terms),
    Reject(#[serde(with = "on_wire")] Error),
    /// Gen takes the back end last accepted, and says why it took no earlier one.
    Commit {
        why: String,
    },
    ToCtx(ToCtx),
    ToGen(ToGen),
    /// That many raw bytes follow.
    Chunk {
        label: Label,
        bytes: u64,
    },
    /// The built-in all-gather: one rank's value to rank 0, or every rank's from it.
    Gather(#[serde(deserialize_with = "at_most::<RANKS, _, _, _>")] Vec<Vec<u8>>),
    /// Just before Welcome, from a ctx that names its model. Since version 2.
    Model(String),
    /// Ctx asks gen to close the link if it is idle. This and the next two are since version 2.
    Vacate,
    /// Gen's answer, if it is not.
    InUse,
    /// The link that was in use has become idle.
    Unused,
    /// On a mapped link, how long ctx's send has left, so that gen does not start a copy which
    /// would be revoked. It is advice. Since version 2.
    Deadline {
        attempt: Attempt,
        millis: u32,
    },
    /// Gen asks for test bytes over the back end last accepted. Since version 2.
    Prove,
    /// A chunk whose bytes come over the data sockets. This and the next two are since version 2.
    SlicedChunk {
        label: Label,
        bytes: u64,
    },
    /// On a data socket: gen says which one it is, of which link. Ctx says the same to take it.
    Join {
        token: u64,
        index: u32,
    },
    /// Whether gen has joined all its data sockets, or has given up.
    Joined(bool),
}

impl Frame {
    /// The error that the frame carries, if its kind has one.
    pub fn reason_mut(&mut self) -> Option<&mut Error> {
        match self {
            Self::Bye(reason)
            | Self::Reject(reason)
            | Self::ToGen(ToGen::Revoke { reason, .. })
            | Self::ToCtx(
                ToCtx::Withdraw { reason, .. } | ToCtx::Decline(Decline { reason, .. }),
            ) => Some(reason),
            _ => None,
        }
    }

    /// The error for a frame that has no place where it came.
    pub fn out_of_turn(self, expected: &str) -> Error {
        match self {
            Self::Bye(reason) => reason.at(crate::Origin::Peer),
            _ => error!(Protocol, "a frame out of turn; expected {expected}"),
        }
    }
}
