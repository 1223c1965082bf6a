//! The unit of work of every back end: some head copies, over some spans.
//!
//! A head copy is a range of heads of one buffer. A span is a run of tokens inside one block on each
//! side. A head copy and a span make a cell, so a tile's description grows with their sum while its
//! bytes grow with their product.
//!
//! Here and in the back ends, a block is a numbered [page](super::pages) and a token is a row of it.

use std::ops::Range;
use std::sync::Arc;

use super::{Buffer, pages};

/// One of a tile's two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Src,
    Dst,
}

/// A head copy on one side: the address of its first head in block 0, and byte strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub address: u64,
    pub block: u64,
    pub head: u64,
    pub token: u64,
}

impl Place {
    /// The heads from `first_head` on, of a buffer whose region starts at `base`.
    pub fn of(buffer: &Buffer, base: u64, first_head: u32) -> Self {
        let skipped = u64::from(first_head - buffer.heads.start) * buffer.head_stride;
        Self {
            address: base + buffer.offset + skipped,
            block: pages::stride(buffer),
            head: buffer.head_stride,
            token: buffer.token_stride,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadCopy {
    pub src: Place,
    pub dst: Place,
    pub heads: u32,
    pub head_bytes: u32,
    /// The head route's index on its link, which salts the checksum.
    pub number: u32,
    /// The order of a packed cell: `[token][head]` if set, else `[head][token]`.
    pub token_major: bool,
}

impl HeadCopy {
    pub fn token_bytes(&self) -> u64 {
        u64::from(self.heads) * u64::from(self.head_bytes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    pub src_block: u32,
    pub dst_block: u32,
    /// The first token's place in each block.
    pub src_token: u32,
    pub dst_token: u32,
    pub tokens: u32,
    /// The first token's place in the request, which salts the checksum.
    pub position: u32,
    /// The tokens of all earlier spans of the batch.
    pub before: u32,
}

impl Span {
    /// The tokens of consecutive spans.
    pub fn total(spans: &[Self]) -> u64 {
        let ends = spans.first().zip(spans.last());
        ends.map_or(0, |(first, last)| (last.before + last.tokens - first.before).into())
    }
}

/// A head copy and span on one side: its first byte, and the strides between its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub address: u64,
    pub head: u64,
    pub token: u64,
}

/// A cell as two nested loops over contiguous runs, in packed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runs {
    pub src: u64,
    pub dst: u64,
    pub bytes: u64,
    /// The outer and inner loop: count, source stride, destination stride.
    pub loops: [(u64, u64, u64); 2],
}

impl Runs {
    pub fn count(&self) -> u64 {
        self.loops[0].0 * self.loops[1].0
    }

    /// Calls `visit` with each run's source and destination.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(u64, u64)) {
        let [outer, inner] = self.loops;
        for i in 0..outer.0 {
            let (src, dst) = (self.src + i * outer.1, self.dst + i * outer.2);
            for j in 0..inner.0 {
                visit(src + j * inner.1, dst + j * inner.2);
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tile {
    copies: Vec<HeadCopy>,
    batch: Arc<Vec<Span>>,
    range: Range<usize>,
    packed: Option<End>,
    /// The process whose addresses the source has, unless that is this one.
    pub source_process: Option<u32>,
}

impl Tile {
    pub fn new(copies: Vec<HeadCopy>, batch: Arc<Vec<Span>>, range: Range<usize>) -> Self {
        Self { copies, batch, range, packed: None, source_process: None }
    }

    pub fn copies(&self) -> &[HeadCopy] {
        &self.copies
    }

    pub fn spans(&self) -> &[Span] {
        &self.batch[self.range.clone()]
    }

    /// The end that is a dense array of cells, head copy by head copy and then span by span.
    pub fn packed(&self) -> Option<End> {
        self.packed
    }

    pub fn bytes(&self) -> u64 {
        self.copies.iter().map(HeadCopy::token_bytes).sum::<u64>() * Span::total(self.spans())
    }

    /// Points one end at [`bytes`](Self::bytes) of contiguous memory. Of that end's [`Place`]s,
    /// only the addresses then count.
    pub fn pack(&mut self, end: End, mut address: u64) {
        let tokens = Span::total(self.spans());
        for copy in &mut self.copies {
            let place = if end == End::Src { &mut copy.src } else { &mut copy.dst };
            place.address = address;
            address += copy.token_bytes() * tokens;
        }
        self.packed = Some(end);
    }

    #[inline]
    pub fn cell(&self, end: End, copy: &HeadCopy, span: &Span) -> Cell {
        let (place, block, token) = match end {
            End::Src => (&copy.src, span.src_block, span.src_token),
            End::Dst => (&copy.dst, span.dst_block, span.dst_token),
        };
        if self.packed != Some(end) {
            let offset = u64::from(block) * place.block + u64::from(token) * place.token;
            return Cell { address: place.address + offset, head: place.head, token: place.token };
        }
        let earlier = u64::from(span.before - self.batch[self.range.start].before);
        let (address, row) = (place.address + earlier * copy.token_bytes(), copy.head_bytes.into());
        if copy.token_major {
            Cell { address, head: row, token: copy.token_bytes() }
        } else {
            Cell { address, head: row * u64::from(span.tokens), token: row }
        }
    }

    /// A cell's rows, merged wherever they are contiguous on both sides.
    #[inline]
    pub fn runs(&self, copy: &HeadCopy, span: &Span) -> Runs {
        let (src, dst) = (self.cell(End::Src, copy, span), self.cell(End::Dst, copy, span));
        let heads = (u64::from(copy.heads), src.head, dst.head);
        let tokens = (u64::from(span.tokens), src.token, dst.token);
        let mut loops = if copy.token_major { [tokens, heads] } else { [heads, tokens] };
        let mut bytes = u64::from(copy.head_bytes);
        for axis in loops.iter_mut().rev() {
            if axis.0 > 1 && (axis.1, axis.2) != (bytes, bytes) {
                break;
            }
            bytes *= std::mem::replace(&mut axis.0, 1);
        }
        Runs { src: src.address, dst: dst.address, bytes, loops }
    }

    /// Every cell's runs, in packed order.
    pub fn all_runs(&self) -> impl Iterator<Item = Runs> {
        self.copies.iter().flat_map(|copy| self.spans().iter().map(|span| self.runs(copy, span)))
    }
}
