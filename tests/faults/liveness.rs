//! Heartbeats tell a lost peer from a slow or idle one, and waiting costs nothing.

use std::time::Duration;

use crate::rig::*;

on_tcp_and_shm!(
    a_partition_fails_both_ends_and_heals_unaided,
    a_frozen_peer_holds_up_no_other,
    a_connection_cut_at_any_step_is_made_again,
    waiting_ranks_sleep,
);

fn watchful(spec: Spec) -> Spec {
    spec.with(|config| config.peer_timeout = SILENCE)
}

fn a_partition_fails_both_ends_and_heals_unaided(backend: Backend) {
    let spec = watchful(small(backend));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxy[0].await_held(1);
    proxy[0].hold(|_| true);
    assert_eq!(receive_causes(&decode, receives), [Cause::PeerLost]);
    assert_error(&send_error(sends.into_iter().next().unwrap()), Cause::PeerLost, "silent");
    assert_eq!((ctx[0].metrics().links, decode[0].metrics().links), (0, 0));
    proxy[0].release();
    transfer(&ctx, &decode, 2, FEW);
}

fn a_frozen_peer_holds_up_no_other(backend: Backend) {
    let spec = large(backend).paging(Paging::new(40, 8)).with(|it| it.peer_timeout = NEVER);
    let ((ctx, proxy), decode, other) = (proxied(&spec), spec.start(), spec.start());
    proxy[0].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    proxy[0].await_held(1);
    // Ctx serves another gen, and gen takes from another ctx.
    let (around, send) = (Ticket::new(&proxy[0].behind, 2), ctx.send(2, FEW));
    other.received(other.receive(&around, FEW));
    ctx.sent(send);
    let (send, receive) = begin(&other, &decode, 3, FEW);
    decode.received(receive);
    other.sent(send);
    other.check();
    assert_eq!(receives[0].state(), State::InProgress);
    proxy[0].release();
    complete(&ctx, &decode, sends, receives);
}

fn a_connection_cut_at_any_step_is_made_again(backend: Backend) {
    macro_rules! steps {
        ($($step:pat),*) => { [$((|frame| matches!(frame, $step)) as fn(&Frame) -> bool),*] };
    }
    use Frame::*;
    let steps = steps!(
        Hello { .. },
        Challenge { .. },
        Proof(_),
        Welcome(_),
        Discover,
        Directory(_),
        Bind { .. },
        Propose { .. },
        Accept(_),
        Commit { .. },
        ToCtx(_),
        ToGen(_),
        ToGen(crate::rig::ToGen::Sealed { .. })
    );
    for step in steps {
        let ((ctx, proxy), decode) = (proxied(&small(backend)), small(backend).start());
        proxy[0].hold(step);
        let (send, receive) = begin_one(&ctx, &decode, 1, FEW);
        proxy[0].await_held(1);
        proxy[0].cut();
        let error = receive_error(&decode[0], receive);
        assert!(matches!(error.cause(), Cause::Unreachable | Cause::PeerLost), "{error}");
        send.cancel();
        drop(send.wait());
        transfer(&ctx, &decode, 2, FEW);
    }
}

#[test]
fn a_listener_that_says_nothing_is_unreachable() {
    let decode = small(Backend::Tcp).with(|config| config.peer_timeout = SOON).start();
    let (_listener, address) = listener();
    let error = receive_error(&decode[0], decode[0].receive(&Ticket::new(&address, 1), FEW));
    assert_error(&error, Cause::Unreachable, "not set up within");
}

#[test]
fn a_peer_that_answers_only_heartbeats_is_given_up() {
    let decode = small(Backend::Tcp).with(|config| config.peer_timeout = SILENCE / 2).start();
    let (listener, address) = listener();
    let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
    assert_error(&Mock::discovered(&listener).hear_bye(), Cause::PeerLost, "not set up within");
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::PeerLost);
}

#[test]
fn a_name_is_resolved_and_a_malformed_address_is_unreachable() {
    let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
    let error = receive_error(&decode[0], decode[0].receive(&Ticket::new("no\nport", 1), FEW));
    assert_error(&error, Cause::Unreachable, "no?port");
    let named = Ticket::new(&ctx[0].address().replace("127.0.0.1", "localhost"), 1);
    complete(&ctx, &decode, ctx.send(1, FEW), decode.receive(&named, FEW));
}

/// Ctx's pings queue behind more chunks than the link carries in a timeout.
#[test]
fn a_slow_link_is_not_a_lost_one() {
    let spec = watchful(large(Backend::Tcp));
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    proxy[0].pause_at_each_chunk(SILENCE / 12);
    let (sends, receives) = begin(&ctx, &decode, 1, MANY);
    assert_eq!(sends[0].wait_timeout(2 * SILENCE), State::InProgress);
    proxy[0].pause_at_each_chunk(Duration::ZERO);
    complete(&ctx, &decode, sends, receives);
}

/// The process's processor time, and how often its threads have gone to sleep.
fn usage() -> (Duration, i64) {
    // SAFETY: all zeros are a valid value, which the call fills in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage
    };
    let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_nvcsw)
}

fn waiting_ranks_sleep(backend: Backend) {
    alone(|| {
        let spec = small(backend).with(|config| config.spin = Duration::from_millis(1));
        let ((ctx, proxy), decode) = (proxied(&spec), spec.shape(2, 1).start());
        proxy[0].hold(in_flight);
        let (sends, receives) = begin(&ctx, &decode, 1, FEW);
        proxy[0].await_held(2);
        let (before, wait) = (usage(), Duration::from_secs(1));
        std::thread::scope(|scope| {
            scope.spawn(|| sends[0].wait_timeout(wait));
            scope.spawn(|| ctx[0].check_context_transfer_status(Wait::ALL.within(wait)));
            decode.each(|rank| rank.check_gen_transfer_status(Wait::ALL.within(wait)));
        });
        let (time, sleeps) = (usage().0 - before.0, usage().1 - before.1);
        assert!(time < wait / 5 && sleeps < 500, "waiting took {time:?} and {sleeps} wake-ups");
        proxy[0].release();
        complete(&ctx, &decode, sends, receives);
    });
}
