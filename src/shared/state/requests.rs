//! Requests as their handles use them, with their times, shipments and logs.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::SharedState;
use crate::config::FOREVER;
use crate::observe::Shipment;
use crate::pool::BlockSet;
use crate::proto::{Attempt, Finished, Input, Reported, RequestResult, Side, Submission};
use crate::shared::InFlight;
use crate::shared::deferred::{LogEvent, RequestSpan};
use crate::shared::signal::Signal;
use crate::{Cause, Error, Readiness, Result};

/// A submission, with what the core has no use for.
pub struct NewRequest {
    pub submission: Submission,
    pub(crate) set: Arc<BlockSet>,
    pub readiness: Option<Readiness>,
    pub timeout: Option<Duration>,
    pub ask_timeout: Option<Duration>,
    pub detached: bool,
    pub span: RequestSpan,
}

/// An attached request's final state, with all that its handle gets.
#[derive(Debug)]
pub struct Ending {
    pub result: RequestResult,
    /// Absent if the blocks are in quarantine.
    pub(crate) set: Option<Arc<BlockSet>>,
    pub shipments: Vec<Shipment>,
    pub duration: Duration,
}

/// A final state without its blocks, as a poll or a detached request's handle gets it.
#[derive(Clone, Debug)]
pub struct Receipt {
    /// The request and its result.
    pub reported: Reported,
    /// What it exchanged with each rank of the other side.
    pub shipments: Vec<Shipment>,
    /// From its submission to its final state.
    pub duration: Duration,
}

/// A request's shipments. Most have one, which the driver notes without allocating.
#[derive(Clone, Default)]
enum Shipments {
    #[default]
    None,
    One(Shipment),
    Many(Vec<Shipment>),
}

impl Shipments {
    fn push(&mut self, shipment: Shipment) {
        match self {
            Self::None => *self = Self::One(shipment),
            Self::One(first) => *self = Self::Many(vec![*first, shipment]),
            Self::Many(all) => all.push(shipment),
        }
    }

    fn as_mut_slice(&mut self) -> &mut [Shipment] {
        match self {
            Self::None => &mut [],
            Self::One(only) => std::slice::from_mut(only),
            Self::Many(all) => all,
        }
    }

    fn into_vec(self) -> Vec<Shipment> {
        match self {
            Self::None => Vec::new(),
            Self::One(only) => vec![only],
            Self::Many(all) => all,
        }
    }
}

/// What is measured of a request, and who waits for its end.
pub(super) struct Tracking {
    pub submitted: Instant,
    pub timeout: Duration,
    /// Takes the place of `timeout` until a send's askers are in.
    pub ask_timeout: Option<Duration>,
    pub armed: bool,
    /// Zero while it is open.
    duration: Duration,
    shipments: Shipments,
    /// Present while it is open.
    span: Option<RequestSpan>,
    task: Option<Waker>,
    threads: Vec<Arc<Signal>>,
}

impl Tracking {
    fn new(timeout: Duration, span: Option<RequestSpan>) -> Self {
        let (ask_timeout, duration, shipments, task, threads) = Default::default();
        Self {
            submitted: Instant::now(),
            timeout,
            ask_timeout,
            armed: false,
            duration,
            shipments,
            span,
            task,
            threads,
        }
    }
}

impl SharedState {
    /// Opens a request, or hands its blocks back. `first` is the input that its readiness event
    /// holds back.
    pub(crate) fn submit(
        &mut self,
        request: NewRequest,
        first: impl FnOnce(Attempt) -> Option<Input>,
    ) -> Result<Attempt, (Error, Option<Arc<BlockSet>>)> {
        let NewRequest { submission, set, readiness, timeout, ask_timeout, detached, span } =
            request;
        let submitted =
            self.endpoint.submit(submission, InFlight(Some(set)), detached, &mut self.outputs);
        let attempt = submitted.map_err(|(error, lease)| (error, lease.into_quiet()))?;
        let timeout = timeout.unwrap_or(self.default_timeout).min(FOREVER);
        let ask_timeout = ask_timeout.map(|it| it.min(FOREVER));
        self.tracking
            .insert(attempt, Tracking { ask_timeout, ..Tracking::new(timeout, Some(span)) });
        self.carry_out();
        self.step_after_awaited(attempt, readiness, first(attempt));
        Ok(attempt)
    }

    pub fn count_refusal(&mut self, side: Side, cause: Cause) {
        *self.metrics.side(side).refused.entry(cause).or_default() += 1;
    }

    /// Gives a stream more blocks. If it has been reported already, they stay the caller's.
    pub(crate) fn add_blocks(&mut self, attempt: Attempt, more: &Arc<BlockSet>) -> Result<()> {
        if let Some(lease) = self.endpoint.lease_mut(attempt) {
            let tables = lease.add(more)?;
            self.step(Input::AddBlocks { attempt, tables });
        }
        Ok(())
    }

