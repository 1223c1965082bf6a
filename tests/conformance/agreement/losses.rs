//! A rank is dead, silent or out of step.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use kvferry::{AllGather, Cause, State, Transceiver, Wait};

use super::{both, spec};
use crate::cases::MOMENT;
use crate::failure;
use crate::support::{PATIENCE, Rank, Spec, Team, ThreadGather, eventually, transfer};

fn impatient(size: u32) -> Spec {
    spec(size).with(|config| config.agreement_timeout = Duration::from_millis(2500))
}

#[test]
fn a_dead_rank_fails_the_others_at_once() {
    let ctx = spec(1).start();
    for dead in [0, 2] {
        for mut decode in both(spec(3).with(|config| config.agreement_timeout = 2 * PATIENCE)) {
            let (send, start) = (ctx[0].send(1, 30), Instant::now());
            drop(decode.0.remove(dead));
            decode.each(|rank| {
                let receive = || rank.request_and_receive_sync(rank.request(send.ticket(), 30));
                // The other survivor's withdrawal may have ended the send before this rank asks.
                let first = receive().unwrap_err().error().cause();
                assert!(matches!(first, Cause::RankLost | Cause::StaleTicket), "{first}");
                failure(receive(), Cause::RankLost);
                rank.assert_idle();
            });
            assert!(start.elapsed() < PATIENCE);
            send.cancel();
            drop(send.wait());
        }
    }
}

/// An all-gather that, after the team's start, enters no round until its sender is dropped.
struct Frozen<G>(G, Option<mpsc::Receiver<()>>, bool);

impl<G: AllGather> AllGather for Frozen<G> {
    fn rank(&self) -> u32 {
        self.0.rank()
    }

    fn size(&self) -> u32 {
        self.0.size()
    }

    fn all_gather(
        &mut self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        if std::mem::replace(&mut self.2, true) {
            self.1.iter().flatten().for_each(drop);
        }
        self.0.all_gather(value, timeout)
    }
}

/// Starts a team of which one rank is silent until the sender is dropped.
fn with_silent_rank(
    spec: &Spec,
    gathers: Vec<impl AllGather + 'static>,
    silent: u32,
) -> (Team, mpsc::Sender<()>) {
    let (thaw, thawed) = mpsc::channel();
    let mut thawed = Some(thawed);
    let gathers = gathers.into_iter().map(|gather| {
        let thawed = thawed.take_if(|_| gather.rank() == silent);
        Frozen(gather, thawed, false)
    });
    (spec.start_with(spec.layouts(), gathers.collect()), thaw)
}

#[test]
fn a_silent_rank_is_named_and_does_not_complete_alone_later() {
    let ctx = spec(1).start();
    for silent in [0, 1] {
        let (decode, thaw) =
            with_silent_rank(&impatient(2), impatient(2).builtin_gathers(), silent as u32);
        let send = ctx[0].send(1, 30);
        let mut receives = decode.receive(send.ticket(), 30);
        // Both ranks have their bytes, so both will vote for completion.
        ctx.sent(vec![send]);
        let voting = |rank: usize| decode[rank].status().requests[0].waits_for.contains("vote");
        eventually("both ranks have finished", || voting(0) && voting(1));
        let late = receives.remove(silent);
        let failed = failure(receives.remove(0).wait(), Cause::RankLost);
        assert!(failed.error().detail().contains(&format!("rank {silent}")), "{failed}");
        drop(thaw);
        failure(late.wait(), Cause::RankLost);
    }
}

#[test]
fn a_silent_rank_bounds_polls_and_awaits() {
    let (ctx, _thaw) = with_silent_rank(&impatient(3), ThreadGather::team(3), 2);
    let mut sends = ctx.send(1, 30);
    let awaited = sends.remove(1);
    assert_eq!(awaited.wait_timeout(Duration::ZERO), State::InProgress);
    let report = ctx[0].check_context_transfer_status(Wait::ALL);
    assert_eq!((report.completed.len(), report.failed[0].1.cause()), (0, Cause::RankLost));
    failure(pollster::block_on(awaited.into_future()), Cause::RankLost);
    let prepared = ctx[0].prepare_context_requests(&[2], MOMENT);
    assert_eq!(prepared.unwrap_err().cause(), Cause::RankLost);
}

#[test]
fn ranks_in_different_polls_are_told_so() {
    for team in both(spec(2)) {
        let sends = team.send(1, 30);
        team.each_with(sends, |rank, send| {
            match rank.index {
                0 => rank.check_context_transfer_status(Wait::NONE),
                _ => rank.check_gen_transfer_status(Wait::NONE),
            };
            let failed = failure(send.wait(), Cause::RankLost);
            assert!(failed.error().detail().contains("out of step"), "{failed}");
        });
        team.check();
    }
}

#[test]
fn a_rank_that_shuts_down_during_a_round_leaves_after_it() {
    let spec = spec(2).with(|config| config.agreement_timeout = 2 * PATIENCE);
    let ((entered, in_round), (resume, resumed)) = (mpsc::channel(), mpsc::channel());
    let mut gathers = ThreadGather::team(2);
    gathers[1].on_call = Box::new(move |call| {
        if call == 1 {
            entered.send(()).unwrap();
            resumed.recv().unwrap()
        }
    });
    let ctx = spec.start_with(spec.layouts(), gathers);
    let (sends, start) = (ctx.send(1, 30), Instant::now());
    std::thread::scope(|scope| {
        let waits =
            scope.spawn(|| ctx.each_with(sends, |_, it| it.wait().unwrap_err().error().cause()));
        in_round.recv().unwrap();
        let shuts_down = scope.spawn(|| ctx[1].shutdown());
        eventually("the rank has stopped", || ctx[1].status().stopped.is_some());
        std::thread::sleep(MOMENT);
        assert!(!shuts_down.is_finished(), "shutdown returned during the engine's all-gather");
        resume.send(()).unwrap();
        shuts_down.join().unwrap().unwrap();
        assert_eq!(waits.join().unwrap(), [Cause::RankLost, Cause::ShutDown]);
    });
    assert!(start.elapsed() < PATIENCE / 2);
}

#[test]
fn dp_groups_do_not_depend_on_each_other() {
    let ctx = spec(1).start();
    let [mut broken, sound] = [(); 2].map(|()| spec(1).shape(1, 2).start());
    drop(broken.0.pop());
    failure(broken[0].receive(&ctx[0].ticket(1), 30).wait(), Cause::RankLost);
    transfer(&ctx, &sound, 2, 30);
}

#[test]
fn a_new_team_takes_over_the_pools_of_a_broken_one() {
    let (ctx, broken) = (spec(1).start(), spec(2).start());
    broken[1].shutdown().unwrap();
    failure(broken[0].receive(&ctx[0].ticket(1), 30).wait(), Cause::RankLost);
    let decode = Team(broken.each_with(ThreadGather::team(2), |rank, gather| {
        rank.shutdown().unwrap();
        Rank::new(rank.index, Transceiver::in_team(rank.pool(), spec(2).config, gather).unwrap())
    }));
    transfer(&ctx, &decode, 2, 30);
}
