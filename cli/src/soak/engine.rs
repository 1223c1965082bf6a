//! A rank's serving loop: it submits what it is told to, misbehaves on cue, and polls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvferry::{
    Aux, Error, Failed, Hold, Lease, Readiness, ReceiveRequest, Received, Receiving, RequestId,
    SendRequest, Sending, Side, State, Ticket, Transceiver, Trigger, Wait,
};

use super::blocks::{Blocks, Tables};
use super::content::Content;
use super::fleet::{Plant, RankSpec};
use super::stream::{Pieces, StreamedSend, blocks_so_far};
use super::talk::{
    Fault, Mishap, Order, Outcome, ReceiveStyle, Reply, SendStyle, Serial, Submission,
};

/// The longest that a step waits for news, and so holds up the next orders.
const POLL: Duration = Duration::from_millis(3);

enum Handle {
    Sending(Sending),
    Streaming(StreamedSend),
    Receiving(Receiving),
    /// Dropped, or never had: the request is over once the transceiver has forgotten its id.
    Gone,
}

struct RankTask {
    serial: Serial,
    content: Content,
    tables: Tables,
    handle: Handle,
    trigger: Option<Trigger>,
    /// With the step at which it strikes.
    mishap: Option<Mishap>,
    since: Instant,
}

pub struct Engine {
    transceiver: Transceiver,
    side: Side,
    rank: u32,
    deadline: Duration,
    plant: Option<Plant>,
    steps: u64,
    tasks: BTreeMap<RequestId, RankTask>,
    holds: BTreeMap<Serial, Hold>,
    /// Orders that this rank is late with, and the step at which it catches up.
    delayed: Vec<(u64, Order)>,
    reply: Reply,
}

fn aux(serial: Serial) -> Aux {
    let mut aux = Aux::default();
    aux.opaque.extend(serial.to_le_bytes());
    aux
}

fn failure(error: &Error, refused: bool) -> Outcome {
    Outcome::Failed { cause: error.cause().name().into(), text: error.to_string(), refused }
}

impl Engine {
    pub fn new(transceiver: Transceiver, spec: &RankSpec) -> Self {
        Self {
            transceiver,
            side: spec.instance().side,
            rank: spec.rank,
            deadline: spec.fleet.timing.deadline,
            plant: spec.plant(),
            steps: 0,
            tasks: BTreeMap::new(),
            holds: BTreeMap::new(),
            delayed: Vec::new(),
            reply: Reply::default(),
        }
    }

    pub fn step(
        &mut self,
        orders: Vec<Order>,
        prepare: &[RequestId],
        blocks: &mut Blocks,
    ) -> Result<Reply> {
        self.steps += 1;
        self.fire_events();
        let due: Vec<_> = self.delayed.extract_if(.., |(step, _)| *step <= self.steps).collect();
        for (_, order) in due {
            self.carry_out(order, blocks)?;
        }
        for order in orders {
            match self.lateness(&order) {
                Some(steps) => self.delayed.push((self.steps + 1 + steps, order)),
                None => self.carry_out(order, blocks)?,
            }
        }
        for (id, task) in std::mem::take(&mut self.tasks) {
            let task = self.advance(id, task, blocks)?;
            self.tasks.extend(task.map(|task| (id, task)));
        }
        self.prepare(prepare);
        self.poll(blocks)?;
        Ok(self.account())
    }

    fn fire_events(&mut self) {
        self.tasks.values_mut().filter_map(|task| task.trigger.take()).for_each(Trigger::fire);
    }

    fn lateness(&mut self, order: &Order) -> Option<u64> {
        let (Order::Send(Submission { mishap, .. }, _)
        | Order::Receive(Submission { mishap, .. }, _)) = order
        else {
            return None;
        };
        let late = mishap.filter(|it| it.fault == Fault::LateRank && it.rank == self.rank)?;
        self.reply.faults.push(late.fault);
        Some(late.steps)
    }

