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

    /// The shortest runs that go faster as a list than packed into one.
    pub fn direct_from(&self) -> u64 {
        match self.0.first().and_then(|name| name.split_once('/')) {
            Some(("posix" | "sysv" | "xpmem", _)) => 4 << 10,
            Some(("tcp", _)) => 16 << 10,
            // A network connect info fetches only a single run by itself, and the processor copies a list.
            _ => 256 << 10,
        }
    }
}

impl fmt::Display for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() { f.pad("unknown transports") } else { f.pad(&self.0.join(" + ")) }
    }
}
