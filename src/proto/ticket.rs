//! What a router carries from ctx to gen.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::RequestId;
use crate::Error;
use crate::error::{ensure, error, printable};
use crate::limits::MAX_CANDIDATES;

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

    /// Whether tickets for one id name one send. An id with an unstamped ticket has no other.
    fn matches(self, other: Self) -> bool {
        let unstamped = [self.stamp, other.stamp].contains(&Self::UNSTAMPED);
        self.instance == other.instance && (unstamped || self.stamp == other.stamp)
    }
}

/// A ctx team that a ticket names: the address of one of its ranks, and the ticket's epoch there.
type Candidate = (Arc<str>, Option<TicketEpoch>);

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
    /// The other teams that may have the send.
    others: Box<[Candidate]>,
}

impl Ticket {
    /// A ticket made without ctx's help, from the `host:port` of any rank of its team.
    ///
    /// It names whichever send has that id, so the id must not be reused for other content.
    pub fn new(address: &str, id: RequestId) -> Self {
        Self::at(address.into(), id, None)
    }

    pub(super) fn at(address: Arc<str>, id: RequestId, epoch: Option<TicketEpoch>) -> Self {
        Self { address, id, epoch, others: Box::default() }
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

    /// One ticket for a request that any one of several ctx teams may prefill, such as the DP groups
    /// of an instance. It takes a ticket of each team, all with the same id.
    ///
    /// Its receive asks them all. The first to offer the cache serves it, and the others forget it.
    /// Until then, a failure of any of them fails the receive. A decline goes to all of them.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for no tickets, more than
    /// [`MAX_CANDIDATES`] teams, different ids, or an address that comes twice.
    ///
    /// ```
    /// use kvferry::Ticket;
    ///
    /// let ticket = Ticket::any_of(["ctx:7000", "ctx:7001"].map(|group| Ticket::new(group, 42)))?;
    /// assert_eq!(ticket.to_string(), "ctx:7000/42,ctx:7001/42");
    /// # Ok::<(), kvferry::Error>(())
    /// ```
    pub fn any_of(tickets: impl IntoIterator<Item = Self>) -> Result<Self, Error> {
        let mut tickets = tickets.into_iter();
        let first = tickets.next().ok_or_else(|| error!(InvalidInput, "any_of needs a ticket"))?;
        let mut others = first.others.into_vec();
        for ticket in tickets {
            let (id, other) = (first.id, ticket.id);
            ensure!(id == other, InvalidInput, "any_of needs one id, and has {id} and {other}");
            for (address, epoch) in ticket.candidates() {
                let repeated =
                    *address == first.address || others.iter().any(|it| it.0 == *address);
                ensure!(!repeated, InvalidInput, "any_of has {} twice", printable(address));
                others.push((address.clone(), epoch));
                let fits = others.len() < MAX_CANDIDATES;
                ensure!(fits, InvalidInput, "a ticket names at most {MAX_CANDIDATES} teams");
            }
        }
        Ok(Self { others: others.into(), ..first })
    }

    /// The `host:port` of a ctx rank, in the first team if the ticket names several.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The request's id.
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The address and epoch of each team that may have the send.
    pub(super) fn candidates(&self) -> impl Iterator<Item = (&Arc<str>, Option<TicketEpoch>)> {
        let others = self.others.iter().map(|(address, epoch)| (address, *epoch));
        std::iter::once((&self.address, self.epoch)).chain(others)
    }

    /// Whether the two may name one send, as far as gen can tell without asking.
    pub(super) fn matches(&self, other: &Self) -> bool {
        let named_by_other = |(address, epoch): (_, Option<_>)| {
            other.candidates().any(|theirs| match epoch.zip(theirs.1) {
                Some((ours, theirs)) => TicketEpoch::matches(ours, theirs),
                None => address == theirs.0,
            })
        };
        self.id == other.id && self.candidates().any(named_by_other)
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
        for (index, (address, epoch)) in self.candidates().enumerate() {
            write!(f, "{}{address}/{}", if index == 0 { "" } else { "," }, self.id)?;
            epoch.map_or(Ok(()), |epoch| write!(f, "/{:x}.{}", epoch.instance, epoch.stamp))?;
        }
        Ok(())
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // One more than the limit is enough to be refused.
        let each = text.split(',').take(MAX_CANDIDATES + 1).map(Self::parse);
        let tickets: Option<Vec<_>> = each.collect();
        Self::any_of(tickets.ok_or_else(|| {
            error!(
                InvalidInput,
                "`{}` is not a ticket (HOST:PORT/ID[/INSTANCE.STAMP])",
                printable(text)
            )
        })?)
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
