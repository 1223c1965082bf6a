//! The state as operators see it.

use std::time::Duration;

use super::SharedState;
use crate::observe::{Metrics, RequestStatus, Status};
use crate::{Error, Side};

impl SharedState {
    fn quarantined(&self) -> impl Iterator<Item = (u32, u32)> {
        self.core().quarantined().flat_map(|lease| &lease.0).flat_map(|set| set.blocks())
    }

    pub fn status(&self) -> Status {
        let requests = self.core().open_requests().map(|open| RequestStatus {
            id: open.id,
            side: open.side,
            age: self
                .tracking
                .get(&open.attempt)
                .map_or(Duration::ZERO, |it| it.submitted.elapsed()),
            waits_for: open.describe(),
        });
        Status {
            stopped: self.core().stopped().map(Error::to_string),
            requests: requests.collect(),
            links: self.links.values().cloned().collect(),
            quarantined: self.quarantined().collect(),
        }
    }

    /// Everything but the pool's usage.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = self.metrics.clone();
        for side in [Side::Ctx, Side::Gen] {
            metrics.side(side).open = self.endpoint.outcomes().open(side) as u64;
        }
        let (made, granted) = self.core().holds();
        Metrics {
            holds: made as u64,
            granted_holds: granted as u64,
            quarantined_blocks: self.quarantined().count() as u64,
            unclaimed: self.core().parked() as u64,
            links: self.links.len() as u64,
            ..metrics
        }
    }
}
