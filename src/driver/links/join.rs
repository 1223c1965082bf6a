//! Hands a caller that has turned out to be a data socket over to its link.

use super::Links;
use crate::error::{ensure, error, from_os};
use crate::proto::link::LinkId;
use crate::wire::Frame;
use crate::{Cause, Result};

impl Links {
    /// The link core knows the caller only as half open, and is told that it has gone.
    pub(super) fn join(&mut self, id: LinkId, token: u64, index: u32) -> Result<()> {
        let (resources, gone) = (&self.backends.resources, || error!(PeerLost, "the caller left"));
        resources.lobby.seat(token, index, || {
            let connection = &self.peers.get(&id).ok_or_else(gone)?.connection;
            connection.queue(&Frame::Join { token, index })?;
            connection.write()?;
            ensure!(connection.flushed(), PeerLost, "a data socket takes no answer");
            let peer = self.peers.remove(&id).ok_or_else(gone)?;
            let mut socket = peer.connection.into_socket().ok_or_else(gone)?;
            let unwatched = resources.registry.deregister(&mut *socket);
            unwatched.map_err(|why| from_os(Cause::Backend, "a data socket", &why))?;
            Ok(socket)
        })?;
        self.close(id, error!(ShutDown, "it is a data socket"));
        Ok(())
    }
}
