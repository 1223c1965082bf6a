//! A transceiver's settings.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};
use std::time::Duration;

use ipnet::IpNet;

use crate::error::{ensure, error, from_os, printable};
use crate::limits::{MAX_MODEL_BYTES, MAX_TCP_SOCKETS};
use crate::{Backend, Cause, Result, Secret};

/// Longer waits are cut to this, which keeps instants from overflowing.
pub(crate) const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

const MIN_STAGING_BYTES: u64 = 64 << 20;

/// Settings, checked when a [`Transceiver`](crate::Transceiver) starts.
///
/// ```
/// let mut config = kvferry::Config::default();
/// config.kv_transfer_timeout = std::time::Duration::from_secs(5);
/// config.validate()?;
/// # Ok::<(), kvferry::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The `host:port` to listen on; port 0 takes a free one. Any address but loopback needs a
    /// [`secret`](Self::secret). Default `127.0.0.1:0`.
    pub listen: String,
    /// The `host` or `host:port` at which peers reach this rank, if that is not where it listens.
    /// A wildcard such as `0.0.0.0` is refused.
    pub advertise: Option<String>,
    /// Both ends of every connection prove that they know it.
    pub secret: Option<Secret>,
    /// Listen beyond loopback with no secret. Whoever can connect can then read the cache.
    pub allow_unauthenticated: bool,
    /// The networks that this rank may dial, each an address or a CIDR such as `10.0.0.0/8`. They
    /// apply after name resolution, to a ticket's address and to those of its team's other ranks.
    /// Default `None`, which allows all.
    pub allowed_peers: Option<Vec<String>>,
    /// The back ends that may be used. Gen tries them in this order. Default [`Backend::ALL`].
    pub backends: Vec<Backend>,
    /// Names the weights and the page format. If both sides give one, they must be equal, or a
    /// receive fails as incompatible. It has 1 to 512 bytes. A peer of wire version 1 gives none.
    pub model: Option<String>,
    /// The ranks of a team never vote, and each reports its own outcome: for engines that merge
    /// outcomes themselves. All ranks of a team must set it alike. Default false.
    pub independent_ranks: bool,
    /// How long holds may keep a send past its deadline, from the first. Default 1 hour.
    pub max_hold_time: Duration,
    /// The most holds that this rank makes, and the most that it grants. Default 65,536.
    pub max_holds: usize,
    /// A request's deadline, from its submission, unless it sets its own. Default 60 s.
    pub kv_transfer_timeout: Duration,
    /// How long a ctx poll waits for at least n requests, unless it sets a bound. Default 1 s.
    pub kv_transfer_sender_future_timeout: Duration,
    /// The same for a gen poll. Default 5 s.
    pub kv_transfer_poll_interval: Duration,
    /// A peer that is silent for this long, heartbeats included, is lost. Default 10 s.
    pub peer_timeout: Duration,
    /// A link that no request or hold has needed for this long is closed, and the next request
    /// dials again. The shorter of the two sides' settings counts. Default 10 minutes.
    pub idle_timeout: Duration,
    /// How long a failed request waits for its own copies to stop before its blocks go to
    /// quarantine, and how long shutdown waits for peers to unmap the pool. Default 5 s.
    pub drain_timeout: Duration,
    /// How long one all-gather may wait for the team's other ranks. Default 60 s.
    pub agreement_timeout: Duration,
    /// How long a thread keeps polling after its last work before it sleeps, which saves a wake-up
    /// at each step of a request. Default 2 ms with 8 cores or more, and 0.1 ms with fewer.
    pub spin: Duration,
    /// Compare checksums of ctx's pool and gen's. On if either side of a link sets it.
    pub checksums: bool,
    /// The most scratch memory for packing chunks, host and device together. At least 64 MiB;
    /// default 384 MiB.
    pub staging_bytes: u64,
    /// How many sockets, each with a thread, carry a `tcp` link's large chunks: 1 to 16. If both
    /// sides set it, the smaller counts. Default `None`: 6 if either pool is on a device, else 1.
    pub tcp_sockets: Option<u32>,
    /// The share of the GPU's multiprocessors that copies may use, in (0, 1]. Default 1.
    pub gpu_share: f32,
    /// The most open requests, sends and receives together. Default 65,536.
    pub max_requests: usize,
    /// The most asks from one peer that may wait for their sends. Default 16,384.
    pub max_unclaimed_asks: usize,
    /// The most links, accepted and dialled together. Idle ones give way. Default 2,048.
    pub max_peers: usize,
    /// The most connections that have not authenticated yet; the oldest goes first. Default 256.
    pub max_half_open: usize,
}

impl Default for Config {
    fn default() -> Self {
        let spare_cores = std::thread::available_parallelism().is_ok_and(|cores| cores.get() >= 8);
        Self {
            listen: "127.0.0.1:0".into(),
            advertise: None,
            secret: None,
            allow_unauthenticated: false,
            allowed_peers: None,
            backends: Backend::ALL.to_vec(),
            model: None,
            independent_ranks: false,
            max_hold_time: Duration::from_secs(3600),
            max_holds: 1 << 16,
            kv_transfer_timeout: Duration::from_secs(60),
            kv_transfer_sender_future_timeout: Duration::from_secs(1),
            kv_transfer_poll_interval: Duration::from_secs(5),
            peer_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(600),
            drain_timeout: Duration::from_secs(5),
            agreement_timeout: Duration::from_secs(60),
            spin: Duration::from_micros(if spare_cores { 2000 } else { 100 }),
            checksums: false,
            staging_bytes: 384 << 20,
            tcp_sockets: None,
            gpu_share: 1.0,
            max_requests: 1 << 16,
            max_unclaimed_asks: 1 << 14,
            max_peers: 2048,
            max_half_open: 256,
        }
    }
}

