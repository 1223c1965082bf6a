//! The core, and the slots in which its final states wait for their handles.

mod snapshots;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{DriverCommand, DriverEvent, InFlight};
use crate::config::FOREVER;
use crate::limits::TICKET_HISTORY;
use crate::observe::{LinkStatus, Metrics, Shipment};
use crate::pool::BlockSet;
use crate::proto::{
    Attempt, Aux, Core, CoreConfig, Finished, Input, Output, RankId, RequestId, Side, Stage,
    Submission, Timer,
};
use crate::{Cause, Config, Error, Readiness, Result};

/// A request's final state, with all that its handle gets.
#[derive(Debug)]
pub struct Ending {
    pub result: Result<Option<Arc<Aux>>>,
    /// Absent if the blocks are in quarantine.
    pub(crate) set: Option<Arc<BlockSet>>,
    pub shipments: Vec<Shipment>,
}

struct Slot {
    side: Side,
    id: RequestId,
    submitted: Instant,
    timeout: Duration,
    span: tracing::Span,
    shipments: Vec<Shipment>,
    /// An event has been waited for, so later inputs must queue behind it.
    gated: bool,
    abandoned: bool,
    task: Option<Waker>,
    ending: Option<Ending>,
}

pub struct State {
    core: Core<InFlight>,
    slots: HashMap<Attempt, Slot>,
    /// By side, the requests that have ended and that neither a poll nor a handle has reported.
    unreported: [BTreeSet<Attempt>; 2],
    /// Open requests that a task or a bounded wait is waiting on.
    awaited: BTreeSet<Attempt>,
    links: BTreeMap<u64, LinkStatus>,
    metrics: Metrics,
    /// Counts what a waiting thread may care about, besides what the core itself counts.
    events: u64,
    default_timeout: Duration,
    drain_timeout: Duration,
    pub(super) work: Vec<DriverCommand>,
    pub(super) woken: Vec<Waker>,
    /// To be dropped outside the lock: a waker may be the last owner of a task that holds handles.
    pub(super) discarded: Vec<Waker>,
    pub(super) waiters: usize,
    pub(super) driver_asleep: bool,
    /// While present, it gets every input that the core hears.
    #[cfg(feature = "internals")]
    pub journal: Option<Vec<Input>>,
}

impl State {
    pub(super) fn new(rank_id: RankId, config: &Config) -> Self {
        let (max_requests, max_parked) = (config.max_requests, config.max_unclaimed_asks);
        Self {
            core: Core::new(CoreConfig {
                rank_id,
                max_requests,
                max_parked,
                history: TICKET_HISTORY,
            }),
            slots: HashMap::new(),
            unreported: Default::default(),
            awaited: BTreeSet::new(),
            links: BTreeMap::new(),
            metrics: Metrics::default(),
            events: 0,
            default_timeout: config.kv_transfer_timeout,
            drain_timeout: config.drain_timeout,
            work: Vec::new(),
            woken: Vec::new(),
            discarded: Vec::new(),
            waiters: 0,
            driver_asleep: false,
            #[cfg(feature = "internals")]
            journal: None,
        }
    }

    pub fn core(&self) -> &Core<InFlight> {
        &self.core
    }

    /// Differs whenever a waiting thread should look again.
    pub(super) fn outline(&self) -> (u64, usize) {
        (self.events, self.core.closing())
    }

    /// Opens a request, or hands its blocks back.
    pub(crate) fn submit(
        &mut self,
        submission: Submission,
        set: Arc<BlockSet>,
        timeout: Option<Duration>,
    ) -> Result<Attempt, (Error, Option<Arc<BlockSet>>)> {
        let (side, id) = submission.key();
        let (tokens, mut outputs) = (set.tokens, Vec::new());
        let submitted = self.core.submit(submission, InFlight(Some(set)), &mut outputs);
        let attempt = submitted.map_err(|(error, lease)| (error, lease.into_quiet()))?;
        let span = tracing::info_span!("kv_transfer", ?side, id, attempt = attempt.0, tokens);
        let slot = Slot {
            side,
            id,
            submitted: Instant::now(),
            timeout: timeout.unwrap_or(self.default_timeout).min(FOREVER),
            span,
            shipments: Vec::new(),
            gated: false,
            abandoned: false,
            task: None,
            ending: None,
        };
        self.slots.insert(attempt, slot);
        self.metrics.side(side).open += 1;
        self.route(outputs);
        Ok(attempt)
    }

