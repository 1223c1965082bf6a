//! Caches that are not plain rows of tokens: opaque pages, compressed entries and kernel blocks.

use kvferry::Element::{Bf16, U8};
use kvferry::{
    Buffer, Cause, Geometry, Group, Layout, Order, Paging, ReceiveRequest, Role, SendRequest,
    Shard, State, Tensor,
};

use super::{MOMENT, held_back, open_stream, produce};
use crate::route::Route;
use crate::support::{BLANK, Spec, Team, complete};
use crate::{failure, models};

fn changed(model: &Geometry, change: impl Fn(Tensor) -> Tensor) -> Geometry {
    model.tensors().iter().cloned().map(change).collect()
}

/// Streams a request in chunks that end at `edges`, to a gen that has the first `cached` tokens.
fn stream(ctx: &Team, decode: &Team, id: u64, cached: u32, edges: &[u32]) {
    let tokens = *edges.last().unwrap();
    let receives = decode.each(|rank| {
        let request = ReceiveRequest::new(ctx[0].ticket(id), rank.lease(cached, tokens));
        rank.request_and_receive_async(request).unwrap()
    });
    let sends = ctx.each(|rank| {
        let (mut stream, mut done) = (open_stream(rank, id, tokens), 0);
        for &edge in edges {
            produce(rank, &mut stream, 0..8, done..edge, tokens);
            stream.mark_ready(0..8, edge, None);
            done = edge;
            std::thread::sleep(MOMENT / 3);
        }
        stream.finish(None, None)
    });
    complete(ctx, decode, sends, receives);
}

pub fn whole_blocks(route: Route) {
    let model = changed(&models::windowed(), Tensor::with_whole_blocks);
    let ctx = route.ctx(&model).shape(2, 2).start();
    let decode = route.decode(&model).shape(3, 1).start();
    // At 13 tokens, one block has both the sinks and the start of the window.
    for (tokens, blocks) in [(1, 4), (13, 8), (24, 3 + 3 + 3 + 3), (61, 4 + 8 + 3 + 4)] {
        assert_eq!(route.transfer(&ctx, &decode, tokens.into(), tokens), blocks * 8 * 2 * 4 * 32);
    }
    stream(&ctx, &decode, 100, 0, &[5, 16, 17, 45]);
    stream(&ctx, &decode, 200, 19, &[20, 21, 45]);
}

pub fn compressed_entries(route: Route) {
    let compressed =
        |layer, each| Tensor::new(layer, Role::Latent, Bf16, 1, 32).with_tokens_per_entry(each);
    let opaque = compressed(2, 4).with_whole_blocks();
    let model = Geometry::from_iter([compressed(0, 4), compressed(1, 16), opaque]);
    let ctx = route.ctx(&model).shape(1, 3).paging(Paging::new(16, 32)).start();
    let decode = route.decode(&model).shape(2, 1).paging(Paging::new(16, 32)).start();
    for (tokens, entries) in [(3, 8), (32, 8 + 2 + 8), (33, 8 + 2 + 16), (79, 19 + 4 + 24)] {
        assert_eq!(route.transfer(&ctx, &decode, tokens.into(), tokens), 2 * entries * 64);
    }
    stream(&ctx, &decode, 100, 0, &[3, 18, 32, 79]);

    let model = Geometry::from_iter([compressed(0, 4), compressed(1, 16)]);
    let wider = route.decode(&model).paging(Paging::new(16, 48).with_order(Order::Nhd)).start();
    assert_eq!(route.transfer(&ctx, &wider, 200, 3), 0);
    stream(&ctx, &wider, 300, 50, &[17, 63, 101]);
}

/// Keys in kernel blocks, in the same pages as recurrent state.
fn hybrid(
    shard: Shard,
    kernel_blocks: u32,
    kernel_tokens: u32,
    order: Order,
    whole: bool,
) -> Layout {
    let heads = shard.heads(4);
    let (count, rows) = (heads.len() as u64, u64::from(kernel_tokens));
    let kernel = count * rows * 16;
    let page = kernel * u64::from(kernel_blocks);
    let (head, token) = if order == Order::Hnd { (rows * 16, 16) } else { (16, count * 16) };
    let keys = Buffer::new(0, Role::Key, U8, 16)
        .with_heads(heads.clone(), 4)
        .with_strides(page, head, token)
        .with_kernel_blocks(kernel_blocks, kernel);
    let state = Buffer::new(1, Role::State(0), U8, 100)
        .with_heads(heads, 4)
        .in_group(1)
        .with_strides(page, 100, 0);
    let mut attention = Group::new(12, kernel_blocks * kernel_tokens);
    attention.whole_blocks = whole;
    let groups = vec![attention, Group::recurrent(12).sharing_blocks_with(0)];
    Layout::new(groups, vec![keys, state]).unwrap()
}

