//! Casts this rank's ballot, and applies the team's rulings to the table.

use super::Core;
use crate::proto::closing::Voting;
use crate::proto::io::Outputs;
use crate::proto::session::{Phase, Session};
use crate::proto::vote::{self, Ruling};
use crate::proto::{Attempt, Ballot, Effect, Finished, Output, Patience, RequestId, Side, Timer};
use crate::{Error, Origin};

impl<R> Core<R> {
    /// This rank's part of the next round. Rounds must not overlap: tally one before the next.
    pub fn ballot(&self) -> Ballot {
        self.closing.iter().filter_map(|attempt| self.sessions.get(attempt)?.vote()).collect()
    }

    pub(super) fn tally(&mut self, ballots: &[Ballot], out: &mut Outputs<R>) -> Effect {
        let cast = ballots.get(self.config.rank_id.rank as usize);
        let Some(cast) = cast.filter(|_| self.votes()) else { return Effect::Stale };
        let mut listed = std::collections::BTreeSet::new();
        for vote in cast {
            let Some(attempt) = self.attempt(vote.side, vote.id) else { continue };
            listed.insert(attempt);
            if vote.patience == Patience::Overdue
                && let Some(session) = self.sessions.get_mut(&attempt)
            {
                session.patience = Patience::Spent;
            }
        }
        for (side, id, ruling) in vote::count(ballots) {
            let open = self.attempt(side, id);
            let error = match ruling {
                Ruling::Completed => None,
                Ruling::Failed(error) => Some(error),
                Ruling::Missed(error) => {
                    self.history.miss(side, id);
                    Some(error)
                }
                Ruling::Doomed(error) => {
                    open.map(|attempt| self.fail(attempt, error, out));
                    continue;
                }
            };
            let voted = open.filter(|attempt| listed.contains(attempt));
            match voted.and_then(|attempt| Some((attempt, self.sessions.remove(&attempt)?))) {
                Some((attempt, session)) => self.retire(attempt, session, error, out),
                None => {
                    // The team gave up on this rank. If it has submitted the request since it cast its
                    // ballot, that fails too.
                    open.zip(error).map(|(attempt, error)| self.fail(attempt, error, out));
                    self.record_end(side, id, true, out);
                }
            }
        }
        Effect::Applied
    }

    /// Gives a session that has left the table its final state (R21).
    pub(super) fn retire(
        &mut self,
        attempt: Attempt,
        session: Session<R>,
        ruled: Option<Error>,
        out: &mut Outputs<R>,
    ) {
        let Session { side, id, phase, .. } = session;
        let Phase::Voting(Voting { lease, done, error: own }) = phase else {
            // Only ballots that were altered on their way can end a request that is not quiet.
            self.sessions.insert(attempt, Session { phase, ..session });
            return;
        };
        self.by_id.remove(&(side, id));
        self.closing.remove(&attempt);
        let aux = done.as_ref().map(|done| done.aux.clone());
        let result = match (ruled, own) {
            // Altered ballots cannot complete a request that failed here.
            (None, Some(own)) => aux.ok_or(own),
            (None, None) => Ok(aux.flatten()),
            (Some(ruled), Some(own))
                if ruled.origin() == Origin::Rank(self.config.rank_id.rank) =>
            {
                Err(own)
            }
            (Some(ruled), _) => Err(ruled),
        };
        done.iter().for_each(|done| done.tell_ctx(attempt, result.as_ref().err(), out));
        self.record_end(side, id, result.is_err(), out);
        if side == Side::Gen {
            self.receive_ended(attempt, id, out);
        }
        out.push(Output::Disarm(Timer::Deadline(attempt)));
        out.push(Output::Finished(Finished { attempt, side, id, result, lease }));
    }

    fn record_end(&mut self, side: Side, id: RequestId, failed: bool, out: &mut Outputs<R>) {
        match side {
            Side::Ctx => {
                self.history.send_ended(id);
                self.reconsider_parked(id, out);
            }
            // Independent ranks may differ in their outcomes, so they could not count alike.
            Side::Gen if self.config.independent => {}
            Side::Gen => self.history.receive_ended(id, failed),
        }
    }
}
