//! Turns what happens at a rank into calls of its core.

use std::sync::Arc;

use kvferry::internals::proto::{Attempt, Flow, Input, Timer, ended_by};
use kvferry::{Aux, Cause, Error, Side};

use super::{Cells, Emitted, Frame, Gathered, MOST, Open, Outcome, Rank, Round, Turn};
use crate::{Ending, Property};

/// An act, with whatever it takes from outside the rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Event {
    Start,
    Submit { ticket: Option<u32> },
    Refuse { ticket: Option<u32> },
    Hold { ticket: Option<u32> },
    Release(Attempt),
    Decline { ticket: Option<u32> },
    Quit,
    Grow(Attempt),
    Gate(Attempt),
    Located(Attempt, Option<[u8; MOST]>),
    Dial(Option<[u8; MOST]>),
    Cancel(Attempt),
    Abandon(Attempt),
    Frame { link: u8, frame: u32 },
    Chunk { link: u8, label: Attempt, cells: Cells },
    LinkDown(u8),
    End { flow: Flow, ending: Ending, mapped: Option<Cells> },
    Stall(Flow),
    Expire(Timer),
    Cast,
    Gather(Gathered),
    Tally(Gathered),
    Stop,
    Crash,
    Restart { instance: u64, next: u8 },
}

/// The core tells only `Unreachable` from other causes, so one error serves for the rest and
/// keeps states that differ in nothing else together.
fn injected() -> Error {
    Error::new(Cause::Cancelled, "injected")
}

/// The last two ctx ranks have aux data, so gen has to skip a rank or choose between two.
pub(super) fn aux(send: u8, rank: u8, size: u8) -> Option<Arc<Aux>> {
    let mut aux = Aux::default();
    aux.opaque = vec![send, rank];
    (rank + 2 >= size).then(|| Arc::new(aux))
}

