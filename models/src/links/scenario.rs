//! The bounds of one link model.

use std::fmt;

use kvferry::{RequestId, Side};

use super::LinkCase;

/// One call by gen's engine, on the ticket of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GenCall {
    Receive(RequestId),
    Decline(RequestId),
    Hold(RequestId),
    /// A receive at a second address of ctx's first rank, which gen takes for another team.
    ReceiveElsewhere(RequestId),
    /// A receive whose ticket names both addresses. It locates each, and fails as they are one team.
    ReceiveAtBoth(RequestId),
    /// A further receive of a send, under a receive id of its own.
    ReceiveAgain(RequestId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkFault {
    /// A name lookup or a dial fails.
    Refuse,
    /// A connection breaks. What is on its way is lost, and each end notices in its own time.
    Break,
    /// The ctx team comes back as a new instance. What it had sent still arrives.
    Restart,
    /// Gen cancels a receive.
    Cancel,
    /// Gen shuts down.
    Stop,
    /// A rank hears that it has run out of descriptors. Nothing has failed for it yet.
    Shortage,
}

/// How one back end behaves between the two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Condition {
    Works,
    GenCannotPrepare,
    CtxCannotPrepare,
    CtxCannotAttach,
    GenCannotAttach,
    GenCannotAttachOnce,
    /// So many proofs fail, and then it works.
    PathFails(u8),
}

/// The conditions of `shm` or `ucx`, and of `tcp`, which gen tries in that order.
pub(super) type Conditions = [Condition; 2];

/// One link model.
#[derive(Clone, Copy, Debug)]
pub struct LinkScenario {
    /// Its name on the command line and in the manual.
    pub name: &'static str,
    /// How many states it has.
    pub states: usize,
    /// The hard cases that some run must reach.
    pub reaches: &'static [LinkCase],
    /// Ctx's ranks. They are independent, so that one rank's vote cannot stand in for a decline.
    pub(super) ctx_ranks: u32,
    /// With fewer heads than ctx ranks, a link has no head routes.
    pub(super) heads: u32,
    /// In order, at any moments.
    pub(super) calls: &'static [GenCall],
    /// Ctx's sends are open from the start. Otherwise each rank submits each at any moment.
    pub(super) ctx_first: bool,
    /// A name takes time to resolve, and its first address is dead.
    pub(super) names: bool,
    /// Ctx's last rank names another model.
    pub(super) other_model: bool,
    /// The side whose links expire at the first tick that finds them idle.
    pub(super) expiring: Option<Side>,
    /// The side that has room for one team's links only.
    pub(super) full: Option<Side>,
    /// The wire version of every link.
    pub(super) version: u16,
    /// `ucx` stands in for `shm`, `tcp` always works, and back ends answer at any later moment.
    pub(super) fabric: bool,
    /// Each back end is in any one of these.
    pub(super) conditions: &'static [Condition],
    pub(super) faults: &'static [LinkFault],
    pub(super) budget: u8,
}

impl LinkScenario {
    pub(super) fn conditions(&self) -> impl Iterator<Item = Conditions> {
        let each = self.conditions;
        let of_tcp = if self.fabric { &[Condition::Works] } else { each };
        each.iter().flat_map(move |&first| of_tcp.iter().map(move |&tcp| [first, tcp]))
    }

    /// The requests that ctx sends.
    pub(super) fn ids(&self) -> std::ops::RangeInclusive<RequestId> {
        use GenCall::*;
        let id = |&(Receive(id) | ReceiveElsewhere(id) | ReceiveAtBoth(id) | ReceiveAgain(id)
                  | Decline(id) | Hold(id)): &GenCall| id;
        1..=self.calls.iter().map(id).max().unwrap_or(0)
    }

    /// Whether some receive fails even where nothing goes wrong.
    pub(super) fn must_fail(&self) -> bool {
        let fails = |call: &_| matches!(call, GenCall::ReceiveAtBoth(_) | GenCall::ReceiveAgain(_));
        self.other_model || self.calls.iter().any(fails)
    }

    /// Whether gen declines a request and then receives it after all. Ctx submits such a send only
    /// once the ask has come, since an earlier one would rightly be declined.
    pub(super) fn is_reconsidered(&self, id: RequestId) -> bool {
        [GenCall::Decline(id), GenCall::Receive(id)].iter().all(|call| self.calls.contains(call))
    }
}

impl fmt::Display for LinkScenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ctx_ranks, calls, budget, faults, conditions, .. } = self;
        write!(f, "{ctx_ranks} x 1 ranks; gen calls {calls:?}; ")?;
        write!(f, "{budget} faults of {faults:?}; back ends in {conditions:?}")
    }
}
