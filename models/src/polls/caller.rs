//! The caller of a rank, which checks everything that it is told.

use std::sync::Arc;

use kvferry::internals::proto::{Call, Collective, Input, Reported, Stage, Submission};
use kvferry::{RequestId, Side, Ticket};

use super::rank::{Act, Findings, Index, Rank};
use super::requests::{Quarantine, Request};
use super::{
    Allow, Case, DROP_CANCELS, ID_KEPT, Line, Model, NOTHING_LEFT, ONE_RELEASE, REPORTED_ONCE,
    Spec, TOGETHER, TRUE_INTERESTS, WHEN_QUIET,
};

impl Rank {
    fn handle_of(&self, id: RequestId) -> Option<Index> {
        self.requests.iter().position(|request| request.spec.id == id && request.has_handle)
    }

    /// Whether the caller waits on the handle of an open request.
    pub fn is_blocked_on_a_handle(&self, model: &Model) -> bool {
        let Some(Line::Wait(id)) = self.next_line(model) else { return false };
        self.handle_of(id).is_some_and(|index| !self.requests[index].has_ended())
    }

    pub fn caller_acts(&self, model: &Model, acts: &mut Vec<Act>) {
        if let Some(call) = &self.call {
            let over = [false, true].into_iter().find(|&it| self.endpoint.is_over(call, it));
            acts.extend(over.map(|expired| Act::Return { expired }));
            acts.extend(model.allows(Allow::Leaving).then_some(Act::Leave));
        } else if model.allows(Allow::AnyCalls) {
            for Request { spec, .. } in &self.requests {
                acts.extend([1, usize::MAX].map(|wanted| Act::Poll(spec.side, wanted)));
            }
        }
        let goes_on = self.next_line(model).is_some() && !self.is_blocked_on_a_handle(model);
        acts.extend(goes_on.then_some(Act::Next));
        for (index, request) in self.requests.iter().enumerate() {
            let possible = [
                (Allow::AnyCalls, request.has_handle, Act::AskHandle(index)),
                (Allow::Drops, request.has_handle, Act::DropHandle(index)),
                (Allow::LostReports, request.receipt.is_some(), Act::HandBack(index)),
            ];
            let allowed = possible.into_iter().filter(|&(it, can, _)| can && model.allows(it));
            acts.extend(allowed.map(|(.., act)| act));
        }
    }

    pub fn run_line(&mut self, model: &Model) {
        let line = self.next_line(model).expect("the script goes on");
        self.line += 1;
        match line {
            Line::Submit(spec) => self.submit(spec, model.allows(Allow::Independent)),
            Line::Reject(id) => {
                self.interests.remove(&id);
                self.step(Input::Reject(id));
            }
            Line::Wait(id) => self.handle_of(id).into_iter().for_each(|it| self.ask_handle(it)),
            Line::Watch(id) => {
                if let Some(index) = self.handle_of(id) {
                    self.endpoint.watch(self.requests[index].attempt);
                }
            }
            Line::Poll(side, wanted) => self.begin_poll(side, wanted),
            Line::Prepare(ids) => self.begin(Collective::Prepare(ids.into())),
        }
    }

    fn submit(&mut self, spec: Spec, independent: bool) {
        let Spec { side, id, detached, busy } = spec;
        let submission = match side {
            Side::Ctx => Submission::send(id, 0, Arc::default()),
            Side::Gen => {
                let ticket = Ticket::new("ctx:1", id);
                let receive = Submission::receive(ticket, Arc::default(), Arc::default());
                Submission { awaits: busy, ..receive }
            }
        };
        let earlier = || self.requests.iter().filter(|it| (it.spec.side, it.spec.id) == (side, id));
        let reserved = earlier().any(|it| it.spec.detached && it.has_ended() && !it.reported);
        let used = earlier().any(|it| !it.has_ended() || (independent && side == Side::Ctx));
        let missed = self.endpoint.core().history().was_missed(side, id);
        let refusable = reserved || used || missed || self.has_stopped();
        let mut outputs = Vec::new();
        let opened = self.endpoint.submit(submission, self.requests.len(), detached, &mut outputs);
        self.findings.require(opened.is_ok() || refusable, ID_KEPT, "a free id is refused");
        self.findings.require(opened.is_err() || !refusable, ID_KEPT, "an id is taken twice");
        self.findings.reach(Case::IdReserved, reserved);
        self.requests.extend(opened.map(|attempt| Request::new(spec, attempt)));
        self.observe(outputs);
    }

