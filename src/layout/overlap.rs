//! Finds values of a layout that share a byte.

use super::{Buffer, Layout};
use crate::Result;
use crate::error::ensure;

/// A strided set of bytes: `(count, stride)` axes, widest stride first, over a contiguous run.
#[derive(Clone, Copy)]
struct Lattice<'a> {
    axes: &'a [(i64, i64)],
    run: i64,
}

impl Lattice<'_> {
    fn reach(self) -> i64 {
        self.axes.iter().map(|(count, stride)| (count - 1) * stride).sum::<i64>() + self.run
    }

    fn inner(self) -> Self {
        Self { axes: &self.axes[1..], ..self }
    }

    /// Each axis steps over everything inside it.
    fn nests(self) -> bool {
        self.axes.first().is_none_or(|axis| axis.1 >= self.inner().reach() && self.inner().nests())
    }
}

/// The steps `k` in `low..=high` at which `a`, moved by `k * stride`, reaches into `b` at `gap`.
fn near(
    a: Lattice,
    b: Lattice,
    gap: i64,
    stride: i64,
    low: i64,
    high: i64,
) -> impl Iterator<Item = i64> {
    ((gap - a.reach()).div_euclid(stride) + 1).max(low)
        ..=(gap + b.reach() - 1).div_euclid(stride).min(high)
}

/// Whether `a` shares a byte with `b`, which starts `gap` bytes after it.
fn meet(a: Lattice, b: Lattice, gap: i64) -> bool {
    if gap >= a.reach() || -gap >= b.reach() {
        return false;
    }
    let outer = |lattice: Lattice| lattice.axes.first().copied().unwrap_or((1, 0));
    let ((a_count, stride), (b_count, b_stride)) = (outer(a), outer(b));
    if stride < b_stride {
        return meet(b, a, -gap);
    }
    if stride == 0 {
        return true;
    }
    let (b, low) = if stride == b_stride { (b.inner(), 1 - b_count) } else { (b, 0) };
    near(a.inner(), b, gap, stride, low, a_count - 1).any(|k| meet(a.inner(), b, gap - k * stride))
}

fn sorted(axes: &[(u64, u64)]) -> Vec<(i64, i64)> {
    let real = axes.iter().filter(|axis| axis.0 > 1);
    let mut axes: Vec<_> = real.map(|&(count, stride)| (count as i64, stride as i64)).collect();
    axes.sort_by_key(|axis| -axis.1);
    axes
}

struct Shape<'a> {
    buffer: &'a Buffer,
    /// The group that numbers its blocks.
    numbering: u32,
    blocks: i64,
    all: Vec<(i64, i64)>,
    one_block: Vec<(i64, i64)>,
}

impl Shape<'_> {
    fn lattice<'a>(&self, axes: &'a [(i64, i64)]) -> Lattice<'a> {
        Lattice { axes, run: self.buffer.head_bytes() as i64 }
    }

    fn collides(&self, other: &Self) -> bool {
        let (a, b) = (self.buffer, other.buffer);
        let gap = b.offset as i64 - a.offset as i64;
        let take_turns = a.group != b.group && self.numbering == other.numbering;
        if take_turns && self.blocks == 1 {
            return false;
        }
        if take_turns && a.block_stride == b.block_stride {
            // A block number belongs to one group at a time, so only different numbers can clash.
            let (ours, theirs) = (self.lattice(&self.one_block), other.lattice(&other.one_block));
            let stride = a.block_stride as i64;
            return near(ours, theirs, gap, stride, 1 - self.blocks, self.blocks - 1)
                .any(|k| k != 0 && meet(ours, theirs, gap - k * stride));
        }
        meet(self.lattice(&self.all), other.lattice(&other.all), gap)
    }
}

pub(super) fn check(layout: &Layout) -> Result<()> {
    let mut shapes: Vec<Shape> = Vec::new();
    for buffer in layout.buffers() {
        let group = layout.group_of(buffer);
        let axes = buffer.axes(group);
        let shape = Shape {
            buffer,
            numbering: group.shares_blocks_with.unwrap_or(buffer.group),
            blocks: group.blocks.into(),
            all: sorted(&axes),
            one_block: sorted(&axes[1..]),
        };
        let nests = shape.lattice(&shape.all).nests();
        ensure!(nests, InvalidInput, "{buffer}: its strides make it overlap itself");
        for other in shapes.iter().filter(|other| other.buffer.region == buffer.region) {
            ensure!(!other.collides(&shape), InvalidInput, "{buffer} overlaps {}", other.buffer);
        }
        shapes.push(shape);
    }
    Ok(())
}
