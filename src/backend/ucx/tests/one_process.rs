//! Both ends of a link on one thread.

use std::time::Duration;

use super::rig::*;
use crate::backend::ucx::engine::Engine;
use crate::backend::{Carrier, Chores, Path};
use crate::{Cause, Side};

on_each_transport!(
    names_its_transport,
    moves_any_runs_into_any_runs,
    lands_nothing_until_accepted,
    sleeps_while_idle,
    ends_every_job_wherever_it_is_severed,
    survives_a_cut_while_connecting,
    survives_first_words_to_a_peer_that_has_gone,
    outlives_a_link_that_sent_the_same_memory,
    drops_in_any_order,
    proves_its_path,
);

const MOMENT: Duration = Duration::from_millis(100);

fn names_its_transport(transport: UcxTransport) {
    let expected: &[&str] = match transport {
        UcxTransport::SharedMemory => &["sysv/memory", "posix/memory"],
        UcxTransport::Tcp => &["tcp/lo"],
    };
    for end in UcxRig::new(transport).link() {
        let name = end.carrier.describe();
        assert!(expected.contains(&name.as_str()), "{name}");
    }
}

fn moves_any_runs_into_any_runs(transport: UcxTransport) {
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    let mut job = 0;
    for bytes in [1, 100, 8256, 256 << 10, (3 << 20) + 5] {
        for (sent, taken) in
            [(bytes, bytes), (256, bytes), (bytes, 256), (4096, 1000), (70_000, 77)]
        {
            let (mut from, mut into) = (pattern(bytes), vec![UNTOUCHED; bytes + 2]);
            // Backwards, so that neighbouring runs are not neighbours in memory.
            let mut source = runs(&mut from, sent);
            source.runs.reverse();
            source.runs.push((0, 0));
            rig.ferry(&mut ends, job, source, runs(&mut into[1..=bytes], taken));
            let expected = from.chunks(sent).rev().collect::<Vec<_>>().concat();
            assert!(into[1..=bytes] == expected, "{bytes} bytes, runs of {sent} and {taken}");
            assert_eq!([into[0], into[bytes + 1]], [UNTOUCHED; 2]);
            job += 1;
        }
    }
}

fn lands_nothing_until_accepted(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(3000), vec![UNTOUCHED; 1000]);
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    for (job, chunk) in (0..).zip(from.chunks_mut(1000)) {
        ends[0].send(job, runs(chunk, 1000));
    }
    rig.until(&mut ends, |ends| ends[1].arrived().len() == 3);
    rig.linger(&mut ends, MOMENT);
    assert_eq!(ends[0].events, []);

    ends[1].accept(2, runs(&mut into, 1000));
    ends[1].carrier.discard(label(0));
    rig.until(&mut ends, |ends| {
        ends[0].ended(0).is_some() && ends.iter().all(|end| end.ended(2).is_some())
    });
    assert!(into == from[2000..]);
    assert_eq!(ends[0].ended(1), None);
}

fn sleeps_while_idle(transport: UcxTransport) {
    let mut waiting = pattern(1000);
    let mut rig = UcxRig::new(transport);
    let _unjoined = rig.half(Side::Ctx);
    let mut ends = Vec::from(rig.link());
    ends.extend(rig.link());
    rig.assert_works(&mut ends, 0);
    ends[0].send(1, runs(&mut waiting, 1000));
    ends[2].carrier.sever();
    rig.linger(&mut ends, 3 * MOMENT);
    let turns = rig.linger(&mut ends, 5 * MOMENT);
    assert!(turns < 100, "{turns} turns with nothing to do");
    rig.assert_works(&mut ends, 2);
}

