//! The core, and what it cannot hold itself: clocks, counters, and the threads that wait for it.

mod calls;
mod gates;
mod requests;
mod snapshots;
mod waiters;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use self::gates::Gate;
use self::requests::Tracking;
pub use self::requests::{Ending, NewRequest, Receipt};
use self::waiters::WaitingThreads;
use super::deferred::{Deferred, LogEvent};
use super::{DriverCommand, DriverEvent, InFlight, Shared};
use crate::limits::TICKET_HISTORY;
use crate::observe::{LinkStatus, Metrics};
use crate::proto::{
    Attempt, AttemptMap, Core, CoreConfig, Endpoint, FlowDeadline, Input, Output, RankId,
    RequestId, Ticket, Timer,
};
use crate::{Cause, Config, Error, Result, Side};

pub struct SharedState {
    endpoint: Endpoint<InFlight>,
    /// What the core has put out. Empty between calls.
    outputs: Vec<Output<InFlight>>,
    /// An entry for each request that the core has not forgotten.
    tracking: AttemptMap<Tracking>,
    /// For each of this rank's holds, its ticket's id and where its handle looks for an error.
    holds: HashMap<Attempt, (RequestId, Arc<OnceLock<Error>>)>,
    gates: HashMap<Attempt, Gate>,
    /// When each of the team's unfinished calls expires, by its number.
    call_bounds: BTreeMap<u64, Instant>,
    /// A thread is preparing for a round of the vote, or is in one.
    turn_taken: bool,
    last_round: Instant,
    exit_queued: bool,
    waiters: WaitingThreads,
    links: BTreeMap<u64, LinkStatus>,
    metrics: Metrics,
    default_timeout: Duration,
    drain_timeout: Duration,
    max_hold_time: Duration,
    /// For the wakers of readiness events.
    this: Weak<Shared>,
    pub(super) commands: Vec<DriverCommand>,
    pub(super) deferred: Deferred,
    pub(super) driver_asleep: bool,
    /// While present, it gets every input that the core is stepped with.
    #[cfg(feature = "internals")]
    pub journal: Option<Vec<Input>>,
}

impl SharedState {
    pub(super) fn new(this: Weak<Shared>, rank_id: RankId, config: &Config) -> Self {
        let endpoint = Endpoint::new(CoreConfig {
            rank_id,
            independent: config.independent_ranks,
            max_requests: config.max_requests,
            max_parked: config.max_unclaimed_asks,
            max_holds: config.max_holds,
            history: TICKET_HISTORY,
        });
        Self {
            endpoint,
            outputs: Vec::new(),
            tracking: AttemptMap::default(),
            holds: HashMap::default(),
            gates: HashMap::default(),
            call_bounds: BTreeMap::new(),
            turn_taken: false,
            last_round: Instant::now(),
            exit_queued: false,
            waiters: WaitingThreads::default(),
            links: BTreeMap::new(),
            metrics: Metrics::default(),
            default_timeout: config.kv_transfer_timeout,
            drain_timeout: config.drain_timeout,
            max_hold_time: config.max_hold_time,
            this,
            commands: Vec::new(),
            deferred: Deferred::default(),
            driver_asleep: false,
            #[cfg(feature = "internals")]
            journal: None,
        }
    }

    pub fn endpoint(&self) -> &Endpoint<InFlight> {
        &self.endpoint
    }

    pub fn core(&self) -> &Core<InFlight> {
        self.endpoint.core()
    }

    /// Calls the core, and carries out what it puts out.
    fn drive<T>(
        &mut self,
        call: impl FnOnce(&mut Endpoint<InFlight>, &mut Vec<Output<InFlight>>) -> T,
    ) -> T {
        let result = call(&mut self.endpoint, &mut self.outputs);
        self.carry_out();
        result
    }

    pub fn step(&mut self, input: Input) -> crate::proto::Effect {
        #[cfg(feature = "internals")]
        self.journal.iter_mut().for_each(|journal| journal.push(input.clone()));
        self.waiters.note_input(&input);
        self.drive(|endpoint, out| endpoint.step(input, out))
    }

    /// Starts a hold. If it ends early, the cell gets the reason.
    pub fn hold(
        &mut self,
        ticket: Ticket,
        receive: Option<RequestId>,
    ) -> Result<(Attempt, Arc<OnceLock<Error>>)> {
        let (id, error) = (ticket.id(), Arc::<OnceLock<Error>>::default());
        let attempt = self.drive(|endpoint, out| endpoint.hold(ticket, receive, out))?;
        self.holds.insert(attempt, (id, error.clone()));
        Ok((attempt, error))
    }

    /// Fails every request, and tells the driver to end once they have drained.
    pub fn shut_down(&mut self) {
        self.step(Input::Stop(Error::new(Cause::ShutDown, "the transceiver was shut down")));
        if !std::mem::replace(&mut self.exit_queued, true) {
            self.commands.push(DriverCommand::Exit);
        }
    }

