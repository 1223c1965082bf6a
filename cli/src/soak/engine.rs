//! A rank's serving loop: it submits what it is told to, misbehaves on cue, and polls.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvferry::{
    Aux, Error, Failed, Lease, Readiness, ReceiveRequest, Received, Receiving, RequestId,
    SendRequest, Sending, Side, State, Streaming, Ticket, Transceiver, Trigger, Wait,
};

use super::blocks::{Blocks, Tables};
use super::content::{Content, LAYERS};
use super::fleet::{Plant, RankSpec};
use super::talk::{Fault, Job, Mishap, Order, Outcome, ReceiveStyle, Reply, SendStyle, Serial};

/// The longest that a step waits for news, and so holds up the next orders.
const POLL: Duration = Duration::from_millis(3);

/// A stream is written in this many steps.
const PIECES: u32 = LAYERS;

enum Handle {
    Sending(Sending),
    Streaming {
        stream: Streaming,
        by_layer: bool,
        written: u32,
    },
    Receiving(Receiving),
    /// Dropped, or never had: the request is over once the transceiver has forgotten its id.
    Gone,
}

struct Task {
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
    tasks: BTreeMap<RequestId, Task>,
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
        self.tasks.values_mut().filter_map(|task| task.trigger.take()).for_each(Trigger::fire);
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

