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

/// A ready connection to one run of one peer. A transceiver never uses an id twice.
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

/// Says that some layers are computed up to a token. Parts add up; none takes anything back.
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
/// Any ctx rank may supply them. Gen gets those of the lowest rank that did; empty ones count as
/// none. If two ranks give different ones, gen logs a warning.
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

/// Tells one receive from the others of its gen team. All of the team's ranks give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReceiveName {
    /// Gen's id for the receive: the ticket's, unless gen chose another.
    pub id: RequestId,
    /// How many receives with this id have failed in a row.
    pub retry: u32,
}

impl From<RequestId> for ReceiveName {
    fn from(id: RequestId) -> Self {
        Self { id, retry: 0 }
    }
}

/// One gen rank's request for its share of a send.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ask {
    pub id: RequestId,
    pub attempt: Attempt,
    pub epoch: Option<TicketEpoch>,
    pub rank_id: RankId,
    pub want: Arc<Want>,
    pub receive: ReceiveName,
    /// The send may be longer than the want.
    pub prefix: bool,
    /// The asker speaks wire version 1: it never confirms, counts no retries and takes tables once.
    #[serde(skip)]
    pub version_1: bool,
}

/// Says that one gen rank will not ask. A reason with the cause `declined` is the caller's choice;
/// any other is the failure of a receive, which may be retried.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Decline {
    pub id: RequestId,
    pub epoch: Option<TicketEpoch>,
    /// The declining team, which cannot end a send that another team has claimed.
    pub instance: u64,
    #[serde(with = "on_wire")]
    pub reason: Error,
    pub receive: ReceiveName,
    /// Absent in wire version 1.
    pub rank: Option<u32>,
}

/// New entries for a stretch of one group's block table.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TableUpdate {
    pub group: u32,
    /// The position of the first entry.
    pub first: u32,
    pub blocks: Vec<Option<u32>>,
}

/// Lets gen take a part that is ready.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Offer {
    pub attempt: Attempt,
    pub part: Part,
    /// Present in the first offer on a mapped link.
    #[serde(deserialize_with = "some_tables")]
    pub tables: Option<Arc<Tables>>,
    /// Present in the last offer, if this rank has any.
    pub aux: Option<Arc<Aux>>,
    /// In later offers on a mapped link, the blocks that the send has gained since the last.
    #[serde(deserialize_with = "at_most::<MAX_GROUPS, _, _, _>")]
    pub updates: Vec<TableUpdate>,
    /// The send's length, if gen asked for fewer tokens.
    pub send_tokens: Option<u32>,
}

impl Offer {
    /// An offer that carries nothing but its part.
    pub fn new(attempt: Attempt, part: Part) -> Self {
        Self { attempt, part, tables: None, aux: None, updates: Vec::new(), send_tokens: None }
    }
}

/// Ctx's word that it kept the blocks unchanged for as long as one flow read them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Seal {
    pub digest: u64,
    /// The ctx rank's attempt, by which gen's ranks check that they read one send. 0 in version 1.
    pub send: u64,
    /// The send outlives receives, so it needs to hear whether this one completes.
    pub confirm: bool,
}

/// For `#[serde(deserialize_with)]`: tables with no more groups than a layout may have.
pub fn some_tables<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Arc<Tables>>, D::Error> {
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
    /// The receive has completed on this gen rank. It answers a seal that asked for it.
    Confirm {
        id: RequestId,
        attempt: Attempt,
    },
    /// Keep the ticket's send past its deadline.
    Hold {
        id: RequestId,
        attempt: Attempt,
        epoch: Option<TicketEpoch>,
    },
    /// Ends a hold.
    Release {
        id: RequestId,
        attempt: Attempt,
    },
}

/// From ctx to gen. The attempt is always gen's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ToGen {
    Offer(Offer),
    Sealed {
        attempt: Attempt,
        seal: Seal,
    },
    /// No seal will come, or the hold has ended.
    Revoke {
        attempt: Attempt,
        #[serde(with = "on_wire")]
        reason: Error,
    },
}

impl ToGen {
    pub fn attempt(&self) -> Attempt {
        match *self {
            Self::Offer(Offer { attempt, .. })
            | Self::Sealed { attempt, .. }
            | Self::Revoke { attempt, .. } => attempt,
        }
    }
}
