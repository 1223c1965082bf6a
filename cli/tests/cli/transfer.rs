//! Transfers that succeed.

use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use crate::fixture::{GEN, Gen, directory_with, entries};
use crate::run::kvferry;

fn moves(input: &TempDir, flags: &str, r#gen: Gen) -> serde_json::Value {
    let json =
        kvferry(input.path(), &format!("transfer {flags} {}", r#gen.flags())).end().completed();
    assert_eq!(json["bytes"], r#gen.check(input.path()), "{flags} {}", r#gen.flags());
    std::fs::remove_dir_all(input.path().join("out")).unwrap();
    json
}

/// TensorRT-LLM's multi-process cases. One head stands for MLA, which is sharded the same way.
fn upstream_topologies(workflow: &str) {
    let [tp2, pp2, dp2] = [Gen { tp: 2, ..GEN }, Gen { pp: 2, ..GEN }, Gen { dp: 2, ..GEN }];
    let cases = [
        (4, "tp1", GEN),
        (4, "tp1", pp2),
        (4, "pp2", GEN),
        (4, "pp2", pp2),
        (4, "tp2", pp2),
        (4, "tp2", tp2),
        (4, "tp2pp2", Gen { pp: 2, ..tp2 }),
        (4, "dp2", dp2),
        (4, "dp2", pp2),
        (4, "pp4", Gen { pp: 2, ..dp2 }),
        (1, "tp2", dp2),
        (1, "dp2", tp2),
    ];
    for ((heads, ctx, r#gen), tokens) in cases.into_iter().zip([30, 10, 60, 80].repeat(3)) {
        let input = directory_with(&entries(4, Dtype::F32, &[heads, tokens, 128]));
        moves(&input, &format!("--ctx {ctx} --ctx-block 8 --workflow {workflow}"), r#gen);
    }
}

#[test]
fn upstream_topologies_sync() {
    upstream_topologies("sync");
}

#[test]
fn upstream_topologies_async() {
    upstream_topologies("async");
}

#[test]
fn upstream_topologies_gen_first() {
    upstream_topologies("gen-first");
}

#[test]
fn upstream_topologies_ask_first() {
    upstream_topologies("ask-first");
}

fn reshards_unevenly(backend: &str, flags: &str) {
    let input = directory_with(&entries(7, Dtype::BF16, &[3, 75, 20]));
    for (ctx, r#gen) in [
        ("tp2pp3 --checksums", Gen { tp: 4, nhd: true, block: 32, cached: 40, ..GEN }),
        ("cp2 --ctx-layout nhd", Gen { pp: 2, cp: 2, block: 5, ..GEN }),
    ] {
        let json = moves(&input, &format!("--backend {backend} {flags} --ctx {ctx}"), r#gen);
        assert_eq!(json["backend"], backend);
        assert!(json["seconds"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn tcp_reshards_unevenly() {
    reshards_unevenly("tcp", "");
}

#[test]
fn shm_reshards_unevenly() {
    reshards_unevenly("shm", "");
}

#[test]
#[ignore = "needs UCX"]
fn ucx_reshards_unevenly() {
    reshards_unevenly("ucx", "");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_reshard_unevenly() {
    reshards_unevenly("cuda", "");
    reshards_unevenly("tcp", "--memory cuda");
}

#[test]
fn takes_any_element_type_and_a_batch_axis() {
    use Dtype::*;
    for dtype in [F4, F6_E2M3, F8_E4M3, F8_E5M2FNUZ, BOOL, I8, F16, F64, C64] {
        let input = directory_with(&entries(1, dtype, &[1, 2, 9, 4]));
        moves(&input, "--backend tcp", Gen { tp: 2, ..GEN });
    }
}

#[test]
fn a_wholly_cached_request_moves_nothing() {
    let input = directory_with(&entries(2, Dtype::F16, &[2, 16, 4]));
    assert_eq!(moves(&input, "", Gen { cached: 16, ..GEN })["bytes"], 0);
}

#[test]
fn models_have_their_real_sizes() {
    let directory = TempDir::new().unwrap();
    for (model, bytes_a_token) in
        [("llama-3-8b", 128 << 10), ("llama-3-70b", 320 << 10), ("deepseek-v3", 61 * 576 * 2)]
    {
        let line = format!("transfer --model {model} --tokens 3 --gen-block 2 --json");
        assert_eq!(kvferry(directory.path(), &line).end().completed()["bytes"], 3 * bytes_a_token);
    }
}

#[test]
fn every_mla_rank_gets_the_whole_latent() {
    let directory = TempDir::new().unwrap();
    let line = "transfer --model tiny-mla --tokens 16 --ctx dp2 --gen tp2 --dump . --json";
    assert_eq!(kvferry(directory.path(), line).end().completed()["bytes"], 2 * 4 * 16 * 512);
    let dump = std::fs::read(directory.path().join("rank1.safetensors")).unwrap();
    let latent = SafeTensors::deserialize(&dump).unwrap().tensor("layers.3.latent").unwrap();
    assert_eq!(latent.shape(), [2, 1, 16, 128]);
}

#[test]
fn a_hybrid_model_moves_only_what_each_layer_keeps() {
    let directory = TempDir::new().unwrap();
    let line =
        "transfer --model tiny-hybrid --tokens 100 --ctx tp3cp2 --gen tp2pp2 --dump . --json";
    let (full, window, state) = (100 * 4 * 2 * (64 + 4), (4 + 39) * 2 * 2 * 128, 8 * (96 + 1024));
    let json = kvferry(directory.path(), line).end().completed();
    assert_eq!(json["bytes"], 2 * (full + window + state));
}

#[test]
fn the_summary_says_who_sent_what() {
    let ended = kvferry(&std::env::temp_dir(), "transfer --tokens 16 --ctx pp2 --gen tp2").end();
    let words = ended.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    let leg = "ctx 1 -> gen 0 64.0 KiB shm layers 2-3, heads 0-1";
    let said = [leg, "back end shm over", "COMPLETED: 256.0 KiB"].map(|it| words.contains(it));
    assert_eq!((ended.code, said), (Some(0), [true; 3]), "{ended:#?}");
}

#[test]
fn doctor_describes_every_back_end() {
    let ended = kvferry(&std::env::temp_dir(), "doctor --json").end();
    let json: serde_json::Value = serde_json::from_str(&ended.stdout).unwrap();
    assert_eq!((ended.code, json["backends"]["tcp"]["usable"].as_bool()), (Some(0), Some(true)));
    for backend in ["cuda", "shm", "ucx"] {
        assert!(!json["backends"][backend]["detail"].as_str().unwrap().is_empty());
    }
    assert_eq!(json["backends"]["shm"]["transfers"][0]["transport"], "shared memory");
}

#[test]
fn doctor_gives_each_problem_its_remedy() {
    let output = std::process::Command::new("prlimit")
        .args(["--nofile=200", env!("CARGO_BIN_EXE_kvferry"), "doctor", "--json"])
        .env("KVFERRY_UCX_LIBRARY", "/missing")
        .output()
        .unwrap();
    let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let problems = json["host"]["problems"].to_string();
    assert!(problems.contains("raise `ulimit -n`") && problems.contains("install UCX"), "{json}");
    assert!(output.status.success() && json["host"]["descriptor_limit"] == 200);
    assert_eq!(json["backends"]["ucx"]["usable"], false);
}
