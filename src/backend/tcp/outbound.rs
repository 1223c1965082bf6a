//! The writing half of a connection. Frames overtake chunks that have not begun.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsRawFd;

use mio::net::TcpStream;

use super::cursor::{Cursor, iovec, transferred};
use super::{SLICED_FROM, dropped};
use crate::backend::{CarrierEvent, JobId, Label, Pieces};
use crate::limits::MAX_BACKLOG_BYTES;
use crate::wire::{self, Frame};
use crate::{Error, Result};

/// Capacity that an idle buffer keeps.
const IDLE_BYTES: usize = 128 << 10;

/// Frames beyond this many encoded bytes wait as they are. They share their tables and aux data
/// with the requests, so a long queue takes little memory, and no turn encodes much of it.
const ENCODED_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub struct Outbound {
    /// Frames being written, of which `written` bytes have gone. `body` follows them.
    head: Vec<u8>,
    written: usize,
    body: Option<(JobId, Cursor)>,
    frames: Vec<u8>,
    /// The frames behind those, and the sum of their estimated sizes.
    unencoded: VecDeque<Frame>,
    unencoded_bytes: usize,
    /// Why one of them could not be encoded. Nothing behind it is sent.
    failure: Option<Error>,
    /// Bytes have gone since this was last cleared.
    pub progress: bool,
    chunks: VecDeque<(JobId, Label, Pieces)>,
    /// Large chunks go over data sockets.
    pub slices: bool,
    /// Such chunks, once their headers have had their turn.
    pub announced: Vec<(JobId, (u64, usize))>,
    writable: bool,
    /// The wire version, once the greeting has ended.
    pub version: Option<u16>,
    pub events: Vec<CarrierEvent>,
}

impl Outbound {
    pub fn notice(&mut self, writable: bool) {
        self.writable |= writable;
    }

    pub fn is_empty(&self) -> bool {
        self.between_writes()
            && self.frames.is_empty()
            && self.unencoded.is_empty()
            && self.chunks.is_empty()
    }

    fn between_writes(&self) -> bool {
        self.written == self.head.len() && self.body.is_none()
    }

    pub fn queue(&mut self, frame: &Frame) -> Result<()> {
        if self.unencoded.is_empty() && self.frames.len() < ENCODED_BYTES {
            return self.encode(frame);
        }
        self.unencoded_bytes += frame.estimated_bytes();
        self.unencoded.push_back(frame.clone());
        Ok(())
    }

    fn encode(&mut self, frame: &Frame) -> Result<()> {
        self.check()?;
        wire::append_frame_in(self.version.unwrap_or(wire::VERSION), frame, &mut self.frames)
    }

    pub fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn is_congested(&self) -> bool {
        self.unencoded_bytes > MAX_BACKLOG_BYTES
    }

    /// # Safety
    /// As [`Carrier::send`](crate::backend::Carrier::send).
    pub unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces) {
        self.chunks.push_back((job, label, from));
    }

    pub fn let_go(&mut self, chosen: impl Fn(JobId) -> bool) {
        let waiting = self.chunks.iter().map(|chunk| chunk.0);
        self.events.extend(waiting.filter(|&job| chosen(job)).map(dropped));
        self.chunks.retain(|chunk| !chosen(chunk.0));
        if let Some((job, cursor)) = self.body.take_if(|body| chosen(body.0)) {
            // The header has promised these bytes. No seal will vouch for them.
            self.head.resize(self.head.len() + cursor.left(), 0);
            self.events.push(dropped(job));
        }
    }

    fn refill(&mut self) -> io::Result<()> {
        self.head.clear();
        self.head.shrink_to(IDLE_BYTES);
        self.written = 0;
        while self.frames.len() < ENCODED_BYTES
            && let Some(frame) = self.unencoded.pop_front()
        {
            self.unencoded_bytes -= frame.estimated_bytes();
            self.failure = self.encode(&frame).err();
        }
        std::mem::swap(&mut self.head, &mut self.frames);
        // A chunk must not pass its offer.
        if self.unencoded.is_empty()
            && let Some((job, label, pieces)) = self.chunks.pop_front()
        {
            let bytes = pieces.bytes() as u64;
            let header = match pieces.runs[..] {
                [run] if self.slices && bytes >= SLICED_FROM => {
                    self.announced.push((job, run));
                    Frame::SlicedChunk { label, bytes }
                }
                _ => {
                    self.body = Some((job, Cursor::new(pieces)));
                    Frame::Chunk { label, bytes }
                }
            };
            wire::append_frame(&header, &mut self.head).map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub fn write(&mut self, socket: &TcpStream) -> io::Result<bool> {
        if !self.writable || self.is_empty() {
            return Ok(false);
        }
        if self.between_writes() {
            self.refill()?;
        }
        let head = &self.head[self.written..];
        let mut pieces = vec![iovec(head.as_ptr(), head.len())];
        pieces.extend(self.body.iter().flat_map(|(_, cursor)| cursor.window().0));
        // SAFETY: an all-zero header is valid, and `send`'s caller keeps the pieces readable.
        let returned = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (pieces.as_mut_ptr(), pieces.len() as _);
            libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        };
        let Some(count) = transferred(returned)? else {
            self.writable = false;
            return Ok(false);
        };
        self.progress = true;
        let of_head = count.min(head.len());
        self.written += of_head;
        if let Some((job, cursor)) = &mut self.body {
            cursor.advance(count - of_head, |_, _| {});
            if cursor.left() == 0 {
                self.events.push(CarrierEvent::Ended { job: *job, result: Ok(()) });
                self.body = None;
            }
        }
        Ok(true)
    }
}
