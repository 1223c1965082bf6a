//! Calls the core and carries out its outputs, checking each against ghost memory.

use kvferry::internals::proto::{
    Attempt, Effect, Finished, Input, Link, Operation, Output, Part, Stage, Submission, Tables,
    ToCtx,
};
use kvferry::{Cause, Error, Side};

use super::events::aux;
use super::{Cells, Engine, Frame, Lease, Open, Outcome, Rank, Values};
use crate::{Call, Property, Receive, Request, Scenario};

/// What a rank puts on a link.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Emitted {
    Frame { link: u8, frame: u32 },
    Chunk { link: u8, label: Attempt, cells: Cells },
}

/// One rank handling one event.
pub(crate) struct Turn<'a> {
    pub scenario: &'a Scenario,
    pub values: &'a mut Values,
    pub rank: Rank,
    pub emitted: Vec<Emitted>,
    pub broken: Option<Property>,
    /// The requests that this event gives cause to fail, by [`Scenario::bit`].
    pub concerns: u16,
    /// Kept only for traces.
    pub calls: Option<&'a mut Vec<Call>>,
}

fn only_block(tables: &Tables) -> Lease {
    tables[0][0].expect("model tables have one block") as Lease
}

/// A table's entry for a part. They all stand for the request's one block.
pub(super) fn entry(block: Lease, part: u8) -> Option<u32> {
    Some(u32::from(block) + 16 * u32::from(part))
}

/// How many parts a table has the right entries for.
fn known_parts(tables: &Tables) -> u8 {
    let entries = (0..).zip(&tables[0]);
    entries.take_while(|&(part, &found)| found == entry(only_block(tables), part)).count() as u8
}

