//! Sides and ranks that are started apart.

use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use safetensors::Dtype;
use tempfile::TempDir;

use crate::fixture::{GEN, Gen, directory_with, entries};
use crate::run::{BINARY, Running, command, eventually, kvferry};

const SECRET: &str = "known to every rank of this test";
const TP2: Gen = Gen { tp: 2, nhd: true, ..GEN };

fn input() -> TempDir {
    let directory = directory_with(&entries(4, Dtype::BF16, &[4, 300, 64]));
    std::fs::write(directory.path().join("secret"), format!("{SECRET}\n")).unwrap();
    directory
}

/// The first of a few free ports, on a loopback address that only this process uses.
fn address() -> String {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let address = || format!("127.{}.{b}.{c}:{}", a + 1, NEXT_PORT.fetch_add(8, Ordering::Relaxed));
    std::iter::repeat_with(address).take(100).find(|it| TcpListener::bind(it).is_ok()).unwrap()
}

fn all_complete(running: impl IntoIterator<Item = Running>, input: &TempDir, r#gen: Gen) {
    let bytes = |it: Running| it.end().completed()["bytes"].as_u64().unwrap() as usize;
    let sent_and_received: usize = running.into_iter().map(bytes).sum();
    assert_eq!(sent_and_received, 2 * r#gen.check(input.path()));
}

/// Starts ctx on a free port, and returns where it is.
fn start_ctx(input: &TempDir, flags: &str) -> (Running, String) {
    let ctx = kvferry(input.path(), &format!("transfer --side ctx --listen 127.0.0.1:0 {flags}"));
    let address = ctx.said("ctx is ready: --connect ");
    (ctx, address)
}

#[test]
fn ctx_may_start_first_in_every_workflow() {
    for workflow in ["sync", "async", "gen-first", "ask-first"] {
        let (input, r#gen) = (input(), Gen { dp: 2, ..TP2 });
        let flags = format!("--ctx dp2pp2 --workflow {workflow} {}", r#gen.flags());
        let (ctx, at) = start_ctx(&input, &format!("{flags} --advertise localhost"));
        assert!(at.starts_with("localhost:"));
        let line = format!("transfer --side gen --connect {at} {flags}");
        all_complete([kvferry(input.path(), &line), ctx], &input, r#gen);
    }
}

#[test]
fn gen_may_start_first() {
    let (input, at, flags) = (input(), address(), format!("--ctx pp2 {}", TP2.flags()));
    let line = format!("transfer --side gen --connect {at} {flags}");
    let r#gen = Running::start(command(input.path(), BINARY, &line).env("KVFERRY_SECRET", SECRET));
    r#gen.said("waiting for the transfer");
    let line = format!("transfer --side ctx --listen {at} --secret-file secret {flags}");
    all_complete([kvferry(input.path(), &line), r#gen], &input, TP2);
}

#[test]
fn ranks_may_start_one_by_one() {
    let (input, at) = (input(), address());
    let mut running = Vec::new();
    for (side, variables) in [
        (format!("gen --connect {at}"), ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"]),
        (format!("ctx --listen {at}"), ["RANK", "WORLD_SIZE", "LOCAL_RANK"]),
    ] {
        let line = format!("transfer --ctx pp2 {} --team {} --side {side}", TP2.flags(), address());
        let launched = variables.into_iter().zip(["1", "2", "0"]);
        running.push(Running::start(command(input.path(), BINARY, &line).envs(launched)));
        running.push(kvferry(input.path(), &format!("{line} --rank 0")));
    }
    all_complete(running, &input, TP2);
}

#[test]
fn sides_that_disagree_fail() {
    for (both, only_gen, cause) in [
        ("--tokens 20", "--seed 1", "wrong bytes in layer 0 key"),
        ("--input in.safetensors", "--seed 1", "the first token is"),
        ("--tokens 20", "--model tiny-mla", "incompatible"),
        ("--tokens 20", "--secret-file secret", "unauthenticated"),
    ] {
        let input = input();
        let (_ctx, at) = start_ctx(&input, both);
        let line = format!("transfer --side gen --connect {at} --json {both} {only_gen}");
        kvferry(input.path(), &line).end().failed(1, cause);
    }
}

#[test]
fn a_side_that_stays_alone_gives_up() {
    let input = input();
    let lone = |side: &str| kvferry(input.path(), &format!("transfer --timeout 1 --json {side}"));
    lone("--side ctx --listen 127.0.0.1:0").end().failed(1, "timed_out");
    lone(&format!("--side gen --connect {}", address())).end().failed(1, "no ctx listened");
}

#[test]
#[ignore = "needs Open MPI's mpirun"]
fn launcher_mpirun_gives_each_process_its_rank() {
    let (input, at) = (input(), address());
    let ranks = |side| {
        format!(
            "-n 2 {BINARY} transfer --ctx pp2 {} --team {} --side {side}",
            TP2.flags(),
            address()
        )
    };
    let (ctx, r#gen) = (ranks(format!("ctx --listen {at}")), ranks(format!("gen --connect {at}")));
    let mpirun = "--allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo";
    let line = format!("{mpirun} {ctx} : {gen}");
    let ended = Running::start(&mut command(input.path(), "mpirun", &line)).end();
    assert_eq!((ended.code, ended.stdout.matches("COMPLETED").count()), (Some(0), 4), "{ended:#?}");
    TP2.check(input.path());
}

/// Two network namespaces that reach only each other, as 10.9.0.N and fd09::N for N of 1 and 2.
struct Hosts([String; 2]);

impl Hosts {
    fn new(test: &str) -> Self {
        let ip = |line: String| {
            assert!(Command::new("ip").args(line.split(' ')).status().unwrap().success(), "{line}");
        };
        let hosts = Self([1, 2].map(|n| format!("kvferry-{}-{test}-{n}", std::process::id())));
        let [first, second] = &hosts.0;
        hosts.0.iter().for_each(|name| ip(format!("netns add {name}")));
        ip(format!("-n {first} link add eth0 type veth peer name eth0 netns {second}"));
        for (n, name) in (1..).zip(&hosts.0) {
            ip(format!("-n {name} address add 10.9.0.{n}/24 dev eth0"));
            ip(format!("-n {name} address add fd09::{n}/64 dev eth0 nodad"));
            ["lo", "eth0"].iter().for_each(|link| ip(format!("-n {name} link set {link} up")));
        }
        // UCX passes over a device until the kernel has seen its carrier.
        for name in &hosts.0 {
            let show = || Command::new("ip").args(["-n", name, "link", "show", "eth0"]).output();
            let is_up = || String::from_utf8(show().unwrap().stdout).unwrap().contains("state UP");
            eventually("the link", || is_up().then_some(()));
        }
        hosts
    }

    /// Returns the transport that gen reports.
    fn transfer(&self, backend: &str, ctx: &str, r#gen: &str) -> String {
        let input = input();
        let start = |host: &str, side: String| {
            let flags = format!("--backend {backend} --ctx pp2 {} --side {side}", TP2.flags());
            let line = format!("netns exec {host} {BINARY} transfer {flags}");
            let variables = [("UCX_NET_DEVICES", "eth0"), ("UCX_TLS", "tcp")];
            Running::start(command(input.path(), "ip", &line).envs(variables))
        };
        let ctx = start(&self.0[0], format!("ctx {ctx}"));
        let json = start(&self.0[1], format!("gen {gen}")).end().completed();
        assert_eq!(ctx.end().completed()["bytes"], TP2.check(input.path()));
        assert_eq!(json["backend"], backend);
        json["legs"][0]["transport"].as_str().unwrap().into()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in &self.0 {
            let _ = Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

fn between_namespaces(backend: &str, transport: &str) {
    let hosts = Hosts::new(backend);
    for (listen, connect, secret) in [
        ("10.9.0.1:7000", "10.9.0.1:7000", "--secret-file secret"),
        ("0.0.0.0:7100 --advertise 10.9.0.1", "10.9.0.1:7101", "--allow-unauthenticated"),
        ("[fd09::1]:7200", "[fd09::1]:7200", "--secret-file secret"),
    ] {
        let (ctx, r#gen) =
            (format!("--listen {listen} {secret}"), format!("--connect {connect} {secret}"));
        let used = hosts.transfer(backend, &ctx, &r#gen);
        assert!(used.contains(transport), "{used}");
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn netns_tcp() {
    between_namespaces("tcp", "socket");
}

#[test]
#[ignore = "needs root, iproute2 and UCX"]
fn netns_ucx() {
    between_namespaces("ucx", "tcp/eth0");
}
