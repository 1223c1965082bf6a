//! Runs of the models, replayed against the product.
//!
//! One rank of each run is a real transceiver with its driver, on loopback. The test plays every
//! other rank with the real codec, ends each copy and fires each timer when the run does, and
//! requires the same core inputs, frames, final states, bytes and held blocks as in the model.

mod cache;
mod caller;
mod copier;
mod likeness;
mod peers;
mod subject;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use kvferry::Side;
use kvferry::internals::proto::Timer;
use kvferry_models::{Act, Action, Scenario, State, Step, World, catalog, draw};
use stateright::Model;

use self::subject::{Seen, Subject};

/// How long the product may take over one step, on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(20);

/// Runs for each model and side, unless `KVFERRY_REPLAY_RUNS` says otherwise.
const RUNS: u64 = 40;

/// The product's history has a fixed length, so models of a shorter one are left out.
const MODELS: &[&str] = &[
    "mapped",
    "streamed",
    "checksums",
    "checksums-streamed",
    "reuse-mapped",
    "reuse-streamed",
    "retry",
    "rivals",
    "full-table",
    "two-ctx",
    "two-gen",
    "square-reuse",
    "unstamped",
    "team-retry",
    "team-stream",
    "independent-ctx",
    "independent-gen",
    "holds",
    "held-team",
];

/// Here ctx has several flows from one block, which the scripted copier cannot tell apart.
const GEN_MODELS: &[&str] = &["other-decode", "receivers"];

fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_micros(50));
    }
}

struct Run<'a> {
    world: &'a World,
    state: State,
    rng: fastrand::Rng,
    /// About one step in this many is a fault.
    calm: u8,
    steps: Vec<Step>,
}

impl Run<'_> {
    /// Takes one of the enabled actions that `allowed` accepts, if there is one.
    fn take(&mut self, subject: &mut Subject, allowed: impl Fn(&Subject, Action) -> bool) -> bool {
        let enabled = self.world.next_steps(&self.state).into_iter().map(|(action, _)| action);
        let (faults, moves): (Vec<_>, Vec<_>) =
            enabled.filter(|&it| allowed(subject, it)).partition(|it| it.act.fault().is_some());
        // Faults outnumber moves, and would otherwise all come in the first few steps.
        let faulty = !faults.is_empty() && (moves.is_empty() || self.rng.u8(..self.calm) == 0);
        let Some(action) = self.rng.choice(if faulty { faults } else { moves }) else {
            return false;
        };
        let steps;
        (self.state, steps) = self.world.explain(&self.state, action);
        assert_eq!(self.state.broken(), None);
        for step in steps {
            self.steps.push(step.clone());
            subject.follow(&step);
        }
        true
    }

    /// The model leaves the order of all steps open, and the driver takes some at once. Returns
    /// false at a step that the two do not share.
    fn settle(&mut self, subject: &mut Subject) -> bool {
        while subject.is_eager() {
            if !self.take(subject, Subject::takes_at_once) {
                return false;
            }
        }
        subject.catch_up();
        !subject.retires_links()
    }

    /// Returns whether the run reached its end.
    fn play(&mut self, subject: &mut Subject) -> bool {
        // Few runs would otherwise fire this timer in the step or two that a drain lasts.
        let drain = |_: &Subject, it: Action| matches!(it.act, Act::ExpireEarly(Timer::Drain(_)));
        while self.take(subject, Subject::allows) {
            if !self.settle(subject)
                || (self.rng.bool() && self.take(subject, drain) && !self.settle(subject))
            {
                return false;
            }
        }
        subject.assert_silent();
        true
    }
}

fn replay(side: Side) -> BTreeSet<Seen> {
    let runs = std::env::var("KVFERRY_REPLAY_RUNS").map_or(RUNS, |it| it.parse().unwrap());
    let (mut seen, mut steps, mut whole) = (BTreeSet::new(), 0, 0);
    let models = [MODELS, if side == Side::Gen { GEN_MODELS } else { &[] }].concat();
    for (index, name) in models.iter().enumerate() {
        let scenario = Scenario { slow: true, instant: &[], ..catalog::named(name).unwrap() };
        let world = World::new(scenario);
        let ranks: Vec<u8> =
            (0..scenario.ranks()).filter(|&it| scenario.side(it) == side).collect();
        for seed in 0..runs {
            let rank = ranks[seed as usize % ranks.len()];
            let mut rng = fastrand::Rng::with_seed(seed ^ (index as u64) << 32);
            let calm = rng.u8(4..32);
            let mut run = Run { world: &world, state: world.start(), rng, calm, steps: Vec::new() };
            let played = catch_unwind(AssertUnwindSafe(|| {
                let mut subject = Subject::new(scenario, rank);
                whole += u64::from(run.play(&mut subject));
                seen.extend(subject.shut_down());
            }));
            let who = scenario.label(rank);
            assert!(played.is_ok(), "{name}, seed {seed}, {who}:\n{}", draw(&scenario, &run.steps));
            steps += run.steps.len();
        }
    }
    let all = runs * models.len() as u64;
    println!("{side:?}: {all} runs, {whole} of them to their end, {steps} steps");
    assert!(whole * 5 >= all * 4, "only {whole} of {all} runs reached their end");
    seen
}

#[test]
fn a_ctx_rank_does_what_the_models_say() {
    assert_eq!(replay(Side::Ctx), BTreeSet::from(Seen::ALL));
}

#[test]
fn a_gen_rank_does_what_the_models_say() {
    assert_eq!(replay(Side::Gen), BTreeSet::from(Seen::ALL));
}
