//! The transceiver, and the typestate handles of its requests.

mod handle;
mod hold;
#[cfg(doctest)]
mod misuse;
mod outcome;
mod poll;
mod request;
mod streaming;
mod submit;
#[cfg(all(test, not(kvferry_loom)))]
mod tests;
mod transceiver;

pub use handle::{ReceiveFuture, Receiving, SendFuture, Sending};
pub use hold::Hold;
pub use outcome::{Failed, Received, Sent, State};
pub use poll::{Prepared, Report, Wait};
pub use request::{ReceiveRequest, SendRequest};
pub use streaming::Streaming;
pub use transceiver::Transceiver;
