//! Finds ctx teams: from one address to a bound link with each of the team's ranks.

use std::net::SocketAddr;
use std::sync::Arc;

use mio::net::TcpStream;

use super::Links;
use super::setup::{Binding, Ends, Setup};
use crate::error::{ensure, error, printable};
use crate::layout::{Layout, route};
use crate::proto::{Attempt, CtxTeam, Decline, Input, RankId, ToCtx};
use crate::shared::DriverEvent;
use crate::wire::{Frame, Member};
use crate::{Cause, Error, Result};

/// A ctx team, as far as this rank has reached it.
#[derive(Default)]
pub struct Remote {
    /// Tells it from earlier searches for the same address, whose lookups may still answer.
    number: u64,
    /// Who answered at the ticket's address.
    first: Option<RankId>,
    /// Each rank's link, once that rank has said who it is. Empty until the directory has come.
    links: Vec<Option<u64>>,
    /// Why nothing can be received from it. Its links stay a while, to tell it so.
    unusable: Option<Error>,
    attempts: Vec<Attempt>,
    declines: Vec<Decline>,
}

/// What a connection is for. It goes from the lookup to each address that is tried.
pub struct Dial {
    team: Arc<str>,
    remote: u64,
    /// Unknown at the ticket's address.
    rank: Option<u32>,
    binding: Option<Binding>,
    untried: std::vec::IntoIter<SocketAddr>,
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
        if let Some(remote) = self.remotes.get_mut(&team) {
            add(remote);
            return self.serve_waiters(&team);
        }
        let number = self.fresh_id();
        add(self.remotes.entry(team.clone()).or_insert(Remote { number, ..Remote::default() }));
        if let Err(error) = self.seek(&team, &team, None, None) {
            self.give_up(&team, &error);
        }
    }

    /// Starts connecting to one rank of a team.
    fn seek(
        &self,
        team: &Arc<str>,
        name: &str,
        rank: Option<u32>,
        binding: Option<Binding>,
    ) -> Result<()> {
        let limit = self.host.config.max_peers;
        ensure!(
            self.remotes.len() <= limit,
            Busy,
            "no room for more than {limit} teams (max_peers)"
        );
        let remote = self.remotes[team].number;
        let dial = Dial { team: team.clone(), remote, rank, binding, untried: Default::default() };
        self.resolver.look_up(name, dial).map_err(|why| unreachable(team, why))
    }

    pub(super) fn collect_resolved(&mut self) -> bool {
        let mut busy = false;
        while let Some((dial, addresses)) = self.resolver.answer() {
            busy = true;
            if self.remotes.get(&dial.team).is_some_and(|remote| remote.number == dial.remote) {
                let why =
                    addresses.as_ref().map_or_else(ToString::to_string, |_| "no address".into());
                let error = unreachable(&dial.team, why);
                let untried = addresses.unwrap_or_default().into_iter();
                self.dial_next(Dial { untried, ..dial }, error);
            }
        }
        busy
    }

    /// Connects to the next address, or gives the team up with the last error.
    fn dial_next(&mut self, mut dial: Dial, mut error: Error) {
        while let Some(address) = dial.untried.next() {
            match self.connect(&dial.team, address) {
                Err(why) => error = why,
                Ok((id, hello)) => {
                    self.peers.entry(id).and_modify(|peer| peer.dial = Some(dial));
                    return self.send(id, &hello);
                }
            }
        }
        self.give_up(&dial.team, &error);
    }

    fn connect(&mut self, team: &str, address: SocketAddr) -> Result<(u64, Frame)> {
        self.check_room(1)?;
        let (setup, hello) = Setup::dial(&self.host)?;
        let added = TcpStream::connect(address).and_then(|socket| self.add(socket, address, setup));
        Ok((added.map_err(|why| unreachable(team, format_args!("{address}: {why}")))?, hello))
    }

    /// Why a link was dialled and the team that it serves, unless that has been given up.
    fn dialled(&mut self, id: u64) -> Option<(&mut Dial, &mut Remote)> {
        let dial = self.peers.get_mut(&id)?.dial.as_mut()?;
        let remote = self.remotes.get_mut(&dial.team)?;
        Some((dial, remote))
    }

    pub(super) fn welcomed(&mut self, id: u64, rank_id: RankId) -> Result<()> {
        let Some((dial, remote)) = self.dialled(id) else { return Ok(()) };
        let Some((first, rank)) = remote.first.zip(dial.rank) else {
            remote.first = Some(rank_id);
            self.send(id, &Frame::Discover);
            return Ok(());
        };
        ensure!(
            rank_id == RankId { rank, ..first },
            Unreachable,
            "rank {rank} of the ctx team at {} has restarted, or advertises another's address",
            printable(&dial.team)
        );
        let binding = dial.binding.take();
        self.bind(id, rank, binding)
    }

    pub(super) fn discovered(&mut self, id: u64, members: &[Member]) -> Result<()> {
        let layouts: Vec<&Layout> = members.iter().map(|member| &*member.layout).collect();
        let (RankId { rank, size, .. }, ours) =
            (self.host.rank_id, self.host.backends.pool().shared_layout());
        let Some((dial, remote)) = self.dialled(id) else { return Ok(()) };
        let fits = |rank_id: &RankId| {
            rank_id.rank < rank_id.size && rank_id.size as usize == members.len()
        };
        let first = remote.first.filter(|rank_id| fits(rank_id) && remote.links.is_empty());
        let first =
            first.ok_or_else(|| error!(Protocol, "a directory that does not fit its sender"))?;
        let routed = route(&ours, rank, size, &layouts);
        remote.unusable = routed.as_ref().err().cloned();
        remote.links = vec![None; members.len()];
        let team = dial.team.clone();
        self.check_room(members.len() - 1)?;
        let (mut routes, mut own) = (routed.unwrap_or_default().into_iter(), None);
        for (rank, member) in (0..).zip(members) {
            let binding =
                routes.next().map(|routes| Binding { rank, layout: member.layout.clone(), routes });
            if rank == first.rank {
                own = binding;
            } else {
                self.seek(&team, &member.address, Some(rank), binding)?;
            }
        }
        self.bind(id, first.rank, own)
    }

    /// A link's peer is the rank that it should be.
    fn bind(&mut self, id: u64, rank: u32, binding: Option<Binding>) -> Result<()> {
        if let Some((_, remote)) = self.dialled(id) {
            remote.links[rank as usize] = Some(id);
        }
        if let Some((binding, peer)) = binding.zip(self.peers.get_mut(&id)) {
            let ends =
                Ends { id, connection: &peer.connection, peer: peer.address, host: &mut self.host };
            let heard = peer.setup.bind(binding, ends)?;
            self.act_on(id, heard)?;
        }
        self.progressed(id, None);
        Ok(())
    }

    /// A link has come a step further, or has shown its team to be `unusable`.
    pub(super) fn progressed(&mut self, id: u64, unusable: Option<Error>) {
        let Some((dial, remote)) = self.dialled(id) else { return };
        remote.unusable = remote.unusable.take().or(unusable);
        let team = dial.team.clone();
        self.serve_waiters(&team);
    }

    fn serve_waiters(&mut self, team: &str) {
        let Some(remote) = self.remotes.get_mut(team) else { return };
        // Waiting for every rank's welcome lets a failed request's decline reach them all.
        let ids: Option<Vec<u64>> = remote.links.iter().copied().collect();
        let Some(ids) = ids.filter(|ids| !ids.is_empty()) else { return };
        let links: Option<Vec<_>> = ids.iter().map(|id| self.peers.get(id)?.setup.link()).collect();
        if let Some(error) = &remote.unusable {
            self.reports.extend(failures(remote.attempts.drain(..), error));
        } else if let Some(links) = links {
            let instance = remote.first.map_or(0, |first| first.instance);
            let version = ids.iter().map(|id| self.peers[id].setup.version).min().unwrap_or(1);
            let team = CtxTeam { instance, version, links };
            let located =
                |attempt| DriverEvent::Input(Input::Located { attempt, team: team.clone() });
            self.reports.extend(remote.attempts.drain(..).map(located));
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
    pub(super) fn lost(&mut self, dial: Dial, was_authenticated: bool, error: Error) {
        if was_authenticated || error.cause() != Cause::Unreachable {
            self.give_up(&dial.team, &error);
        } else {
            self.dial_next(dial, error);
        }
    }

    fn give_up(&mut self, team: &str, error: &Error) {
        let Some(remote) = self.remotes.remove(team) else { return };
        self.reports.extend(failures(remote.attempts, error));
        // Seals may still be on their way from the other ranks.
        for peer in self.peers.values_mut() {
            if peer.dial.take_if(|dial| dial.remote == remote.number).is_some() {
                peer.retired = Some(self.ticks);
            }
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
        self.for_each(|links, id| links.dialled(id).map(|_| false).ok_or_else(|| error.clone()));
    }
}

fn failures(
    attempts: impl IntoIterator<Item = Attempt>,
    error: &Error,
) -> impl Iterator<Item = DriverEvent> {
    attempts
        .into_iter()
        .map(|attempt| DriverEvent::Input(Input::Fail { attempt, error: error.clone() }))
}
