//! Sends that are marked ready piece by piece.

use kvferry::{Cause, Order, Paging, Readiness, Role, State};

use super::{MOMENT, held_back, open_stream, produce};
use crate::route::Route;
use crate::support::{BLANK, PATIENCE, complete, dense};
use crate::{failure, models};

pub fn layers_and_token_chunks(route: Route) {
    let model = models::everything();
    let ctx = route.ctx(&model).shape(1, 2).start();
    let paging = Paging::new(32, 6).with_order(Order::Nhd);
    let decode = route.decode(&model).shape(2, 1).paging(paging).start();
    route.transfer(&ctx, &decode, 0, 1);
    for (id, edges) in [(100, &[0, 45][..]), (200, &[0, 5, 16, 17, 45])] {
        let receives = decode.receive(&ctx[0].ticket(id), 45);
        let sends = ctx.each(|rank| {
            let mut stream = open_stream(rank, id, 45);
            for chunk in edges.windows(2) {
                for layer in 0..model.layers() {
                    produce(rank, &mut stream, layer..layer + 1, chunk[0]..chunk[1], 45);
                    stream.mark_ready(layer..layer + 1, chunk[1], None);
                }
            }
            stream.finish(None, None)
        });
        complete(&ctx, &decode, sends, receives);
    }
}

pub fn a_late_asker_gets_the_whole_stream(route: Route) {
    let model = models::windowed();
    let (ctx, decode) = (route.ctx(&model).start(), route.decode(&model).shape(3, 1).start());
    let mut stream = open_stream(&ctx[0], 1, 40);
    let mut receives = Vec::new();
    for (rank, tokens) in decode.iter().zip([0..13, 13..30]) {
        receives.push(rank.receive(stream.ticket(), 40));
        produce(&ctx[0], &mut stream, 0..4, tokens.clone(), 40);
        stream.mark_ready(0..4, tokens.end, None);
        std::thread::sleep(MOMENT);
    }
    let rewritten = stream.write(0, Role::Key, 29..30, &[0; 4 * 32]);
    assert_eq!(rewritten.unwrap_err().cause(), Cause::BlockInUse);
    produce(&ctx[0], &mut stream, 0..4, 30..40, 40);
    let send = stream.finish(None, None);
    receives.push(decode[2].receive(send.ticket(), 40));
    complete(&ctx, &decode, vec![send], receives);
}

/// Only a receive that has ended can be looked at, so this cancels after ever longer waits.
pub fn gen_copies_before_the_stream_is_finished(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let waits = std::iter::successors(Some(MOMENT), |&wait| Some(wait * 2));
    for (id, wait) in (0..).zip(waits.take_while(|&wait| wait < PATIENCE)) {
        let mut stream = held_back(&ctx[0], id, 30);
        let receive = decode[0].receive(stream.ticket(), 30);
        stream.mark_ready(1..2, 30, None);
        assert_eq!(receive.wait_timeout(wait), State::InProgress);
        receive.cancel();
        let landed = failure(receive.wait(), Cause::Cancelled).into_blocks().unwrap().into_filled();
        let mut copied = true;
        for buffer in decode[0].pool().layout().buffers() {
            let values = landed.read(buffer.layer, buffer.role).unwrap();
            match buffer.layer {
                1 => copied &= values == dense(id, buffer, 0..30),
                _ => assert!(values.iter().all(|&byte| byte == BLANK), "{buffer} came unmarked"),
            }
        }
        if copied {
            return;
        }
    }
    panic!("the marked layer never came");
}

pub fn marks_wait_for_their_events_in_order(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let mut stream = held_back(&ctx[0], 1, 30);
    let receive = decode[0].receive(stream.ticket(), 30);
    let [(first, fire_first), (second, fire_second)] = [(); 2].map(|()| Readiness::manual());
    stream.mark_ready(0..2, 30, Some(first));
    stream.mark_ready(2..4, 30, Some(second));
    let send = stream.finish(None, None);
    fire_second.fire();
    assert_eq!(receive.wait_timeout(MOMENT), State::InProgress);
    fire_first.fire();
    complete(&ctx, &decode, vec![send], vec![receive]);
}

/// They reach gen together, so a mapped link merges them. Neither overlaps nor order may matter.
pub fn a_burst_of_marks_moves_each_byte_once(route: Route) {
    let model = models::everything();
    let (ctx, decode) = route.pair(&model);
    let unstreamed = route.transfer(&ctx, &decode, 0, 45);
    let mut stream = held_back(&ctx[0], 1, 45);
    let receive = decode[0].receive(stream.ticket(), 45);
    let (gate, trigger) = Readiness::manual();
    stream.mark_ready(0..1, 1, Some(gate));
    let mut random = fastrand::Rng::with_seed(1);
    for reach in (1..=45).flat_map(|reach| [reach; 8]) {
        let first = random.u32(..model.layers());
        stream.mark_ready(
            first..random.u32(first..model.layers()) + 1,
            random.u32(1..=reach),
            None,
        );
    }
    let send = stream.finish(None, None);
    assert_eq!(receive.wait_timeout(MOMENT), State::InProgress);
    trigger.fire();
    let shipments = complete(&ctx, &decode, vec![send], vec![receive]).concat();
    assert_eq!(shipments.iter().map(|it| it.bytes).sum::<u64>(), unstreamed);
}
