//! The contract of `request_and_receive_sync`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kvferry::{Cause, Error, Readiness, Report, State, Wait};

use super::{MOMENT, held_back};
use crate::route::Route;
use crate::support::{Rank, ThreadGather, complete, eventually};
use crate::{failure, models};

#[track_caller]
fn assert_forgotten(rank: &Rank) {
    rank.assert_idle();
    assert_eq!(rank.metrics().receives.open, 0);
    assert_eq!(rank.check_gen_transfer_status(Wait::NONE), Report::default());
}

pub fn sync_completes_and_no_poll_reports_it(route: Route) {
    let model = models::small();
    let (ctx, decode) = (route.ctx(&model).start(), route.decode(&model).shape(2, 1).start());
    let send = ctx[0].send(1, 30);
    decode.each(|rank| {
        let received = rank.request_and_receive_sync(rank.request(send.ticket(), 30)).unwrap();
        rank.expect(1, &received.into_blocks());
        assert_forgotten(rank);
    });
    ctx.sent(vec![send]);
    decode.check();
}

pub fn sync_refuses_a_duplicate_id(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let stream = held_back(&ctx[0], 1, 30);
    let first = decode[0].receive(stream.ticket(), 30);
    let second = decode[0].request_and_receive_sync(decode[0].request(stream.ticket(), 30));
    assert_eq!(failure(second, Cause::DuplicateId).into_blocks().unwrap().tokens(), 30);
    assert_eq!(
        (first.wait_timeout(MOMENT), stream.state()),
        (State::InProgress, State::InProgress)
    );
    complete(&ctx, &decode, vec![stream.finish(None, None)], vec![first]);
}

pub fn sync_leaves_nothing_after_a_timeout(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let request = decode[0].request(&ctx[0].ticket(1), 30).with_timeout(MOMENT);
    failure(decode[0].request_and_receive_sync(request), Cause::TimedOut);
    assert_forgotten(&decode[0]);
    // Upstream would now write into the blocks that gen has given up.
    failure(ctx[0].send(1, 30).wait(), Cause::TimedOut);
    route.transfer(&ctx, &decode, 1, 30);
}

pub fn sync_leaves_nothing_after_an_error(route: Route) {
    let (ctx, decode) = route.pair(&models::small());
    let (send, (readiness, trigger)) = (ctx[0].send(1, 30), Readiness::manual());
    trigger.fail(Error::new(Cause::Backend, "the kernel that cleared the blocks failed"));
    let request = decode[0].request(send.ticket(), 30).after(readiness);
    failure(decode[0].request_and_receive_sync(request), Cause::Backend);
    assert_forgotten(&decode[0]);
    failure(send.wait(), Cause::Backend);

    let request = decode[0].request(&ctx[0].ticket(2), 30);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the ask waits at ctx", || ctx[0].metrics().unclaimed == 1);
            let mut stream = held_back(&ctx[0], 2, 30);
            stream.mark_ready(0..2, 30, None);
            ctx[0].shutdown().unwrap();
        });
        let failed = decode[0].request_and_receive_sync(request).unwrap_err();
        // A carrier may notice the end before ctx's own word arrives.
        assert!(matches!(failed.error().cause(), Cause::ShutDown | Cause::PeerLost), "{failed}");
    });
    assert_forgotten(&decode[0]);
    ctx.check();
}

/// The all-gather is the only code of the caller's that runs within the call.
pub fn sync_leaves_nothing_after_a_panic(route: Route) {
    let model = models::small();
    let mut gathers = ThreadGather::team(2);
    // The first call starts the team.
    gathers[1].on_call = Box::new(|call| assert_eq!(call, 0, "the caller's all-gather panics"));
    let spec = route.decode(&model).shape(2, 1);
    let (ctx, decode) = (route.ctx(&model).start(), spec.start_with(spec.layouts(), gathers));
    let mut stream = held_back(&ctx[0], 1, 30);
    stream.mark_ready(0..2, 30, None);
    decode.each(|rank| {
        let request = rank.request(stream.ticket(), 30);
        match catch_unwind(AssertUnwindSafe(|| rank.request_and_receive_sync(request))) {
            Ok(outcome) => assert!(outcome.is_err() && rank.index == 0),
            Err(_) => assert_eq!(rank.index, 1),
        }
        eventually("the blocks are free", || rank.pool().usage().held == 0);
        assert_forgotten(rank);
    });
    failure(stream.finish(None, None).wait(), Cause::RankLost);

    let decode = route.decode(&model).start();
    let stream = held_back(&ctx[0], 2, 30);
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let _open = decode[0].receive(stream.ticket(), 30);
        panic!("the caller panics with a receive open");
    }));
    assert!(unwound.is_err());
    eventually("the blocks are free", || decode[0].pool().usage().held == 0);
    assert_forgotten(&decode[0]);
    failure(stream.finish(None, None).wait(), Cause::Cancelled);
    ctx.check();
}
