//! Moves values between a request's blocks and dense arrays on the host.

use std::ops::Range;

use super::BlockSet;
use super::region::zeros;
use crate::backend::host;
use crate::error::{ensure, error};
use crate::layout::{Buffer, End, HeadCopy, Pages, Place, Span, Tile};
use crate::limits::MAX_HEAD_BYTES;
use crate::{Result, Role};

/// The rows that a request keeps of one buffer, among some that the caller names.
struct Selection {
    tile: Tile,
    rows: Range<u32>,
    row_bytes: usize,
}

impl Selection {
    fn dense_bytes(&self) -> usize {
        self.tile.copies().len() * self.rows.len() * self.row_bytes
    }

    /// Where each stretch of the packed tile lies in the caller's array, in order.
    fn stretches(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.tile.copies().len()).flat_map(move |head| {
            self.tile.spans().iter().map(move |span| {
                let first = head * self.rows.len() + (span.position - self.rows.start) as usize;
                first * self.row_bytes..(first + span.tokens as usize) * self.row_bytes
            })
        })
    }

    fn is_dense(&self) -> bool {
        self.tile.bytes() == self.dense_bytes() as u64
    }
}

impl BlockSet {
    /// # Safety
    /// Nothing else may use the [entries](crate::Layout::entries) of these tokens meanwhile.
    pub unsafe fn write(
        &self,
        layer: u32,
        role: Role,
        tokens: Option<Range<u32>>,
        values: &[u8],
    ) -> Result<()> {
        let selection = self.select(layer, role, tokens)?;
        let (have, need) = (values.len(), selection.dense_bytes());
        ensure!(have == need, InvalidInput, "layer {layer} {role} takes {need} bytes, not {have}");
        let kept: Vec<u8>;
        let packed = if selection.is_dense() {
            values
        } else {
            kept = selection.stretches().map(|range| &values[range]).collect::<Vec<_>>().concat();
            &kept
        };
        // SAFETY: `packed` has the tile's size, and the caller rules out other users of the blocks.
        unsafe { self.exchange(selection.tile, End::Src, packed.as_ptr() as u64) }
    }

    /// # Safety
    /// Nothing may write the blocks meanwhile.
    pub unsafe fn read(&self, layer: u32, role: Role) -> Result<Vec<u8>> {
        let selection = self.select(layer, role, None)?;
        let mut packed = zeros(selection.tile.bytes() as usize)?;
        // SAFETY: `packed` has the tile's size, and the caller rules out writers.
        unsafe { self.exchange(selection.tile.clone(), End::Dst, packed.as_mut_ptr() as u64) }?;
        if selection.is_dense() {
            return Ok(packed);
        }
        let (mut values, mut rest) = (zeros(selection.dense_bytes())?, &packed[..]);
        for range in selection.stretches() {
            let (stretch, later) = rest.split_at(range.len());
            values[range].copy_from_slice(stretch);
            rest = later;
        }
        Ok(values)
    }

    /// # Safety
    /// `array` must be host memory of the tile's size, fit to be its `end`.
    unsafe fn exchange(&self, mut tile: Tile, end: End, array: u64) -> Result<()> {
        match self.pool.device() {
            _ if tile.spans().is_empty() => {}
            // SAFETY: the tile's other end is inside the pool.
            Some(device) => unsafe { device.exchange(tile, end, array) }?,
            None => {
                tile.pack(end, array);
                // SAFETY: the tile's other end is inside the pool.
                unsafe { host::copy(&tile) };
            }
        }
        Ok(())
    }

    /// A tile with a head copy for each head, and the pool at both of its ends.
    fn select(&self, layer: u32, role: Role, tokens: Option<Range<u32>>) -> Result<Selection> {
        let layout = self.pool.layout();
        let missing = || error!(InvalidInput, "this rank does not hold layer {layer} {role}");
        let buffer = layout.buffer(layer, role).ok_or_else(missing)?;
        let extent = layout.group_of(buffer).extent(self.tokens);
        let tokens = tokens.unwrap_or(0..extent);
        let fits = tokens.start <= tokens.end && tokens.end <= extent;
        ensure!(fits, InvalidInput, "{buffer} has no tokens {tokens:?}, only 0..{extent}");
        let base = self.pool.regions()[buffer.region as usize].address() as u64;
        let head_copy = |head| {
            let (place, head_bytes) = (Place::of(buffer, base, head), buffer.head_bytes() as u32);
            HeadCopy { src: place, dst: place, heads: 1, head_bytes, number: 0, token_major: false }
        };
        let pages = Pages::of(buffer, layout.group_of(buffer));
        let rows = pages.written(&tokens);
        let spans = self.spans(buffer, &pages, &rows);
        let all = 0..spans.len();
        let tile = Tile::new(buffer.heads.clone().map(head_copy).collect(), spans.into(), all);
        Ok(Selection { tile, rows, row_bytes: buffer.head_bytes() as usize })
    }

    fn spans(&self, buffer: &Buffer, pages: &Pages, within: &Range<u32>) -> Vec<Span> {
        let group = self.pool.layout().group_of(buffer);
        let longest = MAX_HEAD_BYTES / buffer.head_bytes() as u32;
        let (mut spans, mut position, mut before) = (Vec::new(), within.start, 0);
        for (index, &block) in (0..).zip(&self.tables[buffer.group as usize]) {
            let Some(block) = block else { continue };
            for live in group.live_in(index, self.tokens) {
                let rows = pages.covering(&live);
                let end = rows.end.min(within.end);
                position = position.max(rows.start);
                while position < end {
                    let (page, row) = (position / pages.rows, position % pages.rows);
                    let number = pages.number(block, page % pages.per_block) as u32;
                    let tokens = longest.min(end - position).min(pages.rows - row);
                    spans.push(Span {
                        src_block: number,
                        dst_block: number,
                        src_token: row,
                        dst_token: row,
                        tokens,
                        position,
                        before,
                    });
                    (position, before) = (position + tokens, before + tokens);
                }
            }
        }
        spans
    }
}