    pub fn drop_handle(&mut self, index: Index) {
        let (Request { spec, attempt, .. }, mut outputs) = (&self.requests[index], Vec::new());
        let before = self.endpoint.core().stage(*attempt);
        self.endpoint.drop_handle(*attempt, &mut outputs);
        let after = self.endpoint.core().stage(*attempt);
        if spec.detached {
            self.findings.require(after == before, DROP_CANCELS, "a detached request is cancelled");
        } else {
            let failed = after.is_none_or(|stage| stage >= Stage::Draining);
            self.findings.require(failed, DROP_CANCELS, "an abandoned request goes on");
        }
        self.requests[index].has_handle = false;
        self.observe(outputs);
    }

    /// Takes an attached request's final state, or looks at a detached one's.
    pub fn ask_handle(&mut self, index: Index) {
        let (request, mut outputs) = (&mut self.requests[index], Vec::new());
        let completed = if request.spec.detached {
            let ripe = request.is_ripe();
            // Its handle has seen it end, so no poll needs to wait for a round to report it.
            request.due |= request.has_ended();
            self.endpoint.show(request.attempt, &mut outputs).map(|(reported, reports)| {
                self.findings.require(reports || !ripe, REPORTED_ONCE, "a handle does not report");
                if reports {
                    self.note_report(index, &reported);
                }
                reported.result.is_ok()
            })
        } else {
            let taken = self.endpoint.take(request.attempt, &mut outputs);
            taken.map(|(result, lease)| {
                self.requests[index].has_handle = false;
                match lease {
                    Some(lease) => self.note_return(lease),
                    None => self.note_quarantine(index),
                }
                result.is_ok()
            })
        };
        let right = completed == self.requests[index].completed;
        self.findings.require(right, REPORTED_ONCE, "a handle gives another state");
        self.observe(outputs);
    }

    pub fn hand_back(&mut self, index: Index) {
        let request = &mut self.requests[index];
        (request.reported, request.forgotten) = (false, false);
        self.endpoint.report_again(request.receipt.take().expect("it has been reported"));
    }

    fn note_report(&mut self, index: Index, reported: &Reported) {
        let (request, findings) = (&mut self.requests[index], &mut self.findings);
        let Spec { side, id, detached, .. } = request.spec;
        let told = (reported.side, reported.id, Some(reported.result.is_ok()));
        findings.require(told == (side, id, request.completed), REPORTED_ONCE, "a report is false");
        findings.require(request.is_owed(), REPORTED_ONCE, "a report is repeated or unwanted");
        let safe = request.is_quiet() || (reported.quarantined && !detached);
        findings.require(safe, WHEN_QUIET, "blocks in use are reported as free");
        findings.reach(Case::ReportedAgain, detached && request.returned);
        request.reported = true;
        request.receipt = (detached && !request.returned).then(|| reported.clone());
        if reported.quarantined {
            self.note_quarantine(index);
        }
    }

    fn note_quarantine(&mut self, index: Index) {
        let request = &mut self.requests[index];
        if request.quarantine == Quarantine::Untold {
            request.quarantine = Quarantine::Told;
            self.findings.require(!request.is_quiet(), ONE_RELEASE, "quiet blocks are withheld");
        }
    }

    pub fn begin_poll(&mut self, side: Side, wanted: usize) {
        self.begin(Collective::Poll { side, wanted });
    }

    fn begin(&mut self, collective: Collective) {
        let call = self.endpoint.begin(collective);
        self.unended.push_back(call.clone());
        self.call = Some(call);
    }

    pub fn leave(&mut self) {
        let call = self.call.take().expect("the caller is in a call");
        if !self.votes() {
            self.unended.clear();
        }
        self.answer = None;
        self.endpoint.leave(call);
    }

