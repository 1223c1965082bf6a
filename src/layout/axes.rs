//! Describes a tensor that an engine already has, by the names of its axes.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::{Buffer, Element, Group, Role};
use crate::error::{ensure, error, printable};
use crate::limits::{MAX_BUFFERS, MAX_TOKENS};
use crate::{Error, Result};

/// What an axis of a tensor counts. It prints as, and parses from, its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// The view's layers.
    Layer,
    /// The view's roles, such as keys and then values.
    Role,
    /// Blocks; the sequences of a cache that is not paged; or the slots of recurrent state.
    Block,
    /// This rank's heads, or whatever else tensor parallelism splits.
    Head,
    /// The tokens of a block, or its compressed entries. Of two such axes, the first counts the
    /// kernel blocks of a block, and the second the tokens of a kernel block.
    Token,
    /// The tokens of all blocks, numbered `block * tokens_per_block + token`.
    Slot,
    /// The contiguous elements of a head and token. Several such axes count as one. For types
    /// smaller than a byte it counts bytes, as their tensors do.
    Element,
}

const NAMES: [(Axis, &str); 7] = [
    (Axis::Layer, "layer"),
    (Axis::Role, "role"),
    (Axis::Block, "block"),
    (Axis::Head, "head"),
    (Axis::Token, "token"),
    (Axis::Slot, "slot"),
    (Axis::Element, "element"),
];

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Axis {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        NAMES.iter().find(|known| known.1 == name).map(|known| known.0).ok_or_else(|| {
            let known = NAMES.map(|known| known.1).join(" ");
            error!(InvalidInput, "axis `{}` is none of {known}", printable(name))
        })
    }
}

/// An engine's tensor, with a name for each axis. An axis that it lacks has length 1.
///
/// ```
/// use kvferry::{Axis::*, Element, Layout, Role, View};
///
/// // Layer 5 as [2, blocks, tokens, heads, head size], on the second of two TP ranks.
/// let axes = [Role, Block, Token, Head, Element];
/// let strides = [1 << 20, 16384, 1024, 256, 2];
/// let view = View::new(Element::Bf16, &axes, &[2, 64, 16, 4, 128], &strides)?
///     .holding([5], [Role::Key, Role::Value])
///     .with_heads(4..8, 8);
/// let group = view.group(None)?;
/// let layout = Layout::new(vec![group.clone()], view.buffers(0, &group)?)?;
/// assert_eq!(layout.buffer(5, Role::Value).unwrap().offset, 1 << 20);
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    element: Element,
    /// The length and stride of each axis but the elements'.
    axes: Vec<(Axis, u32, u64)>,
    /// Those of the first of two token axes.
    kernel_blocks: Option<(u32, u64)>,
    tokens_per_entry: Option<u32>,
    row_bytes: u64,
    layers: Vec<u32>,
    roles: Vec<Role>,
    heads: Option<(Range<u32>, u32)>,
    region: u32,
    offset: u64,
}

impl View {
    /// Names a tensor's axes, in any order. `strides` are in bytes: take them from the tensor,
    /// whose shape does not tell how it lies in memory.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) if the three lists differ in length, or an axis
    /// is empty, named too often or, for elements, not contiguous.
    pub fn new(element: Element, axes: &[Axis], shape: &[u64], strides: &[u64]) -> Result<Self> {
        let (names, lengths, steps) = (axes.len(), shape.len(), strides.len());
        ensure!(
            names == lengths && names == steps,
            InvalidInput,
            "{names} axis names for a shape of {lengths} and {steps} strides"
        );
        let mut row_bytes = u64::from(element.bits().div_ceil(8));
        let mut outer: Vec<(Axis, u32, u64)> = Vec::new();
        let mut kernel_blocks = None;
        for ((&axis, &length), &stride) in axes.iter().zip(shape).zip(strides).rev() {
            let fits = u32::try_from(length).ok().filter(|&length| length > 0);
            let unfit = || error!(InvalidInput, "the {axis} axis has length {length}");
            let length = fits.ok_or_else(unfit)?;
            if axis == Axis::Element {
                ensure!(
                    length == 1 || stride == row_bytes,
                    InvalidInput,
                    "the element axis is not contiguous: its stride is {stride}, not {row_bytes}"
                );
                row_bytes = row_bytes.saturating_mul(length.into());
            } else if outer.iter().all(|other| other.0 != axis) {
                outer.push((axis, length, stride));
            } else {
                ensure!(axis == Axis::Token, InvalidInput, "the {axis} axis is named twice");
                let third = kernel_blocks.replace((length, stride)).is_some();
                ensure!(!third, InvalidInput, "the token axis is named more than twice");
            }
        }
        let has = |axis| axes.contains(&axis);
        ensure!(
            !(has(Axis::Slot) && (has(Axis::Block) || has(Axis::Token))),
            InvalidInput,
            "a slot axis stands for both the block axis and the token axis"
        );
        let (layers, roles) = (Vec::new(), Vec::new());
        Ok(Self {
            element,
            axes: outer,
            kernel_blocks,
            tokens_per_entry: None,
            row_bytes,
            layers,
            roles,
            heads: None,
            region: 0,
            offset: 0,
        })
    }

