//! Ranks that never vote, and tickets that a scheduler makes.

use std::sync::atomic::Ordering;

use crate::rig::*;

fn independent(tp: u32, pp: u32) -> Spec {
    small(Backend::Tcp).shape(tp, pp).with(|config| config.independent_ranks = true)
}

fn made_for(ctx: &Team, id: u64) -> Ticket {
    Ticket::for_instance(ctx[0].address(), ctx[0].instance(), id).to_string().parse().unwrap()
}

#[test]
fn one_thread_drives_every_rank_and_no_call_gathers() {
    let (spec, gathers) = (independent(2, 2), ThreadGather::team(4));
    let calls: Vec<_> = gathers.iter().map(|gather| gather.calls.clone()).collect();
    let (ctx, decode) = (spec.start_with(spec.layouts(), gathers), independent(4, 1).start());
    let (ticket, sends) = (made_for(&ctx, 1), ctx.send(1, FEW));
    for rank in decode.iter() {
        let receive = rank.receive(&ticket, FEW);
        assert_eq!(rank.check_gen_transfer_status(Wait::ALL).completed, [1]);
        rank.expect(1, receive.wait().unwrap().blocks());
    }
    for (rank, send) in ctx.iter().zip(sends) {
        assert_eq!(rank.check_context_transfer_status(Wait::ALL).completed, [1]);
        assert_eq!(
            rank.prepare_context_requests(&[2], std::time::Duration::ZERO),
            Ok(Prepared::default())
        );
        send.wait().unwrap();
    }
    ctx.check();
    decode.check();
    assert!(calls.iter().all(|calls| calls.load(Ordering::SeqCst) == 1));
}

#[test]
fn a_late_or_refusing_rank_fails_one_request() {
    let (ctx, decode) = (independent(2, 1).start(), independent(2, 1).start());
    // Ctx rank 1 never submits.
    let send = ctx[0].send(1, FEW);
    let request = decode[0].request(send.ticket(), FEW).with_timeout(SOON);
    let receive = decode[0].request_and_receive_async(request).unwrap();
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::TimedOut);
    assert_eq!(send_error(send).cause(), Cause::TimedOut);

    // Gen rank 1 has no blocks for it, and says so.
    let sends = ctx.send(2, FEW);
    decode[0].expect(2, decode[0].receive(sends[0].ticket(), FEW).wait().unwrap().blocks());
    decode[1].decline(made_for(&ctx, 2));
    assert_eq!(send_causes(&ctx, sends), [Cause::Declined; 2]);

    transfer(&ctx, &decode, 3, FEW);
}

#[test]
fn a_rank_that_leaves_stops_no_other() {
    let (ctx, decode) = (small(Backend::Tcp).start(), independent(2, 1).start());
    decode[1].shutdown().unwrap();
    let send = ctx[0].send(1, FEW);
    decode[0].expect(1, decode[0].receive(send.ticket(), FEW).wait().unwrap().blocks());
    assert_eq!(decode[0].status().stopped, None);
    decode[0].check();
}

#[test]
fn a_made_ticket_waits_for_its_send_and_is_stale_after_it() {
    for spec in [independent(2, 1), small(Backend::Tcp).shape(2, 1)] {
        let (ctx, decode) = (spec.start(), small(Backend::Tcp).start());
        let receives = decode.receive(&made_for(&ctx, 1), FEW);
        eventually("the ask waits", || ctx[0].metrics().unclaimed == 1);
        complete(&ctx, &decode, ctx.send(1, FEW), receives);
        let error = receive_error(&decode[0], decode[0].receive(&made_for(&ctx, 1), FEW));
        assert_error(&error, Cause::StaleTicket, "ended");

        let restarted = Ticket::for_instance(ctx[0].address(), !ctx[0].instance(), 2);
        let error = receive_error(&decode[0], decode[0].receive(&restarted, FEW));
        assert_error(&error, Cause::StaleTicket, "restarted");
    }
}

#[test]
fn a_made_ticket_never_fetches_a_later_send_of_its_id() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    drop(ctx.send(1, FEW));
    let _later = ctx.send(1, FEW);
    let error = receive_error(&decode[0], decode[0].receive(&made_for(&ctx, 1), FEW));
    assert_eq!(error.cause(), Cause::StaleTicket);

    let ctx = independent(2, 1).start();
    drop(ctx.send(1, FEW));
    let refused = ctx[1].respond_and_send_async(SendRequest::new(1, ctx[1].prefill(1, FEW)));
    assert_error(refused.unwrap_err().error(), Cause::DuplicateId, "never send an id twice");
}

#[test]
fn all_of_a_teams_ranks_are_independent_or_none() {
    let spec = small(Backend::Tcp).shape(2, 1);
    let errors =
        together(spec.layouts().into_iter().zip(ThreadGather::team(2)), |(layout, gather)| {
            let mut config = spec.config.clone();
            config.independent_ranks = gather.rank() == 0;
            Transceiver::in_team(&pool(layout, Storage::Host), config, gather).unwrap_err()
        });
    errors.iter().for_each(|error| assert_error(error, Cause::InvalidInput, "independent_ranks"));
}

#[test]
fn a_send_does_not_wait_for_the_rest_of_a_receive_that_was_retried() {
    let (ctx, decode) = (small(Backend::Tcp).start(), independent(2, 1).start());
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_receivers(1);
    let send = ctx[0].respond_and_send_async(request).unwrap();
    decode[0].expect(1, decode[0].receive(send.ticket(), FEW).wait().unwrap().blocks());
    let lost = decode[1].receive(&Ticket::new(&vacant_address(), 1), FEW);
    assert_eq!(receive_error(&decode[1], lost).cause(), Cause::Unreachable);

    for rank in decode.iter() {
        assert_eq!(send.state(), State::InProgress);
        let retry = rank.request(send.ticket(), FEW).with_id(2);
        rank.expect(1, rank.request_and_receive_sync(retry).unwrap().blocks());
    }
    assert_eq!(send.wait_timeout(PATIENCE), State::Completed);
    decode.check();
}
