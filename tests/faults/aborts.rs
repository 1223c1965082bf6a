//! One side gives up. Its blocks come back, nothing touches them afterwards, and the other is told.

use std::time::Duration;

use crate::rig::*;

on_tcp_and_shm!(
    no_byte_lands_after_a_cancel,
    no_byte_lands_after_a_dropped_handle,
    no_byte_lands_after_a_poll_reports_a_cancel,
    no_byte_lands_after_a_sync_receive_times_out,
    no_byte_lands_from_one_source_after_another_fails,
    blocks_that_ctx_took_back_never_complete_a_receive,
    a_read_after_the_sends_deadline_fails,
    ctx_may_reuse_its_blocks_once_one_of_two_readers_fails,
    every_aborting_rank_frees_both_sides,
    a_send_ends_although_one_gen_rank_never_asks,
    a_receive_ends_although_ctx_never_sends,
    a_decline_frees_ctx_whether_it_comes_first_or_last,
    a_rejection_fails_a_waiting_receive,
    a_cancel_before_the_link_is_up_frees_ctx,
    a_source_that_cannot_send_tells_gen,
    deadlines_pass_with_a_full_pool_and_no_calls,
    a_cancel_that_races_completion_gives_one_outcome,
    two_lost_sources_are_one_failure,
    a_poll_reports_a_cancelled_send,
);

/// Has gen give up with bytes on their way, and lets those arrive once its blocks are free.
fn give_up_in_flight(backend: Backend, give_up: impl FnOnce(&Rank, Receiving)) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    proxy[0].hold(in_flight);
    let (send, lease) = (ctx[0].send(1, MANY), decode[0].lease(0, MANY));
    let tables = lease.tables().to_vec();
    let request = ReceiveRequest::new(send.ticket().clone(), lease);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    proxy[0].await_held(1);
    give_up(&decode[0], receive);
    eventually("the blocks are free", || decode[0].pool().usage().held == 0);
    decode[0].image().adopt(MANY, &tables, &decode[0].dump());
    let error = send_error(send);
    assert_eq!((error.cause(), error.origin()), (Cause::Cancelled, Origin::Peer));
    proxy[0].release();
    // It shares the link, so it comes after whatever was held.
    transfer(&ctx, &decode, 2, FEW);
    assert_eq!(decode[0].metrics().closed_connections.len(), 0);
}

fn no_byte_lands_after_a_cancel(backend: Backend) {
    give_up_in_flight(backend, |_, receive| {
        receive.cancel();
        assert_eq!(receive.wait().unwrap_err().error().cause(), Cause::Cancelled);
    });
}

fn no_byte_lands_after_a_dropped_handle(backend: Backend) {
    give_up_in_flight(backend, |_, receive| drop(receive));
}

fn no_byte_lands_after_a_poll_reports_a_cancel(backend: Backend) {
    give_up_in_flight(backend, |rank, receive| {
        assert!(rank.cancel_request(Side::Gen, 1));
        assert_eq!(rank.check_gen_transfer_status(Wait::ALL).failed.len(), 1);
        assert!(!rank.cancel_request(Side::Gen, 1));
        assert!(!receive.wait().unwrap_err().is_quarantined());
    });
}

fn no_byte_lands_after_a_sync_receive_times_out(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    transfer(&ctx, &decode, 1, FEW);
    proxy[0].hold(in_flight);
    let send = ctx[0].send(2, MANY);
    let request = decode[0].request(send.ticket(), MANY).with_timeout(3 * SOON);
    let failed = decode[0].request_and_receive_sync(request).unwrap_err();
    assert_eq!(failed.error().cause(), Cause::TimedOut);
    decode[0].write_off(failed.into_blocks().unwrap());
    assert_eq!(send_error(send).cause(), Cause::TimedOut);
    proxy[0].release();
    transfer(&ctx, &decode, 3, FEW);
}

fn no_byte_lands_from_one_source_after_another_fails(backend: Backend) {
    let ((ctx, proxies), decode) = (proxied(&large(backend).shape(2, 1)), large(backend).start());
    proxies.iter().for_each(|proxy| proxy.hold(in_flight));
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    proxies.iter().for_each(|proxy| proxy.await_held(1));
    proxies[0].cut();
    assert_eq!(receive_causes(&decode, receives), [Cause::PeerLost]);
    proxies[1].release();
    assert_eq!(send_causes(&ctx, sends), [Cause::PeerLost; 2]);
    transfer(&ctx, &decode, 2, FEW);
}

