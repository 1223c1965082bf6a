//! `kvferry soak` passes on a sound library, and finds what is planted in its own ranks.

use rustix::process::{Pid, Signal, getpgid, kill_process};
use serde_json::Value;

use crate::faults::all_end;
use crate::run::{Running, eventually, kvferry};

fn start(arguments: &str) -> Running {
    kvferry(&std::env::temp_dir(), &format!("soak --json {arguments}"))
}

#[track_caller]
fn soak(arguments: &str, code: i32) -> Value {
    let ended = start(arguments).end();
    assert_eq!(ended.code, Some(code), "{ended:#?}");
    let report: Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!(report["state"], if code == 0 { "COMPLETED" } else { "TRANS_ERROR" });
    assert_eq!(report["error"].is_null(), code == 0);
    report
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

const VERDICTS: [&str; 4] = ["wrong_bytes", "leaked_blocks", "hung", "violations"];

const FEATURES: [&str; 17] = [
    "independent_ctx",
    "independent_gen",
    "scheduled_ticket",
    "chosen_id",
    "prefix",
    "growing_stream",
    "hold_received",
    "hold_past_deadline",
    "hold_released",
    "hold_declined",
    "holder_killed",
    "further_receiver",
    "retry",
    "repeated_decline",
    "decline_during_receive",
    "owner",
    "idle_expiry",
];

#[track_caller]
fn passes(arguments: &str, backends: &[&str]) {
    let report = soak(&format!("{arguments} --overtime 120"), 0);
    // The other back ends can move the largest surge in time.
    let overload = (backends == ["tcp"]).then_some("overload");
    for feature in FEATURES.into_iter().chain(overload) {
        assert!(report["features"][feature].as_u64() > Some(0), "no {feature} in {report}");
    }
    assert_eq!(VERDICTS.map(|field| count(&report[field])), [0; 4]);
    let sum = |field: &str| report[field].as_object().unwrap().values().map(count).sum::<u64>();
    assert_eq!(count(&report["requests"]), count(&report["completed"]) + sum("failures_by_cause"));
    assert_eq!(count(&report["faults"]), sum("faults_by_kind"));
    assert!(count(&report["completed"]) > 0 && count(&report["process_faults"]) > 0, "{report}");
    let used = report["bytes_by_backend"].as_object().unwrap();
    assert!(backends.iter().all(|&backend| used.contains_key(backend)), "{report}");
    // A loaded machine can cost a link just before either count.
    let [early, late] = ["early", "late"].map(|when| count(&report[when]["descriptors"]));
    assert!(late <= early + early / 4, "{report}");
}

#[test]
fn tcp_passes() {
    passes("--seconds 4 --seed 1 --backend tcp", &["tcp"]);
}

#[test]
fn shm_passes() {
    passes("--seconds 4 --seed 2 --backend shm", &["shm"]);
}

#[test]
fn a_run_of_so_many_tiny_requests_is_audited_eight_times() {
    let report = soak("--requests 2000 --tiny --backend shm", 0);
    let audits = report["audits"].as_array().unwrap();
    assert!(audits.len() == 8 && count(&audits[7]["requests"]) >= 2000, "{report}");
    assert_eq!(audits[7]["descriptors"], report["late"]["descriptors"]);
}

#[test]
#[ignore = "needs UCX"]
fn tcp_shm_and_ucx_pass_together() {
    passes("--seconds 8 --seed 3", &["tcp", "shm", "ucx"]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_passes_over_cuda_and_tcp_together() {
    passes("--seconds 16 --seed 4 --memory cuda", &["cuda", "tcp"]);
}

/// Expects the plant to show in this verdict alone, and in these words.
#[track_caller]
fn finds(plant: &str, seconds: u32, verdict: &str, words: &str) {
    let report =
        soak(&format!("--seconds {seconds} --backend tcp --patience 5 --plant {plant}"), 1);
    for field in VERDICTS {
        assert_eq!(count(&report[field]) > 0, field == verdict, "{report}");
    }
    assert!(report["findings"][0].as_str().unwrap().contains(words), "{report}");
}

#[test]
fn finds_a_wrong_byte() {
    finds("wrong-byte", 1, "wrong_bytes", "completed with wrong bytes (1)");
}

#[test]
fn finds_a_write_to_released_blocks() {
    finds("late-write", 60, "wrong_bytes", "after releasing them (1)");
}

#[test]
fn finds_a_leaked_lease() {
    finds("leak", 8, "leaked_blocks", "gen tp1pp2 rank 0 leaked");
}

#[test]
fn finds_a_request_that_never_ends() {
    finds("lost-request", 1, "hung", "open for");
}

#[test]
fn finds_a_rank_that_never_returns() {
    finds("frozen-rank", 1, "hung", "gen tp1pp2 has not answered");
}

#[test]
fn finds_ranks_that_disagree() {
    finds("disagreement", 60, "violations", "ranks disagree");
}

#[test]
fn finds_a_crash() {
    finds("crash", 1, "violations", "gen tp1pp2 rank 0 ended");
}

#[test]
fn finds_an_owner_that_is_dropped_early() {
    finds("early-owner", 60, "violations", "lost its owner early");
}

#[test]
fn refuses_what_cannot_run() {
    for arguments in [
        "--seconds 0",
        "--backend shm --memory cuda",
        "--backend cuda --memory host",
        "--release /",
        "--requests 0",
    ] {
        assert!(soak(arguments, 2)["error"].as_str().unwrap().contains("--"));
    }
}

fn children_of(parent: u32) -> Vec<Pid> {
    let child = |entry: std::fs::DirEntry| {
        let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        status.contains(&format!("PPid:\t{parent}\n")).then_some(pid)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

#[test]
fn no_rank_outlives_a_killed_soak_even_if_it_is_stopped() {
    let running = start("--seconds 100 --backend tcp");
    let all = || Some(children_of(running.child.id())).filter(|ranks| ranks.len() == 11);
    let ranks = eventually("every rank to start", all);
    let apart = || ranks.iter().all(|&rank| getpgid(Some(rank)).ok().is_none_or(|it| it == rank));
    eventually("ranks to leave the shell's process group", || apart().then_some(()));
    kill_process(ranks[0], Signal::STOP).unwrap();
    drop(running);
    all_end(ranks);
}
