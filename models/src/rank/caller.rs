//! What a rank's caller does: it works through its script, and fires readiness events.

use std::sync::Arc;

use kvferry::internals::proto::{
    Attempt, Direction, Effect, Input, Part, Submission, Tables, Want,
};
use kvferry::{Side, Ticket};

use super::driver::entry;
use super::events::aux;
use super::{Hold, Lease, Open, Outcome, Rank, Turn};
use crate::{Property, Request, Scenario, TicketKind};

const ADDRESS: &str = "ctx:1";

impl Rank {
    /// A request's table, once it has gained this many entries.
    pub(super) fn tables(&self, scenario: &Scenario, block: Lease, grown: u8) -> Arc<Tables> {
        let grows = scenario.grows && scenario.side(self.index) == Side::Ctx;
        let parts = 0..if grows { scenario.parts } else { 1 };
        Arc::new(vec![parts.map(|part| entry(block, part).filter(|_| part <= grown)).collect()])
    }
}

impl Turn<'_> {
    /// Issues the next send's ticket, once it cannot name an earlier send.
    pub(super) fn issue(&mut self) {
        let (rank, mut receives) = (&mut self.rank, self.scenario.receives.iter());
        if let Some(id) = rank.next_id(self.scenario).filter(|_| rank.index == 0 && !rank.dead) {
            let send = rank.next_request();
            let ticket = if receives.any(|it| (it.send, it.ticket) == (send, TicketKind::Unstamped))
            {
                Ticket::for_instance(ADDRESS, rank.instance, id)
            } else {
                rank.core.ticket(ADDRESS.into(), id)
            };
            // A router carries it as text.
            let carried = Ticket::try_from(String::from(ticket.clone()));
            let intact =
                carried.is_ok_and(|it| it == ticket && (it.address(), it.id()) == (ADDRESS, id));
            rank.tickets[usize::from(send)].get_or_insert(self.values.tickets.number(ticket));
            self.require(intact, Property::Orderly);
        }
    }

    fn ticket(&self, issued: Option<u32>, request: u8) -> Ticket {
        let id = self.scenario.sends[usize::from(self.receive(request).send)];
        issued.map_or(Ticket::new(ADDRESS, id), |ticket| self.values.tickets[ticket].clone())
    }

    /// Takes the next request of the script.
    fn begin(&mut self) -> (u8, u64) {
        self.issue();
        let next = (self.rank.next_request(), self.rank.next_id(self.scenario));
        self.rank.outcomes.push(None);
        self.rank.held_next = false;
        (next.0, next.1.expect("the script goes on"))
    }

    pub(super) fn submit(&mut self, ticket: Option<u32>) {
        let (request, id) = self.begin();
        let (tokens, receivers) = (self.scenario.tokens, self.scenario.receivers);
        let direction = if self.side() == Side::Ctx {
            Direction::Send { tokens, receivers, restarts_deadline: false }
        } else {
            let (receive, ticket) = (self.receive(request), self.ticket(ticket, request));
            if receive.declines {
                self.rank.outcomes[usize::from(request)] = Some(Outcome::Declined);
                return self.step(Input::Decline(ticket, id));
            }
            if !receive.fits(tokens) || self.is_mixed(request) {
                self.concern_request(request);
            }
            // A group and its ranges add one to an ask's weight for each 64 of them.
            let count = (64 * (self.scenario.ask_weight - 1)).max(2) - 1;
            let ranges = vec![vec![0..receive.tokens; count]];
            let want = Arc::new(Want { tokens: receive.tokens, ranges });
            Direction::Receive { ticket, want, prefix: receive.prefix }
        };
        let block = self.rank.free_block().expect("a block is free");
        let tables = self.rank.tables(self.scenario, block, 0);
        let submission = Submission { id, tables, awaits: true, direction };
        self.admit(request, Some((submission, block)), id);
    }

    pub(super) fn refuse(&mut self, ticket: Option<u32>) {
        let (request, id) = self.begin();
        if self.side() == Side::Ctx {
            return self.admit(request, None, id);
        }
        self.concerns |= 1 << self.receive(request).send;
        self.rank.outcomes[usize::from(request)] = Some(Outcome::Failed);
        self.step(Input::Decline(self.ticket(ticket, request), id));
    }

    pub(super) fn decline_again(&mut self, ticket: Option<u32>) {
        let request = self.rank.next_request() - 1;
        self.rank.declined += 1;
        let outcome = self.rank.outcomes[usize::from(request)];
        match self.rank.open.values_mut().find(|open| open.request == request) {
            Some(open) => open.declined = true,
            None if matches!(outcome, Some(Outcome::Completed | Outcome::Declined)) => {}
            None => self.concerns |= 1 << self.receive(request).send,
        }
        let id = self.scenario.id(Side::Gen, request).expect("it has begun");
        self.step(Input::Decline(self.ticket(ticket, request), id));
    }

    pub(super) fn hold(&mut self, ticket: Option<u32>) {
        let (request, mut outputs) = (self.rank.next_request(), Vec::new());
        let (ticket, receive) = (self.ticket(ticket, request), self.receive(request).id);
        let held = self.rank.core.hold(ticket.clone(), receive, &mut outputs);
        let has_room = self.rank.holds.len() < self.scenario.capacity;
        self.require(held.is_ok() == has_room, Property::HoldsKeep);
        self.rank.held_next = true;
        let effect = held.map_or(Effect::Stale, |attempt| {
            self.rank.attempts = attempt.0;
            self.rank.holds.insert(attempt, Hold { request, links: Vec::new() });
            Effect::Applied
        });
        self.carry_out(Request::Hold(ticket, receive), effect, outputs);
    }

    pub(super) fn grow(&mut self, attempt: Attempt) {
        self.open(attempt).grown += 1;
        let Open { block, grown, .. } = *self.open(attempt);
        let tables =
            self.rank.tables(self.scenario, block.expect("a live send has its block"), grown);
        self.step(Input::AddBlocks { attempt, tables });
    }

    /// Fires a request's event. A send's producer then goes on to the next part, until it is told
    /// that the send has ended.
    pub(super) fn gate(&mut self, attempt: Attempt) {
        let block = self.rank.blocks.iter().position(|block| block.holder == Some(attempt));
        let block = block.expect("an awaited block is held");
        self.rank.blocks[block].awaited = false;
        self.step(Input::Fired(attempt));
        let Some(open) = self.rank.open.get_mut(&attempt) else { return };
        open.gates += 1;
        let Open { request, gates, live, abandoned, .. } = *open;
        if self.side() == Side::Gen {
            return self.step(Input::Writable(attempt));
        }
        if live {
            self.rank.blocks[block].cells[0][usize::from(gates) - 1] = Some(request);
        }
        if gates == self.scenario.parts {
            // An empty aux counts as none.
            let aux = Some(aux(request, self.rank.index, self.scenario.ctx).unwrap_or_default());
            return self.step(Input::Ready { attempt, part: Part::ALL, aux });
        }
        let part = Part { layers: 0..gates.into(), tokens: self.scenario.tokens };
        self.step(Input::Ready { attempt, part, aux: None });
        if !abandoned && self.rank.blocks[block].holder == Some(attempt) {
            self.rank.blocks[block].awaited = true;
            self.step(Input::Await(attempt));
        }
    }
}
