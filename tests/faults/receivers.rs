//! Retries, declines and several receives of one ticket.

use crate::rig::*;

on_tcp_and_shm!(
    a_send_with_receivers_is_retried_on_another_gen,
    a_receive_that_fails_on_one_ctx_rank_is_counted_by_none,
    a_ticket_stays_usable_after_one_rank_was_unreachable,
    declines_never_end_a_live_receive,
    ranks_with_tickets_of_different_sends_fail,
);

fn send_for(ctx: &Team, id: u64, receivers: u32) -> Vec<Sending> {
    let request =
        |rank: &Rank| SendRequest::new(id, rank.prefill(id, FEW)).with_receivers(receivers);
    ctx.iter().map(|rank| rank.respond_and_send_async(request(rank)).unwrap()).collect()
}

fn receive_as(rank: &Rank, ticket: &Ticket, id: u64) -> Receiving {
    rank.request_and_receive_async(rank.request(ticket, FEW).with_id(id)).unwrap()
}

fn a_send_with_receivers_is_retried_on_another_gen(backend: Backend) {
    let (ctx, proxies) = proxied(&small(backend));
    let [cancelled, cut_off, last] = [(); 3].map(|()| small(backend).start());
    let sends = send_for(&ctx, 1, 1);
    proxies[0].hold(in_flight);
    let receive = cancelled[0].receive(sends[0].ticket(), FEW);
    proxies[0].await_held(1);
    receive.cancel();
    assert_eq!(receive_error(&cancelled[0], receive).cause(), Cause::Cancelled);
    let receive = cut_off[0].receive(sends[0].ticket(), FEW);
    proxies[0].await_held(2);
    proxies[0].cut();
    assert_eq!(receive_error(&cut_off[0], receive).cause(), Cause::PeerLost);

    let receives = last.receive(sends[0].ticket(), FEW);
    complete(&ctx, &last, sends, receives);
}

fn a_receive_that_fails_on_one_ctx_rank_is_counted_by_none(backend: Backend) {
    let ((ctx, proxies), decode) = (proxied(&small(backend).shape(2, 1)), small(backend).start());
    let sends = send_for(&ctx, 1, 1);
    proxies[1].hold(in_flight);
    let receive = decode[0].receive(sends[0].ticket(), FEW);
    await_status(&ctx[0], "its confirmation from gen rank 0");
    receive.cancel();
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Cancelled);
    proxies[1].release();
    let receives = decode.receive(sends[0].ticket(), FEW);
    complete(&ctx, &decode, sends, receives);
}

fn a_ticket_stays_usable_after_one_rank_was_unreachable(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).shape(2, 1).start());
    let sends = ctx.send(1, FEW);
    let first = decode[0].receive(sends[0].ticket(), FEW);
    await_status(&decode[0], "the team's vote");
    let receives = vec![first, decode[1].receive(&Ticket::new(&vacant_address(), 1), FEW)];
    assert_eq!(receive_causes(&decode, receives), [Cause::Unreachable; 2]);

    // The rank that has not read yet goes first. Its read and the first try's must not add up.
    let second = decode[1].receive(sends[0].ticket(), FEW);
    await_status(&ctx[0], "an ask from gen rank 0");
    let receives = vec![decode[0].receive(sends[0].ticket(), FEW), second];
    complete(&ctx, &decode, sends, receives);
}

fn declines_never_end_a_live_receive(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).shape(2, 1).start());
    let sends = ctx.send(1, FEW);
    let (ticket, (cleared, clear)) = (sends[0].ticket(), Readiness::manual());
    let gated = decode[1].request_and_receive_async(decode[1].request(ticket, FEW).after(cleared));
    let receives = vec![decode[0].receive(ticket, FEW), gated.unwrap()];
    for rank in decode.iter() {
        rank.decline(ticket.clone());
        rank.decline_as(ticket.clone(), 99);
    }
    assert_eq!(sends[0].wait_timeout(SOON), State::InProgress);
    clear.fire();
    complete(&ctx, &decode, sends, receives);
}