    /// Says which of the model's layers, and which roles, lie along those axes. With no role axis,
    /// several roles lie side by side in equal parts of the element axis.
    #[must_use]
    pub fn holding(
        self,
        layers: impl IntoIterator<Item = u32>,
        roles: impl IntoIterator<Item = Role>,
    ) -> Self {
        // One past the limit, so that an absurd count is refused and not allocated.
        let layers = layers.into_iter().take(MAX_BUFFERS + 1).collect();
        Self { layers, roles: roles.into_iter().take(MAX_BUFFERS + 1).collect(), ..self }
    }

    /// Says which of the model's `total` heads lie along the head axis. A view that has one needs
    /// this, because nothing in a tensor tells a shard from a copy.
    #[must_use]
    pub fn with_heads(self, heads: Range<u32>, total: u32) -> Self {
        Self { heads: Some((heads, total)), ..self }
    }

    /// Says that the token or slot axis counts entries of this many tokens. Without this,
    /// [`buffers`](Self::buffers) takes [the group's word](Group::tokens_per_entry).
    #[must_use]
    pub fn with_tokens_per_entry(self, tokens: u32) -> Self {
        Self { tokens_per_entry: Some(tokens), ..self }
    }

    /// Says where the first element is. The default is the start of region 0.
    #[must_use]
    pub fn at(self, region: u32, offset: u64) -> Self {
        Self { region, offset, ..self }
    }

    /// A group of all this tensor's blocks. Only a slot axis needs `tokens_per_block`; slots after
    /// its last whole block go unused.
    pub fn group(&self, tokens_per_block: Option<u32>) -> Result<Group> {
        let entry = self.tokens_per_entry.unwrap_or(1);
        let (blocks, tokens) = self.paged(tokens_per_block, entry)?;
        Ok(Group::new(blocks, tokens).with_tokens_per_entry(entry))
    }

    /// The number of blocks and the tokens of each, if an entry has `entry` tokens.
    fn paged(&self, tokens_per_block: Option<u32>, entry: u32) -> Result<(u32, u32)> {
        let allowed = (1..=MAX_TOKENS).contains(&entry);
        ensure!(allowed, InvalidInput, "tokens_per_entry is {entry}, not 1 to {MAX_TOKENS}");
        let each = if entry == 1 { String::new() } else { format!(" entries of {entry} tokens") };
        let Some((slots, _)) = self.find(Axis::Slot) else {
            let length = self.axis(Axis::Token).0;
            let length = length.saturating_mul(self.kernel_blocks.map_or(1, |it| it.0));
            let tokens = length.saturating_mul(entry);
            let stated = tokens_per_block.unwrap_or(tokens);
            ensure!(
                stated == tokens,
                InvalidInput,
                "tokens_per_block is {stated}, but the token axis has length {length}{each}"
            );
            return Ok((self.axis(Axis::Block).0, tokens));
        };
        let fits =
            |tokens: &u32| tokens.is_multiple_of(entry) && (1..=slots).contains(&(tokens / entry));
        let unfit =
            || error!(InvalidInput, "the slot axis needs tokens_per_block, 1 to {slots}{each}");
        let tokens = tokens_per_block.filter(fits).ok_or_else(unfit)?;
        Ok((slots / (tokens / entry), tokens))
    }

