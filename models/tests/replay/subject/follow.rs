//! Does to the product what a step did to the model, and notes what the product then owes.

use kvferry::internals::proto::{
    Attempt, Decline, Flow, Input, Link, Operation, Output, Part, Timer, ToCtx,
};
use kvferry::internals::wire::Frame;
use kvferry::{Cause, Error, Side};
use kvferry_models::{Act, Action, Call, Ending, Lease, Request, Step};

use super::{Engine, Seen, Subject};
use crate::copier::Verdict;
use crate::{cache, likeness};

impl Subject {
    pub fn follow(&mut self, Step { action, calls }: &Step) {
        let Action { rank, act } = *action;
        match act {
            Act::Crash => drop(self.dead.insert(rank)),
            Act::Restart => self.dead.retain(|it| !self.scenario.team(rank).contains(it)),
            _ if rank != self.rank => {}
            Act::Locate(_) => self.connect(self.links_to_ctx()),
            Act::Unreachable(_) => self.connect(None),
            Act::Dial => {
                self.connect(self.links_to_ctx());
                self.owed.declines.pop_front().unwrap().inspect(|it| self.expect_decline(it));
            }
            Act::Deliver(link) | Act::Break(link) | Act::Notice(link)
                if !self.peers.has_used(link) =>
            {
                // The core hears parked messages in the order of their links' ids.
                for link in (0..=link).filter(|&it| self.scenario.ends(it)[0] == rank) {
                    if !self.peers.has_used(link) {
                        self.peers.dial(link, self.caller.transceiver.address());
                    }
                }
            }
            _ => {}
        }
        for call in calls {
            if self.scenario.side(call.rank) == Side::Ctx {
                self.contents.follow(call);
            }
            if call.rank == self.rank {
                self.cause(act, call);
                call.outputs.iter().cloned().for_each(|output| self.expect(output));
            }
        }
    }

    fn connect(&mut self, links: Option<Vec<u8>>) {
        self.owed.locating = None;
        match &links {
            Some(_) if !self.peers.sockets.is_empty() => {}
            Some(links) => self.peers.answer(links, &self.contents),
            None => self.peers.hang_up(),
        }
    }

    fn cause(&mut self, act: Act, call: &Call) {
        let mut input = match &call.request {
            Request::Step(input) => input.clone(),
            Request::Hold(ticket, receive) => {
                let attempt = call.outputs.iter().find_map(|output| match *output {
                    Output::Locate { attempt, .. } => Some(attempt),
                    _ => None,
                });
                let ticket = likeness::readdress(ticket, &self.peers.address(0));
                return self.caller.hold(ticket, *receive, attempt);
            }
            Request::Submit(submission, block) => {
                let attempt = call.outputs.iter().find_map(|output| match *output {
                    Output::Arm(Timer::Deadline(attempt)) => Some(attempt),
                    _ => None,
                });
                self.lent.extend(attempt.map(|_| block));
                return self.caller.submit(submission, attempt, &self.peers.address(0));
            }
        };
        match &mut input {
            Input::Await(attempt) => self.caller.await_event(*attempt),
            Input::Fired(attempt) => {
                self.caller.fire(*attempt);
                // The event lets this input through even if the receive has ended.
                self.owed
                    .inputs
                    .extend((self.side == Side::Gen).then_some(Input::Writable(*attempt)));
            }
            Input::Writable(_) => return,
            Input::Ready { attempt, .. } if !self.caller.has_handle(*attempt) => return,
            Input::Ready { attempt, part, aux } => {
                let layer = self.layers_below(part) - 1;
                let row = |reader| self.contents.row(self.rank, *attempt, reader, layer);
                let rows: Vec<_> = (0..self.scenario.gen_size).map(row).collect();
                self.caller.produce(*attempt, part, aux.as_deref().cloned(), &rows);
            }
            Input::AddBlocks { .. } => unreachable!("no replayed model has tables that grow"),
            Input::EndHold(hold) => self.caller.release(*hold),
            Input::Fail { attempt, .. } if matches!(act, Act::Cancel(_)) => {
                self.caller.cancel(self.side, *attempt);
            }
            Input::Located { .. } | Input::Fail { .. } => {}
            Input::Abandon(attempt) => {
                self.seen.insert(Seen::Abandoned);
                // The endpoint makes this input itself, so the journal lacks it.
                return self.caller.abandon(*attempt);
            }
            Input::Reject(id) => self.caller.transceiver.reject(*id),
            Input::Decline(ticket, id) => {
                let ticket = likeness::readdress(ticket, &self.peers.address(0));
                self.caller.transceiver.decline_as(ticket, *id);
            }
            Input::FromGen(link, message) => self.deliver(*link, Frame::ToCtx(message.clone())),
            Input::FromCtx(link, message) => self.deliver(*link, Frame::ToGen(message.clone())),
            Input::LinkDown(link, _) => {
                self.seen.insert(Seen::LinkDown);
                self.peers.sockets.remove(&(link.id as u8));
                let flows = self.engines.iter_mut().filter(|(flow, _)| flow.link == *link);
                flows.for_each(|(_, engine)| engine.failed = true);
            }
            Input::Ended { flow, result, .. } => self.end(*flow, act, result),
            Input::Expired(timer) => {
                self.seen.insert(Seen::Expired);
                let timer = likeness::timer(*timer, |link| self.peers.rename(link));
                self.shared.update(|state| state.ring(timer));
            }
            Input::Tally(ballots) => {
                self.seen.insert(Seen::Tallied);
                if act == Act::Round {
                    let ours = self.shared.read(|state| state.core().ballot());
                    let cast = &ballots[usize::from(cache::seat_of(&self.scenario, self.rank))];
                    assert_eq!(likeness::ballot(ours), likeness::ballot(cast.clone()));
                }
                self.shared.step(input.clone());
            }
            Input::Stop(_) => {
                self.seen.insert(Seen::Stopped);
                self.shared.step(input.clone());
            }
        }
        self.owed.inputs.push(input);
    }

