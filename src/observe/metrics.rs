//! Counters since a transceiver started, and its gauges now.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Backend, Cause, Side, Usage};

const LATENCY_BOUNDS: [f64; 16] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    10.0, 60.0,
];

/// Durations, counted in fixed buckets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    counts: [u64; LATENCY_BOUNDS.len() + 1],
    sum: Duration,
}

impl Histogram {
    pub(crate) fn record(&mut self, value: Duration) {
        self.counts[LATENCY_BOUNDS.partition_point(|&bound| bound < value.as_secs_f64())] += 1;
        self.sum += value;
    }

    /// Each bucket's upper bound in seconds, and how many values fell in that bucket alone. The
    /// last bound is infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        LATENCY_BOUNDS.into_iter().chain([f64::INFINITY]).zip(self.counts)
    }

    /// How many values there were.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Their total.
    pub fn sum(&self) -> Duration {
        self.sum
    }
}

/// The figures of a transceiver's sends, or of its receives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SideMetrics {
    /// Requests in progress now.
    pub open: u64,
    /// Requests that completed.
    pub completed: u64,
    /// Requests that failed after they were admitted.
    pub failed: BTreeMap<Cause, u64>,
    /// Requests that were not admitted.
    pub refused: BTreeMap<Cause, u64>,
    /// The cache bytes of completed requests.
    pub bytes: u64,
    /// From submission to completion.
    pub latency: Histogram,
}

/// A snapshot for a metrics exporter. It holds no text from a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// The ctx side.
    pub sends: SideMetrics,
    /// The gen side.
    pub receives: SideMetrics,
    /// The pool's blocks.
    pub usage: Usage,
    /// Held blocks whose copies could not be shown to have stopped.
    pub quarantined_blocks: u64,
    /// Asks and declines that wait for their sends.
    pub unclaimed: u64,
    /// Holds that this rank has on tickets.
    pub holds: u64,
    /// Holds that gen ranks have on this rank's sends.
    pub granted_holds: u64,
    /// Links that are set up.
    pub links: u64,
    /// Connections that have closed, by why.
    pub closed_connections: BTreeMap<Cause, u64>,
    /// How often a back end was passed over on this rank, because it was busy or its path failed.
    /// On a host with RDMA devices, `ucx` counts whatever the reason.
    pub failed_setups: BTreeMap<Backend, u64>,
}

impl Metrics {
    pub(crate) fn side(&mut self, side: Side) -> &mut SideMetrics {
        match side {
            Side::Ctx => &mut self.sends,
            Side::Gen => &mut self.receives,
        }
    }
}
