//! What the link core knows about its own rank.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::error::{ensure, printable};
use crate::proto::RankId;
use crate::wire::Member;
use crate::{Backend, Config, Layout, Result};

/// Ticks in one peer timeout.
pub const TICKS_PER_TIMEOUT: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinkConfig {
    pub(super) rank_id: RankId,
    pub(super) layout: Arc<Layout>,
    /// The team's directory, by rank.
    pub(super) members: Arc<Vec<Member>>,
    pub(super) model: Option<String>,
    pub(super) backends: Vec<Backend>,
    allowed_peers: Option<Vec<IpNet>>,
    pub(super) max_peers: usize,
    pub(super) max_half_open: usize,
    /// The most declines that wait for one team's links.
    pub(super) max_declines: usize,
    /// The whole ticks for which a link may be idle. Only some models have none.
    pub idle_ticks: Option<u64>,
    /// The whole ticks for which ctx is taken to keep a decline that has come before its send.
    pub(super) parking_ticks: u64,
}

impl LinkConfig {
    pub fn new(
        rank_id: RankId,
        layout: Arc<Layout>,
        members: Vec<Member>,
        config: &Config,
    ) -> Result<Self> {
        let tick = (config.peer_timeout / TICKS_PER_TIMEOUT).as_nanos();
        let ticks = |time: Duration| time.as_nanos().div_ceil(tick) as u64;
        Ok(Self {
            rank_id,
            layout,
            members: Arc::new(members),
            model: config.model.clone(),
            backends: config.backends.clone(),
            allowed_peers: config.allowed_networks()?,
            max_peers: config.max_peers,
            max_half_open: config.max_half_open,
            max_declines: config.max_requests,
            idle_ticks: Some(ticks(config.idle_timeout)),
            parking_ticks: ticks(config.kv_transfer_timeout),
        })
    }

    /// Counts one more idle tick, and says whether that is too many.
    pub(super) fn expires(&self, idle: &mut u64) -> bool {
        self.idle_ticks.is_some_and(|limit| {
            *idle += 1;
            *idle > limit
        })
    }

    /// Whether `allowed_peers` covers an address (R33).
    pub(super) fn may_dial(&self, address: &SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        self.allowed_peers.as_ref().is_none_or(|all| all.iter().any(|it| it.contains(&ip)))
    }

    /// Compares a ctx rank's model with this rank's, if both name one (R34).
    pub(super) fn check_model(&self, theirs: Option<&str>) -> Result<()> {
        let Some((ours, theirs)) = self.model.as_deref().zip(theirs) else { return Ok(()) };
        ensure!(
            ours == theirs,
            Incompatible,
            "model: ctx has `{}`, gen has `{}`",
            printable(theirs),
            printable(ours)
        );
        Ok(())
    }
}
