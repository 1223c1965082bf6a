//! The tensors of each serving engine, described by their axes and read back by plain indexing.

use kvferry::Axis::{
    Block as B, Element as D, Head as H, Layer as L, Role as R, Slot as S, Token as N,
};
use kvferry::{Axis, Buffer, Cause, Element, Geometry, Group, Layout, Role, Shard, View};

use crate::support::{Spec, Team, dense, transfer};

const LAYERS: u64 = 3;
const BLOCKS: u64 = 12;
const ROW: u64 = 16;
const TOKENS: u32 = 11;

/// A rank's cache as dense tensors: one for each layer and role that has no axis of its own.
#[derive(Clone, Copy)]
struct Cache {
    /// As they lie in memory, outermost first.
    axes: &'static [Axis],
    block: u64,
    /// How many kernel blocks a block has. With several, the first token axis counts them.
    kernel_blocks: u64,
    /// Keys and values share the element axis.
    side_by_side: bool,
    /// Bytes after each block.
    padding: u64,
    roles: &'static [Role],
    heads: u32,
}

const fn cache(axes: &'static [Axis]) -> Cache {
    let roles = &[Role::Key, Role::Value];
    Cache { axes, block: 4, kernel_blocks: 1, side_by_side: false, padding: 0, roles, heads: 4 }
}

impl Cache {
    fn counts_kernel_blocks(self, place: usize) -> bool {
        self.axes[place + 1..].contains(&N)
    }

    fn shape_and_strides(self, shard: Shard) -> (Vec<u64>, Vec<u64>) {
        let length = |(place, axis): (usize, &Axis)| match axis {
            N if self.counts_kernel_blocks(place) => self.kernel_blocks,
            L => LAYERS,
            R => self.roles.len() as u64,
            B => BLOCKS,
            H => shard.heads(self.heads).len() as u64,
            N => self.block / self.kernel_blocks,
            S => (BLOCKS + 1) * self.block - 1,
            _ => ROW / 2 * if self.side_by_side { 2 } else { 1 },
        };
        let shape: Vec<u64> = self.axes.iter().enumerate().map(length).collect();
        let (mut strides, mut inner) = (vec![0; shape.len()], 2);
        for index in (0..shape.len()).rev() {
            strides[index] = inner + if self.axes[index] == B { self.padding } else { 0 };
            inner = strides[index] * shape[index];
        }
        (shape, strides)
    }

    /// How many layers and roles each tensor holds.
    fn share(self) -> (usize, usize) {
        let all_roles = self.axes.contains(&R) || self.side_by_side;
        let layers = if self.axes.contains(&L) { LAYERS as usize } else { 1 };
        (layers, if all_roles { self.roles.len() } else { 1 })
    }

    fn layout(self, shard: Shard) -> Layout {
        let (shape, strides) = self.shape_and_strides(shard);
        let view = View::new(Element::Bf16, self.axes, &shape, &strides).unwrap();
        let group = view.group(Some(self.block as u32)).unwrap();
        let (mut buffers, mut regions) = (Vec::new(), 0..);
        for layers in [0, 1, 2].chunks(self.share().0) {
            for roles in self.roles.chunks(self.share().1) {
                let view = view.clone().holding(layers.to_vec(), roles.to_vec());
                let view = view.with_heads(shard.heads(self.heads), self.heads);
                buffers.extend(view.at(regions.next().unwrap(), 6).buffers(0, &group).unwrap());
            }
        }
        Layout::new(vec![group], buffers).unwrap()
    }

    /// The tensor and byte at which the engine's kernels find a row.
    fn locate(self, shard: Shard, [layer, role, block, head, token]: [u64; 5]) -> (usize, usize) {
        let page = self.block / self.kernel_blocks;
        let index = |(place, axis): (usize, &Axis)| match axis {
            N if self.counts_kernel_blocks(place) => token / page,
            L => layer,
            R => role,
            B => block,
            H => head,
            N => token % page,
            S => block * self.block + token,
            _ => role * ROW / 2 * u64::from(self.side_by_side),
        };
        let strides = self.shape_and_strides(shard).1;
        let offset: u64 =
            self.axes.iter().enumerate().zip(strides).map(|(it, stride)| index(it) * stride).sum();
        let (layers, roles) = self.share();
        let tensor = layer as usize / layers * (self.roles.len() / roles) + role as usize / roles;
        (tensor, 6 + offset as usize)
    }