    /// A poll has ended, so its report is to have what has ended by now.
    pub fn note_poll_end(&mut self, side: Side) {
        let requests = self.requests.iter_mut().filter(|request| request.spec.side == side);
        requests.for_each(|request| request.due |= request.has_ended());
    }

    pub fn end_call(&mut self) {
        let call = self.call.take().expect("the caller is in a call");
        let ends_here = self.unended.contains(&call);
        if ends_here {
            self.findings.require(!self.votes(), TOGETHER, "a call returns before its last round");
            self.findings.reach(Case::EndedByAStop, call.number.is_some());
            self.unended.clear();
        }
        match call.collective.clone() {
            Collective::Poll { side, .. } => {
                if ends_here {
                    self.note_poll_end(side);
                }
                self.end_poll(call, side);
            }
            Collective::Prepare(ids) => {
                let own = (!self.has_stopped()).then(|| self.interests_in(&ids));
                let right = self.endpoint.end_prepare(call).ok() == self.answer.take().or(own);
                self.findings.require(right, TRUE_INTERESTS, "a prepare gives a wrong answer");
            }
        }
    }

    fn end_poll(&mut self, call: Call, side: Side) {
        let mut outputs = Vec::new();
        let report = self.endpoint.end_poll(call, &mut outputs);
        for reported in &report.ended {
            let index = self.index_of(reported.attempt).expect("only requests are reported");
            self.note_report(index, reported);
            let in_time = self.requests[index].due && reported.side == side;
            self.findings.require(in_time, TOGETHER, "a poll reports what ended after it");
        }
        self.observe(outputs);
        let awaits_release = |it: &Request| it.quarantine == Quarantine::Told && it.returned;
        for id in report.released {
            let mut named =
                self.requests.iter_mut().filter(|it| (it.spec.side, it.spec.id) == (side, id));
            let freed = named.find(|it| awaits_release(it));
            self.findings.require(freed.is_some(), ONE_RELEASE, "a release is early or unwanted");
            self.findings.reach(Case::Released, true);
            freed.into_iter().for_each(|request| request.quarantine = Quarantine::Released);
        }
        for request in self.requests.iter().filter(|request| request.spec.side == side) {
            let findings = &mut self.findings;
            let omitted = request.due && request.is_ripe();
            findings.require(!omitted, REPORTED_ONCE, "a poll omits a request");
            findings.require(!awaits_release(request), ONE_RELEASE, "a poll omits a release");
            let kept = request.spec.detached && request.reported && !request.returned;
            findings.require(!kept, WHEN_QUIET, "a request is reported without its blocks");
            findings.reach(Case::KeptBack, request.due && request.is_owed());
            findings.reach(Case::EndedAfterThePoll, !request.due && request.is_ripe());
        }
    }

    /// For a rank at rest: one last poll of each side tells the caller all that it is owed, and
    /// nothing is left once its handles are gone.
    pub fn audit(mut self) -> Findings {
        let cases = std::mem::take(&mut self.findings.cases);
        // A wait may begin after its request has ended.
        self.requests.iter().for_each(|request| self.endpoint.watch(request.attempt));
        // A rank that has stopped polls without its team.
        self.stop();
        // A caller may also go away without those polls.
        let mut unreported = Vec::from_iter(self.endpoint.clone().take_unreported_leases());
        unreported.sort_unstable();
        let lent = (0..self.requests.len()).filter(|&index| !self.requests[index].returned);
        self.findings.require(lent.eq(unreported), NOTHING_LEFT, "an unreported lease is lost");
        for side in [Side::Ctx, Side::Gen] {
            self.begin_poll(side, 0);
            self.end_call();
        }
        for index in 0..self.requests.len() {
            if self.requests[index].has_handle {
                self.drop_handle(index);
            }
            let Request { returned, forgotten, .. } = self.requests[index];
            self.findings.require(returned, NOTHING_LEFT, "a lease never comes back");
            self.findings.require(forgotten, NOTHING_LEFT, "a request is never forgotten");
        }
        self.findings.require(self.endpoint.rows() == 0, NOTHING_LEFT, "an entry is never removed");
        Findings { cases, ..self.findings }
    }
}
