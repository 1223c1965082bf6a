//! Streams whose block tables grow, as in chunked prefill that allocates as it goes.

use kvferry::{Cause, Filled, Lifetime, Order, Paging, Role, SendRequest, State, Streaming};

use super::MOMENT;
use crate::route::Route;
use crate::support::{PATIENCE, Rank, complete, dense};
use crate::{failure, models};

/// The blocks that prefill has allocated once it has seen `seen` tokens.
pub fn allocated(rank: &Rank, whole: &Filled, seen: u32) -> Filled {
    let tables = whole.tables().iter().zip(rank.pool().layout().groups()).map(|(table, group)| {
        let known = match group.lifetime {
            Lifetime::Recurrent => u32::from(seen == whole.tokens()),
            _ => seen.div_ceil(group.tokens_per_block),
        };
        (0..).zip(table).map(|(position, block)| block.filter(|_| position < known)).collect()
    });
    rank.pool().share(whole.tokens(), tables.collect()).unwrap()
}

fn open_empty(rank: &Rank, id: u64, whole: &Filled) -> Streaming {
    rank.respond_and_stream(SendRequest::new(id, allocated(rank, whole, 0))).unwrap()
}

pub fn tables_grow_chunk_by_chunk(route: Route) {
    let model = models::everything();
    let ctx = route.ctx(&model).shape(1, 2).start();
    let paging = Paging::new(32, 6).with_order(Order::Nhd);
    let decode = route.decode(&model).shape(2, 1).paging(paging).start();
    let unstreamed = route.transfer(&ctx, &decode, 0, 45);
    let mut receives = vec![decode[0].receive(&ctx[0].ticket(1), 45)];
    ctx.each(|rank| rank.prepare_context_requests(&[1], MOMENT).unwrap());
    let mut streams = ctx.each(|rank| {
        let whole = rank.prefill(1, 45);
        (open_empty(rank, 1, &whole), whole)
    });
    for seen in [5, 16, 17, 45] {
        for (rank, (stream, whole)) in ctx.iter().zip(&mut streams) {
            stream.add_blocks(&allocated(rank, whole, seen)).unwrap();
            stream.mark_ready(0..model.layers(), seen, None);
        }
        // This rank joins a stream that has grown already.
        receives.extend((seen == 16).then(|| decode[1].receive(streams[0].0.ticket(), 45)));
        std::thread::sleep(MOMENT / 3);
    }
    let sends = streams.into_iter().map(|(stream, _)| stream.finish(None, None)).collect();
    let shipments = complete(&ctx, &decode, sends, receives).concat();
    assert_eq!(shipments.iter().map(|it| it.bytes).sum::<u64>(), unstreamed);
}

/// Only a receive that has ended can be looked at, so this cancels after ever longer waits.
pub fn gen_copies_before_the_last_block_exists(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let waits = std::iter::successors(Some(MOMENT), |&wait| Some(wait * 2));
    for (id, wait) in (0..).zip(waits.take_while(|&wait| wait < PATIENCE)) {
        let whole = ctx[0].prefill(id, 30);
        let mut stream = open_empty(&ctx[0], id, &whole);
        let receive = decode[0].receive(stream.ticket(), 30);
        for seen in [8, 16] {
            stream.add_blocks(&allocated(&ctx[0], &whole, seen)).unwrap();
            stream.mark_ready(0..4, seen, None);
            assert_eq!(receive.wait_timeout(wait), State::InProgress);
        }
        receive.cancel();
        let landed = failure(receive.wait(), Cause::Cancelled).into_blocks().unwrap().into_filled();
        let buffer = decode[0].pool().layout().buffer(3, Role::Value).unwrap();
        let (values, expected) = (landed.read(3, Role::Value).unwrap(), dense(id, buffer, 0..30));
        let first_head = ..16 * buffer.head_bytes() as usize;
        if values[first_head] == expected[first_head] {
            return;
        }
    }
    panic!("the added blocks never came");
}

pub fn a_mark_without_its_blocks_is_a_gap(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let (whole, other) = (ctx[0].prefill(1, 30), ctx[0].prefill(2, 30));
    let mut stream = open_empty(&ctx[0], 1, &whole);
    stream.add_blocks(&allocated(&ctx[0], &whole, 8)).unwrap();
    for wrong in [other, ctx[0].prefill(3, 31), decode[0].prefill(4, 8)] {
        assert_eq!(stream.add_blocks(&wrong).unwrap_err().cause(), Cause::InvalidInput);
    }
    drop(whole);
    assert_eq!(ctx[0].pool().usage().held, 1);
    let receive = decode[0].receive(stream.ticket(), 30);
    stream.mark_ready(0..4, 9, None);
    decode[0].write_off(failure(receive.wait(), Cause::Gap).into_blocks().unwrap());
    failure(stream.finish(None, None).wait(), Cause::Gap);
    ctx.check();
    decode.check();
}
