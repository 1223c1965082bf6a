//! Where kvferry's defaults differ from UCX's. A user's variable wins over all but one.

use super::library::Version;

/// A key and a value for `ucp_config_modify`.
pub type Setting<'a> = (&'static str, &'a str);

/// The first release with UCX's present protocols. Earlier ones also know a transport's keys only
/// without their prefix.
pub const MODERN: Version = (1, 16);

/// The prefixes of transports' keys, and the transports that take them.
const TRANSPORT_KEYS: &[(&str, &[&str])] =
    &[("MM_", &["posix", "sysv", "xpmem"]), ("TCP_", &["tcp"]), ("CUDA_IPC_", &["cuda_ipc"])];

/// Since Linux 6.5, soft-RoCE repeats the event on which UCX frees a closed queue pair, and UCX
/// 1.22 then frees it twice. Without events, queue pairs stay until their worker ends.
pub const FOR_SOFT_ROCE: Setting = ("IB_ASYNC_EVENTS", "n");

/// The settings to apply, given which environment variables the user has set.
pub fn defaults(
    version: Version,
    loopback_only: bool,
    is_set: impl Fn(&str) -> bool,
) -> Vec<Setting<'static>> {
    // The settings of a group stand or fall together.
    let groups: [&[Setting]; _] = [
        // Without this, an endpoint that reports a lost peer cannot use shared memory.
        &[("MM_ERROR_HANDLING", "y")],
        // Room for all of a link's chunks in flight: a sender that finds the queue full spins.
        &[("MM_FIFO_SIZE", "256")],
        // The receiver fetches. A write by the sender could land after the receiver has given up.
        &[("RNDV_SCHEME", "get_zcopy")],
        &[("TCP_PUT_ENABLE", "n")],
        // The scheme alone leaves writes as a last resort.
        if version >= MODERN { &[("PROTOS", "^rndv/put*,rndv/rkey_ptr/mtype")] } else { &[] },
        // Without NVLink, UCX would otherwise fetch device memory through the host.
        &[("CUDA_IPC_ENABLE_GET_ZCOPY", "on")],
        // Two system calls a chunk, not one for each 8 KiB. The first may not exceed the second.
        &[("TCP_TX_SEG_SIZE", "130K"), ("TCP_RX_SEG_SIZE", "130K")],
        // The driver's thread must not wait for an address that does not answer.
        &[("TCP_CONN_NB", "y")],
        // UCX 1.13 aborts the process when a peer goes in the middle of a zero-copy TCP send.
        if version >= MODERN { &[] } else { &[("ZCOPY_THRESH", "inf")] },
        if loopback_only { &[("NET_DEVICES", "lo")] } else { &[] },
    ];
    let is_users = |&(key, _): &Setting| variables(key).iter().any(|name| is_set(name));
    let kept = groups.into_iter().filter(|group| !group.iter().any(is_users)).flatten().copied();
    // With the cache, losing one link can crash the process.
    kept.chain([("RCACHE_ENABLE", "n")]).collect()
}

/// Whether a value of `UCX_TLS` may leave UCX its TCP transport, the one that listens.
pub fn allows_tcp(transports: Option<&str>) -> bool {
    let names = |list: &str, name| list.split(',').any(|it| it.contains(name));
    transports.is_none_or(|list| list.starts_with('^') || names(list, "tcp") || names(list, "all"))
}

/// A value of `UCX_TLS`, less shared memory and TCP.
pub fn for_shared_workers(transports: Option<&str>) -> String {
    let is_kept = |name: &&str| {
        !["sm", "shm", "mm", "posix", "sysv", "xpmem", "tcp"]
            .contains(&name.trim_start_matches('\\'))
    };
    match transports {
        None | Some("all") => "^mm,tcp".into(),
        Some(denied) if denied.starts_with('^') => format!("{denied},mm,tcp"),
        Some(allowed) => allowed.split(',').filter(is_kept).collect::<Vec<_>>().join(","),
    }
}

/// The environment variables that set a key. A transport's key also goes by its bare name.
fn variables(key: &str) -> Vec<String> {
    let mut names = vec![format!("UCX_{key}")];
    if let Some((bare, transports)) = split(key) {
        names.push(format!("UCX_{bare}"));
        names.extend(transports.iter().map(|name| format!("UCX_{}_{bare}", name.to_uppercase())));
    }
    names
}

fn split(key: &str) -> Option<(&str, &'static [&'static str])> {
    TRANSPORT_KEYS.iter().find_map(|&(prefix, takers)| Some((key.strip_prefix(prefix)?, takers)))
}

/// A key as this release spells it, or `None` if it is for a transport that is not present: UCX
/// would warn of it for every link.
pub fn spelling(key: &str, version: Version, is_present: impl Fn(&str) -> bool) -> Option<&str> {
    let Some((bare, transports)) = split(key) else { return Some(key) };
    // `MM_` names a table that several transports include, and every release knows it.
    let spelled = if version >= MODERN || key.starts_with("MM_") { key } else { bare };
    transports.iter().any(|name| is_present(name)).then_some(spelled)
}
