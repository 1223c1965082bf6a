//! What the link core knows about its own rank.

use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::error::{ensure, printable};
use crate::proto::RankId;
use crate::wire::Member;
use crate::{Backend, Config, Layout, Result};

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
}

impl LinkConfig {
    pub fn new(
        rank_id: RankId,
        layout: Arc<Layout>,
        members: Vec<Member>,
        config: &Config,
    ) -> Result<Self> {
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