/// Cuts one end after each number of turns, from before the connection to after the last byte.
fn ends_every_job_wherever_it_is_severed(transport: UcxTransport) {
    const CHUNK: usize = 4 << 20;
    let mut from = pattern(3 * CHUNK);
    let mut into = vec![UNTOUCHED; 2 * CHUNK];
    let mut rig = UcxRig::new(transport);
    let mut cancelled = 0;
    for turns in [0, 1, 2, 3, 4, 5, 6, 8, 11, 15, 20, 30, 50, 200] {
        for cut in [0, 1] {
            let mut ends = rig.link();
            for ((job, chunk), run) in (0..).zip(from.chunks_mut(CHUNK)).zip([CHUNK, 4096, CHUNK]) {
                ends[0].send(job, runs(chunk, run));
            }
            let mut jobs = [3, 0];
            for _ in 0..turns {
                rig.turn(&mut ends);
                if jobs[1] == 0 && ends[1].arrived().len() == 3 {
                    ends[1].accept(0, runs(&mut into[..CHUNK], CHUNK));
                    ends[1].accept(1, runs(&mut into[CHUNK..], 4096));
                    jobs[1] = 2;
                }
            }
            for side in [cut, 1 - cut] {
                ends[side].carrier.sever();
                rig.until(&mut ends, |ends| (0..jobs[side]).all(|j| ends[side].ended(j).is_some()));
                assert_eq!(ends[side].broken(), Some(Cause::PeerLost));
                if side == 1 {
                    into.fill(UNTOUCHED);
                }
                for _ in 0..50 {
                    rig.turn(&mut ends);
                }
            }
            assert!(into == vec![UNTOUCHED; 2 * CHUNK], "late bytes after {turns} turns");
            cancelled += usize::from(matches!(ends[1].ended(1), Some(Err(_))));

            ends[0].send(9, runs(&mut from, CHUNK));
            rig.until(&mut ends, |ends| ends[0].ended(9) == Some(Err(Cause::PeerLost)));
        }
    }
    assert!(cancelled > 0, "no receive was caught in flight");
}

/// UCX's own handshake has few steps, so the two ends take them in random orders.
fn survives_a_cut_while_connecting(transport: UcxTransport) {
    let mut from = pattern(1000);
    let mut rig = UcxRig::new(transport);
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [first, second] = [Side::Ctx, Side::Gen].map(|side| rig.half(side));
        let workers = [&first, &second].map(|half| half.worker.clone().unwrap());
        let mut stir = || {
            for _ in 0..random.usize(..6) {
                workers[random.usize(..2)].with(Engine::progress);
                std::thread::sleep(Duration::from_micros(50));
            }
        };
        let sender = RigEnd::join(first, &second.connect_info().unwrap());
        stir();
        let receiver = RigEnd::join(second, &sender.connect_info);
        let mut ends = [sender, receiver];
        stir();
        ends[0].send(0, runs(&mut from, 1000));
        if seed % 10 == 0 {
            rig.assert_works(&mut ends, 1);
        }
        stir();
        ends[seed as usize % 2].carrier.sever();
        // UCX 1.13 fails an assertion if its handshake goes on over a socket that has been reset.
        if transport == UcxTransport::SharedMemory || rig.ucx.context.is_modern() {
            stir();
        }
        ends[1 - seed as usize % 2].carrier.sever();
        rig.until(&mut ends, |ends| ends[0].ended(0).is_some());
    }
}

/// UCX maps a peer's shared memory only when it first writes there.
fn survives_first_words_to_a_peer_that_has_gone(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(1 << 20), vec![UNTOUCHED; 1 << 20]);
    let mut rig = UcxRig::new(transport);
    for survivor in [0, 1] {
        let mut ends = rig.link();
        if survivor == 0 {
            rig.linger(&mut ends, MOMENT);
            ends[1].carrier.sever();
            rig.linger(&mut ends, MOMENT);
            ends[0].send(0, runs(&mut from, 4096));
        } else {
            ends[0].send(0, runs(&mut from, 4096));
            rig.until(&mut ends, |ends| ends[1].arrived().len() == 1);
            ends[0].carrier.sever();
            rig.until(&mut ends[..1], |ends| ends[0].ended(0).is_some());
            ends[1].accept(0, runs(&mut into, 4096));
        }
        rig.linger(&mut ends, MOMENT);
        ends[survivor].carrier.sever();
        rig.until(&mut ends, |ends| ends[survivor].ended(0).is_some());
        assert_eq!(ends[survivor].ended(0), Some(Err(Cause::PeerLost)));
    }
}

/// With a cache of registrations, the last user of one calls back into every worker whose
/// send of that memory has failed, even a destroyed one.
fn outlives_a_link_that_sent_the_same_memory(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(1 << 20), vec![UNTOUCHED; 1 << 20]);
    let mut rig = UcxRig::new(transport);
    let (mut lasting, mut lost) = (rig.link(), rig.link());
    for ends in [&mut lasting, &mut lost] {
        rig.assert_works(ends, 1);
        ends[0].send(0, runs(&mut from, 1 << 20));
        rig.until(ends, |ends| ends[1].arrived().len() == 2);
    }
    lost[0].carrier.sever();
    rig.until(&mut lost, |ends| ends[0].ended(0).is_some());
    drop(lost);
    lasting[1].accept(0, runs(&mut into, 1 << 20));
    rig.until(&mut lasting, |ends| ends.iter().all(|end| end.ended(0).is_some()));
    assert_eq!([lasting[0].ended(0), lasting[1].ended(0)], [Some(Ok(())); 2]);
    assert!(from == into);
}