    pub fn count_refusal(&mut self, side: Side, cause: Cause) {
        *self.metrics.side(side).refused.entry(cause).or_default() += 1;
    }

    pub fn step(&mut self, input: Input) {
        #[cfg(feature = "internals")]
        self.journal.iter_mut().for_each(|journal| journal.push(input.clone()));
        let (mut outputs, parked) = (Vec::new(), self.core.parked());
        let may_swap_parked = matches!(input, Input::FromGen(..)) && parked > 0;
        // The end of a drain changes no count, and a rank that waits must then vote.
        let may_end_drain = match input {
            Input::Ended { flow, .. } => self.core.stage(flow.attempt) == Some(Stage::Draining),
            Input::Expired(Timer::Drain(_)) => true,
            _ => false,
        };
        let is_news = may_swap_parked || may_end_drain || matches!(input, Input::Stop(_));
        self.core.step(input, &mut outputs);
        self.events += u64::from(is_news || self.core.parked() != parked);
        self.route(outputs);
    }

    /// Steps once an event has fired, and not before the attempt's earlier events.
    pub fn step_after(&mut self, attempt: Attempt, readiness: Option<Readiness>, input: Input) {
        let Some(slot) = self.slots.get_mut(&attempt).filter(|slot| slot.ending.is_none()) else {
            return;
        };
        slot.gated |= readiness.is_some();
        if slot.gated {
            self.work.push(DriverCommand::Gate(attempt, readiness, input));
        } else {
            self.step(input);
        }
    }

    /// Fails every request, and tells the driver to end once they have drained.
    pub fn shut_down(&mut self) {
        self.step(Input::Stop(Error::new(Cause::ShutDown, "the transceiver was shut down")));
        self.work.push(DriverCommand::Exit);
    }

    /// The driver is gone, so no operation will be heard from again.
    pub fn lose_driver(&mut self, error: Error) {
        self.step(Input::Stop(error));
        for attempt in self.core.open_requests().map(|open| open.attempt).collect::<Vec<_>>() {
            self.step(Input::Expired(Timer::Drain(attempt)));
        }
        self.links.clear();
    }

    pub(super) fn hear(&mut self, report: DriverEvent) {
        match report {
            DriverEvent::Input(input) => self.step(input),
            DriverEvent::Moved(attempt, shipment) => {
                if let Some(slot) = self.slots.get_mut(&attempt) {
                    let Shipment { rank, backend, bytes } = shipment;
                    tracing::debug!(parent: &slot.span, rank, %backend, bytes, "moved");
                    slot.shipments.push(shipment);
                }
            }
            DriverEvent::LinkUp(link, status) => drop(self.links.insert(link, status)),
            DriverEvent::Closed(link, cause) => {
                self.links.remove(&link);
                *self.metrics.closed_connections.entry(cause).or_default() += 1;
            }
        }
    }

    fn route(&mut self, outputs: Vec<Output<InFlight>>) {
        for output in outputs {
            match output {
                Output::Finished(finished) => self.finish(finished),
                Output::Release(lease) => drop(lease.into_quiet()),
                Output::Arm(timer) => self.work.push(DriverCommand::Arm(timer, self.expiry(timer))),
                other => self.work.push(DriverCommand::Core(other)),
            }
        }
    }

    fn expiry(&self, timer: Timer) -> Instant {
        match timer {
            Timer::Deadline(attempt) if let Some(slot) = self.slots.get(&attempt) => {
                slot.submitted + slot.timeout
            }
            Timer::Deadline(_) | Timer::Forget(..) => Instant::now() + self.default_timeout,
            Timer::Drain(_) => Instant::now() + self.drain_timeout,
        }
    }

