//! `check_context_transfer_status` and `check_gen_transfer_status`, alone and in a team.

use std::time::{Duration, Instant};

use kvferry::{Cause, Report, Side, Wait};

use crate::cases::MOMENT;
use crate::models;
use crate::support::{PATIENCE, Spec, Team};

fn teams(change: impl Fn(&mut kvferry::Config)) -> impl Iterator<Item = (Team, Team)> {
    (1..=2).map(move |tp| {
        let spec = Spec::new(&models::small()).shape(tp, 1).with(&change);
        (spec.start(), spec.start())
    })
}

/// Polls on every rank, and returns rank 0's report if the others' ids match it.
fn poll(team: &Team, side: Side, wait: Wait) -> Report {
    let mut reports = team.each(|rank| match side {
        Side::Ctx => rank.check_context_transfer_status(wait),
        Side::Gen => rank.check_gen_transfer_status(wait),
    });
    let ids =
        |it: &Report| (it.completed.clone(), it.failed.iter().map(|it| it.0).collect::<Vec<_>>());
    assert!(reports.iter().all(|report| ids(report) == ids(&reports[0])), "{reports:?}");
    reports.remove(0)
}

#[test]
fn at_least_n_waits_for_n_and_reports_each_once() {
    for (ctx, decode) in teams(|_| {}) {
        let receives = [1, 2, 3].map(|id| decode.receive(&ctx[0].ticket(id), 30));
        assert_eq!(poll(&decode, Side::Gen, Wait::NONE), Report::default());
        let _sends = std::thread::scope(|scope| {
            let sends = scope.spawn(|| {
                [3, 1].map(|id| {
                    std::thread::sleep(MOMENT);
                    ctx.send(id, 30)
                })
            });
            let report = poll(&decode, Side::Gen, Wait::at_least(2).within(PATIENCE));
            assert_eq!(report.completed, [1, 3]);
            sends.join().unwrap()
        });
        assert_eq!(poll(&decode, Side::Gen, Wait::NONE), Report::default());
        assert_eq!(poll(&ctx, Side::Ctx, Wait::ALL).completed, [1, 3]);
        assert_eq!(poll(&ctx, Side::Ctx, Wait::ALL), Report::default());

        receives[1][0].cancel();
        let report = poll(&decode, Side::Gen, Wait::at_least(1).within(PATIENCE));
        assert_eq!((report.failed[0].0, report.failed[0].1.cause()), (2, Cause::Cancelled));
    }
}

#[test]
fn a_poll_wants_no_more_than_is_open() {
    for (ctx, decode) in teams(|_| {}) {
        let (start, many) = (Instant::now(), Wait::at_least(5).within(2 * PATIENCE));
        assert_eq!(poll(&decode, Side::Gen, many), Report::default());
        let sends = ctx.send(1, 30);
        let _receives = decode.receive(sends[0].ticket(), 30);
        assert_eq!(poll(&decode, Side::Gen, many).completed, [1]);
        assert_eq!(poll(&ctx, Side::Gen, many), Report::default());
        assert!(start.elapsed() < PATIENCE);
    }
}

#[test]
fn a_bound_ends_the_poll_and_not_the_request() {
    let configure = |config: &mut kvferry::Config| {
        config.kv_transfer_sender_future_timeout = 2 * MOMENT;
        config.kv_transfer_poll_interval = 3 * MOMENT;
    };
    for (ctx, decode) in teams(configure) {
        let (_sends, _receives) = (ctx.send(1, 30), decode.receive(&ctx[0].ticket(2), 30));
        for (team, side, wait, bound) in [
            (&ctx, Side::Ctx, Wait::at_least(1), 2 * MOMENT),
            (&decode, Side::Gen, Wait::at_least(1), 3 * MOMENT),
            (&decode, Side::Gen, Wait::ALL.within(MOMENT), MOMENT),
        ] {
            let start = Instant::now();
            assert_eq!(poll(team, side, wait), Report::default());
            assert!(start.elapsed() >= bound);
            assert_eq!(team[0].status().requests.len(), 1);
        }
    }
}

#[test]
fn waiting_for_all_ends_with_their_deadlines() {
    for (ctx, _) in teams(|config| config.kv_transfer_timeout = Duration::from_millis(500)) {
        let _sends = [1, 2].map(|id| ctx.send(id, 30));
        let failed = poll(&ctx, Side::Ctx, Wait::ALL).failed;
        let causes: Vec<_> = failed.iter().map(|(id, error)| (*id, error.cause())).collect();
        assert_eq!(causes, [(1, Cause::TimedOut), (2, Cause::TimedOut)]);
    }
}
