//! Overload: one gen gets more receives at once than it can finish by their deadlines.

use super::fleet::{MAX_SURGE, pairs};
use super::instance::{Instance, World};
use super::script::Script;
use super::talk::Feature;
use super::traffic::Traffic;

/// How many receives the first surge has.
const FIRST_SIZE: u32 = MAX_SURGE / 4;

/// How many requests come between surges, for each that a pair may have open: until one has been
/// too much, and afterwards.
const FIRST_GAP: u64 = 20;
const GAP: u64 = 200;

#[derive(Default)]
pub struct Surges {
    /// The count of requests at which the next is due.
    next: u64,
    /// The last one's size, and how many receives had been shed before it.
    last: Option<(u32, u64)>,
}

impl Surges {
    /// Starts a surge if one is due. They grow until they are too much for this machine.
    pub fn advance(
        &mut self,
        traffic: &mut Traffic,
        instances: &mut [Instance],
        world: &mut World,
    ) {
        if world.tally.requests < self.next || traffic.has_surge() {
            return;
        }
        let is_fit = |pair @ &[ctx, generation]: &[usize; 2]| {
            world.fleet.takes_surges(generation)
                && !instances[ctx].is_release
                && traffic.has_room(*pair, instances)
        };
        let Some(pair) = world.rng.choice(Vec::from_iter(pairs().filter(is_fit))) else { return };
        let (serial, shed) = (world.tally.requests, world.tally.count(Feature::Overload));
        let size = match self.last {
            None => FIRST_SIZE,
            Some((size, before)) if before == shed => MAX_SURGE.min(2 * size),
            Some((size, _)) => size,
        };
        self.last = Some((size, shed));
        let may_shed = size < MAX_SURGE || world.fleet.reaches(Feature::Overload);
        let gap = if shed == 0 && may_shed { FIRST_GAP } else { GAP };
        self.next = serial + u64::from(size) + gap * world.fleet.pair_requests() as u64;
        let script = Script::surge(serial, size, world.fleet.timing.deadline);
        traffic.start(script, pair, instances, world);
    }
}
