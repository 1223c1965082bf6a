//! A bounded memory of ended requests. Every rank of a team sees the same rulings in the same
//! order, so all of them hold the same history.

use std::collections::{BTreeMap, VecDeque};

use super::{RequestId, Side};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct History {
    capacity: usize,
    /// How many sends have ended. The n-th has stamp n.
    stamp: u64,
    recent: VecDeque<RequestId>,
    latest: BTreeMap<RequestId, u64>,
    /// Ids that ended without some rank, whose late submission must not pair with a newer one.
    missed: VecDeque<(Side, RequestId)>,
}

/// Misses are rare and searched in turn, so fewer are kept.
const MAX_MISSED: usize = 1024;

impl History {
    pub fn new(capacity: usize) -> Self {
        let (recent, latest, missed) = Default::default();
        Self { capacity, stamp: 0, recent, latest, missed }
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
        self.missed.truncate(MAX_MISSED);
    }
}
