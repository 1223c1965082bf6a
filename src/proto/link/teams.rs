//! The ctx teams that gen reaches: from a ticket's address to a bound link with each rank.
//!
//! A *search* for a team dials the ticket's address, learns the directory there, and dials the
//! other ranks. It fails as a whole when any of its links does, and the next request starts anew.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use super::connections::Connections;
use super::dialler::Milestone;
use super::search::{Search, Waiter, Waiters};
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
}

fn unreachable(team: &str, why: impl std::fmt::Display) -> Error {
    error!(Unreachable, "cannot reach the ctx team at {}: {why}", printable(team))
}

impl Teams {
    pub fn new(config: Arc<LinkConfig>) -> Self {
        Self { config, searches: BTreeMap::new(), dials: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.searches.is_empty() && self.dials.is_empty()
    }

    pub fn uses(&self, link: LinkId) -> bool {
        self.dials.contains_key(&link)
    }

    pub fn wait(
        &mut self,
        team: Arc<str>,
        waiter: Waiter,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let LinkConfig { max_declines, max_peers, .. } = *self.config;
        let join = |waiters: &mut Waiters| match waiter {
            Waiter::Locate(attempt) => waiters.attempts.push(attempt),
            // Past the limit, ctx's deadline frees the blocks instead.
            Waiter::Decline(_) if waiters.declines.len() >= max_declines => {}
            Waiter::Decline(decline) => waiters.declines.push(decline),
        };
        if let Some(search) = self.searches.get_mut(&team) {
            join(&mut search.late);
            return search.serve(connections, out);
        }
        let mut waiters = Waiters::default();
        join(&mut waiters);
        if self.searches.len() < max_peers {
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
        result: Result<Vec<SocketAddr>, String>,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let Some(mut dial) = self.dials.remove(&lookup) else { return };
        let why = match result.as_deref() {
            Ok([]) => "no address".into(),
            Ok([first, ..]) => format!("{first} is outside allowed_peers"),
            Err(why) => why.clone(),
        };
        dial.untried = result.into_iter().flatten().filter(|it| self.config.may_dial(it)).collect();
        let if_none = unreachable(&dial.team, why);
        self.dial_next(dial, if_none, connections, out);
    }

    /// Connects to the next address. With none left, the search fails with `error`.
    fn dial_next(
        &mut self,
        mut dial: Dial,
        error: Error,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let next = dial.untried.pop_front().ok_or(error);
        match next.and_then(|address| connections.dial(address, out)) {
            Ok(link) => drop(self.dials.insert(link, dial)),
            Err(error) => self.give_up(&dial.team, &error, connections, out),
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
        let Some(dial) = self.dials.get_mut(&link) else { return Ok(()) };
        let Some(search) = self.searches.get_mut(&dial.team) else { return Ok(()) };
        let (team, mut others) = (dial.team.clone(), Vec::new());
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
                connections.check_room(members.len() - 1)?;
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
            Milestone::Bound => {}
            Milestone::NoBackend(error) => search.mark_unusable(error),
        }
        // Before Bind, which ends the link if the peer's wire version cannot express the layout.
        search.serve(connections, out);
        if let Some(binding) = dial.binding.take().filter(|_| search.outcome.is_none()) {
            connections.bind(link, binding, out);
            search.serve(connections, out);
        }
        others.into_iter().for_each(|(name, dial)| self.look_up(name, dial, connections, out));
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
        let Some(dial) = self.dials.remove(&link) else { return };
        if let Some(search) = self.searches.get_mut(&dial.team) {
            search.links.iter_mut().for_each(|it| *it = it.filter(|&id| id != link));
        }
        if !greeted && error.cause() == Cause::Unreachable {
            self.dial_next(dial, error, connections, out);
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
        // The ranks that were reached can free their blocks, and a voting team follows them.
        search.early.send_declines(&search.links, out);
        search.early.fail_attempts(error, out);
        for (link, _) in self.dials.extract_if(.., |_, dial| dial.team == *team) {
            if matches!(search.outcome, Some(Ok(_))) {
                connections.retire(link);
            } else {
                connections.close_unneeded(link, out);
            }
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
