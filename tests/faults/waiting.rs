//! Threads that wait, ranks that are idle, and the engine's code that kvferry runs meanwhile.

use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use crate::rig::*;

fn tcp() -> Spec {
    small(Backend::Tcp)
}

fn impatient_pair() -> Team {
    tcp().shape(2, 1).with(|config| config.agreement_timeout = SILENCE).start()
}

/// An engine's value that runs its code when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

#[test]
fn the_owner_of_a_pools_memory_may_call_kvferry() {
    let layout = tcp().layouts().remove(0);
    let mut memory = vec![0u8; layout.region_sizes()[0] as usize];
    let (address, bytes) = (memory.as_mut_ptr(), memory.len() as u64);
    let ((called, returned), slot) = (mpsc::channel(), Arc::new(std::sync::Mutex::new(None)));
    let holds = slot.clone();
    let owner = OnDrop(move || {
        drop::<Option<Hold>>(holds.lock().unwrap().take());
        called.send(()).unwrap();
    });
    // SAFETY: the region owns the vector, whose bytes stay where they are.
    let region = unsafe { Region::from_raw(Memory::Host, address, bytes, (memory, owner)) };
    let pool = Pool::from_regions(layout, vec![region.unwrap()]).unwrap();
    let (rank, (filled, fill)) =
        (Transceiver::new(&pool, tcp().config).unwrap(), Readiness::manual());
    *slot.lock().unwrap() = Some(rank.hold(Ticket::new(&vacant_address(), 1)).unwrap());
    let request = SendRequest::new(1, pool.allocate(FEW).unwrap());
    let stream = rank.respond_and_stream(request).unwrap();
    rank.shutdown().unwrap();
    // The quarantine now has the last reference to the pool.
    drop((stream.finish(None, Some(filled)), rank, pool));
    std::thread::spawn(|| fill.fire());
    returned.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn blocks_that_were_joined_keep_their_owner_in_a_further_stream() {
    let (ctx, owner) = (tcp().start(), Arc::new(()));
    let blocks = ctx[0].prefill(1, FEW);
    let grown = |id, first: Filled, more: &[&Filled]| {
        let mut stream = ctx[0].respond_and_stream(SendRequest::new(id, first)).unwrap();
        more.iter().for_each(|more| stream.add_blocks(more).unwrap());
        stream
    };
    let joined = |id| grown(id, blocks.clone(), &[&blocks]).cancel().wait().unwrap_err();
    let [first, added] =
        [1, 2].map(|id| joined(id).into_blocks().unwrap().with_owner(owner.clone()));
    let stream = grown(3, first, &[&added, &blocks]);
    drop(added);
    assert_eq!(Arc::strong_count(&owner), 3);
    drop((stream, blocks));
    assert_eq!(Arc::strong_count(&owner), 1);
    ctx.check();
}

/// A task that polls its rank when it is woken.
struct Polls(Arc<Team>, usize, mpsc::Sender<Report>);

impl Wake for Polls {
    fn wake(self: Arc<Self>) {
        self.2.send(self.0[self.1].check_context_transfer_status(Wait::NONE)).unwrap();
    }
}

#[test]
fn a_task_that_a_round_wakes_may_poll() {
    let (ctx, (reported, reports)) = (Arc::new(tcp().shape(2, 1).start()), mpsc::channel());
    let sends = ctx.send(1, FEW);
    for (rank, send) in sends.iter().enumerate() {
        let task = Waker::from(Arc::new(Polls(ctx.clone(), rank, reported.clone())));
        assert!(send.poll_state(&mut Context::from_waker(&task)).is_pending());
    }
    sends[0].cancel();
    for _ in &sends {
        assert_eq!(reports.recv_timeout(PATIENCE).unwrap().failed.len(), 1);
    }
}

/// A task that shuts its rank down when it is woken.
struct ShutsDown(Arc<Team>, mpsc::Sender<kvferry::Result<()>>);

impl Wake for ShutsDown {
    fn wake(self: Arc<Self>) {
        self.1.send(self.0[0].shutdown()).unwrap();
    }
}

#[test]
fn a_task_that_a_shutdown_wakes_may_shut_down_too() {
    // With a pending event, the send ends at the drain timeout, and so on the driver's thread.
    for gated in [false, true] {
        let ctx = Arc::new(tcp().with(|config| config.drain_timeout = SOON).start());
        let ((filled, _fill), (returned, results)) = (Readiness::manual(), mpsc::channel());
        let request = SendRequest::new(1, ctx[0].prefill(1, FEW));
        let request = if gated { request.after(filled) } else { request };
        let send = ctx[0].respond_and_send_async(request).unwrap();
        let task = Waker::from(Arc::new(ShutsDown(ctx.clone(), returned.clone())));
        assert!(send.poll_state(&mut Context::from_waker(&task)).is_pending());
        std::thread::spawn(move || returned.send(ctx[0].shutdown()));
        for _ in 0..2 {
            assert!(results.recv_timeout(PATIENCE).unwrap().is_ok() || gated);
        }
        assert_eq!(send.state(), State::TransError);
    }
}

#[test]
fn a_rank_may_submit_later_than_the_agreement_timeout() {
    let (ctx, decode) = (impatient_pair(), tcp().start());
    let early = ctx[0].send(1, FEW);
    drop(ctx[0].send(2, FEW));
    std::thread::sleep(2 * SILENCE);
    assert_eq!(send_error(ctx[1].send(2, FEW)).cause(), Cause::Cancelled);
    let receives = decode.receive(early.ticket(), FEW);
    complete(&ctx, &decode, vec![early, ctx[1].send(1, FEW)], receives);
}

#[test]
fn a_request_that_an_idle_rank_never_submits_ends_no_team() {
    let (ctx, decode) = (impatient_pair(), tcp().start());
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_timeout(SOON);
    let failed = ctx[0].respond_and_send_async(request).unwrap().wait().unwrap_err();
    assert_eq!(failed.error().cause(), Cause::RankLate);
    drop(failed);
    transfer(&ctx, &decode, 2, FEW);
}

#[test]
fn a_poll_that_an_idle_rank_never_makes_is_bounded() {
    let ctx = impatient_pair();
    let error = ctx[0].prepare_context_requests(&[1], Duration::ZERO).unwrap_err();
    assert_error(&error, Cause::RankLost, "rank 1 has not made");
}

#[test]
fn a_poll_does_not_count_a_request_that_its_rank_never_had() {
    let (ctx, decode) = (tcp().shape(2, 1).start(), tcp().start());
    let request = SendRequest::new(1, ctx[0].prefill(1, FEW)).with_timeout(SOON);
    let (missed, sends) = (ctx[0].respond_and_send_async(request).unwrap(), ctx.send(2, FEW));
    let reports = std::thread::scope(|scope| {
        let polls = scope.spawn(|| ctx.each(|rank| rank.check_context_transfer_status(Wait::ALL)));
        eventually("the team gives up", || missed.state() == State::TransError);
        decode.received(decode.receive(sends[0].ticket(), FEW));
        polls.join().unwrap()
    });
    assert!(reports.iter().all(|report| report.completed == [2]), "{reports:?}");
}

#[test]
fn many_threads_of_a_team_share_their_rounds() {
    let (spec, gathers) = (tcp().shape(2, 1), ThreadGather::team(2));
    let (calls, start) = (gathers[0].calls.clone(), std::time::Instant::now());
    let ctx = spec.start_with(spec.layouts(), gathers);
    let sends: Vec<_> = (0..40).flat_map(|id| ctx.send(id, 1)).collect();
    std::thread::scope(|scope| {
        let waits =
            scope.spawn(|| together(sends, |send| send.wait().unwrap_err().error().cause()));
        std::thread::sleep(5 * SOON);
        let rounds = calls.load(std::sync::atomic::Ordering::SeqCst);
        let allowed = 10 + start.elapsed().as_millis() / 20;
        (0..40).for_each(|id| assert!(ctx[1].cancel_request(Side::Ctx, id)));
        assert_eq!(waits.join().unwrap(), [Cause::Cancelled; 80]);
        assert!(u128::from(rounds) <= allowed, "{rounds} rounds");
    });
    ctx.check();
}

#[test]
fn each_waiting_thread_wakes_for_its_own_news() {
    let (ctx, decode) = (tcp().start(), tcp().start());
    let (rank, sends) = (&ctx[0], [1, 2, 3].map(|id| ctx[0].send(id, FEW)));
    let prepare = |ids: &[u64]| rank.prepare_context_requests(ids, PATIENCE);
    let poll = |n| rank.check_context_transfer_status(Wait::at_least(n).within(PATIENCE));
    std::thread::scope(|scope| {
        let prepares = [&[7, 7, 8][..], &[9], &[10]].map(|ids| scope.spawn(move || prepare(ids)));
        let [few, many] = [1, 3].map(|n| scope.spawn(move || poll(n)));
        let [asked, declined, unheard] = prepares;
        std::thread::sleep(SOON);
        sends[0].cancel();
        assert_eq!(few.join().unwrap().failed.len(), 1);
        let _receive = decode[0].receive(&rank.ticket(8), FEW);
        assert_eq!(asked.join().unwrap().unwrap().asked, [8]);
        assert!(!declined.is_finished() && !many.is_finished());
        decode[0].decline(rank.ticket(9));
        assert_eq!(declined.join().unwrap().unwrap().withdrawn, [9]);
        rank.shutdown().unwrap();
        assert_eq!(unheard.join().unwrap().unwrap_err().cause(), Cause::ShutDown);
        assert_eq!(many.join().unwrap().failed.len(), 2);
    });
}

#[test]
fn a_receive_that_is_expected_wakes_ctx_before_it_is_submitted() {
    // No heartbeat comes after the first.
    let spec = tcp().with(|config| config.peer_timeout = 100 * PATIENCE);
    let ((ctx, proxy), decode) = (proxied(&spec), spec.start());
    let ticket = ctx[0].ticket(2).to_string();
    kvferry::bindings::expect_receive(&decode[0], "no ticket");
    kvferry::bindings::expect_receive(&decode[0], &ticket);
    let (sends, receives) = begin(&ctx, &decode, 1, FEW);
    complete(&ctx, &decode, sends, receives);
    let pings = || proxy[0].seen().iter().filter(|it| matches!(it, Frame::Ping)).count();
    let before = pings();
    eventually("ctx is pinged", || {
        kvferry::bindings::expect_receive(&decode[0], &ticket);
        pings() > before
    });
}
