//! One link's jobs, from their start to the moment that their memory is safe to reuse.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::UcpContext;
use super::inbox::{CHUNK_MESSAGE, Header, Inboxes, PING, PONG, RemoteChunk, SAMPLE, header};
use super::mailbox::Mailbox;
use super::request::{Payload, Request};
use super::samples::Sample;
use super::sys::*;
use crate::backend::{CarrierEvent, JobId, Label, Pieces};
use crate::error::error;
use crate::{Cause, Error, Result};

/// How long a forced close may take, before the destruction of the link's own worker cancels what
/// is left. On shared memory, a close waits for room in the peer's queue, which a lost peer never
/// makes.
const CLOSE_PATIENCE: Duration = Duration::from_millis(20);

/// How long the driver stays awake for a close, whose last steps UCX need not signal.
pub const HURRY: Duration = Duration::from_secs(1);

/// What a link's carrier or path asks of its worker.
pub enum WorkerOrder {
    Send(JobId, Label, Pieces),
    Accept(JobId, Label, Pieces),
    /// From now on, the peer learns no address that a chunk lands at.
    HideLandings,
    Discard(Label),
    SendSample(Arc<Sample>),
    AwaitSample(Arc<Sample>),
    Ping,
    /// The mailbox has the reason.
    Sever,
}

/// What an end needs of its worker, which is live.
pub struct Tools<'a> {
    pub context: &'a UcpContext,
    pub worker: Handle,
    /// Never borrowed across a call into UCX.
    pub inboxes: &'a RefCell<Inboxes>,
}

enum JobPurpose {
    Chunk(JobId),
    /// Keeps its memory from being reused.
    Sample(#[expect(dead_code)] Arc<Sample>),
    Heartbeat,
}

struct UcxJob {
    purpose: JobPurpose,
    receives: bool,
    request: Request,
    payload: Payload,
}

pub struct UcxEnd {
    pub mailbox: Arc<Mailbox>,
    /// Until it is closed.
    pub endpoint: Option<Handle>,
    closed_at: Option<Instant>,
    jobs: Vec<UcxJob>,
    /// Where gen's test bytes go, until they are announced.
    landing: Option<Arc<Sample>>,
    hides_landings: bool,
    uses_cuda_ipc: bool,
}

impl WorkerOrder {
    /// Answers an order for a link that has failed.
    pub fn refuse(self, mailbox: &Mailbox) {
        if let Self::Send(job, ..) | Self::Accept(job, ..) = self {
            let why = mailbox.failure().unwrap_or_else(cut);
            mailbox.report(CarrierEvent::Ended { job, result: Err(why) });
        }
    }
}

pub fn cut() -> Error {
    error!(PeerLost, "the UCX link was cut")
}

impl UcxEnd {
    pub fn new(endpoint: Handle, mailbox: Arc<Mailbox>, uses_cuda_ipc: bool) -> Self {
        let (endpoint, (closed_at, jobs, landing)) = (Some(endpoint), Default::default());
        Self { mailbox, endpoint, closed_at, jobs, landing, hides_landings: false, uses_cuda_ipc }
    }

    /// # Safety
    /// The order's pieces must stay until its job is reported.
    pub unsafe fn obey(&mut self, order: WorkerOrder, tools: &Tools) {
        if self.mailbox.failure().is_some() {
            return order.refuse(&self.mailbox);
        }
        match order {
            WorkerOrder::Send(job, label, from) => {
                self.send(JobPurpose::Chunk(job), label, &from, tools)
            }
            WorkerOrder::Accept(job, label, into) => {
                if let Err(why) = self.accept(JobPurpose::Chunk(job), label, &into, tools) {
                    self.mailbox.report(CarrierEvent::Ended { job, result: Err(why) });
                }
            }
            WorkerOrder::HideLandings => self.hides_landings = true,
            WorkerOrder::Discard(label) => {
                self.take(label, tools).into_iter().for_each(tools.release())
            }
            WorkerOrder::SendSample(sample) => {
                self.send(JobPurpose::Sample(sample.clone()), SAMPLE, &sample.pieces(), tools);
            }
            WorkerOrder::AwaitSample(landing) => self.landing = Some(landing),
            WorkerOrder::Ping => self.beat(PING, tools),
            WorkerOrder::Sever => {}
        }
    }

