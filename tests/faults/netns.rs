//! Tests that need root: for a namespace of their own, or to become another user.

use crate::rig::*;

#[test]
#[ignore = "needs root"]
fn a_secret_or_an_opt_out_allows_any_address() {
    // The namespace has no device but a loopback that is down, so nothing can reach the socket.
    let role = |_: &mut Line| {
        let open = small(Backend::Tcp).with(|config| {
            (config.listen, config.advertise) = ("0.0.0.0:7000".into(), Some("ctx0".into()));
        });
        let choices: [fn(&mut Config); 2] =
            [|config| config.secret = secret("a"), |config| config.allow_unauthenticated = true];
        for choice in choices {
            assert_eq!(open.clone().with(choice).start()[0].address(), "ctx0:7000");
        }
    };
    Process::start_under(&["unshare", "--net"], role).join();
}

#[test]
#[ignore = "needs root"]
fn another_user_cannot_map_the_pool() {
    let both = || small(Backend::Shm).with(|config| config.backends.push(Backend::Tcp));
    let become_user = |user| {
        // SAFETY: none of these takes a pointer. The last makes it a process like any of the user's.
        let results = unsafe {
            [libc::setgid(user), libc::setuid(user), libc::prctl(libc::PR_SET_DUMPABLE, 1)]
        };
        assert_eq!(results, [0; 3]);
    };
    let role = |line: &mut Line| {
        become_user(line.hear().parse().unwrap());
        let (rank, ticket) = (both().start(), line.hear());
        if let Ok(ticket) = ticket.parse() {
            line.say(rank.received(rank.receive(&ticket, FEW))[0].shipments()[0].backend);
        } else {
            let sends = rank.send(1, FEW);
            line.say(sends[0].ticket());
            rank.sent(sends);
        }
        rank.check();
        line.hear();
    };
    for (user, backend) in [(60_001, "shm"), (60_002, "tcp")] {
        let (mut ctx, mut decode) = (Process::start(role), Process::start(role));
        ctx.line.say("60001\nsend");
        decode.line.say(format_args!("{user}\n{}", ctx.line.hear()));
        assert_eq!(decode.line.hear(), backend);
        for mut process in [ctx, decode] {
            process.line.say("done");
            process.join();
        }
    }
}

#[test]
#[ignore = "needs root"]
fn deadlines_hold_between_clocks_that_are_days_apart() {
    let role = |line: &mut Line| {
        let rank = small(Backend::Tcp).start();
        let sends = rank.send(1, FEW);
        line.say(sends[0].ticket());
        rank.sent(sends);
        rank.received(rank.receive(&line.hear().parse().unwrap(), FEW));
        rank.check();
    };
    let mut ahead = Process::start_under(&["unshare", "--time", "--monotonic", "1000000"], role);
    let rank = small(Backend::Tcp).start();
    rank.received(rank.receive(&ahead.line.hear().parse().unwrap(), FEW));
    let sends = rank.send(2, FEW);
    ahead.line.say(sends[0].ticket());
    rank.sent(sends);
    rank.check();
    ahead.join();
}
