//! Peers that join cost the peers that are already linked nothing but descriptors.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;

use crate::rig::*;

fn preferring_ucx() -> Spec {
    small(Backend::Ucx).with(|config| config.backends.push(Backend::Tcp))
}

/// A ctx that sends each request that it is told of. It starts no thread for that.
fn serve(line: &mut Line) {
    let (ctx, mut sends) = (preferring_ucx().start(), Vec::new());
    while let Ok(id) = line.hear().parse() {
        sends.retain(|send: &Sending| send.state() != State::Completed);
        sends.push(ctx[0].send(id, 1));
        line.say(sends.last().unwrap().ticket());
    }
    line.say(ctx[0].metrics().failed_setups.get(&Backend::Ucx).unwrap_or(&0));
}

fn begin(ctx: &mut Process, decode: &Team, id: u64) -> Vec<Receiving> {
    ctx.line.say(id);
    decode.receive(&ctx.line.hear().parse().unwrap(), 1)
}

fn end(decode: &Team, receives: Vec<Receiving>) -> Backend {
    let backend = decode.received(receives)[0].shipments()[0].backend;
    decode.check();
    backend
}

fn fetch(ctx: &mut Process, decode: &Team, id: u64) -> Backend {
    end(decode, begin(ctx, decode, id))
}

#[test]
#[ignore = "needs UCX"]
fn a_link_is_served_while_ucx_hangs_in_set_up() {
    // Ctx's library is a pipe, so loading it lasts for as long as this test likes.
    let pipe = std::env::temp_dir().join(format!("kvferry-ucx-{}", std::process::id()));
    let library = format!("KVFERRY_UCX_LIBRARY={}", pipe.display());
    let mut ctx = Process::start_under(&["env", &library], serve);
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let (old, newcomer) = (small(Backend::Tcp).start(), preferring_ucx().start());
    fetch(&mut ctx, &old, 0);

    let (joining, mut writer) = (begin(&mut ctx, &newcomer, 1), None);
    eventually("ctx opens its library", || {
        writer = OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(&pipe).ok();
        writer.is_some()
    });
    std::fs::remove_file(&pipe).unwrap();
    (2..10).for_each(|id| assert_eq!(fetch(&mut ctx, &old, id), Backend::Tcp));
    assert_eq!(newcomer[0].metrics().links, 0);
    drop(writer);
    assert_eq!(end(&newcomer, joining), Backend::Tcp);
}

#[test]
#[ignore = "needs UCX"]
fn ucx_gives_way_while_descriptors_are_short_and_then_returns() {
    let mut ctx = Process::start_under(&["prlimit", "--nofile=160"], serve);
    let join = |id| {
        let decode = preferring_ucx().start();
        // An idle link would give way to the next peer.
        ctx.line.say(1000 + id);
        let hold = decode[0].hold(ctx.line.hear().parse().unwrap()).unwrap();
        (fetch(&mut ctx, &decode, id), decode, hold)
    };
    let peers: Vec<_> = (0..24).map(join).collect();
    let (first, last) = (&peers[0], &peers[23]);
    assert_eq!((first.0, last.0), (Backend::Ucx, Backend::Tcp));
    let why = &last.1[0].status().links[0].why;
    assert!(why.contains("ulimit -n"), "{why}");
    assert_eq!(fetch(&mut ctx, &first.1, 100), Backend::Ucx);

    let insistent = small(Backend::Ucx).start();
    let refused = begin(&mut ctx, &insistent, 101).remove(0);
    assert_error(&receive_error(&insistent[0], refused), Cause::Busy, "ulimit -n");

    // This one begins on `tcp`, and moves by itself once the others have left.
    let patient = preferring_ucx().with(|config| config.peer_timeout = 2 * SILENCE).start();
    assert_eq!(fetch(&mut ctx, &patient, 102), Backend::Tcp);
    drop(peers);
    eventually("its link is retired", || patient[0].metrics().links == 0);
    assert_eq!(fetch(&mut ctx, &patient, 103), Backend::Ucx);
    ctx.line.say("done");
    assert_ne!(ctx.line.hear(), "0");
    ctx.join();
}
