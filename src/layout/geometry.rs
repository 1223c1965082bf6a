//! Ready-made layouts: a model's cache, cut for one rank and paged.

use std::ops::Range;

use super::{Buffer, Element, Group, Layout, Lifetime, Role, Stripe};
use crate::Result;
use crate::error::{ensure, error};
use crate::limits::MAX_BUFFERS;

/// One layer's values of one role, across the whole model.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Tensor {
    /// The layer's number.
    pub layer: u32,
    /// What it holds.
    pub role: Role,
    /// The type of its elements.
    pub element: Element,
    /// The axis that tensor parallelism splits. With 1, every rank holds a copy.
    pub heads: u32,
    /// Elements for each head and token.
    pub head_dim: u32,
    /// Which tokens are kept. Tensors that agree on this and the next two form a layer group.
    pub lifetime: Lifetime,
    /// Its group's [`whole_blocks`](Group::whole_blocks).
    pub whole_blocks: bool,
    /// Its group's [`tokens_per_entry`](Group::tokens_per_entry).
    pub tokens_per_entry: u32,
}

impl Tensor {
    /// A tensor that keeps every token.
    pub fn new(layer: u32, role: Role, element: Element, heads: u32, head_dim: u32) -> Self {
        let (lifetime, whole_blocks, tokens_per_entry) = (Lifetime::Full, false, 1);
        Self { layer, role, element, heads, head_dim, lifetime, whole_blocks, tokens_per_entry }
    }

    /// Sets [`lifetime`](Self::lifetime).
    #[must_use]
    pub fn with_lifetime(self, lifetime: Lifetime) -> Self {
        Self { lifetime, ..self }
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

    fn group(&self, shard: Shard, paging: Paging) -> Group {
        let group = match self.lifetime {
            Lifetime::Recurrent => Group::recurrent(paging.slots),
            lifetime => Group::new(paging.blocks, paging.tokens_per_block)
                .with_lifetime(lifetime)
                .with_stripe(shard.stripe()),
        };
        Group { whole_blocks: self.whole_blocks, tokens_per_entry: self.tokens_per_entry, ..group }
    }
}

/// A rank's place under tensor, pipeline and context parallelism.
///
/// Under attention DP each DP group is a team of its own, with `tp` 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    tp: u32,
    pp: u32,
    cp: u32,
    rank: u32,
}

impl Shard {
    /// The only rank.
    pub const WHOLE: Self = Self { tp: 1, pp: 1, cp: 1, rank: 0 };

    /// The rank numbered `stage * tp + t`.
    pub fn new(tp: u32, pp: u32, rank: u32) -> Result<Self> {
        Self::with_cp(tp, pp, 1, rank)
    }

    /// The rank numbered `(stage * tp + t) * cp + c`, which holds every `cp`-th block from `c`.
    pub fn with_cp(tp: u32, pp: u32, cp: u32, rank: u32) -> Result<Self> {
        let size = tp.checked_mul(pp).and_then(|size| size.checked_mul(cp));
        let fits = size.is_some_and(|size| rank < size);
        ensure!(fits, InvalidInput, "tp {tp} x pp {pp} x cp {cp} has no rank {rank}");
        Ok(Self { tp, pp, cp, rank })
    }

    /// This rank's share of `total` heads: at least one, so with too few heads ranks hold copies.
    pub fn heads(self, total: u32) -> Range<u32> {
        let t = u64::from(self.rank / self.cp % self.tp);
        let edge = |t: u64| (t * u64::from(total) / u64::from(self.tp)) as u32;
        edge(t)..edge(t + 1).max(edge(t) + 1)
    }

    /// This rank's share of `total` layers. The first `total % pp` stages hold one more.
    pub fn layers(self, total: u32) -> Range<u32> {
        let stage = self.rank / self.cp / self.tp;
        let edge = |stage: u32| stage * (total / self.pp) + stage.min(total % self.pp);
        edge(stage)..edge(stage + 1)
    }

    /// This rank's share of the block positions.
    pub fn stripe(self) -> Stripe {
        Stripe { index: self.rank % self.cp, count: self.cp }
    }
}

/// The order of a block's axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// Head, token, element.
    #[default]
    Hnd,
    /// Token, head, element.
    Nhd,
}

/// How a pool is cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Paging {
    /// Blocks in each layer group that holds tokens.
    pub blocks: u32,
    /// How many tokens a block holds.
    pub tokens_per_block: u32,
    /// The order of a block's axes.
    pub order: Order,
    /// Slots in the group of recurrent layers; as many as `blocks` unless set.
    pub slots: u32,
}

impl Paging {
    /// Head-major blocks.
    pub fn new(blocks: u32, tokens_per_block: u32) -> Self {
        Self { blocks, tokens_per_block, order: Order::Hnd, slots: blocks }
    }

    /// Sets [`order`](Self::order).
    #[must_use]
    pub fn with_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Sets [`slots`](Self::slots).
    #[must_use]
    pub fn with_slots(self, slots: u32) -> Self {
        Self { slots, ..self }
    }
}

