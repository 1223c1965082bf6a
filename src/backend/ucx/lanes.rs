//! Which transports UCX chose for an endpoint.

use std::fmt;

/// The roles in which a lane carries data, rather than keep-alives or set-up.
const DATA_ROLES: &[&str] = &["am", "am_bw", "rma_bw", "rkey_ptr"];

/// Each data lane's `transport/device`.
pub struct Lanes(Vec<String>);

impl Lanes {
    /// Reads UCX's printed report, because UCX 1.13 has no call that lists the lanes.
    /// Takes lines such as `# lane[0]:  2:sysv/memory.0 md[2] -> md[2]/sysv am am_bw#0`.
    pub fn parse(report: &str) -> Self {
        let carries_data =
            |word: &str| DATA_ROLES.contains(&word.split_once('#').map_or(word, |(role, _)| role));
        let name = |line: &str| {
            let mut words = line.split_once("lane[")?.1.split_whitespace().skip(1);
            let (name, _path) = words.next()?.split_once(':')?.1.rsplit_once('.')?;
            words.any(carries_data).then(|| name.to_owned())
        };
        let mut names: Vec<_> = report.lines().filter_map(name).collect();
        names.dedup();
        Self(names)
    }

    fn kinds(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|name| name.split('/').next())
    }

    /// Whether any lane leaves the host's memory and buses.
    pub fn use_network(&self) -> bool {
        self.0.is_empty() || self.kinds().any(|kind| kind == "tcp" || is_verbs(kind))
    }

    /// Whether any lane can move device memory by itself.
    pub fn fetch_device_memory(&self) -> bool {
        self.kinds().any(|kind| kind == "cuda_ipc" || is_verbs(kind))
    }

    /// The shortest runs that go faster as a list than packed into one. A pool never meets a
    /// transport that has keys: it would be registered, and every key that UCX makes allows writes.
    pub fn direct_from(&self) -> u64 {
        let keyless = |kind| matches!(kind, "posix" | "sysv" | "tcp" | "cuda_ipc" | "cuda_copy");
        match self.kinds().next().filter(|_| self.kinds().all(keyless)) {
            Some("posix" | "sysv") => 4 << 10,
            Some("tcp") => 16 << 10,
            _ => u64::MAX,
        }
    }
}

pub fn is_verbs(kind: &str) -> bool {
    ["rc_", "dc_", "ud_", "gga_", "srd"].iter().any(|prefix| kind.starts_with(prefix))
}

pub fn needs_own_worker(kind: &str) -> bool {
    matches!(kind, "posix" | "sysv" | "xpmem" | "tcp")
}

impl fmt::Display for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { f.pad("unknown transports") } else { f.pad(&self.0.join(" + ")) }
    }
}