pub fn kernel_blocks_under_mamba_pages(route: Route) {
    let start = |spec: Spec, kernel_blocks, kernel_tokens, order, whole| {
        let layout = |shard| hybrid(shard, kernel_blocks, kernel_tokens, order, whole);
        spec.start_layouts(spec.shards().map(layout).collect())
    };
    let none = Geometry::default();
    // Opaque kernel blocks must be of one size, but the blocks that they make up need not.
    for (kernel_tokens, order, whole) in [(5, Order::Nhd, false), (4, Order::Hnd, true)] {
        let ctx = start(route.ctx(&none).shape(2, 1), 4, 4, Order::Hnd, whole);
        let decode = start(route.decode(&none).shape(3, 1), 3, kernel_tokens, order, whole);
        // Enough requests for pages to pass from one group to the other.
        for (id, tokens) in (0..).zip([1, 16, 37, 50, 37]) {
            route.transfer(&ctx, &decode, id, tokens);
        }
        stream(&ctx, &decode, 100, 17, &[6, 18, 45]);
    }
}

pub fn prefixes_of_a_stream_whose_tables_grow(route: Route) {
    let latent = |layer| Tensor::new(layer, Role::Latent, Bf16, 1, 32);
    let model = [latent(0), latent(1).with_whole_blocks(), latent(2).with_tokens_per_entry(4)];
    let (ctx, decode) = route.pair(&Geometry::from_iter(model));
    for wanted in [3, 16, 21, 45] {
        let (id, pool) = (wanted.into(), ctx[0].pool());
        let blocks = ctx[0].prefill(id, 45);
        let none_yet = pool.share(45, vec![vec![None; 6]; 3]).unwrap();
        let mut stream = ctx[0].respond_and_stream(SendRequest::new(id, none_yet)).unwrap();
        let request = decode[0].request(stream.ticket(), wanted).prefix();
        let receive = decode[0].request_and_receive_async(request).unwrap();
        for edge in [5u32, 21, 45] {
            let so_far = |table: &Vec<_>| table[..edge.div_ceil(8) as usize].to_vec();
            let tables = blocks.tables().iter().map(so_far).collect();
            stream.add_blocks(&pool.share(edge, tables).unwrap()).unwrap();
            stream.mark_ready(0..3, edge, None);
            std::thread::sleep(MOMENT / 3);
        }
        drop(blocks);
        complete(&ctx, &decode, vec![stream.finish(None, None)], vec![receive]);
    }
}

/// Ctx may still write the rest of the last block, even once every token of the request is marked.
pub fn an_unfinished_whole_block_waits(route: Route) {
    let model = changed(&models::small(), Tensor::with_whole_blocks);
    let (ctx, decode) = route.pair(&model);
    route.transfer(&ctx, &decode, 0, 1);
    let mut stream = held_back(&ctx[0], 1, 13);
    let receive = decode[0].receive(stream.ticket(), 13);
    stream.mark_ready(0..4, 13, None);
    assert_eq!(receive.wait_timeout(MOMENT), State::InProgress);
    receive.cancel();
    let landed = failure(receive.wait(), Cause::Cancelled).into_blocks().unwrap().into_filled();
    let keys = landed.read(0, Role::Key).unwrap();
    assert_eq!(decode[0].pool().layout().entries(0, Role::Key, 0..13), Some(0..16));
    assert!(keys.chunks(16 * 32).all(|head| head[8 * 32..] == [BLANK; 8 * 32]));
}

pub fn sides_that_page_differently_are_refused(route: Route) {
    let plain = models::small();
    let whole = changed(&plain, Tensor::with_whole_blocks);
    let halved = changed(&plain, |tensor| tensor.with_tokens_per_entry(2));
    for (from, to, block, named) in [
        (&whole, &plain, 8, "whole_blocks of layer 0 key: ctx has true, gen has false"),
        (&plain, &whole, 8, "whole_blocks of layer 0 key: ctx has false, gen has true"),
        (&whole, &whole, 4, "the block size of layer 0 key: ctx has 8, gen has 4"),
        (&halved, &plain, 8, "tokens_per_entry of layer 0 key: ctx has 2, gen has 1"),
    ] {
        let ctx = route.ctx(from).start();
        let decode = route.decode(to).paging(Paging::new(8, block)).start();
        let send = ctx[0].send(1, 10);
        let received = failure(decode[0].receive(send.ticket(), 10).wait(), Cause::Incompatible);
        let sent = failure(send.wait(), Cause::Incompatible);
        for error in [received.error(), sent.error()] {
            assert!(error.detail().contains(named), "{error}");
        }
        drop(received);
        decode.check();
    }
}
