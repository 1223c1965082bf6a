//! The ctx teams that gen reaches: from a ticket's address to a bound link with each rank.
//!
//! A *search* for a team dials the ticket's address, learns the directory there, and dials the
//! other ranks. It fails as a whole when any of its links does, and the next request starts anew.

mod idle;
mod trials;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

pub(super) use self::trials::Detour;
use self::trials::Detours;
use super::connections::Connections;
use super::dialler::Milestone;
use super::search::{Search, Waiter, Waiters};
use super::users::Users;
use super::{Binding, Closure, LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::error::{ensure, error, printable};
use crate::layout::{Layout, route};
use crate::proto::RankId;
use crate::wire::Member;
use crate::{Cause, Error, Result};

/// A search's way to one rank: first a name lookup, then a connection to each address in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Dial {
    /// The ticket's address, which names the search.
    team: Arc<str>,
    /// Unknown at the ticket's address.
    rank: Option<u32>,
    /// What to say in Bind. There is none for a team that is unusable.
    binding: Option<Binding>,
    untried: VecDeque<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Teams {
    config: Arc<LinkConfig>,
    searches: BTreeMap<Arc<str>, Search>,
    /// By the number of the lookup or the link that each has come to.
    dials: BTreeMap<u64, Dial>,
    /// The dials that wait for room.
    queued: BTreeSet<u64>,
    users: Users,
    /// Of the searches that have any.
    detours: BTreeMap<Arc<str>, Detours>,
}

fn unreachable(team: &str, why: impl std::fmt::Display) -> Error {
    error!(Unreachable, "cannot reach the ctx team at {}: {why}", printable(team))
}

impl Teams {
    pub fn new(config: Arc<LinkConfig>) -> Self {
        let (searches, dials, queued, users, detours) = Default::default();
        Self { config, searches, dials, queued, users, detours }
    }

    pub fn is_empty(&self) -> bool {
        self.searches.is_empty() && self.dials.is_empty() && self.users.is_empty()
    }

    pub fn uses(&self, link: LinkId) -> bool {
        self.dials.contains_key(&link)
    }

    /// The bound links of the team at an address, if it has been found.
    #[cfg(feature = "bindings")]
    pub fn links(&self, team: &str) -> &[crate::proto::Link] {
        let found = self.searches.get(team).and_then(|it| it.outcome.as_ref()?.as_ref().ok());
        found.map_or(&[], |team| &team.links)
    }

    pub fn wait(
        &mut self,
        team: Arc<str>,
        waiter: Waiter,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let LinkConfig { max_declines, max_peers, .. } = *self.config;
        if let Waiter::Locate(attempt) = waiter {
            self.users.add(attempt, &team);
        }
        let join = |waiters: &mut Waiters| match waiter {
            Waiter::Locate(attempt) => waiters.attempts.push(attempt),
            // Past the limit, ctx's deadline frees the blocks instead.
            Waiter::Decline(_) if waiters.declines.len() >= max_declines => {}
            Waiter::Decline(decline) => waiters.declines.push(decline),
        };
        if let Some(search) = self.searches.get_mut(&team) {
            join(&mut search.late);
            search.idle = 0;
            return search.serve(&self.config, connections, out);
        }
        let mut waiters = Waiters::default();
        join(&mut waiters);
        if self.searches.len() < max_peers || self.close_idlest(connections, out) {
            self.begin(team, waiters, connections, out);
        } else {
            let error = error!(Busy, "no room for more than {max_peers} teams (max_peers)");
            waiters.fail_attempts(&error, out);
        }
    }

    fn begin(
        &mut self,
        team: Arc<str>,
        early: Waiters,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        self.searches.insert(team.clone(), Search { early, ..Search::default() });
        let dial = Dial { team: team.clone(), rank: None, binding: None, untried: VecDeque::new() };
        self.look_up(team, dial, connections, out);
    }

    fn look_up(
        &mut self,
        name: Arc<str>,
        dial: Dial,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let lookup = connections.fresh_id();
        self.dials.insert(lookup, dial);
        out.push_back(LinkOutput::Resolve { lookup, name });
    }

    pub fn resolved(
        &mut self,
        lookup: u64,
        result: Result<Vec<SocketAddr>>,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let Some(mut dial) = self.dials.remove(&lookup) else { return };
        let if_none = match result.as_deref() {
            Ok([]) => unreachable(&dial.team, "no address"),
            Ok([first, ..]) => unreachable(&dial.team, format!("{first} is outside allowed_peers")),
            Err(why) if why.cause() == Cause::Busy => why.clone(),
            Err(why) => unreachable(&dial.team, why.detail()),
        };
        dial.untried = result.into_iter().flatten().filter(|it| self.config.may_dial(it)).collect();
        self.dial_next(lookup, dial, &if_none, connections, out);
    }

    /// Queues a dial for its next address. With none left, the search fails with `error`.
    fn dial_next(
        &mut self,
        number: u64,
        dial: Dial,
        error: &Error,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        if dial.untried.is_empty() {
            return self.give_up(&dial.team, error, connections, out);
        }
        self.dials.insert(number, dial);
        self.queued.insert(number);
    }

    pub fn queued(&self) -> usize {
        self.queued.len()
    }

    /// Connects for the dial that has waited longest. Says whether there was one.
    pub fn dial_queued(&mut self, connections: &mut Connections, out: &mut LinkOutputs) -> bool {
        let first = self.queued.pop_first().and_then(|number| self.dials.remove(&number));
        let Some(mut dial) = first else { return false };
        if let Some(address) = dial.untried.pop_front() {
            self.dials.insert(connections.dial(address, out), dial);
        }
        true
    }

    /// Fails the search whose dial came last.
    pub fn refuse_queued(&mut self, connections: &mut Connections, out: &mut LinkOutputs) {
        if let Some(dial) = self.queued.pop_last().and_then(|number| self.dials.remove(&number)) {
            self.give_up(&dial.team, &connections.no_room(), connections, out);
        }
    }

    /// After an error, the caller closes the link.
    pub fn advance(
        &mut self,
        link: LinkId,
        milestone: Milestone,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) -> Result<()> {
        if matches!(milestone, Milestone::Unwanted) {
            self.vacate(link, connections, out);
            return Ok(());
        }
        let Some(dial) = self.dials.get_mut(&link) else {
            self.advance_trial(link, &milestone, connections, out);
            return Ok(());
        };
        let Some(search) = self.searches.get_mut(&dial.team) else { return Ok(()) };
        let (team, mut others, mut detour) = (dial.team.clone(), Vec::new(), None);
        match milestone {
            Milestone::Welcomed { rank_id, model } => {
                if let Some((first, rank)) = search.first.zip(dial.rank) {
                    ensure!(
                        rank_id == RankId { rank, ..first },
                        Unreachable,
                        "rank {rank} of the ctx team at {} has restarted, or advertises another's \
                         address",
                        printable(&team)
                    );
                    search.links[rank as usize] = Some(link);
                } else {
                    search.first = Some(rank_id);
                    connections.discover(link, out);
                }
                if let Err(error) = self.config.check_model(model.as_deref()) {
                    search.mark_unusable(error);
                }
            }
            Milestone::Directory(members) => {
                let fits = |it: &RankId| it.rank < it.size && it.size as usize == members.len();
                let misfit = || error!(Protocol, "a directory that does not fit its sender");
                let own_rank = search.first.filter(fits).ok_or_else(misfit)?.rank as usize;
                if members.len() > self.config.max_peers {
                    return Err(connections.no_room());
                }
                search.links = vec![None; members.len()];
                search.links[own_rank] = Some(link);
                let routed = bindings(&self.config, &members);
                let bindings = routed.map_err(|error| search.mark_unusable(error));
                let mut bindings = bindings.unwrap_or_default().into_iter();
                others.extend((0..).zip(members.iter()).map(|(rank, member)| {
                    let (binding, untried) = (bindings.next(), VecDeque::new());
                    let dial = Dial { team: team.clone(), rank: Some(rank), binding, untried };
                    (Arc::from(member.address.as_str()), dial)
                }));
                *dial = others.remove(own_rank).1;
            }
            Milestone::Bound { better, .. } if better.is_empty() => {}
            Milestone::Bound { binding, better } => {
                detour = connections.peer(link).map(|peer| Detour { peer, binding, better });
            }
            Milestone::Passed | Milestone::Unwanted => {}
            Milestone::NoBackend(error) => search.mark_unusable(error),
        }
        // Before Bind, which ends the link if the peer's wire version cannot express the layout.
        search.serve(&self.config, connections, out);
        if let Some(binding) = dial.binding.take().filter(|_| search.outcome.is_none()) {
            connections.bind(link, binding, out);
            search.serve(&self.config, connections, out);
        }
        others.into_iter().for_each(|(name, dial)| self.look_up(name, dial, connections, out));
        detour.into_iter().for_each(|detour| self.note_detour(&team, detour));
        self.announce_if_idle(&team, out);
        Ok(())
    }

    /// A connection has closed.
    pub fn lose(
        &mut self,
        link: LinkId,
        Closure { error, greeted, .. }: Closure,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let Some(dial) = self.dials.remove(&link) else { return self.fail_trial(link) };
        if let Some(search) = self.searches.get_mut(&dial.team) {
            search.links.iter_mut().for_each(|it| *it = it.filter(|&id| id != link));
        }
        if !greeted && error.cause() == Cause::Unreachable {
            self.dial_next(link, dial, &error, connections, out);
        } else {
            self.give_up(&dial.team, &error, connections, out);
        }
    }

    /// Ends a search, and starts another for those who joined it late.
    fn give_up(
        &mut self,
        team: &Arc<str>,
        error: &Error,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let Some(mut search) = self.searches.remove(team) else { return };
        self.forget_detours(team, connections, out);
        // The ranks that were reached can free their blocks, and a voting team follows them.
        search.early.send_declines(&search.links, out);
        search.early.fail_attempts(error, out);
        let dials = self.dials.extract_if(.., |_, dial| dial.team == *team);
        let links: Vec<_> = dials.map(|it| it.0).filter(|it| !self.queued.remove(it)).collect();
        if matches!(search.outcome, Some(Ok(_))) && self.users.need(team) {
            self.users.retire(team, links);
        } else {
            links.into_iter().for_each(|link| connections.close_unneeded(link, out));
        }
        if !search.late.is_empty() {
            self.begin(team.clone(), search.late, connections, out);
        }
    }

    /// A team is known as unusable only until the next tick, since the cause may be mended.
    pub fn forget_unusable(&mut self, connections: &mut Connections, out: &mut LinkOutputs) {
        let unusable = self.searches.iter().filter_map(|(team, search)| {
            let error = search.outcome.as_ref()?.as_ref().err()?;
            (!search.has_waiters()).then(|| (team.clone(), error.clone()))
        });
        for (team, error) in unusable.collect::<Vec<_>>() {
            self.give_up(&team, &error, connections, out);
        }
    }

    /// At shutdown, a team that is owed a decline is still reached, to free its blocks.
    pub fn keep_only_declines(
        &mut self,
        error: &Error,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let mut finished = Vec::new();
        for (team, search) in &mut self.searches {
            search.early.fail_attempts(error, out);
            search.late.fail_attempts(error, out);
            if !search.has_waiters() {
                finished.push(team.clone());
            }
        }
        finished.iter().for_each(|team| self.give_up(team, error, connections, out));
    }
}

/// What this rank takes from each of a team's ranks.
fn bindings(config: &LinkConfig, members: &[Member]) -> Result<Vec<Binding>> {
    let layouts: Vec<&Layout> = members.iter().map(|member| &*member.layout).collect();
    let routes = route(&config.layout, config.rank_id.rank, config.rank_id.size, &layouts)?;
    let binding = |((rank, member), routes): ((u32, &Member), _)| Binding {
        rank,
        layout: member.layout.clone(),
        routes,
    };
    Ok((0..).zip(members).zip(routes).map(binding).collect())
}
