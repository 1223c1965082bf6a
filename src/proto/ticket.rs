//! What a router carries from ctx to gen.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::RequestId;
use crate::Error;
use crate::error::{error, printable};

/// When, and by whom, a ticket was issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TicketEpoch {
    pub instance: u64,
    /// How many sends the team had ended, or [`UNSTAMPED`](Self::UNSTAMPED).
    pub stamp: u64,
}

impl TicketEpoch {
    /// The stamp of a ticket for an id that is never reused. Release 0.1 reads it as a stamp that
    /// is never out of date, so these tickets work with its peers too.
    pub const UNSTAMPED: u64 = u64::MAX;
}

/// Tells gen where to find one request. It prints and parses as one short word, and serialises
/// as that string.
///
/// A ticket that ctx issued names the first send of its id to end afterwards, so it can never
/// fetch a later request that reuses the id, or one on a restarted instance.
///
/// ```
/// let ticket: kvferry::Ticket = "127.0.0.1:7000/42".parse()?;
/// assert_eq!((ticket.address(), ticket.id()), ("127.0.0.1:7000", 42));
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Ticket {
    pub(crate) address: Arc<str>,
    pub(crate) id: RequestId,
    pub(crate) epoch: Option<TicketEpoch>,
}

impl Ticket {
    /// A ticket made without ctx's help, from the `host:port` of any rank of its team.
    ///
    /// It names whichever send has that id, so the id must not be reused for other content.
    pub fn new(address: &str, id: RequestId) -> Self {
        Self { address: address.into(), id, epoch: None }
    }

    /// A ticket made with no transceiver, from a ctx team's [address](crate::Transceiver::address)
    /// and [instance](crate::Transceiver::instance), for an id that the instance never reuses.
    ///
    /// A receive waits if the send has not begun. It fails at once if the send has ended or ctx has
    /// restarted.
    pub fn for_instance(address: &str, instance: u64, id: RequestId) -> Self {
        let epoch = TicketEpoch { instance, stamp: TicketEpoch::UNSTAMPED };
        Self { epoch: Some(epoch), ..Self::new(address, id) }
    }

    /// The `host:port` of a ctx rank.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Whether the two name one send, as far as gen can tell without asking.
    pub(super) fn matches(&self, other: &Self) -> bool {
        self.id == other.id
            && match self.epoch.zip(other.epoch) {
                Some((ours, theirs)) => ours == theirs,
                None => self.address == other.address,
            }
    }

    fn parse(text: &str) -> Option<Self> {
        let (address, rest) = text.split_once('/')?;
        address.rsplit_once(':')?.1.parse::<u16>().ok()?;
        let Some((id, epoch)) = rest.split_once('/') else {
            return Some(Self::new(address, rest.parse().ok()?));
        };
        let (instance, stamp) = epoch.split_once('.')?;
        let epoch = TicketEpoch {
            instance: u64::from_str_radix(instance, 16).ok()?,
            stamp: stamp.parse().ok()?,
        };
        Some(Self { epoch: Some(epoch), ..Self::new(address, id.parse().ok()?) })
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.id)?;
        self.epoch.map_or(Ok(()), |epoch| write!(f, "/{:x}.{}", epoch.instance, epoch.stamp))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).ok_or_else(|| {
            error!(
                InvalidInput,
                "`{}` is not a ticket (HOST:PORT/ID[/INSTANCE.STAMP])",
                printable(text)
            )
        })
    }
}

impl TryFrom<String> for Ticket {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Ticket> for String {
    fn from(ticket: Ticket) -> Self {
        ticket.to_string()
    }
}
