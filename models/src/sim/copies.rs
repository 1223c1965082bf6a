//! The copy engine. An operation moves one tile at a time, and may go on after its halt.

use std::collections::VecDeque;

use kvferry::internals::backend::host;
use kvferry::internals::layout::{End, Plan, Tile};
use kvferry::internals::proto::{self, FlowSpec};
use kvferry::{Cause, Error};

use super::*;

struct Operation {
    tiles: VecDeque<Tile>,
    digest: u64,
    last: bool,
}

pub(super) struct Engine {
    job: FlowSpec,
    plan: Option<Plan>,
    running: VecDeque<Operation>,
    chunks: VecDeque<Vec<u8>>,
    ended: u32,
    halted: bool,
    /// An operation has failed, so the later ones do too.
    failed: bool,
    /// A [`Event::Work`] is due.
    awake: bool,
}

impl Engine {
    pub fn touches(&self, lease: &Lease) -> bool {
        let shared = |block: &Option<u32>| block.is_some() && lease.0.contains(block);
        !self.running.is_empty() && self.job.tables[0].iter().any(shared)
    }
}

impl Simulation {
    pub(super) fn open(&mut self, rank: usize, flow: Flow, job: FlowSpec) -> Checked {
        let (plan, running, chunks, ended, halted, failed, awake) = Default::default();
        let engine = Engine { job, plan, running, chunks, ended, halted, failed, awake };
        require(self.ranks[rank].engines.insert(flow, engine).is_none(), "a flow is opened twice")
    }

    pub(super) fn start(
        &mut self,
        rank: usize,
        flow: Flow,
        proto::Operation { part, send_tokens, source }: proto::Operation,
    ) -> Checked {
        let pairing = self.pair(self.wires[flow.link.id as usize].ends).pairing.clone();
        let engine = self.ranks[rank].engines.get_mut(&flow).ok_or("no such flow")?;
        if let Some(grown) = source.clone().filter(|_| rank < TEAM) {
            engine.job.tables = grown;
        }
        let ours = Some(engine.job.tables.clone());
        let (src, dst) = if rank < TEAM { (ours, None) } else { (source.clone(), ours) };
        let plan = match (engine.plan.take(), source) {
            (None, _) => Plan::new(pairing, engine.job.want.clone(), send_tokens, src, dst),
            (Some(mut plan), Some(grown)) => plan.update_source(grown).map(|()| plan),
            (Some(plan), None) => Ok(plan),
        };
        let plan = plan.map_err(|error| error.to_string())?;
        let mut planned =
            engine.plan.insert(plan).advance([&part]).map_err(|error| error.to_string())?;
        let tiles = std::iter::from_fn(|| planned.cut(self.tile_bytes)).collect();
        engine.running.push_back(Operation { tiles, digest: 0, last: part == Part::ALL });
        self.wake(rank, flow);
        Ok(())
    }

    pub(super) fn halt(&mut self, rank: usize, flow: Flow) {
        match self.ranks[rank].engines.get_mut(&flow) {
            Some(engine) if !engine.running.is_empty() => engine.halted = true,
            _ => drop(self.ranks[rank].engines.remove(&flow)),
        }
        self.wake(rank, flow);
    }

    pub(super) fn arrive(&mut self, rank: usize, flow: Flow, chunk: Vec<u8>) {
        let open = self.wires[flow.link.id as usize].open[1];
        if let Some(engine) = self.ranks[rank].engines.get_mut(&flow).filter(|_| open) {
            engine.chunks.push_back(chunk);
            self.wake(rank, flow);
        }
    }

    fn wake(&mut self, rank: usize, flow: Flow) {
        let Some(engine) = self.ranks[rank].engines.get_mut(&flow) else { return };
        if !engine.running.is_empty() && !std::mem::replace(&mut engine.awake, true) {
            let passes = if engine.halted { 20 } else { 8000 };
            let stall = if self.strikes(passes) { self.rng.u64(..2 * DEADLINE) } else { 0 };
            let time = self.shortly() + stall;
            self.at(time, rank, Event::Work(flow));
        }
    }

    /// Moves a tile of a flow's oldest operation, or ends that operation.
    pub(super) fn work(&mut self, rank: usize, flow: Flow) -> Checked {
        let (fails, corrupts) = (self.strikes(4000), self.checksums && self.strikes(1000));
        let engine = self.ranks[rank].engines.get_mut(&flow).ok_or("a flow has vanished")?;
        engine.awake = false;
        let operation = engine.running.front_mut().ok_or("an operation has vanished")?;
        let starved = rank >= TEAM && flow.link.streamed && engine.chunks.is_empty();
        engine.failed |= fails || (engine.halted && (starved || self.rng.u8(..4) == 0));
        let result = if engine.failed {
            Err(Error::new(Cause::Backend, "injected"))
        } else if operation.tiles.is_empty() {
            Ok(if self.checksums { operation.digest } else { 0 })
        } else {
            if let Some(tile) = operation.tiles.pop_front_if(|_| !starved) {
                let mut chunk = engine.chunks.pop_front();
                let digest = shift(tile, rank < TEAM, flow.link.streamed, corrupts, &mut chunk)?;
                operation.digest = operation.digest.wrapping_add(digest);
                let labelled = Flow::of_receive(flow.label, flow.link);
                if let Some(chunk) = chunk.filter(|_| self.wires[flow.link.id as usize].open[0]) {
                    self.convey(flow.link, 2, Event::Chunk(labelled, chunk));
                }
                self.wake(rank, flow);
            }
            return Ok(());
        };
        let (index, last) = (engine.ended, operation.last);
        engine.ended += 1;
        engine.running.pop_front();
        if engine.running.is_empty() && (last || engine.halted) {
            self.ranks[rank].engines.remove(&flow);
        }
        self.step(rank, Input::Ended { flow, index, result })?;
        self.wake(rank, flow);
        Ok(())
    }
}

/// Does one end's work on a tile and returns its digest. Ctx leaves a chunk, and gen takes one.
fn shift(
    mut tile: Tile,
    on_ctx: bool,
    streamed: bool,
    corrupts: bool,
    chunk: &mut Option<Vec<u8>>,
) -> Result<u64, Failure> {
    let (ours, theirs) = if on_ctx { (End::Src, End::Dst) } else { (End::Dst, End::Src) };
    let mut packed = chunk.take().unwrap_or_else(|| vec![0; tile.bytes() as usize]);
    require(packed.len() as u64 == tile.bytes(), "the two ends cut different tiles")?;
    if streamed {
        packed[0] ^= u8::from(corrupts);
        tile.pack(theirs, packed.as_mut_ptr() as u64);
    }
    // SAFETY: the planner keeps tiles inside the two pools, which last as long as the simulation,
    // and a packed end is `packed`, whose length was checked. Nothing else runs meanwhile.
    let digest = unsafe {
        if streamed || !on_ctx {
            host::copy(&tile);
        }
        host::checksum(&tile, ours)
    };
    *chunk = (on_ctx && streamed).then_some(packed);
    Ok(digest)
}
