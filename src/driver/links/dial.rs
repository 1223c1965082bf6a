//! Finds ctx teams: from one address to a bound link with each of the team's ranks.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::Instant;

use mio::net::TcpStream;

use super::Links;
use super::setup::{Binding, Ends, Setup};
use crate::error::{ensure, error, printable};
use crate::hub::Report;
use crate::layout::{Layout, route};
use crate::limits::MAX_TEAM;
use crate::proto::{Attempt, Decline, Input, Seat, ToCtx};
use crate::wire::{Frame, Member};
use crate::{Error, Result};

/// One rank of a remote team.
#[derive(Default)]
struct Slot {
    /// Its connection, or the number of the lookup that comes first.
    id: u64,
    /// Other addresses that its name has, to try in turn.
    fallbacks: Vec<SocketAddr>,
    /// What to ask of it, until it has said who it is.
    binding: Option<Binding>,
    welcomed: bool,
}

/// A ctx team, as far as this rank has reached it.
#[derive(Default)]
pub struct Remote {
    /// By rank. Until the directory has come, only the rank at the ticket's address.
    slots: Vec<Slot>,
    /// Who answered at the ticket's address.
    first: Option<Seat>,
    discovered: bool,
    /// Why nothing can be received from it. Its links stay a while, to tell it so.
    unusable: Option<Error>,
    attempts: Vec<Attempt>,
    declines: Vec<Decline>,
}

type Lookup = (Arc<str>, u64, std::io::Result<Vec<SocketAddr>>);

/// Looks names up on short-lived threads, because the system's resolver blocks.
pub struct Resolver {
    results: mpsc::Receiver<Lookup>,
    sender: mpsc::Sender<Lookup>,
    driver: Waker,
}

impl Resolver {
    pub fn new(driver: Waker) -> Self {
        let (sender, results) = mpsc::channel();
        Self { results, sender, driver }
    }

    fn look_up(&self, name: &str, team: Arc<str>, id: u64) -> std::io::Result<()> {
        let (name, sender, driver) = (name.to_owned(), self.sender.clone(), self.driver.clone());
        let is_literal = name.parse::<SocketAddr>().is_ok();
        let look_up = move || {
            let _ = sender.send((team, id, name.to_socket_addrs().map(Iterator::collect)));
            driver.wake();
        };
        if is_literal {
            look_up();
            return Ok(());
        }
        std::thread::Builder::new().name("kvferry-resolve".into()).spawn(look_up).map(drop)
    }
}

fn unreachable(team: &str, why: impl std::fmt::Display) -> Error {
    error!(Unreachable, "cannot reach the ctx team at {}: {why}", printable(team))
}

impl Links {
    pub fn locate(&mut self, attempt: Attempt, team: Arc<str>) {
        self.with_remote(team, |remote| remote.attempts.push(attempt));
    }

    pub fn decline(&mut self, decline: Decline, team: Arc<str>) {
        let limit = self.host.config.max_requests;
        // Past the limit, ctx's deadline frees the blocks instead.
        self.with_remote(team, |remote| {
            remote.declines.extend((remote.declines.len() < limit).then_some(decline))
        });
    }

    fn with_remote(&mut self, team: Arc<str>, add: impl FnOnce(&mut Remote)) {
        let known = self.remotes.contains_key(&team);
        add(self.remotes.entry(team.clone()).or_default());
        let seek = |links: &mut Self| {
            let limit = links.host.config.max_peers;
            ensure!(
                links.remotes.len() <= limit,
                Busy,
                "no room for more than {limit} teams (max_peers)"
            );
            ensure!(links.listener.is_some(), ShutDown, "the transceiver was shut down");
            links.check_room(1)?;
            links.seek(&team, &team, None)
        };
        match if known { Ok(()) } else { seek(self) } {
            Ok(()) => self.serve_waiters(&team),
            Err(error) => self.give_up(&team, &error),
        }
    }

    /// Adds the team's next slot, and starts connecting it.
    fn seek(&mut self, team: &Arc<str>, name: &str, binding: Option<Binding>) -> Result<()> {
        let id = self.next_id;
        self.next_id += 1;
        if let Some(remote) = self.remotes.get_mut(team) {
            remote.slots.push(Slot { id, binding, ..Slot::default() });
        }
        self.resolver.look_up(name, team.clone(), id).map_err(|why| unreachable(team, why))
    }

