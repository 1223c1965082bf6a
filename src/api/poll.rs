//! What polls take and return.

use std::time::{Duration, Instant};

use crate::config::FOREVER;
use crate::{Config, Error, RequestId, Side};

/// How long a poll may block. Every rank of a team should pass the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    pub(super) at_least: usize,
    bound: Option<Duration>,
}

impl Wait {
    /// Report what has ended, without waiting for more.
    pub const NONE: Self = Self::at_least(0);

    /// Wait for every open request, for at most the transfer timeout and the drain timeout.
    pub const ALL: Self = Self::at_least(usize::MAX);

    /// Wait until `n` requests have ended or none is open, for at most the side's configured
    /// interval. Failures count.
    pub const fn at_least(n: usize) -> Self {
        Self { at_least: n, bound: None }
    }

    /// Sets the longest wait.
    #[must_use]
    pub const fn within(self, bound: Duration) -> Self {
        Self { bound: Some(bound), ..self }
    }

    pub(super) fn until(self, side: Side, config: &Config) -> Instant {
        let configured = match side {
            _ if self.at_least == usize::MAX => config.kv_transfer_timeout + config.drain_timeout,
            Side::Ctx => config.kv_transfer_sender_future_timeout,
            Side::Gen => config.kv_transfer_poll_interval,
        };
        Instant::now() + self.bound.unwrap_or(configured).min(FOREVER)
    }
}

/// The requests that have ended since the last poll, by id. Each is reported once, and only when
/// its handle's `wait` returns at once. One whose handle is gone is not reported.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Those in state COMPLETED.
    pub completed: Vec<RequestId>,
    /// Those in state TRANS_ERROR, cancelled ones included.
    pub failed: Vec<(RequestId, Error)>,
}

impl Report {
    pub(super) fn new(mut ended: Vec<(RequestId, Option<Error>)>) -> Self {
        ended.sort_by_key(|entry| entry.0);
        let mut report = Self::default();
        for (id, error) in ended {
            match error {
                None => report.completed.push(id),
                Some(error) => report.failed.push((id, error)),
            }
        }
        report
    }
}

/// What gen has said about requests that ctx has not submitted, by id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prepared {
    /// Every gen rank has asked every ctx rank, so prefill can be scheduled.
    pub asked: Vec<RequestId>,
    /// Gen has cancelled or declined, so a send would fail.
    pub withdrawn: Vec<RequestId>,
}
