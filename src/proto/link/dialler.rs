//! Gen's end of a link, from the greeting to a back end that both ends can use.

use std::collections::VecDeque;
use std::sync::Arc;

use super::listener::{NO_ROUTES, out_of_turn};
use super::teams::Detour;
use super::{Binding, HandshakeEvent, LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::error::{ensure, error};
use crate::limits::MAX_MODEL_BYTES;
use crate::proto::{Input, Link, RankId};
use crate::wire::{Frame, Member};
use crate::{Backend, Cause, Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Dialler {
    Greeting,
    /// Waits to hear who ctx is.
    Unwelcomed {
        model: Option<String>,
    },
    /// Waits for the directory.
    Discovering,
    /// Carries only declines: it has not been bound yet, or cannot be.
    Unbound,
    Negotiating(Box<Negotiation>),
    Bound(Link),
}

/// What a link's team needs to know of its progress.
pub(super) enum Milestone {
    Welcomed {
        rank_id: RankId,
        model: Option<String>,
    },
    Directory(Arc<Vec<Member>>),
    /// With the better back ends that failed for a reason that may pass.
    Bound {
        binding: Binding,
        better: Vec<Backend>,
    },
    /// A trial has found a back end that works.
    Passed,
    NoBackend(Error),
    /// Ctx asks for the link to be closed, if it is idle.
    Unwanted,
}

/// Gen's tries at its back ends, one after another (R35).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Negotiation {
    binding: Binding,
    /// The back end that is being tried, and then those that are left.
    candidates: VecDeque<Backend>,
    awaited: Awaited,
    /// Why each back end tried so far was passed over.
    refusals: Vec<String>,
    /// Whether a back end that could not be attached has been given its second try.
    retried: bool,
    /// Whether a back end was passed over only because it was busy.
    short: bool,
    /// Those that were busy or whose path failed, in order.
    failed: Vec<Backend>,
    /// It stops short of Commit.
    is_trial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Awaited {
    OwnTerms,
    CtxAnswer,
    Attachment,
    Proof,
}

impl Dialler {
    /// An error ends the link.
    pub fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        out: &mut LinkOutputs,
    ) -> Result<Option<Milestone>> {
        use HandshakeEvent::{Frame as Heard, Greeted};
        let (next, milestone) = match (&mut *self, event) {
            (Self::Bound(link), Heard(Frame::ToGen(message))) => {
                out.push_back(LinkOutput::Deliver(Input::FromCtx(*link, message)));
                return Ok(None);
            }
            (Self::Bound(_), Heard(Frame::Vacate)) => return Ok(Some(Milestone::Unwanted)),
            (Self::Greeting, Greeted { .. }) => (Self::Unwelcomed { model: None }, None),
            (Self::Unwelcomed { model: None }, Heard(Frame::Model(model))) => {
                let fits = model.len() <= MAX_MODEL_BYTES;
                ensure!(fits, Protocol, "a model's name of more than {MAX_MODEL_BYTES} bytes");
                (Self::Unwelcomed { model: Some(model) }, None)
            }
            (Self::Unwelcomed { model }, Heard(Frame::Welcome(rank_id))) => {
                (Self::Unbound, Some(Milestone::Welcomed { rank_id, model: model.take() }))
            }
            (Self::Discovering, Heard(Frame::Directory(members))) => {
                (Self::Unbound, Some(Milestone::Directory(members)))
            }
            (Self::Negotiating(negotiation), event) => match negotiation.handle(id, event, out)? {
                None => return Ok(None),
                Some(Ok(_)) if negotiation.is_trial => (Self::Unbound, Some(Milestone::Passed)),
                Some(Ok(link)) => (Self::Bound(link), Some(negotiation.commit(id, out))),
                Some(Err(error)) => (Self::Unbound, Some(Milestone::NoBackend(error))),
            },
            (_, event) => return Err(out_of_turn(event)),
        };
        *self = next;
        Ok(milestone)
    }

    /// Asks a rank that has just said Welcome for its team's directory.
    pub fn discover(id: LinkId, out: &mut LinkOutputs) -> Self {
        out.push_back(LinkOutput::Send(id, Frame::Discover));
        Self::Discovering
    }

    /// Says what this rank takes from the peer, and starts on the first back end.
    pub fn bind(id: LinkId, binding: Binding, config: &LinkConfig, out: &mut LinkOutputs) -> Self {
        Self::negotiate(id, binding, &config.backends, false, config, out)
    }

    /// As [`bind`](Self::bind), with only the back ends that an earlier link had to pass over.
    pub fn try_out(
        id: LinkId,
        detour: &Detour,
        config: &LinkConfig,
        out: &mut LinkOutputs,
    ) -> Self {
        Self::negotiate(id, detour.binding.clone(), &detour.better, true, config, out)
    }

    fn negotiate(
        id: LinkId,
        binding: Binding,
        backends: &[Backend],
        is_trial: bool,
        config: &LinkConfig,
        out: &mut LinkOutputs,
    ) -> Self {
        let (rank, layout) = (config.rank_id.rank, config.layout.clone());
        let bind = Frame::Bind { rank, layout, routes: binding.routes.clone() };
        out.push_back(LinkOutput::Send(id, bind));
        if binding.routes.is_empty() {
            out.push_back(LinkOutput::Open { link: id, binding, why: NO_ROUTES.into() });
            return Self::Bound(Link { id, streamed: true });
        }
        // A valid configuration names at least one, and so does a detour.
        out.push_back(LinkOutput::Prepare(id, backends[0]));
        Self::Negotiating(Box::new(Negotiation {
            binding,
            candidates: backends.iter().copied().collect(),
            awaited: Awaited::OwnTerms,
            refusals: Vec::new(),
            retried: false,
            short: false,
            failed: Vec::new(),
            is_trial,
        }))
    }
}

impl Negotiation {
    /// Returns the outcome, once there is one: the link to bind, or why no back end will do.
    fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        out: &mut LinkOutputs,
    ) -> Result<Option<Result<Link>>> {
        use HandshakeEvent::{Attached, Frame as Heard, Prepared, Proved, Unproven};
        let backend = self.candidates[0];
        if let Prepared(Err(why))
        | Heard(Frame::Reject(why))
        | Attached(Err(why))
        | Proved(Err(why)) = &event
        {
            self.short |= why.cause() == Cause::Busy;
            if matches!(why.cause(), Cause::Busy | Cause::Unreachable) {
                self.failed.push(backend);
            }
        }
        let (refusal, try_again) = match (self.awaited, event) {
            (Awaited::OwnTerms, Prepared(Ok(terms))) => {
                let propose = Frame::Propose { backend: backend.name().into(), terms };
                out.push_back(LinkOutput::Send(id, propose));
                self.awaited = Awaited::CtxAnswer;
                return Ok(None);
            }
            (Awaited::CtxAnswer, Heard(Frame::Accept(theirs))) => {
                let source = Some(self.binding.layout.clone());
                out.push_back(LinkOutput::Attach { link: id, theirs, source });
                self.awaited = Awaited::Attachment;
                return Ok(None);
            }
            (Awaited::Attachment, Attached(Ok(streamed))) => {
                return Ok(Some(Ok(Link { id, streamed })));
            }
            // No request is given a path that has not carried bytes (R43).
            (Awaited::Attachment, Unproven(_)) => {
                out.extend([LinkOutput::Prove(id), LinkOutput::Send(id, Frame::Prove)]);
                self.awaited = Awaited::Proof;
                return Ok(None);
            }
            (Awaited::Proof, Proved(Ok(()))) => return Ok(Some(Ok(Link { id, streamed: true }))),
            (Awaited::OwnTerms, Prepared(Err(why))) | (Awaited::Proof, Proved(Err(why))) => {
                (format!("{backend}: {}", why.detail()), false)
            }
            (Awaited::CtxAnswer, Heard(Frame::Reject(why))) => {
                (format!("{backend} on ctx: {}", why.detail()), false)
            }
            // Ctx may have died since it accepted. Then a second proposal gets no answer, and ctx
            // is reported as lost and not as incompatible.
            (Awaited::Attachment, Attached(Err(why))) => {
                (format!("{backend}: {}", why.detail()), !self.retried)
            }
            (_, event) => return Err(out_of_turn(event)),
        };
        self.candidates.retain(|&candidate| candidate != backend);
        if try_again {
            self.retried = true;
            self.candidates.push_back(backend);
        }
        if !self.refusals.contains(&refusal) {
            self.refusals.push(refusal);
        }
        let Some(&next) = self.candidates.front() else {
            let why = self.refusals.join("; ");
            return Ok(Some(Err(match (self.short, self.failed.is_empty()) {
                (true, _) => error!(Busy, "no back end can be set up now ({why})"),
                (false, false) => error!(Unreachable, "no back end's path works ({why})"),
                (false, true) => error!(Incompatible, "backends: the two sides share none ({why})"),
            })));
        };
        out.push_back(LinkOutput::Prepare(id, next));
        self.awaited = Awaited::OwnTerms;
        Ok(None)
    }

    fn commit(&self, id: LinkId, out: &mut LinkOutputs) -> Milestone {
        let why = match &self.refusals[..] {
            [] => "gen's first choice".into(),
            refusals => refusals.join("; "),
        };
        out.push_back(LinkOutput::Send(id, Frame::Commit { why: why.clone() }));
        out.push_back(LinkOutput::Open { link: id, binding: self.binding.clone(), why });
        // One that worked at its second try is no worse than those that were tried in between.
        let better = self.failed.iter().copied().take_while(|&it| it != self.candidates[0]);
        Milestone::Bound { binding: self.binding.clone(), better: better.collect() }
    }
}
