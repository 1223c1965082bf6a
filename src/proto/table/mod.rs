//! The session table: it admits requests, routes each input to its session, and retires sessions.

mod ctx;
mod rulings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::closing::BusyLease;
use super::history::History;
use super::io::Outputs;
use super::parked::Parked;
use super::receive::{Gated, ReceiveSpec, decline};
use super::send::{Offering, SendData};
use super::session::{Phase, Session, Transition};
use super::{
    Attempt, Effect, Flow, Input, Interest, Link, Output, Patience, Progress, RankId, RequestId,
    Side, Stage, Submission, Ticket, TicketEpoch, Timer, ToGen,
};
use crate::error::{ensure, error};
use crate::{Cause, Error};

/// A rank's place and limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CoreConfig {
    pub rank_id: RankId,
    /// Open requests, both sides together.
    pub max_requests: usize,
    /// Asks from one link that wait for their send.
    pub max_parked: usize,
    /// Ended sends that are remembered, to tell stale tickets.
    pub history: usize,
}

/// One rank's protocol state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Core<R> {
    config: CoreConfig,
    attempts: u64,
    sessions: BTreeMap<Attempt, Session<R>>,
    by_id: BTreeMap<(Side, RequestId), Attempt>,
    /// The sessions that have a vote, so that a ballot costs nothing for the others.
    closing: BTreeSet<Attempt>,
    parked: Parked,
    history: History,
    quarantine: BTreeMap<Attempt, BusyLease<R>>,
    stopped: Option<Error>,
}

impl<R> Core<R> {
    pub fn new(config: CoreConfig) -> Self {
        Self {
            config,
            attempts: 0,
            sessions: BTreeMap::new(),
            by_id: BTreeMap::new(),
            closing: BTreeSet::new(),
            parked: Parked::new(config.max_parked),
            history: History::new(config.history),
            quarantine: BTreeMap::new(),
            stopped: None,
        }
    }

    /// Opens a request. A refusal changes nothing and hands the lease back.
    pub fn submit(
        &mut self,
        submission: Submission,
        lease: R,
        out: &mut Vec<Output<R>>,
    ) -> Result<Attempt, (Error, R)> {
        let (side, id) = submission.key();
        if let Err(refusal) = self.check_admission(side, id) {
            return Err((refusal, lease));
        }
        let attempt = self.enter(side, id, out);
        let phase = match submission {
            Submission::Send { tokens, tables, .. } => {
                let data = SendData { tokens, tables, aux: None };
                Phase::Offering(Offering::new(lease, attempt, self.history.fresh_from(id), data))
            }
            Submission::Receive { ticket, want, tables } => {
                let spec =
                    ReceiveSpec { attempt, rank_id: self.config.rank_id, ticket, want, tables };
                Phase::Gated(Gated::new(lease, spec))
            }
        };
        self.store(attempt, Session::new(side, id, phase), out);
        if side == Side::Ctx {
            self.claim_parked(id, attempt, out);
        }
        Ok(attempt)
    }

    pub fn step(&mut self, input: Input, out: &mut Vec<Output<R>>) -> Effect {
        match input {
            Input::Ready { attempt, part, aux } => {
                self.offering(attempt, out, |state, out| state.ready(part, aux, out))
            }
            Input::Writable(attempt) => self.transition(attempt, out, |phase, out| match phase {
                Phase::Gated(state) => (Phase::Locating(state.writable(out)), Effect::Applied),
                other => (other, Effect::Stale),
            }),
            Input::Located { attempt, team } => {
                self.transition(attempt, out, |phase, out| match phase {
                    Phase::Locating(state) => (state.located(team.links, out), Effect::Applied),
                    other => (other, Effect::Stale),
                })
            }
            Input::Fail { attempt, error } => self.fail(attempt, error, out),
            Input::Abandon(attempt) => self.abandon(attempt, out),
            Input::Reject(id) => self.reject(id, out),
            Input::Decline(ticket) => {
                let reason = Error::new(Cause::Declined, "gen declined the ticket");
                out.push(decline(ticket, self.config.rank_id, reason));
                Effect::Applied
            }
            Input::FromGen(link, message) => self.handle_gen(link, message, out),
            Input::FromCtx(link, message) => self.handle_ctx(link, message, out),
            Input::LinkDown(link, error) => self.link_down(link, &error, out),
            Input::Ended { flow, index, result } => self.ended(flow, index, result, out),
            Input::Expired(Timer::Deadline(attempt)) => self.deadline(attempt, out),
            Input::Expired(Timer::Drain(attempt)) => self.give_up_draining(attempt, out),
            Input::Expired(Timer::Forget(id, link)) => applied_if(self.parked.forget(id, link)),
            Input::Tally(ballots) => self.tally(&ballots, out),
            Input::Stop(error) => self.stop(error, out),
        }
    }

