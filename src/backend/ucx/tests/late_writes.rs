//! A ctx that writes into gen's memory could do so after gen has given up. These need UCX 1.16.
//!
//! Cross-memory attach stands in for CUDA IPC, since its writes too need nothing of gen. A
//! preference for writes stands in for a gen that cannot fetch.

use std::time::{Duration, Instant};

use super::rig::*;
use crate::backend::Carrier;
use crate::backend::ucx::engine::Engine;
use crate::backend::ucx::lanes::Lanes;

const BYTES: usize = 1 << 20;
const WRITING: [(&str, &str); 3] = [
    ("UCX_CMA_MEMORY_INVALIDATE", "y"),
    ("UCX_RNDV_SCHEME", "put_zcopy"),
    // UCX warns of a request that only its worker's destruction ended.
    ("UCX_LOG_LEVEL", "error"),
];
/// As a ctx of wire version 1 leaves it.
const UNGUARDED: [(&str, &str); 4] = [WRITING[0], WRITING[1], WRITING[2], ("UCX_PROTOS", "all")];

/// Gen accepts a chunk and gives up while ctx stands still. Then ctx goes on.
fn lands_late(version: u16) -> bool {
    let (mut from, mut into) = (pattern(BYTES), vec![UNTOUCHED; BYTES]);
    let mut rig = UcxRig::open(None).unwrap();
    assert!(rig.ucx.context.is_modern(), "{} is too old for this test", rig.ucx.describe());
    rig.version = version;
    let mut ends = rig.link();
    let transport = ends[1].carrier.describe();
    assert!(transport.contains("cma/"), "{transport}");
    assert_eq!(transport.contains("wire version 1"), version == 1, "{transport}");
    rig.assert_works(&mut ends, 0);

    ends[0].send(1, runs(&mut from, BYTES));
    rig.until(&mut ends, |ends| ends[1].arrived().len() == 2);
    let (decode, deadline) = (&mut ends[1], Instant::now() + PATIENCE);
    decode.accept(1, runs(&mut into, BYTES));
    decode.carrier.sever();
    while decode.ended(1).is_none() {
        assert!(Instant::now() < deadline, "the receive never ended");
        decode.carrier.worker.with(Engine::progress);
        decode.carrier.poll(&mut decode.events);
    }
    into.fill(UNTOUCHED);
    rig.linger(&mut ends, Duration::from_millis(300));
    into != vec![UNTOUCHED; BYTES]
}

#[test]
#[ignore = "needs UCX"]
fn ctx_never_writes() {
    in_a_new_process(&WRITING, || assert!(!lands_late(2)));
}

#[test]
#[ignore = "needs UCX"]
fn a_ctx_that_would_write_learns_no_address_in_version_1() {
    in_a_new_process(&UNGUARDED, || {
        assert!(lands_late(2), "with neither guard, a write should land late");
        assert!(!lands_late(1));
    });
}

#[test]
fn only_some_transports_take_writes_after_a_close() {
    for (names, on_the_host, on_a_device) in [
        (&["sysv/memory", "tcp/lo", "rc_mlx5/mlx5_0:1"][..], false, false),
        (&["sysv/memory", "cuda_ipc/cuda"], false, true),
        (&["dc_mlx5/mlx5_0:1"], true, true),
        (&[], true, true),
    ] {
        let lane = |name| format!("# lane[0]: 3:{name}.0 md[2] -> md[2]/x am\n");
        let lanes = Lanes::parse(&names.iter().map(lane).collect::<String>());
        let late = [false, true].map(|on_device| lanes.let_writes_land_late(on_device));
        assert_eq!(late, [on_the_host, on_a_device], "{names:?}");
    }
}
