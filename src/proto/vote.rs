//! Rank agreement. A ruling depends on one round's ballots alone, so every rank reaches the same.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{RequestId, Side};
use crate::error::{error, on_wire};
use crate::{Cause, Error, Origin};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stance {
    Done,
    Failed(#[serde(with = "on_wire")] Error),
    /// Failed, but its blocks are not quiet yet.
    Draining(#[serde(with = "on_wire")] Error),
}

/// How long a rank has waited for ranks that do not list a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Patience {
    Waiting,
    /// The deadline has passed. Ranks that hear this fail the request, and so list it next round.
    Overdue,
    /// An earlier round heard `Overdue`, so a rank that is still silent never had the request.
    Spent,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Vote {
    pub side: Side,
    pub id: RequestId,
    pub stance: Stance,
    /// The failure only repeats another rank's.
    pub echo: bool,
    pub patience: Patience,
}

/// Every request that has ended or failed on a rank and has no ruling yet.
pub type Ballot = Vec<Vote>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Ruling {
    Completed,
    Failed(Error),
    /// Failed, and some rank never submitted it.
    Missed(Error),
    /// It will fail once every rank is quiet.
    Doomed(Error),
}

pub(super) fn count(ballots: &[Ballot]) -> Vec<(Side, RequestId, Ruling)> {
    let mut requests: BTreeMap<_, BTreeMap<u32, &Vote>> = BTreeMap::new();
    for (rank, ballot) in (0..).zip(ballots) {
        for vote in ballot {
            requests.entry((vote.side, vote.id)).or_default().insert(rank, vote);
        }
    }
    let size = ballots.len() as u32;
    let rulings = requests.into_iter().map(|(key, votes)| (key, rule(&votes, size)));
    rulings.filter_map(|((side, id), ruling)| Some((side, id, ruling?))).collect()
}

/// Sees one round and nothing else (R22). A spent vote does not wait for an absent rank (R23).
fn rule(votes: &BTreeMap<u32, &Vote>, size: u32) -> Option<Ruling> {
    let failures = votes.iter().filter_map(|(&rank, vote)| match &vote.stance {
        Stance::Done => None,
        Stance::Failed(error) | Stance::Draining(error) => Some((vote.echo, rank, error)),
    });
    // A rank that fails ends the send, which makes the ticket stale for a slower one.
    let failure = failures
        .min_by_key(|&(echo, rank, error)| (echo, error.cause() == Cause::StaleTicket, rank))
        .map(|(_, rank, error)| error.clone().at(Origin::Rank(rank)));
    let quiet = votes.values().all(|vote| !matches!(vote.stance, Stance::Draining(_)));
    let (&rank, longest) = votes.iter().max_by_key(|(_, vote)| vote.patience)?;
    match ((0..size).find(|rank| !votes.contains_key(rank)), longest.patience) {
        (None, _) if quiet => Some(failure.map_or(Ruling::Completed, Ruling::Failed)),
        (Some(absent), Patience::Spent) if quiet => Some(Ruling::Missed(error!(
            RankLate,
            "rank {absent} had not submitted the request by its deadline"
        ))),
        (_, Patience::Waiting) => failure.map(Ruling::Doomed),
        (_, Patience::Overdue | Patience::Spent) => Some(Ruling::Doomed(
            failure.unwrap_or(
                Error::new(Cause::TimedOut, "the deadline passed before every rank had finished")
                    .at(Origin::Rank(rank)),
            ),
        )),
    }
}

/// Why a rank takes part in a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Call {
    /// It waits on a handle, and leaves when that request has its ruling.
    Wait,
    /// It polls one side, and wants `short` more rulings unless its bound has `expired`.
    Poll { side: Side, short: u64, expired: bool },
}

impl Call {
    /// Whether a poll of `side` returns after a round that ended `ruled` of that side's requests.
    /// Every rank gets the same answer, so all of them leave the poll together (R25).
    pub fn poll_is_over(calls: &[Self], side: Side, ruled: u64) -> bool {
        let verdicts: Option<Vec<bool>> = calls
            .iter()
            .map(|call| match *call {
                Self::Poll { side: polled, short, expired } if polled == side => {
                    Some(expired || short <= ruled)
                }
                Self::Poll { .. } | Self::Wait => None,
            })
            .collect();
        verdicts.is_some_and(|verdicts| verdicts.contains(&true))
    }

    /// How many of `side`'s requests these ballots end.
    pub fn ruled(ballots: &[Ballot], side: Side) -> u64 {
        let ends = |ruling: &Ruling| !matches!(ruling, Ruling::Doomed(_));
        count(ballots).iter().filter(|(of, _, ruling)| *of == side && ends(ruling)).count() as u64
    }
}
