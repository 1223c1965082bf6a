//! One link's flows, and the operations that they run.

mod stage;
mod tiles;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use foldhash::HashMap;

use self::stage::Stager;
use super::MoverShared;
use super::chunk::Chunk;
use super::flow::{FlowAction, FlowState};
use crate::backend::{Carrier, CarrierEvent, JobId, Label};
use crate::driver::backends::{Transport, TransportKind};
use crate::error::{ensure, error};
use crate::layout::Pairing;
use crate::proto::schedule::LaneId;
use crate::proto::{Attempt, Flow, FlowSpec, Input, Link, Operation, Side};
use crate::shared::DriverEvent;
use crate::{Error, Result, Shipment};

/// The most flows that a link takes from its queue in one turn.
const TURN_BUDGET: usize = 256;

/// The lane of every mapped link, since one copier serves them all. No link has this id.
pub const COPIER_LANE: LaneId = 0;

pub struct Channel {
    link: Link,
    side: Side,
    peer_rank: u32,
    pairing: Arc<Pairing>,
    transport: Transport,
    /// Boxed, so that the table of a long queue stays in the cache.
    flows: HashMap<Flow, Box<FlowState>>,
    /// Flows that may have something to do.
    runnable: VecDeque<Flow>,
    chunks: HashMap<JobId, Chunk>,
    pub stager: Stager,
    /// Chunks not yet given to the carrier. They go in order, since a socket cannot skip one.
    outgoing: VecDeque<JobId>,
    events: Vec<CarrierEvent>,
    closed: Option<Error>,
    /// On either side, why the mapping is of no more use. A new link will choose its back end afresh.
    unreadable: Option<Error>,
}

fn carrier(transport: &mut Transport) -> Option<&mut dyn Carrier> {
    match &mut transport.kind {
        TransportKind::Carried(carrier, _) => Some(carrier.as_mut()),
        TransportKind::Idle | TransportKind::Mapped(_) => None,
    }
}

impl Channel {
    pub fn new(
        id: u64,
        side: Side,
        peer_rank: u32,
        pairing: Pairing,
        transport: Transport,
    ) -> Self {
        Self {
            link: Link { id, streamed: !matches!(transport.kind, TransportKind::Mapped(_)) },
            side,
            peer_rank,
            pairing: Arc::new(pairing),
            transport,
            flows: HashMap::default(),
            runnable: VecDeque::new(),
            chunks: HashMap::default(),
            stager: Stager::new(side),
            outgoing: VecDeque::new(),
            events: Vec::new(),
            closed: None,
            unreadable: None,
        }
    }

    pub fn link(&self) -> Link {
        self.link
    }

    pub fn side(&self) -> Side {
        self.side
    }

    pub fn lane(&self) -> LaneId {
        if self.link.streamed { self.link.id } else { COPIER_LANE }
    }

    pub fn wake_with(&mut self, waker: Waker) {
        if let Some(carrier) = carrier(&mut self.transport) {
            carrier.wake_with(waker);
        }
    }

    /// Whether a flow's first job is this rank's copy. With checksums it is ctx's sum, and two
    /// processes on one GPU pay for each change of turn.
    pub fn copies_first(&self) -> bool {
        self.side == Side::Gen && !self.link.streamed && !self.transport.checksums
    }

    /// Fails if what gen has mapped is this rank's pool no more.
    pub fn check_export(&self) -> Result<()> {
        self.transport.export_check.as_ref().map_or(Ok(()), |check| check())
    }

    pub fn has_flows(&self) -> bool {
        !self.flows.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn is_spent(&self) -> bool {
        self.closed.is_some() && !self.has_flows() && self.is_idle()
    }

    pub fn carries(&self, attempt: Attempt) -> bool {
        self.chunks.values().any(|chunk| {
            chunk.owner.is_some_and(|it| it.attempt == attempt) && chunk.is_with_carrier()
        })
    }

    /// Counts a tick against each chunk that a failed request has left with the carrier, and
    /// returns the oldest one's age. No request waits for these, but they fill window and staging.
    pub fn age_strays(&mut self) -> u32 {
        if carrier(&mut self.transport).is_some_and(|it| it.detects_stalls()) {
            return 0;
        }
        let strays =
            self.chunks.values_mut().filter(|it| it.owner.is_none() && it.is_with_carrier());
        strays.fold(0, |oldest, chunk| {
            chunk.stray_ticks += 1;
            oldest.max(chunk.stray_ticks)
        })
    }

    pub fn open(&mut self, key: Flow, job: FlowSpec, deadline: Option<Instant>) {
        self.flows.insert(key, Box::new(FlowState::new(job, deadline, self.closed.clone())));
    }

    /// Takes ctx's deadline for a receive's flow, if that is the earlier.
    pub fn limit(&mut self, attempt: Attempt, deadline: Instant) {
        let key = Flow::of_receive(attempt, self.link);
        if let Some(flow) = self.flows.get_mut(&key).filter(|_| self.side == Side::Gen) {
            flow.deadline = Some(flow.deadline.map_or(deadline, |own| own.min(deadline)));
        }
    }

    pub fn start(&mut self, key: Flow, operation: Operation) {
        if let Some(flow) = self.flows.get_mut(&key) {
            flow.push(operation);
            self.wake(key);
        }
    }

    pub fn halt(&mut self, key: Flow) {
        if let Some(flow) = self.flows.get_mut(&key) {
            flow.halted = true;
            self.fail(key, &error!(Cancelled, "the request has failed"));
        }
    }

    pub fn close(&mut self, error: &Error) {
        self.closed = Some(error.clone());
        for key in self.flows.keys().copied().collect::<Vec<_>>() {
            self.fail(key, error);
        }
        if let Some(carrier) = carrier(&mut self.transport) {
            carrier.sever();
        }
    }

    fn wake(&mut self, key: Flow) {
        if let Some(flow) = self.flows.get_mut(&key)
            && !std::mem::replace(&mut flow.runnable, true)
        {
            self.runnable.push_back(key);
        }
    }

    /// Starts nothing more for a flow, and disowns each chunk that can be kept off its blocks.
    pub fn fail(&mut self, key: Flow, error: &Error) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        flow.fail(error);
        // The chunk that found no memory may have been this flow's.
        self.stager.stop_waiting();
        for (&job, chunk) in self.chunks.iter_mut().filter(|(_, it)| it.owner == Some(key)) {
            chunk.skip_the_rest();
            let let_go = chunk.is_with_carrier()
                && carrier(&mut self.transport).is_some_and(|it| it.let_go(job));
            if let_go || chunk.running.is_none() || (chunk.is_with_carrier() && chunk.is_staged()) {
                chunk.owner = None;
                flow.chunks -= 1;
            }
        }
        self.discard_arrivals(key);
        self.wake(key);
    }

