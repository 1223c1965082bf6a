//! Ids are reused and instances restart. Nothing meant for one request reaches another.

use crate::rig::*;

on_tcp_and_shm!(
    a_second_request_with_a_live_id_is_refused,
    a_second_team_cannot_take_a_claimed_send,
    an_old_ticket_cannot_fetch_a_reused_id,
    a_ctx_on_the_same_address_is_a_new_instance,
    an_incompatible_verdict_ends_with_its_cause,
    an_ask_waits_past_the_timeout_of_ctx,
);

fn a_second_request_with_a_live_id_is_refused(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    let twin = ctx[0].respond_and_send_async(SendRequest::new(1, ctx[0].prefill(2, FEW)));
    let twin = twin.unwrap_err();
    assert_eq!(twin.error().cause(), Cause::DuplicateId);
    drop(twin.into_blocks().unwrap());
    let twin = decode[0].request_and_receive_sync(decode[0].request(sends[0].ticket(), FEW));
    let twin = twin.unwrap_err();
    assert_eq!(twin.error().cause(), Cause::DuplicateId);
    drop(twin.into_blocks().unwrap());
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
}

fn a_second_team_cannot_take_a_claimed_send(backend: Backend) {
    let (ctx, proxy) = proxied(&small(backend));
    let (decode, rival) = (small(backend).start(), small(backend).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    let second = rival.receive(sends[0].ticket(), FEW);
    assert_eq!(receive_causes(&rival, second), [Cause::DuplicateId]);
    rival[0].decline(sends[0].ticket().clone());
    rival[0].shutdown().unwrap();
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
}

fn an_old_ticket_cannot_fetch_a_reused_id(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let old = ctx[0].send(1, FEW).ticket().clone();
    let sends = ctx.send(1, FEW);
    assert_eq!(receive_causes(&decode, decode.receive(&old, FEW)), [Cause::StaleTicket]);
    decode[0].decline(old);
    let receives = decode.receive(sends[0].ticket(), FEW);
    complete(&ctx, &decode, sends, receives);
}

#[test]
fn late_frames_of_an_earlier_attempt_do_not_reach_the_retry() {
    const BYTES: usize = 2 * 2 * 4 * 32 * FEW as usize;
    let (decode, (listener, address)) = (small(Backend::Tcp).start(), listener());
    let ticket = Ticket::new(&address, 1);
    let first = decode[0].receive(&ticket, FEW);
    let mut ctx = Mock::as_ctx(&listener, &decode[0], Vec::new());
    let old = ctx.hear_ask();
    first.cancel();
    receive_error(&decode[0], first);
    let retry = decode[0].receive(&ticket, FEW);
    let new = ctx.hear_ask();
    let reason = Error::new(Cause::Cancelled, "too late");
    ctx.say(Frame::ToGen(ToGen::Revoke { attempt: old, reason }));
    for (attempt, value) in [(old, 1), (new, 2)] {
        ctx.offer(attempt, None);
        ctx.chunk(attempt, BYTES, value);
        ctx.seal(attempt);
    }
    assert_eq!(retry.wait().unwrap().blocks().read(1, Role::Value).unwrap(), [2; BYTES / 4]);
}

fn at(spec: Spec, address: &str) -> Team {
    await_vacancy(address);
    spec.with(|config| config.listen = address.into()).start()
}

fn a_ctx_on_the_same_address_is_a_new_instance(backend: Backend) {
    let (address, decode) = (vacant_address(), small(backend).start());
    let ctx = at(small(backend), &address);
    transfer(&ctx, &decode, 1, FEW);
    let old = ctx[0].ticket(2);
    drop(ctx);
    eventually("the link closes", || decode[0].metrics().links == 0);
    assert_eq!(receive_causes(&decode, decode.receive(&old, FEW)), [Cause::Unreachable]);
    let ctx = at(small(backend).paging(Paging::new(32, 4)), &address);
    let sends = ctx.send(2, FEW);
    assert_eq!(receive_causes(&decode, decode.receive(&old, FEW)), [Cause::StaleTicket]);
    let receives = decode.receive(sends[0].ticket(), FEW);
    complete(&ctx, &decode, sends, receives);
}

fn an_incompatible_verdict_ends_with_its_cause(backend: Backend) {
    let (address, decode) = (vacant_address(), small(backend).start());
    let ctx = at(spec(&Geometry::attention(2, 4, 16, Element::F16), backend), &address);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    assert_eq!(receive_causes(&decode, receives), [Cause::Incompatible]);
    assert_eq!(send_causes(&ctx, sends), [Cause::Incompatible]);
    drop(ctx);
    eventually("the link closes", || !decode[0].metrics().closed_connections.is_empty());
    transfer(&at(small(backend), &address), &decode, 1, FEW);
}

fn an_ask_waits_past_the_timeout_of_ctx(backend: Backend) {
    let ctx = small(backend).with(|config| config.kv_transfer_timeout = SOON).start();
    let decode = small(backend).start();
    let receives = decode.receive(&ctx[0].ticket(1), FEW);
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    std::thread::sleep(3 * SOON);
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_timeout(NEVER);
    complete(&ctx, &decode, vec![ctx[0].respond_and_send_async(request).unwrap()], receives);
}

#[test]
fn unclaimed_asks_and_declines_go_away() {
    let backend = Backend::Tcp;
    let ctx = small(backend).with(|config| config.kv_transfer_timeout = SOON).start();
    let decode = small(backend).start();
    let mut peer = Mock::as_gen(&ctx[0], "");
    peer.say(Mock::ask(1, 1, FEW));
    let withdrawn = decode[0].receive(&ctx[0].ticket(2), FEW);
    eventually("the asks arrive", || ctx[0].metrics().unclaimed == 2);
    decode[0].decline(ctx[0].ticket(3));
    drop((peer, withdrawn));
    eventually("ctx forgets all", || {
        (ctx[0].metrics().unclaimed, ctx[0].metrics().links) == (0, 1)
    });
    drop(decode);
    eventually("ctx forgets its peer", || ctx[0].metrics().links == 0);
}
