//! `kvferry doctor`: which back ends work here, and what would make them work better.

use std::fmt::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use kvferry::{Backend, Survey};
use serde_json::{Value, json};

use crate::exit::Summary;
use crate::units::show_bytes;

/// Moves a small request between two processes and checks every byte. Returns its transport.
fn transfer(backend: Backend, memory: &str, transports: Option<&str>) -> Result<String> {
    let output = Command::new(std::env::current_exe()?)
        .args(["transfer", "--json", "--tokens", "64", "--timeout", "30"])
        .args(["--backend", backend.name(), "--memory", memory])
        .envs(transports.map(|it| ("UCX_TLS", it)))
        .stdin(Stdio::null())
        .output()?;
    let summary: Value = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("`kvferry transfer` ended with {}", output.status))?;
    if let Some(error) = summary["error"].as_str() {
        bail!("{error}");
    }
    Ok(summary["legs"][0]["transport"].as_str().context("no byte moved")?.into())
}

/// A usable back end's pools and values of `UCX_TLS`. On loopback, UCX takes RDMA only if made to.
fn trials(backend: Backend, host: &Survey) -> Vec<(&'static str, Option<&'static str>)> {
    let has_rdma = host.ucx_transports.iter().any(|it| it.starts_with("rc_"));
    let (has_gpu, is_ucx) = (!host.gpus.is_empty(), backend == Backend::Ucx);
    let trials = [
        (backend != Backend::Cuda, "host", None),
        (backend != Backend::Shm && has_gpu, "cuda", None),
        (is_ucx && has_rdma, "host", Some("rc")),
        (is_ucx && has_rdma && host.gpu_direct, "cuda", Some("rc,cuda_copy")),
    ];
    trials.into_iter().filter(|it| it.0).map(|it| (it.1, it.2)).collect()
}

/// Returns the back end's lines and its JSON, and adds its failed transfers to the problems.
fn examine(backend: Backend, host: &mut Survey) -> (String, Value) {
    let (probed, mut lines, mut transfers) = (kvferry::probe(backend), String::new(), Vec::new());
    for (memory, transports) in
        probed.iter().flat_map(|_| trials(backend, host)).collect::<Vec<_>>()
    {
        let outcome = transfer(backend, memory, transports).map_err(|why| format!("{why:#}"));
        lines += &match &outcome {
            Ok(transport) => format!("{:16}{memory} memory arrived right over {transport}\n", ""),
            Err(why) => format!("{:16}{memory} memory failed: {why}\n", ""),
        };
        if outcome.is_err() {
            let setting = transports.map(|it| format!("UCX_TLS={it} ")).unwrap_or_default();
            host.problems.push(format!(
                "a transfer failed: for its log, run `{setting}kvferry transfer --backend \
                 {backend} --memory {memory} --log debug`"
            ));
        }
        let (transport, error) = (outcome.as_ref().ok(), outcome.as_ref().err());
        transfers.push(json!({ "memory": memory, "transport": transport, "error": error }));
    }
    // UCX may work on loopback, and yet refuse to start where it sees RDMA devices.
    let starts = probed.is_ok() && !(backend == Backend::Ucx && host.ucx_transports.is_empty());
    let usable = starts && transfers.iter().all(|it| it["error"].is_null());
    let detail = probed.unwrap_or_else(|error| error.detail().into());
    let verdict = if usable { "usable" } else { "unusable" };
    let json = json!({ "usable": usable, "detail": detail, "transfers": transfers });
    (format!("{backend:5} {verdict:9} {detail}\n{lines}"), json)
}

fn describe(host: &Survey) -> String {
    let list = |items: Vec<String>| if items.is_empty() { "none".into() } else { items.join(", ") };
    let port = |(name, active): &(String, bool)| {
        format!("{name} ({})", if *active { "active" } else { "down" })
    };
    let gpu = |(index, (name, others))| format!("{index}: {name}, with peer access to {others:?}");
    let limit = |it: Option<String>| it.unwrap_or_else(|| "unlimited".into());
    let rows = [
        ("RDMA ports", list(host.rdma_ports.iter().map(port).collect())),
        ("UCX transports", list(host.ucx_transports.clone())),
        ("GPUs", list(host.gpus.iter().zip(&host.peer_access).enumerate().map(gpu).collect())),
        ("GPUDirect", if host.gpu_direct { "yes" } else { "no" }.into()),
        ("pinned memory", limit(host.memlock_limit.map(show_bytes))),
        ("descriptors", limit(host.descriptor_limit.map(|it| it.to_string()))),
    ];
    let problems = host.problems.iter().map(|problem| ("problem", problem.clone()));
    rows.into_iter().chain(problems).fold(String::new(), |mut text, (name, value)| {
        let _ = writeln!(text, "{name:15} {value}");
        text
    })
}

pub fn run() -> Summary {
    let (version, mut host) = (env!("CARGO_PKG_VERSION"), Survey::take());
    let (mut text, mut backends) = (format!("kvferry {version}\n"), serde_json::Map::new());
    for &backend in Backend::ALL {
        let (lines, json) = examine(backend, &mut host);
        text += &lines;
        backends.insert(backend.name().into(), json);
    }
    let json = json!({ "version": version, "backends": backends, "host": host });
    Summary { text: text + &describe(&host), json, failure: None }
}
