//! The two things that a layout is made of: layer groups and buffers.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Element, Pages};
use crate::Error;
use crate::error::{error, printable};

/// What a buffer holds. The two sides match buffers by layer and role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// Attention keys.
    Key,
    /// Attention values.
    Value,
    /// MLA's compressed keys and values.
    Latent,
    /// Quantisation scales of the keys.
    KeyScale,
    /// Quantisation scales of the values.
    ValueScale,
    /// A sparse-attention indexer's keys.
    Indexer,
    /// One separately sharded section of recurrent state.
    State(u16),
    /// Anything else, by a number that both sides agree on.
    Other(u16),
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key => f.write_str("key"),
            Self::Value => f.write_str("value"),
            Self::Latent => f.write_str("latent"),
            Self::KeyScale => f.write_str("key_scale"),
            Self::ValueScale => f.write_str("value_scale"),
            Self::Indexer => f.write_str("indexer"),
            Self::State(section) => write!(f, "state{section}"),
            Self::Other(number) => write!(f, "other{number}"),
        }
    }
}

impl FromStr for Role {
    type Err = Error;

    /// Parses what a role prints as.
    ///
    /// ```
    /// use kvferry::Role;
    ///
    /// for role in [Role::Key, Role::ValueScale, Role::State(2), Role::Other(65535)] {
    ///     assert_eq!(role.to_string().parse(), Ok(role));
    /// }
    /// assert!("state".parse::<Role>().is_err() && "key1".parse::<Role>().is_err());
    /// ```
    fn from_str(name: &str) -> Result<Self, Error> {
        use Role::*;
        let number = name.trim_start_matches(char::is_alphabetic).parse().unwrap_or(0);
        let all = [Key, Value, Latent, KeyScale, ValueScale, Indexer, State(number), Other(number)];
        all.into_iter().find(|role| role.to_string() == name).ok_or_else(|| {
            let known = "key value latent key_scale value_scale indexer stateN otherN";
            error!(InvalidInput, "role `{}` is none of {known}", printable(name))
        })
    }
}

/// Which of a request's tokens a layer still needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Lifetime {
    /// All of them.
    Full,
    /// A sliding window. The next token is one of its `tokens`, so `tokens - 1` are kept.
    Window {
        /// The window's length.
        tokens: u32,
        /// Leading tokens that stay outside the window.
        sinks: u32,
    },
    /// None: the layer has one slot of state for the whole request.
    Recurrent,
}

/// Context parallelism: a rank holds the blocks at positions `index`, `index + count`, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stripe {
    /// This rank's place among the stripes.
    pub index: u32,
    /// How many stripes there are.
    pub count: u32,
}

impl Stripe {
    /// Every block.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Stripe `index` of `count`. [`Layout::new`](crate::Layout::new) checks it.
    pub const fn new(index: u32, count: u32) -> Self {
        Self { index, count }
    }

    pub(crate) fn holds(self, position: u32) -> bool {
        self.count == 1 || position % self.count == self.index
    }
}

/// Layers that share a block table.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Group {
    /// How many blocks the pool has for this group.
    pub blocks: u32,
    /// How many tokens a block holds.
    pub tokens_per_block: u32,
    /// Which tokens are kept.
    pub lifetime: Lifetime,
    /// Which block positions this rank holds.
    pub stripe: Stripe,
    /// An earlier group whose block numbers, and perhaps memory, this one draws on.
    pub shares_blocks_with: Option<u32>,
    /// The token axis is untrue: what lies in a head of a block, or of a kernel block, is opaque.
    /// It moves whole if it holds any wanted token, and in a stream only once a mark has reached its
    /// end. Both sides must say so, and have the same size of it.
    #[serde(default)]
    pub whole_blocks: bool,
    /// How many tokens one entry of the token axis stands for. An entry exists once its last token
    /// does. Blocks, windows, requests and marks still count tokens.
    #[serde(default = "one")]
    pub tokens_per_entry: u32,
}

fn one() -> u32 {
    1
}

