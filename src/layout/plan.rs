//! The part of a plan that belongs to one request: which tokens go from which block to which.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::route::Class;
use super::{HeadCopy, Lifetime, Pages, Pairing, Span, Tile, check_tokens};
use crate::error::{ensure, error};
use crate::limits::MAX_HEAD_BYTES;
use crate::proto::{Part, Tables, Want};
use crate::{Cause, Error, Result};

/// Room is reserved for this many spans at most, since a peer may want few of a request's tokens.
const TYPICAL_MOST_SPANS: usize = 1 << 14;

/// What one gen rank takes from one ctx rank in one request.
///
/// Both ends cut the same tiles from the same parts, whichever block tables they know. Every
/// address in a tile lies within [`Layout::region_sizes`](super::Layout::region_sizes).
#[derive(Debug)]
pub struct Plan {
    pairing: Arc<Pairing>,
    want: Arc<Want>,
    /// The send's length. Gen may want a prefix of it.
    send_tokens: u32,
    src: Option<Arc<Tables>>,
    dst: Option<Arc<Tables>>,
    /// For each head copy, class by class, the rows below this have been planned.
    marks: Vec<u32>,
}

impl Plan {
    /// Checks a want and the tables that this end knows, any of which may come from the peer.
    pub fn new(
        pairing: Arc<Pairing>,
        want: Arc<Want>,
        send_tokens: u32,
        src: Option<Arc<Tables>>,
        dst: Option<Arc<Tables>>,
    ) -> Result<Self> {
        check_tokens(want.tokens).and(check_tokens(send_tokens)).map_err(malformed)?;
        ensure!(want.tokens <= send_tokens, Protocol, "the want is longer than the send");
        let ends = [(&pairing.src, send_tokens, &src), (&pairing.dst, want.tokens, &dst)];
        for (layout, tokens, tables) in ends {
            if let Some(tables) = tables {
                layout.check_tables(tokens, tables).map_err(malformed)?;
            }
        }
        let groups = pairing.dst.groups();
        ensure!(want.ranges.len() == groups.len(), Protocol, "the want does not list every group");
        for (group, ranges) in groups.iter().zip(&want.ranges) {
            let ascend = |end, range: &Range<u32>| {
                (end <= range.start && !range.is_empty()).then_some(range.end)
            };
            let end = ranges.iter().try_fold(0, ascend);
            let fits = end.is_some_and(|end| end <= group.extent(want.tokens));
            ensure!(fits, Protocol, "the wanted tokens are out of order or out of range");
            ensure!(
                group.lifetime != Lifetime::Recurrent
                    || ranges.is_empty()
                    || want.tokens == send_tokens,
                Incompatible,
                "tokens: gen wants recurrent state after {}, and ctx has it after {send_tokens}",
                want.tokens
            );
        }
        let marks = vec![0; pairing.classes.iter().map(|class| class.copies.len()).sum()];
        Ok(Self { pairing, want, send_tokens, src, dst, marks })
    }

    /// Takes ctx's tables again, after a stream has added blocks to them.
    pub fn update_source(&mut self, src: Arc<Tables>) -> Result<()> {
        self.pairing.src.check_tables(self.send_tokens, &src).map_err(malformed)?;
        self.src = Some(src);
        Ok(())
    }

