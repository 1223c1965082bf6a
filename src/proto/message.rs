//! What the two sides say to each other about a request.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use super::TicketEpoch;
use crate::Error;
use crate::bounded::at_most;
use crate::error::on_wire;
use crate::limits::{MAX_AUX_BYTES, MAX_GROUPS};

const MAX_AUX_TOKENS: usize = MAX_AUX_BYTES / 4;

/// The caller's name for a request, the same on every rank of both sides.
pub type RequestId = u64;

/// One submission on one rank. A transceiver never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt(pub u64);

/// Which end of a transfer a request is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The context (prefill) end, which sends.
    Ctx,
    /// The generation (decode) end, which receives.
    Gen,
}

/// One connection to one incarnation of one peer. A transceiver never uses an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link {
    pub id: u64,
    /// Ctx pushes the bytes. Otherwise gen reads them through a mapping.
    pub streamed: bool,
}

/// A rank's place in its team.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RankId {
    /// Random, shared by the team's ranks, and new after a restart.
    pub instance: u64,
    pub rank: u32,
    pub size: u32,
}

/// For each layer group, the block at each position of a request, if the rank holds one.
pub type Tables = Vec<Vec<Option<u32>>>;

/// The tokens that a gen rank wants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Want {
    /// The request's length.
    pub tokens: u32,
    /// For each of gen's layer groups, ascending and disjoint token ranges.
    #[serde(deserialize_with = "at_most::<MAX_GROUPS, _, _, _>")]
    pub ranges: Vec<Vec<Range<u32>>>,
}

/// A claim that some layers are computed up to a token. Parts add up; none takes anything back.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Part {
    pub layers: Range<u32>,
    pub tokens: u32,
}

impl Part {
    /// Everything. It is the last part of every send.
    pub const ALL: Self = Self { layers: 0..u32::MAX, tokens: u32::MAX };
}

/// Small values that arrive with the cache or not at all.
///
/// Any ctx rank may supply them. Gen gets those of the lowest rank that did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Aux {
    /// The first generated token of each beam.
    #[serde(deserialize_with = "at_most::<MAX_AUX_TOKENS, _, _, _>")]
    pub first_tokens: Vec<u32>,
    /// Draft tokens for speculative decoding.
    #[serde(deserialize_with = "at_most::<MAX_AUX_TOKENS, _, _, _>")]
    pub draft_tokens: Vec<u32>,
    /// Anything else.
    #[serde(deserialize_with = "at_most::<MAX_AUX_BYTES, _, _, _>")]
    pub opaque: Vec<u8>,
}

impl Aux {
    pub(crate) fn bytes(&self) -> usize {
        4 * (self.first_tokens.len() + self.draft_tokens.len()) + self.opaque.len()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ask {
    pub id: RequestId,
    pub attempt: Attempt,
    pub epoch: Option<TicketEpoch>,
    pub rank_id: RankId,
    pub want: Arc<Want>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Decline {
    pub id: RequestId,
    pub epoch: Option<TicketEpoch>,
    /// The declining team, which cannot end a send that another team has claimed.
    pub instance: u64,
    #[serde(with = "on_wire")]
    pub reason: Error,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Offer {
    pub attempt: Attempt,
    pub part: Part,
    /// Present in the first offer on a mapped link.
    #[serde(deserialize_with = "some_tables")]
    pub tables: Option<Arc<Tables>>,
    /// Present in the last offer, if this rank has any.
    pub aux: Option<Arc<Aux>>,
}

fn some_tables<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Arc<Tables>>, D::Error> {
    #[derive(Deserialize)]
    struct Bounded(#[serde(deserialize_with = "at_most::<MAX_GROUPS, _, _, _>")] Arc<Tables>);
    Ok(Option::deserialize(from)?.map(|Bounded(tables)| tables))
}

/// From gen to ctx. The attempt is always gen's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ToCtx {
    Ask(Ask),
    /// Every wanted byte of this ctx rank has landed.
    Read {
        id: RequestId,
        attempt: Attempt,
        digest: u64,
    },
    /// Gen gave up after asking.
    Withdraw {
        id: RequestId,
        attempt: Attempt,
        #[serde(with = "on_wire")]
        reason: Error,
    },
    /// Gen will not ask.
    Decline(Decline),
}

/// From ctx to gen. The attempt is always gen's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ToGen {
    Offer(Offer),
    /// Ctx held the blocks for as long as they were being read.
    Sealed {
        attempt: Attempt,
        digest: u64,
    },
    /// No seal will come.
    Revoke {
        attempt: Attempt,
        #[serde(with = "on_wire")]
        reason: Error,
    },
}
