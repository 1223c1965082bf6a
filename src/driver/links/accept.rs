//! The listening socket.

use std::io::ErrorKind;
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};

use crate::Error;
use crate::error::error;

pub struct Acceptor {
    listener: Option<TcpListener>,
    readable: bool,
    /// How many callers have been lost before their set-up since the last tick, and the last one's
    /// error. Anybody can cause these, so they share one line of the log.
    turned_away: Option<(u64, Error)>,
}

impl Acceptor {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener: Some(listener), readable: true, turned_away: None }
    }

    pub fn notice(&mut self) {
        self.readable = true;
    }

    pub fn accept(&mut self) -> Option<(TcpStream, SocketAddr)> {
        while self.readable {
            match self.listener.as_ref()?.accept() {
                Ok(accepted) => return Some(accepted),
                Err(why) if why.kind() == ErrorKind::ConnectionAborted => {}
                Err(why) => {
                    if why.kind() != ErrorKind::WouldBlock {
                        self.turn_away(error!(Backend, "cannot accept a connection: {why}"));
                    }
                    self.readable = false;
                }
            }
        }
        None
    }

    pub fn turn_away(&mut self, error: Error) {
        let earlier = self.turned_away.take().map_or(0, |(count, _)| count);
        self.turned_away = Some((earlier + 1, error));
    }

    pub fn tick(&mut self) {
        // Accepting may have failed for want of descriptors.
        self.readable = true;
        if let Some((count, last)) = self.turned_away.take() {
            tracing::warn!(count, %last, "connections ended before they were set up");
        }
    }

    pub fn close(&mut self) {
        self.listener = None;
    }
}
