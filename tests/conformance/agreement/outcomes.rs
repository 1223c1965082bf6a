//! Every rank is alive.

use std::time::{Duration, Instant};

use kvferry::{Cause, Origin, Paging, Readiness, State, Wait};

use super::{both, outline, spec, unanimous};
use crate::cases::{MOMENT, held_back};
use crate::failure;
use crate::support::{PATIENCE, complete, eventually, transfer};

#[test]
fn each_poll_reports_the_same_on_every_rank() {
    let ctx = spec(1).start();
    for decode in both(spec(3)) {
        let sends: Vec<_> = (0..12).map(|id| ctx[0].send(id, 20)).collect();
        let history = unanimous(decode.each(|rank| {
            let mut random = fastrand::Rng::with_seed(rank.index as u64);
            let (mut receives, mut reports, mut ended) = (Vec::new(), Vec::new(), 0);
            while ended < sends.len() {
                if let Some(send) = sends.get(receives.len()) {
                    let (readiness, trigger) = Readiness::manual();
                    let request = rank.request(send.ticket(), 20).after(readiness);
                    receives.push(rank.request_and_receive_async(request).unwrap());
                    // Every fourth request fails, on one rank.
                    if send.id() != 4 * rank.index as u64 {
                        trigger.fire();
                    }
                }
                std::thread::sleep(Duration::from_micros(random.u64(..2000)));
                let report = outline(rank.check_gen_transfer_status(Wait::NONE));
                ended += report.0.len() + report.1.len();
                reports.push(report);
            }
            reports
        }));
        let mut failed: Vec<_> = history.into_iter().flat_map(|report| report.1).collect();
        failed.sort();
        assert_eq!(failed.iter().map(|it| it.0).collect::<Vec<_>>(), [0, 4, 8]);
        sends.into_iter().for_each(|send| drop(send.wait()));
    }
}

#[test]
fn no_rank_completes_before_the_slowest() {
    let ctx = spec(1).start();
    for decode in both(spec(2)) {
        let (send, (readiness, trigger)) = (ctx[0].send(1, 30), Readiness::manual());
        let slow = decode[1].request(send.ticket(), 30).after(readiness);
        let receives = vec![
            decode[0].receive(send.ticket(), 30),
            decode[1].request_and_receive_async(slow).unwrap(),
        ];
        let poll = |wait| unanimous(decode.each(|it| outline(it.check_gen_transfer_status(wait))));
        assert_eq!(poll(Wait::at_least(1).within(3 * MOMENT)), (vec![], vec![]));
        assert_eq!(receives[0].state(), State::InProgress);
        trigger.fire();
        assert_eq!(poll(Wait::ALL), (vec![1], vec![]));
        complete(&ctx, &decode, vec![send], receives);
    }
}

#[test]
fn a_sync_receive_that_fails_on_one_rank_fails_on_all() {
    let ctx = spec(1).start();
    for decode in both(spec(3)) {
        let send = ctx[0].send(1, 30);
        let origins = decode.each(|rank| {
            let request = rank.request(send.ticket(), if rank.index == 2 { 31 } else { 30 });
            // The others have their bytes by now.
            std::thread::sleep(MOMENT * u32::from(rank.index == 2));
            let failed = rank.request_and_receive_sync(request).unwrap_err();
            let origin = failed.error().origin();
            rank.write_off(failed.into_blocks().unwrap());
            origin
        });
        assert!(origins.iter().any(|it| matches!(it, Origin::Rank(_))), "{origins:?}");
        failure(send.wait(), Cause::Incompatible);
        transfer(&ctx, &decode, 2, 30);
    }
}

#[test]
fn a_cancel_on_one_rank_ends_the_request_on_all() {
    for ctx in both(spec(3)) {
        let sends = ctx.send(1, 30);
        sends[1].cancel();
        let origins =
            ctx.each_with(sends, |_, send| failure(send.wait(), Cause::Cancelled).error().origin());
        assert_eq!(origins, [Origin::Rank(1), Origin::Local, Origin::Rank(1)]);
        ctx.check();
    }
}

#[test]
fn a_cancel_after_the_ruling_changes_nothing() {
    let ctx = spec(1).start();
    for decode in both(spec(2)) {
        let send = ctx[0].send(1, 30);
        let receives = decode.receive(send.ticket(), 30);
        decode.each(|rank| rank.check_gen_transfer_status(Wait::ALL));
        receives[0].cancel();
        complete(&ctx, &decode, vec![send], receives);
    }
}

#[test]
fn ranks_may_await_wait_and_poll_in_any_mix() {
    let ctx = spec(1).start();
    for decode in both(spec(3)) {
        let sends: Vec<_> = (0..6).map(|id| ctx[0].send(id, 20)).collect();
        decode.each(|rank| {
            let mut receives: Vec<_> =
                sends.iter().map(|it| rank.receive(it.ticket(), 20)).collect();
            receives.rotate_left(2 * rank.index);
            for (turn, receive) in receives.into_iter().enumerate() {
                let outcome = match (turn + rank.index) % 3 {
                    0 => pollster::block_on(receive.into_future()),
                    1 => receive.wait(),
                    _ => {
                        assert_eq!(receive.wait_timeout(PATIENCE), State::Completed);
                        receive.wait()
                    }
                };
                let received = outcome.unwrap();
                rank.expect(received.id(), received.blocks());
            }
            assert_eq!(outline(rank.check_gen_transfer_status(Wait::ALL)), (vec![], vec![]));
        });
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        decode.check();
    }
}

