//! The one error type, and how it crosses the wire.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A result whose error is kvferry's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Longest text kept from another process, in characters.
const MAX_FOREIGN_TEXT: usize = 512;

macro_rules! causes {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal;)*) => {
        /// What went wrong. Match on this; [`Error::detail`] is for people.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* $variant = $code,)*
        }

        impl Cause {
            /// Every cause that this release knows.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// A stable snake_case name, fit for a metric label.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

causes! {
    /// Another process named a cause that this release does not know.
    Unknown = 0, "unknown";
    /// An argument, layout or setting is invalid.
    InvalidInput = 1, "invalid_input";
    /// A request with this id is already open.
    DuplicateId = 2, "duplicate_id";
    /// A block is held in a way that excludes this use.
    BlockInUse = 3, "block_in_use";
    /// The pool has too few free blocks.
    OutOfBlocks = 4, "out_of_blocks";
    /// A stated limit was reached, or descriptors or memory ran out. Try again later.
    Busy = 5, "busy";
    /// The request was cancelled, or its handle was dropped.
    Cancelled = 6, "cancelled";
    /// One side turned the request down without starting it.
    Declined = 7, "declined";
    /// The request's deadline passed.
    TimedOut = 8, "timed_out";
    /// The ticket's send has ended, or its instance has restarted.
    StaleTicket = 9, "stale_ticket";
    /// The two sides disagree on a field, which the detail names.
    Incompatible = 10, "incompatible";
    /// Gen wants tokens that ctx does not hold.
    Gap = 11, "gap";
    /// The bytes that landed differ from the bytes that were offered.
    ChecksumMismatch = 12, "checksum_mismatch";
    /// No connection could be made.
    Unreachable = 13, "unreachable";
    /// The connection to a peer broke, or the peer went silent.
    PeerLost = 14, "peer_lost";
    /// The two sides do not share a secret.
    Unauthenticated = 15, "unauthenticated";
    /// Another process broke the protocol.
    Protocol = 16, "protocol";
    /// A back end cannot be used here, for example because its library is missing.
    Unavailable = 17, "unavailable";
    /// A back end or the operating system failed.
    Backend = 18, "backend";
    /// A rank of this team had not submitted the request by its deadline.
    RankLate = 19, "rank_late";
    /// The team's all-gather failed. The transceiver takes no more requests.
    RankLost = 20, "rank_lost";
    /// The transceiver was shut down.
    ShutDown = 21, "shut_down";
    /// At the present load the transfer could not have ended by its deadline, so it failed early.
    Overloaded = 22, "overloaded";
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Where an error was first seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// On this rank.
    Local,
    /// On the other side of the transfer.
    Peer,
    /// On this rank of the same team.
    Rank(u32),
}

/// A failure: its [`Cause`], its [`Origin`] and a sentence that names the particulars.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{cause}{}: {detail}", OriginSuffix(*.origin))]
pub struct Error {
    cause: Cause,
    origin: Origin,
    detail: Cow<'static, str>,
}

impl Error {
    /// An error seen on this rank.
    pub fn new(cause: Cause, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { cause, origin: Origin::Local, detail: detail.into() }
    }

    /// What went wrong.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// Where it was first seen.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// The particulars. Text from another process is cut short and has no control characters.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    pub(crate) fn at(self, origin: Origin) -> Self {
        Self { origin, ..self }
    }
}

/// Builds an [`Error`] from a cause's name and a format string.
macro_rules! error {
    ($cause:ident, $($detail:tt)*) => {
        $crate::Error::new($crate::Cause::$cause, format!($($detail)*))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $cause:ident, $($detail:tt)*) => {
        if !$condition {
            return Err($crate::error::error!($cause, $($detail)*));
        }
    };
}
pub(crate) use {ensure, error};

/// Whether a call failed for want of descriptors, memory or threads, which may pass.
pub(crate) fn is_shortage(why: &std::io::Error) -> bool {
    use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(why.raw_os_error(), Some(EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOSPC | EAGAIN))
}

/// A system call's failure: `busy` for a shortage, and otherwise `cause`.
pub(crate) fn from_os(cause: Cause, what: &str, why: &std::io::Error) -> Error {
    Error::new(if is_shortage(why) { Cause::Busy } else { cause }, format!("{what}: {why}"))
}

struct OriginSuffix(Origin);

impl fmt::Display for OriginSuffix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Origin::Local => Ok(()),
            Origin::Peer => write!(f, " (reported by the peer)"),
            Origin::Rank(rank) => write!(f, " (on rank {rank})"),
        }
    }
}

/// Makes another process's text safe to log: one bounded line of printable ASCII.
pub(crate) fn printable(text: &str) -> String {
    let keep = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
    text.chars().take(MAX_FOREIGN_TEXT).map(keep).collect()
}

/// An error on the wire: a cause's code and text. For `#[serde(with)]`.
pub(crate) mod on_wire {
    use super::*;

    pub fn serialize<S: serde::Serializer>(error: &Error, to: S) -> Result<S::Ok, S::Error> {
        (error.cause as u8, printable(&error.detail)).serialize(to)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Error, D::Error> {
        let (code, detail) = <(u8, String)>::deserialize(from)?;
        let known = Cause::ALL.iter().copied().find(|&cause| cause as u8 == code);
        Ok(Error::new(known.unwrap_or(Cause::Unknown), printable(&detail)))
    }
}
