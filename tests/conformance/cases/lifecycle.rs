//! Readiness, aux data, handles, shared blocks and refusals.

use kvferry::Element::{Bf16, F8E4M3, F16};
use kvferry::{
    Aux, Cause, Geometry, Lifetime, Readiness, ReceiveRequest, SendRequest, State, Wait,
};

use super::MOMENT;
use crate::route::Route;
use crate::support::{PATIENCE, complete};
use crate::{failure, models};

pub fn nothing_is_offered_before_ctx_is_ready(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let gated = |id| {
        let (readiness, trigger) = Readiness::manual();
        let request = SendRequest::new(id, ctx[0].prefill(id, 30)).after(readiness);
        let send = ctx[0].respond_and_send_async(request).unwrap();
        let receive = decode[0].receive(send.ticket(), 30);
        assert_eq!(receive.wait_timeout(MOMENT), State::InProgress);
        (send, receive, trigger)
    };
    let (send, receive, trigger) = gated(1);
    trigger.fire();
    complete(&ctx, &decode, vec![send], vec![receive]);

    let (send, receive, trigger) = gated(2);
    drop(trigger);
    failure(send.wait(), Cause::Cancelled);
    drop(receive.wait().unwrap_err());
    decode.check();
}

pub fn nothing_is_written_before_gen_is_ready(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let gated = |id| {
        let (send, (readiness, trigger)) = (ctx[0].send(id, 30), Readiness::manual());
        let request = decode[0].request(send.ticket(), 30).after(readiness);
        let receive = decode[0].request_and_receive_async(request).unwrap();
        assert_eq!(receive.wait_timeout(MOMENT), State::InProgress);
        (send, receive, trigger)
    };
    let (send, receive, trigger) = gated(1);
    trigger.fire();
    complete(&ctx, &decode, vec![send], vec![receive]);

    let (send, receive, trigger) = gated(2);
    receive.cancel();
    failure(send.wait(), Cause::Cancelled);
    trigger.fire();
    failure(receive.wait(), Cause::Cancelled);
    decode.check();
}

pub fn aux_arrives_with_the_cache(route: Route) {
    let model = models::small();
    let ctx = route.ctx(&model).shape(1, 2).start();
    let decode = route.decode(&model).shape(1, 2).start();
    let mut aux = Aux::default();
    (aux.first_tokens, aux.draft_tokens, aux.opaque) = (vec![7], vec![1, 2, 3, 4], vec![9; 70_000]);
    // Only the last stage knows the token, and gen's first stage takes no bytes from it.
    let last = SendRequest::new(1, ctx[1].prefill(1, 30)).with_aux(aux.clone());
    let sends = vec![ctx[0].send(1, 30), ctx[1].respond_and_send_async(last).unwrap()];
    for received in decode.received(decode.receive(sends[0].ticket(), 30)) {
        assert_eq!(received.aux(), &aux);
    }
    ctx.sent(sends);
    decode.check();

    aux.opaque = vec![0; kvferry::limits::MAX_AUX_BYTES];
    let too_much = SendRequest::new(2, ctx[0].prefill(2, 30)).with_aux(aux);
    failure(ctx[0].respond_and_send_async(too_much), Cause::InvalidInput);
    ctx.check();
}

pub fn handles_are_waited_polled_and_awaited(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let sends = [1, 2, 3].map(|id| ctx[0].send(id, 30));
    let [waited, awaited, polled] = sends.each_ref().map(|it| decode[0].receive(it.ticket(), 30));
    let waited = waited.wait().unwrap();
    let awaited = pollster::block_on(awaited.into_future()).unwrap();
    assert_eq!(decode[0].check_gen_transfer_status(Wait::ALL).completed, [3]);
    assert_eq!(polled.state(), State::Completed);
    for received in [waited, awaited, polled.wait().unwrap()] {
        decode[0].expect(received.id(), received.blocks());
    }
    let [waited, awaited, polled] = sends;
    assert_eq!(waited.wait_timeout(PATIENCE), State::Completed);
    pollster::block_on(awaited.into_future()).unwrap();
    assert_eq!(ctx[0].check_context_transfer_status(Wait::ALL).completed, [1, 3]);
    drop((waited, polled));
    ctx.check();
    decode.check();
}

