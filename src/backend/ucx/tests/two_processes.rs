//! A peer in another process, which is killed or stopped in the middle of a chunk.
//!
//! Each test runs itself again as the peer, and swaps connect info over its standard input.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use super::rig::*;
use crate::backend::Carrier;
use crate::{Cause, Side};

on_each_transport!(
    delivers_every_byte,
    outlives_a_killed_sender,
    outlives_a_stopped_sender,
    outlives_a_killed_receiver,
    outlives_a_stopped_receiver,
);

const PEER_VARIABLE: &str = "KVFERRY_TEST_UCX_PEER";
/// More than any queue or socket buffer between the two holds.
const BYTES: usize = 64 << 20;

struct PeerProcess(Child);

impl PeerProcess {
    /// Starts the peer and joins it. In the peer, this plays the other side and never returns.
    fn meet(rig: &mut UcxRig, side: Side) -> (Self, [RigEnd; 1]) {
        if std::env::var_os(PEER_VARIABLE).is_some() {
            let line = std::io::stdin().as_fd().try_clone_to_owned().unwrap();
            let ends = join(rig, crate::backend::ucx::other(side), line.into());
            if side == Side::Gen {
                play_sender(rig, ends)
            } else {
                play_receiver(rig, ends)
            }
            std::process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = rerun(&this_test())
            .env(PEER_VARIABLE, "1")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        (Self(child.unwrap()), join(rig, side, ours))
    }

    fn signal(&self, signal: i32) {
        let id = self.0.id();
        // SAFETY: the child has not been reaped, so the id is its own, and `WNOWAIT` keeps it so.
        unsafe {
            assert_eq!(libc::kill(id as i32, signal), 0);
            if signal != libc::SIGCONT {
                let changes = libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT;
                assert_eq!(libc::waitid(libc::P_PID, id, &mut std::mem::zeroed(), changes), 0);
            }
        }
    }
}

impl Drop for PeerProcess {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

fn join(rig: &UcxRig, side: Side, mut line: UnixStream) -> [RigEnd; 1] {
    line.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut swap = |ours: &[u8]| {
        line.write_all(&[&ours.len().to_le_bytes(), ours].concat()).unwrap();
        let mut length = [0; size_of::<usize>()];
        line.read_exact(&mut length).unwrap();
        let mut theirs = vec![0; usize::from_le_bytes(length)];
        line.read_exact(&mut theirs).unwrap();
        theirs
    };
    let half = rig.half(side);
    let proposed = swap(&half.connect_info().unwrap());
    let end = if side == Side::Ctx {
        let end = RigEnd::join(half, &proposed);
        swap(&end.connect_info);
        end
    } else {
        RigEnd::join(half, &swap(&[]))
    };
    swap(b"joined");
    [end]
}

/// Sends a list and a single run, and stays until it is killed.
fn play_sender(rig: &mut UcxRig, mut ends: [RigEnd; 1]) {
    let from = pattern(BYTES).leak();
    ends[0].send(0, runs(from, 32 << 10));
    ends[0].send(1, runs(from, BYTES));
    rig.linger(&mut ends, PATIENCE);
}

/// Accepts the first chunk, and stops itself when some of it has landed.
fn play_receiver(rig: &mut UcxRig, mut ends: [RigEnd; 1]) {
    start_receiving(rig, &mut ends, vec![UNTOUCHED; BYTES].leak(), 0);
    // SAFETY: it has no requirements.
    unsafe { libc::raise(libc::SIGSTOP) };
    rig.linger(&mut ends, PATIENCE);
}

fn start_receiving(rig: &mut UcxRig, ends: &mut [RigEnd], into: &mut [u8], job: u64) {
    rig.until(ends, |ends| ends[0].arrived().len() == 2);
    let pieces = runs(into, BYTES);
    let start = pieces.runs[0].0 as *const u64;
    ends[0].accept(job, pieces);
    // SAFETY: UCX writes it only on this thread, during a turn.
    rig.until(ends, |_| unsafe { start.read_unaligned() }.to_ne_bytes() != [UNTOUCHED; 8]);
}

fn delivers_every_byte(transport: UcxTransport) {
    let mut into = [(); 2].map(|()| vec![UNTOUCHED; BYTES]);
    let mut rig = UcxRig::new(transport);
    let (_peer, mut ends) = PeerProcess::meet(&mut rig, Side::Gen);
    assert_eq!(ends[0].carrier.describe() == "tcp/lo", transport == UcxTransport::Tcp);
    rig.until(&mut ends, |ends| ends[0].arrived().len() == 2);
    ends[0].accept(0, runs(&mut into[0], BYTES));
    ends[0].accept(1, runs(&mut into[1], 4096));
    rig.until(&mut ends, |ends| (0..2).all(|job| ends[0].ended(job) == Some(Ok(()))));
    assert!(into[0] == pattern(BYTES) && into[0] == into[1]);
}

fn outlives_a_sender(transport: UcxTransport, signal: i32) {
    let mut into = vec![UNTOUCHED; BYTES];
    let mut rig = UcxRig::new(transport);
    for job in [0, 1] {
        let (peer, mut ends) = PeerProcess::meet(&mut rig, Side::Gen);
        start_receiving(&mut rig, &mut ends, &mut into, job);
        peer.signal(signal);
        let mut others = rig.link();
        rig.assert_works(&mut others, 0);

        ends[0].carrier.sever();
        rig.until(&mut ends, |ends| ends[0].ended(job).is_some());
        assert_eq!(ends[0].ended(job), Some(Err(Cause::PeerLost)));
        into.fill(UNTOUCHED);
        peer.signal(libc::SIGCONT);
        rig.linger(&mut ends, Duration::from_millis(300));
        assert!(into == vec![UNTOUCHED; BYTES], "bytes landed after the job had ended");
    }
}

fn outlives_a_killed_sender(transport: UcxTransport) {
    outlives_a_sender(transport, libc::SIGKILL);
}

fn outlives_a_stopped_sender(transport: UcxTransport) {
    outlives_a_sender(transport, libc::SIGSTOP);
}

fn outlives_a_receiver(transport: UcxTransport, signal: i32) {
    let mut from = pattern(BYTES);
    let mut rig = UcxRig::new(transport);
    for run in [BYTES, 32 << 10] {
        let (peer, mut ends) = PeerProcess::meet(&mut rig, Side::Ctx);
        ends[0].send(0, runs(&mut from, run));
        ends[0].send(1, runs(&mut from, run));
        let (deadline, state) = (Instant::now() + PATIENCE, format!("/proc/{}/stat", peer.0.id()));
        while !std::fs::read_to_string(&state).unwrap().contains(") T ") {
            assert!(Instant::now() < deadline, "the peer never stopped");
            rig.linger(&mut ends, Duration::from_millis(5));
        }
        if signal == libc::SIGKILL {
            peer.signal(signal);
        }
        rig.linger(&mut ends, Duration::from_millis(50));

        ends[0].carrier.sever();
        rig.until(&mut ends, |ends| (0..2).all(|job| ends[0].ended(job).is_some()));
        assert_eq!([0, 1].map(|job| ends[0].ended(job)), [Some(Err(Cause::PeerLost)); 2]);
        let mut others = rig.link();
        rig.assert_works(&mut others, 0);
    }
}

fn outlives_a_killed_receiver(transport: UcxTransport) {
    outlives_a_receiver(transport, libc::SIGKILL);
}

fn outlives_a_stopped_receiver(transport: UcxTransport) {
    outlives_a_receiver(transport, libc::SIGSTOP);
}
