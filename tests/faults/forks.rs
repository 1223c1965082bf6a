//! A forked child that never uses kvferry holds none of its sockets.

use std::io::Read;

use crate::rig::*;

/// A child that does nothing until this is dropped, or its parent's own parent closes their line.
struct Forked(libc::pid_t);

impl Forked {
    fn new() -> Self {
        let (mut reader, writer) = std::io::pipe().unwrap();
        // SAFETY: the child makes only system calls, and never returns.
        let child = unsafe { libc::fork() };
        drop(writer);
        if child == 0 {
            let mut line = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
            // SAFETY: `line` is one valid entry.
            unsafe {
                libc::poll(&mut line, 1, 2 * PATIENCE.as_millis() as i32);
                libc::_exit(0);
            }
        }
        // The pipe ends once the child has run.
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
        Self(child)
    }
}

impl Drop for Forked {
    fn drop(&mut self) {
        // SAFETY: the child has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }
}

fn sockets(process: impl std::fmt::Display) -> usize {
    let entries = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = entries.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn a_child_has_no_listener_link_or_team_socket() {
    alone(|| {
        let (before, config) = (sockets("self"), Config::default());
        let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
        transfer(&ctx, &decode, 1, FEW);
        let rendezvous = Rendezvous::bind("127.0.0.1:0", &config).unwrap();
        let address = rendezvous.address().to_string();
        let other = std::thread::spawn(move || TcpAllGather::join(&address, 1, 2, &config));
        let _team = (rendezvous.accept(2).unwrap(), other.join().unwrap().unwrap());
        let child = Forked::new();
        assert_eq!([sockets("self"), sockets(child.0)], [before + 6, before]);
        transfer(&ctx, &decode, 2, FEW);
    });
}

#[test]
fn a_child_neither_hides_its_parents_death_nor_keeps_its_port() {
    let spec = small(Backend::Tcp).with(|config| config.peer_timeout = NEVER);
    let mut ctx = Process::start(|line| {
        let ctx = spec.clone().with(|config| config.listen = vacant_address()).start();
        line.say(ctx[0].address());
        eventually("the ask arrives", || ctx[0].metrics().unclaimed == 1);
        let _child = Forked::new();
        line.say("forked");
        line.hear();
    });
    let (address, decode) = (ctx.line.hear(), spec.start());
    let receive = decode[0].receive(&Ticket::new(&address, 1), FEW);
    assert_eq!(ctx.line.hear(), "forked");
    ctx.signal(libc::SIGKILL);
    assert_eq!(receive_error(&decode[0], receive).cause(), Cause::PeerLost);
    await_vacancy(&address);
    transfer(&spec.with(|config| config.listen = address).start(), &decode, 2, FEW);
}

#[test]
fn a_child_is_refused_by_its_parents_transceiver_and_may_shut_it_down() {
    alone(|| {
        let (ctx, decode) = (small(Backend::Tcp).start(), small(Backend::Tcp).start());
        let (blocks, ticket) = (ctx[0].prefill(1, FEW), ctx[0].ticket(1));
        // The drivers go to sleep, and so hold no lock at the fork.
        std::thread::sleep(SILENCE);
        // SAFETY: the C library's allocator stays usable in the child, which never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let send = ctx[0].respond_and_send_async(SendRequest::new(1, blocks));
            let refused = send.is_err_and(|it| it.error().detail().contains("fork"));
            let right = refused && decode[0].hold(ticket).is_err() && ctx[0].shutdown().is_ok();
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(i32::from(!right)) };
        }
        let mut status = -1;
        // SAFETY: `status` is valid for a write.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        complete(
            &ctx,
            &decode,
            vec![ctx[0].respond_and_send_async(SendRequest::new(1, blocks)).unwrap()],
            decode.receive(&ticket, FEW),
        );
    });
}
