//! Takes in gen's connections, within the limits.

use super::Links;
use super::setup::Setup;
use crate::error::{ensure, error};
use crate::wire::Frame;
use crate::{Error, Result};

/// The most connections taken in one turn, so that each is read before a later one displaces it.
const ACCEPTS_PER_TURN: usize = 16;

impl Links {
    pub(super) fn accept(&mut self) -> bool {
        let mut busy = false;
        for _ in 0..ACCEPTS_PER_TURN.min(self.host.config.max_half_open) {
            let Some(listener) = self.listener.as_ref().filter(|_| self.may_accept) else { break };
            match listener.accept() {
                Ok((socket, address)) => match self.add(socket, address, Setup::listen(&self.host))
                {
                    Ok(_) => self.drop_oldest_stranger(),
                    Err(why) => self.turn_away(error!(Backend, "cannot watch {address}: {why}")),
                },
                Err(why) if why.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(why) => {
                    if why.kind() != std::io::ErrorKind::WouldBlock {
                        self.turn_away(error!(Backend, "cannot accept a connection: {why}"));
                    }
                    self.may_accept = false;
                    break;
                }
            }
            busy = true;
        }
        busy
    }

    pub(super) fn turn_away(&mut self, error: Error) {
        let earlier = self.turned_away.take().map_or(0, |(count, _)| count);
        self.turned_away = Some((earlier + 1, error));
    }

    /// Silent connections cannot keep a real peer out, since it displaces them.
    fn drop_oldest_stranger(&mut self) {
        let limit = self.host.config.max_half_open;
        let strangers = || self.peers.iter().filter(|(_, peer)| peer.setup.is_stranger());
        if let Some((&oldest, _)) = strangers().next().filter(|_| strangers().count() > limit) {
            self.close(oldest, error!(Busy, "{limit} connections are half open (max_half_open)"));
        }
    }

    pub(super) fn check_room(&self, more: usize) -> Result<()> {
        let limit = self.host.config.max_peers;
        let links = self.peers.values().filter(|peer| !peer.setup.is_stranger()).count();
        ensure!(links + more <= limit, Busy, "no room for more than {limit} links (max_peers)");
        Ok(())
    }

    /// A dialler has proved itself.
    pub(super) fn admit(&mut self, id: u64) -> Result<()> {
        self.check_room(0)?;
        self.send(id, &Frame::Welcome(self.host.rank_id));
        Ok(())
    }
}
