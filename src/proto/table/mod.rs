//! The session table: it admits requests, routes each input to its session, and retires sessions.

mod ctx;
mod ctx_holds;
mod gen_tickets;
mod quiet;
mod rulings;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::ctx_holds::HoldKey;
use self::gen_tickets::Tickets;
use super::busy::BusyLease;
use super::closing::Voting;
use super::history::History;
use super::io::Outputs;
use super::parked::Parked;
use super::receive::{Gated, ReceiveSpec};
use super::send::{Offering, SendData};
use super::session::{Phase, Session, Transition};
use super::{
    Attempt, AttemptMap, CtxTeam, Direction, Effect, Input, Interest, Link, Output, Patience,
    Progress, RankId, ReceiveName, RequestId, Side, Stage, Submission, Ticket, TicketEpoch, Timer,
    ToGen,
};
use crate::error::{ensure, error};
use crate::{Cause, Error};

/// A rank's place and limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CoreConfig {
    pub rank_id: RankId,
    /// The team's ranks do not vote, and ctx never takes an id twice (R26).
    pub independent: bool,
    /// Open requests, both sides together.
    pub max_requests: usize,
    /// Asks from one link that wait for their send.
    pub max_parked: usize,
    /// Holds that this rank makes, and holds that it grants.
    pub max_holds: usize,
    /// Ended sends that are remembered, to tell stale tickets.
    pub history: usize,
}

/// One rank's requests and holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Core<R> {
    config: CoreConfig,
    attempts: u64,
    sessions: AttemptMap<Session<R>>,
    by_id: BTreeMap<(Side, RequestId), Attempt>,
    /// The sessions in `Draining` or `Voting`. A ballot looks at no others.
    closing: BTreeSet<Attempt>,
    parked: Parked,
    granted_holds: BTreeMap<HoldKey, Option<TicketEpoch>>,
    tickets: Tickets,
    history: History,
    quarantine: BTreeMap<Attempt, BusyLease<R>>,
    stopped: Option<Error>,
}

