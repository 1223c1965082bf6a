//! What happens to a rank's requests, as its driver and its peers tell the endpoint.

use std::sync::Arc;

use kvferry::internals::proto::{
    Ask, Attempt, Decline, Finished, Flow, Input, Interest, Link, Offer, Part, RankId, Reported,
    Seal, Stage, Timer, ToCtx, ToGen,
};
use kvferry::{Cause, Error, RequestId, Side};

use super::rank::{Act, Index, Rank};
use super::{Allow, Case, Line, Model, NOTHING_LEFT, REPORTED_ONCE, Spec, WHEN_QUIET};

const LINK: Link = Link { id: 0, streamed: true };
const PEER: RankId = RankId { instance: 1, rank: 0, size: 1 };

/// The most readiness events that a send is given.
const MARKS: u8 = 2;

/// What the caller has heard of an attached request's quarantine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Quarantine {
    #[default]
    Untold,
    Told,
    Released,
}

/// The truth about one request, kept apart from the endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub spec: Spec,
    pub attempt: Attempt,
    pub has_handle: bool,
    /// Readiness events that have not fired.
    events: u8,
    marks_left: u8,
    copying: bool,
    /// Whether it completed, once it has ended.
    pub completed: Option<bool>,
    /// A poll has ended since it did.
    pub due: bool,
    pub reported: bool,
    pub quarantine: Quarantine,
    /// Its lease is the caller's or the pool's again.
    pub returned: bool,
    pub forgotten: bool,
    /// A detached request's first report, until the caller hands it back.
    pub receipt: Option<Reported>,
}

impl Request {
    pub fn new(spec: Spec, attempt: Attempt) -> Self {
        Self {
            spec,
            attempt,
            has_handle: true,
            events: (spec.busy && spec.side == Side::Gen).into(),
            marks_left: if spec.busy && spec.side == Side::Ctx { MARKS } else { 0 },
            copying: false,
            completed: None,
            due: false,
            reported: false,
            quarantine: Quarantine::Untold,
            returned: false,
            forgotten: false,
            receipt: None,
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.events == 0 && !self.copying
    }

    pub fn has_ended(&self) -> bool {
        self.completed.is_some()
    }

    /// Whether the caller is still to be told of its final state.
    pub fn is_owed(&self) -> bool {
        (self.spec.detached || self.has_handle) && !self.reported
    }

    /// Whether a poll that ended now would have to report it.
    pub fn is_ripe(&self) -> bool {
        self.has_ended() && self.is_owed() && (self.is_quiet() || !self.spec.detached)
    }

    /// Gen's attempt. A send's peer takes the id for it.
    fn label(&self) -> Attempt {
        if self.spec.side == Side::Ctx { Attempt(self.spec.id) } else { self.attempt }
    }
}

fn injected() -> Error {
    Error::new(Cause::Cancelled, "injected")
}

fn ask(id: RequestId) -> ToCtx {
    let (attempt, want, receive) = (Attempt(id), Arc::default(), id.into());
    let (epoch, prefix, version_1) = Default::default();
    ToCtx::Ask(Ask { id, attempt, epoch, rank_id: PEER, want, receive, prefix, version_1 })
}

impl Rank {
    pub fn request_acts(&self, model: &Model, acts: &mut Vec<Act>) {
        let core = self.endpoint.core();
        for (index, request) in self.requests.iter().enumerate() {
            let stage = core.stage(request.attempt);
            let can_start =
                matches!(stage, Some(Stage::Gated | Stage::Offering)) && request.is_quiet();
            let can_mark = request.marks_left > 0 && request.has_handle && !request.returned;
            let possible = [
                (can_mark, Act::Mark(index)),
                (request.events > 0, Act::Fire(index)),
                (can_start, Act::Complete(index)),
                (stage.is_some() && model.allows(Allow::Failures), Act::Fail(index)),
                (can_start && request.spec.busy, Act::FailUnderCopy(index)),
                (request.copying, Act::EndCopy(index)),
                (stage == Some(Stage::Draining), Act::DrainTimeout(index)),
                (stage.is_some() && model.allows(Allow::Deadlines), Act::Deadline(index)),
            ];
            acts.extend(possible.into_iter().filter_map(|(can, act)| can.then_some(act)));
        }
        // Gen speaks of an id only until the rank's prepare for it has returned.
        let script = model.scripts[core.rank_id().rank as usize];
        let unfinished = &script[self.line.saturating_sub(self.call.is_some().into())..];
        for line in unfinished.iter().filter(|_| !self.has_stopped()) {
            let Line::Prepare(ids) = *line else { continue };
            for &id in ids {
                let next: &[Interest] = match self.interests.get(&id) {
                    None => &[Interest::Asked, Interest::Withdrawn],
                    Some(Interest::Asked) => &[Interest::Withdrawn],
                    Some(_) => &[],
                };
                acts.extend(next.iter().map(|&interest| Act::Hear(id, interest)));
            }
        }
    }

