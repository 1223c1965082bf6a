//! A rank that runs out of descriptors says `busy`, and serves again when it has some.

use std::fs::File;

use crate::rig::*;

/// Takes every descriptor that this process may still open.
fn exhaust() -> Vec<File> {
    let limit = libc::rlimit { rlim_cur: 128, rlim_max: 128 };
    // SAFETY: it only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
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
