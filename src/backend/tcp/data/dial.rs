//! Gen's thread that connects a link's data sockets.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use mio::net::TcpStream;

use super::crew::prepare;
use super::{DataSocket, Wakers};
use crate::backend::lock;
use crate::error::{ensure, error, from_os};
use crate::limits::MAX_GREETING_BYTES;
use crate::socket::Socket;
use crate::wire::{self, Frame, Greeting, Purpose};
use crate::{Cause, Error, Result, Secret};

/// All that it takes to dial a link's data sockets.
#[derive(Clone)]
pub struct Destination {
    pub address: SocketAddr,
    pub secret: Option<Secret>,
    pub token: u64,
    pub count: u32,
    /// How long a socket may leave gen waiting, in its greeting and in a chunk.
    pub timeout: Duration,
}

#[derive(Default)]
struct Progress {
    /// Shared so that the driver can shut them down under the thread.
    sockets: Vec<Arc<DataSocket>>,
    abandoned: bool,
    outcome: Option<Result<()>>,
}

/// Dropping it ends the thread at once.
pub(super) struct Dial {
    progress: Arc<Mutex<Progress>>,
    thread: Option<JoinHandle<()>>,
}

impl Dial {
    pub fn start(destination: Destination, wakers: Wakers) -> Result<Self> {
        let progress = Arc::<Mutex<Progress>>::default();
        let shared = progress.clone();
        let work = move || {
            // One at a time, so that a link takes one place among ctx's half-open connections.
            let outcome = (0..destination.count).try_for_each(|it| destination.join(it, &shared));
            lock(&shared).outcome = Some(outcome);
            wakers.wake();
        };
        let thread = std::thread::Builder::new().name("kvferry-dial".into()).spawn(work);
        let thread = thread.map_err(|why| error!(Busy, "cannot start a thread: {why}"))?;
        Ok(Self { progress, thread: Some(thread) })
    }

    pub fn outcome(&self) -> Option<Result<Vec<DataSocket>>> {
        let mut progress = lock(&self.progress);
        // The thread has dropped its references by now.
        let outcome = progress.outcome.take()?;
        Some(outcome.map(|()| progress.sockets.drain(..).filter_map(Arc::into_inner).collect()))
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        let mut progress = lock(&self.progress);
        progress.abandoned = true;
        progress.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        drop(progress);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Destination {
    fn join(&self, index: u32, progress: &Mutex<Progress>) -> Result<()> {
        let socket = Socket::open(|| TcpStream::connect(self.address));
        let socket = Arc::new(socket.map_err(|why| self.failed(why))?);
        // The first write then waits for the connection.
        prepare(&socket, Some(self.timeout)).map_err(|why| self.failed(why))?;
        {
            let mut progress = lock(progress);
            ensure!(!progress.abandoned, Cancelled, "the link has closed");
            progress.sockets.push(socket.clone());
        }
        let (mut greeting, hello) = Greeting::dial(Purpose::Data, self.secret.as_ref())?;
        let mut next = Some(hello);
        while let Some(frame) = next {
            next = greeting.hear(self.exchange(&socket, &frame)?)?;
        }
        let join = Frame::Join { token: self.token, index };
        let echo = self.exchange(&socket, &join)?;
        if echo == join { Ok(()) } else { Err(echo.out_of_turn("Join")) }
    }

    /// Says a frame, and reads the answer and not a byte more.
    fn exchange(&self, mut socket: &TcpStream, frame: &Frame) -> Result<Frame> {
        let (mut bytes, mut length) = (Vec::new(), [0; wire::LENGTH_BYTES]);
        wire::append_frame(frame, &mut bytes)?;
        let asked = socket.write_all(&bytes).and_then(|()| socket.read_exact(&mut length));
        asked.map_err(|why| self.failed(why))?;
        bytes.resize(wire::frame_length(length, MAX_GREETING_BYTES)?, 0);
        socket.read_exact(&mut bytes).map_err(|why| self.failed(why))?;
        wire::decode(&bytes)
    }

    fn failed(&self, why: std::io::Error) -> Error {
        let Self { address, timeout, .. } = self;
        if why.kind() == std::io::ErrorKind::WouldBlock {
            return error!(Unreachable, "{address} did not answer within {timeout:?}");
        }
        from_os(Cause::Unreachable, &format!("cannot connect to {address}"), &why)
    }
}
