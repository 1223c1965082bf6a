//! Waiting takes few rounds.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvferry::{Readiness, Receiving, Wait};

use super::spec;
use crate::support::{PATIENCE, Rank, ThreadGather};

/// Rank 0 has its bytes at once, and rank 1 only after a while. Meanwhile they call `wait`.
fn assert_paced(wait: impl Fn(&Rank, Receiving) + Sync) {
    let gathers = ThreadGather::team(2);
    let calls = gathers[0].calls.clone();
    let (ctx, decode) = (spec(1).start(), spec(2).start_with(spec(2).layouts(), gathers));
    let (send, (readiness, trigger)) = (ctx[0].send(1, 30), Readiness::manual());
    let slow = decode[1].request(send.ticket(), 30).after(readiness);
    let receives = vec![
        decode[0].receive(send.ticket(), 30),
        decode[1].request_and_receive_async(slow).unwrap(),
    ];
    let start = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| decode.each_with(receives, &wait));
        std::thread::sleep(Duration::from_millis(400));
        let (rounds, allowed) =
            (calls.load(Ordering::SeqCst), 30 + start.elapsed().as_millis() / 20);
        trigger.fire();
        assert!(u128::from(rounds) <= allowed, "{rounds} rounds");
    });
}

#[test]
fn in_a_wait() {
    assert_paced(|_, receive| drop(receive.wait().unwrap()));
}

#[test]
fn in_an_await() {
    assert_paced(|_, receive| drop(pollster::block_on(receive.into_future()).unwrap()));
}

#[test]
fn in_a_poll() {
    assert_paced(|rank, _receive| {
        assert_eq!(rank.check_gen_transfer_status(Wait::ALL).completed, [1]);
    });
}

#[test]
fn in_a_poll_that_has_to_wait_for_another_ranks_wait() {
    for wait in [Wait::NONE, Wait::at_least(1).within(Duration::from_millis(1))] {
        assert_paced(|rank, receive| {
            let _open =
                if rank.index == 0 { receive.wait().map(|_| None).unwrap() } else { Some(receive) };
            let report = rank.check_gen_transfer_status(wait);
            assert_eq!(report.completed.len(), rank.index);
        });
    }
}

#[test]
fn in_prepare() {
    let gathers = ThreadGather::team(2);
    let calls = gathers[0].calls.clone();
    let ctx = spec(2).start_with(spec(2).layouts(), gathers);
    let start = Instant::now();
    let prepared = ctx.each(|rank| rank.prepare_context_requests(&[1], Duration::from_millis(300)));
    assert!(prepared.into_iter().all(|it| it.unwrap() == Default::default()));
    assert!((Duration::from_millis(300)..PATIENCE).contains(&start.elapsed()));
    assert!(calls.load(Ordering::SeqCst) <= 10);
}
