//! Queues the library's `tracing` events for `kvferry/_logging.py`, without the GIL.
//!
//! This is a subscriber of its own because `tracing-subscriber` keeps process-wide locks, which a
//! forked child could inherit locked.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::num::NonZeroU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Condvar, LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use pyo3::prelude::*;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, span};

use crate::blocking::lock;

/// Records below `WARNING` are dropped when this many wait, and all others at twice as many.
const MAX_RECORDS: usize = 4096;
const MAX_MESSAGE_BYTES: usize = 4096;

/// The lowest level that the Python logger takes.
static THRESHOLD: AtomicI64 = AtomicI64::new(i64::MAX);

fn python_level(level: Level) -> i64 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

/// The level, seconds since the epoch, file, line and message.
type Record = (i64, f64, &'static str, u32, String);

struct OpenSpan {
    text: String,
    handles: usize,
}

#[derive(Default)]
struct Backlog {
    records: Vec<Record>,
    dropped: u64,
    closed: bool,
}

/// One process's log. Nobody waits for the GIL while holding either lock.
#[derive(Default)]
struct Log {
    spans: Mutex<HashMap<span::Id, OpenSpan>>,
    backlog: Mutex<Backlog>,
    changed: Condvar,
    /// Set in a forked child, where a thread that no longer exists may hold the locks above.
    successor: OnceLock<Box<Log>>,
}

fn log() -> &'static Log {
    static FIRST: LazyLock<Log> = LazyLock::new(Log::default);
    let mut log = &*FIRST;
    while let Some(successor) = log.successor.get() {
        log = successor;
    }
    log
}

/// Appends fields as `message name=value name=value`.
struct FieldWriter<'a> {
    text: &'a mut String,
    separator: &'static str,
}

impl<'a> FieldWriter<'a> {
    fn new(text: &'a mut String) -> Self {
        Self { text, separator: "" }
    }
}

impl Visit for FieldWriter<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.text.push_str(std::mem::replace(&mut self.separator, " "));
        if field.name() != "message" {
            self.text.extend([field.name(), "="]);
        }
        let _ = write!(self.text, "{value:?}");
    }
}

struct Subscriber;

impl tracing::Subscriber for Subscriber {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // The threshold can change at any time.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // A span has no record of its own. It names the request in its events, up to warnings.
        let level = if metadata.is_span() { Level::WARN } else { *metadata.level() };
        python_level(level) >= THRESHOLD.load(Relaxed)
    }

    fn new_span(&self, attributes: &span::Attributes<'_>) -> span::Id {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let number = NonZeroU64::MIN.saturating_add(OPENED.fetch_add(1, Relaxed));
        let (id, mut text) = (span::Id::from_non_zero_u64(number), String::with_capacity(96));
        text.extend([attributes.metadata().name(), "{"]);
        attributes.record(&mut FieldWriter::new(&mut text));
        text.push_str("}: ");
        lock(&log().spans).insert(id.clone(), OpenSpan { text, handles: 1 });
        id
    }

    fn clone_span(&self, id: &span::Id) -> span::Id {
        if let Some(span) = lock(&log().spans).get_mut(id) {
            span.handles += 1;
        }
        id.clone()
    }

    fn try_close(&self, id: span::Id) -> bool {
        let mut spans = lock(&log().spans);
        let Some(span) = spans.get_mut(&id) else { return false };
        span.handles -= 1;
        span.handles == 0 && spans.remove(&id).is_some()
    }

    fn event(&self, event: &Event<'_>) {
        let (log, metadata) = (log(), event.metadata());
        let span = event.parent().and_then(|id| Some(lock(&log.spans).get(id)?.text.clone()));
        let mut message = span.unwrap_or_default();
        event.record(&mut FieldWriter::new(&mut message));
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let (file, line) = (metadata.file().unwrap_or(""), metadata.line().unwrap_or(0));

        // A flood of debug records must leave room for the warning that explains it.
        let room = if *metadata.level() <= Level::WARN { 2 * MAX_RECORDS } else { MAX_RECORDS };
        let mut backlog = lock(&log.backlog);
        if backlog.records.len() >= room {
            backlog.dropped += 1;
            return;
        }
        backlog.records.push((python_level(*metadata.level()), time, file, line, message));
        if backlog.records.len() == 1 {
            log.changed.notify_one();
        }
    }

    // The library gives a span all its fields at once, and names each event's parent.
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The queue of records, as Python sees it.
#[pyclass(frozen, module = "kvferry._native")]
pub struct LogQueue;

#[pymethods]
impl LogQueue {
    #[new]
    fn new() -> Self {
        // The extension has its own copy of `tracing`, so only an earlier call can have set one.
        let _ = tracing::subscriber::set_global_default(Subscriber);
        // Initialised now, so that no fork can catch another thread doing it.
        log();
        Self
    }

    fn set_level(&self, level: i64) {
        THRESHOLD.store(level, Relaxed);
    }

    fn take(&self, py: Python<'_>) -> Option<(Vec<Record>, u64)> {
        py.detach(|| {
            let idle = |backlog: &mut Backlog| backlog.records.is_empty() && !backlog.closed;
            let woken = log().changed.wait_while(lock(&log().backlog), idle);
            let Backlog { records, dropped, .. } =
                &mut *woken.unwrap_or_else(PoisonError::into_inner);
            (!records.is_empty()).then(|| (std::mem::take(records), std::mem::take(dropped)))
        })
    }

    fn close(&self) {
        lock(&log().backlog).closed = true;
        log().changed.notify_all();
    }

    fn reset_after_fork(&self) {
        log().successor.get_or_init(Box::default);
    }
}
