//! The transceiver, and the typestate handles of its requests.

mod handle;
#[cfg(doctest)]
mod misuse;
mod outcome;
mod poll;
mod request;
mod streaming;
mod transceiver;

pub use handle::{ReceiveFuture, Receiving, SendFuture, Sending};
pub use outcome::{Failed, Received, Sent, State};
pub use poll::{Prepared, Report, Wait};
pub use request::{ReceiveRequest, SendRequest};
pub use streaming::Streaming;
pub use transceiver::Transceiver;
