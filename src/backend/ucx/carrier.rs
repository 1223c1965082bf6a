//! A link's jobs, from their start to the moment that their memory is safe to reuse.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::inbox::header;
use super::lanes::Lanes;
use super::port::Port;
use super::request::{Payload, Request};
use super::sys::UCS_OK;
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::error::{ensure, error};
use crate::{Cause, Error, Result};

/// How long a forced close may take, before the worker's destruction cancels what is left. On
/// shared memory, a close waits for room in the peer's queue, which a lost peer never makes.
const CLOSE_PATIENCE: Duration = Duration::from_millis(20);
/// How long we spin for a cancelled job on a device. A drop then leaks the worker.
const DEVICE_PATIENCE: Duration = Duration::from_secs(1);

struct ChunkJob {
    id: JobId,
    request: Request,
    payload: Payload,
}

enum ChunkPhase {
    Open,
    /// The endpoint is being closed by force. Jobs are reported only once the worker is gone:
    /// until then a transport may still hold the address of a cancelled request.
    Closing {
        close: Request,
        since: Instant,
        why: Error,
    },
    Closed,
}

pub struct UcxCarrier {
    pub(super) port: Rc<Port>,
    pub(super) token: u64,
    lanes: Lanes,
    jobs: Vec<ChunkJob>,
    phase: ChunkPhase,
}

impl UcxCarrier {
    pub fn new(port: Rc<Port>, token: u64, lanes: Lanes) -> Self {
        Self { port, token, lanes, jobs: Vec::new(), phase: ChunkPhase::Open }
    }

    fn report(&self, event: CarrierEvent) {
        self.port.inbox.borrow_mut().events.push(event);
    }

    fn check(&self, pieces: &Pieces) -> Result<()> {
        if let Some(failure) = &self.port.inbox.borrow().failure {
            return Err(failure.clone());
        }
        ensure!(pieces.runs.iter().any(|run| run.1 > 0), InvalidInput, "a chunk is empty");
        if pieces.on_device {
            ensure!(pieces.runs.len() == 1, InvalidInput, "a chunk on a device must be one run");
            let supported = self.port.options.takes_device_memory;
            ensure!(supported, Unavailable, "this UCX cannot move device memory");
        }
        Ok(())
    }

    /// Reports the jobs that have succeeded. One that has failed takes the link with it.
    fn reap(&mut self) {
        let ucp = self.port.ucp();
        let mut inbox = self.port.inbox.borrow_mut();
        // SAFETY: the worker is live while the link is open, and a status runs no callback.
        self.jobs.retain_mut(|job| match unsafe { job.request.status(ucp) } {
            Some(UCS_OK) => {
                inbox.events.push(CarrierEvent::Ended { job: job.id, result: Ok(()) });
                false
            }
            Some(status) => {
                inbox.fail(ucp.failure(Cause::PeerLost, "move a chunk", status));
                true
            }
            None => true,
        });
    }

    fn close_if_failed(&mut self) {
        let failure = self.port.inbox.borrow().failure.clone();
        if let (ChunkPhase::Open, Some(why)) = (&self.phase, failure) {
            self.report(CarrierEvent::Broken(why.clone()));
            self.phase =
                ChunkPhase::Closing { close: self.port.force_close(), since: Instant::now(), why };
        }
    }

