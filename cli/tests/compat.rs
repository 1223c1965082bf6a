//! Today's command line beside a release's, whose binary `.ci/compat` names in `KVFERRY_RELEASE`.

#[allow(dead_code)]
#[path = "cli/fixture.rs"]
mod fixture;
#[allow(dead_code)]
#[path = "cli/run.rs"]
mod run;

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use serde_json::Value;
use tempfile::TempDir;

use crate::fixture::{GEN, Gen, directory_with, entries};
use crate::run::{BINARY, Running, command};

fn release() -> String {
    let path = std::env::var("KVFERRY_RELEASE").expect("run this by .ci/compat");
    assert!(std::fs::read(&path).unwrap() != std::fs::read(BINARY).unwrap(), "it is today's");
    path
}

fn input() -> TempDir {
    directory_with(&entries(5, Dtype::BF16, &[4, 300, 64]))
}

fn start(binary: &str, directory: &Path, line: &str) -> Running {
    let secret = "known to both releases in this test";
    Running::start(command(directory, binary, line).env("KVFERRY_SECRET", secret))
}

/// Runs each side with its own binary, and returns how many bytes moved. Gen checks its pools.
fn exchange([ctx, r#gen]: [&str; 2], directory: &Path, backend: &str, flags: &str) -> Value {
    let line = format!("transfer --backend {backend} {flags}");
    let ctx = start(ctx, directory, &format!("{line} --side ctx --listen 127.0.0.1:0"));
    let address = ctx.said("ctx is ready: --connect ");
    let r#gen = start(r#gen, directory, &format!("{line} --side gen --connect {address}"));
    let [received, sent] = [r#gen, ctx].map(|side| side.end().completed());
    assert_eq!([&sent["backend"], &received["backend"]], [backend; 2], "{flags}");
    assert_eq!(sent["bytes"], received["bytes"], "{flags}");
    assert!(received["checked_bytes"].as_u64() > received["bytes"].as_u64(), "{received}");
    received["bytes"].clone()
}

fn exchanges(binaries: [&str; 2], backend: &str) {
    for checksums in ["", "--checksums"] {
        let (input, r#gen) = (input(), Gen { tp: 3, nhd: true, cached: 40, ..GEN });
        let flags = format!("--ctx tp2pp2 {checksums} {}", r#gen.flags());
        assert_eq!(exchange(binaries, input.path(), backend, &flags), r#gen.check(input.path()));

        // Scales, a window and recurrent state, with gen asking first.
        let flags = "--model tiny-hybrid --ctx tp2 --gen pp2 --gen-block 24 --workflow gen-first";
        exchange(binaries, input.path(), backend, &format!("--json {checksums} {flags}"));
    }
}

macro_rules! both_ways {
    ($($backend:ident),*) => {$(
        mod $backend {
            #[test]
            fn the_release_sends() {
                super::exchanges([&super::release(), super::BINARY], stringify!($backend));
            }

            #[test]
            fn the_release_receives() {
                super::exchanges([super::BINARY, &super::release()], stringify!($backend));
            }
        }
    )*};
}

both_ways!(tcp, shm, ucx);

#[test]
fn a_fleet_of_both_releases_passes_a_soak() {
    let line = format!("soak --seconds 6 --overtime 120 --release {} --json", release());
    let report = start(BINARY, &std::env::temp_dir(), &line).end().completed();
    for feature in ["release_ctx", "release_gen", "idle_expiry"] {
        assert!(report["features"][feature].as_u64() > Some(0), "no {feature} in {report}");
    }
}

#[test]
fn the_same_input_gives_the_same_dump_files() {
    let dumps = |binary: &str, source: &str| -> BTreeMap<_, _> {
        let input = input();
        let line = format!("transfer {source} --ctx pp2 --gen tp2 --dump out --seed 3 --json");
        start(binary, input.path(), &line).end().completed();
        let files = std::fs::read_dir(input.path().join("out")).unwrap().map(Result::unwrap);
        files.map(|file| (file.file_name(), std::fs::read(file.path()).unwrap())).collect()
    };
    for source in ["--input in.safetensors", "--model tiny-mla", "--model tiny-hybrid"] {
        let released = dumps(&release(), source);
        assert!(released.len() == 2 && released == dumps(BINARY, source), "{source}");
    }
}

/// Whether a field's own fields are counts of whatever happened in one run.
fn is_histogram(path: &str) -> bool {
    path.contains("_by_")
}

#[track_caller]
fn keeps_fields(path: &str, released: &Value, today: Option<&Value>) {
    let Some(today) = today else { panic!("{path} is gone") };
    let same_type = std::mem::discriminant(released) == std::mem::discriminant(today);
    assert!(same_type, "{path} was {released}, and is {today}");
    match released {
        Value::Object(fields) if !is_histogram(path) => {
            for (name, value) in fields {
                keeps_fields(&format!("{path}.{name}"), value, today.get(name));
            }
        }
        Value::Array(items) if !items.is_empty() => {
            keeps_fields(&format!("{path}[0]"), &items[0], today.get(0));
        }
        _ => {}
    }
}

#[test]
fn json_fields_and_exit_codes_remain() {
    for (line, code) in [
        ("doctor", 0),
        ("transfer --tokens 20 --ctx tp2", 0),
        ("transfer --timeout 1 --side ctx --listen 127.0.0.1:0", 1),
        ("transfer --ctx tp0", 2),
        ("bench --fragment 4096 --total 64KiB --runs 1", 0),
        ("soak --seconds 2 --backend tcp", 0),
    ] {
        let [released, today] = [&release(), BINARY].map(|binary| {
            let ended = start(binary, &std::env::temp_dir(), &format!("{line} --json")).end();
            assert_eq!(ended.code, Some(code), "{binary} {line}: {ended:#?}");
            serde_json::from_str::<Value>(&ended.stdout).unwrap()
        });
        keeps_fields(&format!("`{line}`: "), &released, Some(&today));
    }
}

#[test]
fn flags_remain() {
    for subcommand in ["transfer", "bench", "soak", "doctor"] {
        let [released, today] = [&release(), BINARY].map(|binary| -> Vec<String> {
            let help = start(binary, &std::env::temp_dir(), &format!("{subcommand} --help")).end();
            let flags = help.stdout.split_whitespace().filter(|word| word.starts_with("--"));
            flags.map(|flag| flag.trim_end_matches([',', '.']).into()).collect()
        });
        let gone: Vec<_> = released.iter().filter(|flag| !today.contains(flag)).collect();
        assert!(!released.is_empty() && gone.is_empty(), "{subcommand} has lost {gone:?}");
    }
}
