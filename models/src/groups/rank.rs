//! One rank's core, and what its driver knows of its one request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvferry::internals::proto::{Attempt, Core, CoreConfig, Flow, Input, Output, RankId, Timer};

/// A rank's only request.
pub const ATTEMPT: Attempt = Attempt(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupRank {
    pub core: Core<()>,
    pub timers: BTreeSet<Timer>,
    /// The address that it is locating.
    pub locating: Option<Arc<str>>,
    /// The flows that are open. Each has one operation.
    pub flows: BTreeSet<Flow>,
    /// Each link that has had a flow, and whether its operation has run.
    pub links: BTreeMap<u64, bool>,
    /// How often its deadline has been armed. It is 0 until the submission.
    pub deadlines: u8,
    /// Whether its request has completed, once that has ended.
    pub completed: Option<bool>,
}

impl GroupRank {
    pub fn new(rank_id: RankId) -> Self {
        let (max_requests, max_parked, max_holds, history) = (1, 2, 0, 1);
        let independent = false;
        let config =
            CoreConfig { rank_id, independent, max_requests, max_parked, max_holds, history };
        let (timers, locating, flows, links, deadlines, completed) = Default::default();
        let core = Core::new(config);
        Self { core, timers, locating, flows, links, deadlines, completed }
    }

    pub fn is_open(&self) -> bool {
        self.deadlines > 0 && self.completed.is_none()
    }

    /// The links over which it has moved bytes.
    pub fn used_links(&self) -> impl Iterator<Item = u64> {
        self.links.iter().filter(|(_, used)| **used).map(|(&link, _)| link)
    }

    /// Carries out an output that stays on the rank, and returns the input that follows at once.
    pub fn carry_out(&mut self, output: Output<()>) -> Option<Input> {
        match output {
            Output::Locate { address, .. } => self.locating = Some(address),
            Output::Open(flow, _) => {
                self.flows.insert(flow);
                self.links.insert(flow.link.id, false);
            }
            Output::Start(flow, _) => {
                self.flows.remove(&flow);
                self.links.insert(flow.link.id, true);
                return Some(Input::Ended { flow, index: 0, result: Ok(0) });
            }
            Output::Halt(flow) => drop(self.flows.remove(&flow)),
            Output::Arm(timer) => {
                self.deadlines += u8::from(matches!(timer, Timer::Deadline(_)));
                self.timers.insert(timer);
            }
            Output::Disarm(timer) => drop(self.timers.remove(&timer)),
            Output::Finished(finished) => self.completed = Some(finished.result.is_ok()),
            _ => {}
        }
        None
    }
}