/// Everything that a model caches, before it is sharded or paged.
///
/// ```
/// use kvferry::{Element, Geometry, Paging, Shard};
///
/// let llama = Geometry::attention(32, 8, 128, Element::Bf16);
/// let layout = llama.layout(Shard::new(2, 2, 3)?, Paging::new(1024, 16))?;
/// assert_eq!((layout.buffers()[0].layer, layout.buffers()[0].heads.clone()), (16, 4..8));
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Geometry {
    tensors: Vec<Tensor>,
}

/// Each buffer starts on a boundary that suits the widest loads.
const BUFFER_ALIGNMENT: u64 = 256;

impl Geometry {
    /// Keys and values on every layer. `heads` counts KV heads.
    pub fn attention(layers: u32, heads: u32, head_dim: u32, element: Element) -> Self {
        let pair = |layer| {
            [Role::Key, Role::Value].map(|role| Tensor::new(layer, role, element, heads, head_dim))
        };
        Self::layer_numbers(layers).flat_map(pair).collect()
    }

    /// One latent of `width` elements on every layer, the same on every TP rank.
    pub fn mla(layers: u32, width: u32, element: Element) -> Self {
        let latent = |layer| Tensor::new(layer, Role::Latent, element, 1, width);
        Self::layer_numbers(layers).map(latent).collect()
    }

    /// Stops just past the limit, so that an absurd count is refused and not allocated.
    fn layer_numbers(layers: u32) -> Range<u32> {
        0..layers.min(MAX_BUFFERS as u32 + 1)
    }

    /// Adds tensors, each in place of any with its layer and role.
    #[must_use]
    pub fn with(mut self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        for tensor in tensors {
            let key = |tensor: &Tensor| (tensor.layer, tensor.role);
            match self.tensors.binary_search_by_key(&key(&tensor), key) {
                Ok(index) => self.tensors[index] = tensor,
                Err(index) => self.tensors.insert(index, tensor),
            }
        }
        self
    }

    /// The tensors, by layer and then role.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// One more than the highest layer number.
    pub fn layers(&self) -> u32 {
        self.tensors.last().map_or(0, |tensor| tensor.layer.saturating_add(1))
    }

    /// One rank's layout, in a single region. Each buffer is a contiguous array of blocks, and
    /// groups are numbered as they first appear on the rank.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for more stages than layers, or a layout that
    /// [`Layout::new`] refuses.
    pub fn layout(&self, shard: Shard, paging: Paging) -> Result<Layout> {
        let (layers, pp) = (self.layers(), shard.pp);
        ensure!(pp <= layers, InvalidInput, "pp {pp} is more than the model's {layers} layers");
        let numbered = self.tensors.iter().all(|tensor| tensor.layer < layers);
        ensure!(numbered, InvalidInput, "the layer number {layers} is too large");
        let count = self.tensors.len();
        ensure!(
            count <= MAX_BUFFERS,
            InvalidInput,
            "the model has more than {MAX_BUFFERS} tensors"
        );
        let (mut groups, mut buffers, mut offset) = (Vec::<Group>::new(), Vec::new(), 0u64);
        for tensor in self.tensors.iter().filter(|it| shard.layers(layers).contains(&it.layer)) {
            let group = tensor.group(shard, paging);
            let index = groups.iter().position(|known| *known == group).unwrap_or_else(|| {
                groups.push(group);
                groups.len() - 1
            });
            let buffer = Buffer::new(tensor.layer, tensor.role, tensor.element, tensor.head_dim)
                .with_heads(shard.heads(tensor.heads), tensor.heads)
                .in_group(index as u32)
                .at(0, offset);
            let too_large = || error!(InvalidInput, "{buffer}: the pool is too large");
            let (placed, end) =
                pack(buffer.clone(), &groups[index], paging.order).ok_or_else(too_large)?;
            offset = end;
            buffers.push(placed);
        }
        Layout::new(groups, buffers)
    }
}

/// Gives a buffer dense strides. Also returns where the next buffer may start.
fn pack(buffer: Buffer, group: &Group, order: Order) -> Option<(Buffer, u64)> {
    let [(blocks, _), _, (heads, _), (tokens, _)] = buffer.axes(group);
    let row = buffer.head_bytes();
    let (head, token) = match order {
        Order::Hnd => (row.checked_mul(tokens)?, row),
        Order::Nhd => (row, row.checked_mul(heads)?),
    };
    let block = row.checked_mul(tokens)?.checked_mul(heads)?;
    let end = buffer.offset.checked_add(block.checked_mul(blocks)?)?;
    Some((buffer.with_strides(block, head, token), end.checked_next_multiple_of(BUFFER_ALIGNMENT)?))
}

impl FromIterator<Tensor> for Geometry {
    fn from_iter<I: IntoIterator<Item = Tensor>>(tensors: I) -> Self {
        Self::default().with(tensors)
    }
}
