//! The benchmark moves what it was asked to and adds up. Nothing here judges a speed.

use crate::run::kvferry;

fn bench(flags: &str, backend: &str, bytes: u64, ceiling: &str) {
    let line = format!("bench --backend {backend} {flags} --runs 2 --json");
    let json = kvferry(&std::env::temp_dir(), &line).end().completed();
    assert_eq!((json["backend"].as_str(), json["bytes"].as_u64()), (Some(backend), Some(bytes)));
    assert!(json["ceiling"].as_str().unwrap().contains(ceiling), "{json}");
    let number = |name: &str| json[name].as_f64().unwrap();
    let close = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-9;
    assert!(close(number("gbps") * 1e9 * number("seconds"), bytes as f64), "{json}");
    assert!(close(number("ratio") * number("ceiling_gbps"), number("gbps")), "{json}");
    assert!((number("gbps_min")..=number("gbps_max")).contains(&number("gbps")), "{json}");
}

fn workloads(backend: &str, memory: &str, ceiling: &str) {
    for (flags, bytes) in [
        ("--fragment 32768 --total 1MiB", 1 << 20),
        ("--fragment 256 --total 256KiB --checksums --spin-us 50", 256 << 10),
        ("--fragment 256 --total 64KiB --whole-blocks", 64 << 10),
        ("--fragment 1001 --total 100000", 99 * 1001),
        (
            "--model tiny --tokens 20 --ctx tp2cp2 --gen dp2tp3 --gen-layout nhd",
            2 * 20 * (16 << 10),
        ),
    ] {
        bench(&format!("{flags} --memory {memory}"), backend, bytes, ceiling);
    }
}

#[test]
fn shm_is_set_against_a_copy_of_the_fragments() {
    workloads("shm", "host", "same fragments");
    workloads("shm", "host --engine-memory", "same fragments");
    bench("--model tiny-hybrid --tokens 50 --ctx pp2", "shm", 116_352, "same fragments");
}

#[test]
fn tcp_is_set_against_a_socket() {
    workloads("tcp", "host", "a plain socket");
    bench("--fragment 4099 --total 5MiB --tcp-sockets 3", "tcp", 1279 * 4099, "3 plain socket");
}

#[test]
#[ignore = "needs UCX"]
fn ucx_is_set_against_a_copy_of_the_fragments() {
    workloads("ucx", "host", "same fragments");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_is_set_against_a_device_copy() {
    workloads("cuda", "cuda", "device copy");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_over_tcp_is_set_against_as_many_sockets() {
    bench("--fragment 32KiB --total 64MiB --memory cuda", "tcp", 64 << 20, "6 plain socket");
}