    fn slot(&mut self, team: &str, id: u64) -> Option<&mut Slot> {
        self.remotes.get_mut(team)?.slots.iter_mut().find(|slot| slot.id == id)
    }

    fn team_of(&self, id: u64) -> Option<Arc<str>> {
        self.peers.get(&id)?.remote.clone()
    }

    pub(super) fn collect_resolved(&mut self) -> bool {
        let mut busy = false;
        while let Ok((team, id, addresses)) = self.resolver.results.try_recv() {
            busy = true;
            let Some(slot) = self.slot(&team, id) else { continue };
            let error = unreachable(
                &team,
                addresses.as_ref().map_or_else(ToString::to_string, |_| "no address".into()),
            );
            slot.fallbacks = addresses.unwrap_or_default().into_iter().rev().collect();
            self.dial_next(&team, id, error);
        }
        busy
    }

    /// Connects a slot to its next address, or gives the team up with the last error.
    fn dial_next(&mut self, team: &Arc<str>, id: u64, mut error: Error) {
        while let Some(address) = self.slot(team, id).and_then(|slot| slot.fallbacks.pop()) {
            let dialled = Setup::dial(&self.host).and_then(|(setup, hello)| {
                let added =
                    TcpStream::connect(address).and_then(|socket| self.add(socket, address, setup));
                Ok((added.map_err(|why| unreachable(team, why))?, hello))
            });
            match dialled {
                Err(why) => error = why,
                Ok((link, hello)) => {
                    if let Some(slot) = self.slot(team, id) {
                        slot.id = link;
                    }
                    self.peers.entry(link).and_modify(|peer| peer.remote = Some(team.clone()));
                    return self.send(link, &hello);
                }
            }
        }
        self.give_up(team, &error);
    }

    pub(super) fn welcomed(&mut self, id: u64, seat: Seat) -> Result<()> {
        let Some(team) = self.team_of(id) else { return Ok(()) };
        let Some(remote) = self.remotes.get_mut(&team) else { return Ok(()) };
        let Some(first) = remote.first else {
            remote.first = Some(seat);
            self.send(id, &Frame::Discover);
            return Ok(());
        };
        let expected = remote.slots.get(seat.rank as usize).is_some_and(|slot| slot.id == id);
        ensure!(
            expected && seat.instance == first.instance,
            Unreachable,
            "a rank of the ctx team at {team} has restarted, or advertises another's address"
        );
        self.bind(&team, id)
    }

    pub(super) fn discovered(&mut self, id: u64, members: &[Member]) -> Result<()> {
        let Some(team) = self.team_of(id) else { return Ok(()) };
        let Some(remote) = self.remotes.get_mut(&team) else { return Ok(()) };
        let first = remote.first.filter(|seat| !remote.discovered && seat.rank < seat.size);
        let first =
            first.filter(|seat| seat.size <= MAX_TEAM && seat.size as usize == members.len());
        let first =
            first.ok_or_else(|| error!(Protocol, "a directory that does not fit its sender"))?;
        let layouts: Vec<&Layout> = members.iter().map(|member| &*member.layout).collect();
        let Seat { rank, size, .. } = self.host.seat;
        let routed = route(self.host.paths.pool().layout(), rank, size, &layouts);
        remote.unusable = routed.as_ref().err().cloned();
        remote.discovered = true;
        remote.slots.clear();
        self.check_room(members.len() - 1)?;
        let mut legs = routed.unwrap_or_default().into_iter();
        for (rank, member) in (0..).zip(members) {
            let binding =
                legs.next().map(|legs| Binding { rank, layout: member.layout.clone(), legs });
            if rank != first.rank {
                self.seek(&team, &member.address, binding)?;
            } else if let Some(remote) = self.remotes.get_mut(&team) {
                remote.slots.push(Slot { id, binding, ..Slot::default() });
            }
        }
        self.bind(&team, id)
    }

