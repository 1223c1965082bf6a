//! A link's socket. It carries the link's frames, and under the `tcp` back end its chunks too.

mod cursor;
pub mod data;
mod inbound;
mod outbound;

use std::cell::RefCell;
use std::net::Shutdown;
use std::rc::Rc;

use mio::net::TcpStream;

use self::inbound::Inbound;
use self::outbound::Outbound;
use super::{Carrier, CarrierEvent, JobId, Label, Pieces};
use crate::Result;
use crate::error::error;
use crate::socket::Socket;
use crate::wire::Frame;

/// Below this, packing beats the kernel's cost for each piece.
const DIRECT_FROM: u64 = 2048;

/// Below this, a chunk is not worth waking the threads of data sockets for.
const SLICED_FROM: u64 = 1 << 20;

struct SocketState {
    socket: Socket<TcpStream>,
    inbound: Inbound,
    outbound: Outbound,
}

/// A non-blocking connection, shared by its link and its carrier.
#[derive(Clone)]
pub struct Connection(Rc<RefCell<SocketState>>);

fn lost(why: std::io::Error) -> crate::Error {
    error!(PeerLost, "the connection broke: {why}")
}

impl Connection {
    pub fn new(socket: Socket<TcpStream>) -> Self {
        let (inbound, outbound) = Default::default();
        Self(Rc::new(RefCell::new(SocketState { socket, inbound, outbound })))
    }

    /// The socket itself, unless a carrier shares it.
    pub fn into_socket(self) -> Option<Socket<TcpStream>> {
        Rc::into_inner(self.0).map(|state| state.into_inner().socket)
    }

    /// Takes note of what the poller has seen.
    pub fn notice(&self, event: &mio::event::Event) {
        let state = &mut *self.0.borrow_mut();
        let ended = event.is_read_closed() || event.is_error();
        state.inbound.notice(event.is_readable(), ended);
        state.outbound.notice(event.is_writable() || ended);
    }

    /// Ends the greeting: frames are in this wire version from now on, and may be large.
    pub fn trust(&self, version: u16) {
        let state = &mut *self.0.borrow_mut();
        state.inbound.version = Some(version);
        state.inbound.frame_limit = crate::limits::MAX_FRAME_BYTES;
        state.outbound.version = Some(version);
    }

    /// Lets chunks in, once they have a carrier to go to.
    pub fn expect_chunks(&self) {
        self.0.borrow_mut().inbound.expect_chunks();
    }

    pub fn queue(&self, frame: &Frame) -> Result<()> {
        self.0.borrow_mut().outbound.queue(frame)
    }

    /// Does one read. Returns whether bytes came.
    pub fn read(&self) -> Result<bool> {
        let state = &mut *self.0.borrow_mut();
        state.outbound.check()?;
        state.inbound.read(&state.socket)
    }

    /// The next whole frame among the bytes read.
    pub fn frame(&self) -> Result<Option<Frame>> {
        self.0.borrow_mut().inbound.frame()
    }

    /// Does one write. Returns whether bytes went.
    pub fn write(&self) -> Result<bool> {
        let state = &mut *self.0.borrow_mut();
        state.outbound.write(&state.socket).map_err(lost)
    }

    /// Whether reading waits for this side to accept a chunk, so that silence is not the peer's.
    pub fn paused(&self) -> bool {
        self.0.borrow().inbound.paused()
    }

    /// Whether more frames wait for the peer than [`MAX_BACKLOG_BYTES`] allows.
    ///
    /// [`MAX_BACKLOG_BYTES`]: crate::limits::MAX_BACKLOG_BYTES
    pub fn is_congested(&self) -> bool {
        self.0.borrow().outbound.is_congested()
    }

    /// Whether bytes have gone since the last call.
    pub fn take_progress(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().outbound.progress)
    }

    /// Lets in frames of up to this size, which the peer's layout calls for.
    pub fn allow_frames(&self, bytes: usize) {
        self.0.borrow_mut().inbound.frame_limit = bytes;
    }

    pub fn flushed(&self) -> bool {
        self.0.borrow().outbound.is_empty()
    }

    /// Sends the end of the stream.
    pub fn finish(&self) {
        // It fails only if the connection has already ended.
        let _ = self.0.borrow().socket.shutdown(Shutdown::Write);
    }

    /// Reads and drops a little. Returns whether bytes came; the peer's end is an error.
    pub fn drain(&self) -> Result<bool> {
        let state = &mut *self.0.borrow_mut();
        state.inbound.forget();
        state.inbound.read(&state.socket)
    }
}

impl Carrier for Connection {
    fn describe(&self) -> String {
        "the link's socket".into()
    }

    fn direct_from(&self) -> u64 {
        DIRECT_FROM
    }

    unsafe fn send(&mut self, job: JobId, label: Label, from: Pieces) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.borrow_mut().outbound.send(job, label, from) };
    }

    unsafe fn accept(&mut self, job: JobId, _: Label, into: Pieces) {
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.borrow_mut().inbound.accept(job, into) };
    }

    fn discard(&mut self, _: Label) {
        self.0.borrow_mut().inbound.skip();
    }

    fn let_go(&mut self, job: JobId) -> bool {
        let state = &mut *self.0.borrow_mut();
        state.inbound.let_go(|it| it == job);
        state.outbound.let_go(|it| it == job);
        true
    }

    fn sever(&mut self) {
        let state = &mut *self.0.borrow_mut();
        state.inbound.let_go(|_| true);
        state.outbound.let_go(|_| true);
    }

    fn poll(&mut self, events: &mut Vec<CarrierEvent>) {
        let state = &mut *self.0.borrow_mut();
        events.append(&mut state.inbound.events);
        events.append(&mut state.outbound.events);
    }

    /// Its events come of reads and writes, which wake the link already.
    fn wake_with(&mut self, _: std::task::Waker) {}
}

fn dropped(job: JobId) -> CarrierEvent {
    CarrierEvent::Ended { job, result: Err(error!(Cancelled, "the chunk was dropped")) }
}
