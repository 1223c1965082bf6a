//! Processes that die or stop.

use rustix::process::{Pid, Signal, kill_process};

use crate::run::{Running, eventually, kvferry};

/// Takes long enough for a signal to arrive first.
const TRANSFER: &str = "transfer --model llama-3-8b --tokens 2000";
const ENDLESS_BENCH: &str = "bench --tokens 16 --runs 1000000";

/// Also returns the processes of ctx rank 0, ctx rank 1 and gen rank 0.
fn start(line: &str) -> (Running, [Pid; 3]) {
    let line = format!("{line} --ctx tp2 --log info --json");
    let running = kvferry(&std::env::temp_dir(), &line);
    let pid = |seat| Pid::from_raw(running.said(&format!("{seat} is process ")).parse().unwrap());
    let pids = ["ctx rank 0", "ctx rank 1", "gen rank 0"].map(|seat| pid(seat).unwrap());
    (running, pids)
}

pub fn all_end(pids: impl IntoIterator<Item = Pid>) {
    for pid in pids {
        let stat = || std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()));
        eventually("a rank to end", || {
            stat().ok().is_none_or(|it| it.contains(") Z ")).then_some(())
        });
    }
}

#[test]
fn a_killed_rank_fails_the_transfer() {
    for (victim, seat) in [(1, "ctx rank 1"), (2, "gen rank 0")] {
        let (running, pids) = start(TRANSFER);
        kill_process(pids[victim], Signal::KILL).unwrap();
        running.end().failed(1, &format!("{seat} died (signal: 9"));
        all_end(pids);
    }
}

#[test]
fn a_stopped_rank_fails_the_transfer() {
    let (running, pids) = start(&format!("{TRANSFER} --timeout 3"));
    kill_process(pids[0], Signal::STOP).unwrap();
    running.end().failed(1, "ctx rank 0 has been silent");
    all_end(pids);
}

#[test]
fn a_deadline_is_named_before_the_failures_that_follow_from_it() {
    let line = format!("{TRANSFER} --backend tcp --timeout 0.002 --json");
    kvferry(&std::env::temp_dir(), &line).end().failed(1, "timed_out");
}

#[test]
fn gen_gives_up_on_a_ctx_that_has_stopped_elsewhere() {
    let directory = std::env::temp_dir();
    let ctx =
        kvferry(&directory, "transfer --tokens 16 --side ctx --listen 127.0.0.1:0 --log info");
    let (pid, at) = (ctx.said("ctx rank 0 is process "), ctx.said("ctx is ready: --connect "));
    // Its parent too, which would kill it.
    for pid in [Pid::from_child(&ctx.child), Pid::from_raw(pid.parse().unwrap()).unwrap()] {
        kill_process(pid, Signal::STOP).unwrap();
    }
    let line = format!("transfer --tokens 16 --side gen --connect {at} --timeout 2 --json");
    kvferry(&directory, &line).end().failed(1, "timed_out");
}

#[test]
fn a_long_run_shows_progress_until_a_rank_is_killed() {
    let (running, pids) = start(ENDLESS_BENCH);
    running.said(" s] round ");
    kill_process(pids[0], Signal::KILL).unwrap();
    running.end().failed(1, "ctx rank 0 died");
    all_end(pids);
}

#[test]
fn no_rank_outlives_its_parent_even_if_stopped() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (running, pids) = start(ENDLESS_BENCH);
        kill_process(pids[1], Signal::STOP).unwrap();
        kill_process(Pid::from_child(&running.child), signal).unwrap();
        assert_eq!(running.end().code, None);
        all_end(pids);
    }
}
