//! A rank that runs out of descriptors or memory says `busy`, and serves again when it has some.

use std::fs::File;

use rustix::process::{Resource, Rlimit, setrlimit};

use crate::rig::*;

on_tcp_and_shm!(a_gen_without_memory_is_busy_and_recovers);

/// Takes every descriptor that this process may still open.
fn exhaust() -> Vec<File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(128), maximum: Some(128) }).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// A ctx in a process of its own, which has sent requests 0 to 2 and starves on cue.
fn remote_ctx() -> (Process, String) {
    let mut process = Process::start(|line| {
        let ctx = small(Backend::Tcp).start();
        let _sends = [0, 1, 2].map(|id| ctx[0].send(id, FEW));
        line.say(ctx[0].address());
        let mut taken = Vec::new();
        loop {
            match line.hear().as_str() {
                "starve" => taken.extend(exhaust()),
                _ => taken.clear(),
            }
            line.say(closed(&ctx[0], Cause::Busy));
        }
    });
    let address = process.line.hear();
    (process, address)
}

#[test]
fn a_ctx_without_descriptors_refuses_at_once_and_recovers() {
    let ((mut ctx, address), decode) = (remote_ctx(), small(Backend::Tcp).start());
    ctx.line.say("starve");
    ctx.line.hear();
    for id in 10..30 {
        let receive = decode[0].receive(&Ticket::new(&address, id), FEW);
        assert_error(&receive_error(&decode[0], receive), Cause::Busy, "Too many open files");
    }
    ctx.line.say("feed");
    assert_ne!(ctx.line.hear(), "0");
    decode.received(decode.receive(&Ticket::new(&address, 0), FEW));
    decode.check();
}

#[test]
fn an_idle_link_gives_its_descriptor_up() {
    let (mut ctx, address) = remote_ctx();
    let [idle, newcomer] = [(); 2].map(|()| small(Backend::Tcp).start());
    idle.received(idle.receive(&Ticket::new(&address, 0), FEW));
    ctx.line.say("starve");
    ctx.line.hear();
    eventually("the newcomer gets in", || Mock::welcomed(&address).is_ok());
    eventually("the idle link closes", || idle[0].metrics().links == 0);
    ctx.line.say("feed");
    ctx.line.hear();
    newcomer.received(newcomer.receive(&Ticket::new(&address, 1), FEW));
    newcomer.check();
}

#[test]
fn a_gen_without_descriptors_is_busy_and_recovers() {
    alone(|| {
        let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
        let taken = exhaust();
        let receive = decode[0].receive(&ctx[0].ticket(1), FEW);
        assert_error(&receive_error(&decode[0], receive), Cause::Busy, "Too many open files");
        let started = Transceiver::new(decode[0].pool(), small(Backend::Tcp).config);
        assert_error(&started.unwrap_err(), Cause::Busy, "Too many open files");
        drop(taken);
        transfer(&ctx, &decode, 2, FEW);
    });
}

/// Receives one new request after another, until the shortage has passed.
fn retry(ctx: &Team, decode: &Team) {
    let mut ids = 10..;
    eventually("a receive completes", || {
        let id = ids.next().unwrap();
        let send = ctx[0].send(id, FEW);
        let received = decode[0].receive(send.ticket(), FEW).wait();
        received.map_err(|failed| assert_eq!(failed.error().cause(), Cause::Busy)).is_ok()
    });
}

fn impatient(backend: Backend) -> Team {
    small(backend).with(|config| config.peer_timeout = 2 * SILENCE).start()
}

#[test]
fn an_idle_link_gives_way_to_a_pool_that_cannot_be_opened() {
    alone(|| {
        let [old, new, decode] = [(); 3].map(|()| impatient(Backend::Shm));
        transfer(&old, &decode, 1, FEW);
        let mut taken = exhaust();
        // Enough for both ends of the socket, and none for ctx's pool.
        taken.truncate(taken.len() - 2);
        retry(&new, &decode);
        eventually("the idle link closes", || old[0].metrics().links == 0);
    });
}

/// Limits this process's address space to so many bytes more than it has.
fn limit_address_space(more: u64) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
    let bytes = (pages * rustix::param::page_size() as u64).saturating_add(more);
    setrlimit(Resource::As, Rlimit { current: Some(bytes), maximum: None }).unwrap();
}

/// Over `shm` gen cannot map ctx's pool, and over `tcp` it gets no staging memory.
fn a_gen_without_memory_is_busy_and_recovers(backend: Backend) {
    alone(|| {
        let [ctx, decode] = [(); 2].map(|()| impatient(backend));
        // A mapping reserves a huge page more than its size.
        limit_address_space(1 << 20);
        let receive = decode[0].receive(&ctx[0].ticket(1), FEW);
        assert_error(&receive_error(&decode[0], receive), Cause::Busy, "Cannot allocate memory");
        limit_address_space(1 << 40);
        retry(&ctx, &decode);
    });
}