impl<R> Core<R> {
    pub fn new(config: CoreConfig) -> Self {
        Self {
            config,
            attempts: 0,
            sessions: AttemptMap::default(),
            by_id: BTreeMap::new(),
            closing: BTreeSet::new(),
            parked: Parked::new(config.max_parked),
            granted_holds: BTreeMap::new(),
            tickets: Tickets::default(),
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
        let (side, Submission { id, tables, awaits, direction }) = (submission.side(), submission);
        if let Err(refusal) = self.check_admission(side, id) {
            return Err((refusal, lease));
        }
        let (attempt, lease) = (self.enter(side, id, out), BusyLease::new(lease, awaits));
        let phase = match direction {
            Direction::Send { tokens, receivers, restarts_deadline } => {
                let (born, data) =
                    (self.history.fresh_from(id), SendData { tokens, tables, aux: None });
                Phase::Offering(Offering::new(
                    lease,
                    attempt,
                    born,
                    data,
                    receivers,
                    restarts_deadline,
                ))
            }
            Direction::Receive { ticket, want, prefix } => {
                self.tickets.open_receive(attempt, id, ticket.clone());
                let (rank_id, name) =
                    (self.config.rank_id, ReceiveName { id, retry: self.history.retries(id) });
                let spec = ReceiveSpec { attempt, rank_id, name, ticket, want, prefix, tables };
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
            Input::Await(attempt) => self.await_event(attempt),
            Input::Fired(attempt) => self.event_fired(attempt, out),
            Input::AddBlocks { attempt, tables } => {
                self.offering(attempt, out, |state, out| state.add_blocks(tables, out))
            }
            Input::Ready { attempt, part, aux } => {
                self.offering(attempt, out, |state, out| state.ready(part, aux, out))
            }
            Input::Writable(attempt) => self.transition(attempt, out, |phase, out| match phase {
                Phase::Gated(state) => state.writable(out),
                other => (other, Effect::Stale),
            }),
            Input::Located { attempt, team } => self.located(attempt, team, out),
            Input::Fail { attempt, error } if self.tickets.is_hold(attempt) => {
                self.end_hold(attempt, Some(error), out)
            }
            Input::Fail { attempt, error } => self.fail(attempt, error, out),
            Input::Abandon(attempt) => self.abandon(attempt, out),
            Input::Reject(id) => self.reject(id, out),
            Input::Decline(ticket, id) => {
                self.decline(ticket, id, out);
                Effect::Applied
            }
            Input::EndHold(attempt) => self.end_hold(attempt, None, out),
            Input::FromGen(link, message) => self.handle_gen(link, message, out),
            Input::FromCtx(link, message) => self.handle_ctx(link, message, out),
            Input::LinkDown(link, error) => self.link_down(link, &error, out),
            Input::Ended { flow, index, result } => self.operation_ended(flow, index, result, out),
            Input::Expired(timer) => self.expired(timer, out),
            Input::Tally(ballots) => self.tally(&ballots, out),
            Input::Stop(error) => self.stop(error, out),
        }
    }

    /// A ticket for the open send of this id, or else for the next.
    pub fn ticket(&self, address: Arc<str>, id: RequestId) -> Ticket {
        // Independent ranks end sends in different orders, so they share no stamp.
        let stamp =
            if self.config.independent { TicketEpoch::UNSTAMPED } else { self.history.stamp() };
        let epoch = TicketEpoch { instance: self.config.rank_id.instance, stamp };
        Ticket::at(address, id, Some(epoch))
    }

    pub fn rank_id(&self) -> RankId {
        self.config.rank_id
    }

    /// Whether requests wait for a round to get their final state.
    pub fn votes(&self) -> bool {
        self.config.rank_id.size > 1 && !self.config.independent && self.stopped.is_none()
    }

    pub fn attempt(&self, side: Side, id: RequestId) -> Option<Attempt> {
        self.by_id.get(&(side, id)).copied()
    }

    pub fn side(&self, attempt: Attempt) -> Option<Side> {
        self.sessions.get(&attempt).map(|session| session.side)
    }

    pub fn stage(&self, attempt: Attempt) -> Option<Stage> {
        self.sessions.get(&attempt).map(|session| session.phase.stage())
    }

    pub fn open_requests(&self) -> impl ExactSizeIterator<Item = Progress<'_, R>> {
        self.sessions.iter().map(|(attempt, session)| session.progress(attempt))
    }

    /// The requests that have a vote and no ruling.
    pub fn closing(&self) -> &BTreeSet<Attempt> {
        &self.closing
    }

    /// How many holds this rank has made, and how many it has granted, that have not ended.
    pub fn holds(&self) -> (usize, usize) {
        (self.tickets.holds(), self.granted_holds.len())
    }

    /// For the check that a team's ranks remember the same.
    #[cfg(any(test, feature = "internals"))]
    pub fn history(&self) -> &History {
        &self.history
    }

    /// How many asks and declines wait for a send.
    pub fn parked(&self) -> usize {
        self.parked.len()
    }

    /// The entries of every map but the history, for checks that nothing leaks.
    #[cfg(any(test, feature = "internals"))]
    pub fn rows(&self) -> usize {
        let requests = self.sessions.len() + self.by_id.len() + self.closing.len();
        let holds = self.granted_holds.len() + self.tickets.rows();
        requests + holds + self.quarantine.len() + self.parked.rows()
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
        ensure!(
            !(self.config.independent && side == Side::Ctx && self.history.remembers(id)),
            DuplicateId,
            "request {id} has ended, and independent ranks never send an id twice"
        );
        let limit = self.config.max_requests;
        ensure!(self.sessions.len() < limit, Busy, "{limit} requests are open (max_requests)");
        Ok(())
    }

    fn next_attempt(&mut self) -> Attempt {
        self.attempts += 1;
        Attempt(self.attempts)
    }

    fn enter(&mut self, side: Side, id: RequestId, out: &mut Outputs<R>) -> Attempt {
        let attempt = self.next_attempt();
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
        let Some(Session { phase, .. }) = self.sessions.get_mut(&attempt) else {
            return Effect::Stale;
        };
        // The row stays in place, since taking it out and putting it back costs more than most steps.
        let stand_in = Voting::failed(None, Error::new(Cause::Backend, "the core has panicked"));
        let (next, effect) = run(std::mem::replace(phase, Phase::Voting(stand_in)), out);
        *phase = next;
        if phase.is_closing()
            && let Some(session) = self.sessions.remove(&attempt)
        {
            self.store(attempt, session, out);
        }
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

    /// As [`offering`](Self::offering), for the open send of an id.
    fn offering_of(
        &mut self,
        id: RequestId,
        out: &mut Outputs<R>,
        run: impl FnOnce(Offering<R>, &mut Outputs<R>) -> Transition<R>,
    ) -> Effect {
        self.attempt(Side::Ctx, id).map_or(Effect::Stale, |send| self.offering(send, out, run))
    }

    /// Puts a session back in the table, or retires it if it has ended and needs no vote.
    fn store(&mut self, attempt: Attempt, mut session: Session<R>, out: &mut Outputs<R>) {
        if session.phase.is_closing() {
            self.end_hold_time(attempt, &mut session, out);
            if let Phase::Voting(state) = &mut session.phase {
                if session.abandoned {
                    out.extend(state.lease.take().map(|lease| Output::Release(attempt, lease)));
                }
                if !self.votes() {
                    let error = state.error.take();
                    return self.retire(attempt, session, error, out);
                }
            }
            self.closing.insert(attempt);
        }
        self.sessions.insert(attempt, session);
    }

    fn located(&mut self, attempt: Attempt, team: CtxTeam, out: &mut Outputs<R>) -> Effect {
        if self.tickets.is_hold(attempt) {
            return self.hold_located(attempt, team, out);
        }
        if self.refuse_second_receive(attempt, &team, out) {
            return Effect::Applied;
        }
        let effect = self.transition(attempt, out, |phase, out| match phase {
            Phase::Locating(state) => (state.located(team, out), Effect::Applied),
            other => (other, Effect::Stale),
        });
        if effect == Effect::Applied
            && self.tickets.holds() > 0
            && self.stage(attempt) != Some(Stage::Locating)
        {
            self.receive_asked(attempt, out);
        }
        effect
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
        let attempt = message.attempt();
        if self.tickets.is_hold(attempt) {
            return self.hold_answered(link, message, out);
        }
        self.transition(attempt, out, |phase, out| match phase {
            Phase::Pulling(state) => state.handle(link, message, out),
            other => (other, Effect::Stale),
        })
    }

    /// Fails only the requests and holds that still need the link (R4).
    fn link_down(&mut self, link: Link, error: &Error, out: &mut Outputs<R>) -> Effect {
        let had_asks = self.parked.link_down(link);
        let had_holds =
            self.drop_granted_holds(link, out) | self.fail_holds(Some(link), error, out);
        let dependants = self.sessions.iter().filter(|(_, session)| session.phase.depends_on(link));
        let dependants: Vec<Attempt> = dependants.map(|(attempt, _)| attempt).collect();
        for &attempt in &dependants {
            self.transition(attempt, out, |phase, out| phase.link_down(link, error.clone(), out));
        }
        Effect::applied_if(had_asks || had_holds || !dependants.is_empty())
    }

    fn expired(&mut self, timer: Timer, out: &mut Outputs<R>) -> Effect {
        match timer {
            Timer::Deadline(attempt) => self.deadline(attempt, out),
            Timer::Drain(attempt) => self.give_up_draining(attempt, out),
            Timer::Forget(key) => Effect::applied_if(self.parked.forget(key)),
            Timer::HoldLimit(attempt) if self.tickets.is_hold(attempt) => {
                let error =
                    error!(TimedOut, "the hold has lasted as long as gen allows (max_hold_time)");
                self.end_hold(attempt, Some(error), out)
            }
            Timer::HoldLimit(send) => self.hold_time_is_up(send, out),
        }
    }

    fn deadline(&mut self, attempt: Attempt, out: &mut Outputs<R>) -> Effect {
        let Some(session) = self.sessions.get_mut(&attempt) else { return Effect::Stale };
        // The timer starts again when the last hold goes (R28).
        if matches!(&session.phase, Phase::Offering(state) if state.is_held()) {
            return Effect::Stale;
        }
        session.patience = session.patience.max(Patience::Overdue);
        // A request that finished in time does not fail just because the next round is late (R19).
        if session.phase.stage() != Stage::Voting {
            let awaited = session.progress(attempt).describe();
            self.fail(attempt, error!(TimedOut, "the deadline passed, waiting for {awaited}"), out);
        }
        Effect::Applied
    }

    fn stop(&mut self, error: Error, out: &mut Outputs<R>) -> Effect {
        if self.stopped.is_some() {
            return Effect::Stale;
        }
        self.stopped = Some(error.clone());
        self.fail_holds(None, &error, out);
        let held = self.granted_holds.keys().map(|key| key.0);
        for id in held.chain(self.parked.ids()).collect::<Vec<_>>() {
            self.reconsider_parked(id, out);
        }
        for attempt in self.sessions.iter().map(|(attempt, _)| attempt).collect::<Vec<_>>() {
            self.fail(attempt, error.clone(), out);
        }
        Effect::Applied
    }
}
