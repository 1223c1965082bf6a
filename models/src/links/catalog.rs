//! The link models, with their pinned state counts.

use kvferry::Side::{Ctx, Gen};

use super::LinkCase::*;
use super::LinkScenario;
use super::scenario::Condition::*;
use super::scenario::GenCall::*;
use super::scenario::LinkFault::*;

const PAIR: LinkScenario = LinkScenario {
    name: "",
    states: 0,
    reaches: &[],
    ctx_ranks: 1,
    heads: 1,
    calls: &[Receive(1), Receive(2)],
    ctx_first: true,
    names: false,
    other_model: false,
    expiring: None,
    full: None,
    version: 2,
    fabric: false,
    conditions: &[Works],
    faults: &[Refuse, Break],
    budget: 1,
};

const TEAM: LinkScenario = LinkScenario { ctx_ranks: 2, ..PAIR };

/// Every link model.
pub const MODELS: &[LinkScenario] = &[
    LinkScenario {
        name: "link-contact",
        states: 109_333,
        reaches: &[Completed, NextAddress, SecondSearch, PartingDecline, Recovered],
        names: true,
        faults: &[Refuse, Break, Restart, Cancel, Stop],
        budget: 3,
        ..PAIR
    },
    LinkScenario {
        name: "link-proposals",
        states: 16_892,
        reaches: &[Completed, Rejected, Unattachable, Incompatible, EarlyDecline],
        calls: &[Receive(1)],
        ctx_first: false,
        conditions: &[
            Works,
            GenCannotPrepare,
            CtxCannotPrepare,
            CtxCannotAttach,
            GenCannotAttach,
            GenCannotAttachOnce,
        ],
        faults: &[Break, Cancel, Stop],
        ..PAIR
    },
    LinkScenario {
        name: "link-declines",
        states: 16_745,
        reaches: &[Completed, EarlyDecline, PartingDecline],
        calls: &[Decline(1), Decline(2), Receive(2)],
        ctx_first: false,
        conditions: &[Works, GenCannotAttach],
        faults: &[Break, Stop],
        ..PAIR
    },
    LinkScenario {
        name: "link-team",
        states: 36_256,
        reaches: &[Completed, Outlived],
        heads: 2,
        calls: &[Receive(1)],
        ctx_first: false,
        faults: &[Refuse, Break, Cancel, Stop],
        ..TEAM
    },
    LinkScenario {
        name: "link-redials",
        states: 43_233,
        reaches: &[SecondSearch, Outlived],
        ..TEAM
    },
    LinkScenario {
        name: "link-restart",
        states: 5_159,
        reaches: &[MixedInstances, Recovered],
        faults: &[Restart],
        ..TEAM
    },
    LinkScenario {
        name: "link-mismatch",
        states: 21_579,
        reaches: &[Incompatible, EarlyDecline, Reaped],
        calls: &[Receive(1)],
        other_model: true,
        faults: &[Refuse, Break, Stop],
        budget: 2,
        ..TEAM
    },
    LinkScenario {
        name: "link-holds",
        states: 10_741,
        reaches: &[Completed],
        calls: &[Hold(1), Receive(1)],
        ..TEAM
    },
    LinkScenario {
        name: "link-team-faults",
        states: 38_788,
        reaches: &[Outlived, MixedInstances, PartingDecline],
        calls: &[Receive(1)],
        faults: &[Refuse, Break, Restart, Cancel, Stop],
        budget: 2,
        ..TEAM
    },
    LinkScenario {
        name: "link-idle-gen",
        states: 24_778,
        reaches: &[Reaped, Redialled],
        calls: &[Hold(1), Receive(1), Decline(2), Receive(3)],
        expiring: Some(Gen),
        faults: &[Break, Cancel],
        ..PAIR
    },
    LinkScenario {
        name: "link-idle-ctx",
        states: 37_432,
        reaches: &[Vacated, Crossed, Redialled],
        calls: &[Receive(1), Hold(2), Receive(2)],
        ctx_first: false,
        expiring: Some(Ctx),
        faults: &[Break, Cancel],
        ..PAIR
    },
    LinkScenario {
        name: "link-idle-team",
        states: 14_068,
        reaches: &[Vacated, Crossed, Redialled],
        expiring: Some(Ctx),
        budget: 0,
        ..TEAM
    },
    LinkScenario {
        name: "link-idle-version-1",
        states: 789,
        reaches: &[Completed],
        expiring: Some(Ctx),
        version: 1,
        ..PAIR
    },
    LinkScenario {
        name: "link-decline-version-1",
        states: 3_363,
        reaches: &[Completed, Reaped],
        calls: &[Receive(1), Decline(2)],
        expiring: Some(Gen),
        version: 1,
        ..PAIR
    },
    LinkScenario {
        name: "link-twice-version-1",
        states: 687,
        reaches: &[Completed, Incompatible],
        calls: &[Receive(1), ReceiveAgain(1)],
        version: 1,
        ..PAIR
    },
    LinkScenario {
        name: "link-any-of",
        states: 267_806,
        reaches: &[Completed, Reaped],
        calls: &[ReceiveAtBoth(1), Receive(2)],
        expiring: Some(Gen),
        faults: &[Break, Cancel],
        ..PAIR
    },
    LinkScenario {
        name: "link-full-gen",
        states: 10_586,
        reaches: &[Redialled, Refused],
        calls: &[Receive(1), ReceiveElsewhere(2), Receive(3)],
        full: Some(Gen),
        faults: &[Break],
        ..PAIR
    },
    LinkScenario {
        name: "link-full-ctx",
        states: 5_414,
        reaches: &[Vacated, Crossed, Redialled, Refused],
        calls: &[Receive(1), ReceiveElsewhere(2), Receive(3)],
        full: Some(Ctx),
        budget: 0,
        ..PAIR
    },
    LinkScenario {
        name: "link-full-team",
        states: 126_416,
        reaches: &[Redialled, Refused],
        calls: &[Receive(1), ReceiveElsewhere(2)],
        full: Some(Gen),
        budget: 0,
        ..TEAM
    },
    LinkScenario {
        name: "link-shortage",
        states: 1_211,
        reaches: &[Vacated, Crossed, Redialled],
        faults: &[Shortage],
        budget: 2,
        ..PAIR
    },
    LinkScenario {
        name: "link-trials",
        states: 22_214,
        reaches: &[Detoured, Healed],
        fabric: true,
        conditions: &[PathFails(3)],
        budget: 0,
        ..PAIR
    },
    LinkScenario {
        name: "link-paths",
        states: 299_944,
        reaches: &[Completed, Detoured, Healed, EarlyDecline],
        fabric: true,
        conditions: &[Works, PathFails(2)],
        faults: &[Break, Cancel, Stop],
        ..PAIR
    },
];
