//! Random layouts, against the oracle and against brute force.

use std::collections::BTreeMap;

use kvferry::{
    Backend, Buffer, Element, Geometry, Group, Layout, Lifetime, Memory, Paging, Pool,
    ReceiveRequest, Role, Tensor,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::cases::{open_stream, produce};
use crate::support::{Spec, Team, complete};

/// How one side shards and stores a model.
#[derive(Clone, Debug)]
pub struct Cut {
    tp: u32,
    pp: u32,
    cp: u32,
    /// The entries of a kernel block, unless it is opaque.
    rows: u32,
    kernel_blocks: u32,
    /// The block, head, token and kernel block axes, innermost first, each with the bytes that pad
    /// its stride.
    axes: Vec<(usize, u64)>,
}

/// The entries of an opaque page, on which both sides must agree.
const OPAQUE_ROWS: u32 = 3;

pub fn cut() -> impl Strategy<Value = Cut> {
    let padding = || prop_oneof![3 => Just(0), 1 => 0..5u64];
    let order = Just(vec![0, 1, 2, 3]).prop_shuffle();
    let axes =
        (order, vec(padding(), 4)).prop_map(|(order, pads)| order.into_iter().zip(pads).collect());
    let mostly_one = || prop_oneof![3 => Just(1), 1 => 2..4u32];
    (1..5u32, 1..3u32, mostly_one(), 1..12u32, mostly_one(), axes)
        .prop_map(|(tp, pp, cp, rows, kernel_blocks, axes)| Cut {
            tp,
            pp,
            cp,
            rows,
            kernel_blocks,
            axes,
        })
        .prop_filter("at most eight ranks", |cut| cut.tp * cut.pp * cut.cp <= 8)
}

pub fn model() -> impl Strategy<Value = Geometry> {
    let lifetime = prop_oneof![
        3 => Just(Lifetime::Full),
        2 => (1..20u32, 0..6u32).prop_map(|(tokens, sinks)| Lifetime::Window { tokens, sinks }),
        1 => Just(Lifetime::Recurrent),
    ];
    // Wide rows make a request longer than a chunk, which then ends in odd places.
    let size = prop_oneof![15 => 1..40u32, 1 => 3000..12_000u32];
    let entry = prop_oneof![2 => Just(1), 1 => 2..5u32];
    let tensor = (1..7u32, size, lifetime, entry, proptest::bool::weighted(0.25));
    vec(vec(tensor, 1..3), 2..5).prop_map(|layers| {
        let layer = |(layer, tensors): (u32, Vec<_>)| {
            (0..).zip(tensors).map(move |(role, (heads, size, lifetime, entry, whole))| {
                let mut tensor = Tensor::new(layer, Role::Other(role), Element::U8, heads, size);
                tensor.tokens_per_entry = if lifetime == Lifetime::Recurrent { 1 } else { entry };
                tensor.whole_blocks = whole;
                tensor.with_lifetime(lifetime)
            })
        };
        (0..).zip(layers).flat_map(layer).collect()
    })
}

impl Cut {
    fn spec(&self, spec: Spec) -> Spec {
        // Every size of entry divides this, and `arrange` replaces it.
        spec.shape(self.tp, self.pp).cp(self.cp).paging(Paging::new(8, 12))
    }

    pub fn layouts(&self, model: &Geometry) -> Vec<Layout> {
        self.spec(Spec::new(model)).layouts().iter().map(|layout| self.arrange(layout)).collect()
    }

    fn start(&self, spec: Spec) -> Team {
        spec.start_layouts(self.layouts(&spec.geometry))
    }

    /// A group's entries in a kernel block, and kernel blocks in a block.
    fn pages(&self, group: &Group) -> (u32, u32) {
        match group.lifetime {
            Lifetime::Recurrent => (1, 1),
            _ => (if group.whole_blocks { OPAQUE_ROWS } else { self.rows }, self.kernel_blocks),
        }
    }

    fn arrange(&self, layout: &Layout) -> Layout {
        let (mut groups, mut end) = (layout.groups().to_vec(), 0);
        for group in groups.iter_mut().filter(|group| group.lifetime != Lifetime::Recurrent) {
            let (rows, kernel_blocks) = self.pages(group);
            group.tokens_per_block = rows * kernel_blocks * group.tokens_per_entry;
            group.blocks = 50 / group.tokens_per_block + 2;
        }
        let place = |buffer: &Buffer| {
            let group = &groups[buffer.group as usize];
            let (rows, kernel_blocks) = self.pages(group);
            let counts = [group.blocks, buffer.heads.len() as u32, rows, kernel_blocks];
            let (mut strides, mut inner) = ([0; 4], buffer.head_bytes());
            for &(axis, padding) in &self.axes {
                strides[axis] = inner + padding;
                inner = strides[axis] * u64::from(counts[axis]);
            }
            end += inner;
            let buffer = buffer.clone().at(0, end - inner);
            let [block, head, token, kernel] = strides;
            buffer.with_strides(block, head, token).with_kernel_blocks(kernel_blocks, kernel)
        };
        let buffers = layout.buffers().iter().map(place).collect();
        Layout::new(groups, buffers).unwrap()
    }
}

/// Each byte of a buffer, with the block that it is in.
fn bytes(buffer: &Buffer, group: &Group) -> Vec<(u64, u32)> {
    let mut bytes = Vec::new();
    for block in 0..group.blocks {
        for head in 0..buffer.heads.len() as u64 {
            for token in 0..u64::from(group.tokens_per_block) {
                let page = u64::from(group.tokens_per_block / buffer.kernel_blocks);
                let row = buffer.offset
                    + u64::from(block) * buffer.block_stride
                    + head * buffer.head_stride
                    + token / page * buffer.kernel_stride
                    + token % page * buffer.token_stride;
                bytes.extend((row..row + buffer.head_bytes()).map(|byte| (byte, block)));
            }
        }
    }
    bytes
}

/// Whether two values that can be live at once share a byte.
fn clashes(layout: &Layout) -> bool {
    let share_blocks = layout.groups()[1].shares_blocks_with.is_some();
    let mut owners: BTreeMap<u64, Vec<(u32, u32)>> = BTreeMap::new();
    layout.buffers().iter().any(|buffer| {
        bytes(buffer, &layout.groups()[buffer.group as usize]).into_iter().any(|(byte, block)| {
            let earlier = owners.entry(byte).or_default();
            let takes_turns =
                |it: &(u32, u32)| share_blocks && it.0 != buffer.group && it.1 == block;
            let clash = !earlier.iter().all(takes_turns);
            earlier.push((buffer.group, block));
            clash
        })
    })
}

/// Small buffers whose strides mostly nest, near enough to interleave.
fn crowded() -> impl Strategy<Value = Layout> {
    let stride = |most: u64| prop_oneof![4 => Just(most), 1 => most / 2..=most, 1 => 0..=most];
    let strides = (stride(144), stride(36), stride(8))
        .prop_flat_map(|(a, b, c)| prop_oneof![Just([144, 36, 8]), Just([a, b, c]).prop_shuffle()]);
    let buffer = (0..2u32, 0..200u64, 1..4u32, 1..4u32, strides, proptest::option::of(0..80u64))
        .prop_map(|(group, offset, heads, row, [block, head, token], kernel)| {
            Buffer::new(0, Role::Key, Element::U8, row)
                .with_heads(0..heads, heads)
                .in_group(group)
                .at(0, offset)
                .with_strides(block, head, token)
                .with_kernel_blocks(1 + u32::from(kernel.is_some()), kernel.unwrap_or(0))
        });
    let layout = |(blocks, size, shared, mut buffers): (u32, u32, bool, Vec<Buffer>)| {
        let second = Group::new(blocks, 4 - size);
        let second = if shared { second.sharing_blocks_with(0) } else { second };
        (0..).zip(&mut buffers).for_each(|(layer, buffer)| buffer.layer = layer);
        // Only a block of two tokens has two kernel blocks.
        buffers.iter_mut().filter(|_| size != 2).for_each(|buffer| buffer.kernel_blocks = 1);
        Layout::new(vec![Group::new(blocks, size), second], buffers).unwrap()
    };
    (1..4u32, 1..4u32, any::<bool>(), vec(buffer, 2..4)).prop_map(layout)
}

pub fn cases(count: u32) -> ProptestConfig {
    // The default honours PROPTEST_CASES, and is 256 without it.
    let cases = ProptestConfig::default().cases / 256 * count;
    ProptestConfig { cases: cases.max(1), failure_persistence: None, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(cases(160))]

    #[test]
    fn any_resharding_lands_as_the_oracle_says(
        model in model(),
        (from, to) in (cut(), cut()),
        (tokens, cached) in (1..50u32, prop_oneof![Just(0), 0..50u32]),
        marks in vec((0..4u32, 1..50u32), 0..6),
        (mapped, checksums) in any::<(bool, bool)>(),
    ) {
        let backend = if mapped { Backend::Shm } else { Backend::Tcp };
        let spec = Spec::new(&model).over(backend).with(|config| config.checksums = checksums);
        let (ctx, decode) = (from.start(spec.clone()), to.start(spec));
        let receives = decode.each(|rank| {
            let lease = rank.lease(cached.min(tokens), tokens);
            rank.request_and_receive_async(ReceiveRequest::new(ctx[0].ticket(1), lease)).unwrap()
        });
        // With the askers in, each mark is planned on its own.
        ctx.each(|rank| rank.prepare_context_requests(&[1], crate::support::PATIENCE).unwrap());
        let sends = ctx.each(|rank| {
            let (mut stream, mut done) = (open_stream(rank, 1, tokens), [0; 4]);
            for (layer, more) in marks.iter().copied().chain((0..4).map(|layer| (layer, tokens))) {
                let first = done[layer as usize];
                let end = tokens.min(first + more);
                if first < end {
                    produce(rank, &mut stream, layer..layer + 1, first..end, tokens);
                    stream.mark_ready(layer..layer + 1, end, None);
                }
                done[layer as usize] = end;
            }
            stream.finish(None, None)
        });
        complete(&ctx, &decode, sends, receives);
    }
}

proptest! {
    #![proptest_config(cases(5000))]

    #[test]
    fn the_overlap_check_agrees_with_brute_force(layout in crowded()) {
        let Err(error) = Pool::new(layout.clone(), Memory::Host) else {
            prop_assert!(!clashes(&layout));
            return Ok(());
        };
        // The check asks for more in two cases: a buffer's axes must nest, and groups that share
        // blocks may share bytes only if their blocks are equally far apart.
        let shared = layout.groups()[1].shares_blocks_with.is_some();
        let stride = layout.buffers()[0].block_stride;
        let unequal = layout.buffers().iter().any(|buffer| buffer.block_stride != stride);
        let stricter = error.detail().contains("itself") || (shared && unequal);
        prop_assert!(stricter || clashes(&layout), "{}", error);
    }

    #[test]
    fn the_allocator_takes_the_blocks_that_hold_kept_tokens(
        model in model(),
        (cut, tokens, cached) in (cut(), 1..50u32, 0..50u32),
    ) {
        let layout = Cut { tp: 1, pp: 1, cp: 1, ..cut }.layouts(&model).remove(0);
        for group in layout.groups() {
            let (size, end) = (group.tokens_per_block, crate::support::extent(group, tokens));
            for position in 0..group.positions(tokens) {
                let mut held = (0..end).filter(|token| token / size == position);
                let fresh = (position + 1) * size > cached || group.lifetime == Lifetime::Recurrent;
                let needed = fresh && held.any(|token| crate::support::is_kept(group, tokens, token));
                prop_assert_eq!(group.needs(position, tokens, cached), needed);
            }
        }
    }
}
