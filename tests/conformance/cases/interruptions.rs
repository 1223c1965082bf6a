//! Requests that end in the middle of their transfer.

use std::time::Duration;

use kvferry::{Cause, Paging, SendRequest, Side};

use super::held_back;
use crate::route::Route;
use crate::support::{Team, eventually};
use crate::{failure, models};

/// 4 MiB, which takes many chunks.
const TOKENS: u32 = 256;

/// Two ranks whose link is up, so that bytes flow as soon as they are marked.
fn linked(route: Route) -> (Team, Team) {
    let paging = Paging::new(20, 16);
    let ctx = route.ctx(&models::wide()).paging(paging).start();
    let decode = route.decode(&models::wide()).paging(paging).start();
    route.transfer(&ctx, &decode, 0, 1);
    (ctx, decode)
}

/// A later request on the same link comes after any stray bytes, and the whole pool is checked.
fn nothing_more_lands(route: Route, ctx: &Team, decode: &Team, id: u64) {
    route.transfer(ctx, decode, 1000 + id, 1);
}

pub fn no_byte_lands_after_a_cancel(route: Route) {
    let (ctx, decode) = linked(route);
    for (id, micros) in (1..).zip([0, 0, 300, 300, 1500, 1500]) {
        let mut stream = held_back(&ctx[0], id, TOKENS);
        let receive = decode[0].receive(stream.ticket(), TOKENS);
        stream.mark_ready(0..4, TOKENS, None);
        std::thread::sleep(Duration::from_micros(micros));
        let (side, rank) = if id % 2 == 0 { (Side::Ctx, &ctx[0]) } else { (Side::Gen, &decode[0]) };
        assert!(rank.cancel_request(side, id));
        let failed = receive.wait().unwrap_err();
        // An ask that comes after the send has ended finds only a stale ticket.
        let cause = failed.error().cause();
        assert!(matches!(cause, Cause::Cancelled | Cause::StaleTicket), "{failed}");
        decode[0].write_off(failed.into_blocks().unwrap());
        failure(stream.cancel().wait(), Cause::Cancelled);
        nothing_more_lands(route, &ctx, &decode, id);
    }
}

pub fn no_byte_lands_after_a_timeout(route: Route) {
    let (ctx, decode) = linked(route);
    for (id, micros) in (1..).zip([1, 500, 2000]) {
        let mut stream = held_back(&ctx[0], id, TOKENS);
        stream.mark_ready(0..4, TOKENS, None);
        let request = decode[0].request(stream.ticket(), TOKENS);
        let outcome =
            decode[0].request_and_receive_sync(request.with_timeout(Duration::from_micros(micros)));
        decode[0].write_off(failure(outcome, Cause::TimedOut).into_blocks().unwrap());
        failure(stream.finish(None, None).wait(), Cause::TimedOut);
        nothing_more_lands(route, &ctx, &decode, id);
    }
    let request = SendRequest::new(9, ctx[0].prefill(9, TOKENS));
    let receive = decode[0].receive(&ctx[0].ticket(9), TOKENS);
    eventually("the ask waits at ctx", || ctx[0].metrics().unclaimed == 1);
    let request = request.with_timeout(Duration::from_millis(1));
    let mut stream = ctx[0].respond_and_stream(request).unwrap();
    stream.mark_ready(0..4, TOKENS, None);
    decode[0].write_off(failure(receive.wait(), Cause::TimedOut).into_blocks().unwrap());
    failure(stream.finish(None, None).wait(), Cause::TimedOut);
    nothing_more_lands(route, &ctx, &decode, 9);
}

pub fn dropping_a_handle_cancels(route: Route) {
    let (ctx, decode) = linked(route);
    let mut stream = held_back(&ctx[0], 1, TOKENS);
    stream.mark_ready(0..4, TOKENS, None);
    drop(decode[0].receive(stream.ticket(), TOKENS));
    eventually("gen's blocks are free", || decode[0].pool().usage().held == 0);
    failure(stream.finish(None, None).wait(), Cause::Cancelled);

    let receive = decode[0].receive(&ctx[0].ticket(2), TOKENS);
    eventually("the ask waits at ctx", || ctx[0].metrics().unclaimed == 1);
    let mut stream = held_back(&ctx[0], 2, TOKENS);
    stream.mark_ready(0..4, TOKENS, None);
    drop(stream);
    failure(receive.wait(), Cause::Cancelled);
    eventually("ctx's blocks are free", || ctx[0].pool().usage().held == 0);
    ctx.check();
    decode[0].assert_idle();
}