    fn finish_closing(&mut self) {
        let ChunkPhase::Closing { close, since, why } = &mut self.phase else { return };
        let ucp = self.port.ucp();
        // SAFETY: the worker is live until this phase ends.
        let runs = |request: &mut Request| unsafe { request.status(ucp) }.is_none();
        // A copy that a GPU has begun outlives its worker, so only its own end will do.
        if self.jobs.iter_mut().any(|job| job.payload.on_device && runs(&mut job.request)) {
            return self.port.hurry.set(since.elapsed() < DEVICE_PATIENCE);
        }
        // The close itself is not waited for. If the peer's first message came meanwhile, UCX
        // would make a new endpoint for it, and 1.13 aborts when it has to destroy that.
        let busy = self.jobs.iter_mut().any(|job| runs(&mut job.request));
        if busy && since.elapsed() < CLOSE_PATIENCE {
            return;
        }
        // SAFETY: the worker is live, and no job is reported until it has been destroyed.
        unsafe {
            close.abandon(ucp);
            self.jobs.iter_mut().for_each(|job| job.request.abandon(ucp));
            self.port.destroy();
        }
        let ended = |job: ChunkJob| CarrierEvent::Ended { job: job.id, result: Err(why.clone()) };
        self.port.inbox.borrow_mut().events.extend(self.jobs.drain(..).map(ended));
        self.phase = ChunkPhase::Closed;
    }
}

impl Carrier for UcxCarrier {
    fn describe(&self) -> String {
        self.lanes.to_string()
    }

    fn direct_from(&self) -> u64 {
        self.lanes.direct_from()
    }

    unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces) {
        if let Err(why) = self.check(&from) {
            return self.report(CarrierEvent::Ended { job, result: Err(why) });
        }
        let payload = Payload::new(header(self.token, label), &from);
        // SAFETY: the job keeps the payload, and the caller keeps the pieces.
        let request = unsafe { self.port.send(&payload) };
        self.jobs.push(ChunkJob { id: job, request, payload });
        // A request that ended at once wakes nobody.
        self.reap();
    }

    unsafe fn accept(&mut self, job: JobId, label: Label, into: Pieces) {
        let chunk = self.port.inbox.borrow_mut().take(label);
        let (index, wanted) = (label.index, into.bytes());
        let why = match (self.check(&into), chunk) {
            (Ok(()), Some(chunk)) if chunk.bytes == wanted => {
                let payload = Payload::new(header(self.token, label), &into);
                // SAFETY: the job keeps the payload, and the caller keeps the pieces.
                let request = unsafe { self.port.receive(chunk, &payload) };
                self.jobs.push(ChunkJob { id: job, request, payload });
                return self.reap();
            }
            (checked, Some(chunk)) => {
                let bytes = chunk.bytes;
                self.port.release(chunk);
                let misfit = || error!(Protocol, "chunk {index} has {bytes} bytes, not {wanted}");
                checked.err().unwrap_or_else(misfit)
            }
            (Ok(()), None) => error!(InvalidInput, "chunk {index} has not arrived"),
            (Err(why), None) => why,
        };
        self.report(CarrierEvent::Ended { job, result: Err(why) });
    }

    fn discard(&mut self, label: Label) {
        let chunk = self.port.inbox.borrow_mut().take(label);
        if let Some(chunk) = chunk {
            self.port.release(chunk);
        }
    }

    /// UCX cannot cancel one active message.
    fn let_go(&mut self, _job: JobId) -> bool {
        false
    }

    fn sever(&mut self) {
        self.port.inbox.borrow_mut().fail(error!(PeerLost, "the UCX link was cut"));
        self.close_if_failed();
        self.finish_closing();
    }

    fn poll(&mut self, events: &mut Vec<CarrierEvent>) {
        if let ChunkPhase::Open = self.phase {
            self.reap();
            self.close_if_failed();
        }
        self.finish_closing();
        events.append(&mut self.port.inbox.borrow_mut().events);
    }
}

impl Drop for UcxCarrier {
    fn drop(&mut self) {
        self.sever();
        while let ChunkPhase::Closing { .. } = self.phase {
            if !self.port.hurry.get() {
                tracing::warn!(jobs = self.jobs.len(), "UCX did not end a link, so it is leaked");
                self.port.inbox.borrow_mut().events.clear();
                return std::mem::forget((self.port.clone(), std::mem::take(&mut self.jobs)));
            }
            self.port.progress();
            self.finish_closing();
        }
    }
}
