//! One link's flows. They take turns, a tile each, within a window of bytes in flight.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::chunk::{Chunk, ChunkStep};
use super::flow::{FlowAction, FlowState};
use crate::backend::{Carrier, CarrierEvent, Copier, JobId, Label};
use crate::driver::backends::{Transport, TransportKind};
use crate::error::{ensure, error};
use crate::layout::{Pairing, Tile};
use crate::proto::{Attempt, Flow, FlowSpec, Input, Link, Operation, Side};
use crate::shared::DriverEvent;
use crate::{Error, Result, Shipment};

/// The most chunks in flight on a link, however small.
const MAX_CHUNKS: usize = 32;

/// The most operations and tiles that a link deals with in one turn.
const TURN_BUDGET: usize = 256;

/// What all channels share.
pub struct MoverShared {
    pub copier: Box<dyn Copier>,
    /// The link of each job that the copier has.
    pub copying: HashMap<JobId, u64>,
    pub jobs: JobId,
    pub reports: Vec<DriverEvent>,
}

pub struct Channel {
    link: Link,
    side: Side,
    peer_rank: u32,
    pairing: Arc<Pairing>,
    transport: Transport,
    flows: HashMap<Flow, FlowState>,
    /// Flows that may have something to do.
    runnable: VecDeque<Flow>,
    /// Flows with a tile that waits for room in the window or in staging.
    blocked: VecDeque<Flow>,
    chunks: HashMap<JobId, Chunk>,
    bytes_in_flight: u64,
    /// Chunks not yet given to the carrier. They go in order, since a socket cannot skip one.
    outgoing: VecDeque<JobId>,
    events: Vec<CarrierEvent>,
    closed: Option<Error>,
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
            flows: HashMap::new(),
            runnable: VecDeque::new(),
            blocked: VecDeque::new(),
            chunks: HashMap::new(),
            bytes_in_flight: 0,
            outgoing: VecDeque::new(),
            events: Vec::new(),
            closed: None,
        }
    }

    pub fn link(&self) -> Link {
        self.link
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
        let strays =
            self.chunks.values_mut().filter(|it| it.owner.is_none() && it.is_with_carrier());
        strays.fold(0, |oldest, chunk| {
            chunk.stray_ticks += 1;
            oldest.max(chunk.stray_ticks)
        })
    }

    pub fn open(&mut self, key: Flow, job: FlowSpec) {
        self.flows.insert(key, FlowState::new(job, self.closed.clone()));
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
    fn fail(&mut self, key: Flow, error: &Error) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        flow.fail(error);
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

    /// Returns whether anything happened. After an error the link must be closed.
    pub fn pump(&mut self, shared: &mut MoverShared) -> Result<bool> {
        let heard = self.hear_carrier(shared);
        let mut busy = false;
        for _ in 0..TURN_BUDGET {
            if let Some(key) = self.runnable.pop_front() {
                self.flows.entry(key).and_modify(|flow| flow.runnable = false);
                self.advance(key, shared);
            } else if !self.start_blocked(shared) {
                break;
            }
            busy = true;
        }
        busy |= self.send_outgoing(shared);
        Ok(heard? || busy)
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

    /// Ends a flow's operation if it can, or else queues the flow's next tile.
    fn advance(&mut self, key: Flow, shared: &mut MoverShared) {
        let Some(flow) = self.flows.get_mut(&key) else { return };
        let has_steps = self.side == Side::Gen || self.link.streamed || self.transport.checksums;
        let tile_bytes = has_steps.then_some(self.transport.tile_bytes);
        match flow.next(&self.pairing, self.side, self.link.streamed, tile_bytes) {
            FlowAction::Nothing if flow.is_over() => drop(self.flows.remove(&key)),
            FlowAction::Nothing => {}
            FlowAction::Tile(tile) => {
                flow.put_back = Some(tile);
                let awaits_peer = self.side == Side::Gen
                    && self.link.streamed
                    && !flow.arrivals.contains_key(&flow.next_chunk);
                if !awaits_peer && !std::mem::replace(&mut flow.blocked, true) {
                    self.blocked.push_back(key);
                }
            }
            FlowAction::Ended { index, result, last } => {
                let (whole, bytes) = (last && result.is_ok(), flow.bytes);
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

    /// Starts the tile that has waited longest. Returns false if there is none, or no room.
    fn start_blocked(&mut self, shared: &mut MoverShared) -> bool {
        let has_room =
            self.chunks.len() < MAX_CHUNKS && self.bytes_in_flight < self.transport.window();
        let Some(&key) = self.blocked.front().filter(|_| has_room) else { return false };
        let flow = self.flows.get_mut(&key).filter(|flow| !flow.has_failed());
        if let Some(tile) = flow.and_then(|flow| flow.put_back.take())
            && !self.launch(key, tile, shared)
        {
            return false;
        }
        self.blocked.pop_front();
        self.flows.entry(key).and_modify(|flow| flow.blocked = false);
        self.wake(key);
        true
    }

    /// Returns false if the tile must wait for staging memory.
    fn launch(&mut self, key: Flow, tile: Tile, shared: &mut MoverShared) -> bool {
        let Some(flow) = self.flows.get_mut(&key) else { return true };
        let label = Label { attempt: key.label, index: flow.next_chunk };
        if flow.arrivals.get(&label.index).is_some_and(|&bytes| bytes != tile.bytes()) {
            self.fail(key, &error!(Protocol, "a chunk's size is not the plan's"));
            return true;
        }
        let chunk = match Chunk::new(key, label, tile, self.side, &self.transport) {
            Ok(chunk) => chunk,
            Err(tile) => {
                flow.put_back = Some(tile);
                return false;
            }
        };
        flow.arrivals.remove(&label.index);
        flow.next_chunk += 1;
        flow.chunks += 1;
        shared.jobs += 1;
        self.bytes_in_flight += chunk.bytes;
        self.chunks.insert(shared.jobs, chunk);
        if self.side == Side::Ctx && self.link.streamed {
            self.outgoing.push_back(shared.jobs);
        }
        self.run_next_step(shared.jobs, shared);
        true
    }

    fn run_next_step(&mut self, job: JobId, shared: &mut MoverShared) {
        let Some(chunk) = self.chunks.get_mut(&job) else { return };
        match chunk.next_step() {
            None => self.retire(job),
            Some(ChunkStep::Send) => {}
            Some(ChunkStep::Receive) => {
                chunk.begin_step();
                let Some(carrier) = carrier(&mut self.transport) else { return };
                // SAFETY: the pieces are the chunk's staging memory, or wanted bytes of blocks that
                // the core holds until this chunk's operation ends, and that no other tile covers.
                unsafe { carrier.accept(job, chunk.label, chunk.pieces()) };
            }
            Some(ChunkStep::Run(task)) => {
                chunk.begin_step();
                // SAFETY: the plan keeps the tile inside the pool and the channel's mapping. The
                // chunk keeps the channel, its staging memory and its operation alive.
                match unsafe { shared.copier.start(job, task, &chunk.tile) } {
                    Ok(()) => drop(shared.copying.insert(job, self.link.id)),
                    Err(error) => self.step_ended(job, Err(error), shared),
                }
            }
        }
    }

    fn send_outgoing(&mut self, shared: &mut MoverShared) -> bool {
        let waiting = self.outgoing.len();
        while let Some(&job) = self.outgoing.front() {
            match self.chunks.get_mut(&job) {
                Some(chunk) if chunk.running.is_some() => break,
                Some(chunk) if chunk.next_step() == Some(ChunkStep::Send) => {
                    chunk.begin_step();
                    let Some(carrier) = carrier(&mut self.transport) else { break };
                    // SAFETY: the pieces are the chunk's staging memory, or blocks that the core
                    // holds until this chunk's operation ends.
                    unsafe { carrier.send(job, chunk.label, chunk.pieces()) };
                }
                _ => self.run_next_step(job, shared),
            }
            self.outgoing.pop_front();
        }
        self.outgoing.len() < waiting
    }

    pub fn step_ended(&mut self, job: JobId, result: Result<u64>, shared: &mut MoverShared) {
        let Some(chunk) = self.chunks.get_mut(&job) else { return };
        chunk.running = None;
        match (chunk.owner, result) {
            (Some(key), Ok(digest)) => {
                self.flows.entry(key).and_modify(|flow| flow.add_digest(digest));
            }
            (Some(key), Err(error)) => self.fail(key, &error),
            (None, _) => {}
        }
        self.run_next_step(job, shared);
    }

    fn retire(&mut self, job: JobId) {
        let Some(chunk) = self.chunks.remove(&job) else { return };
        self.bytes_in_flight -= chunk.bytes;
        if let Some(key) = chunk.owner {
            self.flows.entry(key).and_modify(|flow| flow.chunks -= 1);
            self.wake(key);
        }
    }
}