    /// One heartbeat that has not left yet says as much as two.
    fn beat(&mut self, label: Label, tools: &Tools) {
        if !self.jobs.iter().any(|job| matches!(job.purpose, JobPurpose::Heartbeat)) {
            let nothing = Pieces { runs: Vec::new(), on_device: false };
            self.send(JobPurpose::Heartbeat, label, &nothing, tools);
        }
    }

    fn send(&mut self, purpose: JobPurpose, label: Label, from: &Pieces, tools: &Tools) {
        let to = self.endpoint.expect("only a failure closes an endpoint");
        let payload = Payload::new(header(self.mailbox.token, label), from, tools.context);
        let (buffer, count, params) = payload.arguments(match purpose {
            JobPurpose::Heartbeat => UCP_AM_SEND_FLAG_EAGER,
            _ => UCP_AM_SEND_FLAG_RNDV,
        });
        let (header, header_bytes) = (payload.header.as_ptr().cast(), size_of::<Header>());
        let send = tools.context.ucp.ucp_am_send_nbx;
        // SAFETY: the endpoint is live, the job keeps the payload, and its owner the pieces.
        let sent = unsafe { send(to, CHUNK_MESSAGE, header, header_bytes, buffer, count, &params) };
        self.jobs.push(UcxJob { purpose, receives: false, request: Request::new(sent), payload });
    }

    fn take(&self, label: Label, tools: &Tools) -> Option<RemoteChunk> {
        tools.inboxes.borrow_mut().open.get_mut(&self.mailbox.token)?.take(label)
    }

    fn accept(
        &mut self,
        purpose: JobPurpose,
        label: Label,
        into: &Pieces,
        tools: &Tools,
    ) -> Result<()> {
        let (index, wanted) = (label.index, into.bytes());
        let chunk = self.take(label, tools);
        let chunk = chunk.ok_or_else(|| error!(InvalidInput, "chunk {index} has not arrived"))?;
        if chunk.bytes != wanted {
            let misfit = error!(Protocol, "chunk {index} has {} bytes, not {wanted}", chunk.bytes);
            tools.release()(chunk);
            return Err(misfit);
        }
        let mut payload = Payload::new(header(self.mailbox.token, label), into, tools.context);
        if self.hides_landings {
            payload.hide();
        }
        let (buffer, count, params) = payload.arguments(0);
        let receive = tools.context.ucp.ucp_am_recv_data_nbx;
        // SAFETY: a held descriptor is used once, and the pieces have its size. The job keeps the
        // payload, and its owner the pieces.
        let request = unsafe { receive(tools.worker, chunk.descriptor, buffer, count, &params) };
        self.jobs.push(UcxJob { purpose, receives: true, request: Request::new(request), payload });
        self.mailbox.open().receiving += 1;
        Ok(())
    }

    /// Acts on what the callbacks have left.
    pub fn attend(&mut self, tools: &Tools) {
        if self.mailbox.failure().is_some() {
            return self.close(tools);
        }
        let mut inboxes = tools.inboxes.borrow_mut();
        let Some(inbox) = inboxes.open.get_mut(&self.mailbox.token) else { return };
        let (pinged, has_sample) = (std::mem::take(&mut inbox.pinged), inbox.has(SAMPLE));
        drop(inboxes);
        if pinged {
            self.beat(PONG, tools);
        }
        if let Some(landing) = self.landing.take_if(|_| has_sample)
            && let Err(why) =
                self.accept(JobPurpose::Sample(landing.clone()), SAMPLE, &landing.pieces(), tools)
        {
            self.mailbox.settle_proof(Err(why));
        }
    }

    /// Closes the endpoint without the peer's help, which cancels its requests.
    fn close(&mut self, tools: &Tools) {
        let Some(endpoint) = self.endpoint.take() else { return };
        self.closed_at = Some(Instant::now());
        let inbox = tools.inboxes.borrow_mut().open.remove(&self.mailbox.token);
        // SAFETY: the endpoint was live, and is forgotten.
        unsafe { tools.close(endpoint) };
        inbox.into_iter().flat_map(|inbox| inbox.held).for_each(tools.release());
    }

