//! The steps of a run.

use kvferry::internals::proto::{Attempt, Flow, Timer};

use crate::Fault;

/// How an operation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// It moves its bytes, even after a halt.
    Done,
    /// It obeys a halt and moves nothing.
    Aborted,
    /// It fails, and leaves junk.
    Failed,
    /// It reports success, and leaves junk.
    Corrupted,
}

/// Something that happens at one rank. Links are named by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Act {
    /// The caller submits the next request of its script.
    Submit,
    /// The caller rejects the next send, or every rank of its team declines the next ticket.
    Refuse,
    /// The caller drops the rest of its script.
    Quit,
    /// The caller holds the ticket of its next receive.
    Hold,
    /// The caller ends a hold.
    Release(Attempt),
    /// The caller declines the ticket of its latest receive, which may still be open.
    Decline,
    /// A send's table gains its next entry.
    Grow(Attempt),
    /// The next readiness event of a request fires, even if the request has failed.
    Gate(Attempt),
    /// The driver connects to the ctx team, or finds that it is down.
    Locate(Attempt),
    /// The driver cannot connect to a ctx team that may be up.
    Unreachable(Attempt),
    /// The driver sends its oldest decline to the ctx team, if that is up.
    Dial,
    /// The caller cancels a request.
    Cancel(Attempt),
    /// The caller drops a handle.
    Abandon(Attempt),
    /// The oldest frame on a link arrives.
    Deliver(u8),
    /// This end is the first to find a link broken.
    Break(u8),
    /// This end finds that the other has closed a link.
    Notice(u8),
    /// A flow's oldest operation ends.
    End(Flow, Ending),
    /// A flow's oldest operation will never end.
    Stall(Flow),
    /// A timer fires while nothing else can happen.
    Expire(Timer),
    /// A timer fires at some other moment.
    ExpireEarly(Timer),
    /// The rank casts its ballot for the next round now, and not earlier.
    Cast,
    /// The all-gather of this rank's team has every ballot.
    Gather,
    /// The rank tallies what was gathered.
    Tally,
    /// The whole team casts, gathers and tallies.
    Round,
    /// The rank's all-gather fails, because a teammate is down.
    Lose,
    /// The rank shuts down.
    Stop,
    /// The rank dies.
    Crash,
    /// The rank's team starts again as a new instance, and goes on with its script.
    Restart,
}

impl Act {
    /// The kind of fault that this is, if it is one.
    pub fn fault(self) -> Option<Fault> {
        Some(match self {
            Self::Cancel(_) | Self::Release(_) => Fault::Cancel,
            Self::Abandon(_) => Fault::Abandon,
            Self::Refuse => Fault::Refuse,
            Self::Quit => Fault::Quit,
            Self::Stop => Fault::Stop,
            Self::Crash => Fault::Crash,
            Self::Break(_) => Fault::Break,
            Self::Unreachable(_) => Fault::Unreachable,
            Self::ExpireEarly(_) => Fault::Timer,
            Self::End(_, Ending::Failed) => Fault::Error,
            Self::End(_, Ending::Corrupted) => Fault::Corrupt,
            Self::Stall(_) => Fault::Stall,
            _ => return None,
        })
    }
}

/// One step of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    /// Where it happens. Ctx ranks are numbered first.
    pub rank: u8,
    /// What happens.
    pub act: Act,
}
