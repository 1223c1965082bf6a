//! One flow's operations, run one after another.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use crate::layout::{Pairing, Plan, Tile, Tiles};
use crate::proto::schedule::Demand;
use crate::proto::{FlowSpec, Operation, Part, Side, Tables};
use crate::{Error, Result};

/// Bounds the time that planning one operation takes.
const MAX_MERGED_PARTS: usize = 64;

/// What a flow can do next.
pub enum FlowAction {
    /// Its operation has this tile left to start.
    Tile(Tile),
    /// Its operation `index` has ended.
    Ended {
        index: u32,
        result: Result<u64>,
        last: bool,
    },
    Nothing,
}

pub struct FlowState {
    spec: FlowSpec,
    /// Ctx's newest tables, until the plan has them.
    source: Option<Arc<Tables>>,
    send_tokens: u32,
    plan: Option<Plan>,
    /// The operations that have not ended. The first is running if there are `tiles`.
    parts: VecDeque<Part>,
    index: u32,
    tiles: Option<Tiles>,
    digest: u64,
    /// Ends every operation from now on.
    error: Option<Error>,
    /// A tile that has been cut, and waits for its turn.
    pub next_tile: Option<Tile>,
    /// The running operation's bytes whose tiles have not ended.
    unmoved: u64,
    /// The whole flow's bytes, once they are needed.
    estimate: Option<u64>,
    /// The earlier of the two ends' deadlines, as far as they are known.
    pub deadline: Option<Instant>,
    /// Chunks that may touch the pool.
    pub chunks: usize,
    pub next_chunk: u64,
    /// The sizes of the chunks that the peer holds out, by index.
    pub arrivals: BTreeMap<u64, u64>,
    pub bytes: u64,
    pub halted: bool,
    /// Whether it is in its channel's queue.
    pub runnable: bool,
}

impl FlowState {
    pub fn new(spec: FlowSpec, deadline: Option<Instant>, error: Option<Error>) -> Self {
        Self {
            spec,
            source: None,
            send_tokens: 0,
            plan: None,
            parts: VecDeque::new(),
            index: 0,
            tiles: None,
            digest: 0,
            error,
            next_tile: None,
            unmoved: 0,
            estimate: None,
            deadline,
            chunks: 0,
            next_chunk: 0,
            arrivals: BTreeMap::new(),
            bytes: 0,
            halted: false,
            runnable: false,
        }
    }

    pub fn push(&mut self, Operation { part, send_tokens, source }: Operation) {
        self.parts.push_back(part);
        self.send_tokens = send_tokens;
        self.source = source.or(self.source.take());
    }

    pub fn fail(&mut self, error: &Error) {
        self.error.get_or_insert_with(|| error.clone());
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub fn add_digest(&mut self, digest: u64) {
        self.digest = self.digest.wrapping_add(digest);
    }

    pub fn tile_started(&mut self) {
        self.arrivals.remove(&self.next_chunk);
        self.next_chunk += 1;
        self.chunks += 1;
    }

    pub fn tile_ended(&mut self, bytes: u64) {
        self.chunks -= 1;
        self.unmoved -= bytes;
    }

    /// What it has left to move, if anything. A stream that has fallen behind its producer counts
    /// all of its remaining bytes, so that it does not pass for a small request.
    pub fn demand(&mut self, needs_arrival: bool) -> Option<Demand> {
        let plan = self.plan.as_ref().filter(|_| self.error.is_none())?;
        let whole = match self.parts.len() {
            0 | 1 => 0,
            _ => *self.estimate.get_or_insert_with(|| plan.estimate_bytes()),
        };
        let left = self.unmoved + whole.saturating_sub(self.bytes);
        let arrived = !needs_arrival || self.arrivals.contains_key(&self.next_chunk);
        let ready = self.next_tile.is_some() && arrived;
        (ready || left > 0).then_some(Demand { left, ready, deadline: self.deadline })
    }

    /// Whether the core will neither start nor wait for anything more.
    pub fn is_over(&self) -> bool {
        self.halted && self.parts.is_empty()
    }

    /// With no `tile_bytes`, an operation is planned and counted, and has nothing to run.
    pub fn next(
        &mut self,
        pairing: &Arc<Pairing>,
        side: Side,
        streamed: bool,
        tile_bytes: Option<u64>,
    ) -> FlowAction {
        let Some(part) = self.parts.front().cloned() else { return FlowAction::Nothing };
        if self.error.is_none() && self.tiles.is_none() {
            // A stream's two ends must cut the same tiles. Through a mapping, one operation does the
            // work of those queued behind it too, so that fine-grained parts cannot pile up.
            let parts = if streamed { 1 } else { self.parts.len().min(MAX_MERGED_PARTS) };
            match self.plan(pairing, side, parts) {
                Ok(tiles) => self.tiles = Some(tiles),
                Err(error) => self.error = Some(error),
            }
        }
        let cut = || self.tiles.as_mut()?.cut(tile_bytes?);
        if self.error.is_none()
            && let Some(tile) = self.next_tile.take().or_else(cut)
        {
            return FlowAction::Tile(tile);
        }
        if self.chunks > 0 {
            return FlowAction::Nothing;
        }
        self.parts.pop_front();
        (self.tiles, self.unmoved) = (None, 0);
        self.index += 1;
        let result = self.error.clone().map_or(Ok(std::mem::take(&mut self.digest)), Err);
        FlowAction::Ended { index: self.index - 1, result, last: part == Part::ALL }
    }

    fn plan(&mut self, pairing: &Arc<Pairing>, side: Side, parts: usize) -> Result<Tiles> {
        let plan = match &mut self.plan {
            Some(plan) => {
                self.source.take().map_or(Ok(()), |source| plan.update_source(source))?;
                plan
            }
            none => {
                let (ours, source) = (Some(self.spec.tables.clone()), self.source.take());
                let (src, dst) =
                    if side == Side::Ctx { (source.or(ours), None) } else { (source, ours) };
                none.insert(Plan::new(
                    pairing.clone(),
                    self.spec.want.clone(),
                    self.send_tokens,
                    src,
                    dst,
                )?)
            }
        };
        let tiles = plan.advance(self.parts.range(..parts))?;
        self.unmoved = tiles.bytes();
        self.bytes += self.unmoved;
        Ok(tiles)
    }
}