impl Group {
    /// A group that keeps every token and has its own blocks.
    pub fn new(blocks: u32, tokens_per_block: u32) -> Self {
        Self {
            blocks,
            tokens_per_block,
            lifetime: Lifetime::Full,
            stripe: Stripe::WHOLE,
            shares_blocks_with: None,
            whole_blocks: false,
            tokens_per_entry: 1,
        }
    }

    /// A group of recurrent layers, with room for the state of `slots` requests.
    pub fn recurrent(slots: u32) -> Self {
        Self::new(slots, 1).with_lifetime(Lifetime::Recurrent)
    }

    /// Sets [`lifetime`](Self::lifetime).
    #[must_use]
    pub fn with_lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
    }

    /// Sets [`stripe`](Self::stripe).
    #[must_use]
    pub fn with_stripe(self, stripe: Stripe) -> Self {
        Self { stripe, ..self }
    }

    /// Sets [`shares_blocks_with`](Self::shares_blocks_with).
    #[must_use]
    pub fn sharing_blocks_with(self, group: u32) -> Self {
        Self { shares_blocks_with: Some(group), ..self }
    }

    /// Sets [`whole_blocks`](Self::whole_blocks).
    #[must_use]
    pub fn with_whole_blocks(self) -> Self {
        Self { whole_blocks: true, ..self }
    }

    /// Sets [`tokens_per_entry`](Self::tokens_per_entry).
    #[must_use]
    pub fn with_tokens_per_entry(self, tokens_per_entry: u32) -> Self {
        Self { tokens_per_entry, ..self }
    }

    /// The length of this group's block table in a request of `tokens` tokens.
    pub fn positions(&self, tokens: u32) -> u32 {
        self.extent(tokens).div_ceil(self.tokens_per_block.max(1))
    }

    /// Whether a request of `tokens` tokens needs a block at this position, on a rank that
    /// already has the first `cached` tokens. A block that is only partly cached is needed.
    pub fn needs(&self, position: u32, tokens: u32, cached: u32) -> bool {
        let paged = self.lifetime != Lifetime::Recurrent;
        let cached = paged && position < cached / self.tokens_per_block.max(1);
        position.checked_rem(self.stripe.count) == Some(self.stripe.index)
            && !cached
            && self.live_in(position, tokens).next().is_some()
    }

    /// Recurrent state has no token axis to be untrue.
    pub(crate) fn moves_whole(&self) -> bool {
        self.whole_blocks && self.lifetime != Lifetime::Recurrent
    }

    /// The tokens of a request that its window has left behind.
    pub(crate) fn dropped(&self, tokens: u32) -> Range<u32> {
        let Lifetime::Window { tokens: window, sinks } = self.lifetime else { return 0..0 };
        let sinks = sinks.min(tokens);
        sinks..tokens.saturating_sub(window.saturating_sub(1)).max(sinks)
    }

    /// The length of the token axis. Recurrent state counts as a single token.
    pub(crate) fn extent(&self, tokens: u32) -> u32 {
        if self.lifetime == Lifetime::Recurrent { 1 } else { tokens }
    }

    /// The tokens of the block at `position` that are still needed.
    pub(crate) fn live_in(&self, position: u32, tokens: u32) -> impl Iterator<Item = Range<u32>> {
        self.live_among(position..position.saturating_add(1), tokens)
    }

    /// The same for a run of blocks.
    pub(crate) fn live_among(
        &self,
        positions: Range<u32>,
        tokens: u32,
    ) -> impl Iterator<Item = Range<u32>> {
        let end = self.extent(tokens);
        let Range { start: sinks, end: recent } = self.dropped(tokens);
        let [first, last] =
            [positions.start, positions.end].map(|it| it.saturating_mul(self.tokens_per_block));
        [first..sinks.min(last), recent.max(first)..end.min(last)]
            .into_iter()
            .filter(|range| !range.is_empty())
    }
}

