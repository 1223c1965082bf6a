//! Everything that is worked out once for each state of a rank: its checks and its moves.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use kvferry::internals::proto::{
    Attempt, Effect, Flow, Input, Offer, Part, Stage, Stance, Timer, ToGen,
};
use kvferry::{Cause, Error, Side};

use super::{Block, Lease, MOST, Open, Outcome, Rank, Round, Values};
use crate::{Act, Case, Ending, Property, Scenario};

/// What the world needs to know of a rank.
pub(crate) struct Summary {
    pub broken: Option<Property>,
    /// A move that the scenario makes at once.
    pub urgent: Option<Act>,
    /// Moves other than faults that need nothing of other ranks.
    pub moves: Vec<Act>,
    pub faults: Vec<Act>,
    pub timers: Vec<Timer>,
    pub cases: u32,
    pub dead: bool,
    pub down: bool,
    pub busy: bool,
    /// Nothing is left but stalled operations and their quarantine.
    pub clean: bool,
    /// The next request of the script, whether its id is free, and whether a block is.
    pub next: u8,
    pub id_is_free: bool,
    pub block_is_free: bool,
    /// On gen, a bit for each attempt that has ended or failed. On ctx, 1 if nobody is asking.
    pub closed: u8,
    pub outcomes: [Option<Outcome>; MOST],
    pub tickets: [Option<u32>; MOST],
    /// The rank may hold its next ticket, and may decline its latest again.
    pub may_hold: bool,
    pub may_decline: bool,
    /// A digest of what its core remembers of ended requests.
    pub history: u64,
    pub ballot: u32,
    pub has_votes: bool,
    pub round: Option<Round>,
}

impl Rank {
    pub fn summary(&self, scenario: &Scenario, values: &mut Values) -> Summary {
        let votes = self.core.ballot();
        let has_votes = !votes.is_empty();
        let mismatch = votes.iter().any(|vote| {
            matches!(&vote.stance, Stance::Failed(it) if it.cause() == Cause::ChecksumMismatch)
        });
        let ballot = values.ballots.number(votes);
        let (mut moves, mut faults): (Vec<_>, Vec<_>) =
            self.acts(scenario, ballot).into_iter().partition(|act| act.fault().is_none());
        faults.retain(|act| act.fault().is_some_and(|kind| scenario.faults.contains(&kind)));
        moves.shrink_to_fit();
        let rank_id = usize::from(self.index - scenario.team(self.index).start);
        let outdated = matches!(self.round, Some(Round::Gathered(all)) if all[rank_id] != ballot);
        let closed = (1..=self.attempts).map(Attempt);
        let closed = closed.filter(|it| !self.is_live(*it) && !self.holds.contains_key(it));
        Summary {
            broken: self.audit(scenario),
            urgent: moves.iter().copied().find(|&act| self.is_urgent(scenario, act)),
            moves,
            faults,
            timers: self.timers.clone(),
            cases: self.cases(scenario)
                | Case::OutdatedBallot.bit_if(outdated)
                | Case::Mismatch.bit_if(mismatch),
            dead: self.dead,
            down: self.is_down(),
            busy: !self.open.is_empty(),
            clean: self.core.rows() == self.core.quarantined().count()
                && self.engines.values().all(|engine| engine.stalled),
            next: self.next_request(),
            id_is_free: !self.dead && self.next_id(scenario).is_some(),
            block_is_free: self.free_block().is_some(),
            closed: match scenario.side(self.index) {
                Side::Gen => closed.map(|attempt| 1 << attempt.0).sum(),
                Side::Ctx => {
                    let live = self.open.keys().any(|&attempt| self.is_live(attempt));
                    (!live && self.core.parked() == 0).into()
                }
            },
            outcomes: std::array::from_fn(|it| self.outcomes.get(it).copied().flatten()),
            tickets: self.tickets,
            may_hold: scenario.side(self.index) == Side::Gen
                && scenario.holders.contains(&(rank_id as u8))
                && !(self.held_next || self.is_down()),
            may_decline: scenario.side(self.index) == Side::Gen
                && self.declined < scenario.declines
                && !(self.outcomes.is_empty() || self.is_down()),
            history: BuildHasherDefault::<DefaultHasher>::new().hash_one(self.core.history()),
            ballot,
            has_votes,
            round: self.round,
        }
    }

