//! When gen closes a team's links because nothing needs them (R40).
//!
//! A request is counted from its Locate until its last frame has been put out. So one that races with
//! a close either keeps the links open, or finds none and dials.

use std::cmp::Reverse;
use std::sync::Arc;

use super::Teams;
use crate::error::error;
use crate::proto::Attempt;
use crate::proto::link::connections::Connections;
use crate::proto::link::{LinkId, LinkOutput, LinkOutputs};
use crate::wire::Frame;

impl Teams {
    fn is_idle(&self, team: &str) -> bool {
        !self.users.need(team) && self.searches.get(team).is_some_and(|it| it.is_settled())
    }

    fn close_idle(
        &mut self,
        team: &Arc<str>,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        self.give_up(team, &error!(ShutDown, "the team was idle"), connections, out);
    }

    pub fn ended(
        &mut self,
        attempt: Attempt,
        failed: bool,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        self.users.leave_retired(attempt, connections, out);
        for number in 0.. {
            let Some((team, is_needed)) = self.users.take_team(attempt, number) else { break };
            if failed && let Some(search) = self.searches.get_mut(&team) {
                search.note_decline(&self.config);
            }
            if !is_needed {
                self.announce_if_idle(&team, out);
            }
        }
    }

    pub fn expire(&mut self, connections: &mut Connections, out: &mut LinkOutputs) {
        let mut expired = Vec::new();
        for (team, search) in &mut self.searches {
            if search.version() == Some(1) {
                search.parked = search.parked.saturating_sub(1);
            }
            let idle = search.is_settled() && !self.users.need(team);
            if idle && self.config.expires(&mut search.idle) {
                expired.push(team.clone());
            }
        }
        expired.iter().for_each(|team| self.close_idle(team, connections, out));
    }

    /// Closes the team that has been idle longest. Says whether there was one.
    pub fn close_idlest(&mut self, connections: &mut Connections, out: &mut LinkOutputs) -> bool {
        let idle = self.searches.iter().filter(|(team, _)| self.is_idle(team));
        let idlest = idle.min_by_key(|(_, it)| (Reverse(it.idle), it.links.first().copied()));
        let idlest = idlest.map(|(team, _)| team.clone());
        idlest.map(|team| self.close_idle(&team, connections, out)).is_some()
    }

    /// Answers ctx's Vacate. A retired link has no team, and closes with its last user.
    pub(super) fn vacate(
        &mut self,
        link: LinkId,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let team = self.dials.get(&link).map(|dial| dial.team.clone());
        if let Some(team) = team.as_ref().filter(|team| self.is_idle(team)) {
            return self.close_idle(team, connections, out);
        }
        out.push_back(LinkOutput::Send(link, Frame::InUse));
        let search = team.and_then(|team| self.searches.get_mut(&team));
        if let Some(search) = search.filter(|search| !search.kept.contains(&link)) {
            search.kept.push(link);
        }
    }

    /// Lets the ranks that were told InUse ask again.
    pub(super) fn announce_if_idle(&mut self, team: &str, out: &mut LinkOutputs) {
        if self.is_idle(team)
            && let Some(search) = self.searches.get_mut(team)
        {
            out.extend(search.kept.drain(..).map(|link| LinkOutput::Send(link, Frame::Unused)));
        }
    }
}