    fn discard_arrivals(&mut self, key: Flow) {
        if let Some((flow, carrier)) = self.flows.get_mut(&key).zip(carrier(&mut self.transport)) {
            for index in std::mem::take(&mut flow.arrivals).into_keys() {
                carrier.discard(Label { attempt: key.label, index });
            }
        }
    }

    /// Hears the carrier and runs the flows up to their next tiles. Returns whether anything
    /// happened. After an error the link must be closed.
    pub fn pump(&mut self, shared: &mut MoverShared) -> Result<bool> {
        let heard = self.hear_carrier(shared);
        let busy = !self.runnable.is_empty();
        for _ in 0..TURN_BUDGET {
            let Some(key) = self.runnable.pop_front() else { break };
            self.flows.entry(key).and_modify(|flow| flow.runnable = false);
            self.advance(key, shared);
        }
        self.unreadable.take().map_or(Ok(heard? || busy), Err)
    }

    fn hear_carrier(&mut self, shared: &mut MoverShared) -> Result<bool> {
        let mut events = std::mem::take(&mut self.events);
        if let Some(carrier) = carrier(&mut self.transport) {
            carrier.poll(&mut events);
        }
        let mut heard = Ok(!events.is_empty());
        for event in events.drain(..) {
            let result = match event {
                CarrierEvent::Arrived { label, bytes } => self.arrived(label, bytes),
                CarrierEvent::Ended { job, result } => {
                    self.step_ended(job, result.map(|()| 0), shared);
                    Ok(())
                }
                CarrierEvent::Broken(error) => Err(error),
            };
            heard = result.and(heard);
        }
        self.events = events;
        heard
    }

    fn arrived(&mut self, label: Label, bytes: u64) -> Result<()> {
        let key = Flow::of_receive(label.attempt, self.link);
        let flow = self.flows.get_mut(&key);
        match flow.filter(|flow| self.side == Side::Gen && !flow.has_failed()) {
            Some(flow) => {
                let fresh = label.index >= flow.next_chunk
                    && flow.arrivals.insert(label.index, bytes).is_none();
                ensure!(fresh, Protocol, "a chunk came twice");
                self.wake(key);
            }
            None => {
                carrier(&mut self.transport).into_iter().for_each(|carrier| carrier.discard(label))
            }
        }
        Ok(())
    }

    /// Runs a flow's next action, and tells the schedule what the flow has left.
    fn advance(&mut self, key: Flow, shared: &mut MoverShared) {
        self.act(key, shared);
        let needs_arrival = self.side == Side::Gen && self.link.streamed;
        let demand = self.flows.get_mut(&key).and_then(|flow| flow.demand(needs_arrival));
        shared.schedules.of(self).set(key, self.lane(), demand, shared.now);
    }

    /// Ends a flow's operation if it can, or else cuts the flow's next tile.
    fn act(&mut self, key: Flow, shared: &mut MoverShared) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        let has_steps = self.side == Side::Gen || self.link.streamed || self.transport.checksums;
        let tile_bytes = has_steps.then_some(self.transport.tile_bytes);
        match flow.next(&self.pairing, self.side, self.link.streamed, tile_bytes) {
            FlowAction::Nothing if flow.is_over() => drop(self.flows.remove(&key)),
            FlowAction::Nothing => {}
            FlowAction::Tile(tile) => flow.next_tile = Some(tile),
            FlowAction::Ended { index, mut result, last } => {
                let bytes = flow.bytes;
                // No seal may follow a copy from other memory.
                if last
                    && result.is_ok()
                    && let Err(error) = self.check_export()
                {
                    (self.unreadable, result) = (Some(error.clone()), Err(error));
                }
                let whole = last && result.is_ok();
                if let Some(backend) = self.transport.backend.filter(|_| whole && bytes > 0) {
                    shared.reports.push(DriverEvent::Moved(
                        key.attempt,
                        Shipment { rank: self.peer_rank, backend, bytes },
                    ));
                }
                shared.reports.push(DriverEvent::Input(Input::Ended { flow: key, index, result }));
                if whole {
                    self.discard_arrivals(key);
                    self.flows.remove(&key);
                } else {
                    self.wake(key);
                }
            }
        }
    }
}