    fn carry_out(&mut self, order: Order, blocks: &mut Blocks) -> Result<()> {
        match order {
            Order::Issue(serial, id) => {
                self.reply.tickets.push((serial, self.transceiver.ticket(id)));
            }
            Order::Send(job, receivers) => self.send(job, receivers, blocks)?,
            Order::Receive(job, ticket) => self.receive(job, ticket, blocks)?,
            Order::Hold { rank: Some(rank), .. } | Order::Decline { rank: Some(rank), .. }
                if rank != self.rank => {}
            Order::Hold { serial, ticket, id, .. } => {
                let hold = match id == ticket.id() {
                    true => self.transceiver.hold(ticket),
                    false => self.transceiver.hold_as(ticket, id),
                };
                // It is refused if the transceiver has stopped, which the step's account says too.
                self.holds.extend(hold.map(|hold| (serial, hold)));
            }
            Order::Release(serial) => drop(self.holds.remove(&serial)),
            Order::Decline { ticket, id, .. } if id == ticket.id() => {
                self.transceiver.decline(ticket)
            }
            Order::Decline { ticket, id, .. } => self.transceiver.decline_as(ticket, id),
            Order::Reject(serial, id) => {
                self.transceiver.reject(id);
                self.tasks.insert(id, RankTask::new(serial, Content::new(serial, 0)));
            }
            Order::Abort(serial) => {
                if let Some((&id, _)) = self.tasks.iter().find(|it| it.1.serial == serial) {
                    self.transceiver.cancel_request(self.side, id);
                }
            }
        }
        Ok(())
    }

    /// Makes a job's task, and the event that it should wait for, if any.
    fn task<S>(
        &mut self,
        job: &Submission<S>,
        lease: &Lease,
        gated: bool,
    ) -> (RankTask, Option<Readiness>) {
        let mishap = job.mishap.filter(|it| it.rank == self.rank);
        let mishap = mishap.map(|it| Mishap { steps: self.steps + it.steps, ..it });
        let doomed = mishap.is_some_and(|it| it.fault == Fault::FailedReadiness);
        self.reply.faults.extend(doomed.then_some(Fault::FailedReadiness));
        let (readiness, trigger) = (gated || doomed).then(Readiness::manual).unzip();
        let trigger = trigger.filter(|_| !doomed);
        let tables = lease.tables().to_vec();
        (RankTask { tables, trigger, mishap, ..RankTask::new(job.serial, job.content) }, readiness)
    }

    fn send(
        &mut self,
        job: Submission<SendStyle>,
        receivers: Option<u32>,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let Submission { id, content, style, .. } = job;
        let is_unfilled = matches!(style, SendStyle::ByLayer | SendStyle::ByToken);
        let mut lease = if is_unfilled { blocks.allocate(content) } else { blocks.fill(content) }?;
        // A growing stream shares the blocks anew, so they would outlast this lease's owner.
        if job.owned && style != SendStyle::Growing {
            lease = blocks.add_owner(content, lease);
        }
        let (task, readiness) = self.task(&job, &lease, style == SendStyle::Gated);
        let (request, pieces) = match style {
            SendStyle::Whole | SendStyle::Gated => (SendRequest::new(id, lease), None),
            SendStyle::ByLayer => (SendRequest::unfilled(id, lease), Some(Pieces::Layers)),
            SendStyle::ByToken => (SendRequest::unfilled(id, lease), Some(Pieces::Tokens)),
            SendStyle::Growing => {
                let all = lease.into_filled();
                let none = blocks_so_far(&blocks.pool, &all, 0)?;
                (SendRequest::new(id, none), Some(Pieces::Blocks(all)))
            }
        };
        let mut request = request.with_timeout(job.timeout).with_aux(aux(job.serial));
        if let Some(readiness) = readiness {
            request = request.after(readiness);
        }
        if let Some(receivers) = receivers {
            request = request.with_receivers(receivers);
        }
        let submitted = if let Some(pieces) = pieces {
            let stream = self.transceiver.respond_and_stream(request);
            stream.map(|it| (it.ticket().clone(), Handle::Streaming(StreamedSend::new(it, pieces))))
        } else {
            let sending = self.transceiver.respond_and_send_async(request);
            sending.map(|it| (it.ticket().clone(), Handle::Sending(it)))
        };
        match submitted {
            Ok((ticket, handle)) => {
                self.reply.tickets.push((job.serial, ticket));
                self.tasks.insert(job.id, RankTask { handle, ..task });
            }
            Err(refused) => self.reply.ended.push((job.serial, failure(refused.error(), true))),
        }
        Ok(())
    }

