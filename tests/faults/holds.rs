//! A queued request keeps its send, and a holder that goes away does not.

use crate::rig::*;

const SHORT: std::time::Duration = std::time::Duration::from_millis(300);

fn pair() -> (Team, Team) {
    (small(Backend::Tcp).start(), small(Backend::Tcp).start())
}

/// Holds a ticket before its send, so that no deadline can pass first on a slow machine.
fn held_send(ctx: &Team, holder: &Rank, id: u64) -> (Vec<Sending>, Hold) {
    let hold = holder.hold(ctx[0].ticket(id)).unwrap();
    eventually("ctx grants the hold", || ctx.iter().all(|rank| rank.metrics().granted_holds > 0));
    let request = |rank: &Rank| SendRequest::new(id, rank.prefill(id, FEW)).with_timeout(SHORT);
    (ctx.iter().map(|rank| rank.respond_and_send_async(request(rank)).unwrap()).collect(), hold)
}

#[track_caller]
fn await_error(hold: &Hold, cause: Cause, words: &str) {
    eventually("the hold ends", || hold.error().is_some());
    assert_error(hold.error().unwrap(), cause, words);
}

fn assert_no_holds(teams: [&Team; 2]) {
    let none = |rank: &Rank| (rank.metrics().holds, rank.metrics().granted_holds) == (0, 0);
    eventually("no hold is left", || teams.iter().all(|team| team.iter().all(none)));
}

#[test]
fn one_ranks_hold_keeps_a_teams_send_and_no_other() {
    let (ctx, decode) =
        (small(Backend::Shm).shape(2, 1).start(), small(Backend::Shm).shape(1, 2).start());
    let (sends, hold) = held_send(&ctx, &decode[1], 1);
    let orphans = ctx.each(|rank| {
        rank.respond_and_send_async(
            SendRequest::new(2, rank.prefill(2, FEW)).with_timeout(3 * SHORT),
        )
        .unwrap()
    });
    assert_eq!(send_causes(&ctx, orphans), [Cause::TimedOut; 2]);
    await_status(&ctx[0], "gen, which holds it, to ask");
    assert_eq!(decode[1].pool().usage().held, 0);
    // The holder asks last, since its ask starts ctx's short deadline again.
    let first = decode[0].receive(sends[0].ticket(), FEW);
    await_status(&decode[0], "the team's vote");
    let receives = vec![first, decode[1].receive(sends[0].ticket(), FEW)];
    complete(&ctx, &decode, sends, receives);
    assert_no_holds([&ctx, &decode]);
    assert_eq!(hold.error(), None);
}

#[test]
fn a_released_hold_leaves_one_whole_timeout() {
    let (ctx, decode) = pair();
    let (mut sends, hold) = held_send(&ctx, &decode[0], 1);
    assert_eq!(sends[0].wait_timeout(2 * SHORT), State::InProgress);
    let released = std::time::Instant::now();
    hold.release();
    assert_eq!(send_error(sends.remove(0)).cause(), Cause::TimedOut);
    assert!(released.elapsed() >= SHORT);
    assert_no_holds([&ctx, &decode]);
    ctx.check();
}

#[test]
fn a_lost_holder_frees_the_send() {
    let ((ctx, proxies), decode) = (proxied(&small(Backend::Tcp)), small(Backend::Tcp).start());
    let (sends, hold) = held_send(&ctx, &decode[0], 1);
    assert_eq!(sends[0].wait_timeout(2 * SHORT), State::InProgress);
    proxies[0].cut();
    assert_eq!(send_causes(&ctx, sends), [Cause::TimedOut]);
    await_error(&hold, Cause::PeerLost, "");
    assert_no_holds([&ctx, &decode]);
}

#[test]
fn a_decline_ends_the_hold_and_the_send() {
    let (ctx, decode) = pair();
    let (sends, hold) = held_send(&ctx, &decode[0], 1);
    decode[0].decline(sends[0].ticket().clone());
    assert_eq!(send_causes(&ctx, sends), [Cause::Declined]);
    assert_no_holds([&ctx, &decode]);
    assert_eq!(hold.error(), None);
}

#[test]
fn holds_are_limited_in_time_by_either_side() {
    for limited in [Side::Ctx, Side::Gen] {
        let start = |side| {
            small(Backend::Tcp)
                .with(|it| it.max_hold_time = if side == limited { 4 * SHORT } else { NEVER })
                .start()
        };
        let (ctx, decode) = (start(Side::Ctx), start(Side::Gen));
        let (sends, hold) = held_send(&ctx, &decode[0], 1);
        await_error(&hold, Cause::TimedOut, "max_hold_time");
        assert_eq!(send_causes(&ctx, sends), [Cause::TimedOut]);
        assert_no_holds([&ctx, &decode]);
    }
}

#[test]
fn holds_are_limited_in_number_by_either_side() {
    let ctx = small(Backend::Tcp).with(|config| config.max_holds = 1).start();
    let decode = small(Backend::Tcp).with(|config| config.max_holds = 2).start();
    let _granted = decode[0].hold(ctx[0].ticket(1)).unwrap();
    await_error(&decode[0].hold(ctx[0].ticket(2)).unwrap(), Cause::Busy, "max_holds");

    let (_silent, address) = listener();
    let _waiting = decode[0].hold(Ticket::new(&address, 3)).unwrap();
    assert_error(&decode[0].hold(ctx[0].ticket(4)).unwrap_err(), Cause::Busy, "max_holds");
}

#[test]
fn a_hold_says_why_it_cannot_last() {
    let (ctx, decode) = pair();
    let (sends, hold) = held_send(&ctx, &decode[0], 1);
    let ticket = sends[0].ticket().clone();
    drop(sends);
    await_error(&hold, Cause::Cancelled, "dropped");
    await_error(&decode[0].hold(ticket).unwrap(), Cause::StaleTicket, "ended");
    await_error(
        &decode[0].hold(Ticket::new(&vacant_address(), 1)).unwrap(),
        Cause::Unreachable,
        "",
    );
    let hold = decode[0].hold(ctx[0].ticket(2)).unwrap();
    decode[0].shutdown().unwrap();
    await_error(&hold, Cause::ShutDown, "");
    assert_no_holds([&ctx, &decode]);
}
