//! Whatever happens to one rank, its team has one outcome and no rank blocks alone.

use std::time::Duration;

use crate::rig::*;

on_tcp_and_shm!(
    a_poll_returns_while_one_shard_is_late,
    one_ranks_cancel_fails_all,
    a_sync_receive_that_times_out_on_one_rank_fails_on_all,
    a_cancel_during_the_vote_splits_no_team,
    a_rank_that_leaves_fails_the_others,
);

/// Rank 0 of gen has its bytes, and rank 1's are held.
fn half_done(backend: Backend) -> (Team, Team, Vec<Proxy>, Vec<Sending>, Vec<Receiving>) {
    let spec = small(backend).shape(2, 1);
    let ((ctx, proxies), decode) = (proxied(&spec), spec.start());
    proxies[1].hold(in_flight);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    proxies[1].await_held(1);
    await_status(&decode[0], "the team's vote");
    (ctx, decode, proxies, sends, receives)
}

fn a_poll_returns_while_one_shard_is_late(backend: Backend) {
    let (ctx, decode, proxies, sends, receives) = half_done(backend);
    let poll = |wait| decode.each(|rank| rank.check_gen_transfer_status(wait).completed);
    assert_eq!(poll(Wait::ALL.within(SOON)), [[0; 0]; 2]);
    assert_eq!(receives[0].state(), State::InProgress);
    proxies[1].release();
    assert_eq!(poll(Wait::ALL), [[1]; 2]);
    complete(&ctx, &decode, sends, receives);
}

fn one_ranks_cancel_fails_all(backend: Backend) {
    let (ctx, decode, proxies, sends, receives) = half_done(backend);
    // This rank has finished, so only the vote can tell the other.
    receives[0].cancel();
    assert_eq!(receive_causes(&decode, receives), [Cause::Cancelled; 2]);
    assert_eq!(send_causes(&ctx, sends), [Cause::Cancelled; 2]);
    proxies[1].release();
    transfer(&ctx, &decode, 2, FEW);
}

fn a_sync_receive_that_times_out_on_one_rank_fails_on_all(backend: Backend) {
    let spec = small(backend).shape(2, 1);
    let ((ctx, proxies), decode) = (proxied(&spec), spec.start());
    proxies[1].hold(in_flight);
    let sends = ctx.send(1, FEW);
    let causes = decode.each(|rank| {
        let request =
            rank.request(sends[0].ticket(), FEW).with_timeout([NEVER, 3 * SOON][rank.index]);
        Error::from(rank.request_and_receive_sync(request).unwrap_err()).cause()
    });
    // On a slow machine the deadline may pass before the other rank has submitted.
    assert!(causes.iter().all(|it| matches!(it, Cause::TimedOut | Cause::RankLate)), "{causes:?}");
    decode.iter().for_each(Rank::assert_idle);
}

fn a_cancel_during_the_vote_splits_no_team(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).shape(2, 1).start());
    for id in 0..60 {
        let (sends, receives) = begin(&ctx, &decode, id, FEW);
        let reports = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_micros(id * id));
                receives[id as usize % 2].cancel();
            });
            decode.each(|rank| rank.check_gen_transfer_status(Wait::ALL))
        });
        assert_eq!(reports[0].completed, reports[1].completed);
        assert_eq!(reports[0].completed.len() + reports[1].failed.len(), 1);
        assert_eq!(receives[0].state(), receives[1].state());
        drop(ctx.each_with(sends, |_, send| send.wait()));
    }
    decode.iter().for_each(Rank::assert_idle);
}

fn a_rank_that_leaves_fails_the_others(backend: Backend) {
    let (_ctx, decode, _proxies, _sends, mut receives) = half_done(backend);
    decode[1].shutdown().unwrap();
    assert_eq!(receive_error(&decode[0], receives.remove(0)).cause(), Cause::RankLost);
    assert!(decode[0].status().stopped.is_some());
}