#[test]
fn polls_and_sync_receives_go_on_while_a_request_is_awaited() {
    let ctx = spec(1).start();
    for decode in both(spec(2)) {
        let slow = held_back(&ctx[0], 100, 30);
        let awaited = decode.receive(slow.ticket(), 30);
        assert!(awaited.iter().all(|it| it.wait_timeout(Duration::ZERO) == State::InProgress));
        let sends: Vec<_> = (0..8).map(|id| ctx[0].send(id, 20)).collect();
        decode.each(|rank| {
            for pair in sends.chunks(2) {
                let polled = rank.receive(pair[0].ticket(), 20);
                let synced = rank.request_and_receive_sync(rank.request(pair[1].ticket(), 20));
                let report = rank.check_gen_transfer_status(Wait::at_least(1).within(PATIENCE));
                assert_eq!(report.completed, [polled.id()]);
                for received in [synced.unwrap(), polled.wait().unwrap()] {
                    rank.expect(received.id(), received.blocks());
                }
            }
        });
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        let send = slow.finish(None, None);
        eventually("the helper threads end it", || awaited[0].state() == State::Completed);
        complete(&ctx, &decode, vec![send], awaited);
    }
}

#[test]
fn a_rank_that_never_submits_is_named_and_the_team_goes_on() {
    let ctx = spec(1).start();
    for decode in both(spec(2)) {
        let send = ctx[0].send(1, 30);
        let request = decode[0].request(send.ticket(), 30).with_timeout(MOMENT);
        let receive = decode[0].request_and_receive_async(request).unwrap();
        let until = Instant::now() + PATIENCE;
        while receive.state() == State::InProgress {
            assert!(Instant::now() < until);
            decode.each(|rank| rank.check_gen_transfer_status(Wait::NONE));
        }
        let failed = failure(receive.wait(), Cause::RankLate);
        assert!(failed.error().detail().contains("rank 1"), "{failed}");
        decode[0].write_off(failed.into_blocks().unwrap());
        let late = decode[1].request(send.ticket(), 30);
        failure(decode[1].request_and_receive_async(late), Cause::RankLate);
        drop(send);
        transfer(&ctx, &decode, 2, 30);
    }
}

#[test]
fn a_rank_that_is_late_within_the_deadline_is_waited_for() {
    let ctx = spec(1).start();
    for decode in both(spec(2)) {
        let send = ctx[0].send(1, 30);
        decode.each(|rank| {
            std::thread::sleep(4 * MOMENT * rank.index as u32);
            let received = rank.request_and_receive_sync(rank.request(send.ticket(), 30));
            rank.expect(1, received.unwrap().blocks());
        });
        ctx.sent(vec![send]);
        decode.check();
    }
}

#[test]
fn requests_that_no_poll_reports_do_not_end_a_wait_for_others() {
    let decode = spec(1).start();
    for ctx in both(spec(2)) {
        ctx.iter().for_each(|rank| rank.reject(1));
        drop(ctx.send(2, 30));
        let sends = ctx.send(3, 30);
        let (reports, receives) = std::thread::scope(|scope| {
            let receives = scope.spawn(|| {
                std::thread::sleep(4 * MOMENT);
                decode.receive(sends[0].ticket(), 30)
            });
            let wait = Wait::at_least(1).within(PATIENCE);
            let reports = ctx.each(|rank| outline(rank.check_context_transfer_status(wait)));
            (reports, receives.join().unwrap())
        });
        assert_eq!(unanimous(reports), (vec![3], vec![]));
        complete(&ctx, &decode, sends, receives);
    }
}

#[test]
fn waiting_while_the_caller_unwinds_keeps_the_team() {
    struct OnDrop<F: FnMut()>(F);
    impl<F: FnMut()> Drop for OnDrop<F> {
        fn drop(&mut self) {
            self.0();
        }
    }
    let (ctx, decode) = (spec(1).start(), spec(2).start());
    decode.each(|rank| {
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let _cleanup = OnDrop(|| drop(rank.check_gen_transfer_status(Wait::ALL)));
            panic!("one step of the engine fails");
        }));
        assert!(unwound.is_err());
    });
    transfer(&ctx, &decode, 1, 30);
}

#[test]
fn a_mass_failure_keeps_every_cause_and_the_first_details() {
    let (ctx, decode) = (spec(1).start(), spec(2).paging(Paging::new(64, 4)).start());
    let receives: Vec<_> = (0..50).map(|id| decode.receive(&ctx[0].ticket(id), 1)).collect();
    receives.iter().for_each(|ranks| ranks[1].cancel());
    let reports = decode.each(|rank| rank.check_gen_transfer_status(Wait::ALL).failed);
    for failed in &reports {
        let causes: Vec<_> = failed.iter().map(|(_, error)| error.cause()).collect();
        assert_eq!(causes, [Cause::Cancelled; 50]);
    }
    let told = |index: usize| !reports[0][index].1.detail().is_empty();
    assert!(told(0) && !told(49), "{:?}", reports[0]);
}
