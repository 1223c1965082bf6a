//! One UCX operation, and the memory that UCX reads to run it.

use std::ffi::c_void;

use super::context::UcpContext;
use super::inbox::Header;
use super::library::Ucp;
use super::sys::*;
use crate::backend::Pieces;

/// A chunk's header and runs, at addresses that stay put while UCX uses them.
pub struct Payload {
    pub header: Box<Header>,
    runs: Vec<Run>,
    pub on_device: bool,
    /// Of a single run in registered memory.
    registration: Option<Handle>,
    is_list: bool,
}

impl Payload {
    pub fn new(header: Header, pieces: &Pieces, context: &UcpContext) -> Self {
        let run = |&(address, length): &(u64, usize)| Run { buffer: address as _, length };
        let runs: Vec<_> = pieces.runs.iter().filter(|run| run.1 > 0).map(run).collect();
        let registration = match pieces.runs[..] {
            [(address, bytes)] if context.is_modern() => {
                context.registration(address, bytes as u64)
            }
            _ => None,
        };
        let (on_device, is_list) = (pieces.on_device, runs.len() > 1);
        Self { header: Box::new(header), runs, on_device, registration, is_list }
    }

    /// Makes a list of even one run. UCX tells the sender no address or key of a list, so the bytes
    /// come as messages, which only this end's worker can land.
    pub fn hide(&mut self) {
        (self.is_list, self.registration) = (true, None);
    }

    /// The buffer, count and parameters of a send or a receive.
    pub fn arguments(&self, flags: u32) -> (*mut c_void, usize, RequestParams) {
        let mut params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            flags,
            memory_type: if self.on_device { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_HOST },
            ..Default::default()
        };
        if let Some(registration) = self.registration {
            params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
            params.memh = registration;
        }
        match &self.runs[..] {
            [] => return (std::ptr::null_mut(), 0, params),
            [only] if !self.is_list => return (only.buffer, only.length, params),
            _ => {}
        }
        params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
        params.datatype = UCP_DATATYPE_IOV;
        (self.runs.as_ptr().cast_mut().cast(), self.runs.len(), params)
    }
}

/// What a call that starts an operation returned.
pub enum Request {
    Running(Handle),
    Ended(UcsStatus),
}

impl Request {
    pub fn new(returned: StatusPointer) -> Self {
        match UcsStatus::try_from(returned as isize) {
            Ok(status @ UCS_ERR_LAST..=UCS_OK) => Self::Ended(status),
            _ => Self::Running(returned),
        }
    }

    /// As of the last [`status`](Self::status).
    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }

    /// The final status, once there is one.
    ///
    /// # Safety
    /// The worker of a request that is still running must be live.
    pub unsafe fn status(&mut self, ucp: &Ucp) -> Option<UcsStatus> {
        match *self {
            Self::Ended(status) => Some(status),
            // SAFETY: the request is ours until it is freed, and then it is forgotten.
            Self::Running(request) => unsafe {
                let status = (ucp.ucp_request_check_status)(request);
                (status != UCS_INPROGRESS).then(|| {
                    (ucp.ucp_request_free)(request);
                    *self = Self::Ended(status);
                    status
                })
            },
        }
    }

    /// Leaves a running request for the destruction of its worker to cancel.
    ///
    /// # Safety
    /// As for [`status`](Self::status). Its memory is in use until the worker is destroyed.
    pub unsafe fn abandon(&mut self, ucp: &Ucp) {
        if let Self::Running(request) = std::mem::replace(self, Self::Ended(UCS_ERR_CANCELED)) {
            // SAFETY: the request was ours, and is forgotten.
            unsafe { (ucp.ucp_request_free)(request) };
        }
    }
}