    /// A link's peer is the rank that it should be.
    fn bind(&mut self, team: &Arc<str>, id: u64) -> Result<()> {
        let Some(slot) = self.slot(team, id) else { return Ok(()) };
        slot.welcomed = true;
        if let Some(binding) = slot.binding.take()
            && let Some(peer) = self.peers.get_mut(&id)
        {
            let ends =
                Ends { id, connection: &peer.connection, peer: peer.address, host: &mut self.host };
            let heard = peer.setup.bind(binding, ends)?;
            self.act_on(id, heard)?;
        }
        self.serve_waiters(team);
        Ok(())
    }

    pub(super) fn bound(&mut self, id: u64) {
        self.team_of(id).inspect(|team| self.serve_waiters(team));
    }

    pub(super) fn unusable(&mut self, id: u64, error: Error) {
        if let Some(team) = self.team_of(id) {
            self.remotes.entry(team).and_modify(|remote| remote.unusable = Some(error));
        }
        self.bound(id);
    }

    fn serve_waiters(&mut self, team: &str) {
        let Some(remote) = self.remotes.get(team).filter(|remote| remote.discovered) else {
            return;
        };
        let ids: Vec<u64> = remote.slots.iter().map(|slot| slot.id).collect();
        let links: Option<Vec<_>> = ids.iter().map(|&id| self.link(id)).collect();
        let reachable = remote.slots.iter().all(|slot| slot.welcomed);
        let Some(remote) = self.remotes.get_mut(team).filter(|_| reachable) else { return };
        // Waiting for every rank's welcome lets a failed request's decline reach them all.
        let answer = |attempt| match (&remote.unusable, &links) {
            (Some(error), _) => Some(Input::Fail { attempt, error: error.clone() }),
            (None, links) => links.clone().map(|links| Input::Located { attempt, links }),
        };
        let answers: Option<Vec<_>> = remote.attempts.iter().copied().map(answer).collect();
        if let Some(answers) = answers {
            remote.attempts.clear();
            self.reports.extend(answers.into_iter().map(Report::Input));
        }
        for decline in std::mem::take(&mut remote.declines) {
            let frame = Frame::ToCtx(ToCtx::Decline(decline));
            ids.iter().for_each(|&id| self.send(id, &frame));
        }
        if self.listener.is_none() {
            self.close_all_but_decliners();
        }
    }

    /// One of a team's links has closed. The next request finds the team afresh.
    pub(super) fn lost(&mut self, team: Arc<str>, id: u64, was_authenticated: bool, error: Error) {
        if was_authenticated || error.cause() != crate::Cause::Unreachable {
            self.give_up(&team, &error);
        } else {
            self.dial_next(&team, id, error);
        }
    }

    fn give_up(&mut self, team: &Arc<str>, error: &Error) {
        let Some(remote) = self.remotes.remove(team) else { return };
        let fail = |attempt| Report::Input(Input::Fail { attempt, error: error.clone() });
        self.reports.extend(remote.attempts.into_iter().map(fail));
        // Seals may still be on their way from the other ranks.
        for peer in self.peers.values_mut().filter(|peer| peer.remote.as_ref() == Some(team)) {
            (peer.remote, peer.retired) = (None, Some(Instant::now()));
        }
    }

    /// A verdict is not kept, because what caused it may be mended.
    pub(super) fn forget_failed_remotes(&mut self) {
        let settled =
            self.remotes.iter().filter(|(_, it)| it.attempts.is_empty() && it.declines.is_empty());
        let failed: Vec<_> =
            settled.filter_map(|(team, it)| Some((team.clone(), it.unusable.clone()?))).collect();
        failed.iter().for_each(|(team, error)| self.give_up(team, error));
    }

    /// At shutdown, a team that is owed a decline is still reached, to free its blocks.
    pub(super) fn close_all_but_decliners(&mut self) {
        let error = error!(ShutDown, "the peer shut down");
        let done = self.remotes.iter().filter(|(_, remote)| remote.declines.is_empty());
        for team in done.map(|(team, _)| team.clone()).collect::<Vec<_>>() {
            self.give_up(&team, &error);
        }
        self.for_each(|links, id| links.team_of(id).map(|_| false).ok_or_else(|| error.clone()));
    }
}
