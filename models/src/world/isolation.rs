//! The check that a request fails only for a cause that concerns it.
//!
//! Each fault marks the requests that it concerns, and so does each deadline that passes.

use super::Cursor;
use crate::rank::Outcome;

impl Cursor<'_> {
    /// The requests that some rank has begun.
    pub(super) fn begun(&self) -> u16 {
        let of_rank =
            |rank| self.scenario.bit(rank, self.rank(rank).next) - self.scenario.bit(rank, 0);
        (0..self.scenario.ranks()).map(of_rank).fold(0, |all, bits| all | bits)
    }

    fn outcome(&self, rank: u8, request: u8) -> Option<Outcome> {
        self.rank(rank).outcomes[usize::from(request)]
    }

    fn has_failed(&self, rank: u8, request: u8) -> bool {
        matches!(self.outcome(rank, request), Some(Outcome::Failed | Outcome::Late))
    }

    /// Whether a request, or a receive's send, has had cause to fail.
    fn is_concerned(&self, rank: u8, request: u8) -> bool {
        let on_gen = rank >= self.scenario.ctx;
        let send =
            if on_gen { self.scenario.script(rank)[usize::from(request)].send } else { request };
        self.state.concerned & (self.scenario.bit(rank, request) | 1 << send) != 0
    }

    /// Whether other receives may have taken all that a receive's send had to give.
    fn is_outrun(&self, rank: u8, request: u8) -> bool {
        let scenario = self.scenario;
        let (send, begun) = (scenario.script(rank)[usize::from(request)].send, self.begun());
        let teams = (scenario.ctx..scenario.ranks()).step_by(scenario.gen_size.into());
        let receives =
            teams.flat_map(|first| (0..scenario.receives.len() as u8).map(move |it| (first, it)));
        let others = receives.filter(|&(first, other)| {
            let (bit, own_team) = (scenario.bit(first, other), scenario.team(rank).start == first);
            // Until it fails, a rival's claim on an ordinary send shuts other teams out.
            let void = (own_team || scenario.receivers.is_some())
                && scenario.team(first).any(|mate| self.has_failed(mate, other));
            bit & begun & scenario.receives_of(send, first) & !scenario.bit(rank, request) != 0
                && !void
        });
        others.count() as u32 >= scenario.receivers.unwrap_or(1)
    }

    pub(super) fn fails_without_cause(&self, rank: u8) -> bool {
        (0..self.rank(rank).next).any(|request| {
            self.has_failed(rank, request)
                && !self.is_concerned(rank, request)
                && (rank < self.scenario.ctx || !self.is_outrun(rank, request))
        })
    }

    /// At rest, whether a receive and its send are open on all their ranks, though nothing has
    /// happened to either.
    pub(super) fn waits_without_cause(&self, rank: u8) -> bool {
        let is_open = |rank, request| {
            let mut team = self.scenario.team(rank);
            team.all(|it| request < self.rank(it).next && self.outcome(it, request).is_none())
        };
        rank >= self.scenario.ctx
            && (0..).zip(self.scenario.script(rank)).any(|(request, receive)| {
                is_open(rank, request)
                    && is_open(0, receive.send)
                    && !self.is_concerned(rank, request)
            })
    }
}
