//! The instants at which the core's timers expire.

use std::collections::BTreeSet;
use std::time::Instant;

use foldhash::HashMap;

use crate::proto::{Attempt, Timer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    Core(Timer),
    /// A request has drained for half its time.
    Stuck(Attempt),
}

#[derive(Debug, Default)]
pub struct Alarms {
    by_time: BTreeSet<(Instant, Alarm)>,
    by_name: HashMap<Alarm, Instant>,
}

impl Alarms {
    pub fn set(&mut self, alarm: Alarm, at: Instant) {
        self.clear(alarm);
        self.by_name.insert(alarm, at);
        self.by_time.insert((at, alarm));
    }

    pub fn get(&self, alarm: Alarm) -> Option<Instant> {
        self.by_name.get(&alarm).copied()
    }

    pub fn clear(&mut self, alarm: Alarm) {
        if let Some(at) = self.by_name.remove(&alarm) {
            self.by_time.remove(&(at, alarm));
        }
    }

    #[cfg(feature = "internals")]
    pub fn hasten(&mut self, alarm: Alarm) {
        if self.by_name.contains_key(&alarm) {
            self.set(alarm, Instant::now());
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|first| first.0)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Alarm> {
        let &(_, alarm) = self.by_time.first().filter(|first| first.0 <= now)?;
        self.clear(alarm);
        Some(alarm)
    }
}
