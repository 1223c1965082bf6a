//! The reading half of a connection: frames, and chunks that go straight to their place.

use std::os::fd::AsRawFd;

use mio::net::TcpStream;

use super::cursor::{Cursor, iovec, transferred};
use super::{dropped, lost};
use crate::Result;
use crate::backend::{CarrierEvent, JobId, Pieces};
use crate::error::ensure;
use crate::limits::MAX_GREETING_BYTES;
use crate::wire::{self, Frame};

const READ_BYTES: usize = 64 << 10;

/// Read along with a chunk's end: enough for the next header, and little of the next payload.
const LOOKAHEAD_BYTES: usize = 128;

/// What the next bytes of the stream are.
#[derive(Debug, Default)]
enum Incoming {
    #[default]
    Frames,
    Unaccepted(u64),
    /// As that, but the body comes over data sockets.
    Sliced(u64),
    Chunk(JobId, Cursor),
    Skipped(u64),
}

#[derive(Debug, Default)]
pub struct Inbound {
    /// Bytes read; those before `taken` have been used.
    buffer: Vec<u8>,
    taken: usize,
    next: Incoming,
    /// The wire version, once the greeting has ended.
    pub version: Option<u16>,
    /// The largest frame after the greeting.
    pub frame_limit: usize,
    takes_chunks: bool,
    /// Gen has confirmed its data sockets.
    pub takes_slices: bool,
    /// Ctx has yet to hear whether gen has its data sockets, and then what it heard.
    pub awaits_joined: bool,
    pub joined: Option<bool>,
    readable: bool,
    ended: bool,
    pub events: Vec<CarrierEvent>,
}

impl Inbound {
    pub fn notice(&mut self, readable: bool, ended: bool) {
        self.ended |= ended;
        self.readable |= readable || ended;
    }

    pub fn expect_chunks(&mut self) {
        self.takes_chunks = true;
    }

    pub fn paused(&self) -> bool {
        matches!(self.next, Incoming::Unaccepted(_) | Incoming::Sliced(_))
    }

    pub fn read(&mut self, socket: &TcpStream) -> Result<bool> {
        if !self.readable || self.paused() {
            return Ok(false);
        }
        self.buffer.drain(..std::mem::take(&mut self.taken));
        if self.buffer.is_empty() {
            self.buffer.shrink_to(2 * READ_BYTES);
        }
        let (mut pieces, spare) = match &self.next {
            Incoming::Chunk(_, cursor) => {
                let (window, last) = cursor.window();
                (window.to_vec(), if last { LOOKAHEAD_BYTES } else { 0 })
            }
            _ => (Vec::new(), if self.version.is_some() { READ_BYTES } else { MAX_GREETING_BYTES }),
        };
        let direct: usize = pieces.iter().map(|piece| piece.iov_len).sum();
        self.buffer.reserve(spare);
        pieces.push(iovec(self.buffer.spare_capacity_mut().as_mut_ptr().cast(), spare));
        // SAFETY: `accept`'s caller keeps a chunk's pieces writable, and the last was reserved.
        let returned =
            unsafe { libc::readv(socket.as_raw_fd(), pieces.as_ptr(), pieces.len() as _) };
        let Some(count) = transferred(returned).map_err(lost)? else {
            self.readable = false;
            return Ok(false);
        };
        ensure!(count > 0, PeerLost, "the peer closed the connection");
        // A short read has emptied the socket, and the poller reports what comes later.
        self.readable = count == direct + spare || self.ended;
        // SAFETY: the kernel has written whatever did not fit in the chunk's pieces here.
        unsafe { self.buffer.set_len(self.buffer.len() + count.saturating_sub(direct)) };
        if let Incoming::Chunk(_, cursor) = &mut self.next {
            cursor.advance(count.min(direct), |_, _| {});
        }
        self.feed_chunk();
        Ok(true)
    }

    pub fn frame(&mut self) -> Result<Option<Frame>> {
        let (version, limit) = match self.version {
            Some(version) => (version, self.frame_limit),
            None => (wire::VERSION, MAX_GREETING_BYTES),
        };
        let Incoming::Frames = self.next else { return Ok(None) };
        let Some((frame, used)) = wire::split_frame_in(version, &self.buffer[self.taken..], limit)?
        else {
            return Ok(None);
        };
        self.taken += used;
        let (label, bytes, next) = match frame {
            Frame::Chunk { label, bytes } => (label, bytes, Incoming::Unaccepted(bytes)),
            Frame::SlicedChunk { label, bytes } if self.takes_slices => {
                (label, bytes, Incoming::Sliced(bytes))
            }
            Frame::Joined(joined) if self.awaits_joined => {
                (self.awaits_joined, self.joined) = (false, Some(joined));
                return self.frame();
            }
            frame => return Ok(Some(frame)),
        };
        ensure!(self.takes_chunks, Protocol, "a chunk on a link that carries none");
        self.next = next;
        self.events.push(CarrierEvent::Arrived { label, bytes });
        Ok(None)
    }

    /// # Safety
    /// As [`Carrier::accept`](crate::backend::Carrier::accept).
    pub unsafe fn accept(&mut self, job: JobId, into: Pieces) {
        if matches!(self.next, Incoming::Unaccepted(bytes) if bytes == into.bytes() as u64) {
            self.next = Incoming::Chunk(job, Cursor::new(into));
            self.feed_chunk();
        } else {
            self.events.push(dropped(job));
        }
    }

    /// Passes the header of a chunk that comes in slices, and returns the chunk's size.
    pub fn take_sliced(&mut self) -> Option<u64> {
        let Incoming::Sliced(bytes) = self.next else { return None };
        self.next = Incoming::Frames;
        Some(bytes)
    }

    pub fn skip(&mut self) {
        if let Incoming::Unaccepted(bytes) = self.next {
            self.next = Incoming::Skipped(bytes);
            self.feed_chunk();
        }
    }

    pub fn let_go(&mut self, chosen: impl Fn(JobId) -> bool) {
        if let Incoming::Chunk(job, cursor) = &self.next
            && chosen(*job)
        {
            self.events.push(dropped(*job));
            self.next = Incoming::Skipped(cursor.left() as u64);
        }
    }

    /// Gives up on making sense of the stream.
    pub fn forget(&mut self) {
        self.let_go(|_| true);
        self.next = Incoming::Frames;
        self.taken = self.buffer.len();
    }

    /// Hands buffered bytes to the current chunk, and ends it if it is whole.
    fn feed_chunk(&mut self) {
        let buffered = self.buffer.len() - self.taken;
        let whole = match &mut self.next {
            Incoming::Frames | Incoming::Unaccepted(_) | Incoming::Sliced(_) => false,
            Incoming::Skipped(left) => {
                let step = (*left).min(buffered as u64);
                self.taken += step as usize;
                *left -= step;
                *left == 0
            }
            Incoming::Chunk(job, cursor) => {
                cursor.advance(buffered.min(cursor.left()), |place, bytes| {
                    let from = &self.buffer[self.taken..][..bytes];
                    // SAFETY: `accept`'s caller keeps the pieces writable.
                    unsafe { place.copy_from_nonoverlapping(from.as_ptr(), bytes) };
                    self.taken += bytes;
                });
                if cursor.left() == 0 {
                    self.events.push(CarrierEvent::Ended { job: *job, result: Ok(()) });
                }
                cursor.left() == 0
            }
        };
        if whole {
            self.next = Incoming::Frames;
        }
    }
}
