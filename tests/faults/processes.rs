//! A peer in another process is killed or stopped while bytes move.

use libc::{SIGCONT, SIGKILL, SIGSTOP};

use crate::rig::*;

on_tcp_and_shm!(
    gen_outlives_a_killed_ctx,
    gen_outlives_a_stopped_ctx,
    ctx_outlives_a_killed_gen,
    ctx_outlives_a_stopped_gen,
);

mod ucx {
    macro_rules! needing_ucx {
        ($($test:ident),*) => {
            $(#[test] #[ignore = "needs UCX"] fn $test() { super::$test(kvferry::Backend::Ucx) })*
        };
    }
    needing_ucx!(
        gen_outlives_a_killed_ctx,
        gen_outlives_a_stopped_ctx,
        ctx_outlives_a_killed_gen,
        ctx_outlives_a_stopped_gen
    );
}

/// A kill needs no heartbeat to be noticed.
fn survivor(backend: Backend, signal: i32) -> Team {
    let timeout = if signal == SIGKILL { NEVER } else { SILENCE };
    large(backend).with(|config| config.peer_timeout = timeout).start()
}

/// This process's descriptors, and its mappings of pools.
fn resources() -> (usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("/memfd:kvferry").count())
}

#[track_caller]
fn await_release(rank: &Rank, before: (usize, usize)) {
    eventually("all of the peer is gone", || rank.metrics().links == 0 && resources() == before);
}

/// Offers all but the last token, so that the request cannot complete before the signal.
fn send_nearly_all(ctx: &Rank) -> Streaming {
    let mut stream = ctx.respond_and_stream(SendRequest::new(1, ctx.prefill(1, MANY))).unwrap();
    stream.mark_ready(0..2, MANY - 1, None);
    stream
}

/// Returns as soon as the first bytes have landed.
fn begin_to_receive(decode: &Rank, ticket: &str) -> Receiving {
    let lease = decode.lease(0, MANY);
    let block = u64::from(lease.tables()[0][0].unwrap());
    let offset = block * decode.pool().layout().buffers()[0].block_stride;
    let first = decode.pool().regions()[0].address().wrapping_add(offset as usize).cast::<u64>();
    let request = ReceiveRequest::new(ticket.parse().unwrap(), lease);
    let receive = decode.request_and_receive_async(request).unwrap();
    // SAFETY: the word is aligned and inside the pool, and a torn value does no harm.
    eventually("bytes land", || unsafe { first.read_volatile() } != u64::from_ne_bytes([BLANK; 8]));
    receive
}

fn play_ctx(backend: Backend, storage: Storage, line: &mut Line) {
    let address = line.hear();
    let ctx = large(backend).storage(storage).with(|config| config.listen = address).start();
    if line.hear() == "stream" {
        let stream = send_nearly_all(&ctx[0]);
        line.say(stream.ticket());
        eventually("the send fails", || stream.state() == State::TransError);
    }
    let sends = ctx.send(2, FEW);
    line.say(sends[0].ticket());
    ctx.sent(sends);
    line.hear();
}

fn gen_outlives(backend: Backend, storage: Storage, signal: i32) {
    let start = |address: &str, task| {
        let mut ctx = Process::start(|line| play_ctx(backend, storage, line));
        ctx.line.say(address);
        ctx.line.say(task);
        ctx
    };
    // The child must turn off before any rank starts.
    let address = vacant_address();
    let mut ctx = start(&address, "stream");
    let decode = survivor(backend, signal);
    let before = resources();
    let receive = begin_to_receive(&decode[0], &ctx.line.hear());
    assert_eq!(resources().1 > before.1, (backend, storage) == (Backend::Shm, Storage::Host));
    ctx.signal(signal);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::PeerLost);
    await_release(&decode[0], before);
    if signal == SIGKILL {
        drop(ctx);
        ctx = start(&address, "send");
    } else {
        ctx.signal(SIGCONT);
    }
    decode.received(decode.receive(&ctx.line.hear().parse().unwrap(), FEW));
    decode.check();
    ctx.line.say("checked");
    ctx.join();
}

fn gen_outlives_a_killed_ctx(backend: Backend) {
    alone(|| gen_outlives(backend, Storage::Host, SIGKILL));
}

fn gen_outlives_a_stopped_ctx(backend: Backend) {
    alone(|| gen_outlives(backend, Storage::Host, SIGSTOP));
}

#[test]
fn gen_outlives_a_killed_ctx_whose_own_memory_it_reads() {
    alone(|| gen_outlives(Backend::Shm, Storage::Engine, SIGKILL));
}

#[test]
fn gen_outlives_a_stopped_ctx_whose_own_memory_it_reads() {
    alone(|| gen_outlives(Backend::Shm, Storage::Engine, SIGSTOP));
}

fn play_gen(backend: Backend, signal: i32, line: &mut Line) {
    let decode = large(backend).start();
    if line.hear() == "stream" {
        let receive = begin_to_receive(&decode[0], &line.hear());
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(signal) };
        assert_eq!(receive_error(&decode[0], receive).cause(), Cause::PeerLost);
    }
    decode.received(decode.receive(&line.hear().parse().unwrap(), FEW));
    decode.check();
}

fn ctx_outlives(backend: Backend, signal: i32) {
    let start = |task| {
        let mut decode = Process::start(|line| play_gen(backend, signal, line));
        decode.line.say(task);
        decode
    };
    let mut decode = start("stream");
    let ctx = survivor(backend, signal);
    let before = resources();
    let stream = send_nearly_all(&ctx[0]);
    decode.line.say(stream.ticket());
    eventually("the send fails", || stream.state() == State::TransError);
    assert_eq!(send_error(stream.cancel()).cause(), Cause::PeerLost);
    drop(ctx[0].prefill(99, MANY));
    await_release(&ctx[0], before);
    if signal == SIGKILL {
        decode = start("receive");
    } else {
        decode.signal(SIGCONT);
    }
    let sends = ctx.send(2, FEW);
    decode.line.say(sends[0].ticket());
    ctx.sent(sends);
    ctx.check();
    decode.join();
}

fn ctx_outlives_a_killed_gen(backend: Backend) {
    alone(|| ctx_outlives(backend, SIGKILL));
}

fn ctx_outlives_a_stopped_gen(backend: Backend) {
    alone(|| ctx_outlives(backend, SIGSTOP));
}

#[test]
fn a_rank_that_was_paused_does_not_blame_its_peer() {
    let spec = small(Backend::Tcp).with(|config| config.peer_timeout = SILENCE);
    let mut both = Process::start(|line| {
        let (ctx, decode) = (spec.start(), spec.start());
        let receives = decode.receive(&ctx[0].ticket(1), FEW);
        eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
        line.say("linked");
        line.hear();
        complete(&ctx, &decode, ctx.send(1, FEW), receives);
    });
    both.line.hear();
    both.signal(SIGSTOP);
    std::thread::sleep(SILENCE * 3 / 2);
    both.signal(SIGCONT);
    both.line.say("go on");
    both.join();
}