    /// A buffer for each layer and role, in `group`, which is the layout's group number `index`.
    /// The tensor must have room for that group's blocks.
    pub fn buffers(&self, index: u32, group: &Group) -> Result<Vec<Buffer>> {
        let entry = self.tokens_per_entry.unwrap_or(group.tokens_per_entry);
        let (have, need) = (self.paged(Some(group.tokens_per_block), entry)?.0, group.blocks);
        ensure!(have >= need, InvalidInput, "the tensor has {have} blocks, and its group {need}");
        let (layers, roles) = (self.layers.len(), self.roles.len());
        ensure!(
            (1..=MAX_BUFFERS).contains(&(layers * roles)),
            InvalidInput,
            "the view holds {layers} layers of {roles} roles: need 1 to {MAX_BUFFERS} buffers"
        );
        let layer_stride = self.stride_for(Axis::Layer, layers)?;
        let (head_dim, role_stride) = self.split_roles()?;
        let unsaid = || error!(InvalidInput, "say which of the model's heads the head axis holds");
        let replicated = || self.find(Axis::Head).is_none().then_some((0..1, 1));
        let (heads, total) = self.heads.clone().or_else(replicated).ok_or_else(unsaid)?;
        let head_stride = self.stride_for(Axis::Head, heads.len())?;
        // What saturates here and below is refused by `Layout::new`.
        let (block_stride, token_stride) = match self.find(Axis::Slot) {
            Some((_, slot)) => (slot.saturating_mul((group.tokens_per_block / entry).into()), slot),
            None => (self.axis(Axis::Block).1, self.axis(Axis::Token).1),
        };
        let (kernel_blocks, kernel_stride) = self.kernel_blocks.unwrap_or((1, 0));
        let tokens_per_entry = (entry != group.tokens_per_entry).then_some(entry);
        let step =
            |offset: u64, steps, stride: u64| offset.saturating_add(stride.saturating_mul(steps));
        let mut buffers = Vec::new();
        for (l, &layer) in (0..).zip(&self.layers) {
            for (r, &role) in (0..).zip(&self.roles) {
                let buffer = Buffer::new(layer, role, self.element, head_dim)
                    .with_heads(heads.clone(), total)
                    .in_group(index)
                    .at(self.region, step(step(self.offset, l, layer_stride), r, role_stride))
                    .with_strides(block_stride, head_stride, token_stride)
                    .with_kernel_blocks(kernel_blocks, kernel_stride);
                buffers.push(Buffer { tokens_per_entry, ..buffer });
            }
        }
        Ok(buffers)
    }

    /// One role's `head_dim`, and the bytes from one role to the next.
    fn split_roles(&self) -> Result<(u32, u64)> {
        let (roles, row) = (self.roles.len(), self.row_bytes);
        let (parts, stride) = match self.find(Axis::Role) {
            Some(_) => (1, self.stride_for(Axis::Role, roles)?),
            None => (roles as u64, row / roles as u64),
        };
        let (bits, each) = (row.saturating_mul(8), parts * u64::from(self.element.bits()));
        let whole = row.is_multiple_of(parts) && bits.is_multiple_of(each);
        let head_dim = u32::try_from(bits / each).ok().filter(|_| whole).ok_or_else(|| {
            let element = self.element;
            error!(
                InvalidInput,
                "the element axis, of {row} bytes, is not {parts} rows of {element}"
            )
        })?;
        Ok((head_dim, stride))
    }

    /// The stride of an axis, which must be as long as the list of what it holds.
    fn stride_for(&self, axis: Axis, named: usize) -> Result<u64> {
        let (length, stride) = self.axis(axis);
        ensure!(
            length as usize == named,
            InvalidInput,
            "the {axis} axis has length {length}, but the view holds {named} {axis}s"
        );
        Ok(stride)
    }

    fn find(&self, axis: Axis) -> Option<(u32, u64)> {
        self.axes.iter().find(|it| it.0 == axis).map(|&(_, length, stride)| (length, stride))
    }

    fn axis(&self, axis: Axis) -> (u32, u64) {
        self.find(axis).unwrap_or((1, 0))
    }
}
