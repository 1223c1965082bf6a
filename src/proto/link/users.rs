//! The receives and holds that need each ctx team, from their Locate to their end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::connections::Connections;
use super::{LinkId, LinkOutputs};
use crate::proto::{Attempt, AttemptMap};

/// The remaining links of a team that has lost one. They get no new request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Retired {
    links: Vec<LinkId>,
    users: BTreeSet<Attempt>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Users {
    /// Each attempt's team number 0.
    first: AttemptMap<Arc<str>>,
    /// Its teams from number 1 on, if it is a receive whose ticket names several.
    others: BTreeMap<(Attempt, usize), Arc<str>>,
    /// How many users each team has, if any.
    counts: BTreeMap<Arc<str>, usize>,
    retired: Vec<Retired>,
}

impl Users {
    pub fn is_empty(&self) -> bool {
        self.first.is_empty() && self.others.is_empty()
    }

    pub fn need(&self, team: &str) -> bool {
        self.counts.contains_key(team)
    }

    pub fn add(&mut self, attempt: Attempt, team: &Arc<str>) {
        let count = self.counts.entry(team.clone());
        // Users share one copy of the name, which stays in the cache.
        let team = count.key().clone();
        *count.or_default() += 1;
        if self.first.get(&attempt).is_none() {
            self.first.insert(attempt, team);
        } else {
            let earlier = (1..).take_while(|&it| self.others.contains_key(&(attempt, it))).count();
            self.others.insert((attempt, 1 + earlier), team);
        }
    }

    /// Takes an ended attempt's team of this number, if it had so many. Also says whether the
    /// team has users left.
    pub fn take_team(&mut self, attempt: Attempt, number: usize) -> Option<(Arc<str>, bool)> {
        let team = match number {
            0 => self.first.remove(&attempt),
            _ => self.others.remove(&(attempt, number)),
        }?;
        let count = self.counts.get_mut(&team)?;
        *count -= 1;
        let is_needed = *count > 0;
        if !is_needed {
            self.counts.remove(&team);
        }
        Some((team, is_needed))
    }

    /// Closes the retired links whose last user this attempt was.
    pub fn leave_retired(
        &mut self,
        attempt: Attempt,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let was_last = |it: &mut Retired| it.users.remove(&attempt) && it.users.is_empty();
        let spent = self.retired.extract_if(.., was_last).flat_map(|it| it.links);
        spent.for_each(|link| connections.close_unneeded(link, out));
    }

    /// Keeps a team's links open until its present users have ended (R39).
    pub fn retire(&mut self, team: &str, links: Vec<LinkId>) {
        let needs = self.first.iter().chain(self.others.iter().map(|(key, it)| (key.0, it)));
        let users = needs.filter(|(_, it)| ***it == *team).map(|(attempt, _)| attempt);
        self.retired.push(Retired { links, users: users.collect() });
    }
}
