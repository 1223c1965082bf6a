//! Says who sent what to whom.

use std::collections::BTreeSet;

use kvferry::{Layout, Side, State};
use serde_json::json;

use super::{Account, Task};
use crate::cache::Cache;
use crate::exit::Summary;
use crate::job::{Job, RankId, Workload};
use crate::ranks::Exchange;
use crate::units::show_bytes;

pub(super) fn summarise(
    job: &Job,
    cache: &Cache,
    task: &Task,
    Account { mut moved, checked_bytes }: Account,
    error: Option<anyhow::Error>,
) -> Summary {
    // Both sides tell of the same exchanges, and gen's clock is the one that counts.
    let has_gen = moved.iter().any(|(rank_id, _)| rank_id.side == Side::Gen);
    moved.retain(|(rank_id, _)| rank_id.side == Side::Gen || !has_gen);
    let seconds = moved.iter().map(|(_, it)| it.seconds).fold(0.0, f64::max);
    let mut exchanges: Vec<Exchange> = moved.into_iter().flat_map(|(_, it)| it.exchanges).collect();
    exchanges.sort_by_key(|exchange| (exchange.ctx_rank, exchange.gen_rank));
    let bytes: u64 = exchanges.iter().map(|exchange| exchange.bytes).sum();
    let failure = error.map(|error| format!("{error:#}"));
    let state = if failure.is_none() { State::Completed } else { State::TransError };

    let Workload { source, ctx, r#gen } = &job.workload;
    let (layers, tokens) = (cache.geometry.layers(), cache.tokens);
    let mut lines = vec![
        format!("{source}: {layers} layers, {tokens} tokens"),
        format!("ctx {ctx} -> gen {gen}"),
    ];
    lines.extend(exchanges.iter().map(|exchange| describe(job, cache, exchange)));
    if !exchanges.is_empty() {
        lines.push(Exchange::distinct(&exchanges, choice, "\n"));
    }
    let (size, checked) = (show_bytes(bytes), show_bytes(checked_bytes));
    let time = std::time::Duration::from_secs_f64(seconds);
    lines.push(match failure {
        Some(_) => state.to_string(),
        None if has_gen => {
            format!("{state}: {size} in {time:.1?}; all {checked} of gen's pools are right")
        }
        None => format!("{state}: {size} in {time:.1?}; gen checks the bytes"),
    });
    let json = json!({
        "state": state.to_string(),
        "backend": Exchange::backends(&exchanges, job),
        "bytes": bytes,
        "seconds": seconds,
        "checked_bytes": checked_bytes,
        "memory": job.memory,
        "workflow": task.workflow,
        "legs": exchanges,
        "error": failure,
    });
    Summary { text: lines.join("\n") + "\n", json, failure }
}

fn choice(Exchange { backend, transport, why, .. }: &Exchange) -> String {
    match transport.as_str() {
        "" => format!("back end {backend}"),
        _ => format!("back end {backend} over {transport} ({why})"),
    }
}

fn describe(job: &Job, cache: &Cache, exchange: &Exchange) -> String {
    let Exchange { ctx_rank, gen_rank, ref backend, bytes, .. } = *exchange;
    let layout = |side, rank| job.layout(cache, RankId { side, rank }).ok();
    let layouts = layout(Side::Ctx, ctx_rank).zip(layout(Side::Gen, gen_rank));
    let what = layouts.map(|(ctx, r#gen)| common_part(&ctx, &r#gen)).unwrap_or_default();
    format!(
        "  ctx {ctx_rank:<2} -> gen {gen_rank:<2} {:>10}  {backend:4}  {what}",
        show_bytes(bytes)
    )
}

/// The layers and heads that both ranks hold.
fn common_part(ours: &Layout, theirs: &Layout) -> String {
    let (mut layers, mut heads) = (BTreeSet::new(), BTreeSet::new());
    for buffer in ours.buffers() {
        let Some(other) = theirs.buffer(buffer.layer, buffer.role) else { continue };
        layers.insert(buffer.layer);
        heads.extend(buffer.heads.clone().filter(|head| other.heads.contains(head)));
    }
    format!("{}, {}", span("layer", &layers), span("head", &heads))
}

fn span(noun: &str, numbers: &BTreeSet<u32>) -> String {
    match numbers.first().zip(numbers.last()) {
        Some((first, last)) if first < last => format!("{noun}s {first}-{last}"),
        Some((only, _)) => format!("{noun} {only}"),
        None => format!("no {noun}"),
    }
}