    pub fn hear(&mut self, id: RequestId, interest: Interest) {
        let (reason, instance, receive) = (injected(), PEER.instance, id.into());
        let message = match (self.interests.insert(id, interest), interest) {
            (_, Interest::Asked) => ask(id),
            (Some(_), _) => ToCtx::Withdraw { id, attempt: Attempt(id), reason },
            (None, _) => ToCtx::Decline(Decline {
                id,
                epoch: None,
                instance,
                reason,
                receive,
                rank: Some(0),
            }),
        };
        self.step(Input::FromGen(LINK, message));
    }

    pub fn mark(&mut self, index: Index) {
        let request = &mut self.requests[index];
        self.findings.reach(Case::LateEvent, request.has_ended() && request.is_quiet());
        request.marks_left -= 1;
        request.events += 1;
        self.step(Input::Await(self.requests[index].attempt));
    }

    pub fn fire(&mut self, index: Index) {
        self.requests[index].events -= 1;
        self.step(Input::Fired(self.requests[index].attempt));
    }

    /// Takes a request to the point where its one copy runs.
    fn start_copy(&mut self, index: Index, part: Part) {
        self.requests[index].copying = true;
        let Request { spec, attempt, .. } = self.requests[index];
        if spec.side == Side::Ctx {
            self.step(Input::Ready { attempt, part, aux: None });
            self.step(Input::FromGen(LINK, ask(spec.id)));
        } else {
            self.step(Input::Writable(attempt));
            self.step(Input::Located { attempt, team: vec![LINK].into() });
            self.step(Input::FromCtx(LINK, ToGen::Offer(Offer::new(attempt, part))));
        }
    }

    pub fn end_copy(&mut self, index: Index) {
        let request = &mut self.requests[index];
        request.copying = false;
        let flow = Flow { attempt: request.attempt, link: LINK, label: request.label() };
        self.step(Input::Ended { flow, index: 0, result: Ok(0) });
    }

    pub fn complete(&mut self, index: Index) {
        self.requests[index].marks_left = 0;
        self.start_copy(index, Part::ALL);
        self.end_copy(index);
        let (Spec { side, id, .. }, attempt) =
            (self.requests[index].spec, self.requests[index].label());
        self.step(match side {
            Side::Ctx => Input::FromGen(LINK, ToCtx::Read { id, attempt, digest: 0 }),
            Side::Gen => Input::FromCtx(LINK, ToGen::Sealed { attempt, seal: Seal::default() }),
        });
    }

    pub fn fail(&mut self, index: Index) {
        self.step(Input::Fail { attempt: self.requests[index].attempt, error: injected() });
    }

    pub fn fail_under_copy(&mut self, index: Index) {
        self.start_copy(index, Part { layers: 0..1, tokens: 1 });
        self.fail(index);
    }

    pub fn give_up_draining(&mut self, index: Index) {
        self.step(Input::Expired(Timer::Drain(self.requests[index].attempt)));
    }

    pub fn pass_deadline(&mut self, index: Index) {
        self.step(Input::Expired(Timer::Deadline(self.requests[index].attempt)));
    }

    /// A rejection has an attempt too, and no request here.
    pub fn index_of(&self, attempt: Attempt) -> Option<Index> {
        self.requests.iter().position(|request| request.attempt == attempt)
    }

    pub fn note_ending(&mut self, finished: &Finished<Index>) {
        let Some(index) = self.index_of(finished.attempt) else { return };
        let earlier = self.requests[index].completed.replace(finished.result.is_ok());
        self.findings.require(earlier.is_none(), REPORTED_ONCE, "a request has ended twice");
    }

    pub fn note_return(&mut self, lease: Index) {
        let (request, findings) = (&mut self.requests[lease], &mut self.findings);
        findings.require(request.is_quiet(), WHEN_QUIET, "a lease is back with its blocks in use");
        findings.require(!request.is_owed(), WHEN_QUIET, "a lease is back before its report");
        findings.require(!request.returned, NOTHING_LEFT, "a lease has come back twice");
        request.returned = true;
    }

    pub fn note_forgotten(&mut self, attempt: Attempt) {
        let index = self.index_of(attempt).expect("only submitted requests have a record");
        let request = &mut self.requests[index];
        request.forgotten = true;
        let unwanted = request.has_ended() && !request.has_handle && !request.is_owed();
        self.findings.require(unwanted, REPORTED_ONCE, "a request is forgotten too soon");
    }
}