/// One layer's values of one role.
///
/// The `head_dim` elements of a head and token are contiguous, and start at
/// `offset + block * block_stride + local_head * head_stride + token_in_block * token_stride`.
///
/// With kernel blocks, `kernel_block * kernel_stride` is added, and tokens count from the kernel
/// block's first. With entries of several tokens, the token stride steps from entry to entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Buffer {
    /// The layer's number in the whole model, not in this pipeline stage.
    pub layer: u32,
    /// What it holds.
    pub role: Role,
    /// The type of its elements.
    pub element: Element,
    /// Elements for each head and token.
    pub head_dim: u32,
    /// The model's heads that this rank holds. A replicated buffer is head 0 of 1.
    pub heads: Range<u32>,
    /// The model's head count for this layer and role.
    pub total_heads: u32,
    /// The index of its [`Group`].
    pub group: u32,
    /// The index of its [`Region`](crate::Region).
    pub region: u32,
    /// Where it starts in that region, in bytes.
    pub offset: u64,
    /// Bytes from one block to the next.
    pub block_stride: u64,
    /// Bytes from one head to the next.
    pub head_stride: u64,
    /// Bytes from one token to the next.
    pub token_stride: u64,
    /// Replaces [its group's](Group::tokens_per_entry), so that layers of unequal compression can
    /// share a block table.
    #[serde(default)]
    pub tokens_per_entry: Option<u32>,
    /// How many of the attention kernel's blocks make up one of the group's.
    #[serde(default = "one")]
    pub kernel_blocks: u32,
    /// Bytes from one kernel block to the next within a block.
    #[serde(default)]
    pub kernel_stride: u64,
}

impl Buffer {
    /// A buffer of one head, in group 0, at the start of region 0. It still needs its strides.
    pub fn new(layer: u32, role: Role, element: Element, head_dim: u32) -> Self {
        Self {
            layer,
            role,
            element,
            head_dim,
            heads: 0..1,
            total_heads: 1,
            group: 0,
            region: 0,
            offset: 0,
            block_stride: 0,
            head_stride: 0,
            token_stride: 0,
            tokens_per_entry: None,
            kernel_blocks: 1,
            kernel_stride: 0,
        }
    }

    /// Says which of the model's `total_heads` this rank holds.
    #[must_use]
    pub fn with_heads(self, heads: Range<u32>, total_heads: u32) -> Self {
        Self { heads, total_heads, ..self }
    }

    /// Sets [`group`](Self::group).
    #[must_use]
    pub fn in_group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    /// Sets [`region`](Self::region) and [`offset`](Self::offset).
    #[must_use]
    pub fn at(self, region: u32, offset: u64) -> Self {
        Self { region, offset, ..self }
    }

    /// Sets the three strides, in bytes.
    #[must_use]
    pub fn with_strides(self, block: u64, head: u64, token: u64) -> Self {
        Self { block_stride: block, head_stride: head, token_stride: token, ..self }
    }

    /// Sets [`tokens_per_entry`](Self::tokens_per_entry).
    #[must_use]
    pub fn with_tokens_per_entry(self, tokens: u32) -> Self {
        Self { tokens_per_entry: Some(tokens), ..self }
    }

    /// Says that a block is `count` kernel blocks, `stride` bytes apart.
    #[must_use]
    pub fn with_kernel_blocks(self, count: u32, stride: u64) -> Self {
        Self { kernel_blocks: count, kernel_stride: stride, ..self }
    }

    /// The bytes of one head and token.
    pub fn head_bytes(&self) -> u64 {
        u64::from(self.head_dim) * u64::from(self.element.bits()) / 8
    }

    /// The block, kernel block, head and token axes, as (count, stride).
    pub(crate) fn axes(&self, group: &Group) -> [(u64, u64); 4] {
        [
            (group.blocks.into(), self.block_stride),
            (self.kernel_blocks.into(), self.kernel_stride),
            (self.heads.len() as u64, self.head_stride),
            (Pages::of(self, group).rows.into(), self.token_stride),
        ]
    }

    /// The offset after its last byte, unless that overflows.
    pub(crate) fn end(&self, group: &Group) -> Option<u64> {
        let first = self.offset.checked_add(self.head_bytes())?;
        let reach = |end: u64, (count, stride): (u64, u64)| {
            end.checked_add((count - 1).checked_mul(stride)?)
        };
        self.axes(group).into_iter().try_fold(first, reach)
    }
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} {}", self.layer, self.role)
    }
}