fn drops_in_any_order(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(16 << 20), vec![UNTOUCHED; 16 << 20]);
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut rig = UcxRig::new(transport);
        let context = std::sync::Arc::downgrade(&rig.ucx.context);
        let mut ends = rig.link();
        ends[0].send(0, runs(&mut from, 1 << 20));
        ends[0].send(1, runs(&mut from, 16 << 20));
        rig.until(&mut ends, |ends| ends[1].arrived().len() == 2);
        ends[1].accept(0, runs(&mut into, 1 << 20));
        rig.turn(&mut ends);
        let [sender, receiver] = ends;
        let mut parts: [Option<Box<dyn std::any::Any>>; 3] =
            [Some(Box::new(rig)), Some(Box::new(sender)), Some(Box::new(receiver))];
        order.into_iter().for_each(|part| parts[part] = None);
        assert_eq!(context.strong_count(), 0, "leaked in the order {order:?}");
    }
}

fn proves_its_path(transport: UcxTransport) {
    let (mut rig, chores) = (UcxRig::new(transport), Chores::default());
    let mut prove = |ctx_sends: bool| {
        let mut ends = rig.link();
        let mut proof = ends[1].path().prove(&chores);
        if ctx_sends {
            drop(ends[0].path().prove(&chores));
            rig.until(&mut ends, |ends| ends[1].carrier.mailbox.open().proof.is_some());
        } else {
            let mut tick = |peer_answers| ends[1].path().tick(peer_answers).is_ok();
            assert_eq!(
                [false, true, true, true, true].map(&mut tick),
                [true, true, true, true, false]
            );
        }
        assert!(ends.iter().all(|end| end.events.is_empty()));
        pollster::block_on(&mut proof).map_err(|why| why.cause())
    };
    assert_eq!([true, false, true].map(&mut prove), [Ok(()), Err(Cause::Unreachable), Ok(())]);
}

/// If gen took another link's endpoint, closing either would break the other.
#[test]
#[ignore = "needs UCX"]
fn shared_workers_pair_the_right_endpoints_after_lost_set_ups() {
    let mut rig = UcxRig::new(UcxTransport::Tcp);
    // TCP stands in for RDMA, in the releases that are used with it.
    std::sync::Arc::get_mut(&mut rig.ucx).unwrap().shares_workers = rig.ucx.context.is_modern();
    for lost in 1..4 {
        for _ in 0..lost {
            let never_joined = rig.half(Side::Gen);
            let mut ends =
                [RigEnd::join(rig.half(Side::Ctx), &never_joined.connect_info().unwrap())];
            rig.linger(&mut ends, MOMENT / 10);
        }
        let (mut earlier, mut later) = (rig.link(), rig.link());
        rig.assert_works(&mut earlier, 0);
        rig.assert_works(&mut later, 0);
        drop(earlier);
        rig.linger(&mut later, MOMENT);
        rig.assert_works(&mut later, 1);
        assert_eq!(later.each_ref().map(RigEnd::broken), [None; 2]);
    }
}

#[test]
#[ignore = "needs UCX"]
fn a_path_stalls_only_if_its_peer_answers_elsewhere_and_not_there() {
    let mut rig = UcxRig::new(UcxTransport::Tcp);
    let mut ends = rig.link();
    drop(ends[0].path().prove(&Chores::default()));
    for _ in 0..8 {
        assert_eq!(ends[0].path().tick(true), Ok(()));
        rig.until(&mut ends, |ends| ends[0].carrier.mailbox.open().heard);
    }
    // Without turns, no ping is answered.
    assert!((0..9).all(|_| ends[0].path().tick(false).is_ok()));
    let verdicts = [(); 3].map(|()| ends[0].path().tick(true).map_err(|why| why.cause()));
    assert_eq!(verdicts, [Ok(()), Ok(()), Err(Cause::PeerLost)]);
}
