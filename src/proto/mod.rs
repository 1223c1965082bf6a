//! The protocol core: every decision, and nothing else.
//!
//! It has no I/O, clock, lock, `unsafe` or `Drop`. The product and the models both feed it inputs
//! and carry out its [`Output`]s in order. It is generic over the lease `R` that it holds and puts
//! no bound on it, so it cannot copy one.
//!
//! - [`Core`] is the table of requests and holds. A `session` is one open request, whose
//!   states are types in `receive`, `send` and `closing`.
//! - [`Endpoint`] wraps it with what callers see: [`Outcomes`], polls, and the `rounds` in which a
//!   team votes.
//! - [`link`] sets links up and closes them, and [`schedule`] orders the flows that share a path.
//!
//! In comments, R and a number cite a rule of PROTOCOL.md.
#![forbid(unsafe_code)]

mod attempt_map;
mod busy;
mod closing;
mod endpoint;
mod history;
mod io;
pub mod link;
mod message;
mod ops;
mod outcomes;
mod parked;
mod receive;
mod rounds;
pub mod schedule;
mod send;
mod session;
mod table;
#[cfg(test)]
mod tests;
mod ticket;
mod updates;
mod vote;

pub use attempt_map::AttemptMap;
pub use endpoint::{Call, Endpoint};
pub use io::{
    CtxTeam, Direction, Effect, Finished, Flow, FlowDeadline, FlowSpec, Input, Operation, Output,
    RequestResult, Submission, Timer,
};
pub use message::{
    Ask, Attempt, Aux, Decline, Link, Offer, Part, RankId, ReceiveName, RequestId, Seal, Side,
    TableUpdate, Tables, ToCtx, ToGen, Want, some_tables,
};
pub use outcomes::{Outcomes, PollReport, Reported};
pub use parked::{Interest, ParkingKey};
pub use rounds::{Collective, Entry, Intent, Interests, awaited_teammate};
pub use session::{Progress, Stage};
pub use table::{Core, CoreConfig};
pub use ticket::{Ticket, TicketEpoch};
#[cfg(feature = "internals")]
pub use vote::ended_by;
pub use vote::{Ballot, Content, Patience, SendName, Stance, Vote};

pub use crate::limits::{MAX_AUX_BYTES, MAX_PARTS, MAX_TEAM};
