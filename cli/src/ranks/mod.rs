//! The conversation between `transfer` or `bench` and its rank processes.
//!
//! The parent gives orders and gathers replies. A rank also says now and then that it is alive,
//! so one that has been stopped is noticed even during a long step.

mod child;
mod parent;

use std::time::Duration;

pub use child::Rank;
pub use parent::Ranks;
use serde::{Deserialize, Serialize};

use crate::job::{Job, RankId};

const HEARTBEAT: Duration = Duration::from_millis(250);

/// How a rank is reached, and by whom.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    pub listen: String,
    pub advertise: Option<String>,
    pub secret: Option<Vec<u8>>,
    pub allow_unauthenticated: bool,
    /// Where its team meets, if the parent does not run the whole team.
    pub meeting: Option<String>,
}

/// A rank's first order.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub job: Job,
    pub rank_id: RankId,
    /// Its number on this host, which picks its GPU.
    pub local_rank: u32,
    pub network: Network,
}

impl Assignment {
    /// Every rank of both sides, on loopback, under a secret that nobody else knows.
    pub fn all_local(job: &Job) -> anyhow::Result<Vec<Self>> {
        let mut secret = vec![0; 32];
        getrandom::fill(&mut secret).map_err(|why| anyhow::anyhow!("no random bytes: {why}"))?;
        let network =
            Network { listen: job.config().listen, secret: Some(secret), ..Network::default() };
        let assign = |(local_rank, rank_id)| Self {
            job: job.clone(),
            rank_id,
            local_rank,
            network: network.clone(),
        };
        Ok((0..).zip(job.all_ranks()).map(assign).collect())
    }
}

/// What a request exchanged with one rank of the other side.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exchange {
    pub request: u32,
    pub ctx_rank: u32,
    pub gen_rank: u32,
    pub bytes: u64,
    pub backend: String,
    pub transport: String,
    pub why: String,
}

impl Exchange {
    /// The distinct values of one field, in one string.
    pub fn distinct(
        exchanges: &[Self],
        field: impl Fn(&Self) -> String,
        separator: &str,
    ) -> String {
        let values: std::collections::BTreeSet<_> = exchanges.iter().map(field).collect();
        Vec::from_iter(values).join(separator)
    }

    /// The back ends that moved bytes, or the one that was asked for if none had to.
    pub fn backends(exchanges: &[Self], job: &Job) -> String {
        let used = Self::distinct(exchanges, |exchange| exchange.backend.clone(), "+");
        if used.is_empty() { job.backend.clone() } else { used }
    }
}

#[derive(Serialize, Deserialize)]
enum Event {
    Alive,
    Reply(serde_json::Value),
    Failed { blame: Blame, why: String },
}

/// What a rank's failure is put down to. A later kind explains more than an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Blame {
    AnotherRank,
    Itself,
    BadInput,
}