    fn is_urgent(&self, scenario: &Scenario, act: Act) -> bool {
        let on_ctx = scenario.side(self.index) == Side::Ctx;
        !scenario.slow
            && match act {
                Act::Gate(_) => !on_ctx || scenario.parts == 1,
                Act::Locate(_) | Act::Dial => true,
                Act::End(flow, _) => {
                    (on_ctx && !flow.link.streamed) || scenario.is_instant(flow.link.id as u8)
                }
                _ => false,
            }
    }

    fn acts(&self, scenario: &Scenario, ballot: u32) -> Vec<Act> {
        let (side, mut acts) = (scenario.side(self.index), Vec::new());
        let mut offer = |enabled: bool, act| acts.extend(enabled.then_some(act));
        for attempt in self.blocks.iter().filter(|it| it.awaited).filter_map(|it| it.holder) {
            // A part is written only once the table has its entry.
            let lacks_entry = |it: &Open| it.live && side == Side::Ctx && it.grown < it.gates;
            let waits = scenario.grows && self.open.get(&attempt).is_some_and(lacks_entry);
            offer(!waits, Act::Gate(attempt));
        }
        for (&attempt, hold) in &self.holds {
            offer(hold.links.is_empty(), Act::Locate(attempt));
            offer(hold.links.is_empty(), Act::Unreachable(attempt));
            offer(true, Act::Release(attempt));
        }
        for (&attempt, open) in &self.open {
            let grows = scenario.grows && side == Side::Ctx && open.live;
            offer(grows && open.grown + 1 < scenario.parts, Act::Grow(attempt));
            offer(open.locating, Act::Locate(attempt));
            offer(open.locating, Act::Unreachable(attempt));
            offer(!open.abandoned, Act::Cancel(attempt));
            offer(!open.abandoned && open.block.is_some(), Act::Abandon(attempt));
        }
        offer(!self.declines.is_empty(), Act::Dial);
        for (&flow, engine) in &self.engines {
            let running = !engine.running.is_empty() && !engine.stalled;
            let fed = side == Side::Ctx || !flow.link.streamed || !engine.chunks.is_empty();
            let live = running && !engine.halted;
            offer(running && fed, Act::End(flow, Ending::Done));
            offer(running && engine.halted, Act::End(flow, Ending::Aborted));
            offer(live, Act::End(flow, Ending::Failed));
            let corrupts = side == Side::Gen && scenario.checksums;
            offer(live && fed && corrupts, Act::End(flow, Ending::Corrupted));
            offer(running, Act::Stall(flow));
        }
        self.timers.iter().for_each(|&timer| offer(true, Act::ExpireEarly(timer)));
        offer(matches!(self.round, Some(Round::Cast(cast)) if cast != ballot), Act::Cast);
        offer(matches!(self.round, Some(Round::Gathered(_))), Act::Tally);
        offer(!self.is_down() && self.next_id(scenario).is_some(), Act::Quit);
        offer(!self.is_down(), Act::Stop);
        offer(!self.dead, Act::Crash);
        acts
    }

