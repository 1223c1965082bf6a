//! The listening socket.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use mio::net::{TcpListener, TcpStream};
use rustix::event::{EventfdFlags, eventfd};

use crate::error::from_os;
use crate::socket::Socket;
use crate::wire::{self, Frame};
use crate::{Cause, Error};

pub struct Acceptor {
    listener: Option<Socket<TcpListener>>,
    /// Given up for a moment when descriptors run out, so that a caller can be told.
    spare: Option<OwnedFd>,
    readable: bool,
    /// How many callers have been lost before their set-up since the last tick, and the last one's
    /// error. Anybody can cause these, so they share one line of the log.
    turned_away: Option<(u64, Error)>,
}

fn spare() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

/// Says Bye to a caller that gets no link.
pub fn refuse(socket: Socket<TcpStream>, error: &Error) {
    let mut bye = Vec::new();
    if wire::append_frame(&Frame::Bye(error.clone()), &mut bye).is_ok() {
        let _ = (&*socket).write(&bye);
    }
}

impl Acceptor {
    pub fn new(listener: Socket<TcpListener>) -> Self {
        Self { listener: Some(listener), spare: spare(), readable: true, turned_away: None }
    }

    pub fn notice(&mut self) {
        self.readable = true;
    }

    fn next(&self) -> io::Result<(Socket<TcpStream>, SocketAddr)> {
        let listener = self.listener.as_ref().ok_or(ErrorKind::WouldBlock)?;
        Socket::accept(|| listener.accept())
    }

    /// The next caller, or why one was turned away.
    pub fn accept(&mut self) -> Option<Result<(Socket<TcpStream>, SocketAddr), Error>> {
        while self.readable {
            match self.next() {
                Ok(accepted) => return Some(Ok(accepted)),
                Err(why) if why.kind() == ErrorKind::ConnectionAborted => {}
                Err(why) if why.kind() == ErrorKind::WouldBlock => self.readable = false,
                Err(why) => return self.refuse_next(&why).map(Err),
            }
        }
        None
    }

    /// If even the spare descriptor does not help, callers wait for the next tick.
    fn refuse_next(&mut self, why: &io::Error) -> Option<Error> {
        let error = from_os(Cause::Backend, "cannot accept a connection", why);
        self.spare = None;
        let refused = self.next().map(|(socket, _)| refuse(socket, &error));
        (self.spare, self.readable) = (spare(), refused.is_ok());
        // The kernel looks for a free descriptor before it looks for a caller.
        let nobody = refused.is_err_and(|why| why.kind() == ErrorKind::WouldBlock);
        (!nobody).then_some(error)
    }

    pub fn turn_away(&mut self, error: Error) {
        let earlier = self.turned_away.take().map_or(0, |(count, _)| count);
        self.turned_away = Some((earlier + 1, error));
    }

    pub fn tick(&mut self) {
        self.spare = self.spare.take().or_else(spare);
        self.readable = true;
        if let Some((count, last)) = self.turned_away.take() {
            tracing::warn!(count, %last, "connections ended before they were set up");
        }
    }

    pub fn close(&mut self) {
        self.listener = None;
    }
}