    fn lateness(&mut self, order: &Order) -> Option<u64> {
        let (Order::Send(Job { mishap, .. }) | Order::Receive(Job { mishap, .. }, _)) = order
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
            Order::Send(job) => self.send(job, blocks)?,
            Order::Receive(job, ticket) => self.receive(job, ticket, blocks)?,
            Order::Decline(ticket) if self.rank == 0 => self.transceiver.decline(ticket),
            Order::Decline(_) => {}
            Order::Reject(seed, id) => {
                self.transceiver.reject(id);
                let content = Content { seed, tokens: 0, cached: 0 };
                self.tasks.insert(id, Task::new(content, Vec::new(), None, None));
            }
            Order::Abort(serial) => {
                if let Some((&id, _)) = self.tasks.iter().find(|it| it.1.content.seed == serial) {
                    self.transceiver.cancel_request(self.side, id);
                }
            }
        }
        Ok(())
    }

    /// Makes a job's task, and the event that it should wait for, if any.
    fn task<S>(&mut self, job: &Job<S>, lease: &Lease, gated: bool) -> (Task, Option<Readiness>) {
        let mishap = job.mishap.filter(|it| it.rank == self.rank);
        let mishap = mishap.map(|it| Mishap { steps: self.steps + it.steps, ..it });
        let doomed = mishap.is_some_and(|it| it.fault == Fault::FailedReadiness);
        self.reply.faults.extend(doomed.then_some(Fault::FailedReadiness));
        let (readiness, trigger) = (gated || doomed).then(Readiness::manual).unzip();
        let trigger = trigger.filter(|_| !doomed);
        (Task::new(content(job), lease.tables().to_vec(), trigger, mishap), readiness)
    }

    fn send(&mut self, job: Job<SendStyle>, blocks: &mut Blocks) -> Result<()> {
        let streams = matches!(job.style, SendStyle::ByLayer | SendStyle::ByToken);
        let lease =
            if streams { blocks.allocate(content(&job)) } else { blocks.fill(content(&job)) }?;
        let (task, readiness) = self.task(&job, &lease, job.style == SendStyle::Gated);
        let request = if streams { SendRequest::unfilled } else { SendRequest::new };
        let mut request =
            request(job.id, lease).with_timeout(job.timeout).with_aux(aux(job.serial));
        if let Some(readiness) = readiness {
            request = request.after(readiness);
        }
        let submitted = if streams {
            self.transceiver.respond_and_stream(request).map(|stream| {
                let by_layer = job.style == SendStyle::ByLayer;
                (stream.ticket().clone(), Handle::Streaming { stream, by_layer, written: 0 })
            })
        } else {
            let sending = self.transceiver.respond_and_send_async(request);
            sending.map(|sending| (sending.ticket().clone(), Handle::Sending(sending)))
        };
        match submitted {
            Ok((ticket, handle)) => {
                self.reply.tickets.push((job.serial, ticket));
                self.tasks.insert(job.id, Task { handle, ..task });
            }
            Err(refused) => self.reply.ended.push((job.serial, failure(refused.error(), true))),
        }
        Ok(())
    }

    fn receive(
        &mut self,
        job: Job<ReceiveStyle>,
        ticket: Ticket,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let lease = blocks.allocate(content(&job))?;
        let (task, readiness) = self.task(&job, &lease, job.style == ReceiveStyle::Gated);
        let mut request = ReceiveRequest::new(ticket, lease).with_timeout(job.timeout);
        if let Some(readiness) = readiness {
            request = request.after(readiness);
        }
        if job.style == ReceiveStyle::Sync {
            let result = self.transceiver.request_and_receive_sync(request);
            return self.received(task.content, task.tables, result, blocks);
        }
        match self.transceiver.request_and_receive_async(request) {
            Err(refused) => self.reply.ended.push((job.serial, failure(refused.error(), true))),
            Ok(receiving) if job.style == ReceiveStyle::Awaited => {
                self.received(task.content, task.tables, pollster::block_on(receiving), blocks)?;
            }
            Ok(receiving) => {
                if job.style == ReceiveStyle::Watched {
                    receiving.wait_timeout(Duration::from_micros(50));
                }
                self.tasks.insert(job.id, Task { handle: Handle::Receiving(receiving), ..task });
            }
        }
        Ok(())
    }

    /// Streams a task's next piece and lets its mishap strike. Returns it unless it is over.
    fn advance(
        &mut self,
        id: RequestId,
        mut task: Task,
        blocks: &mut Blocks,
    ) -> Result<Option<Task>> {
        if let Handle::Streaming { mut stream, by_layer, written } = task.handle {
            let (layers, tokens) = if by_layer {
                (written..written + 1, 0..task.content.tokens)
            } else {
                let edge = |piece| piece * task.content.tokens / PIECES;
                (0..LAYERS, edge(written)..edge(written + 1))
            };
            let layout = blocks.pool.layout();
            task.content.write_part(layout, &mut stream, layers.clone(), tokens.clone())?;
            task.handle = if written + 1 == PIECES {
                Handle::Sending(stream.finish(None, None))
            } else {
                stream.mark_ready(layers, tokens.end, None);
                Handle::Streaming { stream, by_layer, written: written + 1 }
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
            let task = self.tasks.remove(&id).filter(Task::has_ended);
            let task = task.with_context(|| format!("a poll reported id {id} out of turn"))?;
            self.conclude(task, blocks)?;
        }
        Ok(())
    }

    fn conclude(&mut self, task: Task, blocks: &mut Blocks) -> Result<()> {
        let Task { content, tables, handle, .. } = task;
        let sent = match handle {
            Handle::Receiving(it) => return self.received(content, tables, it.wait(), blocks),
            Handle::Sending(sending) => Some(sending.wait()),
            Handle::Streaming { stream, .. } => Some(stream.cancel().wait()),
            Handle::Gone => None,
        };
        let outcome = sent.map_or(Outcome::Unseen, |sent| {
            sent.map_or_else(|failed| self.failed(&failed), |_| Outcome::Completed)
        });
        self.reply.ended.push((content.seed, outcome));
        if !tables.is_empty() {
            blocks.reuse(content, tables, self.side == Side::Gen)?;
        }
        Ok(())
    }

    fn failed<B>(&mut self, failed: &Failed<B>) -> Outcome {
        self.reply.quarantined += u64::from(failed.is_quarantined());
        failure(failed.error(), false)
    }

    fn received(
        &mut self,
        content: Content,
        tables: Tables,
        result: Result<Received, Failed<Lease>>,
        blocks: &mut Blocks,
    ) -> Result<()> {
        let outcome = match result {
            Err(_) if self.plant == Some(Plant::Disagreement) => Outcome::Completed,
            Err(failed) => self.failed(&failed),
            Ok(received) => {
                blocks.check(content, received.blocks())?;
                if *received.aux() != aux(content.seed) {
                    blocks.wrong.push((1, format!("request {} has wrong aux data", content.seed)));
                }
                let moved =
                    received.shipments().iter().map(|it| (it.backend.to_string(), it.bytes));
                self.reply.moved.extend(moved);
                Outcome::Completed
            }
        };
        // A late write is likeliest after a failure, and watching costs two passes.
        let watch = outcome != Outcome::Completed || content.seed.is_multiple_of(8);
        self.reply.ended.push((content.seed, outcome));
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
        // A transceiver that has stopped has nothing open, and its dump is then cheap.
        reply.error = (open == 0).then(status).and_then(|status| status.stopped);
        let overdue = self.tasks.values().any(|task| task.since.elapsed() > self.deadline);
        reply.overdue = overdue.then(|| status().to_string());
        reply
    }

    pub fn shut_down(mut self, blocks: &mut Blocks) -> Result<Reply> {
        let error = self.transceiver.shutdown().err().map(|error| error.to_string());
        for task in std::mem::take(&mut self.tasks).into_values() {
            self.conclude(task, blocks)?;
        }
        Ok(Reply { error, ..self.reply })
    }
}

fn content<S>(job: &Job<S>) -> Content {
    Content { seed: job.serial, tokens: job.tokens, cached: job.cached }
}

impl Task {
    fn new(
        content: Content,
        tables: Tables,
        trigger: Option<Trigger>,
        mishap: Option<Mishap>,
    ) -> Self {
        Self { content, tables, handle: Handle::Gone, trigger, mishap, since: Instant::now() }
    }

    fn has_ended(&self) -> bool {
        State::InProgress
            != match &self.handle {
                Handle::Sending(sending) => sending.state(),
                Handle::Streaming { stream, .. } => stream.state(),
                Handle::Receiving(receiving) => receiving.state(),
                Handle::Gone => State::InProgress,
            }
    }
}
