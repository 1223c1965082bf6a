//! What UCX's callbacks leave for a worker's links: announced chunks, pings and failures.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use super::library::Ucp;
use super::mailbox::Mailbox;
use super::sys::*;
use crate::Cause;
use crate::backend::{CarrierEvent, Label};
use crate::error::error;
use crate::proto::Attempt;

/// The id of the one active message.
pub const CHUNK_MESSAGE: u32 = 0;
/// Chunks that a peer may announce before any is accepted or discarded.
pub const MAX_HELD: usize = 64;

/// The labels of a link's own messages, since wire version 2. No receive has their attempt.
pub const SAMPLE: Label = Label { attempt: Attempt(u64::MAX), index: 0 };
pub const PING: Label = Label { index: 1, ..SAMPLE };
pub const PONG: Label = Label { index: 2, ..SAMPLE };

/// A chunk's header: the link's token, the attempt and the index, each little-endian.
pub type Header = [[u8; 8]; 3];

pub fn header(token: u64, label: Label) -> Header {
    [token, label.attempt.0, label.index].map(u64::to_le_bytes)
}

/// A chunk that is still in the sender's memory.
pub struct RemoteChunk {
    label: Label,
    pub descriptor: Handle,
    pub bytes: usize,
}

/// One open link's share.
pub struct Inbox {
    endpoint: Handle,
    mailbox: Arc<Mailbox>,
    pub held: Vec<RemoteChunk>,
    pub pinged: bool,
}

pub struct Inboxes {
    ucp: &'static Ucp,
    /// By token.
    pub open: HashMap<u64, Inbox>,
    /// The links that have failed, been pinged or been sent test bytes.
    pub stirred: Vec<u64>,
}

impl Inbox {
    pub fn new(endpoint: Handle, mailbox: Arc<Mailbox>) -> Self {
        Self { endpoint, mailbox, held: Vec::new(), pinged: false }
    }

    pub fn has(&self, label: Label) -> bool {
        self.held.iter().any(|held| held.label == label)
    }

    pub fn take(&mut self, label: Label) -> Option<RemoteChunk> {
        let at = self.held.iter().position(|held| held.label == label)?;
        Some(self.held.swap_remove(at))
    }
}

impl Inboxes {
    pub fn new(ucp: &'static Ucp) -> Self {
        Self { ucp, open: HashMap::new(), stirred: Vec::new() }
    }

    /// Returns whether the descriptor is kept. An eager message has none.
    fn admit(&mut self, header: &[u8], descriptor: Option<Handle>, bytes: usize) -> bool {
        let (&[token, attempt, index], []) = header.as_chunks() else { return false };
        let [token, attempt, index] = [token, attempt, index].map(u64::from_le_bytes);
        let Some(inbox) = self.open.get_mut(&token) else { return false };
        let mut mail = inbox.mailbox.open();
        if mail.failure.is_some() {
            return false;
        }
        mail.heard = true;
        drop(mail);
        let label = Label { attempt: Attempt(attempt), index };
        let fault = match descriptor {
            None if label == PONG => return false,
            None if label == PING => {
                inbox.pinged = true;
                self.stirred.push(token);
                return false;
            }
            None => "sent a chunk without waiting for it to be accepted".into(),
            Some(_) if inbox.held.len() == MAX_HELD => {
                format!("announced more than {MAX_HELD} chunks at once")
            }
            Some(_) if inbox.has(label) => {
                format!("announced chunk {index} twice")
            }
            Some(descriptor) => {
                inbox.held.push(RemoteChunk { label, descriptor, bytes });
                match label {
                    SAMPLE => self.stirred.push(token),
                    _ => inbox.mailbox.report(CarrierEvent::Arrived { label, bytes: bytes as u64 }),
                }
                return true;
            }
        };
        inbox.mailbox.fail(error!(Protocol, "the UCX peer {fault}"));
        self.stirred.push(token);
        false
    }
}

/// # Safety
/// Only for UCX to call, with a live `RefCell<Inboxes>` that is not borrowed.
pub unsafe extern "C" fn on_message(
    inboxes: *mut c_void,
    header: *const c_void,
    header_bytes: usize,
    data: *mut c_void,
    bytes: usize,
    info: *const MessageInfo,
) -> UcsStatus {
    if header_bytes == 0 {
        return UCS_OK;
    }
    // SAFETY: UCX keeps the header and the information live during the call.
    let (inboxes, header, attributes) = unsafe {
        let header = std::slice::from_raw_parts(header.cast(), header_bytes);
        (&*inboxes.cast::<RefCell<Inboxes>>(), header, (*info).recv_attr)
    };
    let descriptor = (attributes & UCP_AM_RECV_ATTR_FLAG_RNDV != 0).then_some(data);
    if inboxes.borrow_mut().admit(header, descriptor, bytes) { UCS_INPROGRESS } else { UCS_OK }
}

/// # Safety
/// As for [`on_message`].
pub unsafe extern "C" fn on_failure(inboxes: *mut c_void, endpoint: Handle, status: UcsStatus) {
    // SAFETY: the caller's promise.
    let inboxes = &mut *unsafe { &*inboxes.cast::<RefCell<Inboxes>>() }.borrow_mut();
    if let Some((&token, inbox)) = inboxes.open.iter().find(|(_, it)| it.endpoint == endpoint) {
        inbox.mailbox.fail(inboxes.ucp.failure(Cause::PeerLost, "keep its connection", status));
        inboxes.stirred.push(token);
    }
}