fn ranks_with_tickets_of_different_sends_fail(backend: Backend) {
    let [one, other] = [(); 2].map(|()| small(backend).start());
    let decode = small(backend).shape(2, 1).start();
    let fail_on_all = |receives: Vec<Receiving>| {
        for error in decode.each_with(receives, receive_error) {
            assert_error(&error, Cause::Incompatible, "disagree on ticket or length");
        }
    };
    // Two instances.
    let sends = [one[0].send(7, FEW), other[0].send(7, FEW)];
    fail_on_all(
        decode.iter().zip(&sends).map(|(rank, it)| rank.receive(it.ticket(), FEW)).collect(),
    );
    assert_eq!(sends.map(|send| send_error(send).cause()), [Cause::Incompatible; 2]);

    // Two sends of one id on one instance.
    let send = one[0].send(7, FEW);
    let first = decode[0].receive(send.ticket(), FEW);
    await_status(&decode[0], "the team's vote");
    drop(send);
    let send = one[0].send(7, FEW);
    fail_on_all(vec![first, decode[1].receive(send.ticket(), FEW)]);
    send_error(send);

    // Two prefixes of one send.
    let send = one[0].send(8, FEW);
    let prefix = |rank: &Rank| rank.request(send.ticket(), 8 + rank.index as u32).prefix();
    fail_on_all(
        decode.iter().map(|it| it.request_and_receive_async(prefix(it)).unwrap()).collect(),
    );
    decode.check();
}

#[test]
fn each_receiver_counts_once_however_often_it_declines() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let sends = send_for(&ctx, 1, 3);
    let ticket = sends[0].ticket().clone();
    decode[0].expect(1, receive_as(&decode[0], &ticket, 10).wait().unwrap().blocks());
    [10, 11, 11, 10].into_iter().for_each(|id| decode[0].decline_as(ticket.clone(), id));
    // This receive follows the declines on the same link, so they have not ended the send.
    decode[0].expect(1, receive_as(&decode[0], &ticket, 12).wait().unwrap().blocks());
    ctx.sent(sends);

    let sends = send_for(&ctx, 2, 2);
    (0..2).for_each(|id| decode[0].decline_as(sends[0].ticket().clone(), id));
    assert_eq!(send_causes(&ctx, sends), [Cause::Declined]);
    ctx.check();
    decode.check();
}

#[test]
fn a_hold_keeps_a_send_whose_receivers_have_all_finished() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let sends = send_for(&ctx, 1, 1);
    let _hold = decode[0].hold_as(sends[0].ticket().clone(), 11).unwrap();
    for id in [10, 11] {
        decode[0].expect(1, receive_as(&decode[0], sends[0].ticket(), id).wait().unwrap().blocks());
    }
    ctx.sent(sends);
    decode.check();
}

#[test]
fn two_prefills_may_use_one_id() {
    let [one, other, decode] = [(); 3].map(|()| small(Backend::Tcp).start());
    let sends = [(&one, 100), (&other, 200)].map(|(ctx, content)| {
        (
            ctx[0]
                .respond_and_send_async(SendRequest::new(7, ctx[0].prefill(content, FEW)))
                .unwrap(),
            content,
        )
    });
    let receives =
        sends.iter().map(|(send, content)| receive_as(&decode[0], send.ticket(), *content));
    let receives: Vec<_> = receives.collect();
    assert_eq!(decode[0].check_gen_transfer_status(Wait::ALL).completed, [100, 200]);
    receives.into_iter().for_each(|receive| drop(decode.received(vec![receive])));
    decode.check();
}

#[test]
fn the_number_of_receivers_is_limited() {
    let ctx = small(Backend::Tcp).start();
    for count in [0, limits::MAX_RECEIVERS + 1] {
        let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_receivers(count);
        assert_error(
            ctx[0].respond_and_send_async(request).unwrap_err().error(),
            Cause::InvalidInput,
            "receivers",
        );
    }
    ctx.check();
}
