//! Status and metrics as plain dictionaries.

use std::collections::BTreeMap;

use kvferry::{Backend, Cause, Metrics, Side, SideMetrics, Status};
use pyo3::prelude::*;
use pyo3::types::PyDict;

type Dict<'py> = PyResult<Bound<'py, PyDict>>;

macro_rules! dict {
    ($py:expr, $($key:ident: $value:expr),* $(,)?) => {{
        let dict = PyDict::new($py);
        $(dict.set_item(stringify!($key), $value)?;)*
        Ok(dict)
    }};
}

fn name(side: Side) -> &'static str {
    if side == Side::Ctx { "ctx" } else { "gen" }
}

fn by_name(counts: BTreeMap<Cause, u64>) -> BTreeMap<&'static str, u64> {
    counts.into_iter().map(|(cause, count)| (cause.name(), count)).collect()
}

pub fn status(py: Python<'_>, status: Status) -> Dict<'_> {
    let requests = status.requests.into_iter().map(|it| {
        dict!(py, id: it.id, side: name(it.side), age: it.age.as_secs_f64(), waits_for: it.waits_for)
    });
    let links = status.links.into_iter().map(|it| {
        dict!(py,
            side: name(it.side),
            address: it.address,
            rank: it.rank,
            backend: it.backend.map(Backend::name),
            transport: it.transport,
            why: it.why,
        )
    });
    dict!(py,
        stopped: status.stopped,
        requests: requests.collect::<PyResult<Vec<_>>>()?,
        links: links.collect::<PyResult<Vec<_>>>()?,
        quarantined: status.quarantined,
    )
}

fn side(py: Python<'_>, side: SideMetrics) -> Dict<'_> {
    dict!(py,
        open: side.open,
        completed: side.completed,
        failed: by_name(side.failed),
        refused: by_name(side.refused),
        bytes: side.bytes,
        latency_buckets: side.latency.buckets().collect::<Vec<_>>(),
        latency_sum: side.latency.sum().as_secs_f64(),
    )
}

pub fn metrics(py: Python<'_>, metrics: Metrics) -> Dict<'_> {
    dict!(py,
        sends: side(py, metrics.sends)?,
        receives: side(py, metrics.receives)?,
        blocks: metrics.usage.blocks,
        held_blocks: metrics.usage.held,
        quarantined_blocks: metrics.quarantined_blocks,
        unclaimed: metrics.unclaimed,
        holds: metrics.holds,
        granted_holds: metrics.granted_holds,
        links: metrics.links,
        closed_connections: by_name(metrics.closed_connections),
        failed_setups: BTreeMap::from_iter(
            metrics.failed_setups.into_iter().map(|(backend, count)| (backend.name(), count))
        ),
    )
}
