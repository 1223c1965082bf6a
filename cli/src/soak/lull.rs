//! One pair at a time gets no requests, so that its links expire or just fail to.

use std::time::Duration;

use super::fleet::{INSTANCES, pairs};
use super::instance::World;
use super::talk::Feature;
use super::traffic::Traffic;

#[derive(Default)]
pub struct Lull {
    /// Known once the pair's open requests have ended.
    until: Option<Duration>,
}

impl Lull {
    /// Returns the pair whose lull has just ended, if any.
    pub fn advance(&mut self, traffic: &mut Traffic, world: &mut World) -> Option<[usize; 2]> {
        let Some(pair) = traffic.lulled else {
            let expiring = pairs().filter(|pair| pair.iter().any(|&at| INSTANCES[at].lasting));
            (traffic.lulled, self.until) = (world.rng.choice(Vec::from_iter(expiring)), None);
            return None;
        };
        if self.until.is_none() && !traffic.is_open(pair) {
            // A link closes one to two idle timeouts after its last request. A short run must see
            // that once, so its lulls are the longest until then.
            let share = if world.tally.has(Feature::IdleExpiry) { world.rng.f32() } else { 1.0 };
            let length = world.fleet.timing.idle_timeout().mul_f32(1.0 + 1.5 * share);
            self.until = Some(world.now + length);
        }
        traffic.lulled.take_if(|_| self.until.is_some_and(|until| until <= world.now))
    }
}
