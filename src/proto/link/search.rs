//! One search for a ctx team: how far it has come, and who waits for it.

use super::connections::Connections;
use super::{LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::proto::{Attempt, CtxTeam, Decline, Input, RankId, ToCtx};
use crate::wire::Frame;
use crate::{Error, Result};

/// Something that needs a team's links.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Waiter {
    Locate(Attempt),
    Decline(Decline),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Waiters {
    pub attempts: Vec<Attempt>,
    pub declines: Vec<Decline>,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.attempts.is_empty() && self.declines.is_empty()
    }

    pub fn fail_attempts(&mut self, error: &Error, out: &mut LinkOutputs) {
        let fail = |attempt| LinkOutput::Deliver(Input::Fail { attempt, error: error.clone() });
        out.extend(self.attempts.drain(..).map(fail));
    }

    pub fn send_declines(&mut self, links: &[Option<LinkId>], out: &mut LinkOutputs) {
        for decline in self.declines.drain(..) {
            let frame = Frame::ToCtx(ToCtx::Decline(decline));
            out.extend(links.iter().flatten().map(|&link| LinkOutput::Send(link, frame.clone())));
        }
    }
}

/// One search for a team, and then the links that it found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Search {
    /// Who answered at the ticket's address.
    pub first: Option<RankId>,
    /// Each rank's link, once that rank has said who it is. Empty until the directory has come.
    pub links: Vec<Option<LinkId>>,
    /// The bound links, or why nothing can be received from this team.
    pub outcome: Option<Result<CtxTeam>>,
    /// Those who were waiting when the search began. They share its failure.
    pub early: Waiters,
    /// Those who came later. The network may have healed by then, so if this search fails they get
    /// another (R38).
    pub late: Waiters,
    /// The ticks for which nothing has needed the team.
    pub idle: u64,
    /// The ticks for which a ctx of version 1 may still keep a decline from these links. A retry
    /// over other links would not replace that decline, and would fail by it.
    pub parked: u64,
    /// The links whose ctx has been told InUse, and is owed Unused.
    pub kept: Vec<LinkId>,
}

impl Search {
    pub fn has_waiters(&self) -> bool {
        !(self.early.is_empty() && self.late.is_empty())
    }

    /// The team's wire version, once its links are bound.
    pub fn version(&self) -> Option<u16> {
        Some(self.outcome.as_ref()?.as_ref().ok()?.version)
    }

    /// Notes that ctx may park a decline or a withdrawal of this rank's.
    pub fn note_decline(&mut self, config: &LinkConfig) {
        if self.version() < Some(2) {
            self.parked = config.parking_ticks + 1;
        }
    }

    /// Whether closing the links could harm no request, provided that they have no users.
    pub fn is_settled(&self) -> bool {
        !self.has_waiters() && (self.parked == 0 || self.version() != Some(1))
    }

    /// The first reason counts.
    pub fn mark_unusable(&mut self, error: Error) {
        self.outcome.get_or_insert(Err(error));
    }

    /// Answers the waiters, if the search has come far enough.
    pub fn serve(&mut self, config: &LinkConfig, connections: &Connections, out: &mut LinkOutputs) {
        // Even a failure waits for every rank's Welcome, so that its decline can reach them all.
        let Some(first) = self.first.filter(|_| !self.links.is_empty()) else { return };
        if self.links.contains(&None) {
            return;
        }
        if self.outcome.is_none() {
            let bound: Option<Vec<_>> =
                self.links.iter().flatten().map(|&id| connections.bound(id)).collect();
            self.outcome = bound.map(|bound| {
                let version = bound.iter().map(|it| it.1).fold(u16::MAX, u16::min);
                let links = bound.into_iter().map(|it| it.0).collect();
                Ok(CtxTeam { instance: first.instance, version, links })
            });
        }
        if !(self.early.declines.is_empty() && self.late.declines.is_empty()) {
            self.note_decline(config);
        }
        // Declines go first, so that none overtakes the ask of a later receive (R37).
        self.early.send_declines(&self.links, out);
        self.late.send_declines(&self.links, out);
        for waiters in [&mut self.early, &mut self.late] {
            match &self.outcome {
                Some(Ok(team)) => out.extend(waiters.attempts.drain(..).map(|attempt| {
                    LinkOutput::Deliver(Input::Located { attempt, team: team.clone() })
                })),
                Some(Err(error)) => waiters.fail_attempts(error, out),
                None => {}
            }
        }
    }
}
