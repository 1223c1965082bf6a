//! The link models, with their pinned state counts.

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
    conditions: &[Works],
    faults: &[Refuse, Break],
    budget: 1,
};

const TEAM: LinkScenario = LinkScenario { ctx_ranks: 2, ..PAIR };

/// Every link model.
pub const MODELS: &[LinkScenario] = &[
    LinkScenario {
        name: "link-contact",
        states: 108_487,
        reaches: &[Completed, NextAddress, SecondSearch, PartingDecline, Recovered],
        names: true,
        faults: &[Refuse, Break, Restart, Cancel, Stop],
        budget: 3,
        ..PAIR
    },
    LinkScenario {
        name: "link-proposals",
        states: 17_020,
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
        states: 16_705,
        reaches: &[Completed, EarlyDecline, PartingDecline],
        calls: &[Decline(1), Decline(2), Receive(2)],
        ctx_first: false,
        conditions: &[Works, GenCannotAttach],
        faults: &[Break, Stop],
        ..PAIR
    },
    LinkScenario {
        name: "link-team",
        states: 36_730,
        reaches: &[Completed, Outlived, Reaped],
        heads: 2,
        calls: &[Receive(1)],
        ctx_first: false,
        faults: &[Refuse, Break, Cancel, Stop],
        ..TEAM
    },
    LinkScenario {
        name: "link-redials",
        states: 72_541,
        reaches: &[SecondSearch, Outlived, Reaped],
        ..TEAM
    },
    LinkScenario {
        name: "link-restart",
        states: 7_208,
        reaches: &[MixedInstances, Recovered],
        faults: &[Restart],
        ..TEAM
    },
    LinkScenario {
        name: "link-mismatch",
        states: 25_876,
        reaches: &[Incompatible, EarlyDecline, Reaped],
        calls: &[Receive(1)],
        other_model: true,
        faults: &[Refuse, Break, Stop],
        budget: 2,
        ..TEAM
    },
    LinkScenario {
        name: "link-holds",
        states: 15_497,
        reaches: &[Completed, Reaped],
        calls: &[Hold(1), Receive(1)],
        ..TEAM
    },
    LinkScenario {
        name: "link-team-faults",
        states: 44_147,
        reaches: &[Outlived, MixedInstances, PartingDecline],
        calls: &[Receive(1)],
        faults: &[Refuse, Break, Restart, Cancel, Stop],
        budget: 2,
        ..TEAM
    },
];