/// The pool has room for one such request, so this overwrites the last one's blocks.
fn reuse_blocks(ctx: &Team) {
    drop(ctx[0].prefill(99, MANY));
}

fn blocks_that_ctx_took_back_never_complete_a_receive(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    proxy[0].hold(in_flight);
    let (send, receive) = begin_one(&ctx, &decode, 1, MANY);
    proxy[0].await_held(1);
    send.cancel();
    assert_eq!(send_error(send).cause(), Cause::Cancelled);
    reuse_blocks(&ctx);
    proxy[0].release();
    let error = receive_error(&decode[0], receive);
    assert_eq!((error.cause(), error.origin()), (Cause::Cancelled, Origin::Peer));
    transfer(&ctx, &decode, 2, FEW);
}

fn a_read_after_the_sends_deadline_fails(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).start());
    proxy[0].hold(in_flight);
    let receive = decode[0].receive(&ctx[0].ticket(1), MANY);
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    let request = SendRequest::new(1, ctx[0].prefill(1, MANY)).with_timeout(SOON);
    assert_eq!(
        send_error(ctx[0].respond_and_send_async(request).unwrap()).cause(),
        Cause::TimedOut
    );
    reuse_blocks(&ctx);
    proxy[0].release();
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::TimedOut);
    transfer(&ctx, &decode, 2, FEW);
}

#[test]
fn bytes_that_were_sealed_before_ctx_gave_up_arrive_whole() {
    let spec = small(Backend::Tcp).paging(Paging::new(4, 8));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    proxy[0].hold(|frame| matches!(frame, Frame::ToGen(ToGen::Sealed { .. })));
    let (send, receive) = begin_one(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    send.cancel();
    drop(send.wait());
    drop(ctx[0].prefill(99, FEW));
    proxy[0].release();
    decode.received(vec![receive]);
    decode.check();
}

fn ctx_may_reuse_its_blocks_once_one_of_two_readers_fails(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&large(backend)), large(backend).shape(2, 1).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    proxy[0].await_held(2);
    receives[0].cancel();
    assert_eq!(send_causes(&ctx, sends), [Cause::Cancelled]);
    reuse_blocks(&ctx);
    proxy[0].release();
    // Rank 1 hears it from ctx, since nobody has voted yet.
    await_status(&decode[1], "the team's vote");
    assert_eq!(receive_causes(&decode, receives), [Cause::Cancelled; 2]);
    transfer(&ctx, &decode, 2, FEW);
}

fn every_aborting_rank_frees_both_sides(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).shape(2, 1).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxy[0].await_held(2);
    receives.iter().for_each(Receiving::cancel);
    assert_eq!(receive_causes(&decode, receives), [Cause::Cancelled; 2]);
    assert_eq!(send_causes(&ctx, sends), [Cause::Cancelled]);
    proxy[0].release();
    transfer(&ctx, &decode, 2, FEW);
}

fn a_send_ends_although_one_gen_rank_never_asks(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).shape(2, 1).start());
    let send = ctx[0].send(1, FEW);
    let _served = decode[0].receive(send.ticket(), FEW);
    await_status(&ctx[0], "an ask from gen rank 1");
    send.cancel();
    assert_eq!(send_error(send).cause(), Cause::Cancelled);
    ctx.check();
}

fn a_receive_ends_although_ctx_never_sends(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let request = decode[0].request(&ctx[0].ticket(1), FEW).with_timeout(SOON);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::TimedOut);
    // Nor does a send that comes too late wait for its own deadline.
    assert_eq!(send_error(ctx[0].send(1, FEW)).cause(), Cause::TimedOut);
    transfer(&ctx, &decode, 2, FEW);
}

fn a_decline_frees_ctx_whether_it_comes_first_or_last(backend: Backend) {
    let (ctx, decode) = (small(backend).shape(2, 1).start(), small(backend).start());
    let sends = ctx.send(1, FEW);
    decode[0].decline(sends[0].ticket().clone());
    assert_eq!(send_causes(&ctx, sends), [Cause::Declined; 2]);
    decode[0].decline(ctx[0].ticket(2));
    eventually("the decline arrives", || ctx.iter().all(|rank| rank.metrics().unclaimed == 1));
    assert_eq!(send_causes(&ctx, ctx.send(2, FEW)), [Cause::Declined; 2]);
    transfer(&ctx, &decode, 3, FEW);
}