    fn layers_below(&self, part: &Part) -> u8 {
        part.layers.end.min(self.scenario.parts.into()) as u8
    }

    fn deliver(&mut self, link: Link, frame: Frame) {
        self.peers.sockets.get_mut(&(link.id as u8)).unwrap().send(&frame, &[]);
    }

    fn end(&mut self, flow: Flow, act: Act, result: &mut Result<u64, Error>) {
        let engine = self.engines.get_mut(&flow).unwrap();
        let layers = engine.running.pop_front().unwrap();
        let copies = act == Act::End(flow, Ending::Done);
        let verdict = Verdict { copies, digest: result.as_ref().ok().copied() };
        self.seen
            .extend((engine.copying && engine.halted && copies).then_some(Seen::CopyAfterHalt));
        self.seen.extend((result.is_err() && !engine.failed).then_some(Seen::CopyFailed));
        engine.failed |= result.is_err();
        if engine.failed {
            // The driver reports this even of a late copy that succeeds. A drain takes either.
            *result = Err(Error::new(Cause::Cancelled, "halted"));
        } else if self.side == Side::Ctx && flow.link.streamed {
            let rows = self.contents.rows(flow.link.id as u8, engine.label, layers);
            self.owed.frames.push((flow.link.id as u8, engine.chunk(&rows), rows));
        }
        engine.ended += 1;
        if std::mem::take(&mut engine.copying) {
            self.copier.end(engine.place, verdict);
            self.shared.wake_driver();
        }
    }

    fn expect(&mut self, output: Output<Lease>) {
        match output {
            Output::Locate { attempt, .. } => self.owed.locating = Some(attempt),
            Output::Decline { decline, .. } => {
                self.expect_decline(&decline);
                self.owed.declines.push_back(self.peers.sockets.is_empty().then_some(decline));
            }
            Output::ToCtx(link, message) => self.expect_frame(link, Frame::ToCtx(message)),
            Output::ToGen(link, message) => self.expect_frame(link, Frame::ToGen(message)),
            Output::Open(flow, job) => {
                let peer =
                    self.scenario.ends(flow.link.id as u8)[usize::from(self.side == Side::Ctx)];
                let block = job.tables[0][0].unwrap() as Lease;
                let (mark, running, ended, copying, failed, halted) = Default::default();
                let (place, label) = ((block, cache::seat_of(&self.scenario, peer)), flow.label);
                let engine = Engine { place, label, mark, running, ended, copying, failed, halted };
                self.engines.insert(flow, engine);
            }
            Output::Start(flow, Operation { part, .. }) => {
                let (upto, engine) =
                    (self.layers_below(&part), self.engines.get_mut(&flow).unwrap());
                engine.running.push_back(std::mem::replace(&mut engine.mark, upto)..upto);
            }
            Output::Halt(flow) => {
                self.engines.entry(flow).and_modify(|it| (it.halted, it.failed) = (true, true));
            }
            Output::Finished(mut finished) => {
                finished.lease = finished.lease.or(self.kept.remove(&finished.attempt));
                let running =
                    |(flow, it): (&Flow, &Engine)| flow.attempt == finished.attempt && it.copying;
                self.seen.extend(self.engines.iter().any(running).then_some(Seen::Quarantined));
                self.seen.extend(finished.result.is_ok().then_some(Seen::Completed));
                finished.lease.map(|block| self.lent.remove(&block));
                self.owed.endings.push(finished);
            }
            Output::Release(attempt, block) if self.is_unreported(attempt) => {
                self.kept.insert(attempt, block);
            }
            Output::Release(_, block) => {
                let abandoned = self.seen.contains(&Seen::Abandoned);
                self.seen.extend((!abandoned).then_some(Seen::LeftQuarantine));
                self.lent.remove(&block);
            }
            Output::HoldEnded(hold, error) => self.owed.holds.push((hold, error)),
            Output::Arm(_) | Output::Disarm(_) | Output::Warn(..) => {}
            Output::Forgotten(_) => unreachable!("these models have no endpoint"),
            Output::Sever(..) => unreachable!("the models' peers keep to the protocol"),
        }
    }

    fn is_unreported(&self, attempt: Attempt) -> bool {
        self.caller.has_handle(attempt) && self.owed.endings.iter().all(|it| it.attempt != attempt)
    }

    fn expect_decline(&mut self, decline: &Decline) {
        let frame = Frame::ToCtx(ToCtx::Decline(decline.clone()));
        self.owed
            .frames
            .extend(self.peers.sockets.keys().map(|&it| (it, frame.clone(), Vec::new())));
    }

    fn expect_frame(&mut self, link: Link, frame: Frame) {
        if self.peers.sockets.contains_key(&(link.id as u8)) {
            self.owed.frames.push((link.id as u8, frame, Vec::new()));
        }
    }
}
