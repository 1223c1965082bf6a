//! The check of progress. Stateright's `eventually` misses cycles and joins, so this walks the
//! same graph itself, and compares whole states where stateright compares hashes.
//!
//! Faults spend a budget, so no cycle holds one. If there is no cycle, and every state that
//! nothing but a fault can leave is settled, then from every state every run settles once faults
//! stop. That needs no assumption of fairness.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use stateright::Model;

use crate::{Act, Action, Property, State, World};

/// What a walk found.
#[derive(Debug)]
pub struct Walk {
    /// How many states it saw: all of them, unless it found a violation.
    pub states: usize,
    /// The first broken property, and a run that breaks it.
    pub violation: Option<(Property, Vec<Action>)>,
}

/// The property that a state breaks, given its enabled actions.
fn verdict(world: &World, state: &State, actions: &[Action]) -> Option<Property> {
    let waits = |action: &Action| matches!(action.act, Act::Expire(_));
    let at_rest = actions.iter().all(|action| action.act.fault().is_some() || waits(action));
    let broken = state.broken().or_else(|| at_rest.then(|| world.broken_at_rest(state))?);
    broken.filter(|&property| world.scenario().checks(property))
}

/// Visits every state, depth first, and stops at the first violation.
pub fn walk(world: &World) -> Walk {
    // A state is on the path if the path holds it at the depth at which it was found.
    let mut depths = FxHashMap::<State, u16>::default();
    let mut path: Vec<(State, usize)> = Vec::new();
    let (mut pending, mut run) = (Vec::new(), Vec::new());
    let (mut next, cycles) = (Some(world.start()), world.scenario().checks(Property::NoCycle));
    let property = loop {
        if let Some(state) = next.take() {
            match depths.entry(state) {
                Entry::Occupied(seen) => {
                    if cycles && path.get(usize::from(*seen.get())).is_some_and(|on| on.0 == state)
                    {
                        break Property::NoCycle;
                    }
                }
                Entry::Vacant(unseen) => {
                    unseen.insert(path.len() as u16);
                    let first = pending.len();
                    path.push((state, first));
                    world.actions(&state, &mut pending);
                    if let Some(property) = verdict(world, &state, &pending[first..]) {
                        break property;
                    }
                }
            }
        }
        let Some(&(state, first)) = path.last() else {
            return Walk { states: depths.len(), violation: None };
        };
        if pending.len() == first {
            path.pop();
        } else if let Some(action) = pending.pop() {
            run.truncate(path.len() - 1);
            run.push(action);
            next = world.next_state(&state, action);
            // An idle fault is only left out, but an idle move could be taken for ever.
            if cycles && next.is_none() && action.act.fault().is_none() {
                break Property::NoCycle;
            }
        }
    };
    Walk { states: depths.len(), violation: Some((property, run)) }
}

/// A shortest run that breaks a property, in place of the one that a walk found. A cycle stays.
pub(crate) fn shorten(world: &World, property: Property, run: Vec<Action>) -> Vec<Action> {
    let breaks = |state: &State| {
        let mut actions = Vec::new();
        world.actions(state, &mut actions);
        verdict(world, state, &actions) == Some(property)
    };
    let short = (property != Property::NoCycle).then(|| shortest(world, breaks)).flatten();
    short.unwrap_or(run)
}

pub(crate) fn shortest(world: &World, goal: impl Fn(&State) -> bool) -> Option<Vec<Action>> {
    let start = world.start();
    let mut parents = FxHashMap::from_iter([(start, None::<(State, Action)>)]);
    let mut queue = VecDeque::from([start]);
    while let Some(state) = queue.pop_front() {
        if goal(&state) {
            let back = std::iter::successors(parents[&state], |(parent, _)| parents[parent]);
            let mut run: Vec<_> = back.map(|(_, action)| action).collect();
            run.reverse();
            return Some(run);
        }
        for (action, next) in world.next_steps(&state) {
            if let Entry::Vacant(unseen) = parents.entry(next) {
                unseen.insert(Some((state, action)));
                queue.push_back(next);
            }
        }
    }
    None
}
