//! What the router and its ranks say to each other. Every call gets one reply.

use std::time::Duration;

use kvferry::{RequestId, Ticket};
use serde::{Deserialize, Serialize};

use super::content::Content;
use super::fleet::RankSpec;

/// Numbers a run's requests. Unlike an id, it is never reused, and it decides the bytes.
pub type Serial = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Make the pool, which lasts as long as the process.
    Start(Box<RankSpec>),
    /// Rank 0 opens a rendezvous, and replies with its address.
    Host,
    /// Start a transceiver, and reply with its address.
    Join { rendezvous: String, listen: String, independent: bool },
    /// One turn of an engine's loop: carry out the orders, then poll once.
    Step { orders: Vec<Order>, prepare: Vec<RequestId> },
    /// Shut the transceiver down, whatever is in flight.
    Leave,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Issue(Serial, RequestId),
    /// With the number of receivers to wait for, if it is to outlive its receives.
    Send(Submission<SendStyle>, Option<u32>),
    Receive(Submission<ReceiveStyle>, Ticket),
    /// On one rank, or on all.
    Hold {
        serial: Serial,
        ticket: Ticket,
        id: RequestId,
        rank: Option<u32>,
    },
    Release(Serial),
    /// On one rank, or on all.
    Decline {
        ticket: Ticket,
        id: RequestId,
        rank: Option<u32>,
    },
    Reject(Serial, RequestId),
    /// The router has given the request up.
    Abort(Serial),
}

/// One side of a request.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Submission<Style> {
    pub serial: Serial,
    pub id: RequestId,
    pub content: Content,
    pub timeout: Duration,
    pub style: Style,
    /// Its lease carries an owner.
    pub owned: bool,
    /// It is its pair's first after a lull.
    pub ends_lull: bool,
    pub mishap: Option<Mishap>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SendStyle {
    Whole,
    /// Behind a readiness event that fires in the next step.
    Gated,
    ByLayer,
    ByToken,
    /// By token, with a table that grows by the blocks of each piece.
    Growing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReceiveStyle {
    Polled,
    Gated,
    /// Polled, after a bounded wait that makes a team vote in the background.
    Watched,
    Sync,
    Awaited,
}

/// What one rank does wrong with a request, so many steps after its order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Mishap {
    pub fault: Fault,
    pub rank: u32,
    pub steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Kill,
    Restart,
    ShortStop,
    LongStop,
    Cancel,
    DroppedHandle,
    FailedReadiness,
    LateRank,
    ShortDeadline,
    Decline,
    Reject,
    StaleTicket,
    ReleasedHold,
    Surge,
}

/// A part of the lifecycle that a run counts each time it works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Feature {
    IndependentCtx,
    IndependentGen,
    ScheduledTicket,
    ChosenId,
    Prefix,
    GrowingStream,
    HoldReceived,
    HoldPastDeadline,
    HoldReleased,
    HoldDeclined,
    HolderKilled,
    FurtherReceiver,
    Retry,
    RepeatedDecline,
    DeclineDuringReceive,
    Owner,
    IdleExpiry,
    Overload,
    ReleaseCtx,
    ReleaseGen,
}

impl Fault {
    pub fn strikes_a_process(self) -> bool {
        matches!(self, Self::Kill | Self::Restart | Self::ShortStop | Self::LongStop)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Completed,
    Failed {
        cause: String,
        text: String,
        refused: bool,
    },
    /// The request has ended with no handle to say how.
    Unseen,
}

/// A rank's account of its pool and tables.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Balance {
    /// Requests that the rank still waits for.
    pub open: u64,
    /// Released blocks under watch, holds, owners, and whatever the library says that it still has.
    pub pending: u64,
    pub held: u64,
}

/// The first release leaves some fields out.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub address: Option<String>,
    pub instance: u64,
    /// Why a join or a shutdown failed, or why the transceiver has stopped.
    pub error: Option<String>,
    pub tickets: Vec<(Serial, Ticket)>,
    /// Prepared ids, and whether gen has asked for each or withdrawn it.
    pub heard: Vec<(RequestId, bool)>,
    pub ended: Vec<(Serial, Outcome)>,
    /// Receives that ended a lull, and found no link.
    pub redials: Vec<Serial>,
    pub faults: Vec<Fault>,
    /// The bytes of completed receives, by back end.
    pub moved: Vec<(String, u64)>,
    pub wrong: Vec<(u64, String)>,
    pub violations: Vec<String>,
    pub quarantined: u64,
    /// Owners that found their blocks free when they were dropped.
    pub owners: u64,
    pub balance: Balance,
    /// The status dump, while a request is long overdue.
    pub overdue: Option<String>,
}
