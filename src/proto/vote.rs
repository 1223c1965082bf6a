//! Rank agreement. A ruling depends on one round's ballots alone, so every rank reaches the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{RequestId, Side};
use crate::error::{error, on_wire};
use crate::{Cause, Error, Origin};

/// The send that a receive has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SendName {
    pub instance: u64,
    pub id: RequestId,
    /// Ctx rank 0's attempt, which tells sends of one id apart.
    pub attempt: u64,
}

/// What a rank has moved. A request completes only if this is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub tokens: u32,
    /// Absent in a send.
    pub source: Option<SendName>,
}

impl fmt::Display for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens", self.tokens)?;
        self.source.map_or(Ok(()), |SendName { instance, id, attempt }| {
            write!(f, " of request {id} (attempt {attempt}) from instance {instance:x}")
        })
    }
}

/// How a request has ended on one rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stance {
    Done(Content),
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
    /// An earlier round carried `Overdue`, so a rank that still has no vote never had the request.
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

/// Rules on one request from one round's votes alone (R22). A rank that is still absent two rounds
/// after the deadline is not waited for (R23).
fn rule(votes: &BTreeMap<u32, &Vote>, size: u32) -> Option<Ruling> {
    let failures = votes.iter().filter_map(|(&rank, vote)| match &vote.stance {
        Stance::Done(_) => None,
        Stance::Failed(error) | Stance::Draining(error) => Some((vote.echo, rank, error)),
    });
    // `stale_ticket` comes last: one rank's failure ends the send, and a slower rank then sees that.
    let failure = failures
        .min_by_key(|&(echo, rank, error)| (echo, error.cause() == Cause::StaleTicket, rank))
        .map(|(_, rank, error)| error.clone().at(Origin::Rank(rank)));
    let quiet = votes.values().all(|vote| !matches!(vote.stance, Stance::Draining(_)));
    let (&rank, longest) = votes.iter().max_by_key(|(_, vote)| vote.patience)?;
    match ((0..size).find(|rank| !votes.contains_key(rank)), longest.patience) {
        (None, _) if quiet => {
            Some(failure.or_else(|| disagreement(votes)).map_or(Ruling::Completed, Ruling::Failed))
        }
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

/// The requests of `side` that these ballots end, on the ranks that list them.
pub(super) fn endings(ballots: &[Ballot], side: Side) -> BTreeSet<RequestId> {
    let ends = |ruling: &Ruling| !matches!(ruling, Ruling::Doomed(_));
    let rulings = count(ballots).into_iter();
    rulings.filter(|(of, _, ruling)| *of == side && ends(ruling)).map(|(_, id, _)| id).collect()
}

/// How many of `side`'s requests these ballots end on some rank.
#[cfg(any(test, feature = "internals"))]
pub fn ended_by(ballots: &[Ballot], side: Side) -> u64 {
    endings(ballots, side).len() as u64
}

/// Ranks that each did their part may still have worked on different caches.
fn disagreement(votes: &BTreeMap<u32, &Vote>) -> Option<Error> {
    let mut contents = votes.iter().filter_map(|(&rank, vote)| match vote.stance {
        Stance::Done(content) => Some((rank, content)),
        Stance::Failed(_) | Stance::Draining(_) => None,
    });
    let (first, expected) = contents.next()?;
    let (rank, found) = contents.find(|&(_, content)| content != expected)?;
    Some(error!(
        Incompatible,
        "the ranks disagree on ticket or length: rank {first} has {expected}, rank {rank} has {found}"
    ))
}
