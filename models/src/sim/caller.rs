//! What the two engines do on each rank: they submit, produce, check and give blocks back.

use std::sync::Arc;

use kvferry::internals::proto::{Direction, Finished, Submission, Want};
use kvferry::{Aux, Cause, Error};

use super::router::{Receive, Request};
use super::*;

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
    pub(super) fn hold(&mut self, rank: usize, ticket: Ticket, id: RequestId) -> Checked {
        let mut outputs = Vec::new();
        let held = self.ranks[rank].core.hold(ticket, Some(id), &mut outputs);
        require(held.is_ok() || self.rarity.is_some(), "a hold is refused")?;
        self.carry_out(rank, outputs)
    }

    pub(super) fn submit(&mut self, rank: usize, lane: usize, tries: u32) -> Checked {
        let request = self.request(rank, lane);
        let Request { ticket, parts, grows, receivers, receive, .. } = request;
        let (pool, on_ctx) = (&mut self.ranks[rank].pool, rank < TEAM);
        let Receive { id, tokens, cached, .. } = receive;
        let (id, first, tokens) = match on_ctx {
            true => (ticket.id(), 0, request.tokens),
            false => (id, cached - cached % pool.block_tokens(), tokens),
        };
        let Some(lease) = pool.take(first..tokens, &mut self.rng) else {
            self.at(self.now + DRAIN, rank, Event::Submit { lane, tries: tries + 1 });
            return require(tries < 100, "the pool has run dry");
        };
        let table = lease.0.clone();
        let untouched = pool.is_untouched(table.iter().flatten().copied());
        require(untouched, "a block was written after its release")?;
        let tables = pool.tables_up_to(&table, if on_ctx && grows { 0 } else { tokens });
        let direction = if on_ctx {
            Direction::Send { tokens, receivers, restarts_deadline: false }
        } else {
            let want = Want { tokens, ranges: vec![std::iter::once(first..tokens).collect()] };
            Direction::Receive { ticket, want: Arc::new(want), prefix: tokens < request.tokens }
        };
        let submission = Submission { id, tables, awaits: false, direction };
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
        if request.grows {
            let reach = request.parts[..produced].iter().map(|part| part.tokens).max();
            let tables = self.ranks[rank].pool.tables_up_to(&table, reach.unwrap_or(0));
            self.step(rank, Input::AddBlocks { attempt, tables })?;
        }
        let aux = aux(&request).filter(|_| part == Part::ALL && rank == TEAM - 1);
        self.step(rank, Input::Ready { attempt, part, aux })
    }

    pub(super) fn finish(&mut self, rank: usize, finished: Finished<Lease>) -> Checked {
        let open = self.ranks[rank].open.remove(&finished.attempt).ok_or("a second final state")?;
        let request = self.request(rank, open.lane);
        if let (Ok(got), Some(lease), true) = (&finished.result, &finished.lease, rank >= TEAM) {
            let content = (request.number, request.receive.tokens);
            let mut wrong = *got != aux(&request);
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

    /// A team dies and comes back as a new instance, with the same memory and ids.
    fn crash(&mut self, side: usize) {
        self.events.retain(|_, (rank, _)| *rank / TEAM != side);
        for link in 0..self.wires.len() {
            self.close(link, side);
        }
        let instance = self.rng.u64(..);
        for index in team(side) {
            let rank = &mut self.ranks[index];
            rank.core = core(index, instance, self.independent[side]);
            (rank.open, rank.timers, rank.engines, rank.ballot) = Default::default();
            rank.pool.reset();
            self.soon(index, Event::Cast);
        }
        for lane in 0..LANES {
            self.conclude(side, lane, Err(Cause::ShutDown));
        }
    }
}