    pub(super) fn note_shipment(&mut self, attempt: Attempt, shipment: Shipment) {
        if let Some(Tracking { shipments, span: Some(span), .. }) = self.tracking.get_mut(&attempt)
        {
            self.deferred.logs.push(LogEvent::Moved(span.clone(), shipment));
            shipments.push(shipment);
        }
    }

    pub(super) fn warn(&mut self, attempt: Attempt, warning: &'static str) {
        let span = self.tracking.get(&attempt).and_then(|request| request.span.clone());
        self.deferred.logs.extend(span.map(|span| LogEvent::Warning(span, warning)));
    }

    pub(super) fn note_ending(
        &mut self,
        Finished { attempt, side, result, .. }: Finished<InFlight>,
    ) {
        let Some(request) = self.tracking.get_mut(&attempt) else { return };
        let Some(span) = request.span.take() else { return };
        let (metrics, elapsed) = (self.metrics.side(side), request.submitted.elapsed());
        request.duration = elapsed;
        let shipments = request.shipments.as_mut_slice();
        shipments.sort_by_key(|shipment| shipment.rank);
        self.deferred.logs.push(match result {
            Ok(_) => {
                let bytes = shipments.iter().map(|shipment| shipment.bytes).sum::<u64>();
                metrics.completed += 1;
                metrics.bytes += bytes;
                metrics.latency.record(elapsed);
                LogEvent::Completed(span, bytes, elapsed)
            }
            Err(error) => {
                *metrics.failed.entry(error.cause()).or_default() += 1;
                LogEvent::Failed(span, error, elapsed)
            }
        });
        self.deferred.tasks.extend(request.task.take());
        self.deferred.signals.append(&mut request.threads);
    }

    pub(super) fn stop_tracking(&mut self, attempt: Attempt) {
        self.tracking.remove(&attempt);
    }

    pub(super) fn receipt(&self, reported: Reported) -> Receipt {
        let measured = |it: &Tracking| (it.shipments.clone().into_vec(), it.duration);
        let (shipments, duration) =
            self.tracking.get(&reported.attempt).map(measured).unwrap_or_default();
        Receipt { reported, shipments, duration }
    }

    /// Spends an attached request's handle on its final state, if it has one.
    pub fn take(&mut self, attempt: Attempt) -> Option<Ending> {
        let (result, lease) = self.endpoint.take(attempt, &mut self.outputs)?;
        let measured = |it: Tracking| (it.shipments.into_vec(), it.duration);
        let (shipments, duration) =
            self.tracking.remove(&attempt).map(measured).unwrap_or_default();
        self.carry_out();
        Some(Ending { result, set: lease.and_then(InFlight::into_quiet), shipments, duration })
    }

    /// A detached request's final state, if it has one, and whether this call reports it.
    pub fn show(&mut self, attempt: Attempt) -> Option<(Receipt, bool)> {
        let (reported, reports) = self.drive(|endpoint, out| endpoint.show(attempt, out))?;
        Some((self.receipt(reported), reports))
    }

    /// The next poll reports this detached request again.
    pub fn report_again(&mut self, Receipt { reported, shipments, duration }: Receipt) {
        let shipments = Shipments::Many(shipments);
        let tracking = Tracking { shipments, duration, ..Tracking::new(Duration::ZERO, None) };
        self.tracking.get_or_insert(reported.attempt, tracking);
        self.endpoint.report_again(reported);
    }

    /// Returns whether the team must now vote in the background.
    pub fn drop_handle(&mut self, attempt: Attempt) -> bool {
        self.replace_task(attempt, None);
        self.drive(|endpoint, out| endpoint.drop_handle(attempt, out));
        self.endpoint.needs_rounds() && self.endpoint.outcomes().is_open(attempt)
    }

    /// Asks for rounds until the request ends, and then wakes the task if there is one.
    pub fn watch(&mut self, attempt: Attempt, task: Option<Waker>) {
        self.endpoint.watch(attempt);
        if task.is_some() {
            self.replace_task(attempt, task);
        }
    }

    /// A waker may be the last owner of a task that holds handles, so none is dropped here.
    fn replace_task(&mut self, attempt: Attempt, mut task: Option<Waker>) {
        if let Some(request) = self.tracking.get_mut(&attempt).filter(|it| it.span.is_some()) {
            std::mem::swap(&mut request.task, &mut task);
        }
        self.deferred.drops.extend(task.map(|task| Box::new(task) as Box<dyn Send>));
    }

    /// A signal for the request's end, unless that has come already.
    pub(in crate::shared) fn signal_at_ending(&mut self, attempt: Attempt) -> Option<Arc<Signal>> {
        let request = self.tracking.get_mut(&attempt).filter(|request| request.span.is_some())?;
        request.threads.push(Arc::default());
        request.threads.last().cloned()
    }

    pub(in crate::shared) fn cancel_signal(&mut self, attempt: Attempt, signal: &Arc<Signal>) {
        if let Some(request) = self.tracking.get_mut(&attempt) {
            request.threads.retain(|other| !Arc::ptr_eq(other, signal));
        }
    }
}
