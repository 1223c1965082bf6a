//! Exports transceivers' metrics through `prometheus-client`, and prints one scrape.
//!
//! A server answers `GET /metrics` with the same text.

use std::fmt;
use std::sync::Arc;

use kvferry::{
    Cause, Config, Element, Geometry, Memory, Metrics, Paging, Pool, ReceiveRequest, SendRequest,
    Shard, Transceiver,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;

/// Takes a fresh snapshot at each scrape.
#[derive(Debug)]
struct Exporter(Arc<Transceiver>);

impl Collector for Exporter {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        let metrics = self.0.metrics();
        gauges(&metrics, &mut out)?;
        counters(&metrics, &mut out)?;
        latencies(&metrics, &mut out)
    }
}

fn gauges(metrics: &Metrics, out: &mut DescriptorEncoder) -> fmt::Result {
    for (name, help, value) in [
        ("open_sends", "Sends in progress", metrics.sends.open),
        ("open_receives", "Receives in progress", metrics.receives.open),
        ("blocks", "Blocks in the pool", metrics.usage.blocks),
        ("held_blocks", "Blocks that are not free", metrics.usage.held),
        ("quarantined_blocks", "Blocks that a copy may still touch", metrics.quarantined_blocks),
        ("unclaimed", "Asks and declines that wait for a send", metrics.unclaimed),
        ("links", "Links that are set up", metrics.links),
    ] {
        out.encode_descriptor(name, help, None, Gauge)?.encode_gauge(&value)?;
    }
    Ok(())
}

fn counters(metrics: &Metrics, out: &mut DescriptorEncoder) -> fmt::Result {
    let Metrics { sends, receives, .. } = metrics;
    for (name, help, value) in [
        ("completed_sends", "Sends that completed", sends.completed),
        ("completed_receives", "Receives that completed", receives.completed),
        ("sent_bytes", "Cache bytes of completed sends", sends.bytes),
        ("received_bytes", "Cache bytes of completed receives", receives.bytes),
    ] {
        let mut counter = out.encode_descriptor(name, help, None, Counter)?;
        counter.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
    }
    for (name, help, by_cause) in [
        ("failed_sends", "Sends that failed", &sends.failed),
        ("failed_receives", "Receives that failed", &receives.failed),
        ("refused_sends", "Sends that were not admitted", &sends.refused),
        ("refused_receives", "Receives that were not admitted", &receives.refused),
        ("closed_connections", "Connections that have closed", &metrics.closed_connections),
    ] {
        let mut family = out.encode_descriptor(name, help, None, Counter)?;
        // A series that starts at zero lets a rate see its first failure.
        for cause in Cause::ALL {
            let (labels, count) = ([("cause", cause.name())], by_cause.get(cause).unwrap_or(&0));
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(count, None)?;
        }
    }
    let help = "Back ends that were passed over as busy, or for a failed path";
    let mut family = out.encode_descriptor("failed_setups", help, None, Counter)?;
    for backend in kvferry::Backend::ALL {
        let labels = [("backend", backend.name())];
        let count = metrics.failed_setups.get(backend).unwrap_or(&0);
        family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(count, None)?;
    }
    Ok(())
}

fn latencies(metrics: &Metrics, out: &mut DescriptorEncoder) -> fmt::Result {
    for (name, side) in [("send_seconds", &metrics.sends), ("receive_seconds", &metrics.receives)] {
        let (latency, help) = (&side.latency, "From submission to completion");
        out.encode_descriptor(name, help, None, Histogram)?.encode_histogram::<NoLabelSet>(
            latency.sum().as_secs_f64(),
            latency.count(),
            &Vec::from_iter(latency.buckets()),
            None,
        )?;
    }
    Ok(())
}

/// Completes one request and cancels another, on a rank that is its own peer.
fn scrape() -> Result<String, Box<dyn std::error::Error>> {
    let model = Geometry::attention(2, 4, 64, Element::Bf16);
    let pool = Pool::new(model.layout(Shard::WHOLE, Paging::new(64, 16))?, Memory::Host)?;
    let rank = Arc::new(Transceiver::new(&pool, Config::default())?);
    let mut registry = Registry::with_prefix("kvferry");
    registry.register_collector(Box::new(Exporter(rank.clone())));

    let sending = rank.respond_and_send_async(SendRequest::new(1, pool.allocate(100)?))?;
    let request = ReceiveRequest::new(sending.ticket().clone(), pool.allocate(100)?);
    rank.request_and_receive_sync(request)?;
    sending.wait()?;
    rank.respond_and_send_async(SendRequest::new(2, pool.allocate(100)?))?.cancel();

    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    print!("{}", scrape()?);
    Ok(())
}

#[test]
fn a_scrape_has_counters_gauges_and_histograms() {
    let page = scrape().unwrap();
    for line in [
        "kvferry_received_bytes_total 204800",
        "kvferry_failed_sends_total{cause=\"cancelled\"} 1",
        "kvferry_receive_seconds_bucket{le=\"+Inf\"} 1",
        "kvferry_held_blocks 0",
    ] {
        assert!(page.lines().any(|it| it == line), "no `{line}` in\n{page}");
    }
}
