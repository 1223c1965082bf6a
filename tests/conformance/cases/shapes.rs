//! Parallelism, paging, alignment and size.

use kvferry::{Buffer, Element, Geometry, Group, Layout, Order, Paging, Role, Shard};

use crate::models;
use crate::route::Route;

pub fn uneven_and_non_dividing(route: Route) {
    let model = Geometry::attention(5, 7, 8, Element::F16);
    let ctx = route.ctx(&model).shape(2, 2).start();
    for (id, (tp, pp)) in (0..).zip([(3, 1), (1, 3)]) {
        let decode = route.decode(&model).shape(tp, pp).start();
        assert_eq!(route.transfer(&ctx, &decode, id, 30), 5 * 2 * 7 * 30 * 16);
    }
}

pub fn more_ranks_than_heads(route: Route) {
    let (model, whole) = (Geometry::attention(2, 2, 8, Element::F16), 2 * 2 * 2 * 30 * 16);
    let (ctx, decode) = (route.ctx(&model).shape(5, 1), route.decode(&model));
    assert_eq!(route.transfer(&ctx.start(), &decode.start(), 1, 30), whole);
    let (ctx, decode) = (route.ctx(&model), route.decode(&model).shape(4, 1));
    assert_eq!(route.transfer(&ctx.start(), &decode.start(), 1, 30), 2 * whole);
}

pub fn orders_and_block_sizes(route: Route) {
    let model = models::small();
    let paging = |order, size| Paging::new(128 / size, size).with_order(order);
    for from in [paging(Order::Hnd, 8), paging(Order::Nhd, 16)] {
        let ctx = route.ctx(&model).paging(from).start();
        let targets = [from, paging(Order::Nhd, 1), paging(Order::Hnd, 7), paging(Order::Nhd, 32)];
        for (id, to) in (0..).zip(targets) {
            route.transfer(&ctx, &route.decode(&model).paging(to).start(), id, 53);
        }
    }
}

/// Rows of each width that a copy may treat apart, with `pad` bytes after each row, head and block.
fn padded(shard: Shard, pad: u64) -> Layout {
    let buffer = |(layer, width): (u32, u32)| {
        let token = u64::from(width) + pad;
        let head = 5 * token + pad;
        Buffer::new(layer, Role::Key, Element::U8, width)
            .with_heads(shard.heads(3), 3)
            .at(layer, pad)
            .with_strides(3 * head + pad, head, token)
    };
    let buffers = (0..).zip([1, 2, 3, 4, 8, 15, 16, 17, 48, 257, 4099]).map(buffer);
    Layout::new(vec![Group::new(16, 5)], buffers.collect()).unwrap()
}

pub fn odd_sizes_and_addresses(route: Route) {
    let none = Geometry::default();
    for (from, to) in [(0, 0), (1, 0), (4, 3), (16, 8)] {
        let ctx = route.ctx(&none).start_layouts(vec![padded(Shard::WHOLE, from)]);
        let decode = route.decode(&none).shape(2, 1);
        let decode = decode.start_layouts(decode.shards().map(|it| padded(it, to)).collect());
        route.transfer(&ctx, &decode, 1, 33);
    }
}

/// Each side of a transceiver has half of its 64 MiB of staging.
pub fn larger_than_staging(route: Route) {
    let model = models::wide();
    let ctx = route.ctx(&model).paging(Paging::new(70, 32)).start();
    let decode = route.decode(&model).paging(Paging::new(45, 48).with_order(Order::Nhd)).start();
    assert!(route.transfer(&ctx, &decode, 1, 2100) > 32 << 20);
}
