//! A tile on its way, and the steps that it has left.

use crate::backend::staging::{Arena, Staged};
use crate::backend::{Label, Pieces, Task};
use crate::driver::backends::{Transport, TransportKind};
use crate::layout::{End, Tile};
use crate::proto::{Flow, Side};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkStep {
    Run(Task),
    Send,
    Receive,
}

pub struct Chunk {
    /// Its flow, until the chunk is known to touch the request's blocks no more.
    pub owner: Option<Flow>,
    pub label: Label,
    pub tile: Tile,
    pub bytes: u64,
    staged: Option<Staged>,
    /// Those that have not begun, in order.
    steps: [Option<ChunkStep>; 2],
    /// The step that a back end is running.
    pub running: Option<ChunkStep>,
    /// Its flow failed before it had ended.
    pub is_cut_short: bool,
    /// The ticks that it has spent with the carrier since it lost its owner.
    pub stray_ticks: u32,
}

impl Chunk {
    /// Hands the tile back if it needs staging memory and `stage` finds none.
    pub fn new(
        owner: Flow,
        label: Label,
        mut tile: Tile,
        side: Side,
        transport: &Transport,
        stage: impl FnOnce(&Arena) -> Option<Staged>,
    ) -> Result<Self, Tile> {
        let bytes = tile.bytes();
        let (ours, far) =
            if side == Side::Ctx { (End::Src, End::Dst) } else { (End::Dst, End::Src) };
        let mut staged = None;
        if let TransportKind::Carried(carrier, arena) = &transport.kind {
            tile.pack(far, 0);
            let runs = || tile.all_runs().map(|runs| runs.count()).sum::<u64>();
            if !(transport.may_go_direct && bytes / runs() >= carrier.direct_from()) {
                let Some(buffer) = stage(arena) else { return Err(tile) };
                tile.pack(far, buffer.address());
                staged = Some(buffer);
            }
        }
        if let TransportKind::Mapped(Some(mapping)) = &transport.kind {
            tile.source_process = mapping.process();
        }
        let carried = matches!(transport.kind, TransportKind::Carried(..));
        let copies = staged.is_some() || (!carried && side == Side::Gen);
        let run = match (copies, transport.checksums) {
            (true, true) => Some(Task::CopyAndDigest(ours)),
            (true, false) => Some(Task::Copy),
            (false, true) => Some(Task::Digest(ours)),
            (false, false) => None,
        }
        .map(ChunkStep::Run);
        let steps = match side {
            Side::Ctx => [run, carried.then_some(ChunkStep::Send)],
            Side::Gen => [carried.then_some(ChunkStep::Receive), run],
        };
        Ok(Self {
            owner: Some(owner),
            label,
            tile,
            bytes,
            staged,
            steps,
            running: None,
            is_cut_short: false,
            stray_ticks: 0,
        })
    }

    pub fn next_step(&self) -> Option<ChunkStep> {
        self.steps.into_iter().flatten().next()
    }

    pub fn begin_step(&mut self) {
        self.running = self.steps.iter_mut().find_map(Option::take);
    }

    pub fn skip_the_rest(&mut self) {
        self.steps = [None; 2];
        self.is_cut_short = true;
    }

    pub fn is_with_carrier(&self) -> bool {
        matches!(self.running, Some(ChunkStep::Send | ChunkStep::Receive))
    }

    pub fn is_staged(&self) -> bool {
        self.staged.is_some()
    }

    /// The memory that the carrier reads or writes.
    pub fn pieces(&self) -> Pieces {
        if let Some(staged) = &self.staged {
            return staged.pieces();
        }
        let mut pieces: Vec<(u64, usize)> = Vec::new();
        for runs in self.tile.all_runs() {
            runs.for_each(|src, dst| {
                let address = if self.tile.packed() == Some(End::Dst) { src } else { dst };
                match pieces.last_mut() {
                    Some(last) if last.0 + last.1 as u64 == address => {
                        last.1 += runs.bytes as usize
                    }
                    _ => pieces.push((address, runs.bytes as usize)),
                }
            });
        }
        Pieces { runs: pieces, on_device: false }
    }
}
