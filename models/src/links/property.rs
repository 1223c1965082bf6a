//! What must hold in every state, and what some state must show.

use stateright::Property;

use super::LinkScenario;

/// Declares an enum of named variants, each with its line of documentation.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$line:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $($(#[$line])* $variant,)*
        }

        impl $type {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// Its name in reports and in the manual.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

macro_rules! properties {
    ($($(#[$line:meta])* $variant:ident = $name:literal,)*) => {
        named! {
            /// What must hold in every state of the link models.
            LinkProperty { $($(#[$line])* $variant = $name,)* }
        }

        impl LinkProperty {
            pub(super) fn always() -> Vec<Property<LinkScenario>> {
                vec![$(Property::<LinkScenario>::always($name, |_, world| {
                    world.broken != Some(Self::$variant)
                })),*]
            }
        }
    };
}

macro_rules! cases {
    ($($(#[$line:meta])* $variant:ident = $name:literal,)*) => {
        named! {
            /// A hard case, which shows that a model's properties are not vacuous.
            LinkCase { $($(#[$line])* $variant = $name,)* }
        }

        impl LinkCase {
            pub(super) fn sometimes() -> Vec<(Self, Property<LinkScenario>)> {
                vec![$((Self::$variant, Property::<LinkScenario>::sometimes($name, |_, world| {
                    world.shown & 1 << Self::$variant as u8 != 0
                }))),*]
            }
        }
    };
}

properties! {
    /// No correct peer is severed, and the driver gets only outputs that it can carry out.
    Orderly = "links-orderly",
    /// Both ends open a link with the same back end, and tell their requests the truth about it.
    SameBackend = "same-back-end",
    /// A located team is one instance's ranks in order, all with gen's model.
    RightTeam = "right-team",
    /// Each Locate is answered, and only once.
    LocatedOnce = "located-once",
    /// No receive gets the failure of a lookup or dial that began before it was submitted.
    OwnDial = "own-dial",
    /// Without a fault, no link closes under a request or a hold of either side. With one, gen
    /// still closes none that its own need.
    KeptWhileNeeded = "kept-while-needed",
    /// Without a fault, every receive completes if the two sides share a model and a back end.
    Completes = "links-complete",
    /// Without a network fault, a send that gen has turned down ends before any deadline.
    DeclinesArrive = "declines-arrive",
    /// At rest no request is left, and no link but those of one whole, bound team.
    NoLeak = "no-link-leak",
    /// No rank has more than `max_peers` links, and a receive is refused only if it meets another.
    /// An idle link gives way in a shortage.
    GivesWay = "idle-links-give-way",
    /// No link opens on a path that has not been proved, or stays on a worse one for good.
    BestPath = "best-proved-path",
    /// Dials, and the frames on each link, are few: nothing is retried for ever, and trials back off.
    Finite = "dials-end",
}

cases! {
    /// A receive completes.
    Completed = "completed",
    /// A dial fails, and the search goes on with the name's next address.
    NextAddress = "next-address",
    /// A search fails, and a receive that joined it late gets another.
    SecondSearch = "second-search",
    /// Ctx rejects a proposal.
    Rejected = "rejected",
    /// Gen proposes again after ctx has accepted.
    Unattachable = "unattachable",
    /// A receive fails as incompatible.
    Incompatible = "incompatible",
    /// Ctx hears a decline on a link that is not bound.
    EarlyDecline = "decline-before-commit",
    /// Ctx hears a decline from a gen that has shut down.
    PartingDecline = "decline-after-stop",
    /// A receive completes over the remaining link of a team that has lost one.
    Outlived = "completed-on-a-retired-link",
    /// A tick closes a link.
    Reaped = "closed-by-a-tick",
    /// A receive completes over a link that was dialled after an idle one had closed.
    Redialled = "completed-after-an-idle-close",
    /// Gen closes a link because ctx asks.
    Vacated = "vacated",
    /// Ctx's Vacate crosses an ask or a hold, and gen keeps the link.
    Crossed = "vacate-crosses-a-request",
    /// A receive is refused for want of room.
    Refused = "no-room",
    /// A path fails its proof, and the link opens on the next back end.
    Detoured = "detoured",
    /// After a trial, a later link opens on the better back end.
    Healed = "healed",
    /// A rank answers with another instance than the directory's.
    MixedInstances = "restarted-during-the-search",
    /// A receive completes after ctx has restarted.
    Recovered = "completed-after-a-restart",
}
