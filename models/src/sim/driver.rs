//! Carries out the cores' outputs: links, timers and rounds of voting.

use kvferry::internals::proto::{Effect, Output, ToCtx};
use kvferry::{Cause, Error};

use super::*;

impl Simulation {
    pub(super) fn handle(&mut self, rank: usize, event: Event) -> Checked {
        match event {
            Event::Submit { lane, tries } => return self.submit(rank, lane, tries),
            Event::Hold(ticket, id) => return self.hold(rank, ticket, id),
            Event::Produce(attempt, part) => return self.produce(rank, attempt, part),
            Event::Locate(attempt) if self.strikes(200) => {
                let error = Error::new(Cause::Unreachable, "injected");
                self.step(rank, Input::Fail { attempt, error })?;
            }
            Event::Locate(attempt) => {
                let links = self.connect(rank);
                self.step(rank, Input::Located { attempt, team: links.into() })?;
            }
            Event::Step(input) => self.step(rank, input)?,
            Event::Timer(timer) => {
                if self.ranks[rank].timers.get(&timer) == Some(&self.now) {
                    self.ranks[rank].timers.remove(&timer);
                    self.step(rank, Input::Expired(timer))?;
                }
            }
            Event::Hear(link, _) if !self.wires[link.id as usize].open[rank / TEAM] => {}
            Event::Hear(link, input) => {
                if matches!(input, Input::LinkDown(..)) || self.strikes(2000) {
                    self.close(link.id as usize, rank / TEAM);
                    return self.step(rank, lost(link));
                }
                self.step(rank, input)?;
            }
            Event::Chunk(flow, bytes) => self.arrive(rank, flow, bytes),
            Event::Work(flow) => self.work(rank, flow)?,
            Event::Cast => self.cast(rank),
            Event::Tally(ballots) => {
                self.soon(rank, Event::Cast);
                if ballots.iter().any(|ballot| !ballot.is_empty()) {
                    self.step(rank, Input::Tally(ballots))?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn step(&mut self, rank: usize, input: Input) -> Checked {
        self.note(rank, &input);
        let mut outputs = Vec::new();
        let effect = self.ranks[rank].core.step(input, &mut outputs);
        require(effect != Effect::Stale || outputs.is_empty(), "a stale input had outputs")?;
        self.carry_out(rank, outputs)
    }

    pub(super) fn carry_out(&mut self, rank: usize, outputs: Vec<Output<Lease>>) -> Checked {
        for output in outputs {
            match output {
                Output::Locate { attempt, .. } => self.soon(rank, Event::Locate(attempt)),
                Output::Decline { decline, .. } => {
                    for link in self.connect(rank) {
                        self.post(link, 0, Input::FromGen(link, ToCtx::Decline(decline.clone())));
                    }
                }
                Output::ToCtx(link, message) => self.post(link, 0, Input::FromGen(link, message)),
                Output::ToGen(link, message) => self.post(link, 1, Input::FromCtx(link, message)),
                Output::Open(flow, job) => self.open(rank, flow, job)?,
                Output::Start(flow, operation) => self.start(rank, flow, operation)?,
                Output::Halt(flow) => self.halt(rank, flow),
                Output::Arm(timer) => {
                    let length = match timer {
                        Timer::Drain(_) => DRAIN,
                        Timer::HoldLimit(_) => HOLD_LIMIT,
                        Timer::Deadline(_) | Timer::Forget(_) => DEADLINE,
                    };
                    let due = self.now + length;
                    self.ranks[rank].timers.insert(timer, due);
                    self.at(due, rank, Event::Timer(timer));
                }
                Output::Disarm(timer) => drop(self.ranks[rank].timers.remove(&timer)),
                Output::Finished(finished) => self.finish(rank, finished)?,
                Output::Release(_, lease) => self.release(rank, lease)?,
                Output::HoldEnded(_, Some(error)) if self.rarity.is_none() => {
                    return Err(format!("a hold failed after the faults had stopped: {error}"));
                }
                Output::HoldEnded(..) | Output::Warn(..) | Output::Forgotten(_) => {}
                Output::Sever(_, error) => {
                    return Err(format!("a correct peer is severed: {error}"));
                }
            }
        }
        Ok(())
    }

    fn cast(&mut self, rank: usize) {
        self.ranks[rank].ballot = Some(self.ranks[rank].core.ballot());
        let mates = &mut self.ranks[team(rank / TEAM)];
        if mates.iter().all(|mate| mate.ballot.is_some()) {
            let ballots: Vec<_> = mates.iter_mut().filter_map(|mate| mate.ballot.take()).collect();
            team(rank / TEAM).for_each(|mate| self.soon(mate, Event::Tally(ballots.clone())));
        }
    }

    pub(super) fn pair(&self, [from, to]: [usize; 2]) -> &Pair {
        &self.pairs[(to - TEAM) * TEAM + from]
    }

    /// A gen rank's links to the ctx team: those that it believes in, and new ones for the rest.
    fn connect(&mut self, rank: usize) -> Vec<Link> {
        let pairs = self.pairs[(rank - TEAM) * TEAM..][..TEAM].iter_mut().enumerate();
        let link = |(ctx, pair): (usize, &mut Pair)| {
            pair.link.take_if(|link| !self.wires[link.id as usize].open[1]);
            *pair.link.get_or_insert_with(|| {
                self.wires.push(Wire { ends: [ctx, rank], open: [true; 2], clear: [0; 3] });
                Link { id: self.wires.len() as u64 - 1, streamed: pair.streamed }
            })
        };
        pairs.map(link).collect()
    }

    fn post(&mut self, link: Link, end: usize, input: Input) {
        if self.wires[link.id as usize].open == [true; 2] {
            self.convey(link, end, Event::Hear(link, input));
        }
    }

    /// Queues an event behind the others on one of a link's three channels.
    pub(super) fn convey(&mut self, link: Link, channel: usize, event: Event) {
        let hiccup = if self.strikes(4000) { self.rng.u64(..2 * DEADLINE) } else { 0 };
        let earliest = self.shortly() + hiccup;
        let wire = &mut self.wires[link.id as usize];
        wire.clear[channel] = earliest.max(wire.clear[channel]);
        let (time, rank) = (wire.clear[channel], wire.ends[channel.min(1)]);
        self.at(time, rank, event);
    }

    /// The other end finds out later, and may first hear some of what was on its way.
    pub(super) fn close(&mut self, link: usize, end: usize) {
        let wire = &mut self.wires[link];
        if std::mem::take(&mut wire.open[end]) && wire.open[1 - end] {
            let ends = wire.ends;
            let link = Link { id: link as u64, streamed: self.pair(ends).streamed };
            let time = self.now + self.rng.u64(..4 * STEP);
            self.at(time, ends[1 - end], Event::Hear(link, lost(link)));
        }
    }
}

fn lost(link: Link) -> Input {
    Input::LinkDown(link, Error::new(Cause::PeerLost, "injected"))
}
