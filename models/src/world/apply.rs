//! What each action does.

use super::{Cursor, MAX_LINKS, Wire};
use crate::rank::{Emitted, Event, MOST, Round};
use crate::{Act, Action, Step};

impl Cursor<'_> {
    pub(super) fn advance(&mut self, action: Action) {
        self.state.budget -= u8::from(action.act.fault().is_some());
        let mut next = Some(action);
        while let Some(action) = next.filter(|_| self.state.broken.is_none()) {
            if let Some(steps) = &mut self.steps {
                steps.push(Step { action, calls: Vec::new() });
            }
            self.apply(action);
            next = self.urgent();
        }
        self.judge();
    }

    fn apply(&mut self, Action { rank, act }: Action) {
        let (team, end) = (self.scenario.team(rank), self.end(rank));
        let event = match act {
            Act::Submit => Event::Submit { ticket: self.ticket(rank).flatten() },
            Act::Hold => Event::Hold { ticket: self.ticket(rank).flatten() },
            Act::Release(hold) => Event::Release(hold),
            Act::Decline => {
                Event::Decline { ticket: self.ticket_of(rank, self.rank(rank).next - 1).flatten() }
            }
            Act::Grow(attempt) => Event::Grow(attempt),
            Act::Refuse if end == 0 || !self.scenario.votes(rank) => {
                Event::Refuse { ticket: self.ticket(rank).flatten() }
            }
            Act::Refuse => {
                return team.for_each(|mate| {
                    self.tell(mate, Event::Refuse { ticket: self.ticket(mate).flatten() });
                });
            }
            Act::Quit => Event::Quit,
            Act::Gate(attempt) => Event::Gate(attempt),
            Act::Locate(attempt) => Event::Located(attempt, self.connect(rank)),
            Act::Unreachable(attempt) => Event::Located(attempt, None),
            Act::Dial => Event::Dial(self.connect(rank)),
            Act::Cancel(attempt) => Event::Cancel(attempt),
            Act::Abandon(attempt) => Event::Abandon(attempt),
            Act::Deliver(link) => {
                let inbound = &mut self.state.wires[usize::from(link)].inbound[end];
                let queue = &self.store.queues[usize::from(*inbound)];
                *inbound = queue.rest;
                Event::Frame { link, frame: queue.head }
            }
            Act::Break(link) | Act::Notice(link) => {
                self.close(link, end);
                Event::LinkDown(link)
            }
            Act::End(flow, ending) => {
                let ranks = &self.store.ranks;
                let at = |rank: u8| &ranks[self.state.ranks[usize::from(rank)]];
                let [ctx, _] = self.scenario.ends(flow.link.id as u8);
                let mapped = at(rank).source(flow).map(|block| at(ctx).cells(block));
                Event::End { flow, ending, mapped }
            }
            Act::Stall(flow) => Event::Stall(flow),
            Act::Expire(timer) | Act::ExpireEarly(timer) => Event::Expire(timer),
            Act::Cast => Event::Cast,
            Act::Gather | Act::Round => {
                let ballots = self.ballots(rank).expect("every rank has cast");
                let event = if act == Act::Round { Event::Tally } else { Event::Gather };
                return team.for_each(|mate| self.tell(mate, event(ballots)));
            }
            Act::Tally => match self.rank(rank).round {
                Some(Round::Gathered(ballots)) => Event::Tally(ballots),
                _ => unreachable!("only a gathered round is tallied"),
            },
            Act::Lose | Act::Stop => Event::Stop,
            Act::Crash => {
                self.links(rank).for_each(|(link, end)| self.close(link, end));
                Event::Crash
            }
            Act::Restart => return self.restart(rank),
        };
        self.tell(rank, event);
    }

    fn restart(&mut self, rank: u8) {
        let team = self.scenario.team(rank);
        let next = team.clone().map(|mate| self.rank(mate).next).max().unwrap_or(0);
        let instance = self.store.ranks[self.state.ranks[usize::from(rank)]].instance() + 16;
        for mate in team {
            self.links(mate).for_each(|(link, end)| self.close(link, end));
            self.tell(mate, Event::Restart { instance, next });
        }
    }

    /// Frames that this end has sent may still arrive.
    fn close(&mut self, link: u8, end: usize) {
        let wire = &mut self.state.wires[usize::from(link)];
        (wire.open[end], wire.inbound[end]) = (false, 0);
    }

    /// A gen rank's links to the ctx team: those that it believes in, and new ones for the rest.
    fn connect(&mut self, rank: u8) -> Option<[u8; MOST]> {
        let (mut links, mut wires) = ([0; MOST], self.state.wires);
        for ctx in 0..self.scenario.ctx {
            let first = (rank - self.scenario.ctx) * self.scenario.ctx + ctx;
            let mut own = (usize::from(first)..MAX_LINKS).step_by(self.scenario.pairs().into());
            let link = own.find(|&link| wires[link].open[1] || !wires[link].used)?;
            if !wires[link].used {
                (!self.rank(ctx).dead).then_some(())?;
                wires[link] = Wire { inbound: [0; 2], open: [true; 2], used: true };
            }
            links[usize::from(ctx)] = link as u8;
        }
        self.state.wires = wires;
        Some(links)
    }

    pub(super) fn tell(&mut self, rank: u8, event: Event) {
        let at = &mut self.state.ranks[usize::from(rank)];
        let reaction = self.store.react(self.scenario, (*at, event), Self::calls(&mut self.steps));
        *at = reaction.rank;
        self.state.broken = self.state.broken.or(reaction.broken);
        // A lost link is no cause for a receive that has yet to begin.
        let sends = (1 << MOST) - 1;
        let reach = if let Event::LinkDown(_) = event { self.begun() | sends } else { u16::MAX };
        self.state.concerned |= reaction.concerns & reach;
        let far = 1 - self.end(rank);
        for index in reaction.emitted.0..reaction.emitted.1 {
            let emitted = self.store.emitted[index as usize];
            let (Emitted::Frame { link, .. } | Emitted::Chunk { link, .. }) = emitted;
            let wire = &mut self.state.wires[usize::from(link)];
            match emitted {
                _ if wire.open != [true; 2] => {}
                Emitted::Frame { frame, .. } => {
                    wire.inbound[far] = self.store.push(wire.inbound[far], frame);
                }
                // No core sees a chunk arrive, so the operation that takes it stands for its delay.
                Emitted::Chunk { label, cells, .. } => {
                    self.tell(self.scenario.ends(link)[1], Event::Chunk { link, label, cells });
                }
            }
        }
    }
}
