//! What UCX's callbacks leave for a link: announced chunks, and the news that it has failed.

use std::cell::RefCell;
use std::ffi::c_void;

use super::library::Ucp;
use super::sys::*;
use crate::backend::{CarrierEvent, Label};
use crate::error::error;
use crate::proto::Attempt;
use crate::{Cause, Error};

/// The id of the one active message.
pub const CHUNK_MESSAGE: u32 = 0;
/// Chunks that a peer may announce before any is accepted or discarded.
pub const MAX_HELD: usize = 64;

/// A chunk's header: the link's token, the attempt and the index, each little-endian.
pub type Header = [[u8; 8]; 3];

pub fn header(token: u64, label: Label) -> Header {
    [token, label.attempt.0, label.index].map(u64::to_le_bytes)
}

/// A chunk that is still in the sender's memory.
pub struct Held {
    label: Label,
    pub descriptor: Handle,
    pub bytes: usize,
}

pub struct Inbox {
    ucp: &'static Ucp,
    /// Set only while the link takes chunks.
    pub token: Option<u64>,
    pub held: Vec<Held>,
    /// Events that the carrier has not reported yet.
    pub events: Vec<CarrierEvent>,
    /// The first thing that went wrong.
    pub failure: Option<Error>,
}

impl Inbox {
    pub fn new(ucp: &'static Ucp) -> Self {
        Self { ucp, token: None, held: Vec::new(), events: Vec::new(), failure: None }
    }

    pub fn take(&mut self, label: Label) -> Option<Held> {
        let at = self.held.iter().position(|held| held.label == label)?;
        Some(self.held.swap_remove(at))
    }

    pub fn fail(&mut self, why: Error) {
        self.token = None;
        self.failure.get_or_insert(why);
    }

    /// Returns whether the descriptor is kept. An eager message has none.
    fn admit(&mut self, header: &[u8], descriptor: Option<Handle>, bytes: usize) -> bool {
        let (&[token, attempt, index], []) = header.as_chunks() else { return false };
        let [token, attempt, index] = [token, attempt, index].map(u64::from_le_bytes);
        if self.token != Some(token) {
            return false;
        }
        let label = Label { attempt: Attempt(attempt), index };
        let fault = match descriptor {
            None => "sent a chunk without waiting for it to be accepted".into(),
            Some(_) if self.held.len() == MAX_HELD => {
                format!("announced more than {MAX_HELD} chunks at once")
            }
            Some(_) if self.held.iter().any(|held| held.label == label) => {
                format!("announced chunk {index} twice")
            }
            Some(descriptor) => {
                self.held.push(Held { label, descriptor, bytes });
                self.events.push(CarrierEvent::Arrived { label, bytes: bytes as u64 });
                return true;
            }
        };
        self.fail(error!(Protocol, "the UCX peer {fault}"));
        false
    }
}

/// # Safety
/// Only for UCX to call, with a live `RefCell<Inbox>` that is not borrowed.
pub unsafe extern "C" fn on_message(
    inbox: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    data: *mut c_void,
    bytes: usize,
    info: *const MessageInfo,
) -> Status {
    if header_bytes == 0 {
        return UCS_OK;
    }
    // SAFETY: UCX keeps the header and the information live during the call.
    let (inbox, header, attributes) = unsafe {
        let header = std::slice::from_raw_parts(header.cast(), header_bytes);
        (&*inbox.cast::<RefCell<Inbox>>(), header, (*info).recv_attr)
    };
    let descriptor = (attributes & UCP_AM_RECV_ATTR_FLAG_RNDV != 0).then_some(data);
    if inbox.borrow_mut().admit(header, descriptor, bytes) { UCS_INPROGRESS } else { UCS_OK }
}

/// # Safety
/// As for [`on_message`].
pub unsafe extern "C" fn on_failure(inbox: *mut c_void, _endpoint: Handle, status: Status) {
    // SAFETY: the caller's promise.
    let mut inbox = unsafe { &*inbox.cast::<RefCell<Inbox>>() }.borrow_mut();
    let why = inbox.ucp.failure(Cause::PeerLost, "keep its connection", status);
    inbox.fail(why);
}
