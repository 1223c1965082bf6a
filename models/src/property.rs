//! What must always hold, and the hard cases that must be reached.

use crate::World;

macro_rules! properties {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// Something that holds in every state of every model.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Property {
            $($(#[$doc])* $variant,)*
        }

        impl Property {
            /// Every property.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in reports and in PROTOCOL.md.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub(crate) fn always(self) -> stateright::Property<World> {
                match self {
                    $(Self::$variant => stateright::Property::<World>::always($name, |_, state| {
                        state.broken != Some(Self::$variant)
                    }),)*
                }
            }
        }
    };
}

properties! {
    /// A completed receive holds every wanted byte, and the aux data, of the request it named.
    RightBytes = "right-bytes",
    /// No operation can touch a block before its readiness event or after its release.
    QuietBlocks = "quiet-blocks",
    /// Each block is free, in one open request, or in quarantine under an unended operation.
    OnePlace = "one-place",
    /// Each attempt gets one final state, and stays in the table until then.
    OneFinalState = "one-final-state",
    /// Stale frames, completions and timers change nothing.
    StaleIsInert = "stale-is-inert",
    /// The table stays within its limits, and nothing is left in it or in the driver at rest.
    NoLeak = "no-leak",
    /// The core takes no correct peer for a faulty one, gives the driver only orders that it can
    /// carry out, and does not panic.
    Orderly = "orderly",
    /// A request completes on all ranks of a team in one round or on none, unless a rank stopped.
    Agreement = "agreement",
    /// A request fails, or waits for its deadline, only for a cause that concerns it.
    Isolation = "isolation",
    /// A lost link at once ends the receives, sends and holds that still need it.
    LinkLoss = "link-loss",
    /// A voting team's ranks remember the same, and a rank refuses exactly the ids that it must.
    SameHistory = "same-history",
    /// A voting team whose ranks were given different tickets or lengths never completes.
    SameContent = "same-content",
    /// A send completes only if all ranks of one try of one receive have read it, and have
    /// confirmed if it counts receivers.
    FullyRead = "fully-read",
    /// A hold goes to every ctx rank. A held send outlives its deadline, which starts again after
    /// the last hold. No hold ends without a reason.
    HoldsKeep = "holds-keep",
    /// A hold ends with its send, its receive or its holder, and otherwise at its limit.
    HoldsEnd = "holds-end",
    /// A decline waits for its rank's receive, spares other teams, and counts once.
    HarmlessDeclines = "harmless-declines",
    /// Progress, interest, warnings and a team's reported cause are true.
    TrueStatus = "true-status",
    /// Without a fault every request completes. The graph walk checks this and the rest.
    Completes = "completes",
    /// A cancel, refusal or failed copy ends the request on both sides without a deadline.
    Prompt = "prompt",
    /// Wherever nothing but a fault can happen, every request has ended.
    Settles = "settles",
    /// No run goes on for ever.
    NoCycle = "no-cycle",
}

macro_rules! cases {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A hard case. Reaching it shows that the properties do not hold for want of trying.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Case {
            $($(#[$doc])* $variant,)*
        }

        impl Case {
            /// Every case.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            pub(crate) fn sometimes(self) -> stateright::Property<World> {
                match self {
                    $(Self::$variant => stateright::Property::<World>::sometimes($name, |_, state| {
                        state.shows(Self::$variant)
                    }),)*
                }
            }
        }
    };
}

cases! {
    /// A gen rank has completed its last receive.
    Completed = "completed",
    /// A receive has completed after an earlier one with its id failed.
    CompletedAfterFailure = "completed-after-failure",
    /// A send has completed on a restarted instance.
    CompletedAfterRestart = "completed-after-restart",
    /// An ask or a decline waits for its send.
    Parked = "parked",
    /// Gen holds a part of a send whose other parts are still to come.
    PartLanded = "part-landed",
    /// An operation is still running after its halt.
    CopyAfterHalt = "copy-after-halt",
    /// A request has ended without its block.
    Quarantined = "quarantined",
    /// A live receive holds junk or another request's bytes.
    WrongBytesLanded = "wrong-bytes-landed",
    /// A frame for an ended receive is on its way to a rank that has opened another.
    LateFrame = "late-frame",
    /// One end of a link has noticed its break, and frames still wait for the other.
    HalfOpen = "half-open",
    /// Ctx has refused a stale ticket.
    StaleTicket = "stale-ticket",
    /// Ctx has refused a second claim on a send.
    Rival = "rival",
    /// Ctx has refused an ask for want of room.
    Busy = "busy",
    /// A checksum has caught wrong bytes.
    Mismatch = "mismatch",
    /// A rank has yet to tally a ballot of its own that is out of date.
    OutdatedBallot = "outdated-ballot",
    /// A request has failed because a rank had not submitted it.
    RankLate = "rank-late",
    /// A request has completed on one rank and failed on a teammate that had stopped.
    SplitByStop = "split-by-stop",
    /// A request has failed, and its readiness event has yet to fire.
    EventAfterFailure = "event-after-failure",
    /// A request has completed on one independent rank, and failed on another that still runs.
    SplitOutcome = "split-outcome",
    /// A send's deadline has passed under a hold, and the send is live.
    HeldPastDeadline = "held-past-deadline",
    /// A live send has been held for as long as it may be.
    HoldTimeSpent = "hold-time-spent",
    /// A live send has been asked for by two receives, or by two tries of one.
    SecondReceive = "second-receive",
    /// A decline waits for its rank's open receive.
    DeclineWaits = "decline-waits",
    /// An operation has started on a table that grew after its flow's first.
    TableGrew = "table-grew",
    /// Every rank has done its part, and the vote is about to find that they read different things.
    DifferentContent = "different-content",
}

impl Case {
    pub(crate) fn bit_if(self, reached: bool) -> u32 {
        u32::from(reached) << self as u32
    }
}
