//! What the shared state and the driver pass to each other.

use std::sync::Arc;
use std::time::Instant;

use crate::observe::{LinkStatus, Shipment};
use crate::pool::BlockSet;
use crate::proto::{Attempt, Input, Output, Timer};
use crate::{Cause, Readiness};

/// Blocks that the core holds. Only the core's own outputs give them back: one that is merely
/// dropped may still be under a copy, so it keeps its blocks and their memory for good.
#[derive(Debug)]
pub struct InFlight(pub(super) Option<Arc<BlockSet>>);

impl InFlight {
    pub(super) fn into_quiet(mut self) -> Option<Arc<BlockSet>> {
        self.0.take()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        std::mem::forget(self.0.take());
    }
}

/// For the driver, in order.
#[derive(Debug)]
pub enum DriverCommand {
    /// Any output but those that the shared state handles: `Arm`, `Finished` and `Release`.
    Core(Output<InFlight>),
    Arm(Timer, Instant),
    /// Apply the input after this event, and after the attempt's earlier ones.
    Gate(Attempt, Option<Readiness>, Input),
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
}
