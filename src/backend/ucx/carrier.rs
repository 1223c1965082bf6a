//! A link's end as the mover sees it.

use std::sync::Arc;
use std::task::Waker;

use super::end::{WorkerOrder, cut};
use super::lanes::Lanes;
use super::mailbox::Mailbox;
use super::worker::Worker;
use crate::Result;
use crate::backend::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::error::ensure;

/// Dropping it ends the link, but does not wait for its jobs.
pub struct UcxCarrier {
    pub(super) worker: Arc<Worker>,
    pub(super) mailbox: Arc<Mailbox>,
    lanes: Lanes,
    /// Whether chunks are staged on the GPU, if UCX can move its memory at all.
    on_device: Option<bool>,
    hides_landings: bool,
}

impl UcxCarrier {
    pub(super) fn new(
        worker: Arc<Worker>,
        mailbox: Arc<Mailbox>,
        lanes: Lanes,
        on_device: Option<bool>,
    ) -> Self {
        Self { worker, mailbox, lanes, on_device, hides_landings: false }
    }

    /// For gen's end, if ctx writes wherever gen cannot fetch, as one of wire version 1 does.
    pub(super) fn keep_writes_out(&mut self) {
        self.hides_landings = self.lanes.let_writes_land_late(self.on_device == Some(true));
        if self.hides_landings {
            tracing::warn!("UCX is slow over {}: upgrade the peer", self.describe());
            // SAFETY: it names no memory.
            unsafe { self.worker.submit(&self.mailbox, WorkerOrder::HideLandings) };
            self.worker.give_back();
        }
    }

    /// Refuses lanes on which the link would crawl.
    pub(super) fn check_lanes(&self, must_fetch_device_memory: bool) -> Result<()> {
        let lanes = &self.lanes;
        ensure!(
            lanes.fetch_device_memory() || !must_fetch_device_memory,
            Unavailable,
            "UCX chose {lanes}, which cannot fetch device memory: drop cuda_ipc from UCX_TLS, or \
             cuda_copy if the adapter has no RDMA reads"
        );
        Ok(())
    }

    fn check(&self, pieces: &Pieces) -> Result<()> {
        ensure!(pieces.runs.iter().any(|run| run.1 > 0), InvalidInput, "a chunk is empty");
        if pieces.on_device {
            ensure!(pieces.runs.len() == 1, InvalidInput, "a chunk on a device must be one run");
            ensure!(self.on_device.is_some(), Unavailable, "this UCX cannot move device memory");
        }
        Ok(())
    }
}

impl Carrier for UcxCarrier {
    fn describe(&self) -> String {
        let staging = match self.on_device {
            Some(true) => ", staged on the GPU",
            Some(false) => ", staged in pinned memory",
            None => "",
        };
        let pace = match self.hides_landings {
            true => ", in small messages because a ctx of wire version 1 could write late",
            false => "",
        };
        format!("{}{staging}{pace}", self.lanes)
    }

    fn direct_from(&self) -> u64 {
        self.lanes.direct_from()
    }

    unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces) {
        match self.check(&from) {
            // SAFETY: the caller keeps the pieces.
            Ok(()) => unsafe {
                self.worker.submit(&self.mailbox, WorkerOrder::Send(job, label, from))
            },
            result => self.mailbox.report(CarrierEvent::Ended { job, result }),
        }
    }

    unsafe fn accept(&mut self, job: JobId, label: Label, into: Pieces) {
        match self.check(&into) {
            // SAFETY: the caller keeps the pieces.
            Ok(()) => unsafe {
                self.worker.submit(&self.mailbox, WorkerOrder::Accept(job, label, into))
            },
            result => {
                self.discard(label);
                self.mailbox.report(CarrierEvent::Ended { job, result });
            }
        }
    }

    fn discard(&mut self, label: Label) {
        // SAFETY: it names no memory.
        unsafe { self.worker.submit(&self.mailbox, WorkerOrder::Discard(label)) };
    }

    /// UCX cannot cancel one active message.
    fn let_go(&mut self, _job: JobId) -> bool {
        false
    }

    fn sever(&mut self) {
        if self.mailbox.fail(cut()) {
            // SAFETY: it names no memory.
            unsafe { self.worker.submit(&self.mailbox, WorkerOrder::Sever) };
        }
    }

    fn poll(&mut self, events: &mut Vec<CarrierEvent>) {
        events.append(&mut self.mailbox.open().events);
    }

    fn wake_with(&mut self, link: Waker) {
        self.mailbox.open().reader = Some(link);
    }
}

impl Drop for UcxCarrier {
    fn drop(&mut self) {
        self.sever();
        self.worker.give_back();
    }
}
