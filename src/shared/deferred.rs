//! What a change of the shared state leaves to be done once the lock is free.
//!
//! Subscribers, wakers and the owners of blocks are the caller's code. Under the lock, a slow one
//! would stall every thread, and one that called kvferry would deadlock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tracing::Span;

use super::signal::Signal;
use crate::{Error, RequestId, Shipment};

/// A request's span, which can be cloned without calling the subscriber.
#[derive(Clone)]
pub struct RequestSpan(Option<Arc<Span>>);

impl RequestSpan {
    pub fn new(span: Span) -> Self {
        Self((!span.is_disabled()).then(|| span.into()))
    }

    fn id(&self) -> Option<tracing::Id> {
        self.0.as_ref()?.id()
    }
}

pub enum LogEvent {
    Moved(RequestSpan, Shipment),
    Completed(RequestSpan, u64, Duration),
    Failed(RequestSpan, Error, Duration),
    Warning(RequestSpan, &'static str),
    HoldFailed(RequestId, Error),
}

impl LogEvent {
    fn emit(self) {
        match self {
            Self::Moved(span, Shipment { rank, backend, bytes }) => {
                tracing::debug!(parent: span.id(), rank, %backend, bytes, "moved");
            }
            Self::Completed(span, bytes, elapsed) => {
                tracing::debug!(parent: span.id(), bytes, ?elapsed, "completed");
            }
            Self::Failed(span, error, elapsed) => {
                tracing::warn!(parent: span.id(), %error, ?elapsed, "failed");
            }
            Self::Warning(span, warning) => tracing::warn!(parent: span.id(), "{warning}"),
            Self::HoldFailed(id, error) => tracing::info!(id, %error, "a hold ended early"),
        }
    }
}

#[derive(Default)]
pub struct Deferred {
    pub logs: Vec<LogEvent>,
    pub signals: Vec<Arc<Signal>>,
    pub tasks: Vec<Waker>,
    /// Values whose destructors may run the caller's code.
    pub drops: Vec<Box<dyn Send>>,
}

impl Deferred {
    /// A panic in the caller's code stops neither this thread nor the other actions.
    pub fn run(self) {
        fn each<T>(items: Vec<T>, act: impl Fn(T)) {
            for item in items {
                let _ = catch_unwind(AssertUnwindSafe(|| act(item)));
            }
        }
        self.signals.iter().for_each(|signal| signal.raise());
        each(self.tasks, Waker::wake);
        each(self.drops, drop);
        each(self.logs, LogEvent::emit);
    }
}
