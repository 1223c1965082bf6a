//! Nothing is read too early, reported too early, or left asleep.

use crate::rig::*;

on_tcp_and_shm!(
    a_send_completes_only_once_gen_has_the_bytes,
    nothing_is_offered_before_the_producer_has_finished,
    nothing_lands_before_earlier_work_on_the_blocks_has_finished,
    a_late_asker_gets_the_aux_data,
    submitting_waits_for_neither_the_network_nor_the_copy,
    no_wake_up_is_lost_between_threads,
);

fn a_send_completes_only_once_gen_has_the_bytes(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    assert_eq!(sends[0].wait_timeout(SOON), State::InProgress);
    assert_eq!(receives[0].state(), State::InProgress);
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
}

fn nothing_is_offered_before_the_producer_has_finished(backend: Backend) {
    let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).start());
    let receives = decode.receive(&ctx[0].ticket(1), FEW);
    eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
    let (readiness, trigger) = Readiness::manual();
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).after(readiness);
    let send = ctx[0].respond_and_send_async(request).unwrap();
    assert_eq!(receives[0].wait_timeout(SOON), State::InProgress);
    assert!(!proxy[0].seen().iter().any(|it| matches!(it, Frame::ToGen(_) | Frame::Chunk { .. })));
    trigger.fire();
    complete(&ctx, &decode, vec![send], receives);
}

fn nothing_lands_before_earlier_work_on_the_blocks_has_finished(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let (sends, (readiness, trigger)) = (ctx.send(1, FEW), Readiness::manual());
    let request = decode[0].request(sends[0].ticket(), FEW).after(readiness);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    assert_eq!(sends[0].wait_timeout(SOON), State::InProgress);
    let region = &decode[0].pool().regions()[0];
    // SAFETY: the receive's event has not fired, so the engine may still write the pool.
    unsafe { region.address().write_bytes(BLANK, region.bytes() as usize) };
    trigger.fire();
    complete(&ctx, &decode, sends, vec![receive]);
}

fn a_late_asker_gets_the_aux_data(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).shape(2, 1).start());
    let mut aux = Aux::default();
    (aux.first_tokens, aux.draft_tokens, aux.opaque) = (vec![1], vec![2, 3], vec![4]);
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_aux(aux.clone());
    let send = ctx[0].respond_and_send_async(request).unwrap();
    let early = decode[0].receive(send.ticket(), FEW);
    await_status(&ctx[0], "an ask from gen rank 1");
    let received = decode.received(vec![early, decode[1].receive(send.ticket(), FEW)]);
    assert_eq!([received[0].aux(), received[1].aux()], [&aux; 2]);
}

fn submitting_waits_for_neither_the_network_nor_the_copy(backend: Backend) {
    // 80 layers of keys and values in 118 scattered blocks: 18,880 pieces.
    let spec = spec(&Geometry::attention(80, 1, 16, Element::Bf16), backend);
    let spec = spec.paging(Paging::new(256, 1));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    proxy[0].hold(|_| true);
    let (sends, receives) = begin(&ctx, &decode, 1, 118);
    proxy[0].await_held(1);
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
    let chunks = proxy[0].seen().into_iter().filter(|it| matches!(it, Frame::Chunk { .. })).count();
    assert!(chunks <= 4, "the pieces went as {chunks} chunks");
}

/// With no heartbeat to cover for it, one lost wake-up is a hang.
fn no_wake_up_is_lost_between_threads(backend: Backend) {
    let spec = small(backend).with(|it| (it.peer_timeout, it.spin) = (NEVER, Default::default()));
    let (ctx, decode) = (spec.start(), spec.start());
    together(0..3, |thread| {
        for id in thread * 1000..thread * 1000 + 300 {
            let lease = |team: &Team| team[0].pool().allocate(1).unwrap();
            let (readiness, trigger) = Readiness::manual();
            let request = SendRequest::new(id, lease(&ctx)).after(readiness);
            let send = ctx[0].respond_and_send_async(request).unwrap();
            let request = ReceiveRequest::new(send.ticket().clone(), lease(&decode));
            let receive = decode[0].request_and_receive_async(request).unwrap();
            if id % 5 == 0 {
                trigger.fail(Error::new(Cause::Cancelled, "from the caller's thread"));
            } else {
                trigger.fire();
            }
            let expected = if id % 5 == 0 { State::TransError } else { State::Completed };
            assert_eq!(
                [receive.wait_timeout(PATIENCE), send.wait_timeout(PATIENCE)],
                [expected; 2]
            );
        }
    });
    transfer(&ctx, &decode, 9999, FEW);
}
