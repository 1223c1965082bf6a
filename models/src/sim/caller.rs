//! The two engines and the router between them.

use std::collections::VecDeque;
use std::sync::Arc;

use kvferry::internals::proto::{Attempt, Finished, Input, Part, Submission, Want};
use kvferry::{Aux, Cause, Error, RequestId, Ticket};

use super::pool::Lease;
use super::*;

#[derive(Clone)]
struct Request {
    number: u64,
    ticket: Ticket,
    tokens: u32,
    /// Gen has whole blocks of a prefix this long already.
    cached: u32,
    parts: Vec<Part>,
}

/// A team's work on one request.
struct Turn {
    request: Request,
    outcomes: Vec<Result<(), Cause>>,
}

/// Ctx sends one request after another under one id, and does not wait for gen to keep up.
pub(super) struct Lane {
    id: RequestId,
    turns: [Option<Turn>; 2],
    routed: VecDeque<Request>,
}

impl Lane {
    pub fn new(id: RequestId) -> Self {
        Self { id, turns: [None, None], routed: VecDeque::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.turns.iter().all(Option::is_none) && self.routed.is_empty()
    }
}

pub(super) struct Open {
    lane: usize,
    /// Until the lease is back.
    table: Option<Vec<Option<u32>>>,
    /// The parts that ctx has produced.
    produced: usize,
}

fn aux(request: &Request) -> Option<Arc<Aux>> {
    let mut aux = Aux::default();
    aux.opaque = request.number.to_le_bytes().into();
    Some(Arc::new(aux))
}

impl Simulation {
    fn request(&self, rank: usize, lane: usize) -> Request {
        self.lanes[lane].turns[rank / TEAM].as_ref().expect("the team is at work").request.clone()
    }

    /// Gives each idle team of a lane its next request.
    pub(super) fn advance(&mut self, lane: usize) {
        let Lane { id, turns, routed } = &mut self.lanes[lane];
        if turns[0].is_none() && routed.is_empty() && self.begun < self.limit {
            self.begun += 1;
            let rng = &mut self.rng;
            let tokens = rng.u32(1..=MAX_TOKENS);
            let count = rng.usize(..3);
            let part =
                || Part { layers: rng.u32(..2)..rng.u32(2..=LAYERS), tokens: rng.u32(..=tokens) };
            let parts = std::iter::repeat_with(part).take(count).chain([Part::ALL]).collect();
            let ticket = self.ranks[rng.usize(..TEAM)].core.ticket("ctx:1".into(), *id);
            let request =
                Request { number: self.begun, ticket, tokens, cached: rng.u32(..tokens), parts };
            routed.push_back(request.clone());
            self.begin(0, lane, request);
        }
        if self.lanes[lane].turns[1].is_none()
            && let Some(request) = self.lanes[lane].routed.pop_front()
        {
            self.begin(1, lane, request);
            self.advance(lane);
        }
    }

    fn begin(&mut self, side: usize, lane: usize, request: Request) {
        if side == 1 && self.strikes(20) {
            let decline =
                || Event::Step(Input::Decline(request.ticket.clone(), request.ticket.id()));
            team(side).for_each(|rank| self.soon(rank, decline()));
            return *self.summary.failed.entry(Cause::Declined.name()).or_default() += 1;
        }
        self.lanes[lane].turns[side] = Some(Turn { request, outcomes: Vec::new() });
        let lag = self.rng.u64(..8 * STEP);
        for rank in team(side) {
            let late = if self.strikes(400) { self.rng.u64(..2 * DEADLINE) } else { 0 };
            let time = self.shortly() + lag + late;
            self.at(time, rank, Event::Submit { lane, tries: 0 });
        }
    }

    pub(super) fn submit(&mut self, rank: usize, lane: usize, tries: u32) -> Checked {
        let Request { ticket, tokens, cached, parts, .. } = self.request(rank, lane);
        let (pool, on_ctx) = (&mut self.ranks[rank].pool, rank < TEAM);
        let first = if on_ctx { 0 } else { cached - cached % pool.block_tokens() };
        let Some(lease) = pool.take(first..tokens, &mut self.rng) else {
            self.at(self.now + DRAIN, rank, Event::Submit { lane, tries: tries + 1 });
            return require(tries < 100, "the pool has run dry");
        };
        let table = lease.0.clone();
        let untouched = pool.is_untouched(table.iter().flatten().copied());
        require(untouched, "a block was written after its release")?;
        let tables = Arc::new(vec![table.clone()]);
        let submission = if on_ctx {
            Submission::send(ticket.id(), tokens, tables)
        } else {
            let want = Want { tokens, ranges: vec![std::iter::once(first..tokens).collect()] };
            Submission::receive(ticket, Arc::new(want), tables)
        };
        let mut outputs = Vec::new();
        let attempt = match self.ranks[rank].core.submit(submission, lease, &mut outputs) {
            Ok(attempt) => attempt,
            Err((error, lease)) => {
                self.ranks[rank].pool.give_back(lease);
                return self.report(rank, lane, Err(error.cause()));
            }
        };
        self.ranks[rank].open.insert(attempt, Open { lane, table: Some(table), produced: 0 });
        let gate = Event::Step(Input::Writable(attempt));
        self.soon(rank, if on_ctx { Event::Produce(attempt, parts[0].clone()) } else { gate });
        if self.strikes(60) {
            let error = Error::new(Cause::Cancelled, "injected");
            let input = if self.rng.bool() {
                Input::Abandon(attempt)
            } else {
                Input::Fail { attempt, error }
            };
            let time = self.now + self.rng.u64(..16 * STEP);
            self.at(time, rank, Event::Step(input));
        }
        self.carry_out(rank, outputs)?;
        if self.strikes(2000) {
            self.crash(rank / TEAM);
        }
        Ok(())
    }

