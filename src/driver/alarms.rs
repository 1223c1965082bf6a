//! The instants at which the core's timers expire.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

use foldhash::HashMap;

use crate::proto::{Attempt, AttemptMap, Timer};

/// The queue may have this many cleared alarms, and one more for each that is set.
const SLACK: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Alarm {
    Core(Timer),
    /// A request has drained for half its time.
    Stuck(Attempt),
}

#[derive(Debug, Default)]
pub struct Alarms {
    /// Every request has a deadline, and few have any other alarm.
    deadlines: AttemptMap<Instant>,
    others: HashMap<Alarm, Instant>,
    /// Nearly every alarm is cleared before it is due, so those are swept out in bulk.
    queue: BinaryHeap<Reverse<(Instant, Alarm)>>,
}

impl Alarms {
    pub fn set(&mut self, alarm: Alarm, at: Instant) {
        match alarm {
            Alarm::Core(Timer::Deadline(attempt)) => self.deadlines.insert(attempt, at),
            _ => drop(self.others.insert(alarm, at)),
        }
        self.queue.push(Reverse((at, alarm)));
        if self.queue.len() > SLACK + 2 * self.len() {
            self.queue.clear();
            let deadlines =
                self.deadlines.iter().map(|(it, &at)| (at, Alarm::Core(Timer::Deadline(it))));
            let others = self.others.iter().map(|(&alarm, &at)| (at, alarm));
            self.queue.extend(deadlines.chain(others).map(Reverse));
        }
    }

    fn len(&self) -> usize {
        self.deadlines.len() + self.others.len()
    }

    pub fn get(&self, alarm: Alarm) -> Option<Instant> {
        match alarm {
            Alarm::Core(Timer::Deadline(attempt)) => self.deadlines.get(&attempt).copied(),
            _ => self.others.get(&alarm).copied(),
        }
    }

    pub fn clear(&mut self, alarm: Alarm) {
        match alarm {
            Alarm::Core(Timer::Deadline(attempt)) => self.deadlines.remove(&attempt),
            _ => self.others.remove(&alarm),
        };
    }

    #[cfg(feature = "internals")]
    pub fn hasten(&mut self, alarm: Alarm) {
        if self.get(alarm).is_some() {
            self.set(alarm, Instant::now());
        }
    }

    /// No alarm is due before this.
    pub fn next(&self) -> Option<Instant> {
        self.queue.peek().filter(|_| self.len() > 0).map(|first| first.0.0)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Alarm> {
        while let Some(&Reverse((at, alarm))) = self.queue.peek().filter(|first| first.0.0 <= now) {
            self.queue.pop();
            if self.get(alarm) == Some(at) {
                self.clear(alarm);
                return Some(alarm);
            }
        }
        None
    }
}

#[test]
fn only_the_last_setting_of_an_alarm_rings_and_cleared_ones_do_not_pile_up() {
    let (mut alarms, start) = (Alarms::default(), Instant::now());
    let after = |seconds| start + std::time::Duration::from_secs(seconds);
    let [early, moved] = [1, 2].map(|it| Alarm::Stuck(Attempt(it)));
    alarms.set(early, after(2));
    for attempt in 3..10_000 {
        alarms.set(Alarm::Stuck(Attempt(attempt)), after(1));
        alarms.clear(Alarm::Stuck(Attempt(attempt)));
    }
    assert!(alarms.queue.len() < 2 * SLACK);
    [1, 3, 3].into_iter().for_each(|seconds| alarms.set(moved, after(seconds)));
    assert_eq!([2, 2].map(|it| alarms.pop_due(after(it))), [Some(early), None]);
    assert_eq!(alarms.next(), Some(after(3)));
    assert_eq!([3, 9].map(|it| alarms.pop_due(after(it))), [Some(moved), None]);
}
