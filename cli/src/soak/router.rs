//! The course of a run: storms of requests and faults, each followed by a calm and an audit.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use fastrand::Rng;

use super::content::MAX_TOKENS;
use super::fleet::{Fleet, INSTANCES, pairs};
use super::instance::{Instance, World};
use super::lull::Lull;
use super::script::{Script, weighted};
use super::surge::Surges;
use super::talk::{Fault, Feature};
use super::tally::{Footprint, Tally};
use super::traffic::Traffic;
use crate::children::Children;

const TICK: Duration = Duration::from_millis(5);

/// The most that one turn adds to the clock. A machine that stalls the router stalls the ranks too.
const LONGEST_TURN: Duration = Duration::from_millis(100);

/// A pair's first requests after a storm may still meet a link that is on its way down.
const FRESH_TRIES: u32 = 5;

/// A fault waits a while for this many, or a slow machine would do nothing but start processes.
const COMPLETIONS_PER_FAULT: u64 = 60;
const TINY_COMPLETIONS_PER_FAULT: u64 = 2000;

/// How long requests and faults go on.
#[derive(Clone, Copy)]
pub enum Length {
    Time(Duration),
    Requests(u64),
}

impl Length {
    /// The shares of the run after which it is audited.
    fn audits(self) -> Vec<f64> {
        match self {
            Self::Time(_) => vec![0.25, 1.0],
            Self::Requests(_) => (1..=8).map(|eighth| f64::from(eighth) / 8.0).collect(),
        }
    }

    fn share(self, requests: u64, seconds: f64) -> f64 {
        match self {
            Self::Time(length) => seconds / length.as_secs_f64(),
            Self::Requests(all) => requests as f64 / all as f64,
        }
    }
}

#[derive(PartialEq, Eq)]
enum Phase {
    Faults,
    NoProcessFaults,
    Over,
}

struct Router {
    world: World,
    instances: Vec<Instance>,
    traffic: Traffic,
    surges: Surges,
    turned: Instant,
}

pub fn run(fleet: Fleet, seed: u64, length: Length, overtime: Duration) -> Result<Tally> {
    let (rng, tally) = (Rng::with_seed(seed), Tally::default());
    let traffic = Traffic::new(fleet.pair_requests());
    let mut features = Feature::value_variants().to_vec();
    features.retain(|&feature| fleet.reaches(feature));
    let mut world = World { children: Children::new(), fleet, rng, tally, now: Duration::ZERO };
    let instances = (0..INSTANCES.len()).map(|place| Instance::start(place, &mut world));
    let instances = instances.collect::<Result<_>>()?;
    let mut router =
        Router { world, instances, traffic, surges: Surges::default(), turned: Instant::now() };
    router.heal()?;
    for share in length.audits() {
        let mut due = None;
        router.storm(|tally, elapsed| {
            if length.share(tally.requests, tally.seconds + elapsed.as_secs_f64()) < share {
                return Phase::Faults;
            }
            let limit = *due.get_or_insert(elapsed) + overtime;
            if share < 1.0 || elapsed >= limit {
                return Phase::Over;
            }
            match Vec::from_iter(features.iter().filter(|&&it| !tally.has(it)))[..] {
                [] => Phase::Over,
                // It counts only with no process fault nearby, which chance seldom allows.
                [Feature::IdleExpiry] => Phase::NoProcessFaults,
                _ => Phase::Faults,
            }
        })?;
        router.audit()?;
    }
    Ok(router.world.tally)
}

impl Router {
    /// Turns until `done` holds. After a finding it does nothing, and returns false.
    fn until(&mut self, mut done: impl FnMut(&mut Self) -> Result<bool>) -> Result<bool> {
        while self.world.tally.is_clean() {
            if done(self)? {
                return Ok(true);
            }
            self.turn()?;
        }
        Ok(false)
    }

    fn turn(&mut self) -> Result<()> {
        let Self { world, instances, traffic, turned, .. } = self;
        instances.iter_mut().for_each(|instance| instance.call_if_due(world));
        let mut until = Instant::now() + TICK;
        while let Some((child, event)) = world.children.next(until) {
            if let Some(owner) = instances.iter_mut().find(|it| it.children().any(|it| it == child))
            {
                owner.hear(child, event, world)?;
            }
            until = *turned;
        }
        world.now += std::mem::replace(turned, Instant::now()).elapsed().min(LONGEST_TURN);
        for place in 0..instances.len() {
            if let Some(news) = instances[place].collect(world)? {
                traffic.hear(place, news, instances, world);
            }
        }
        traffic.follow_up(instances, world);
        traffic.watch_for_hangs(instances, world);
        Ok(())
    }

