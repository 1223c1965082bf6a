//! Runs of a world, with every call of every core.

use kvferry::internals::proto::{Effect, Input, Output, Submission};
use kvferry::{RequestId, Ticket};
use stateright::Model;

use crate::{Action, Lease, State, World, walk};

/// What a core was told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// `Core::submit`.
    Submit(Submission, Lease),
    /// `Core::hold`.
    Hold(Ticket, Option<RequestId>),
    /// `Core::step`.
    Step(Input),
}

/// One call of one core.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Whose core it is.
    pub rank: u8,
    /// What it was told.
    pub request: Request,
    /// What that did. A refused submission is `Stale`.
    pub effect: Effect,
    /// What it answered.
    pub outputs: Vec<Output<Lease>>,
}

/// An action and the calls that it led to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What happened.
    pub action: Action,
    /// The calls, in order.
    pub calls: Vec<Call>,
}

impl World {
    /// The steps of a run that takes these actions from the start.
    pub fn trace(&self, actions: &[Action]) -> Vec<Step> {
        let mut state = self.start();
        let explain = |&action| {
            let steps;
            (state, steps) = self.explain(&state, action);
            steps
        };
        actions.iter().flat_map(explain).collect()
    }

    /// A run that goes on until every request has ended. The same seed gives the same run.
    pub fn random_run(&self, seed: u64) -> Vec<Action> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut state, mut run) = (self.start(), Vec::new());
        loop {
            let (faults, moves): (Vec<_>, Vec<_>) =
                self.next_steps(&state).into_iter().partition(|it| it.0.act.fault().is_some());
            // Faults outnumber moves, and would otherwise all come in the first few steps.
            let faulty = !moves.is_empty() && !faults.is_empty() && rng.u8(..8) == 0;
            let Some((action, next)) = rng.choice(if faulty { faults } else { moves }) else {
                return run;
            };
            run.push(action);
            state = next;
        }
    }

    /// A shortest run to a state that `goal` accepts.
    pub fn shortest_run(&self, goal: impl Fn(&State) -> bool) -> Option<Vec<Action>> {
        walk::shortest(self, goal)
    }
}