    fn finish(&mut self, Finished { attempt, side, result, lease, .. }: Finished<InFlight>) {
        let set = lease.and_then(InFlight::into_quiet);
        self.events += 1;
        self.awaited.remove(&attempt);
        let Some(slot) = self.slots.get_mut(&attempt) else { return };
        let (metrics, elapsed) = (self.metrics.side(side), slot.submitted.elapsed());
        let span = std::mem::replace(&mut slot.span, tracing::Span::none());
        let mut shipments = std::mem::take(&mut slot.shipments);
        shipments.sort_by_key(|shipment| shipment.rank);
        metrics.open -= 1;
        match &result {
            Ok(_) => {
                let bytes = shipments.iter().map(|shipment| shipment.bytes).sum::<u64>();
                metrics.completed += 1;
                metrics.bytes += bytes;
                metrics.latency.record(elapsed);
                tracing::debug!(parent: &span, bytes, ?elapsed, "completed");
            }
            Err(error) => {
                *metrics.failed.entry(error.cause()).or_default() += 1;
                tracing::warn!(parent: &span, %error, ?elapsed, "failed");
            }
        }
        if slot.abandoned {
            self.slots.remove(&attempt);
        } else {
            slot.ending = Some(Ending { result, set, shipments });
            self.woken.extend(slot.task.take());
            self.unreported[side as usize].insert(attempt);
        }
    }

    pub fn ending(&self, attempt: Attempt) -> Option<&Ending> {
        self.slots.get(&attempt)?.ending.as_ref()
    }

    pub fn has_handle(&self, attempt: Attempt) -> bool {
        self.slots.get(&attempt).is_some_and(|slot| !slot.abandoned)
    }

    /// Whether the request has ended on this rank, whatever the team makes of it.
    pub fn ended_here(&self, attempt: Attempt) -> bool {
        self.core.stage(attempt).is_none_or(|stage| stage == Stage::Voting)
    }

    /// Takes a request's final state, if it has one. It is then gone from here.
    pub fn take(&mut self, attempt: Attempt) -> Option<Ending> {
        self.ending(attempt)?;
        let slot = self.slots.remove(&attempt)?;
        self.unreported[slot.side as usize].remove(&attempt);
        // A poll that counted on this request should count again.
        self.events += u64::from(self.waiters > 0);
        slot.ending
    }

    /// Notes that somebody waits for an open request, and which task to wake, if any.
    pub fn watch(&mut self, attempt: Attempt, task: Option<Waker>) {
        if let Some(slot) = self.slots.get_mut(&attempt).filter(|slot| slot.ending.is_none()) {
            self.discarded.extend(task.and_then(|task| slot.task.replace(task)));
            self.events += u64::from(self.awaited.insert(attempt) && self.waiters > 0);
        }
    }

    pub fn awaited(&self) -> &BTreeSet<Attempt> {
        &self.awaited
    }

    /// The handle is gone. Returns a final state that it left behind.
    pub fn abandon(&mut self, attempt: Attempt) -> Option<Ending> {
        if let Some(slot) = self.slots.get_mut(&attempt).filter(|slot| slot.ending.is_none()) {
            slot.abandoned = true;
            self.discarded.extend(slot.task.take());
            self.step(Input::Abandon(attempt));
        }
        self.take(attempt)
    }

    /// How many more of a side's requests must end before `wanted` of them, or all, await a poll.
    pub fn short_of(&self, side: Side, wanted: usize) -> u64 {
        let metrics = if side == Side::Ctx { &self.metrics.sends } else { &self.metrics.receives };
        metrics.open.min(wanted.saturating_sub(self.unreported[side as usize].len()) as u64)
    }

    /// The requests that have ended since the last poll, each with its error if it failed.
    pub fn report(&mut self, side: Side) -> Vec<(RequestId, Option<Error>)> {
        let attempts = std::mem::take(&mut self.unreported[side as usize]);
        let entry = |attempt| {
            let slot = self.slots.get(&attempt)?;
            Some((slot.id, slot.ending.as_ref()?.result.as_ref().err().cloned()))
        };
        attempts.into_iter().filter_map(entry).collect()
    }

    #[cfg(all(test, kvferry_loom))]
    pub(super) fn is_empty(&self) -> bool {
        let reported = self.unreported.iter().all(BTreeSet::is_empty);
        self.slots.is_empty() && self.awaited.is_empty() && reported && self.waiters == 0
    }
}

/// For the replay of model traces.
#[cfg(feature = "internals")]
impl State {
    pub fn ring(&mut self, timer: Timer) {
        self.work.push(DriverCommand::Ring(timer));
    }

    /// The id of the link whose peer is at this address.
    pub fn link_to(&self, address: &str) -> Option<u64> {
        self.links.iter().find(|(_, link)| link.address == address).map(|(&id, _)| id)
    }
}
