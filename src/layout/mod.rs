//! Layouts are data, and resharding is their intersection. Nothing here does I/O.
#![forbid(unsafe_code)]

mod axes;
mod describe;
mod element;
mod geometry;
mod overlap;
mod pages;
mod plan;
mod route;
mod tile;

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use axes::{Axis, View};
pub use describe::{Buffer, Group, Lifetime, Role, Stripe};
pub use element::Element;
pub use geometry::{Geometry, Order, Paging, Shard, Tensor};
pub(crate) use pages::Pages;
pub use plan::{Plan, Tiles};
pub use route::{HeadRoute, Pairing, mean_run, route};
pub use tile::{End, HeadCopy, Place, Span, Tile};

use crate::Result;
use crate::bounded::at_most;
use crate::error::{ensure, error};
use crate::limits::{MAX_BLOCKS, MAX_BUFFERS, MAX_GROUPS, MAX_HEAD_BYTES, MAX_TOKENS};
use crate::proto::{Tables, Want};

/// Where each (layer, role, head, token) that a rank holds lies in its memory.
///
/// Build one from a [`Geometry`], or from [`Group`]s and [`Buffer`]s for memory of any shape.
///
/// ```
/// use kvferry::{Buffer, Element, Group, Layout, Role};
///
/// // One layer's keys in 64 token-major blocks of 16 tokens: heads 4 to 7 of 8, 256 bytes each.
/// let keys = Buffer::new(0, Role::Key, Element::Bf16, 128)
///     .with_heads(4..8, 8)
///     .with_strides(16 * 4 * 256, 256, 4 * 256);
/// let layout = Layout::new(vec![Group::new(64, 16)], vec![keys])?;
/// assert_eq!(layout.region_sizes(), [1 << 20]);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Layout {
    groups: Vec<Group>,
    buffers: Vec<Buffer>,
}

#[derive(Deserialize)]
struct Unchecked {
    #[serde(deserialize_with = "at_most::<MAX_GROUPS, _, _, _>")]
    groups: Vec<Group>,
    #[serde(deserialize_with = "at_most::<MAX_BUFFERS, _, _, _>")]
    buffers: Vec<Buffer>,
}

impl TryFrom<Unchecked> for Layout {
    type Error = crate::Error;

    fn try_from(layout: Unchecked) -> Result<Self> {
        Self::new(layout.groups, layout.buffers)
    }
}

impl Layout {
    /// Checks each group and buffer, and the [limits](crate::limits).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput), which names the group or buffer.
    pub fn new(groups: Vec<Group>, buffers: Vec<Buffer>) -> Result<Self> {
        for (name, count, limit) in
            [("groups", groups.len(), MAX_GROUPS), ("buffers", buffers.len(), MAX_BUFFERS)]
        {
            ensure!(
                (1..=limit).contains(&count),
                InvalidInput,
                "{count} {name}: need 1 to {limit}"
            );
        }
        for index in 0..groups.len() {
            check_group(&groups, index)?;
        }
        let mut seen = BTreeSet::new();
        for buffer in &buffers {
            check_buffer(buffer, &groups)?;
            ensure!(
                seen.insert((buffer.layer, buffer.role)),
                InvalidInput,
                "{buffer} is declared twice"
            );
        }
        Ok(Self { groups, buffers })
    }

    /// The layer groups, each of which has its own block table in a request.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The buffers, in the order in which they were given.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// The buffer of a layer and role, if this rank holds it.
    pub fn buffer(&self, layer: u32, role: Role) -> Option<&Buffer> {
        self.buffers.iter().find(|buffer| (buffer.layer, buffer.role) == (layer, role))
    }

    /// The entries of a buffer's token axis that computing `tokens` writes, if this rank holds it.
    /// The arrays of [`Lease::write`](crate::Lease::write) and its kin have one row for each.
    ///
    /// They are the tokens themselves in a plain buffer. Otherwise they are the compressed entries
    /// that end among the tokens, or with [`Group::whole_blocks`] all the entries of each block or
    /// kernel block that has one of the tokens. Recurrent state has the one entry 0.
    pub fn entries(&self, layer: u32, role: Role, tokens: Range<u32>) -> Option<Range<u32>> {
        let buffer = self.buffer(layer, role)?;
        let group = self.group_of(buffer);
        let recurrent = group.lifetime == Lifetime::Recurrent;
        Some(if recurrent { 0..1 } else { Pages::of(buffer, group).written(&tokens) })
    }

    /// How many bytes each memory region must have.
    pub fn region_sizes(&self) -> Vec<u64> {
        let mut sizes = Vec::new();
        for buffer in &self.buffers {
            let region = buffer.region as usize;
            sizes.resize(sizes.len().max(region + 1), 0);
            sizes[region] =
                buffer.end(self.group_of(buffer)).unwrap_or(u64::MAX).max(sizes[region]);
        }
        sizes
    }

    pub(crate) fn group_of(&self, buffer: &Buffer) -> &Group {
        &self.groups[buffer.group as usize]
    }