pub fn sends_share_blocks(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let whole = ctx[0].prefill(7, 30);
    let prefix = ctx[0].pool().share(16, vec![whole.tables()[0][..2].to_vec()]).unwrap();
    let sends = [(1, whole.clone()), (2, whole), (3, prefix)].map(|(id, blocks)| {
        let tokens = blocks.tokens();
        (ctx[0].respond_and_send_async(SendRequest::new(id, blocks)).unwrap(), tokens)
    });
    for ((send, tokens), held) in sends.into_iter().zip([4, 2, 0]) {
        let received = decode[0].receive(send.ticket(), tokens).wait().unwrap();
        decode[0].expect(7, received.blocks());
        drop(send.wait().unwrap());
        assert_eq!(ctx[0].pool().usage().held, held);
    }
    ctx.check();
    decode.check();
}

pub fn blocks_in_use_are_refused(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let (from, to) = (ctx[0].pool(), decode[0].pool());
    let lease = decode[0].lease(0, 8);
    let written = lease.tables().to_vec();
    let request = ReceiveRequest::new(ctx[0].ticket(1), lease);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    assert_eq!(to.claim(8, written.clone()).unwrap_err().cause(), Cause::BlockInUse);
    assert_eq!(to.share(8, written).unwrap_err().cause(), Cause::BlockInUse);

    let blocks = ctx[0].prefill(1, 8);
    let read = blocks.tables().to_vec();
    let send = ctx[0].respond_and_send_async(SendRequest::new(1, blocks)).unwrap();
    assert_eq!(from.claim(8, read).unwrap_err().cause(), Cause::BlockInUse);

    let foreign = ctx[0].request(send.ticket(), 8);
    failure(decode[0].request_and_receive_async(foreign), Cause::InvalidInput);
    complete(&ctx, &decode, vec![send], vec![receive]);
}

pub fn mismatches_are_named_on_both_sides(route: Route) {
    let unscaled = Geometry::attention(3, 4, 48, F8E4M3);
    let small = models::small;
    for (from, to, tokens, named) in [
        (small(), Geometry::attention(4, 4, 16, F16), 30, "element type"),
        (small(), Geometry::attention(4, 4, 32, Bf16), 30, "head_dim"),
        (small(), Geometry::attention(4, 8, 16, Bf16), 30, "total_heads"),
        (small(), Geometry::attention(5, 4, 16, Bf16), 30, "layer 4"),
        (small(), Geometry::mla(4, 16, Bf16), 30, "latent"),
        (small(), models::with_lifetimes(&small(), &[Lifetime::Recurrent]), 30, "lifetime"),
        (models::quantised(F8E4M3), unscaled, 30, "key_scale"),
        (small(), small(), 31, "tokens"),
    ] {
        let (ctx, decode) = (route.ctx(&from).start(), route.decode(&to).start());
        let send = ctx[0].send(1, 30);
        let received =
            failure(decode[0].receive(send.ticket(), tokens).wait(), Cause::Incompatible);
        for error in
            [kvferry::Error::from(received), failure(send.wait(), Cause::Incompatible).into()]
        {
            assert!(error.detail().contains(named), "{named}: {error}");
        }
        ctx.check();
        decode.check();
    }
}

pub fn tokens_that_ctx_lacks_are_a_gap(route: Route) {
    let (ctx, decode) =
        (route.ctx(&models::windowed()).start(), route.decode(&models::small()).start());
    // At 24 tokens ctx still has every block, but its windows have moved on within them.
    for tokens in [24, 60] {
        let send = ctx[0].send(tokens.into(), tokens);
        let failed = failure(decode[0].receive(send.ticket(), tokens).wait(), Cause::Gap);
        decode[0].write_off(failed.into_blocks().unwrap());
        failure(send.wait(), Cause::Gap);
    }
    route.transfer(&ctx, &decode, 1, 9);
}
