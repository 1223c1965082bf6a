//! How a buffer's tokens map to its memory.
//!
//! A *row* is one entry of the token axis, and a *page* is the rows that one token stride reaches:
//! a kernel block, or else the block. In a plain buffer a row is a token and a page is a block.

use std::ops::Range;

use super::{Buffer, Group};

/// Buffers with equal pages on both sides share their spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pages {
    pub tokens_per_row: u32,
    /// Rows in a page.
    pub rows: u32,
    /// Pages in a block.
    pub per_block: u32,
    pub whole: bool,
    /// What the next block, and the next page of a block, add to a page's [number](Self::number).
    steps: [u64; 2],
}

impl Pages {
    /// Sizes that do not divide, which `Layout::new` refuses, are rounded down.
    pub fn of(buffer: &Buffer, group: &Group) -> Self {
        let tokens_per_row = buffer.tokens_per_entry.unwrap_or(group.tokens_per_entry).max(1);
        let per_block = buffer.kernel_blocks.max(1);
        let steps = match per_block {
            1 => [1, 0],
            _ => [buffer.block_stride, buffer.kernel_stride].map(|it| it / stride(buffer).max(1)),
        };
        let rows = group.tokens_per_block / per_block / tokens_per_row;
        Self { tokens_per_row, rows, per_block, whole: group.moves_whole(), steps }
    }

    pub fn tokens(&self) -> u32 {
        self.rows * self.tokens_per_row
    }

    /// A page starts this many [`stride`]s into its buffer. So back ends address kernel blocks as
    /// they do blocks, and need not know of them.
    pub fn number(&self, block: u32, page: u32) -> u64 {
        u64::from(block) * self.steps[0] + u64::from(page) * self.steps[1]
    }

    /// The rows that are final once the first `tokens` tokens are.
    pub fn finished(&self, tokens: u32) -> u32 {
        if self.whole { tokens / self.tokens() * self.rows } else { tokens / self.tokens_per_row }
    }

    /// The rows of a request of `tokens` tokens.
    pub fn existing(&self, tokens: u32) -> u32 {
        if self.whole { self.covering(&(0..tokens)).end } else { self.finished(tokens) }
    }

    /// The rows that hold any part of these tokens.
    pub fn covering(&self, tokens: &Range<u32>) -> Range<u32> {
        let (each, rows) =
            if self.whole { (self.tokens(), self.rows) } else { (self.tokens_per_row, 1) };
        tokens.start / each * rows..tokens.end.div_ceil(each).saturating_mul(rows)
    }

    /// The rows that computing these tokens writes.
    pub fn written(&self, tokens: &Range<u32>) -> Range<u32> {
        let first = self.finished(tokens.start);
        first..if tokens.is_empty() { first } else { self.existing(tokens.end) }
    }

    pub fn tokens_of(&self, rows: &Range<u32>) -> Range<u32> {
        rows.start * self.tokens_per_row..rows.end * self.tokens_per_row
    }
}

/// The longest distance of which every page's offset in its buffer is a multiple.
pub(crate) fn stride(buffer: &Buffer) -> u64 {
    let (mut a, mut b) = (buffer.block_stride, buffer.kernel_stride);
    while b != 0 && buffer.kernel_blocks > 1 {
        (a, b) = (b, a % b);
    }
    a
}