    /// Plans what `parts` add to the earlier parts, as if they were one.
    pub fn advance<'a>(
        &mut self,
        parts: impl IntoIterator<Item = &'a Part> + Clone,
    ) -> Result<Tiles> {
        let mut batches = VecDeque::with_capacity(self.pairing.classes.len());
        let (pairing, mut earlier_copies) = (&*self.pairing, 0);
        for class in &pairing.classes {
            let pages = &class.dst_pages;
            let recurrent = pairing.dst.groups()[class.dst_group].lifetime == Lifetime::Recurrent;
            let all_rows = pages.existing(self.want.tokens);
            let ready = |tokens: u32| match recurrent {
                // State is final only once the layer has seen every token.
                true => u32::from(tokens >= self.send_tokens),
                // A whole page waits for its end even if gen wants less: ctx may be writing the rest.
                false => pages.finished(tokens).min(all_rows),
            };
            // Each range of rows, in order, with its first layer and its head copies.
            let mut by_rows: Vec<((u32, u32), u32, Vec<HeadCopy>)> = Vec::with_capacity(1);
            for (&(layer, copy), mark) in class.copies.iter().zip(&mut self.marks[earlier_copies..])
            {
                let naming = parts.clone().into_iter().filter(|part| part.layers.contains(&layer));
                let reach = naming.map(|part| part.tokens).max().map(ready);
                if let Some(to) = reach.filter(|to| *mark < *to) {
                    let rows = (std::mem::replace(mark, to), to);
                    match by_rows.binary_search_by_key(&rows, |it| it.0) {
                        Ok(place) => by_rows[place].2.push(copy),
                        Err(place) => by_rows.insert(place, (rows, layer, vec![copy])),
                    }
                }
            }
            earlier_copies += class.copies.len();
            for ((from, to), layer, copies) in by_rows {
                let widest = copies.iter().map(HeadCopy::token_bytes).max().unwrap_or(1);
                let longest = (u64::from(MAX_HEAD_BYTES) / widest) as u32;
                let spans = match (class.src_pages.per_block, pages.per_block) {
                    (1, 1) => self.spans::<false>(class, layer, from..to, longest),
                    _ => self.spans::<true>(class, layer, from..to, longest),
                }?;
                self.check_window(class, layer, pages.tokens_of(&(from..to)))?;
                if !spans.is_empty() {
                    batches.push_back(Batch { copies, spans: spans.into() });
                }
            }
        }
        Ok(Tiles { batches, copy: 0, span: 0 })
    }

    /// The bytes of all parts together. It is exact unless ctx holds a stripe of the blocks, or
    /// wanted ranges share a page.
    pub fn estimate_bytes(&self) -> u64 {
        let bytes = |class: &Class| {
            let wanted = self.want.ranges[class.dst_group].iter();
            let rows: u64 = wanted.map(|range| class.dst_pages.covering(range).len() as u64).sum();
            let row_bytes: u64 = class.copies.iter().map(|(_, copy)| copy.token_bytes()).sum();
            let stripes = self.pairing.src.groups()[class.src_group].stripe.count;
            rows * row_bytes / u64::from(stripes)
        };
        self.pairing.classes.iter().map(bytes).sum()
    }

    /// The wanted tokens `within` a range.
    fn wanted(&self, class: &Class, within: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let all = &self.want.ranges[class.dst_group];
        all[all.partition_point(|range| range.end <= within.start)..]
            .iter()
            .map(move |range| range.start.max(within.start)..range.end.min(within.end))
            .take_while(|range| !range.is_empty())
    }

    /// A block that ctx holds may still have tokens that its window has dropped.
    fn check_window(&self, class: &Class, layer: u32, tokens: Range<u32>) -> Result<()> {
        let group = &self.pairing.src.groups()[class.src_group];
        let dropped = group.dropped(self.send_tokens);
        let held = |range: &Range<u32>| {
            let size = group.tokens_per_block;
            (range.start / size..range.end.div_ceil(size)).any(|it| group.stripe.holds(it))
        };
        let both = tokens.start.max(dropped.start)..tokens.end.min(dropped.end);
        let lost = self.wanted(class, both).find(held);
        lost.map_or(Ok(()), |tokens| Err(gap("ctx's window", tokens, layer)))
    }

    /// Cuts the rows of the wanted tokens, `within` a range of rows, at both sides' page edges.
    /// `SPLIT` says that a side has kernel blocks.
    fn spans<const SPLIT: bool>(
        &self,
        class: &Class,
        layer: u32,
        within: Range<u32>,
        longest: u32,
    ) -> Result<Vec<Span>> {
        let Class { src_group, dst_group, src_pages, dst_pages: pages, .. } = *class;
        let stripe = self.pairing.src.groups()[src_group].stripe;
        let mut src = Walk::<SPLIT>::new(src_pages, self.src.as_ref().map(|it| &it[src_group][..]));
        let mut dst = Walk::<SPLIT>::new(pages, self.dst.as_ref().map(|it| &it[dst_group][..]));
        let usual = within.len().div_ceil(src_pages.rows.min(pages.rows) as usize);
        let mut spans = Vec::with_capacity(usual.min(TYPICAL_MOST_SPANS));
        let (mut position, mut before) = (0, 0);
        for wanted in self.wanted(class, pages.tokens_of(&within)) {
            let Range { start, end } = pages.covering(&wanted);
            // Two ranges may share an entry or a whole page, which moves once.
            position = start.max(position);
            src.seek(position);
            dst.seek(position);
            while position < end {
                let tokens = src.room().min(dst.room()).min(end - position).min(longest);
                if stripe.holds(src.index) {
                    let lacks =
                        |side| gap(side, pages.tokens_of(&(position..position + tokens)), layer);
                    let Some(src_block) = src.page() else { return Err(lacks("ctx")) };
                    let Some(dst_block) = dst.page() else { return Err(lacks("gen")) };
                    let (src_token, dst_token) = (src.row, dst.row);
                    spans.push(Span {
                        src_block,
                        dst_block,
                        src_token,
                        dst_token,
                        tokens,
                        position,
                        before,
                    });
                    before += tokens;
                }
                position += tokens;
                src.step(tokens);
                dst.step(tokens);
            }
        }
        Ok(spans)
    }
}

