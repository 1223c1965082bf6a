//! When gen tries again a back end that a link had to pass over (R45).
//!
//! A *trial* is a further connection that sets such a back end up and then closes without Commit,
//! so no request waits for it. Once all of a team's have succeeded, its links are retired.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Teams;
use crate::Backend;
use crate::error::error;
use crate::proto::link::connections::Connections;
use crate::proto::link::dialler::Milestone;
use crate::proto::link::{Binding, LinkId, LinkOutputs, TICKS_PER_TIMEOUT};

/// The pause before a trial starts at one peer timeout, and doubles this many times.
const DOUBLINGS: u32 = 5;

/// A link that is on a worse back end than it might be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Detour {
    pub peer: SocketAddr,
    pub binding: Binding,
    pub better: Vec<Backend>,
}

/// One team's detours.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Detours {
    /// Those whose trial has yet to succeed. They go one at a time.
    untried: VecDeque<Detour>,
    /// The connection of the first one's trial.
    trial: Option<LinkId>,
    failures: u32,
    /// The ticks since the last failure.
    waited: u32,
}

impl Teams {
    pub(super) fn note_detour(&mut self, team: &Arc<str>, detour: Detour) {
        self.detours.entry(team.clone()).or_default().untried.push_back(detour);
    }

    /// Starts the trials that are due, and retires the teams that have passed theirs.
    pub fn try_again(&mut self, connections: &mut Connections, out: &mut LinkOutputs) {
        let mut healed = Vec::new();
        for (team, detours) in self.detours.iter_mut().filter(|(_, it)| it.trial.is_none()) {
            let pause = TICKS_PER_TIMEOUT << detours.failures;
            detours.waited = pause.min(detours.waited + 1);
            let search = self.searches.get(team).filter(|it| it.version().is_some());
            match (search, detours.untried.front()) {
                (Some(search), None) if search.is_settled() => healed.push(team.clone()),
                (Some(_), Some(detour)) if detours.waited == pause && connections.has_room() => {
                    detours.trial = Some(connections.dial(detour.peer, out));
                }
                _ => {}
            }
        }
        let error = error!(ShutDown, "a better back end works again");
        healed.iter().for_each(|team| self.give_up(team, &error, connections, out));
    }

    fn tried_by(&mut self, link: LinkId) -> Option<&mut Detours> {
        self.detours.values_mut().find(|detours| detours.trial == Some(link))
    }

    /// Does nothing for a link that is no trial.
    pub(super) fn advance_trial(
        &mut self,
        link: LinkId,
        milestone: &Milestone,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        let Some(detours) = self.tried_by(link) else { return };
        match (milestone, detours.untried.front()) {
            (Milestone::Welcomed { .. }, Some(detour)) => {
                return connections.try_out(link, detour, out);
            }
            (Milestone::Passed, _) => (_, detours.trial) = (detours.untried.pop_front(), None),
            _ => self.fail_trial(link),
        }
        connections.close_unneeded(link, out);
    }

    /// Likewise.
    pub(super) fn fail_trial(&mut self, link: LinkId) {
        if let Some(detours) = self.tried_by(link) {
            (detours.trial, detours.waited) = (None, 0);
            detours.failures = DOUBLINGS.min(detours.failures + 1);
        }
    }

    pub(super) fn forget_detours(
        &mut self,
        team: &str,
        connections: &mut Connections,
        out: &mut LinkOutputs,
    ) {
        if let Some(link) = self.detours.remove(team).and_then(|detours| detours.trial) {
            connections.close_unneeded(link, out);
        }
    }
}