    fn storm(&mut self, mut phase: impl FnMut(&Tally, Duration) -> Phase) -> Result<()> {
        let (started, mut next_fault) = (Instant::now(), self.world.now);
        let per_fault =
            if self.world.fleet.tiny { TINY_COMPLETIONS_PER_FAULT } else { COMPLETIONS_PER_FAULT };
        let mut served = self.world.tally.completed + per_fault;
        let mut lull = Lull::default();
        self.until(|Self { world, instances, traffic, surges, .. }| {
            let mut rested = lull.advance(traffic, world);
            surges.advance(traffic, instances, world);
            for pair in pairs() {
                while traffic.has_room(pair, instances) {
                    let (serial, ends) = (world.tally.requests, pair.map(|at| &instances[at]));
                    let mut script = Script::draw(&mut world.rng, serial, ends, &world.fleet);
                    script.receive.ends_lull = rested.take_if(|it| *it == pair).is_some();
                    traffic.start(script, pair, instances, world);
                }
            }
            let interval = world.fleet.timing.fault_interval;
            let grace = if world.tally.completed < served { 4 * interval } else { Duration::ZERO };
            let phase = phase(&world.tally, started.elapsed());
            if phase == Phase::Faults && next_fault + grace <= world.now {
                served = world.tally.completed + per_fault;
                next_fault = world.now + interval.mul_f32(2.0 * world.rng.f32());
                let faults = [
                    (5, Fault::Kill),
                    (3, Fault::Restart),
                    (3, Fault::ShortStop),
                    (2, Fault::LongStop),
                ];
                // Chance alone seldom kills a holder in a short run.
                let holder = traffic.holders().find(|&at| instances[at].can_suffer(Fault::Kill));
                let holder = holder.filter(|_| !world.tally.has(Feature::HolderKilled));
                let fault = holder.map_or(weighted(&mut world.rng, &faults), |_| Fault::Kill);
                let exposed = (0..instances.len()).filter(|&at| instances[at].can_suffer(fault));
                if let Some(victim) = holder.or(world.rng.choice(exposed.collect::<Vec<_>>())) {
                    instances[victim].strike(fault, world)?;
                }
            }
            Ok(phase == Phase::Over)
        })?;
        self.traffic.lulled = None;
        self.world.tally.seconds += started.elapsed().as_secs_f64();
        Ok(())
    }

    /// Waits until every instance is up and every request has ended.
    fn heal(&mut self) -> Result<bool> {
        self.until(|it| Ok(it.traffic.is_empty() && it.instances.iter().all(Instance::is_well)))
    }

    /// Has every pair complete a fresh request, then checks the pools. Notes what the lasting
    /// ranks hold, unless something was found before.
    fn audit(&mut self) -> Result<()> {
        self.heal()?;
        self.traffic.proven.clear();
        for tries in 0.. {
            let unproven: Vec<_> = pairs().filter(|it| !self.traffic.proven.contains(it)).collect();
            if unproven.is_empty() || !self.world.tally.is_clean() {
                break;
            }
            let Self { world, instances, traffic, .. } = self;
            for pair in unproven {
                if tries == FRESH_TRIES {
                    let [ctx, generation] = pair.map(|place| INSTANCES[place].name());
                    world.tally.hang(format!("service from {ctx} to {generation} did not resume"));
                    continue;
                }
                let (serial, deadline) = (world.tally.requests, world.fleet.timing.deadline);
                traffic.start(
                    Script::plain(serial, MAX_TOKENS / 4, deadline),
                    pair,
                    instances,
                    world,
                );
            }
            self.heal()?;
        }
        let timing = self.world.fleet.timing;
        // Links that are no longer needed close within a peer timeout.
        let settled = self.world.now + timing.peer_timeout;
        let limit = settled + timing.deadline + timing.patience;
        let quiet = |it: &Self| it.instances.iter().all(|it| it.is_well() && it.is_quiet());
        if !self.until(|it| Ok(it.world.now > if quiet(it) { settled } else { limit }))? {
            return Ok(());
        }
        let Self { world, instances, .. } = self;
        for instance in instances.iter_mut() {
            if !instance.is_quiet() {
                world.tally.violation(format!("{}'s tables did not empty", instance.spec.name()));
            }
            instance.audit(&mut world.tally);
        }
        let lasting = instances.iter().filter(|it| it.spec.lasting).flat_map(Instance::children);
        world.tally.audited(Footprint::of(lasting.map(|child| world.children.pid(child)))?);
        Ok(())
    }
}