    /// Receives into two TP ranks of this cache, and sends from them.
    fn check(self) {
        let tensor = |layer, &role| kvferry::Tensor::new(layer, role, Element::Bf16, self.heads, 8);
        let layer = |layer| self.roles.iter().map(move |role| tensor(layer, role));
        let model: Geometry = (0..LAYERS as u32).flat_map(layer).collect();
        let (plain, spec) = (Spec::new(&model).start(), Spec::new(&model).shape(2, 1));
        let engine: Team = spec.start_layouts(spec.shards().map(|it| self.layout(it)).collect());
        let sends = plain.send(1, TOKENS);
        let received = engine.received(engine.receive(sends[0].ticket(), TOKENS));
        for ((rank, shard), received) in engine.iter().zip(spec.shards()).zip(received) {
            let (dump, table) = (rank.dump(), &received.blocks().tables()[0]);
            for tensor in model.tensors() {
                let buffer = Buffer::new(tensor.layer, tensor.role, Element::Bf16, 8);
                let buffer = buffer.with_heads(shard.heads(self.heads), self.heads);
                let role = self.roles.iter().position(|&it| it == tensor.role).unwrap() as u64;
                for (row, values) in (0..).zip(dense(1, &buffer, 0..TOKENS).chunks(ROW as usize)) {
                    let (head, token) = (row / u64::from(TOKENS), row % u64::from(TOKENS));
                    let block = table[(token / self.block) as usize].unwrap().into();
                    let index = [tensor.layer.into(), role, block, head, token % self.block];
                    let (region, at) = self.locate(shard, index);
                    assert_eq!(&dump[region][at..][..ROW as usize], values, "{:?}", self.axes);
                }
            }
        }
        plain.sent(sends);
        transfer(&engine, &plain, 2, TOKENS);
    }
}

#[test]
fn vllm_with_a_role_axis() {
    for axes in [&[R, B, N, H, D], &[R, B, H, N, D], &[B, R, N, H, D], &[B, R, H, N, D]] {
        cache(axes).check();
    }
}

#[test]
fn vllm_with_keys_and_values_side_by_side() {
    let orders: [&[Axis]; 7] = [
        &[B, H, N, D],
        &[L, B, H, N, D],
        &[L, B, N, H, D],
        &[L, H, B, N, D],
        &[B, L, H, N, D],
        &[B, L, N, H, D],
        &[B, H, L, N, D],
    ];
    for axes in orders {
        Cache { side_by_side: true, ..cache(axes) }.check();
    }
}

#[test]
fn vllm_with_kernel_blocks() {
    let orders: [&[Axis]; 6] = [
        &[L, B, N, H, N, D],
        &[L, B, N, N, H, D],
        &[L, H, B, N, N, D],
        &[B, N, L, H, N, D],
        &[B, L, N, N, H, D],
        &[B, N, H, L, N, D],
    ];
    for (axes, padding) in orders.into_iter().flat_map(|axes| [(axes, 0), (axes, 40)]) {
        Cache { side_by_side: true, block: 6, kernel_blocks: 3, padding, ..cache(axes) }.check();
    }
}

#[test]
fn mla_in_vllm_and_sglang() {
    for axes in [&[B, N, D], &[S, H, D]] {
        Cache { roles: &[Role::Latent], heads: 1, ..cache(axes) }.check();
    }
}

#[test]
fn sglang() {
    cache(&[S, H, D]).check();
    Cache { block: 1, ..cache(&[S, H, D]) }.check();
}

#[test]
fn tensorrt_llm_and_kvbm() {
    cache(&[B, L, R, H, N, D]).check();
    Cache { padding: 512, ..cache(&[B, H, N, D]) }.check();
    Cache { padding: 40, ..cache(&[B, L, R, N, H, D]) }.check();
}

#[test]
fn transformers_with_a_block_for_each_sequence() {
    Cache { block: 16, ..cache(&[B, H, N, D]) }.check();
}

#[test]
fn element_axes_merge_and_count_bytes_of_narrow_types() {
    let head_dim = |element, axes: &[Axis], shape: &[u64], strides: &[u64]| {
        let view = View::new(element, axes, shape, strides).unwrap().holding([0], [Role::Key]);
        view.buffers(0, &view.group(None).unwrap()).unwrap()[0].head_dim
    };
    assert_eq!(head_dim(Element::F32, &[B, D, D], &[2, 5, 7], &[140, 28, 4]), 35);
    assert_eq!(head_dim(Element::F4, &[B, D], &[2, 64], &[64, 1]), 128);
    assert_eq!(head_dim(Element::F16, &[B], &[2], &[2]), 1);
}

