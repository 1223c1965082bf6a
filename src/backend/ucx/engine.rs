//! One UCX worker and its endpoints, for the thread that holds its lock.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use super::context::UcpContext;
use super::end::{HURRY, Tools, UcxEnd, WorkerOrder, cut};
use super::inbox::{self, CHUNK_MESSAGE, Inbox, Inboxes};
use super::lanes::Lanes;
use super::library::printed;
use super::mailbox::Mailbox;
use super::sys::*;
use crate::error::ensure;
use crate::{Cause, Result};

/// The most endpoints that gen makes and closes to get level with ctx.
const MAX_LAG: u64 = 4096;

pub struct Engine {
    context: Arc<UcpContext>,
    handle: Handle,
    /// Boxed because UCX's callbacks point at it.
    inboxes: Box<RefCell<Inboxes>>,
    is_shared: bool,
    /// By token.
    ends: HashMap<u64, UcxEnd>,
    /// The ends that have jobs or are closing.
    busy: BTreeSet<u64>,
    /// How many endpoints it has made to each of the peers' shared workers.
    made: HashMap<u64, u64>,
}

// SAFETY: the worker is made for use by one thread at a time, and runs its callbacks on that one.
unsafe impl Send for Engine {}

/// The fields, so that an end can be borrowed beside them.
macro_rules! tools {
    ($engine:expr) => {
        &Tools { context: &$engine.context, worker: $engine.handle, inboxes: &$engine.inboxes }
    };
}