    fn receive(
        &mut self,
        job: Submission<ReceiveStyle>,
        ticket: Ticket,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let lease = blocks.allocate(job.content)?;
        let lease = if job.owned { blocks.add_owner(job.content, lease) } else { lease };
        let (task, readiness) = self.task(&job, &lease, job.style == ReceiveStyle::Gated);
        let is_linked =
            || self.transceiver.status().links.iter().any(|it| it.address == ticket.address());
        if job.ends_lull && !is_linked() {
            self.reply.redials.push(job.serial);
        }
        let chooses_id = job.id != ticket.id();
        let mut request = ReceiveRequest::new(ticket, lease).with_timeout(job.timeout);
        if chooses_id {
            request = request.with_id(job.id);
        }
        if job.content.is_prefix {
            request = request.prefix();
        }
        if let Some(readiness) = readiness {
            request = request.after(readiness);
        }
        if job.style == ReceiveStyle::Sync {
            let result = self.transceiver.request_and_receive_sync(request);
            return self.received(task, result, blocks);
        }
        match self.transceiver.request_and_receive_async(request) {
            Err(refused) => self.reply.ended.push((job.serial, failure(refused.error(), true))),
            Ok(receiving) if job.style == ReceiveStyle::Awaited => {
                self.received(task, pollster::block_on(receiving), blocks)?;
            }
            Ok(receiving) => {
                if job.style == ReceiveStyle::Watched {
                    receiving.wait_timeout(Duration::from_micros(50));
                }
                self.tasks
                    .insert(job.id, RankTask { handle: Handle::Receiving(receiving), ..task });
            }
        }
        Ok(())
    }

    /// Streams a task's next piece and lets its mishap strike. Returns it unless it is over.
    fn advance(
        &mut self,
        id: RequestId,
        mut task: RankTask,
        blocks: &mut Blocks,
    ) -> Result<Option<RankTask>> {
        if let Handle::Streaming(mut stream) = task.handle {
            task.handle = match stream.advance(&blocks.pool, task.content)? {
                true => Handle::Sending(stream.handle.finish(None, None)),
                false => Handle::Streaming(stream),
            };
        }
        match task.mishap.take_if(|it| it.steps <= self.steps).map(|it| it.fault) {
            Some(Fault::Cancel) if self.transceiver.cancel_request(self.side, id) => {
                self.reply.faults.push(Fault::Cancel);
            }
            Some(Fault::DroppedHandle) => {
                self.reply.faults.push(Fault::DroppedHandle);
                task.handle = Handle::Gone;
            }
            _ => {}
        }
        if matches!(task.handle, Handle::Gone) && !self.transceiver.cancel_request(self.side, id) {
            return self.conclude(task, blocks).map(|()| None);
        }
        Ok(Some(task))
    }

    fn prepare(&mut self, ids: &[RequestId]) {
        let bound = if self.tasks.is_empty() { POLL } else { Duration::ZERO };
        // An error means that the transceiver has stopped, which the step's account says too.
        if !ids.is_empty()
            && let Ok(prepared) = self.transceiver.prepare_context_requests(ids, bound)
        {
            self.reply.heard.extend(prepared.asked.into_iter().map(|id| (id, true)));
            self.reply.heard.extend(prepared.withdrawn.into_iter().map(|id| (id, false)));
        }
    }

    fn poll(&mut self, blocks: &mut Blocks) -> Result<()> {
        let has_news = !self.reply.tickets.is_empty() || !self.reply.heard.is_empty();
        let wait = if has_news { Wait::NONE } else { Wait::at_least(1).within(POLL) };
        let report = match self.side {
            Side::Ctx => self.transceiver.check_context_transfer_status(wait),
            Side::Gen => self.transceiver.check_gen_transfer_status(wait),
        };
        for id in report.completed.into_iter().chain(report.failed.into_iter().map(|it| it.0)) {
            match self.plant.take_if(|plant| *plant != Plant::Disagreement) {
                Some(Plant::LostRequest) => continue,
                Some(Plant::FrozenRank) => std::thread::sleep(Duration::MAX),
                Some(Plant::Crash) => std::process::exit(3),
                _ => {}
            }
            let task = self.tasks.remove(&id).filter(RankTask::has_ended);
            let task = task.with_context(|| format!("a poll reported id {id} out of turn"))?;
            self.conclude(task, blocks)?;
        }
        Ok(())
    }