fn malformed(error: Error) -> Error {
    Error::new(Cause::Protocol, error.detail().to_owned())
}

#[cold]
fn gap(side: &str, tokens: Range<u32>, layer: u32) -> Error {
    error!(Gap, "{side} has no block for tokens {tokens:?} of layer {layer}")
}

/// A row's place in one side's blocks, which moves on without dividing.
struct Walk<'a, const SPLIT: bool> {
    /// Absent on the side whose blocks this end does not know.
    table: Option<&'a [Option<u32>]>,
    pages: Pages,
    /// The block's place in the table, the page's in the block, and the row's in the page.
    index: u32,
    page: u32,
    row: u32,
}

impl<'a, const SPLIT: bool> Walk<'a, SPLIT> {
    fn new(pages: Pages, table: Option<&'a [Option<u32>]>) -> Self {
        Self { table, pages, index: 0, page: 0, row: 0 }
    }

    fn seek(&mut self, row: u32) {
        let Pages { rows, per_block, .. } = self.pages;
        (self.index, self.page) = (row / rows / per_block, row / rows % per_block);
        self.row = row % rows;
    }

    fn room(&self) -> u32 {
        self.pages.rows - self.row
    }

    /// Moves on by at most the [`room`](Self::room).
    fn step(&mut self, rows: u32) {
        self.row += rows;
        if self.room() == 0 {
            (self.page, self.row) = (self.page + 1, 0);
            if !SPLIT || self.page == self.pages.per_block {
                (self.index, self.page) = (self.index + 1, 0);
            }
        }
    }

    /// The page's number, if the table has its block.
    fn page(&self) -> Option<u32> {
        let block = self.table.map_or(Some(0), |table| table[self.index as usize])?;
        Some(if SPLIT { self.pages.number(block, self.page) as u32 } else { block })
    }
}

/// Every head copy, over every span.
#[derive(Debug)]
struct Batch {
    copies: Vec<HeadCopy>,
    /// Not a slice, which would take a copy to make.
    spans: Arc<Vec<Span>>,
}

/// One part's bytes, to be cut into tiles of a bounded size.
#[derive(Debug, Default)]
pub struct Tiles {
    batches: VecDeque<Batch>,
    copy: usize,
    span: usize,
}

impl Tiles {
    /// The bytes of the batches that are not wholly cut yet.
    pub fn bytes(&self) -> u64 {
        let bytes = |batch: &Batch| {
            batch.copies.iter().map(HeadCopy::token_bytes).sum::<u64>() * Span::total(&batch.spans)
        };
        self.batches.iter().map(bytes).sum()
    }

    /// The next tile: as many whole head copies as fit in `limit` bytes, or else as many spans of
    /// one head copy, and at least one.
    pub fn cut(&mut self, limit: u64) -> Option<Tile> {
        let Batch { copies, spans } = self.batches.front()?;
        let (first, rest) = (self.copy, &spans[self.span..]);
        let (tokens, mut bytes) = (Span::total(rest), 0);
        let fits = |copy: &&HeadCopy| {
            bytes += copy.token_bytes() * tokens;
            bytes <= limit
        };
        let whole =
            if self.span == 0 { copies[first..].iter().take_while(fits).count() } else { 0 };
        let room = limit / copies[first].token_bytes();
        let taken = rest
            .partition_point(|span| u64::from(span.before + span.tokens - rest[0].before) <= room);
        let (copy_end, span_end) = (first + whole.max(1), self.span + taken.max(1));
        let range = self.span..span_end;
        (self.copy, self.span) =
            if span_end == spans.len() { (copy_end, 0) } else { (first, span_end) };
        if self.copy < copies.len() {
            return Some(Tile::new(copies[first..copy_end].to_vec(), spans.clone(), range));
        }
        let Batch { mut copies, spans } = self.batches.pop_front()?;
        copies.drain(..first);
        self.copy = 0;
        Some(Tile::new(copies, spans, range))
    }
}