    /// Reports the jobs that have ended. One that has failed takes the link with it. With
    /// `holds_failures`, a closed link's jobs wait for [`abandon`](Self::abandon) instead.
    pub fn reap(&mut self, holds_failures: bool, tools: &Tools) {
        let (ucp, mailbox, mut failed) = (tools.context.ucp, &self.mailbox, false);
        let is_open = self.endpoint.is_some();
        // SAFETY: the worker is live, and a status runs no callback.
        self.jobs.retain_mut(|job| match unsafe { job.request.status(ucp) } {
            Some(UCS_OK) if is_open => {
                job.report(Ok(()), mailbox);
                false
            }
            Some(status) if is_open => {
                mailbox.fail(ucp.failure(Cause::PeerLost, "move a chunk", status));
                failed = true;
                true
            }
            Some(_) if !holds_failures => {
                job.report(Err(mailbox.failure().unwrap_or_else(cut)), mailbox);
                false
            }
            _ => true,
        });
        if failed {
            self.close(tools);
            self.reap(holds_failures, tools);
        }
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Whether its worker must not be armed. During a copy by CUDA IPC, arming leaves a callback
    /// with the GPU's driver, which UCX does not wait for before it frees what that points at.
    pub fn is_in_a_hurry(&self) -> bool {
        let copies = |job: &UcxJob| job.receives && job.payload.on_device;
        self.closed_at.is_some_and(|at| at.elapsed() < HURRY)
            || self.uses_cuda_ipc && self.jobs.iter().any(copies)
    }

    /// A copy that a GPU has begun outlives its worker, so only its own end will do.
    pub fn waits_for_device(&self) -> bool {
        self.jobs.iter().any(|job| job.payload.on_device && job.request.is_running())
    }

    /// Whether it is closed, and only the end of its worker can do more for its jobs.
    pub fn is_spent(&self) -> bool {
        let runs = self.jobs.iter().any(|job| job.request.is_running());
        let has_waited = |at: Instant| !runs || at.elapsed() >= CLOSE_PATIENCE;
        self.closed_at.is_some_and(has_waited) && !self.waits_for_device()
    }

    /// Leaves the running requests to the worker's destruction. Returns what reports the jobs,
    /// which may be called only after that.
    pub fn abandon(mut self, tools: &Tools) -> impl FnOnce() + use<> {
        // SAFETY: the worker is live, and the jobs keep their memory until they are reported.
        self.jobs.iter_mut().for_each(|job| unsafe { job.request.abandon(tools.context.ucp) });
        let Self { jobs, mailbox, .. } = self;
        move || {
            let why = mailbox.failure().unwrap_or_else(cut);
            jobs.iter().for_each(|job| job.report(Err(why.clone()), &mailbox));
        }
    }
}

impl UcxJob {
    fn report(&self, result: Result<()>, mailbox: &Mailbox) {
        if self.receives {
            let mut mail = mailbox.open();
            mail.receiving -= 1;
            (mail.heard, mail.received) = (true, true);
        }
        match self.purpose {
            JobPurpose::Chunk(job) => mailbox.report(CarrierEvent::Ended { job, result }),
            JobPurpose::Sample(_) => mailbox.settle_proof(result),
            JobPurpose::Heartbeat => {}
        }
    }
}

impl Tools<'_> {
    fn release(&self) -> impl Fn(RemoteChunk) {
        // SAFETY: the worker is live, and a held descriptor is used once.
        |chunk| unsafe { (self.context.ucp.ucp_am_data_release)(self.worker, chunk.descriptor) }
    }

    /// The close itself is not waited for. If the peer's first message came meanwhile, UCX would
    /// make a new endpoint for it, and 1.13 aborts when it has to destroy that.
    ///
    /// # Safety
    /// The endpoint must be live, and is not afterwards.
    pub unsafe fn close(&self, endpoint: Handle) {
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        let ucp = self.context.ucp;
        // SAFETY: the caller's promise. A close uses no memory of ours.
        unsafe { Request::new((ucp.ucp_ep_close_nbx)(endpoint, &params)).abandon(ucp) };
    }
}