    /// A ticket for the open send of this id, or else for the next.
    pub fn ticket(&self, address: Arc<str>, id: RequestId) -> Ticket {
        let epoch =
            TicketEpoch { instance: self.config.rank_id.instance, stamp: self.history.stamp() };
        Ticket { address, id, epoch: Some(epoch) }
    }

    pub fn attempt(&self, side: Side, id: RequestId) -> Option<Attempt> {
        self.by_id.get(&(side, id)).copied()
    }

    pub fn stage(&self, attempt: Attempt) -> Option<Stage> {
        self.sessions.get(&attempt).map(|session| session.phase.stage())
    }

    pub fn open_requests(&self) -> impl ExactSizeIterator<Item = Progress<'_, R>> {
        self.sessions.iter().map(|(&attempt, session)| session.progress(attempt))
    }

    pub fn quarantined(&self) -> impl Iterator<Item = &R> {
        self.quarantine.values().map(BusyLease::lease)
    }

    /// How many requests have a vote and no ruling.
    pub fn closing(&self) -> usize {
        self.closing.len()
    }

    /// How many asks and declines wait for a send.
    pub fn parked(&self) -> usize {
        self.parked.len()
    }

    /// The entries of every map but the history, for checks that nothing leaks.
    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        let requests = self.sessions.len() + self.by_id.len() + self.closing.len();
        requests + self.quarantine.len() + self.parked.rows()
    }

    pub fn interest(&self, id: RequestId) -> Interest {
        self.parked.interest(id)
    }

    /// Why no request is admitted any more.
    pub fn stopped(&self) -> Option<&Error> {
        self.stopped.as_ref()
    }

    fn check_admission(&self, side: Side, id: RequestId) -> Result<(), Error> {
        self.stopped.clone().map_or(Ok(()), Err)?;
        ensure!(self.attempt(side, id).is_none(), DuplicateId, "request {id} is already open");
        ensure!(
            !self.history.was_missed(side, id),
            RankLate,
            "request {id} ended before every rank had submitted it; use a new id"
        );
        let limit = self.config.max_requests;
        ensure!(self.sessions.len() < limit, Busy, "{limit} requests are open (max_requests)");
        Ok(())
    }

    fn enter(&mut self, side: Side, id: RequestId, out: &mut Outputs<R>) -> Attempt {
        self.attempts += 1;
        let attempt = Attempt(self.attempts);
        self.by_id.insert((side, id), attempt);
        out.push(Output::Arm(Timer::Deadline(attempt)));
        attempt
    }

    /// Takes a session's state out by value, runs a transition, and stores what that returns.
    fn transition(
        &mut self,
        attempt: Attempt,
        out: &mut Outputs<R>,
        run: impl FnOnce(Phase<R>, &mut Outputs<R>) -> Transition<R>,
    ) -> Effect {
        let Some(session) = self.sessions.remove(&attempt) else { return Effect::Stale };
        let (phase, effect) = run(session.phase, out);
        self.store(attempt, Session { phase, ..session }, out);
        effect
    }

    fn offering(
        &mut self,
        attempt: Attempt,
        out: &mut Outputs<R>,
        run: impl FnOnce(Offering<R>, &mut Outputs<R>) -> Transition<R>,
    ) -> Effect {
        self.transition(attempt, out, |phase, out| match phase {
            Phase::Offering(state) => run(state, out),
            other => (other, Effect::Stale),
        })
    }

    fn store(&mut self, attempt: Attempt, mut session: Session<R>, out: &mut Outputs<R>) {
        if let Phase::Voting(state) = &mut session.phase {
            if session.abandoned {
                out.extend(state.lease.take().map(Output::Release));
            }
            if self.config.rank_id.size == 1 || self.stopped.is_some() {
                let error = state.error.take();
                return self.retire(attempt, session, error, out);
            }
        }
        if matches!(session.phase, Phase::Draining(_) | Phase::Voting(_)) {
            self.closing.insert(attempt);
        }
        self.sessions.insert(attempt, session);
    }

    fn fail(&mut self, attempt: Attempt, error: Error, out: &mut Outputs<R>) -> Effect {
        self.transition(attempt, out, |phase, out| phase.fail(error, out))
    }

    fn abandon(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        let Some(session) = self.sessions.get_mut(&attempt) else { return Effect::Stale };
        session.abandoned = true;
        self.fail(attempt, Error::new(Cause::Cancelled, "the handle was dropped"), out);
        Effect::Applied
    }

    fn handle_ctx(&mut self, link: Link, message: ToGen, out: &mut Outputs<R>) -> Effect {
        let attempt = match &message {
            ToGen::Offer(offer) => offer.attempt,
            ToGen::Sealed { attempt, .. } | ToGen::Revoke { attempt, .. } => *attempt,
        };
        self.transition(attempt, out, |phase, out| match phase {
            Phase::Pulling(state) => state.handle(link, message, out),
            other => (other, Effect::Stale),
        })
    }

    /// Fails only the requests that still need the link (R4).
    fn link_down(&mut self, link: Link, error: &Error, out: &mut Outputs<R>) -> Effect {
        let had_asks = self.parked.link_down(link);
        let dependants = self.sessions.iter().filter(|(_, session)| session.phase.depends_on(link));
        let dependants: Vec<Attempt> = dependants.map(|(&attempt, _)| attempt).collect();
        for &attempt in &dependants {
            self.fail(attempt, error.clone(), out);
        }
        applied_if(had_asks || !dependants.is_empty())
    }

    fn ended(
        &mut self,
        flow: Flow,
        index: u32,
        result: Result<u64, Error>,
        out: &mut Outputs<R>,
    ) -> Effect {
        let Some(mut held) = self.quarantine.remove(&flow.attempt) else {
            return self
                .transition(flow.attempt, out, |phase, out| phase.ended(flow, index, result, out));
        };
        let effect = held.end(flow, index, &result);
        match held.into_quiet() {
            Ok(lease) => out.push(Output::Release(lease)),
            Err(held) => drop(self.quarantine.insert(flow.attempt, held)),
        }
        effect
    }

    fn deadline(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        let Some(session) = self.sessions.get_mut(&attempt) else { return Effect::Stale };
        session.patience = session.patience.max(Patience::Overdue);
        // Having finished in time is no failure, however late the next poll is (R19).
        if session.phase.stage() != Stage::Voting {
            let awaited = session.progress(attempt).describe();
            self.fail(attempt, error!(TimedOut, "the deadline passed, waiting for {awaited}"), out);
        }
        Effect::Applied
    }

    fn give_up_draining(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        let mut unquiet = None;
        let effect = self.transition(attempt, out, |phase, _| match phase {
            Phase::Draining(state) => {
                let (voting, held) = state.give_up();
                unquiet = Some((attempt, held));
                (Phase::Voting(voting), Effect::Applied)
            }
            other => (other, Effect::Stale),
        });
        self.quarantine.extend(unquiet);
        effect
    }

    fn stop(&mut self, error: Error, out: &mut Outputs<R>) -> Effect {
        if self.stopped.is_some() {
            return Effect::Stale;
        }
        self.stopped = Some(error.clone());
        for id in self.parked.ids() {
            self.reconsider_parked(id, out);
        }
        for attempt in self.sessions.keys().copied().collect::<Vec<_>>() {
            self.fail(attempt, error.clone(), out);
        }
        Effect::Applied
    }
}

fn applied_if(changed: bool) -> Effect {
    if changed { Effect::Applied } else { Effect::Stale }
}
