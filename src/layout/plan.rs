//! The part of a plan that belongs to one request: which tokens go from which block to which.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::route::Class;
use super::{Group, HeadCopy, Lifetime, Pairing, Span, Tile, check_tokens};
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
    /// For each class and head copy, the tokens below this have been planned.
    marks: Vec<Vec<u32>>,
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
        let marks = pairing.classes.iter().map(|class| vec![0; class.copies.len()]).collect();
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
        let mut batches = VecDeque::new();
        let pairing = self.pairing.clone();
        for (index, class) in pairing.classes.iter().enumerate() {
            let ready = |part: &Part| match pairing.dst.groups()[class.dst_group].lifetime {
                // State is final only once the layer has seen every token.
                Lifetime::Recurrent => u32::from(part.tokens >= self.want.tokens),
                Lifetime::Full | Lifetime::Window { .. } => part.tokens.min(self.want.tokens),
            };
            let mut by_tokens: BTreeMap<(u32, u32), (u32, Vec<HeadCopy>)> = BTreeMap::new();
            for (&(layer, head_copy), mark) in class.copies.iter().zip(&mut self.marks[index]) {
                let naming = parts.clone().into_iter().filter(|part| part.layers.contains(&layer));
                if let Some(to) = naming.map(ready).max().filter(|to| *mark < *to) {
                    let from = std::mem::replace(mark, to);
                    by_tokens.entry((from, to)).or_insert((layer, Vec::new())).1.push(head_copy);
                }
            }
            for ((from, to), (layer, copies)) in by_tokens {
                let widest = copies.iter().map(HeadCopy::token_bytes).max().unwrap_or(1);
                let longest = (u64::from(MAX_HEAD_BYTES) / widest) as u32;
                let spans = self.spans(class, layer, from..to, longest)?;
                if !spans.is_empty() {
                    batches.push_back(Batch { copies, spans: spans.into() });
                }
            }
        }
        Ok(Tiles { batches, head_copy: 0, span: 0 })
    }

    /// Cuts the wanted tokens `within` a range at both sides' block edges.
    fn spans(
        &self,
        class: &Class,
        layer: u32,
        within: Range<u32>,
        longest: u32,
    ) -> Result<Vec<Span>> {
        let from = &self.pairing.src.groups()[class.src_group];
        let to = &self.pairing.dst.groups()[class.dst_group];
        let mut src = Walk::new(from, self.src.as_ref().map(|tables| &tables[class.src_group][..]));
        let mut dst = Walk::new(to, self.dst.as_ref().map(|tables| &tables[class.dst_group][..]));
        let wanted = &self.want.ranges[class.dst_group];
        let wanted = &wanted[wanted.partition_point(|range| range.end <= within.start)..];
        let blocks = within.len().div_ceil(from.tokens_per_block.min(to.tokens_per_block) as usize);
        let (mut spans, mut before) = (Vec::with_capacity(blocks.min(TYPICAL_MOST_SPANS)), 0);
        for range in wanted.iter().take_while(|range| range.start < within.end) {
            let (mut position, end) = (range.start.max(within.start), range.end.min(within.end));
            src.seek(position);
            dst.seek(position);
            while position < end {
                let tokens = src.room().min(dst.room()).min(end - position).min(longest);
                if from.stripe.holds(src.index) {
                    let cut = position..position + tokens;
                    let Some(src_block) = src.block() else { return Err(gap("ctx", cut, layer)) };
                    let Some(dst_block) = dst.block() else { return Err(gap("gen", cut, layer)) };
                    if from.lifetime != Lifetime::Full {
                        // A held block may still have tokens that ctx's window has dropped.
                        let live = from.live_in(src.index, self.send_tokens);
                        let kept = live
                            .map(|it| it.end.min(cut.end).saturating_sub(it.start.max(cut.start)));
                        if kept.sum::<u32>() < tokens {
                            return Err(gap("ctx's window", cut, layer));
                        }
                    }
                    let (src_token, dst_token) = (src.token, dst.token);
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

/// A token's place in one side's blocks, which moves on without dividing.
struct Walk<'a> {
    /// Absent on the side whose blocks this end does not know.
    table: Option<&'a [Option<u32>]>,
    tokens_per_block: u32,
    index: u32,
    token: u32,
}

impl<'a> Walk<'a> {
    fn new(group: &Group, table: Option<&'a [Option<u32>]>) -> Self {
        Self { table, tokens_per_block: group.tokens_per_block, index: 0, token: 0 }
    }

    fn seek(&mut self, position: u32) {
        (self.index, self.token) =
            (position / self.tokens_per_block, position % self.tokens_per_block);
    }

    fn room(&self) -> u32 {
        self.tokens_per_block - self.token
    }

    /// Moves on by at most the [`room`](Self::room).
    fn step(&mut self, tokens: u32) {
        self.token += tokens;
        if self.room() == 0 {
            (self.index, self.token) = (self.index + 1, 0);
        }
    }

    fn block(&self) -> Option<u32> {
        self.table.map_or(Some(0), |table| table[self.index as usize])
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
    head_copy: usize,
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

    /// The next tile: as many whole head copies as fit in `limit` bytes, or else as many spans of one
    /// head copy, and at least one.
    pub fn cut(&mut self, limit: u64) -> Option<Tile> {
        let Batch { copies, spans } = self.batches.front()?;
        let (first, rest) = (self.head_copy, &spans[self.span..]);
        let (tokens, mut bytes) = (Span::total(rest), 0);
        let fits = |head_copy: &&HeadCopy| {
            bytes += head_copy.token_bytes() * tokens;
            bytes <= limit
        };
        let whole =
            if self.span == 0 { copies[first..].iter().take_while(fits).count() } else { 0 };
        let room = limit / copies[first].token_bytes();
        let taken = rest
            .partition_point(|span| u64::from(span.before + span.tokens - rest[0].before) <= room);
        let (lane_end, span_end) = (first + whole.max(1), self.span + taken.max(1));
        let tile = Tile::new(copies[first..lane_end].to_vec(), spans.clone(), self.span..span_end);
        (self.head_copy, self.span) =
            if span_end == spans.len() { (lane_end, 0) } else { (first, span_end) };
        if self.head_copy == copies.len() {
            self.batches.pop_front();
            self.head_copy = 0;
        }
        Some(tile)
    }
}