impl Turn<'_> {
    pub fn handle(&mut self, event: Event) {
        let sources = usize::from(self.scenario.ctx);
        self.note_cause(event);
        match event {
            Event::Start => {}
            Event::Submit { ticket } => self.submit(ticket),
            Event::Refuse { ticket } => self.refuse(ticket),
            Event::Hold { ticket } => self.hold(ticket),
            Event::Release(hold) => self.step(Input::EndHold(hold)),
            Event::Decline { ticket } => self.decline_again(ticket),
            Event::Grow(attempt) => self.grow(attempt),
            Event::Quit => {
                self.rank.has_quit = !self.scenario.holders.is_empty();
                while self.scenario.id(self.side(), self.rank.next_request()).is_some() {
                    self.rank.outcomes.push(Some(Outcome::Failed));
                }
            }
            Event::Gate(attempt) => self.gate(attempt),
            Event::Located(attempt, links) => {
                self.rank.open.entry(attempt).and_modify(|open| open.locating = false);
                self.step(match links {
                    Some(links) => {
                        let links = links[..sources].iter().map(|&link| self.scenario.link(link));
                        Input::Located { attempt, team: Vec::from_iter(links).into() }
                    }
                    None => Input::Fail { attempt, error: Error::new(Cause::Unreachable, "down") },
                });
            }
            Event::Dial(links) => {
                let decline = self.rank.declines.pop_front().expect("a decline waits");
                let frame = Frame::ToCtx(kvferry::internals::proto::ToCtx::Decline(decline));
                for &link in links.iter().flat_map(|links| &links[..sources]) {
                    self.send(self.scenario.link(link), frame.clone());
                }
            }
            Event::Cancel(attempt) => self.step(Input::Fail { attempt, error: injected() }),
            Event::Abandon(attempt) => {
                self.open(attempt).abandoned = true;
                self.step(Input::Abandon(attempt));
            }
            Event::Frame { link, frame } => {
                let link = self.scenario.link(link);
                self.step(match self.values.frames[frame].clone() {
                    Frame::ToCtx(message) => Input::FromGen(link, message),
                    Frame::ToGen(message) => Input::FromCtx(link, message),
                });
            }
            Event::Chunk { link, label, cells } => {
                let flow = Flow::of_receive(label, self.scenario.link(link));
                if let Some(engine) = self.rank.engines.get_mut(&flow) {
                    engine.chunks.push_back(cells);
                }
            }
            Event::LinkDown(link) => {
                self.step(Input::LinkDown(self.scenario.link(link), injected()));
            }
            Event::End { flow, ending, mapped } => self.end(flow, ending, mapped),
            Event::Stall(flow) => {
                self.rank.engines.get_mut(&flow).expect("it is running").stalled = true;
            }
            Event::Expire(timer) => {
                self.rank.timers.retain(|&armed| armed != timer);
                if let Timer::HoldLimit(send) = timer {
                    self.rank.open.entry(send).and_modify(|open| open.hold_time_spent = true);
                }
                self.step(Input::Expired(timer));
            }
            Event::Cast => self.cast(),
            Event::Gather(ballots) => self.rank.round = Some(Round::Gathered(ballots)),
            Event::Tally(ballots) => self.tally(ballots),
            Event::Stop => {
                (self.rank.round, self.rank.stopped) = (None, true);
                self.step(Input::Stop(injected()));
            }
            Event::Crash => {
                self.reboot(self.rank.instance, self.rank.next_request());
                self.rank.dead = true;
            }
            Event::Restart { instance, next } => self.reboot(instance, next),
        }
        if self.rank.round.is_none() {
            self.cast();
        }
        if self.scenario.gen_first {
            self.issue();
        }
    }

    /// Notes which requests an event gives cause to fail.
    fn note_cause(&mut self, event: Event) {
        match event {
            Event::Quit | Event::Stop | Event::Crash => self.concerns = u16::MAX,
            Event::Cancel(attempt) | Event::Abandon(attempt) => self.concern(attempt),
            Event::Stall(flow)
            | Event::End { flow, ending: Ending::Failed | Ending::Corrupted, .. } => {
                self.concern(flow.attempt);
            }
            Event::Expire(Timer::Deadline(attempt))
                if !self.rank.open.get(&attempt).is_some_and(|open| self.is_held(open)) =>
            {
                self.concern(attempt);
            }
            // The ticket stays usable, so this is no cause for the send to fail.
            Event::Located(attempt, None) => {
                if let Some(open) = self.rank.open.get(&attempt) {
                    self.concerns |= self.scenario.bit(self.rank.index, open.request);
                }
            }
            _ => {}
        }
    }

    pub(super) fn open(&mut self, attempt: Attempt) -> &mut Open {
        self.rank.open.get_mut(&attempt).expect("acts name open requests")
    }

    /// An operation moves its bytes at the last moment before it ends.
    fn end(&mut self, flow: Flow, ending: Ending, mapped: Option<Cells>) {
        let (side, link) = (self.side(), flow.link.id as u8);
        let engine = self.rank.engines.get_mut(&flow).expect("it is running");
        let upto = engine.running.pop_front().expect("it is running");
        let parts = usize::from(std::mem::replace(&mut engine.mark, upto))..usize::from(upto);
        let block = &mut self.rank.blocks[usize::from(engine.block)];
        let offered = match side {
            Side::Ctx => Some(block.cells[0]),
            Side::Gen => mapped.or(engine.chunks.pop_front()),
        };
        let cells =
            offered.filter(|_| ending == Ending::Done && !engine.astray).unwrap_or_default();
        if side == Side::Gen && ending != Ending::Aborted {
            let source = usize::from(self.scenario.ends(link)[0]);
            block.cells[source][parts.clone()].copy_from_slice(&cells[parts.clone()]);
        }
        // A push that is cut short may still arrive, as junk.
        if side == Side::Ctx && flow.link.streamed {
            self.emitted.push(Emitted::Chunk { link, label: engine.label, cells });
        }
        let digest = cells[parts].iter().flatten().map(|&send| u64::from(send) + 1).sum();
        let result = match ending {
            Ending::Done | Ending::Corrupted if self.scenario.checksums => Ok(digest),
            Ending::Done | Ending::Corrupted => Ok(0),
            Ending::Aborted | Ending::Failed => Err(injected()),
        };
        let index = engine.ended;
        engine.ended += 1;
        if engine.running.is_empty() && (engine.halted || upto == self.scenario.parts) {
            self.rank.engines.remove(&flow);
        }
        self.step(Input::Ended { flow, index, result });
    }

    fn cast(&mut self) {
        let rank = &mut self.rank;
        let votes = self.scenario.split_rounds && self.scenario.votes(rank.index);
        rank.round = (votes && !rank.is_down())
            .then(|| Round::Cast(self.values.ballots.number(rank.core.ballot())));
    }

    fn tally(&mut self, gathered: Gathered) {
        let team = self.scenario.team(self.rank.index);
        let ballots = gathered[..team.len()].iter().map(|&it| self.values.ballots[it].clone());
        let ballots: Vec<_> = ballots.collect();
        let ruled = ended_by(&ballots, self.side()) as usize;
        let unanimous = ballots.iter().all(|ballot| ballot.len() == ballots[0].len());
        let before = self.rank.open.len();
        self.rank.round = None;
        self.step(Input::Tally(ballots));
        // A poll counts on `ruled`. Only a rank that was late for a request ends fewer.
        let ended = before - self.rank.open.len();
        let counted =
            ended == ruled || (ended < ruled && !(unanimous && self.scenario.blocks == 1));
        self.require(counted, Property::Agreement);
    }

    fn reboot(&mut self, instance: u64, next: u8) {
        let fresh = Rank::new(self.scenario, self.rank.index, instance);
        let Rank { mut outcomes, tickets, .. } = std::mem::replace(&mut self.rank, fresh);
        outcomes.resize(next.into(), None);
        self.rank.outcomes = outcomes.iter().map(|it| it.or(Some(Outcome::Stopped))).collect();
        self.rank.tickets = tickets;
    }
}
