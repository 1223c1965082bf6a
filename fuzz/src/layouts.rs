//! Layouts that mostly fit each other, with any strides, and tables that mostly fit them.

use kvferry::internals::layout::HeadRoute;
use kvferry::internals::proto::{Tables, Want};
use kvferry::{Buffer, Element, Group, Layout, Lifetime, Role, Stripe, Tensor};

use crate::Dice;

/// Longer tables are cut short, and so refused.
const LONGEST_TABLE: u32 = 128;

/// The tensors that every rank's layout is drawn from.
pub struct Model {
    tensors: Vec<Tensor>,
    /// The tokens of a compressed entry, which some tensors have.
    entry: u32,
    /// The entries of a page, if pages are opaque.
    whole: Option<u32>,
}

impl Dice<'_> {
    pub fn model(&mut self) -> Model {
        let roles = [Role::Key, Role::Value, Role::KeyScale, Role::State(0), Role::Other(u16::MAX)];
        let (entry, whole) = (self.number(1..=3), self.maybe(|dice| dice.number(1..=4)));
        let tensor = |layer| {
            let element = self.pick(&[Element::U8, Element::Bf16, Element::F4, Element::F6E2M3]);
            let (heads, head_dim) = (self.number(1..=4), self.number(1..=4).wrapping_mul(4));
            let tensor = Tensor::new(layer, self.pick(&roles), element, heads, head_dim);
            match self.rarely() {
                true => tensor.with_lifetime(Lifetime::Recurrent),
                false => tensor.with_tokens_per_entry(self.pick(&[entry, 1])),
            }
        };
        Model { tensors: (0..3).map(tensor).collect(), entry, whole }
    }

    /// `None` if [`Layout::new`] refuses it, as it would on the wire.
    pub fn layout(&mut self, model: &Model) -> Option<Layout> {
        let kernel_blocks = self.number(1..=3);
        let mut groups = self.list(1..=2, |dice| dice.group(model, kernel_blocks));
        let paged = groups.len() as u32;
        groups.push(Group::recurrent(self.number(1..=4)));
        let mut buffers = Vec::new();
        for tensor in &model.tensors {
            if self.rarely() {
                continue;
            }
            let total = self.spoil(tensor.heads);
            let first = self.within(0..=total.saturating_sub(1));
            let end = total - self.within(0..=total.saturating_sub(first + 1));
            let recurrent = tensor.lifetime == Lifetime::Recurrent;
            let group = if recurrent { paged } else { self.within(0..=paged - 1) };
            let mut buffer =
                Buffer::new(tensor.layer, tensor.role, tensor.element, self.spoil(tensor.head_dim))
                    .with_heads(first..self.spoil(end), total)
                    .in_group(self.spoil(group))
                    .at(self.number(0..=1), self.wide(0..=255))
                    .with_strides(self.wide(0..=255), self.wide(0..=63), self.wide(0..=63));
            if !recurrent {
                buffer = buffer.with_kernel_blocks(self.spoil(kernel_blocks), self.wide(0..=127));
                let entry = self.spoil(tensor.tokens_per_entry);
                buffer.tokens_per_entry = (entry != model.entry).then_some(entry);
            }
            buffers.push(buffer);
        }
        Layout::new(groups, buffers).ok()
    }

    fn group(&mut self, model: &Model, kernel_blocks: u32) -> Group {
        let window = self.maybe(|dice| Lifetime::Window {
            tokens: dice.number(1..=40),
            sinks: dice.number(0..=5),
        });
        let count = self.number(1..=2);
        let index = self.within(0..=count.saturating_sub(1));
        let rows = model.whole.unwrap_or_else(|| self.number(1..=9));
        let tokens = rows.wrapping_mul(model.entry).wrapping_mul(kernel_blocks);
        let mut group = Group::new(self.number(1..=64), self.spoil(tokens));
        group.whole_blocks = model.whole.is_some() != self.rarely();
        group
            .with_tokens_per_entry(self.spoil(model.entry))
            .with_lifetime(window.unwrap_or(Lifetime::Full))
            .with_stripe(Stripe::new(self.spoil(index), count))
    }

    pub fn head_route(&mut self) -> HeadRoute {
        let heads = self.number(0..=3)..self.number(1..=4);
        HeadRoute { src: self.number(0..=2), dst: self.number(0..=2), heads }
    }

    pub fn tables(&mut self, layout: &Layout, tokens: u32) -> Tables {
        let table = |group: &Group| {
            let length = self.spoil(group.positions(tokens)).min(LONGEST_TABLE);
            let (first, step) = (self.within(0..=group.blocks - 1), self.within(1..=7));
            let blocks = (0..length).map(|at| Some((first + at * step) % group.blocks));
            let mut table: Vec<_> = blocks.collect();
            if length > 0 && self.rarely() {
                let wrong = [None, Some(group.blocks), Some(group.blocks - 1), Some(u32::MAX)];
                table[self.within(0..=length - 1) as usize] = self.pick(&wrong);
            }
            table
        };
        let mut tables: Tables = layout.groups().iter().map(table).collect();
        tables.resize(self.spoil(tables.len() as u32).min(4) as usize, Vec::new());
        tables
    }

    pub fn want(&mut self, layout: &Layout, tokens: u32) -> Want {
        let ranges = |group: &Group| {
            let extent = if group.lifetime == Lifetime::Recurrent { 1 } else { tokens };
            let mut edges = self.list(0..=4, |dice| dice.within(0..=extent));
            edges.extend([0, extent]);
            edges.sort_unstable();
            edges.dedup();
            edges.chunks_exact(2).map(|it| self.spoil(it[0])..self.spoil(it[1])).collect()
        };
        let mut ranges: Vec<_> = layout.groups().iter().map(ranges).collect();
        ranges.resize(self.spoil(ranges.len() as u32).min(4) as usize, Vec::new());
        Want { tokens, ranges }
    }
}
