//! What a rank gives to a round, and which rounds end a team's polls and prepares (R25).
//!
//! A *round* is one all-gather. Every round carries all of a rank's votes, whatever made the rank
//! enter it. So ranks need not wait on the same request at the same time, only on each request at
//! some time. Polls and prepares are *collectives*: all ranks make them in the same order, and
//! leave each after the same round.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Ballot, Interest, RequestId, Side, Stance, vote};
use crate::Error;
use crate::error::ensure;

/// In a mass failure, only this many of a ballot's errors keep their text.
const DETAILED_VOTES: usize = 32;

/// A call that every rank of a voting team makes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Waits until `wanted` of a side's requests have ended, or all of them.
    Poll { side: Side, wanted: usize },
    /// Waits until gen has asked for, or given up, one of these unsubmitted requests.
    Prepare(Arc<[RequestId]>),
}

/// Requests that gen has asked for or given up.
pub type Interests = Vec<(RequestId, Interest)>;

/// Why a rank is in a round. `expired` says that its call has waited as long as it may.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Intent {
    /// It is in no collective, and only votes.
    Vote,
    /// Its poll is satisfied if this round ends `remaining` requests of the side.
    Poll {
        side: Side,
        remaining: u64,
        expired: bool,
    },
    Prepare {
        interests: Interests,
        expired: bool,
    },
}

impl Intent {
    fn call_name(&self) -> Option<&'static str> {
        match self {
            Self::Vote => None,
            Self::Poll { side: Side::Ctx, .. } => Some("check_context_transfer_status"),
            Self::Poll { side: Side::Gen, .. } => Some("check_gen_transfer_status"),
            Self::Prepare { .. } => Some("prepare_context_requests"),
        }
    }
}

/// One rank's value in a round.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub intent: Intent,
    /// The rank entered without waiting for news. It only paces rounds.
    pub eager: bool,
    pub ballot: Ballot,
    /// The rank has neither a call nor a request.
    pub at_rest: bool,
}

impl Entry {
    pub(super) fn new(intent: Intent, eager: bool, has_requests: bool, mut ballot: Ballot) -> Self {
        let errors = ballot.iter_mut().filter_map(|vote| match &mut vote.stance {
            Stance::Done(_) => None,
            Stance::Failed(error) | Stance::Draining(error) => Some(error),
        });
        errors.skip(DETAILED_VOTES).for_each(|error| *error = Error::new(error.cause(), ""));
        Self { at_rest: intent == Intent::Vote && !has_requests, intent, eager, ballot }
    }
}

/// A teammate at rest, if this rank is in a call. Such a teammate enters rounds for ever, so a rank
/// stops once every round for an agreement timeout has had one.
pub fn awaited_teammate(ours: &Entry, all: &[Entry]) -> Option<usize> {
    all.iter().position(|entry| entry.at_rest).filter(|_| ours.intent != Intent::Vote)
}

/// How a round ends the collective that every rank is in.
pub(super) enum Conclusion {
    Poll(Side),
    Prepare(Interests),
}

/// Depends on one round's entries alone, so every rank gets the same answer. An error if two ranks
/// are in different collectives, where they would wait for each other for ever.
pub(super) fn conclude(
    intents: &[Intent],
    ballots: &[Ballot],
) -> Result<Option<Conclusion>, Error> {
    let mut calls = intents.iter().filter_map(Intent::call_name);
    let Some(first) = calls.next() else { return Ok(None) };
    for other in calls {
        ensure!(other == first, RankLost, "the ranks are out of step: {first} met {other}");
    }
    Ok(match intents[0] {
        // Some rank has not made the call yet.
        _ if intents.contains(&Intent::Vote) => None,
        Intent::Poll { side, .. } => {
            let endings = vote::endings(ballots, side);
            let satisfied = |(intent, ballot): (&Intent, &Ballot)| {
                let Intent::Poll { remaining, expired, .. } = *intent else { return false };
                // A rank gets nothing from a request that ends without its vote (R23).
                let own = ballot.iter().filter(|it| it.side == side && endings.contains(&it.id));
                let ended = own.count() as u64;
                expired || remaining <= ended
            };
            intents.iter().zip(ballots).any(satisfied).then_some(Conclusion::Poll(side))
        }
        _ => {
            let agreed = agreed_interests(intents);
            let expired =
                intents.iter().any(|it| matches!(it, Intent::Prepare { expired: true, .. }));
            (expired || !agreed.is_empty()).then_some(Conclusion::Prepare(agreed))
        }
    })
}

/// A request is withdrawn if any rank says so, and asked for if all do.
fn agreed_interests(intents: &[Intent]) -> Interests {
    let mut heard: BTreeMap<RequestId, BTreeMap<usize, Interest>> = BTreeMap::new();
    for (rank, intent) in intents.iter().enumerate() {
        if let Intent::Prepare { interests, .. } = intent {
            for &(id, interest) in interests {
                heard.entry(id).or_default().insert(rank, interest);
            }
        }
    }
    let agreed = heard.into_iter().filter_map(|(id, by_rank)| {
        let count = |wanted| by_rank.values().filter(|&&interest| interest == wanted).count();
        if count(Interest::Withdrawn) > 0 {
            Some((id, Interest::Withdrawn))
        } else {
            (count(Interest::Asked) == intents.len()).then_some((id, Interest::Asked))
        }
    });
    agreed.collect()
}