impl Engine {
    pub fn open(context: Arc<UcpContext>, is_shared: bool) -> Result<Self> {
        let ucp = context.ucp;
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = null_mut();
        // SAFETY: the context is live, and the engine keeps it so.
        let status = unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut handle) };
        // The context has found its transports, so what a worker lacks is memory or descriptors.
        ucp.check(Cause::Busy, "make a worker (see /dev/shm, `ulimit -l` and `-n`)", status)?;
        let (inboxes, (ends, busy, made)) = (RefCell::new(Inboxes::new(ucp)), Default::default());
        let engine = Self { context, handle, inboxes: inboxes.into(), is_shared, ends, busy, made };
        let handler = HandlerParams {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: CHUNK_MESSAGE,
            cb: Some(inbox::on_message),
            arg: engine.callback_argument(),
            ..Default::default()
        };
        // SAFETY: the inboxes outlive the worker.
        let status = unsafe { (ucp.ucp_worker_set_am_recv_handler)(handle, &handler) };
        ucp.check(Cause::Backend, "take messages", status).map(|()| engine)
    }

    fn callback_argument(&self) -> *mut c_void {
        std::ptr::from_ref(&*self.inboxes).cast_mut().cast()
    }

    pub fn wakeup(&self) -> Result<BorrowedFd<'_>> {
        let (ucp, mut descriptor) = (self.context.ucp, -1);
        // SAFETY: the worker is live.
        let status = unsafe { (ucp.ucp_worker_get_efd)(self.handle, &mut descriptor) };
        ucp.check(Cause::Backend, "give a wake-up descriptor", status)?;
        // SAFETY: it is open until the worker is destroyed.
        Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let ucp = self.context.ucp;
        let mut info =
            WorkerInfo { field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS, ..Default::default() };
        // SAFETY: the worker is live, and the address is ours until we release it.
        unsafe {
            let status = (ucp.ucp_worker_query)(self.handle, &mut info);
            ucp.check(Cause::Backend, "give its address", status)?;
            let address = std::slice::from_raw_parts(info.address, info.address_length).to_vec();
            (ucp.ucp_worker_release_address)(self.handle, info.address);
            Ok(address)
        }
    }

    /// Counts the endpoint that is about to be made to a peer's shared worker, and returns its
    /// number. UCX pairs each worker's nth endpoint with the other's nth, and a link that was lost
    /// in set-up has left ctx one ahead. So gen passes ctx's number, and catches up first.
    pub fn number(&mut self, peer: u64, address: &[u8], wanted: Option<u64>) -> Result<u64> {
        let made = self.made.get(&peer).copied().unwrap_or(0);
        let number = wanted.unwrap_or(made);
        let is_near = (made..=made + MAX_LAG).contains(&number);
        ensure!(is_near, Busy, "UCX endpoint {number} came out of order, after {made}");
        self.made.insert(peer, number + 1);
        for _ in made..number {
            if let Ok(endpoint) = self.endpoint_to(address) {
                // SAFETY: it was just made.
                unsafe { tools!(self).close(endpoint) };
            }
        }
        Ok(number)
    }

    fn endpoint_to(&self, address: &[u8]) -> Result<Handle> {
        let ucp = self.context.ucp;
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr(),
            // No other mode lets a forced close cancel anything.
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ErrorHandler {
                cb: Some(inbox::on_failure),
                arg: self.callback_argument(),
            },
            ..Default::default()
        };
        let mut endpoint = null_mut();
        // SAFETY: the address is as an authenticated peer's UCX made it, by the connect info's checksum.
        let status = unsafe { (ucp.ucp_ep_create)(self.handle, &params, &mut endpoint) };
        let action = match status {
            UCS_ERR_UNREACHABLE => "reach the peer (see UCX_TLS and UCX_NET_DEVICES on both sides)",
            _ => "connect to the peer",
        };
        ucp.check(Cause::Unreachable, action, status).map(|()| endpoint)
    }

    /// Connects to a peer's address, and from then on takes the messages with the mailbox's token.
    pub fn connect(&mut self, address: &[u8], mailbox: &Arc<Mailbox>) -> Result<Lanes> {
        let endpoint = self.endpoint_to(address)?;
        // SAFETY: it was just made.
        let report = printed(|to| unsafe { (self.context.ucp.ucp_ep_print_info)(endpoint, to) });
        let inbox = Inbox::new(endpoint, mailbox.clone());
        self.inboxes.borrow_mut().open.insert(mailbox.token, inbox);
        let lanes = Lanes::parse(&report.unwrap_or_default());
        let end = UcxEnd::new(endpoint, mailbox.clone(), lanes.use_cuda_ipc());
        self.ends.insert(mailbox.token, end);
        Ok(lanes)
    }

    pub fn has(&self, token: u64) -> bool {
        self.ends.contains_key(&token)
    }

    #[cfg(test)]
    pub fn endpoint(&self, token: u64) -> Option<Handle> {
        self.ends.get(&token)?.endpoint
    }

    /// # Safety
    /// The order's pieces must stay until its job is reported.
    pub unsafe fn obey(&mut self, mailbox: &Arc<Mailbox>, order: WorkerOrder) {
        let end = self.ends.get_mut(&mailbox.token).filter(|it| Arc::ptr_eq(&it.mailbox, mailbox));
        let Some(end) = end else { return order.refuse(mailbox) };
        // SAFETY: the caller's promise.
        unsafe { end.obey(order, tools!(self)) };
        end.attend(tools!(self));
        self.busy.insert(mailbox.token);
    }

    /// Returns whether UCX did anything.
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live.
        let worked = unsafe { (self.context.ucp.ucp_worker_progress)(self.handle) } != 0;
        self.settle();
        worked
    }

    /// Acts on what the callbacks have left, and reports the jobs that have ended.
    pub fn settle(&mut self) {
        let stirred = std::mem::take(&mut self.inboxes.borrow_mut().stirred);
        for token in stirred {
            if let Some(end) = self.ends.get_mut(&token) {
                end.attend(tools!(self));
                self.busy.insert(token);
            }
        }
        // A worker of one link's own may still hold the address of a cancelled request.
        let (tools, holds_failures) = (tools!(self), !self.is_shared);
        self.busy.retain(|token| {
            let Some(end) = self.ends.get_mut(token) else { return false };
            end.reap(holds_failures, tools);
            let (has_jobs, is_closed) = (end.has_jobs(), end.endpoint.is_none());
            if is_closed && !has_jobs && !holds_failures {
                self.ends.remove(token);
            }
            has_jobs || is_closed && holds_failures
        });
    }

    /// Whether it belongs to one link, which has finished with it.
    pub fn is_spent(&self) -> bool {
        !self.is_shared && !self.busy.is_empty() && self.ends.values().all(UcxEnd::is_spent)
    }

    /// Returns whether the worker will signal its next work.
    pub fn arm(&self) -> bool {
        let hurries = |token| self.ends.get(token).is_some_and(UcxEnd::is_in_a_hurry);
        !self.busy.iter().any(hurries)
            && self.inboxes.borrow().stirred.is_empty()
            // SAFETY: the worker is live.
            && unsafe { (self.context.ucp.ucp_worker_arm)(self.handle) } == UCS_OK
    }

    /// Closes every link and destroys the worker, with its sockets, queues and requests. It is
    /// leaked instead if a GPU may still be at work for it.
    pub fn end(mut self) {
        for (&token, end) in &mut self.ends {
            end.mailbox.fail(cut());
            end.attend(tools!(self));
            self.busy.insert(token);
        }
        self.settle();
        let began = Instant::now();
        while !self.ends.values().all(UcxEnd::is_spent) && began.elapsed() < HURRY {
            self.progress();
        }
        if self.ends.values().any(UcxEnd::waits_for_device) {
            tracing::warn!("UCX did not end a copy on the GPU, so its worker is leaked");
            std::mem::forget(self);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let ends = std::mem::take(&mut self.ends);
        let reports: Vec<_> = ends.into_values().map(|end| end.abandon(tools!(self))).collect();
        // SAFETY: the worker was live, and each of its requests has ended or been abandoned.
        unsafe { (self.context.ucp.ucp_worker_destroy)(self.handle) };
        reports.into_iter().for_each(|report| report());
    }
}
