//! Which transports UCX chose for an endpoint.

use std::fmt;

/// The roles in which a lane carries data, rather than keep-alives or set-up.
const DATA_ROLES: &[&str] = &["am", "am_bw", "rma_bw", "rkey_ptr"];

pub struct Lanes {
    /// Each data lane's `transport/device`.
    names: Vec<String>,
    /// Whether any of them reads the peer's memory, where others only carry messages.
    reads: bool,
}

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
        let reads = report.lines().any(|line| line.contains("lane[") && line.contains(" rma_bw#"));
        Self { names, reads }
    }

    fn kinds(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|name| name.split('/').next())
    }

    /// Whether any lane leaves the host's memory and buses.
    pub fn use_network(&self) -> bool {
        self.names.is_empty() || self.kinds().any(|kind| kind == "tcp" || is_verbs(kind))
    }

    /// Whether any lane can move device memory by itself.
    pub fn fetch_device_memory(&self) -> bool {
        self.reads && self.kinds().any(|kind| kind == "cuda_ipc" || is_verbs(kind))
    }

    /// Whether a peer that has been given an address could still write there after the endpoint
    /// has closed. A closed socket or queue pair takes nothing, and CUDA IPC reaches no host memory.
    pub fn let_writes_land_late(&self, on_device: bool) -> bool {
        let is_safe = |kind: &str| match kind {
            "posix" | "sysv" | "tcp" | "cuda_copy" => true,
            "cuda_ipc" => !on_device,
            _ => kind.starts_with("rc_") || kind.starts_with("ud_"),
        };
        self.names.is_empty() || !self.kinds().all(is_safe)
    }

    /// Whether any lane has a GPU copy its chunks.
    pub fn use_cuda_ipc(&self) -> bool {
        self.kinds().any(|kind| kind == "cuda_ipc")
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
        let names = self.names.join(" + ");
        f.pad(if names.is_empty() { "unknown transports" } else { &names })
    }
}
