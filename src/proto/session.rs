//! One row of the session table: whichever state a request is in.

use super::busy::BusyLease;
use super::closing::{Draining, Voting};
use super::io::Outputs;
use super::receive::{Gated, Locating, Pulling};
use super::send::Offering;
use super::{Attempt, Effect, Flow, Link, Patience, RequestId, Side, Stance, Vote};
use crate::{Error, Origin};

/// A transition's result.
pub(super) type Transition<R> = (Phase<R>, Effect);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Phase<R> {
    Gated(Gated<R>),
    Locating(Locating<R>),
    Pulling(Pulling<R>),
    Offering(Offering<R>),
    Draining(Draining<R>),
    Voting(Voting<R>),
}

impl<R> Phase<R> {
    /// A request that has already failed keeps its first error.
    pub fn fail(self, error: Error, out: &mut Outputs<R>) -> Transition<R> {
        let next = match self {
            Self::Gated(state) => state.fail(error, out),
            Self::Locating(state) => state.fail(error, out),
            Self::Pulling(state) => state.fail(error, out),
            Self::Offering(state) => state.fail(error, out),
            Self::Voting(state) if state.error.is_none() => {
                Self::Voting(Voting { error: Some(error), ..state })
            }
            Self::Draining(_) | Self::Voting(_) => return (self, Effect::Stale),
        };
        (next, Effect::Applied)
    }

    pub fn ended(
        self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Transition<R> {
        match self {
            Self::Pulling(state) => state.ended(flow, index, result, out),
            Self::Offering(state) => state.ended(flow, index, result, out),
            Self::Draining(state) => state.ended(flow, index, result, out),
            Self::Gated(_) | Self::Locating(_) | Self::Voting(_) => (self, Effect::Stale),
        }
    }

    /// One of the request's readiness events has fired.
    pub fn fired(mut self, attempt: Attempt, out: &mut Outputs<R>) -> Transition<R> {
        if !self.busy_lease().is_some_and(BusyLease::event_fired) {
            return (self, Effect::Stale);
        }
        let next = match self {
            Self::Offering(state) => state.advance(out),
            Self::Draining(state) => state.advance(attempt, out),
            other => other,
        };
        (next, Effect::Applied)
    }

    /// The lease, in the states in which readiness events may be outstanding.
    pub fn busy_lease(&mut self) -> Option<&mut BusyLease<R>> {
        match self {
            Self::Gated(state) => Some(state.busy_lease()),
            Self::Offering(state) => Some(state.busy_lease()),
            Self::Draining(state) => Some(state.busy_lease()),
            Self::Locating(_) | Self::Pulling(_) | Self::Voting(_) => None,
        }
    }

    /// A link that the request [depends on](Self::depends_on) is lost.
    pub fn link_down(self, link: Link, error: Error, out: &mut Outputs<R>) -> Transition<R> {
        match self {
            Self::Offering(state) => (state.link_down(link, error, out), Effect::Applied),
            other => other.fail(error, out),
        }
    }

    pub fn is_closing(&self) -> bool {
        matches!(self, Self::Draining(_) | Self::Voting(_))
    }

    pub fn depends_on(&self, link: Link) -> bool {
        match self {
            Self::Pulling(state) => state.depends_on(link),
            Self::Offering(state) => state.depends_on(link),
            Self::Locating(state) => state.depends_on(link),
            Self::Gated(_) | Self::Draining(_) | Self::Voting(_) => false,
        }
    }

    pub fn lease(&self) -> Option<&R> {
        match self {
            Self::Gated(state) => Some(state.lease()),
            Self::Locating(state) => Some(state.lease()),
            Self::Pulling(state) => Some(state.lease()),
            Self::Offering(state) => Some(state.lease()),
            Self::Draining(state) => Some(state.lease()),
            Self::Voting(state) => state.lease.as_ref(),
        }
    }

    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Draining(state) => Some(state.error()),
            Self::Voting(state) => state.error.as_ref(),
            Self::Gated(_) | Self::Locating(_) | Self::Pulling(_) | Self::Offering(_) => None,
        }
    }

    pub fn stage(&self) -> Stage {
        match self {
            Self::Gated(_) => Stage::Gated,
            Self::Locating(_) => Stage::Locating,
            Self::Pulling(_) => Stage::Pulling,
            Self::Offering(_) => Stage::Offering,
            Self::Draining(_) => Stage::Draining,
            Self::Voting(_) => Stage::Voting,
        }
    }
}