    fn cases(&self, scenario: &Scenario) -> u32 {
        let side = scenario.side(self.index);
        let finished = scenario.id(side, self.next_request()).is_none()
            && self.outcomes.last() == Some(&Some(Outcome::Completed));
        let received = finished && side == Side::Gen;
        let retried = received
            && self.outcomes[0] == Some(Outcome::Failed)
            && scenario.id(side, 0) == scenario.id(side, self.next_request() - 1);
        let restarted = self.has_restarted(scenario);
        let pulled = self.open.iter().filter(|(attempt, _)| {
            side == Side::Gen && self.core.stage(**attempt) == Some(Stage::Pulling)
        });
        let wrong = pulled.clone().any(|(&attempt, open)| {
            let send = Some(scenario.script(self.index)[usize::from(open.request)].send);
            let block = open.block.map(|block| self.blocks[usize::from(block)].cells);
            // With one source and one part, an ended flow has written all that it should.
            let ended = self.engines.keys().all(|flow| flow.attempt != attempt);
            ended && block.is_some_and(|cells| cells[0][0] != send)
        });
        let engines = || self.engines.values();
        let awaits = |it: &Block| it.awaited && it.holder.is_some_and(|it| !self.is_live(it));
        let mut live = self.open.iter().filter(|(_, open)| open.live);
        let overdue = live.clone().any(|(&it, _)| !self.timers.contains(&Timer::Deadline(it)));
        let askers = self.record.flows.values().map(|it| it.asker).collect::<BTreeSet<_>>();
        let grew = side == Side::Gen && engines().any(|it| it.known > 1 && it.ended > 0);
        Case::Completed.bit_if(received)
            | Case::EventAfterFailure.bit_if(self.blocks.iter().any(awaits))
            | Case::HeldPastDeadline.bit_if(overdue)
            | Case::HoldTimeSpent.bit_if(live.any(|(_, open)| open.hold_time_spent))
            | Case::SecondReceive.bit_if(askers.len() > 1)
            | Case::DeclineWaits.bit_if(self.open.values().any(|open| open.declined))
            | Case::TableGrew.bit_if(grew)
            | Case::CompletedAfterFailure.bit_if(retried)
            | Case::CompletedAfterRestart.bit_if(finished && restarted && self.attempts > 0)
            | Case::Parked.bit_if(self.core.parked() > 0)
            | Case::PartLanded.bit_if(pulled.count() > 0 && engines().any(|it| it.mark > 0))
            | Case::CopyAfterHalt.bit_if(engines().any(|engine| engine.halted))
            | Case::Quarantined.bit_if(self.core.quarantined().count() > 0)
            | Case::WrongBytesLanded.bit_if(wrong)
            | Case::RankLate.bit_if(self.outcomes.contains(&Some(Outcome::Late)))
    }

    fn audit(&self, scenario: &Scenario) -> Option<Property> {
        let core = &self.core;
        let mut held: Vec<Lease> = core.quarantined().copied().collect();
        let justified = held.iter().all(|&block| self.is_touched(block));
        held.extend(core.open_requests().filter_map(|request| request.lease.copied()));
        held.sort_unstable();
        let lent = (0..).zip(&self.blocks).filter(|(_, block)| block.holder.is_some());
        let listed = core.open_requests().map(|request| request.attempt);
        // A row in up to five maps for each request, and for each link a quota and its load.
        let parkable = (usize::from(scenario.pairs() + scenario.budget) + 1) * scenario.capacity;
        let holds = 2 * self.holds.len() + self.record.granted.len();
        let room = 5 * self.open.len() + holds + core.quarantined().count() + 2 * core.parked();
        let armed = |timer: &Timer| match timer {
            Timer::Deadline(attempt) => self.open.contains_key(attempt),
            Timer::HoldLimit(attempt) => self.is_live(*attempt) || self.holds.contains_key(attempt),
            Timer::Drain(attempt) => core.stage(*attempt) == Some(Stage::Draining),
            Timer::Forget(..) => core.parked() > 0,
        };
        let links = || self.record.asks.keys().map(|key| key.0);
        let load = |link| links().filter(|&it| it == link).count() * scenario.ask_weight;
        let within_quotas = links().all(|link| load(link) <= scenario.capacity);
        let bounded = core.rows() <= room && core.parked() <= parkable && within_quotas;
        // Nobody would answer them.
        let keeps_asks = self.stopped && !self.record.asks.is_empty();
        let placed = justified && lent.map(|(block, _)| block).eq(held);
        let all_listed = listed.eq(self.open.keys().copied());
        let checks: [(Property, &dyn Fn() -> bool); 6] = [
            (Property::OnePlace, &|| placed),
            (Property::OneFinalState, &|| all_listed),
            (Property::NoLeak, &|| bounded && !keeps_asks && self.timers.iter().all(armed)),
            (Property::StaleIsInert, &|| self.ignores(self.stale_inputs(scenario))),
            (Property::HoldsEnd, &|| self.holds_will_end(scenario)),
            (Property::TrueStatus, &|| self.has_true_status(scenario)),
        ];
        checks.into_iter().find(|(it, holds)| scenario.checks(*it) && !holds()).map(|it| it.0)
    }

