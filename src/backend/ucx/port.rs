//! One link's UCX context, worker and endpoint.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::rc::Rc;

use rustix::event::epoll;

use super::context::{Context, UcxOptions};
use super::inbox::{self, CHUNK_MESSAGE, Header, Held, Inbox};
use super::lanes::Lanes;
use super::library::{Ucp, printed};
use super::request::{Payload, Request};
use super::sys::*;
use crate::error::error;
use crate::{Cause, Result};

pub struct Port {
    pub options: Rc<UcxOptions>,
    _context: Context,
    /// Boxed because UCX's callbacks point at it. Never borrowed across a call into UCX.
    pub inbox: Box<RefCell<Inbox>>,
    worker: Cell<Option<Handle>>,
    endpoint: Cell<Option<Handle>>,
    /// Keeps the driver awake: a closing worker need not signal its last steps.
    pub hurry: Cell<bool>,
}

impl Port {
    pub fn open(options: Rc<UcxOptions>) -> Result<Self> {
        let (ucp, context) = (options.ucp, options.context()?);
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SINGLE,
            ..Default::default()
        };
        let mut worker = null_mut();
        // SAFETY: the context is live, and the port keeps it so.
        let status = unsafe { (ucp.ucp_worker_create)(context.handle, &params, &mut worker) };
        ucp.check(Cause::Backend, "make a worker", status)?;
        let port = Self {
            options,
            _context: context,
            inbox: Box::new(RefCell::new(Inbox::new(ucp))),
            worker: Cell::new(Some(worker)),
            endpoint: Cell::new(None),
            hurry: Cell::new(false),
        };

        let handler = HandlerParams {
            field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                | UCP_AM_HANDLER_PARAM_FIELD_CB
                | UCP_AM_HANDLER_PARAM_FIELD_ARG,
            id: CHUNK_MESSAGE,
            cb: Some(inbox::on_message),
            arg: port.callback_argument(),
            ..Default::default()
        };
        // SAFETY: the inbox outlives the worker.
        let status = unsafe { (ucp.ucp_worker_set_am_recv_handler)(worker, &handler) };
        ucp.check(Cause::Backend, "take messages", status)?;