    pub(super) fn produce(&mut self, rank: usize, attempt: Attempt, part: Part) -> Checked {
        let Some(Open { lane, table: Some(table), produced }) =
            self.ranks[rank].open.get_mut(&attempt)
        else {
            return Ok(());
        };
        *produced += 1;
        let (lane, table, produced) = (*lane, table.clone(), *produced);
        let request = self.request(rank, lane);
        let content = (request.number, request.tokens);
        self.ranks[rank].pool.visit(content, &table, &part, |byte, value| byte.set(value));
        if let Some(next) = request.parts.get(produced) {
            self.soon(rank, Event::Produce(attempt, next.clone()));
        }
        let aux = aux(&request).filter(|_| part == Part::ALL && rank == TEAM - 1);
        self.step(rank, Input::Ready { attempt, part, aux })
    }

    pub(super) fn finish(&mut self, rank: usize, finished: Finished<Lease>) -> Checked {
        let open = self.ranks[rank].open.remove(&finished.attempt).ok_or("a second final state")?;
        let request = self.request(rank, open.lane);
        if let (Ok(got), Some(lease), true) = (&finished.result, &finished.lease, rank >= TEAM) {
            let (mut wrong, content) = (*got != aux(&request), (request.number, request.tokens));
            self.ranks[rank].pool.visit(content, &lease.0, &Part::ALL, |byte, value| {
                wrong |= byte.get() != value;
                self.summary.bytes += 1;
            });
            require(!wrong, "a completed receive has wrong bytes")?;
        }
        self.summary.quarantined += u64::from(finished.lease.is_none() && open.table.is_some());
        finished.lease.map_or(Ok(()), |lease| self.release(rank, lease))?;
        self.report(rank, open.lane, finished.result.map(drop).map_err(|error| error.cause()))
    }

    pub(super) fn release(&mut self, rank: usize, lease: Lease) -> Checked {
        let Rank { open, engines, pool, .. } = &mut self.ranks[rank];
        open.values_mut().for_each(|open| drop(open.table.take_if(|table| *table == lease.0)));
        let touched = engines.values().any(|engine| engine.touches(&lease));
        pool.give_back(lease);
        require(!touched, "blocks were released under a running operation")
    }

    fn report(&mut self, rank: usize, index: usize, outcome: Result<(), Cause>) -> Checked {
        let (side, lane) = (rank / TEAM, &mut self.lanes[index]);
        let turn = lane.turns[side].as_mut().expect("the team is at work");
        turn.outcomes.push(outcome);
        require(turn.outcomes[0].is_ok() == outcome.is_ok(), "the ranks disagree")?;
        if let (Err(cause), None) = (outcome, self.rarity) {
            return Err(format!("a request failed with {cause} after the faults had stopped"));
        }
        if outcome == Err(Cause::RankLate) && lane.id == turn.request.ticket.id() {
            lane.id += LANES as u64;
        }
        if turn.outcomes.len() == TEAM {
            self.conclude(side, index, outcome);
        }
        Ok(())
    }

    fn conclude(&mut self, side: usize, lane: usize, outcome: Result<(), Cause>) {
        self.lanes[lane].turns[side] = None;
        match outcome {
            _ if side == 0 => {}
            Ok(()) => self.summary.completed += 1,
            Err(cause) => *self.summary.failed.entry(cause.name()).or_default() += 1,
        }
        self.advance(lane);
    }

    /// A team dies and comes back as a new instance, with the same memory and ids.
    fn crash(&mut self, side: usize) {
        self.events.retain(|_, (rank, _)| *rank / TEAM != side);
        for link in 0..self.wires.len() {
            self.close(link, side);
        }
        let instance = self.rng.u64(..);
        for index in team(side) {
            let rank = &mut self.ranks[index];
            rank.core = core(index, instance);
            (rank.open, rank.timers, rank.engines, rank.ballot) = Default::default();
            rank.pool.reset();
            self.soon(index, Event::Cast);
        }
        for lane in 0..LANES {
            if self.lanes[lane].turns[side].is_some() {
                self.conclude(side, lane, Err(Cause::ShutDown));
            }
        }
    }
}
