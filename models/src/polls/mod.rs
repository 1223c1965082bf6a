//! Models of polls, prepares and the reporting of outcomes, on the [`Endpoint`] that ships.
//!
//! The other models let a round happen whenever it matters. Here a rank enters one only when the
//! product would, so a rank that leaves too soon strands the others. Transfers are single steps.
//!
//! [`Endpoint`]: kvferry::internals::proto::Endpoint

mod caller;
mod catalog;
mod faults;
mod rank;
mod requests;
mod rounds;
mod search;

use kvferry::{RequestId, Side};

pub use self::catalog::MODELS;
pub use self::faults::FAULTS;
pub use self::search::check;

/// Ranks end each poll and prepare in the same round, and a poll reports nothing that ended later.
/// Ranks stop if they are in different calls, and not otherwise.
const TOGETHER: &str = "polls-end-together";
/// A poll or prepare ends when it has enough or its bound has expired, and not before.
const ON_TIME: &str = "polls-end-on-time";
/// A prepare says *asked* if gen has asked every rank, and *withdrawn* if it has told any.
const TRUE_INTERESTS: &str = "true-interests";
/// From every state, all ranks can finish their calls and requests without a further fault.
const NOT_STRANDED: &str = "no-rank-stranded";
/// A rank times a teammate's absence exactly while it is in a call itself, and that teammate has
/// neither a call nor a request.
const ABSENCE: &str = "absence-is-timed";
/// Dropping a handle cancels an attached request, and leaves a detached one as it was.
const DROP_CANCELS: &str = "drop-cancels";
/// A request's final state is reported once, by the first poll that can, unless its handle got it.
const REPORTED_ONCE: &str = "reported-once";
/// A lease comes back only when its blocks are quiet and the caller knows that the request has
/// ended. A detached request is reported in that same step.
const WHEN_QUIET: &str = "reported-when-quiet";
/// An id is refused while its request is open, detached and unreported, or given up by the team,
/// and not otherwise.
const ID_KEPT: &str = "id-kept-until-reported";
/// Each quarantine that the caller was told of gets one release, once the blocks are back.
const ONE_RELEASE: &str = "one-release";
/// At rest each lease has come back once, and the endpoint has forgotten every request and call.
const NOTHING_LEFT: &str = "nothing-left";

/// The names of the properties that every one of these models checks.
pub const PROPERTIES: &[&str] = &[
    TOGETHER,
    ON_TIME,
    TRUE_INTERESTS,
    NOT_STRANDED,
    ABSENCE,
    DROP_CANCELS,
    REPORTED_ONCE,
    WHEN_QUIET,
    ID_KEPT,
    ONE_RELEASE,
    NOTHING_LEFT,
];

/// One team, what its callers do, and what may happen to it.
#[derive(Debug)]
pub struct Model {
    /// Its name on the command line.
    pub name: &'static str,
    /// Its bounds, in words.
    pub bounds: &'static str,
    /// How many states it has.
    pub states: usize,
    /// What each rank's caller does, in order.
    scripts: &'static [&'static [Line]],
    options: &'static [Allow],
    reaches: &'static [Case],
}

impl Model {
    fn allows(&self, option: Allow) -> bool {
        self.options.contains(&option)
    }
}

/// One call of a script.
#[derive(Clone, Copy, Debug)]
enum Line {
    Submit(Spec),
    Reject(RequestId),
    /// Blocks until the request has ended, and asks its handle. Nothing, if the handle is gone.
    Wait(RequestId),
    /// Awaits the request's handle, or waits on it with a timeout.
    Watch(RequestId),
    Poll(Side, usize),
    Prepare(&'static [RequestId]),
}

/// A request that a script submits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Spec {
    side: Side,
    id: RequestId,
    detached: bool,
    /// It may fail under a copy, and outlast its drain timeout. It has readiness events: a receive
    /// one at its submission, and a send up to two at any later moment.
    busy: bool,
}

/// What a model adds to its scripts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Allow {
    /// A request fails on any rank at any moment.
    Failures,
    /// Any handle is dropped at any moment.
    Drops,
    /// The caller polls, and asks any handle, at any moment. For a rank that does not vote.
    AnyCalls,
    /// The caller leaves a poll or a prepare, as on Ctrl-C.
    Leaving,
    /// The report of a detached request is lost once, and handed back.
    LostReports,
    /// Any rank stops at any moment.
    Stops,
    /// A request's deadline passes on any rank at any moment.
    Deadlines,
    /// A rank enters rounds unasked, as its background thread does in time.
    /// Models without it show that they do not rely on it.
    UnaskedRounds,
    /// The one script is that of an independent rank in a team of two.
    Independent,
}

/// A hard case. Reaching it shows that the properties do not hold for want of trying.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Case {
    /// A round went by in which one rank polled and another only voted.
    PollAwaitsARank,
    /// A round ended a poll that one of its ranks would have gone on with.
    EndedByATeammate,
    /// A request ended after a poll's last round, before the poll returned.
    EndedAfterThePoll,
    /// A round during a poll ended a rejection or an abandoned request.
    UnreportableEnded,
    /// A round ended a call that the caller had left.
    LeftCallEnded,
    /// A prepare left out a request that gen had asked some ranks for.
    AskedSomeRanks,
    /// A prepare reported a withdrawal that this rank had not heard of.
    WithdrawnElsewhere,
    /// Ranks met in different calls.
    OutOfStep,
    /// A call returned because its rank had stopped.
    EndedByAStop,
    /// A poll reported the end of a quarantine.
    Released,
    /// A poll kept a detached request back, because its blocks were in quarantine.
    KeptBack,
    /// A readiness event came for a request that had failed and was quiet.
    LateEvent,
    /// A report that had been handed back was repeated.
    ReportedAgain,
    /// A round during a poll ended a request that this rank had not submitted.
    MissedHere,
    /// An id was refused although its request had ended.
    IdReserved,
}
