//! What each open request waits for, and how each link moves its bytes.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::{Backend, RequestId, Side};

/// The bytes that one request exchanged with one rank of the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Shipment {
    /// The other rank's number in its team.
    pub rank: u32,
    /// What moved them.
    pub backend: Backend,
    /// How many there were.
    pub bytes: u64,
}

/// An open request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RequestStatus {
    /// Its id.
    pub id: RequestId,
    /// Which end of it this rank is.
    pub side: Side,
    /// The time since its submission.
    pub age: Duration,
    /// What it waits for, in words.
    pub waits_for: String,
}

/// A link to one rank of the other side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LinkStatus {
    /// Which end of it this rank is.
    pub side: Side,
    /// The peer's socket address.
    pub address: String,
    /// The peer's number in its team.
    pub rank: u32,
    /// `None` if the two ranks have no bytes to exchange.
    pub backend: Option<Backend>,
    /// What the back end runs on, in words.
    pub transport: String,
    /// Why no earlier back end was chosen, in words.
    pub why: String,
}

/// A transceiver at one moment. It prints as a readable dump.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Why it takes no more requests, if it does not.
    pub stopped: Option<String>,
    /// Its open requests, oldest first.
    pub requests: Vec<RequestStatus>,
    /// Its links, oldest first.
    pub links: Vec<LinkStatus>,
    /// The group and number of each block in quarantine. An engine must not reuse these.
    pub quarantined: Vec<(u32, u32)>,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, links, blocks) = (self.requests.len(), self.links.len(), self.quarantined.len());
        writeln!(f, "{open} open requests, {links} links, {blocks} quarantined blocks")?;
        if let Some(reason) = &self.stopped {
            writeln!(f, "stopped: {reason}")?;
        }
        for RequestStatus { id, side, age, waits_for } in &self.requests {
            let kind = if *side == Side::Ctx { "send" } else { "receive" };
            writeln!(f, "{kind} {id}, open for {age:.1?}, waits for {waits_for}")?;
        }
        for LinkStatus { side, address, rank, backend, transport, why } in &self.links {
            let peer = if *side == Side::Ctx { "gen" } else { "ctx" };
            write!(f, "link to {peer} rank {rank} at {address}: ")?;
            match backend {
                Some(backend) => writeln!(f, "{backend} over {transport} ({why})")?,
                None => writeln!(f, "{why}")?,
            }
        }
        Ok(())
    }
}
