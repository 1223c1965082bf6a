//! What polls take and return.

use std::time::{Duration, Instant};

use crate::config::FOREVER;
use crate::proto::{Collective, Interest, Interests, Reported};
use crate::shared::Receipt;
use crate::{Config, Error, RequestId, Side};

/// How long a poll may block. Every rank of a team should pass the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    at_least: usize,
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

    pub(crate) fn collective(self, side: Side) -> Collective {
        Collective::Poll { side, wanted: self.at_least }
    }

    pub(crate) fn until(self, side: Side, config: &Config) -> Instant {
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
    /// Those of the failed whose blocks are in quarantine, and must not be reused yet.
    pub quarantined: Vec<RequestId>,
    /// Requests whose blocks have left quarantine. Each was reported as quarantined, by this poll,
    /// an earlier one or its handle. Quarantine is each rank's own, so ranks may differ in both.
    pub released: Vec<RequestId>,
}

impl Report {
    pub(super) fn new(mut ended: Vec<Receipt>, released: Vec<RequestId>) -> Self {
        ended.sort_by_key(|receipt| receipt.reported.id);
        let mut report = Self { released, ..Self::default() };
        for Receipt { reported: Reported { id, result, quarantined, .. }, .. } in ended {
            report.quarantined.extend(quarantined.then_some(id));
            match result {
                Ok(_) => report.completed.push(id),
                Err(error) => report.failed.push((id, error)),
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
    /// Gen has cancelled or declined, so a send without [receivers](crate::SendRequest::with_receivers)
    /// would fail.
    pub withdrawn: Vec<RequestId>,
}

impl Prepared {
    pub(crate) fn new(interests: Interests) -> Self {
        let with = |wanted| interests.iter().filter(|it| it.1 == wanted).map(|it| it.0).collect();
        Self { asked: with(Interest::Asked), withdrawn: with(Interest::Withdrawn) }
    }
}
