//! A rank's memory, and the oracle for its bytes.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use kvferry::Layout;
use kvferry::internals::proto::{Part, Tables};

const SCRIBBLE: u8 = 0xA5;

/// A request's blocks by position. It cannot be cloned, as the real lease cannot.
#[derive(Debug)]
pub(super) struct Lease(pub Vec<Option<u32>>);

pub(super) struct Pool {
    pub layout: Arc<Layout>,
    /// Cells, because tiles write through their addresses.
    bytes: Box<[Cell<u8>]>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(layout: Layout) -> Self {
        let bytes = vec![Cell::new(SCRIBBLE); layout.region_sizes()[0] as usize].into();
        Self { free: (0..layout.groups()[0].blocks).collect(), layout: Arc::new(layout), bytes }
    }

    pub fn base(&self) -> u64 {
        self.bytes.as_ptr() as u64
    }

    pub fn block_tokens(&self) -> u32 {
        self.layout.groups()[0].tokens_per_block
    }

    /// Takes random blocks for these tokens, if there are enough.
    pub fn take(&mut self, tokens: Range<u32>, rng: &mut Rng) -> Option<Lease> {
        let (first, end) =
            (tokens.start / self.block_tokens(), tokens.end.div_ceil(self.block_tokens()));
        let enough = self.free.len() >= (first..end).len();
        let mut pick = || self.free.swap_remove(rng.usize(..self.free.len()));
        enough.then(|| Lease((0..end).map(|at| (at >= first).then(&mut pick)).collect()))
    }

    /// A lease's tables, with only the blocks that hold the first tokens.
    pub fn tables_up_to(&self, table: &[Option<u32>], tokens: u32) -> Arc<Tables> {
        let entries = (0..).step_by(self.block_tokens() as usize).zip(table);
        Arc::new(vec![entries.map(|(first, block)| block.filter(|_| first < tokens)).collect()])
    }

    /// The caller scribbles on its blocks the moment that it has them back.
    pub fn give_back(&mut self, lease: Lease) {
        for block in lease.0.into_iter().flatten() {
            self.block(block).for_each(|byte| byte.set(SCRIBBLE));
            self.free.push(block);
        }
    }

    /// Takes every block back, after a crash.
    pub fn reset(&mut self) {
        self.free.clear();
        self.give_back(Lease((0..self.layout.groups()[0].blocks).map(Some).collect()));
    }

    /// Whether nothing has written to these blocks since they were last given back.
    pub fn is_untouched(&self, blocks: impl IntoIterator<Item = u32>) -> bool {
        blocks.into_iter().flat_map(|block| self.block(block)).all(|byte| byte.get() == SCRIBBLE)
    }

    /// Whether every block is free, once, and untouched.
    pub fn is_whole(&mut self) -> bool {
        self.free.sort_unstable();
        let all = 0..self.layout.groups()[0].blocks;
        self.free.iter().copied().eq(all.clone()) && self.is_untouched(all)
    }

    fn block(&self, block: u32) -> impl Iterator<Item = &Cell<u8>> {
        self.layout.buffers().iter().flat_map(move |buffer| {
            let start = buffer.offset + u64::from(block) * buffer.block_stride;
            &self.bytes[start as usize..][..buffer.block_stride as usize]
        })
    }

    /// Visits each byte of a part that has a block, with the value that the request has there.
    /// The addresses come from the strides alone, not from the planner.
    pub fn visit(
        &self,
        (request, tokens): (u64, u32),
        table: &[Option<u32>],
        part: &Part,
        mut visit: impl FnMut(&Cell<u8>, u8),
    ) {
        let buffers = self.layout.buffers().iter().filter(|it| part.layers.contains(&it.layer));
        for buffer in buffers {
            let role = u64::from(buffer.role == kvferry::Role::Value);
            for token in 0..tokens.min(part.tokens) {
                let Some(block) = table[(token / self.block_tokens()) as usize] else { continue };
                for head in buffer.heads.clone() {
                    let row = buffer.offset
                        + u64::from(block) * buffer.block_stride
                        + u64::from(head - buffer.heads.start) * buffer.head_stride
                        + u64::from(token % self.block_tokens()) * buffer.token_stride;
                    let place = u64::from(buffer.layer << 16 | head << 8 | token);
                    let value = Rng::with_seed(request << 25 | role << 24 | place).u64(..);
                    let bytes = self.bytes[row as usize..].iter().zip(value.to_le_bytes());
                    bytes.for_each(|(byte, value)| visit(byte, value));
                }
            }
        }
    }
}
