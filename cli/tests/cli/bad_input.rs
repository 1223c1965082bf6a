//! Whatever cannot work exits with 2 and names the cause.

use safetensors::Dtype;

use crate::fixture::{Entry, directory_with, entries};
use crate::run::{BINARY, Running, command, kvferry};

fn good() -> Vec<Entry> {
    entries(3, Dtype::F16, &[2, 10, 4])
}

#[test]
fn impossible_flags() {
    let directory = directory_with(&good());
    for (line, cause) in [
        ("transfer --ctx 4", "a shape looks like"),
        ("transfer --ctx tp2x", "a shape looks like"),
        ("transfer --ctx tp0", "1 to 256 ranks"),
        ("transfer --gen tp65536pp65536", "1 to 256 ranks"),
        ("transfer --gen tp2tp2", "tp is given twice"),
        ("transfer --gen pp5", "more than the model's 4 layers"),
        ("transfer --side ctx --listen 127.0.0.1:0 --gen pp5", "more than the model's 4 layers"),
        ("transfer --model gpt", "invalid value 'gpt'"),
        ("transfer --tokens 0", "--tokens"),
        ("transfer --gen-block 0", "--gen-block"),
        ("transfer --timeout nan", "--timeout"),
        ("transfer --cached-tokens 501", "more than the request's 500 tokens"),
        ("transfer --model llama-3-70b --tokens 16000000", "of host memory"),
        ("transfer --model llama-3-70b --ctx-block 16000000", "of host memory"),
        ("transfer --backend cuda --memory host", "needs --memory cuda"),
        ("transfer --backend shm --memory cuda", "needs --memory host"),
        ("transfer --input in.safetensors --tokens 3", "cannot be used with"),
        ("transfer --input missing", "No such file"),
        ("transfer --input .", "not a regular file"),
        ("transfer --dump in.safetensors", "--dump in.safetensors"),
        ("transfer --rank 0", "--side"),
        ("transfer --side gen", "--connect"),
        ("transfer --side gen --connect ::1", "an address looks like"),
        ("transfer --side gen --connect 127.0.0.1:1 --ctx dp2", "each of ctx's 2 DP groups"),
        ("transfer --side ctx --listen 0.0.0.0:0", "KVFERRY_SECRET"),
        ("transfer --side ctx --listen 127.0.0.1:65535 --ctx tp2", "no port for rank 1"),
        ("transfer --side ctx --listen 127.0.0.1:0 --rank 1", "has no rank 1"),
        ("transfer --side ctx --listen 127.0.0.1:0 --rank 1 --ctx tp2", "needs --team"),
        ("transfer --side ctx --listen 127.0.0.1:0 --secret-file missing", "--secret-file"),
        ("bench --fragment 4096", "--total"),
        ("bench --fragment 0 --total 1", "a positive number"),
        ("bench --fragment 2KiB --total 1KiB", "more than --total"),
        ("bench --fragment 1 --total 18446744073709551615", "tokens"),
        ("bench --fragment 1MiB --total 1TiB", "of host memory"),
        ("bench --fragment 1 --total 1 --ctx tp2", "cannot be used with"),
        ("bench --gpu-share 2", "gpu_share"),
    ] {
        kvferry(directory.path(), &format!("{line} --json")).end().failed(2, cause);
    }
}

#[test]
fn what_the_environment_lacks() {
    for (variable, value, line, cause) in [
        ("CUDA_VISIBLE_DEVICES", "", "transfer --backend cuda", "CUDA"),
        ("CUDA_VISIBLE_DEVICES", "", "bench --memory cuda", "CUDA"),
        ("KVFERRY_UCX_LIBRARY", "/missing", "transfer --backend ucx --ctx tp2", "UCX"),
        ("KVFERRY_SECRET", "short", "transfer --side ctx --listen 127.0.0.1:0", "16 bytes"),
    ] {
        let mut command = command(&std::env::temp_dir(), BINARY, &format!("{line} --json"));
        Running::start(command.env(variable, value)).end().failed(2, cause);
    }
}

#[test]
fn inconsistent_files() {
    type Change = fn(&mut Vec<Entry>);
    let cases: [(Change, &str); 9] = [
        (|it| it.clear(), "no tensor layers.0.key"),
        (|it| it.truncate(5), "no tensor layers.2.value"),
        (|it| drop(it.drain(2..4)), "no tensor layers.1.key"),
        (|it| it.push(("layers.0.scale".into(), Dtype::U8, vec![1])), "layers.0.scale"),
        (|it| it[2].2 = vec![2, 11, 4], "layers.1.key has 11 tokens"),
        (|it| it[3].2 = vec![3, 10, 4], "layers.1.value has 3 heads"),
        (|it| it[0].2 = vec![2, 2, 10, 4], "not [heads, tokens, head_dim]"),
        (|it| it[0].2 = vec![2, 0, 4], "is empty"),
        (|it| *it = entries(1, Dtype::F4, &[2, 10, 3]), "layer 0 key"),
    ];
    for (change, cause) in cases {
        let mut entries = good();
        change(&mut entries);
        let directory = directory_with(&entries);
        kvferry(directory.path(), "transfer --input in.safetensors --json").end().failed(2, cause);
    }
}

#[test]
fn cut_files() {
    let directory = directory_with(&good());
    let whole = std::fs::read(directory.path().join("in.safetensors")).unwrap();
    for length in [0, 5, 40, whole.len() - 1] {
        std::fs::write(directory.path().join("cut"), &whole[..length]).unwrap();
        kvferry(directory.path(), "transfer --input cut --json").end().failed(2, "cut short");
    }
}
