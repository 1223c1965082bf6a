//! Where ctx keeps each link's data sockets, from their greetings until gen says that it has all.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use super::DataSocket;
use super::crew::prepare;
use crate::error::{ensure, error, from_os};
use crate::{Cause, Result};

/// The sockets so far, by their link's token and their index.
#[derive(Clone, Default)]
pub struct Lobby(Rc<RefCell<HashMap<u64, Vec<Option<DataSocket>>>>>);

impl Lobby {
    pub fn reserve(&self, token: u64, count: u32) -> Seats {
        self.0.borrow_mut().insert(token, (0..count).map(|_| None).collect());
        Seats { lobby: self.clone(), token, count }
    }

    /// Calls `socket` only if a link waits for it.
    pub fn seat(
        &self,
        token: u64,
        index: u32,
        socket: impl FnOnce() -> Result<DataSocket>,
    ) -> Result<()> {
        let mut links = self.0.borrow_mut();
        let seat = links.get_mut(&token).and_then(|seats| seats.get_mut(index as usize));
        let seat = seat.filter(|seat| seat.is_none());
        let seat = seat.ok_or_else(|| error!(Protocol, "no link waits for this data socket"))?;
        let socket = socket()?;
        // Gen may take its time to accept a chunk, so only gen can tell that a socket has stalled.
        prepare(&socket, None).map_err(|why| from_os(Cause::Backend, "a data socket", &why))?;
        *seat = Some(socket);
        Ok(())
    }
}

/// One link's places. Dropping it closes the sockets in them, and admits no more.
pub struct Seats {
    lobby: Lobby,
    token: u64,
    count: u32,
}

impl Seats {
    pub(super) fn count(&self) -> u32 {
        self.count
    }

    pub(super) fn take(&self) -> Result<Vec<DataSocket>> {
        let seats = self.lobby.0.borrow_mut().remove(&self.token);
        let sockets: Vec<_> = seats.into_iter().flatten().flatten().collect();
        let all = sockets.len() == self.count as usize;
        ensure!(all, Protocol, "gen has confirmed data sockets that it has not joined");
        Ok(sockets)
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        self.lobby.0.borrow_mut().remove(&self.token);
    }
}
