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
    teams: BTreeMap<Attempt, Arc<str>>,
    by_team: BTreeMap<Arc<str>, BTreeSet<Attempt>>,
    retired: Vec<Retired>,
}

impl Users {
    pub fn is_empty(&self) -> bool {
        self.teams.is_empty()
    }

    pub fn need(&self, team: &str) -> bool {
        self.by_team.contains_key(team)
    }

    pub fn add(&mut self, attempt: Attempt, team: &Arc<str>) {
        self.teams.insert(attempt, team.clone());
        self.by_team.entry(team.clone()).or_default().insert(attempt);
    }

    /// Returns the team that the attempt needed, if it came that far.
    pub fn remove(
        &mut self,
        attempt: Attempt,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) -> Option<Arc<str>> {
        let team = self.teams.remove(&attempt)?;
        let others = self.by_team.get_mut(&team)?;
        others.remove(&attempt);
        if others.is_empty() {
            self.by_team.remove(&team);
        }
        let was_last = |it: &mut Retired| it.users.remove(&attempt) && it.users.is_empty();
        let spent = self.retired.extract_if(.., was_last).flat_map(|it| it.links);
        spent.for_each(|link| connections.close_unneeded(link, out));
        Some(team)
    }

    /// Keeps a team's links open until its present users have ended (R39).
    pub fn retire(&mut self, team: &str, links: Vec<LinkId>) {
        let users = self.by_team.get(team).cloned();
        self.retired.extend(users.map(|users| Retired { links, users }));
    }
}
