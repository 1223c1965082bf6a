//! The state as operators see it.

use std::time::Duration;

use super::State;
use crate::Error;
use crate::observe::{Metrics, RequestStatus, Status};

impl State {
    fn quarantined(&self) -> impl Iterator<Item = (u32, u32)> {
        self.core.quarantined().flat_map(|lease| &lease.0).flat_map(|set| set.blocks())
    }

    pub fn status(&self) -> Status {
        let requests = self.core.open_requests().map(|open| RequestStatus {
            id: open.id,
            side: open.side,
            age: self.slots.get(&open.attempt).map_or(Duration::ZERO, |it| it.submitted.elapsed()),
            waits_for: open.describe(),
        });
        Status {
            stopped: self.core.stopped().map(Error::to_string),
            requests: requests.collect(),
            links: self.links.values().cloned().collect(),
            quarantined: self.quarantined().collect(),
        }
    }

    /// Everything but the pool's usage.
    pub fn metrics(&self) -> Metrics {
        Metrics {
            quarantined_blocks: self.quarantined().count() as u64,
            unclaimed: self.core.parked() as u64,
            links: self.links.len() as u64,
            ..self.metrics.clone()
        }
    }
}