/// A state's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Gated,
    Locating,
    Pulling,
    Offering,
    Draining,
    Voting,
}

/// A view of an open request.
#[derive(Debug)]
pub struct Progress<'a, R> {
    pub attempt: Attempt,
    pub side: Side,
    pub id: RequestId,
    pub stage: Stage,
    #[cfg_attr(
        not(any(test, feature = "internals")),
        expect(dead_code, reason = "the models count blocks")
    )]
    pub lease: Option<&'a R>,
    /// A send whose producer has not finished.
    pub producing: bool,
    /// A send that a gen holds.
    pub held: bool,
    /// Peer ranks, and what is awaited from each.
    pub awaited: Vec<(u32, &'static str)>,
}

impl<R> Progress<'_, R> {
    /// What the request waits for, in words.
    pub fn describe(&self) -> String {
        let peer = if self.side == Side::Ctx { "gen" } else { "ctx" };
        match self.stage {
            Stage::Gated => "its readiness event".into(),
            Stage::Locating => "a connection to ctx".into(),
            Stage::Draining => "its own copies to stop and its readiness events to fire".into(),
            Stage::Voting => "the team's vote".into(),
            Stage::Offering if self.producing => "the cache to be marked ready".into(),
            Stage::Offering if self.awaited.is_empty() && self.held => {
                "gen, which holds it, to ask".into()
            }
            Stage::Offering if self.awaited.is_empty() => "gen to ask".into(),
            Stage::Offering | Stage::Pulling => {
                let each = |(rank, what): &_| format!("{what} from {peer} rank {rank}");
                self.awaited.iter().map(each).collect::<Vec<_>>().join(", ")
            }
        }
    }
}

/// What holds have done to a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum HoldTime {
    /// None has come.
    Unused,
    /// The timer that limits them runs.
    Running,
    /// They can keep it no longer: their time is up, or it has left `Offering`.
    Spent,
}

/// An open request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Session<R> {
    pub side: Side,
    pub id: RequestId,
    pub patience: Patience,
    pub abandoned: bool,
    pub hold_time: HoldTime,
    pub phase: Phase<R>,
}

impl<R> Session<R> {
    pub fn new(side: Side, id: RequestId, phase: Phase<R>) -> Self {
        Self {
            side,
            id,
            patience: Patience::Waiting,
            abandoned: false,
            hold_time: HoldTime::Unused,
            phase,
        }
    }

    /// None until the request has finished or failed on this rank.
    pub fn vote(&self) -> Option<Vote> {
        let error = self.phase.error();
        let stance = match (&self.phase, error.cloned()) {
            (Phase::Voting(state), None) => Stance::Done(state.done.as_ref()?.content),
            (Phase::Voting(_), Some(error)) => Stance::Failed(error),
            (_, error) => Stance::Draining(error?),
        };
        let echo = error.is_some_and(|error| matches!(error.origin(), Origin::Rank(_)));
        Some(Vote { side: self.side, id: self.id, stance, echo, patience: self.patience })
    }

    pub fn progress(&self, attempt: Attempt) -> Progress<'_, R> {
        let (producing, awaited) = match &self.phase {
            Phase::Pulling(state) => (false, state.awaited()),
            Phase::Offering(state) => (!state.all_ready(), state.awaited()),
            _ => (false, Vec::new()),
        };
        let (stage, lease) = (self.phase.stage(), self.phase.lease());
        let held = matches!(&self.phase, Phase::Offering(state) if state.is_held());
        Progress { attempt, side: self.side, id: self.id, stage, lease, producing, held, awaited }
    }
}