impl Config {
    /// Names the first field that is out of range.
    pub fn validate(&self) -> Result<()> {
        for (field, value) in [
            ("kv_transfer_timeout", self.kv_transfer_timeout),
            ("kv_transfer_sender_future_timeout", self.kv_transfer_sender_future_timeout),
            ("kv_transfer_poll_interval", self.kv_transfer_poll_interval),
            ("max_hold_time", self.max_hold_time),
            ("peer_timeout", self.peer_timeout),
            ("idle_timeout", self.idle_timeout),
            ("drain_timeout", self.drain_timeout),
            ("agreement_timeout", self.agreement_timeout),
        ] {
            let allowed = (Duration::from_millis(1)..=FOREVER).contains(&value);
            ensure!(allowed, InvalidInput, "{field} is {value:?}, not 1 ms to a year");
        }
        for (field, value) in [
            ("backends", self.backends.len()),
            ("max_requests", self.max_requests),
            ("max_unclaimed_asks", self.max_unclaimed_asks),
            ("max_holds", self.max_holds),
            ("max_peers", self.max_peers),
            ("max_half_open", self.max_half_open),
        ] {
            ensure!(value > 0, InvalidInput, "{field} must allow at least one");
        }
        let Self { spin, staging_bytes: staging, gpu_share: share, .. } = *self;
        ensure!(spin <= FOREVER, InvalidInput, "spin is {spin:?}, more than a year");
        ensure!(
            (MIN_STAGING_BYTES..1 << 40).contains(&staging),
            InvalidInput,
            "staging_bytes is {staging}, not 64 MiB to 1 TiB"
        );
        ensure!(share > 0.0 && share <= 1.0, InvalidInput, "gpu_share is {share}, not in (0, 1]");
        if let Some(count) = self.tcp_sockets {
            let allowed = (1..=MAX_TCP_SOCKETS).contains(&count);
            ensure!(allowed, InvalidInput, "tcp_sockets is {count}, not 1 to {MAX_TCP_SOCKETS}");
        }
        if let Some(bytes) = self.model.as_ref().map(String::len) {
            let allowed = (1..=MAX_MODEL_BYTES).contains(&bytes);
            ensure!(allowed, InvalidInput, "model has {bytes} bytes, not 1 to {MAX_MODEL_BYTES}");
        }
        self.allowed_networks().map(drop)
    }

    pub(crate) fn allowed_networks(&self) -> Result<Option<Vec<IpNet>>> {
        let parse = |text: &String| {
            let address = || text.parse().map(|ip: IpAddr| ip.to_canonical().into());
            text.parse().or_else(|_| address()).map_err(|_| {
                let text = printable(text);
                error!(InvalidInput, "allowed_peers has `{text}`, not an IP address or a CIDR")
            })
        };
        self.allowed_peers.as_ref().map(|all| all.iter().map(parse).collect()).transpose()
    }

    /// Binds an address that these settings allow.
    pub(crate) fn bind(&self, address: &str) -> Result<(TcpListener, SocketAddr)> {
        let failed =
            |why| from_os(Cause::InvalidInput, &format!("cannot listen on `{address}`"), &why);
        let candidates: Vec<SocketAddr> = address.to_socket_addrs().map_err(failed)?.collect();
        ensure!(
            candidates.iter().all(is_loopback)
                || self.secret.is_some()
                || self.allow_unauthenticated,
            InvalidInput,
            "`{address}` is not loopback: set a secret, or allow_unauthenticated"
        );
        let listener = TcpListener::bind(&candidates[..]).map_err(failed)?;
        // The standard backlog of 128 overflows when a large team dials at once.
        rustix::net::listen(&listener, libc::SOMAXCONN).map_err(|why| failed(why.into()))?;
        listener.set_nonblocking(true).map_err(failed)?;
        let bound = listener.local_addr().map_err(failed)?;
        Ok((listener, bound))
    }

    /// The `host:port` that goes into tickets.
    pub(crate) fn advertised(&self, bound: SocketAddr) -> Result<String> {
        let Some(name) = &self.advertise else {
            let wildcard = bound.ip().is_unspecified();
            ensure!(!wildcard, InvalidInput, "listening on {bound} needs an address to advertise");
            return Ok(bound.to_string());
        };
        let address = match name.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
            Err(_) if name.contains(':') && !name.ends_with(']') => name.clone(),
            Err(_) => format!("{name}:{}", bound.port()),
        };
        let plain = |c: char| c.is_ascii_graphic() && c != '/';
        let split = address.rsplit_once(':');
        ensure!(
            split.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
                && address.chars().all(plain),
            InvalidInput,
            "advertise is `{name}`, not HOST or HOST:PORT"
        );
        ensure!(
            !split.is_some_and(|(host, _)| is_wildcard(host)),
            InvalidInput,
            "advertise is `{name}`, a wildcard: a peer that dials it reaches its own host"
        );
        Ok(address)
    }
}

fn is_wildcard(host: &str) -> bool {
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    // The system's resolver also reads `0` and `0.0` as that address.
    ip.is_ok_and(|ip| ip.to_canonical().is_unspecified()) || host.chars().all(|c| "0.".contains(c))
}

pub(crate) fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}