    /// The driver is gone, so no operation will be heard from again.
    pub fn lose_driver(&mut self, error: Error) {
        self.step(Input::Stop(error));
        for attempt in self.core().open_requests().map(|open| open.attempt).collect::<Vec<_>>() {
            self.step(Input::Expired(Timer::Drain(attempt)));
        }
        self.links.clear();
    }

    pub(super) fn handle_event(&mut self, event: DriverEvent) {
        match event {
            DriverEvent::Input(input) => drop(self.step(input)),
            DriverEvent::Moved(attempt, shipment) => self.note_shipment(attempt, shipment),
            DriverEvent::LinkUp(link, status) => drop(self.links.insert(link, status)),
            DriverEvent::PassedOver(backend) => {
                *self.metrics.failed_setups.entry(backend).or_default() += 1;
            }
            DriverEvent::Closed(link, cause) => {
                self.links.remove(&link);
                *self.metrics.closed_connections.entry(cause).or_default() += 1;
            }
        }
    }

    fn carry_out(&mut self) {
        let mut outputs = std::mem::take(&mut self.outputs);
        for output in outputs.drain(..) {
            match output {
                Output::Finished(finished) => {
                    if finished.side == Side::Gen {
                        let (attempt, failed) = (finished.attempt, finished.result.is_err());
                        self.commands.push(DriverCommand::Ended { attempt, failed });
                    }
                    self.waiters.touch(finished.id);
                    self.note_ending(finished);
                }
                Output::Forgotten(attempt) => self.stop_tracking(attempt),
                Output::Warn(attempt, warning) => self.warn(attempt, warning),
                Output::Release(_, lease) => {
                    // The blocks are free before any thread can learn that they are.
                    lease
                        .into_quiet()
                        .into_iter()
                        .for_each(|set| set.release(&mut self.deferred.drops));
                }
                Output::HoldEnded(attempt, error) => {
                    self.commands.push(DriverCommand::Ended { attempt, failed: false });
                    if let Some(((id, cell), error)) = self.holds.remove(&attempt).zip(error) {
                        self.deferred
                            .logs
                            .push(LogEvent::HoldFailed(id, cell.get_or_init(|| error).clone()));
                    }
                }
                Output::Arm(timer) => {
                    let at = Instant::now() + self.length(timer);
                    self.commands.push(DriverCommand::Arm(timer, at));
                }
                Output::Open(flow, spec) => {
                    let whole = |send: &Tracking| Instant::now() + send.timeout;
                    self.commands.push(match self.core().flow_deadline(flow.attempt) {
                        FlowDeadline::Timer => DriverCommand::Core(Output::Open(flow, spec)),
                        FlowDeadline::WholeTimeout => DriverCommand::OpenUntil(
                            flow,
                            spec,
                            self.tracking.get(&flow.attempt).map(whole),
                        ),
                        FlowDeadline::Unknown => DriverCommand::OpenUntil(flow, spec, None),
                    });
                }
                other => self.commands.push(DriverCommand::Core(other)),
            }
        }
        self.outputs = outputs;
    }

    fn length(&mut self, timer: Timer) -> Duration {
        match timer {
            Timer::Deadline(attempt) if let Some(request) = self.tracking.get_mut(&attempt) => {
                let first = !std::mem::replace(&mut request.armed, true);
                match request.ask_timeout {
                    Some(to_ask) if first => to_ask,
                    // The end of a hold takes none of the time that gen has to ask.
                    Some(to_ask) if self.endpoint.core().awaits_askers(attempt) => {
                        to_ask.saturating_sub(request.submitted.elapsed()).max(request.timeout)
                    }
                    _ => request.timeout,
                }
            }
            Timer::Deadline(_) | Timer::Forget(_) => self.default_timeout,
            Timer::Drain(_) => self.drain_timeout,
            Timer::HoldLimit(_) => self.max_hold_time,
        }
    }

    #[cfg(all(test, kvferry_loom))]
    pub(super) fn is_empty(&self) -> bool {
        self.endpoint.rows() == 0
            && self.tracking.is_empty()
            && self.gates.is_empty()
            && self.waiters.is_empty()
    }
}

/// Detached requests outlive their handles, so some may never have been reported. Their blocks must
/// still go back to the pool, which may serve another transceiver.
impl Drop for SharedState {
    fn drop(&mut self) {
        self.endpoint.take_unreported_leases().for_each(|lease| drop(lease.into_quiet()));
    }
}

/// For the replay of model traces.
#[cfg(feature = "internals")]
impl SharedState {
    pub fn ring(&mut self, timer: Timer) {
        self.commands.push(DriverCommand::Ring(timer));
    }

    /// The id of the link whose peer is at this address.
    pub fn link_to(&self, address: &str) -> Option<u64> {
        self.links.iter().find(|(_, link)| link.address == address).map(|(&id, _)| id)
    }
}