impl Turn<'_> {
    /// Notes a cause for an open request to fail.
    pub(super) fn concern(&mut self, attempt: Attempt) {
        if let Some(open) = self.rank.open.get(&attempt) {
            self.concern_request(open.request);
        }
    }

    /// A receive's failure is also a cause for its send's, unless that outlives receives.
    pub(super) fn concern_request(&mut self, request: u8) {
        self.concerns |= self.scenario.bit(self.rank.index, request);
        if self.side() == Side::Gen && self.scenario.receivers.is_none() {
            self.concerns |= 1 << self.receive(request).send;
        }
    }

    pub(super) fn receive(&self, request: u8) -> Receive {
        self.scenario.script(self.rank.index)[usize::from(request)]
    }

    pub(super) fn side(&self) -> Side {
        self.scenario.side(self.rank.index)
    }

    pub(super) fn require(&mut self, holds: bool, property: Property) {
        if !holds && self.scenario.checks(property) {
            self.broken.get_or_insert(property);
        }
    }

    pub(super) fn step(&mut self, input: Input) {
        let (before, mut outputs) = (self.rank.core.clone(), Vec::new());
        let effect = self.rank.core.step(input.clone(), &mut outputs);
        let inert = self.rank.core == before && outputs.is_empty();
        self.require(effect != Effect::Stale || inert, Property::StaleIsInert);
        self.carry_out(Request::Step(input), effect, outputs);
    }

    /// Submits a request, or else rejects its id.
    pub(super) fn admit(&mut self, request: u8, submitted: Option<(Submission, Lease)>, id: u64) {
        let (core, mut outputs) = (&mut self.rank.core, Vec::new());
        let attempt = Attempt(self.rank.attempts + 1);
        let block = submitted.as_ref().map(|(_, block)| *block);
        let (call, effect) = match submitted {
            Some((submission, block)) => {
                let admitted = core.submit(submission.clone(), block, &mut outputs);
                self.require(admitted.iter().all(|&it| it == attempt), Property::OneFinalState);
                let effect = admitted.map_or(Effect::Stale, |_| Effect::Applied);
                (Request::Submit(submission, block), effect)
            }
            None => (Request::Step(Input::Reject(id)), core.step(Input::Reject(id), &mut outputs)),
        };
        let barred = self.rank.stopped || self.rank.record.barred.contains(&id);
        let full = block.is_some() && self.rank.open.len() > self.scenario.blocks.into();
        if barred || full || block.is_none() {
            self.concern_request(request);
        }
        self.require(effect == Effect::Stale || !barred, Property::SameHistory);
        self.require(effect == Effect::Stale || !full, Property::NoLeak);
        self.require(effect == Effect::Applied || barred || full, Property::Isolation);
        if effect == Effect::Applied {
            self.rank.attempts = attempt.0;
            if self.side() == Side::Ctx && self.scenario.independent.contains(&Side::Ctx) {
                self.rank.record.barred.insert(id);
            }
            let open = Open { request, block, live: block.is_some(), ..Open::default() };
            self.rank.open.insert(attempt, open);
            if let Some(block) = block {
                let block = &mut self.rank.blocks[usize::from(block)];
                (block.holder, block.awaited) = (Some(attempt), true);
            }
        } else {
            self.record(request, Outcome::Late);
        }
        self.carry_out(call, effect, outputs);
    }

    fn record(&mut self, request: u8, outcome: Outcome) {
        let stopped = outcome != Outcome::Completed && self.rank.is_down();
        self.rank.outcomes[usize::from(request)] =
            Some(if stopped { Outcome::Stopped } else { outcome });
    }

    pub(super) fn carry_out(
        &mut self,
        request: Request,
        effect: Effect,
        outputs: Vec<Output<Lease>>,
    ) {
        let input = if let Request::Step(input) = &request { Some(input) } else { None };
        self.review(input, &outputs);
        if let Some(calls) = &mut self.calls {
            calls.push(Call { rank: self.rank.index, request, effect, outputs: outputs.clone() });
        }
        let declined = outputs.iter().any(|output| {
            matches!(output, Output::Decline { decline, .. } if decline.reason.cause() == Cause::Declined)
        });
        // A decline of an open receive's ticket goes out with that receive's final state.
        let waiting: Vec<_> =
            self.rank.open.iter().filter(|it| it.1.declined).map(|it| *it.0).collect();
        for output in outputs {
            self.output(output);
        }
        for receive in waiting {
            let ended = !self.rank.open.contains_key(&receive);
            self.require(declined == ended, Property::HarmlessDeclines);
        }
        // A late answer to `Locate` is among the stale inputs that the audit tries.
        for (&attempt, open) in &mut self.rank.open {
            open.locating &= self.rank.core.stage(attempt) == Some(Stage::Locating);
        }
    }

    pub(super) fn send(&mut self, link: Link, frame: Frame) {
        let frame = self.values.frames.number(frame);
        self.emitted.push(Emitted::Frame { link: link.id as u8, frame });
    }

    fn output(&mut self, output: Output<Lease>) {
        let rank = &mut self.rank;
        match output {
            Output::Locate { attempt, .. } if rank.holds.contains_key(&attempt) => {}
            Output::Locate { attempt, .. } => match rank.open.get_mut(&attempt) {
                Some(open) => open.locating = true,
                None => self.require(false, Property::Orderly),
            },
            Output::Decline { decline, .. } => rank.declines.push_back(decline),
            Output::ToCtx(link, message) => {
                if let ToCtx::Hold { attempt, .. } = message {
                    rank.holds.entry(attempt).and_modify(|hold| hold.links.push(link));
                }
                self.send(link, Frame::ToCtx(message));
            }
            Output::ToGen(link, message) => self.send(link, Frame::ToGen(message)),
            Output::Open(flow, job) => {
                let engine = Engine {
                    label: flow.label,
                    block: only_block(&job.tables),
                    source: None,
                    known: known_parts(&job.tables),
                    astray: false,
                    mark: 0,
                    running: Default::default(),
                    chunks: Default::default(),
                    ended: 0,
                    halted: false,
                    stalled: false,
                };
                let fresh = rank.engines.insert(flow, engine).is_none();
                self.require(fresh, Property::Orderly);
            }
            Output::Start(flow, Operation { part, source: peer_tables, send_tokens }) => {
                let side = self.scenario.side(rank.index);
                let maps = side == Side::Gen && !flow.link.streamed;
                let Some(engine) = rank.engines.get_mut(&flow).filter(|it| !it.halted) else {
                    return self.require(false, Property::Orderly);
                };
                let upto =
                    if part == Part::ALL { self.scenario.parts } else { part.layers.end as u8 };
                engine.running.push_back(upto);
                if side == Side::Gen {
                    engine.source = engine.source.or(peer_tables.as_deref().map(only_block));
                }
                engine.known = peer_tables.as_deref().map_or(engine.known, known_parts);
                let reads_ctx = maps || side == Side::Ctx;
                engine.astray |= send_tokens != self.scenario.tokens
                    || (self.scenario.grows && reads_ctx && engine.known < upto);
                let (block, has_source) = (usize::from(engine.block), engine.source.is_some());
                let held = rank.blocks[block].holder == Some(flow.attempt);
                let gates = rank.open.get(&flow.attempt).map_or(0, |open| open.gates);
                let needed = if side == Side::Ctx { upto } else { 1 };
                self.require(held && gates >= needed, Property::QuietBlocks);
                self.require(has_source == maps, Property::Orderly);
            }
            Output::Halt(flow) => match rank.engines.get_mut(&flow) {
                Some(engine) if !engine.running.is_empty() => engine.halted = true,
                _ => drop(rank.engines.remove(&flow)),
            },
            Output::Arm(timer) => {
                if let Err(place) = rank.timers.binary_search(&timer) {
                    rank.timers.insert(place, timer);
                }
            }
            Output::Disarm(timer) => rank.timers.retain(|&armed| armed != timer),
            Output::Finished(finished) => self.finish(finished),
            Output::Release(_, block) => {
                let holder = rank.blocks[usize::from(block)].holder;
                let waiter = holder.and_then(|attempt| rank.open.get_mut(&attempt));
                waiter.into_iter().for_each(|open| open.block = None);
                self.release(block);
            }
            Output::HoldEnded(hold, _) => drop(rank.holds.remove(&hold)),
            Output::Warn(..) => {}
            Output::Forgotten(_) | Output::Sever(..) => self.require(false, Property::Orderly),
        }
    }

    fn finish(&mut self, finished: Finished<Lease>) {
        let Finished { attempt, side, id, result, lease } = finished;
        let Some(open) = self.rank.open.remove(&attempt) else {
            return self.require(false, Property::OneFinalState);
        };
        self.require(self.scenario.id(side, open.request) == Some(id), Property::OneFinalState);
        self.require(lease.is_none() || lease == open.block, Property::OnePlace);
        if let (Side::Gen, Ok(got)) = (side, &result) {
            let Scenario { ctx, parts, tokens, .. } = *self.scenario;
            let receive @ Receive { send, .. } = self.receive(open.request);
            self.require(!self.is_mixed(open.request), Property::SameContent);
            let whole = |block: Lease| {
                let sources = &self.rank.blocks[usize::from(block)].cells[..ctx.into()];
                sources.iter().flat_map(|it| &it[..parts.into()]).all(|&it| it == Some(send))
            };
            let right = lease.map_or(open.abandoned, whole)
                && receive.fits(tokens)
                && *got == (0..ctx).find_map(|rank| aux(send, rank, ctx));
            self.require(right, Property::RightBytes);
        }
        if open.declined && result.is_err() {
            self.concerns |= 1 << self.receive(open.request).send;
        }
        let counts = side == Side::Ctx && self.scenario.receivers.is_some();
        let outcome = match result.as_ref().map_err(Error::cause) {
            Ok(_) => Outcome::Completed,
            Err(Cause::RankLate) => Outcome::Late,
            Err(Cause::Declined) if counts => Outcome::Declined,
            Err(_) => Outcome::Failed,
        };
        self.record(open.request, outcome);
        lease.into_iter().for_each(|block| self.release(block));
    }

    /// Whether the team's ranks were given different tickets or lengths for a receive.
    pub(super) fn is_mixed(&self, request: u8) -> bool {
        let content =
            |script: &[Receive]| script.get(usize::from(request)).map(|it| (it.send, it.tokens));
        content(self.scenario.other_receives)
            .is_some_and(|it| Some(it) != content(self.scenario.receives))
    }

    /// The caller scribbles on a block the moment that it has it back.
    fn release(&mut self, block: Lease) {
        let touched = self.rank.is_touched(block);
        let was = std::mem::take(&mut self.rank.blocks[usize::from(block)]);
        self.require(was.holder.is_some(), Property::OnePlace);
        self.require(!touched, Property::QuietBlocks);
    }
}
