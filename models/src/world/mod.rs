//! Ranks and links, as a stateright model.

mod apply;
mod enabled;
mod isolation;
mod judge;
mod store;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use stateright::Model;

use crate::rank::{Event, Rank, Summary};
use crate::{Action, Call, Case, Property, Scenario, Step, diagram};
use store::Store;

const MAX_RANKS: usize = 6;

/// A pair that has used up its share of these cannot connect again.
const MAX_LINKS: usize = 8;

/// One connection. Each array has the ctx end first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Wire {
    /// The frames on their way to each end.
    inbound: [u16; 2],
    open: [bool; 2],
    used: bool,
}

/// One state of a [`World`]. It means nothing to any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    ranks: [u32; MAX_RANKS],
    wires: [Wire; MAX_LINKS],
    budget: u8,
    /// The requests that have had cause to fail, by [`Scenario::bit`].
    concerned: u16,
    /// Follows from the other fields.
    cases: u32,
    pub(crate) broken: Option<Property>,
}

impl std::hash::Hash for State {
    /// Packs every field, since stateright tells states apart by their hashes alone.
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        let Self { ranks, wires, budget, concerned, cases, broken } = self;
        for pair in ranks.chunks(2) {
            hasher.write_u64(u64::from(pair[0]) << 32 | u64::from(pair[1]));
        }
        for Wire { inbound, open, used } in wires {
            let flags = u64::from(open[0]) << 2 | u64::from(open[1]) << 1 | u64::from(*used);
            hasher.write_u64(flags << 32 | u64::from(inbound[0]) << 16 | u64::from(inbound[1]));
        }
        let broken = broken.map_or(0, |property| property as u64 + 1);
        let history = u64::from(*concerned) << 8 | u64::from(*budget);
        hasher.write_u64(u64::from(*cases) << 32 | history << 8 | broken);
    }
}

impl State {
    /// The property that this state, or the step into it, breaks.
    pub fn broken(&self) -> Option<Property> {
        self.broken
    }

    /// Whether this state is an instance of a hard case.
    pub fn shows(&self, case: Case) -> bool {
        self.cases & case.bit_if(true) != 0
    }
}

/// A scenario's states and steps. Clones share their states.
#[derive(Clone)]
pub struct World {
    scenario: Scenario,
    store: Arc<Mutex<Store>>,
}

/// One state being read or advanced.
struct Cursor<'a> {
    scenario: &'a Scenario,
    store: MutexGuard<'a, Store>,
    state: State,
    /// Kept only for traces.
    steps: Option<Vec<Step>>,
}

impl Cursor<'_> {
    fn rank(&self, rank: u8) -> &Summary {
        &self.store.summaries[self.state.ranks[usize::from(rank)] as usize]
    }

    /// The links that a rank has open, each with the rank's end of it.
    fn links(&self, rank: u8) -> impl Iterator<Item = (u8, usize)> + use<> {
        let end = self.end(rank);
        let mine = |link: u8| {
            self.state.wires[usize::from(link)].open[end] && self.scenario.ends(link)[end] == rank
        };
        let open: [bool; MAX_LINKS] = std::array::from_fn(|link| mine(link as u8));
        (0..).zip(open).filter(|(_, open)| *open).map(move |(link, _)| (link, end))
    }

    fn end(&self, rank: u8) -> usize {
        usize::from(rank >= self.scenario.ctx)
    }

    fn calls(steps: &mut Option<Vec<Step>>) -> Option<&mut Vec<Call>> {
        Some(&mut steps.as_mut()?.last_mut()?.calls)
    }
}

impl World {
    /// The world of a scenario with at most six ranks, two gen teams, and four of anything else.
    pub fn new(scenario: Scenario) -> Self {
        Self { scenario, store: Arc::new(Mutex::new(Store::new())) }
    }

    /// Its bounds.
    pub fn scenario(&self) -> &Scenario {
        &self.scenario
    }

    fn at(&self, state: State) -> Cursor<'_> {
        let store = self.store.lock().unwrap_or_else(PoisonError::into_inner);
        Cursor { scenario: &self.scenario, store, state, steps: None }
    }

    /// The state before anything has happened.
    pub fn start(&self) -> State {
        let (ranks, wires, concerned, cases, broken) = Default::default();
        let budget = self.scenario.budget;
        let mut at = self.at(State { ranks, wires, budget, concerned, cases, broken });
        for index in 0..self.scenario.ranks() {
            let instance = self.scenario.team(index).start.into();
            let rank = Rank::new(&self.scenario, index, instance);
            at.state.ranks[usize::from(index)] = at.store.number(&self.scenario, rank);
            at.tell(index, Event::Start);
        }
        at.state
    }

    /// Takes an enabled action, and says what each core was told and answered. The first step is
    /// the action, and the others are those that the scenario takes at once.
    pub fn explain(&self, state: &State, action: Action) -> (State, Vec<Step>) {
        let mut at = self.at(*state);
        at.steps = Some(Vec::new());
        at.advance(action);
        (at.state, at.steps.unwrap_or_default())
    }

    /// The property that a state breaks by being one where only a timer or a fault can follow.
    pub(crate) fn broken_at_rest(&self, state: &State) -> Option<Property> {
        self.at(*state).broken_at_rest()
    }
}

impl Model for World {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![self.start()]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        self.at(*state).enabled(actions);
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut at = self.at(*state);
        at.advance(action);
        (at.state.ranks != state.ranks
            || at.state.wires != state.wires
            || at.state.broken.is_some())
        .then_some(at.state)
    }

    fn properties(&self) -> Vec<stateright::Property<Self>> {
        let safety = Property::ALL.iter().take_while(|&&it| it < Property::Completes);
        let always = safety.map(|property| property.always());
        always.chain(self.scenario.reaches.iter().map(|case| case.sometimes())).collect()
    }

    fn format_action(&self, action: &Action) -> String {
        format!("{}: {}", self.scenario.label(action.rank), diagram::act(action.act))
    }

    fn format_step(&self, state: &State, action: Action) -> Option<String> {
        self.next_state(state, action)?;
        Some(diagram::draw(&self.scenario, &self.explain(state, action).1))
    }
}