    /// Refuses a layout in which two different values share a byte.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        overlap::check(self)
    }

    /// Checks that a request's block tables fit this layout.
    pub(crate) fn check_tables(&self, tokens: u32, tables: &Tables) -> Result<()> {
        check_tokens(tokens)?;
        let (have, need) = (tables.len(), self.groups.len());
        ensure!(have == need, InvalidInput, "{have} block tables for {need} layer groups");
        for (index, (group, table)) in self.groups.iter().zip(tables).enumerate() {
            let (have, need) = (table.len(), group.positions(tokens) as usize);
            ensure!(
                have == need,
                InvalidInput,
                "group {index}: {tokens} tokens need a table of {need} entries, not {have}"
            );
            if let Some(block) = table.iter().flatten().find(|&&block| block >= group.blocks) {
                let blocks = group.blocks;
                return Err(error!(InvalidInput, "group {index}: no block {block} among {blocks}"));
            }
        }
        Ok(())
    }

    /// The tokens that checked tables have room for, less those that a window has dropped.
    pub(crate) fn want(&self, tokens: u32, tables: &Tables) -> Want {
        let ranges = self.groups.iter().zip(tables).map(|(group, table)| {
            let (mut ranges, mut end) = (Vec::<Range<u32>>::new(), 0);
            for run in table.chunk_by(|a, b| a.is_some() == b.is_some()) {
                let start = end;
                end += run.len() as u32;
                for live in group.live_among(start..end, tokens).filter(|_| run[0].is_some()) {
                    match ranges.last_mut() {
                        Some(last) if last.end == live.start => last.end = live.end,
                        _ => ranges.push(live),
                    }
                }
            }
            ranges
        });
        Want { tokens, ranges: ranges.collect() }
    }
}

pub(crate) fn check_tokens(tokens: u32) -> Result<()> {
    let allowed = (1..=MAX_TOKENS).contains(&tokens);
    ensure!(allowed, InvalidInput, "{tokens} tokens: a request has 1 to {MAX_TOKENS}");
    Ok(())
}

fn check_group(groups: &[Group], index: usize) -> Result<()> {
    let group = &groups[index];
    for (field, value, limit) in [
        ("blocks", group.blocks, MAX_BLOCKS),
        ("tokens_per_block", group.tokens_per_block, MAX_TOKENS),
        ("tokens_per_entry", group.tokens_per_entry, MAX_TOKENS),
        ("stripe count", group.stripe.count, crate::limits::MAX_TEAM),
    ] {
        let allowed = (1..=limit).contains(&value);
        ensure!(allowed, InvalidInput, "group {index}: {field} is {value}, not 1 to {limit}");
    }
    let Stripe { index: stripe, count } = group.stripe;
    ensure!(stripe < count, InvalidInput, "group {index}: no stripe {stripe} among {count}");
    match group.lifetime {
        Lifetime::Full => {}
        Lifetime::Window { tokens, .. } => {
            ensure!(tokens > 0, InvalidInput, "group {index}: the window is empty");
        }
        Lifetime::Recurrent => ensure!(
            group.tokens_per_block == 1 && group.tokens_per_entry == 1 && count == 1,
            InvalidInput,
            "group {index}: recurrent state has one slot, so tokens_per_block, tokens_per_entry \
             and stripes are 1"
        ),
    }
    if let Some(other) = group.shares_blocks_with {
        let owner = groups[..index].get(other as usize);
        ensure!(
            owner.is_some_and(|it| it.blocks == group.blocks && it.shares_blocks_with.is_none()),
            InvalidInput,
            "group {index}: shares_blocks_with must name an earlier group that owns as many blocks; \
             if a block is several kernel blocks, give its tensor two token axes"
        );
    }
    Ok(())
}

fn check_buffer(buffer: &Buffer, groups: &[Group]) -> Result<()> {
    let Buffer { heads, total_heads, head_dim, element, kernel_blocks, .. } = buffer;
    let group = groups.get(buffer.group as usize);
    let group = group.ok_or_else(|| error!(InvalidInput, "{buffer}: no group {}", buffer.group))?;
    ensure!(buffer.layer < u32::MAX, InvalidInput, "{buffer}: the layer number is too large");
    ensure!(
        !heads.is_empty() && heads.end <= *total_heads && *total_heads <= MAX_TOKENS,
        InvalidInput,
        "{buffer}: heads {heads:?} of {total_heads} is empty or out of range"
    );
    let bits = u64::from(*head_dim) * u64::from(element.bits());
    ensure!(
        bits % 8 == 0 && (1..=u64::from(MAX_HEAD_BYTES)).contains(&(bits / 8)),
        InvalidInput,
        "{buffer}: head_dim {head_dim} of {element} is not 1 to {MAX_HEAD_BYTES} whole bytes"
    );
    let (block, entry) =
        (group.tokens_per_block, buffer.tokens_per_entry.unwrap_or(group.tokens_per_entry));
    ensure!(
        block.is_multiple_of(*kernel_blocks),
        InvalidInput,
        "{buffer}: a block of {block} tokens is not {kernel_blocks} equal kernel blocks"
    );
    let page = block / kernel_blocks;
    ensure!(
        page.is_multiple_of(entry),
        InvalidInput,
        "{buffer}: tokens_per_entry is {entry}, which does not divide a block of {page} tokens"
    );
    ensure!(
        (buffer.region as usize) < MAX_BUFFERS
            && buffer.end(group).is_some_and(|end| end < 1 << 48),
        InvalidInput,
        "{buffer}: its region, offset or strides are too large"
    );
    let last_page = Pages::of(buffer, group).number(group.blocks - 1, kernel_blocks - 1);
    ensure!(
        last_page <= u32::MAX.into(),
        InvalidInput,
        "{buffer}: its block and kernel block strides need a common factor above {} bytes",
        pages::stride(buffer)
    );
    Ok(())
}
