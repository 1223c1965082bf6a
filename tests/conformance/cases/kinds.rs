//! Each kind of cache, under unequal TP and PP.

use kvferry::{
    Buffer, Element, Geometry, Group, Layout, Lifetime, Order, Paging, ReceiveRequest, Role, Shard,
};

use crate::models;
use crate::route::Route;
use crate::support::{Team, complete};

fn token_major(tokens_per_block: u32) -> Paging {
    Paging::new(48, tokens_per_block).with_order(Order::Nhd)
}

/// Moves requests that end inside, at and just after the edge of a block and of a window.
fn reshard(route: Route, model: &Geometry) {
    let ctx = route.ctx(model).shape(2, 2).start();
    let decode = route.decode(model).shape(3, 1).paging(token_major(6)).start();
    for tokens in [1, 24, 25, 61] {
        route.transfer(&ctx, &decode, tokens.into(), tokens);
    }
}

pub fn every_kind_at_once(route: Route) {
    reshard(route, &models::everything());
}

pub fn windows_with_sinks(route: Route) {
    let model = models::windowed();
    reshard(route, &model);
    let (ctx, decode) = route.pair(&model);
    let kept = 23 + 100 + (3 + 9) + 23;
    assert_eq!(route.transfer(&ctx, &decode, 1, 100), kept * 2 * 4 * 32);
}

pub fn mla_with_an_indexer(route: Route) {
    let model = models::sparse_mla();
    let ctx = route.ctx(&model).shape(2, 2).start();
    let decode = route.decode(&model).shape(3, 1).start();
    let one_copy = 30 * (4 * 144 + 2 * 132);
    assert_eq!(route.transfer(&ctx, &decode, 1, 30), 3 * one_copy);
    assert!(ctx.iter().all(|rank| rank.metrics().sends.bytes > 0), "replicas share the work");
}

pub fn quantised_with_scales(route: Route) {
    reshard(route, &models::quantised(Element::F8E4M3));
    reshard(route, &models::quantised(Element::F4));
}

pub fn mamba(route: Route) {
    reshard(route, &models::hybrid_mamba());
}

pub fn heads_that_vary_by_layer(route: Route) {
    reshard(route, &models::varying_heads());
}

pub fn attention_dp(route: Route) {
    let model = models::small();
    let groups = [(); 2].map(|()| route.ctx(&model).shape(1, 2).start());
    let decode = route.decode(&model).shape(2, 1).start();
    for id in 0..4 {
        route.transfer(&groups[id as usize % 2], &decode, id, 20 + id as u32);
    }
}

pub fn helix(route: Route) {
    let model = models::sparse_mla();
    let ctx = route.ctx(&model).shape(2, 1).start();
    let decode = route.decode(&model).shape(1, 2).cp(2).start();
    // At five tokens, the second stripe has no block.
    for tokens in [5, 43] {
        let bytes = route.transfer(&ctx, &decode, tokens.into(), tokens);
        assert_eq!(bytes, u64::from(tokens) * (4 * 144 + 2 * 132));
    }
    let striped_ctx = route.ctx(&model).cp(3).paging(token_major(5)).start();
    route.transfer(&striped_ctx, &decode, 1, 43);
}

pub fn prefix_reuse(route: Route) {
    let model = models::small();
    let ctx = route.ctx(&model).shape(1, 2).start();
    let decode = route.decode(&model).shape(2, 1).paging(token_major(6)).start();
    // A block that is only partly cached comes again.
    for (cached, moved) in [(12, 24), (17, 24), (36, 0)] {
        let sends = ctx.send(cached.into(), 36);
        let receives = decode.each(|rank| {
            let request = ReceiveRequest::new(sends[0].ticket().clone(), rank.lease(cached, 36));
            rank.request_and_receive_async(request).unwrap()
        });
        let shipments = complete(&ctx, &decode, sends, receives).concat();
        assert_eq!(shipments.iter().map(|it| it.bytes).sum::<u64>(), moved * 4 * 2 * 4 * 32);
    }
}

/// Full attention, a window and recurrent state draw on one set of pages, in two regions.
fn shared_pages(shard: Shard) -> Layout {
    let window = Lifetime::Window { tokens: 10, sinks: 0 };
    let groups = vec![
        Group::new(40, 4),
        Group::new(40, 4).with_lifetime(window).sharing_blocks_with(0),
        Group::recurrent(40).sharing_blocks_with(0),
    ];
    let buffer = |layer: u32| {
        let (role, size) = if layer % 3 == 2 { (Role::State(0), 32) } else { (Role::Key, 8) };
        Buffer::new(layer, role, Element::F16, size)
            .with_heads(shard.heads(4), 4)
            .in_group(layer % 3)
            .at(layer / 3, 0)
            .with_strides(256, 64, 16)
    };
    Layout::new(groups, (0..6).map(buffer).collect()).unwrap()
}

pub fn groups_that_share_blocks(route: Route) {
    let start = |spec: crate::support::Spec| -> Team {
        spec.start_layouts(spec.shards().map(shared_pages).collect())
    };
    let ctx = start(route.ctx(&Geometry::default()).shape(2, 1));
    let decode = start(route.decode(&Geometry::default()).shape(3, 1));
    // Enough requests for pages to pass from one group to another.
    for id in 0..5 {
        route.transfer(&ctx, &decode, id, 37);
    }
}
