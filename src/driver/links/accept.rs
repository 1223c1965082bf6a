//! Takes in gen's connections, within the limits.

use super::Links;
use super::setup::Setup;
use crate::Result;
use crate::error::{ensure, error};
use crate::wire::Frame;

/// The most connections taken in one turn, so that each is read before a later one displaces it.
const ACCEPTS_PER_TURN: usize = 16;

impl Links {
    pub(super) fn accept(&mut self) -> bool {
        let mut busy = false;
        for _ in 0..ACCEPTS_PER_TURN.min(self.host.config.max_half_open) {
            let Some(listener) = self.listener.as_ref().filter(|_| self.may_accept) else { break };
            let setup = Setup::listen(&self.host);
            match listener.accept().and_then(|(socket, address)| self.add(socket, address, setup)) {
                Ok(_) => self.drop_oldest_stranger(),
                Err(why) if why.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(why) => {
                    if why.kind() != std::io::ErrorKind::WouldBlock {
                        tracing::warn!(%why, "cannot accept a connection");
                    }
                    self.may_accept = false;
                    break;
                }
            }
            busy = true;
        }
        busy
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
        self.send(id, &Frame::Welcome(self.host.seat));
        Ok(())
    }
}