#[test]
fn what_cannot_be_described_is_refused_by_name() {
    let view = |axes: &[Axis], shape: &[u64], strides: &[u64]| {
        View::new(Element::F16, axes, shape, strides)
    };
    let keys =
        || view(&[B, N, H, D], &[8, 4, 2, 3], &[48, 12, 6, 2]).unwrap().holding([0], [Role::Key]);
    let sharded = || keys().with_heads(2..4, 4);
    let buffers = |view: View| view.buffers(0, &Group::new(8, 4)).err();
    let huge = view(&[L, B, D], &[2, 8, 1], &[u64::MAX, 2, 2]).unwrap().holding(0..2, [Role::Key]);
    let huge = huge.at(0, 9).buffers(0, &Group::new(8, 1)).unwrap();
    let (slots, paged) = (|| view(&[S], &[8], &[2]).unwrap(), || Group::new(8, 4));
    let row = || Buffer::new(0, Role::Key, Element::F16, 1).with_strides(8, 0, 2);
    let layout = |group, buffer| Layout::new(vec![group], vec![buffer]).err();
    for (error, named) in [
        (view(&[B, D], &[2], &[2]).err(), "2 axis names"),
        (view(&[B, D], &[0, 2], &[4, 2]).err(), "block axis has length 0"),
        (view(&[D, B], &[4, 2], &[4, 2]).err(), "not contiguous"),
        (view(&[H, H], &[2, 2], &[4, 2]).err(), "head axis is named twice"),
        (view(&[N, N, N], &[2; 3], &[8, 4, 2]).err(), "more than twice"),
        (keys().with_tokens_per_entry(0).group(None).err(), "tokens_per_entry is 0"),
        (keys().with_tokens_per_entry(4).group(Some(4)).err(), "length 4 entries of 4 tokens"),
        (slots().with_tokens_per_entry(4).group(Some(6)).err(), "1 to 8 entries of 4 tokens"),
        (layout(paged().with_tokens_per_entry(0), row()), "tokens_per_entry is 0"),
        (layout(paged().with_tokens_per_entry(3), row()), "does not divide a block of 4"),
        (layout(paged(), row().with_tokens_per_entry(0)), "tokens_per_entry is 0"),
        (layout(paged().with_tokens_per_entry(4), row().with_kernel_blocks(2, 4)), "block of 2"),
        (layout(paged(), row().with_kernel_blocks(3, 4)), "not 3 equal kernel blocks"),
        (layout(paged(), row().with_kernel_blocks(0, 4)), "not 0 equal kernel blocks"),
        (layout(paged(), row().with_strides(1 << 31, 0, 2).with_kernel_blocks(2, 5)), "factor"),
        (layout(Group::recurrent(8).with_tokens_per_entry(2), row()), "recurrent state"),
        (view(&[S, N], &[2, 2], &[4, 2]).err(), "slot axis"),
        (view(&[S], &[8], &[2]).unwrap().group(None).err(), "needs tokens_per_block"),
        (view(&[S], &[8], &[2]).unwrap().group(Some(0)).err(), "needs tokens_per_block"),
        (keys().group(Some(5)).err(), "token axis has length 4"),
        (buffers(keys()), "which of the model's heads"),
        (buffers(keys().with_heads(0..3, 4)), "head axis has length 2"),
        (buffers(sharded().holding(0..2, [Role::Key])), "layer axis has length 1"),
        (buffers(sharded().holding(0..u32::MAX, [Role::Key])), "1 to 4096 buffers"),
        (buffers(sharded().holding([0], [])), "0 roles"),
        (buffers(sharded().holding([0], [Role::Key, Role::Value])), "is not 2 rows"),
        (sharded().buffers(0, &Group::new(9, 4)).err(), "has 8 blocks"),
        (Layout::new(vec![Group::new(8, 1)], huge).err(), "too large"),
        ("batch".parse::<Axis>().err(), "`batch`"),
    ] {
        let error = error.expect(named);
        assert!(error.cause() == Cause::InvalidInput && error.detail().contains(named), "{error}");
    }
    assert!([L, R, B, H, N, S, D].iter().all(|axis| axis.to_string().parse() == Ok(*axis)));
}