        let (data, readable) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        epoll::add(&port.options.wakeups, port.wakeup()?, data, readable)
            .map_err(|why| error!(Backend, "cannot watch UCX's wake-up descriptor: {why}"))?;
        Ok(port)
    }

    pub fn ucp(&self) -> &'static Ucp {
        self.options.ucp
    }

    fn callback_argument(&self) -> *mut c_void {
        std::ptr::from_ref(&*self.inbox).cast_mut().cast()
    }

    fn worker(&self) -> Handle {
        self.worker.get().expect("a destroyed port starts nothing")
    }

    pub fn endpoint(&self) -> Handle {
        self.endpoint.get().expect("only a connected port sends")
    }

    fn wakeup(&self) -> Result<BorrowedFd<'_>> {
        let mut descriptor = -1;
        // SAFETY: the worker is live.
        let status = unsafe { (self.ucp().ucp_worker_get_efd)(self.worker(), &mut descriptor) };
        self.ucp().check(Cause::Backend, "give a wake-up descriptor", status)?;
        // SAFETY: it is open until the worker is destroyed, and both callers use it at once.
        Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let (ucp, worker) = (self.ucp(), self.worker());
        let mut info =
            WorkerInfo { field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS, ..Default::default() };
        // SAFETY: the worker is live, and the address is ours until we release it.
        unsafe {
            let status = (ucp.ucp_worker_query)(worker, &mut info);
            ucp.check(Cause::Backend, "give its address", status)?;
            let address = std::slice::from_raw_parts(info.address, info.address_length).to_vec();
            (ucp.ucp_worker_release_address)(worker, info.address);
            Ok(address)
        }
    }

    /// Connects to a peer's address, and from then on takes the chunks that carry `token`.
    pub fn connect(&self, address: &[u8], token: u64) -> Result<Lanes> {
        let ucp = self.ucp();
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
        self.inbox.borrow_mut().token = Some(token);
        let mut endpoint = null_mut();
        // SAFETY: the address is as an authenticated peer's UCX made it, by the connect info's checksum.
        let status = unsafe { (ucp.ucp_ep_create)(self.worker(), &params, &mut endpoint) };
        let action = match status {
            UCS_ERR_UNREACHABLE => "reach the peer (see UCX_TLS and UCX_NET_DEVICES on both sides)",
            _ => "connect to the peer",
        };
        ucp.check(Cause::Unreachable, action, status)?;
        self.endpoint.set(Some(endpoint));
        // SAFETY: it was just made.
        Ok(Lanes::parse(&printed(|to| unsafe { (ucp.ucp_ep_print_info)(endpoint, to) })?))
    }

    pub fn progress(&self) -> bool {
        // SAFETY: the worker is live.
        let step = |worker| unsafe { (self.ucp().ucp_worker_progress)(worker) } != 0;
        self.worker.get().is_some_and(step)
    }

    /// Returns whether the driver may sleep.
    pub fn arm(&self) -> bool {
        if !self.inbox.borrow().events.is_empty() {
            return false;
        }
        let Some(worker) = self.worker.get() else { return true };
        let has_news = self.hurry.get()
            || (self.endpoint.get().is_some() && self.inbox.borrow().failure.is_some());
        // SAFETY: the worker is live.
        !has_news && unsafe { (self.ucp().ucp_worker_arm)(worker) } == UCS_OK
    }

    /// # Safety
    /// The payload, and the memory that it names, must stay until the request ends.
    pub unsafe fn send(&self, payload: &Payload) -> Request {
        let (buffer, count, params) = payload.arguments(UCP_AM_SEND_FLAG_RNDV);
        let (header, header_bytes) = (payload.header.as_ptr().cast(), size_of::<Header>());
        let (send, to) = (self.ucp().ucp_am_send_nbx, self.endpoint());
        // SAFETY: the endpoint is live, and the rest is the caller's promise.
        Request::new(unsafe {
            send(to, CHUNK_MESSAGE, header, header_bytes, buffer, count, &params)
        })
    }

    /// # Safety
    /// As for [`send`](Self::send), and the payload must have the chunk's size.
    pub unsafe fn receive(&self, chunk: Held, payload: &Payload) -> Request {
        let (buffer, count, params) = payload.arguments(0);
        let receive = self.ucp().ucp_am_recv_data_nbx;
        // SAFETY: a held descriptor is used once, and the rest is the caller's promise.
        Request::new(unsafe { receive(self.worker(), chunk.descriptor, buffer, count, &params) })
    }

    pub fn release(&self, chunk: Held) {
        // SAFETY: a held descriptor is used once.
        unsafe { (self.ucp().ucp_am_data_release)(self.worker(), chunk.descriptor) };
    }

    /// Starts closing the endpoint without the peer's help, which cancels its requests.
    pub fn force_close(&self) -> Request {
        let endpoint = self.endpoint();
        self.endpoint.set(None);
        self.hurry.set(true);
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint was live, and is forgotten.
        let closing = Request::new(unsafe { (self.ucp().ucp_ep_close_nbx)(endpoint, &params) });
        let held = std::mem::take(&mut self.inbox.borrow_mut().held);
        held.into_iter().for_each(|chunk| self.release(chunk));
        closing
    }

    /// Ends the worker, with its sockets, its queues and its abandoned requests.
    ///
    /// # Safety
    /// Each of its requests must have ended or been abandoned.
    pub unsafe fn destroy(&self) {
        let Some(worker) = self.worker.get() else { return };
        if let Ok(wakeup) = self.wakeup() {
            // Closing it is not enough while a forked child has a copy. It may never have been added.
            let _ = epoll::delete(&self.options.wakeups, wakeup);
        }
        self.worker.set(None);
        // SAFETY: the worker was live, and is forgotten.
        unsafe { (self.ucp().ucp_worker_destroy)(worker) };
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: a carrier whose requests are still running never lets go of its port.
        unsafe { self.destroy() };
    }
}
