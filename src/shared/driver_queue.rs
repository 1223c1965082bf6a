//! What the driver is told to do, and what it reports back.

use std::time::Instant;

use super::InFlight;
use crate::Cause;
use crate::observe::{LinkStatus, Shipment};
use crate::proto::{Attempt, Flow, FlowSpec, Input, Output, Timer};

/// For the driver, in order.
#[derive(Debug)]
pub enum DriverCommand {
    /// An output about links, flows or a timer's end.
    Core(Output<InFlight>),
    Arm(Timer, Instant),
    /// Opens a flow whose deadline is not that of its request's timer.
    OpenUntil(Flow, FlowSpec, Option<Instant>),
    /// A receive or a hold is over, and needs its links no more.
    Ended {
        attempt: Attempt,
        failed: bool,
    },
    /// A receive from the team at this address is about to be submitted.
    #[cfg(feature = "bindings")]
    Expect(std::sync::Arc<str>),
    /// Close every link and end the thread, once no request is open.
    Exit,
    /// Let a timer expire now, if it is armed.
    #[cfg(feature = "internals")]
    Ring(Timer),
}

/// From the driver, in order.
#[derive(Debug)]
pub enum DriverEvent {
    Input(Input),
    Moved(Attempt, Shipment),
    LinkUp(u64, LinkStatus),
    Closed(u64, Cause),
    /// A back end could not be set up for a link, for a reason that an operator should know.
    PassedOver(crate::Backend),
}