fn a_rejection_fails_a_waiting_receive(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let receive = decode[0].receive(&ctx[0].ticket(1), FEW);
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    ctx[0].reject(1);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Declined);
    transfer(&ctx, &decode, 2, FEW);
}

fn a_cancel_before_the_link_is_up_frees_ctx(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).start());
    proxy[0].hold(|frame| matches!(frame, Frame::Directory(_)));
    let (send, receive) = begin_one(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    receive.cancel();
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::Cancelled);
    proxy[0].release();
    assert_eq!(send_error(send).cause(), Cause::Cancelled);
    transfer(&ctx, &decode, 2, FEW);
}

fn a_source_that_cannot_send_tells_gen(backend: Backend) {
    let (ctx, decode) = (small(backend).shape(2, 1).start(), small(backend).start());
    let (readiness, trigger) = Readiness::manual();
    let doomed = SendRequest::new(1, ctx[1].prefill(1, FEW)).after(readiness);
    let sends = vec![ctx[0].send(1, FEW), ctx[1].respond_and_send_async(doomed).unwrap()];
    let receive = decode[0].receive(sends[0].ticket(), FEW);
    await_status(&decode[0], "an offer from ctx rank 1");
    trigger.fail(Error::new(Cause::Backend, "the kernel faulted"));
    // Rank 1 may not have had the ask yet, and then it answers from its failed send.
    assert_error(&receive_error(&decode[0], receive), Cause::Backend, "the kernel faulted");
    assert_eq!(send_causes(&ctx, sends), [Cause::Backend; 2]);
    transfer(&ctx, &decode, 2, FEW);
}

fn deadlines_pass_with_a_full_pool_and_no_calls(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let blocks: Vec<_> = (0..16).map(|id| ctx[0].prefill(id, FEW)).collect();
    assert_eq!(ctx[0].pool().allocate(1).unwrap_err().cause(), Cause::OutOfBlocks);
    let send = |(id, blocks)| {
        ctx[0].respond_and_send_async(SendRequest::new(id, blocks).with_timeout(SOON)).unwrap()
    };
    let sends: Vec<_> = (0..).zip::<Vec<Filled>>(blocks).map(send).collect();
    // Looking at a state drives nothing.
    eventually("all time out", || sends.iter().all(|send| send.state() == State::TransError));
    drop(sends);
    transfer(&ctx, &decode, 16, FEW);
}

fn a_cancel_that_races_completion_gives_one_outcome(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    for id in 0..200 {
        let (send, receive) = begin_one(&ctx, &decode, id, FEW);
        std::thread::sleep(Duration::from_micros(id * id / 20));
        if id % 2 == 0 {
            send.cancel()
        } else {
            receive.cancel()
        }
        let sent = ctx[0].check_context_transfer_status(Wait::ALL);
        let got = decode[0].check_gen_transfer_status(Wait::ALL);
        for (report, state) in [(sent, send.state()), (got, receive.state())] {
            let completed = usize::from(state == State::Completed);
            assert_eq!((report.completed.len(), report.failed.len()), (completed, 1 - completed));
        }
        drop(send);
        match receive.wait() {
            Ok(received) => decode[0].expect(id, received.blocks()),
            Err(failed) => decode[0].write_off(failed.into_blocks().unwrap()),
        }
        ctx.check();
        decode.check();
    }
}

fn two_lost_sources_are_one_failure(backend: Backend) {
    let ((ctx, proxies), decode) = (proxied(&small(backend).shape(2, 1)), small(backend).start());
    proxies.iter().for_each(|proxy| proxy.hold(in_flight));
    let (_sends, _receives) = begin(&ctx, &decode, 1, FEW);
    proxies.iter().for_each(|proxy| proxy.await_held(1));
    proxies[0].cut();
    assert_eq!(decode[0].check_gen_transfer_status(Wait::ALL).failed.len(), 1);
    proxies[1].cut();
    eventually("both links close", || decode[0].metrics().links == 0);
    assert_eq!(decode[0].check_gen_transfer_status(Wait::NONE), Report::default());
    assert_eq!(decode[0].metrics().receives.failed, [(Cause::PeerLost, 1)].into());
}

fn a_poll_reports_a_cancelled_send(backend: Backend) {
    let ctx = small(backend).start();
    let _send = ctx[0].send(1, FEW);
    assert!(ctx[0].cancel_request(Side::Ctx, 1));
    let failed = ctx[0].check_context_transfer_status(Wait::NONE).failed;
    assert_eq!((failed.len(), failed[0].0, failed[0].1.cause()), (1, 1, Cause::Cancelled));
}
