//! The receives and holds that need each ctx team, from their Locate to their end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::connections::Connections;
use super::{LinkId, LinkOutputs};
use crate::proto::Attempt;

/// The remaining links of a team that has lost one. They get no new request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Retired {
    links: Vec<LinkId>,
    users: BTreeSet<Attempt>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Users {
    /// Each attempt's teams, numbered from 0. A receive has several if its ticket names several.
    needs: BTreeMap<(Attempt, usize), Arc<str>>,
    /// How many users each team has, if any.
    counts: BTreeMap<Arc<str>, usize>,
    retired: Vec<Retired>,
}

impl Users {
    pub fn is_empty(&self) -> bool {
        self.needs.is_empty()
    }

    pub fn need(&self, team: &str) -> bool {
        self.counts.contains_key(team)
    }

    pub fn add(&mut self, attempt: Attempt, team: &Arc<str>) {
        let earlier = (0..).take_while(|&it| self.needs.contains_key(&(attempt, it))).count();
        self.needs.insert((attempt, earlier), team.clone());
        *self.counts.entry(team.clone()).or_default() += 1;
    }

    /// Takes an ended attempt's team of this number, if it had so many.
    pub fn take_team(&mut self, attempt: Attempt, number: usize) -> Option<Arc<str>> {
        let team = self.needs.remove(&(attempt, number))?;
        let count = self.counts.get_mut(&team)?;
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&team);
        }
        Some(team)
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
        let users = self.needs.iter().filter(|(_, it)| ***it == *team).map(|(key, _)| key.0);
        self.retired.push(Retired { links, users: users.collect() });
    }
}
