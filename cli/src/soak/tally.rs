//! A run's figures and findings.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result};
use kvferry::State;
use serde::Serialize;

use super::talk::{Fault, Feature};
use crate::exit::Summary;

/// How many findings are kept in words.
const MAX_FINDINGS: usize = 5;

/// What some processes hold, together.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Footprint {
    /// Without shared pages, which are pools and code, and fill up as they are first touched.
    resident_bytes: u64,
    descriptors: u64,
    mappings: u64,
}

impl Footprint {
    pub fn of(processes: impl Iterator<Item = u32>) -> Result<Self> {
        let mut sum = Self::default();
        for pid in processes {
            let statm = std::fs::read_to_string(format!("/proc/{pid}/statm"))?;
            let pages = |field| statm.split(' ').nth(field)?.parse::<u64>().ok();
            let (resident, shared) = pages(1).zip(pages(2)).context("cannot read statm")?;
            sum.resident_bytes +=
                resident.saturating_sub(shared) * rustix::param::page_size() as u64;
            sum.descriptors += std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64;
            sum.mappings +=
                std::fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().count() as u64;
        }
        Ok(sum)
    }
}

/// What the lasting ranks held after so many requests.
#[derive(Clone, Copy, Debug, Serialize)]
struct Audit {
    requests: u64,
    #[serde(flatten)]
    footprint: Footprint,
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    pub requests: u64,
    pub completed: u64,
    faults: u64,
    pub wrong_bytes: u64,
    pub leaked_blocks: u64,
    pub hung: u64,
    /// Broken promises of any other kind.
    violations: u64,
    process_faults: u64,
    faults_by_kind: BTreeMap<Fault, u64>,
    pub failures_by_cause: BTreeMap<String, u64>,
    /// Failures that no fault explains. An overloaded machine causes some.
    pub unprovoked_failures: u64,
    pub quarantined_requests: u64,
    pub unclean_shutdowns: u64,
    pub bytes_by_backend: BTreeMap<String, u64>,
    features: BTreeMap<Feature, u64>,
    pub seconds: f64,
    early: Option<Footprint>,
    late: Option<Footprint>,
    audits: Vec<Audit>,
    findings: Vec<String>,
}

fn listed(counts: &serde_json::Value) -> String {
    let entries = counts.as_object().into_iter().flatten();
    entries.map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(", ")
}

impl Tally {
    pub fn fault(&mut self, fault: Fault) {
        self.faults += 1;
        self.process_faults += u64::from(fault.strikes_a_process());
        *self.faults_by_kind.entry(fault).or_default() += 1;
    }

    pub fn feature(&mut self, feature: Feature) {
        *self.features.entry(feature).or_default() += 1;
    }

    pub fn count(&self, feature: Feature) -> u64 {
        self.features.get(&feature).copied().unwrap_or_default()
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.count(feature) > 0
    }

    pub fn audited(&mut self, footprint: Footprint) {
        let Self { requests, completed, faults, process_faults, features, .. } = &*self;
        tracing::info!(requests, completed, faults, process_faults, ?features, ?footprint, "audit");
        *if self.audits.is_empty() { &mut self.early } else { &mut self.late } = Some(footprint);
        self.audits.push(Audit { requests: self.requests, footprint });
    }

    pub fn find(&mut self, finding: String) {
        tracing::info!(finding);
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(finding);
        }
    }

    pub fn violation(&mut self, finding: String) {
        self.violations += 1;
        self.find(finding);
    }

    pub fn hang(&mut self, finding: String) {
        self.hung += 1;
        self.find(finding);
    }

    pub fn is_clean(&self) -> bool {
        self.wrong_bytes + self.leaked_blocks + self.hung + self.violations == 0
    }

    pub fn summary(&self) -> Result<Summary> {
        let Self { requests, completed, faults, seconds, .. } = self;
        let Self { wrong_bytes, leaked_blocks, hung, violations, .. } = self;
        let mut json = serde_json::to_value(self)?;
        let verdict = format!(
            "{wrong_bytes} wrong bytes, {leaked_blocks} leaked blocks, {hung} hung, \
             {violations} other violations"
        );
        let mut text = format!(
            "{requests} requests in {seconds:.1} s: {completed} completed, {faults} faults\n{verdict}\n"
        );
        for (label, field) in [
            ("faults", "faults_by_kind"),
            ("failures", "failures_by_cause"),
            ("features", "features"),
            ("bytes", "bytes_by_backend"),
            ("early", "early"),
            ("late", "late"),
        ] {
            writeln!(text, "{label:9}{}", listed(&json[field]))?;
        }
        let failure = if self.is_clean() {
            (*completed == 0).then(|| "no request completed".into())
        } else {
            Some(format!("{verdict}\n{}", self.findings.join("\n")))
        };
        let state = if failure.is_some() { State::TransError } else { State::Completed };
        json["state"] = state.to_string().into();
        json["error"] = failure.clone().into();
        Ok(Summary { text, json, failure })
    }
}