    fn conclude(&mut self, mut task: RankTask, blocks: &mut Blocks) -> Result<()> {
        let sent = match std::mem::replace(&mut task.handle, Handle::Gone) {
            Handle::Receiving(it) => return self.received(task, it.wait(), blocks),
            Handle::Sending(sending) => Some(sending.wait()),
            Handle::Streaming(stream) => Some(stream.handle.cancel().wait()),
            Handle::Gone => None,
        };
        let outcome = sent.map_or(Outcome::Unseen, |sent| {
            sent.map_or_else(|failed| self.failed(&failed), |_| Outcome::Completed)
        });
        self.reply.ended.push((task.serial, outcome));
        if !task.tables.is_empty() {
            blocks.reuse(task.content, task.tables, self.side == Side::Gen)?;
        }
        Ok(())
    }

    fn failed<B>(&mut self, failed: &Failed<B>) -> Outcome {
        self.reply.quarantined += u64::from(failed.is_quarantined());
        failure(failed.error(), false)
    }

    fn received(
        &mut self,
        RankTask { serial, content, tables, .. }: RankTask,
        result: Result<Received, Failed<Lease>>,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let outcome = match result {
            Err(_) if self.plant == Some(Plant::Disagreement) => Outcome::Completed,
            Err(failed) => self.failed(&failed),
            Ok(received) => {
                blocks.check(content, received.blocks())?;
                if *received.aux() != aux(content.seed) {
                    blocks.wrong.push((1, format!("request {serial} has wrong aux data")));
                }
                let moved =
                    received.shipments().iter().map(|it| (it.backend.to_string(), it.bytes));
                self.reply.moved.extend(moved);
                Outcome::Completed
            }
        };
        // A late write is likeliest after a failure, and watching costs two passes.
        let watch = outcome != Outcome::Completed || serial.is_multiple_of(8);
        self.reply.ended.push((serial, outcome));
        if watch {
            blocks.reuse(content, tables, true)?;
        }
        Ok(())
    }

    fn account(&mut self) -> Reply {
        let (metrics, status) = (self.transceiver.metrics(), || self.transceiver.status());
        let mut reply = std::mem::take(&mut self.reply);
        reply.balance.open = (self.tasks.len() + self.delayed.len()) as u64;
        let open = metrics.sends.open + metrics.receives.open;
        reply.balance.pending = open + metrics.unclaimed + metrics.quarantined_blocks;
        reply.balance.pending += self.holds.len() as u64;
        // A transceiver that has stopped has nothing open, and its dump is then cheap.
        reply.error = (open == 0).then(status).and_then(|status| status.stopped);
        let overdue = self.tasks.values().any(|task| task.since.elapsed() > self.deadline);
        reply.overdue = overdue.then(|| status().to_string());
        reply
    }

    pub fn shut_down(mut self, blocks: &mut Blocks) -> Result<Reply> {
        self.fire_events();
        let error = self.transceiver.shutdown().err().map(|error| error.to_string());
        for task in std::mem::take(&mut self.tasks).into_values() {
            self.conclude(task, blocks)?;
        }
        Ok(Reply { error, ..self.reply })
    }
}

impl RankTask {
    fn new(serial: Serial, content: Content) -> Self {
        let (tables, trigger, mishap) = Default::default();
        Self {
            serial,
            content,
            tables,
            handle: Handle::Gone,
            trigger,
            mishap,
            since: Instant::now(),
        }
    }

    fn has_ended(&self) -> bool {
        State::InProgress
            != match &self.handle {
                Handle::Sending(sending) => sending.state(),
                Handle::Streaming(stream) => stream.handle.state(),
                Handle::Receiving(receiving) => receiving.state(),
                Handle::Gone => State::InProgress,
            }
    }
}
