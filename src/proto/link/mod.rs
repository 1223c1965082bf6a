//! The link core: every decision about setting links up and closing them.
//!
//! The driver and the models call [`LinkCore::step`] and carry out the [`LinkOutput`]s in order.
//! An output that needs an answer gets it as a later input, so no step runs inside another.
//!
//! `Connections` holds each connection's handshake. `Teams` decides which connections gen needs
//! and who waits for them. It calls `Connections`, which never calls back.

mod config;
mod connections;
mod dialler;
mod io;
mod listener;
mod room;
mod search;
mod teams;
#[cfg(test)]
mod tests;
mod users;

use std::net::SocketAddr;
use std::sync::Arc;

pub use self::config::{LinkConfig, TICKS_PER_TIMEOUT};
use self::connections::Connections;
use self::io::LinkOutputs;
pub use self::io::{Binding, Closure, HandshakeEvent, LinkId, LinkInput, LinkOutput};
use self::search::Waiter;
use self::teams::Teams;
use crate::Error;
use crate::error::error;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinkCore {
    connections: Connections,
    teams: Teams,
    stopped: bool,
}

impl LinkCore {
    /// Links are numbered from `first_id`, and no number is used twice.
    pub fn new(config: LinkConfig, first_id: LinkId) -> Self {
        let config = Arc::new(config);
        Self {
            connections: Connections::new(config.clone(), first_id),
            teams: Teams::new(config),
            stopped: false,
        }
    }

    /// Numbers a connection that a gen rank, or a stranger, has made. The driver greets it.
    pub fn accept(&mut self, peer: SocketAddr, out: &mut LinkOutputs) -> LinkId {
        self.connections.accept(peer, out)
    }

    /// An input for a link that has closed changes nothing.
    pub fn step(&mut self, input: LinkInput, out: &mut LinkOutputs) {
        let is_short = input.is_shortage();
        if let Err((link, error)) = self.apply(input, out) {
            self.close(link, error, out);
        }
        if is_short {
            self.relieve(out);
        }
        if self.stopped {
            self.wind_down(out);
        }
        self.make_room(out);
    }

    /// Fails with a link that must close.
    fn apply(&mut self, input: LinkInput, out: &mut LinkOutputs) -> Result<(), (LinkId, Error)> {
        let Self { connections, teams, stopped } = self;
        match input {
            LinkInput::Locate { attempt, address } => {
                teams.wait(address, Waiter::Locate(attempt), connections, out);
            }
            LinkInput::Decline { address, decline } => {
                teams.wait(address, Waiter::Decline(decline), connections, out);
            }
            LinkInput::Resolved { lookup, result } => {
                teams.resolved(lookup, result, connections, out);
            }
            LinkInput::Handshake(link, event) => {
                let handled = connections.handle(link, event, out);
                if let Some(milestone) = handled.map_err(|error| (link, error))? {
                    let advanced = teams.advance(link, milestone, connections, out);
                    advanced.map_err(|error| (link, error))?;
                }
            }
            LinkInput::Close(link, error) => return Err((link, error)),
            LinkInput::Ended { attempt, failed } => teams.ended(attempt, failed, connections, out),
            LinkInput::Tick => {
                teams.forget_unusable(connections, out);
                teams.expire(connections, out);
                teams.try_again(connections, out);
                connections.tick(out);
            }
            LinkInput::Shortage => {}
            LinkInput::Stop => *stopped = true,
        }
        Ok(())
    }

    fn close(&mut self, link: LinkId, error: Error, out: &mut LinkOutputs) {
        if let Some(closure) = self.connections.close(link, error, out) {
            self.teams.lose(link, closure, &mut self.connections, out);
        }
    }

    /// After a stop, only the links that a decline still waits for stay open.
    fn wind_down(&mut self, out: &mut LinkOutputs) {
        let error = error!(ShutDown, "the peer shut down");
        self.teams.keep_only_declines(&error, &mut self.connections, out);
        for link in self.connections.ids().filter(|&it| !self.teams.uses(it)).collect::<Vec<_>>() {
            self.connections.close(link, error.clone(), out);
        }
    }

    /// The links that a receive from this address would get at once.
    #[cfg(feature = "bindings")]
    pub fn links_to(&self, address: &str) -> impl Iterator<Item = LinkId> {
        self.teams.links(address).iter().map(|link| link.id)
    }

    /// Whether there is no connection, and no team that is being reached.
    pub fn is_empty(&self) -> bool {
        self.connections.ids().next().is_none() && self.teams.is_empty()
    }
}
