//! Walks a link's tiles through the copier and the carrier.

use std::time::Instant;

use super::{Channel, carrier};
use crate::Result;
use crate::backend::{JobId, Label};
use crate::driver::backends::TransportKind;
use crate::driver::mover::MoverShared;
use crate::driver::mover::chunk::{Chunk, ChunkStep};
use crate::error::error;
use crate::proto::{Flow, Side};

impl Channel {
    /// Whether the window has room for another tile.
    pub fn has_room(&self, shared: &mut MoverShared) -> bool {
        let in_flight = shared.schedules.of(self).in_flight(self.lane());
        in_flight.count < self.transport.most_tiles() && in_flight.bytes < self.transport.window()
    }

    /// Whether its last tile found no staging memory, and would find none now.
    pub fn lacks_staging(&self, shared: &MoverShared) -> bool {
        let TransportKind::Carried(_, arena) = &self.transport.kind else { return false };
        self.stager.must_wait(arena, shared.now)
    }

    /// Whether it waits for staging memory that stalled peers hold.
    pub fn is_stuck(&self, now: Instant) -> bool {
        let TransportKind::Carried(_, arena) = &self.transport.kind else { return false };
        self.stager.is_starved() && arena.is_stalled(now)
    }

    /// Starts a flow's next tile, and returns its bytes. Returns nothing if there is no room.
    pub fn start_tile(&mut self, key: Flow, shared: &mut MoverShared) -> Option<u64> {
        if !self.has_room(shared) || self.lacks_staging(shared) {
            return None;
        }
        let bytes = self.launch(key, shared)?;
        self.advance(key, shared);
        Some(bytes)
    }

    /// A flow that has failed since it was picked starts 0 bytes.
    fn launch(&mut self, key: Flow, shared: &mut MoverShared) -> Option<u64> {
        let flow = self.flows.get_mut(&key).filter(|flow| !flow.has_failed());
        let Some((tile, flow)) = flow.and_then(|flow| Some((flow.next_tile.take()?, flow))) else {
            return Some(0);
        };
        let (label, bytes) = (Label { attempt: key.label, index: flow.next_chunk }, tile.bytes());
        if flow.arrivals.get(&label.index).is_some_and(|&arrived| arrived != bytes) {
            self.fail(key, &error!(Protocol, "a chunk's size is not the plan's"));
            return Some(0);
        }
        let stage = |arena: &_| self.stager.take(arena, bytes, shared.now);
        let chunk = match Chunk::new(key, label, tile, self.side, &self.transport, stage) {
            Ok(chunk) => chunk,
            Err(tile) => {
                flow.next_tile = Some(tile);
                return None;
            }
        };
        self.stager.stop_waiting();
        flow.tile_started();
        shared.jobs += 1;
        self.chunks.insert(shared.jobs, chunk);
        shared.schedules.of(self).tile_began(self.lane(), bytes);
        if self.side == Side::Ctx && self.link.streamed {
            self.outgoing.push_back(shared.jobs);
        }
        self.run_next_step(shared.jobs, shared);
        Some(bytes)
    }

    fn run_next_step(&mut self, job: JobId, shared: &mut MoverShared) {
        let Some(chunk) = self.chunks.get_mut(&job) else { return };
        match chunk.next_step() {
            None => self.retire(job, shared),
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

    /// Gives the carrier the chunks that are packed. Returns whether there were any.
    pub fn send_outgoing(&mut self, shared: &mut MoverShared) -> bool {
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
        if let (Err(error), Some(_)) = (&result, chunk.tile.source_process) {
            self.unreadable = Some(error.clone());
        }
        match (chunk.owner, result) {
            (Some(key), Ok(digest)) => {
                self.flows.entry(key).and_modify(|flow| flow.add_digest(digest));
            }
            (Some(key), Err(error)) => self.fail(key, &error),
            (None, _) => {}
        }
        self.run_next_step(job, shared);
    }

    fn retire(&mut self, job: JobId, shared: &mut MoverShared) {
        let Some(chunk) = self.chunks.remove(&job) else { return };
        let moved = !chunk.is_cut_short;
        shared.schedules.of(self).tile_ended(self.lane(), chunk.bytes, moved, shared.now);
        shared.tile_ended = true;
        if chunk.is_staged() {
            self.stager.freed(chunk.bytes);
        }
        if let Some(key) = chunk.owner {
            self.flows.entry(key).and_modify(|flow| flow.tile_ended(chunk.bytes));
            // At once: behind a long queue, its end would wait and its state would leave the cache.
            self.advance(key, shared);
        }
    }
}
