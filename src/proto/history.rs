//! A bounded memory of ended requests. Every rank of a voting team sees the same rulings in the
//! same order, so all of them hold the same history.

use std::collections::{BTreeMap, VecDeque};

use super::{RequestId, Side};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct History {
    capacity: usize,
    /// How many sends have ended. The n-th has stamp n.
    stamp: u64,
    recent: VecDeque<RequestId>,
    latest: BTreeMap<RequestId, u64>,
    /// Ids that ended without some rank, whose late submission must not pair with a newer one.
    missed: VecDeque<(Side, RequestId)>,
    /// Ids whose last receives failed, and how many did.
    retries: VecDeque<(RequestId, u32)>,
}

/// Misses and failed receives are rare and are searched linearly, so fewer are kept.
const MAX_RARE: usize = 1024;

impl History {
    pub fn new(capacity: usize) -> Self {
        let (recent, latest, missed, retries) = Default::default();
        Self { capacity, stamp: 0, recent, latest, missed, retries }
    }

    pub fn stamp(&self) -> u64 {
        self.stamp
    }

    /// Sends stamped up to here are forgotten.
    fn floor(&self) -> u64 {
        self.stamp - self.recent.len() as u64
    }

    /// The lowest stamp of a ticket that cannot name an ended send of this id.
    pub fn fresh_from(&self, id: RequestId) -> u64 {
        self.latest.get(&id).copied().unwrap_or(self.floor())
    }

    /// Whether a send of this id is known to have ended.
    pub fn remembers(&self, id: RequestId) -> bool {
        self.latest.contains_key(&id)
    }

    /// How many receives of this id have failed since one completed.
    pub fn retries(&self, id: RequestId) -> u32 {
        self.retries.iter().find(|entry| entry.0 == id).map_or(0, |entry| entry.1)
    }

    pub fn receive_ended(&mut self, id: RequestId, failed: bool) {
        let place = self.retries.iter().position(|entry| entry.0 == id);
        let earlier = place.and_then(|place| self.retries.remove(place)).map_or(0, |entry| entry.1);
        if failed {
            self.retries.push_front((id, earlier.saturating_add(1)));
            self.retries.truncate(MAX_RARE);
        }
    }

    pub fn send_ended(&mut self, id: RequestId) {
        self.stamp += 1;
        self.recent.push_back(id);
        self.latest.insert(id, self.stamp);
        if self.recent.len() > self.capacity
            && let Some(oldest) = self.recent.pop_front()
            && self.latest.get(&oldest) == Some(&self.floor())
        {
            self.latest.remove(&oldest);
        }
    }

    pub fn was_missed(&self, side: Side, id: RequestId) -> bool {
        self.missed.contains(&(side, id))
    }

    pub fn miss(&mut self, side: Side, id: RequestId) {
        self.missed.push_front((side, id));
        self.missed.truncate(MAX_RARE);
    }
}
