//! The protocol core: every decision about a request, and nothing else.
//!
//! It has no I/O, clock, lock, `unsafe` or `Drop`. The driver and the models both call
//! [`Core::submit`] and [`Core::step`] and carry out the [`Output`]s in order. The core is generic
//! over the lease `R` that it holds and puts no bound on it, so it cannot copy one.
//!
//! In comments, R and a number cite a rule of PROTOCOL.md.
#![forbid(unsafe_code)]

mod closing;
mod history;
mod io;
pub mod link;
mod message;
mod ops;
mod parked;
mod receive;
mod send;
mod session;
mod table;
#[cfg(test)]
mod tests;
mod ticket;
mod vote;

pub use io::{CtxTeam, Effect, Finished, Flow, FlowSpec, Input, Output, Submission, Timer};
pub use message::{
    Ask, Attempt, Aux, Decline, Link, Offer, Part, RankId, RequestId, Side, Tables, ToCtx, ToGen,
    Want,
};
pub use parked::Interest;
pub use session::{Progress, Stage};
pub use table::{Core, CoreConfig};
pub use ticket::{Ticket, TicketEpoch};
pub use vote::{Ballot, Call, Patience, Stance, Vote};

pub use crate::limits::{MAX_AUX_BYTES, MAX_PARTS, MAX_TEAM};