    fn ignores(&self, inputs: Vec<Input>) -> bool {
        let (mut core, mut outputs) = (self.core.clone(), Vec::new());
        inputs.into_iter().all(|input| core.step(input, &mut outputs) == Effect::Stale)
            && outputs.is_empty()
            && core == self.core
    }

    /// Every completion that is not due, and whatever may come late for a closed request.
    fn stale_inputs(&self, scenario: &Scenario) -> Vec<Input> {
        let error = Error::new(Cause::Backend, "stale");
        let mine = (0..2 * scenario.pairs()).filter(|&it| scenario.ends(it).contains(&self.index));
        let links: Vec<_> = mine.map(|link| scenario.link(link)).collect();
        let mut inputs = Vec::new();
        for attempt in (1..=self.attempts + 1).map(Attempt) {
            if self.holds.contains_key(&attempt) {
                continue;
            }
            inputs.push(Input::EndHold(attempt));
            if !self.timers.contains(&Timer::HoldLimit(attempt)) {
                inputs.push(Input::Expired(Timer::HoldLimit(attempt)));
            }
            if !self.blocks.iter().any(|it| it.awaited && it.holder == Some(attempt)) {
                inputs.push(Input::Fired(attempt));
            }
            for &link in &links {
                let flow = Flow::of_receive(attempt, link);
                let engine = self.engines.get(&flow);
                let due = engine.filter(|it| !it.running.is_empty()).map(|it| it.ended);
                for index in (0..=scenario.parts.into()).filter(|&index| Some(index) != due) {
                    let result = if index % 2 == 0 { Ok(0) } else { Err(error.clone()) };
                    inputs.push(Input::Ended { flow, index, result });
                }
                if !self.is_live(attempt) {
                    let offer = Offer::new(attempt, Part::ALL);
                    let frames = [
                        ToGen::Offer(offer),
                        ToGen::Sealed { attempt, seal: Default::default() },
                        ToGen::Revoke { attempt, reason: error.clone() },
                    ];
                    inputs.extend(frames.map(|frame| Input::FromCtx(link, frame)));
                }
            }
            if !self.is_live(attempt) {
                inputs.push(Input::Ready { attempt, part: Part::ALL, aux: None });
                inputs.push(Input::Writable(attempt));
                inputs.push(Input::Located { attempt, team: links.clone().into() });
            }
            if let Some(&Open { block: Some(block), grown, gates, .. }) = self.open.get(&attempt) {
                // The table that the request has, or any other after its last part.
                let block = block + u8::from(gates == scenario.parts);
                let tables = self.tables(scenario, block, grown);
                inputs.push(Input::AddBlocks { attempt, tables });
            }
            if !self.open.contains_key(&attempt) {
                inputs.push(Input::Fail { attempt, error: error.clone() });
                inputs.push(Input::Abandon(attempt));
                inputs
                    .extend([Timer::Deadline, Timer::Drain].map(|it| Input::Expired(it(attempt))));
            }
        }
        inputs
    }
}
