//! Gen's end of a link, from the greeting to a back end that both ends can use.

use std::collections::VecDeque;
use std::sync::Arc;

use super::listener::{NO_ROUTES, out_of_turn};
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
    Bound,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Awaited {
    OwnTerms,
    CtxAnswer,
    Attachment,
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
                Some(Ok(link)) => (Self::Bound(link), Some(Milestone::Bound)),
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
        let (rank, layout) = (config.rank_id.rank, config.layout.clone());
        let bind = Frame::Bind { rank, layout, routes: binding.routes.clone() };
        out.push_back(LinkOutput::Send(id, bind));
        if binding.routes.is_empty() {
            out.push_back(LinkOutput::Open { link: id, binding, why: NO_ROUTES.into() });
            return Self::Bound(Link { id, streamed: true });
        }
        // A valid configuration names at least one.
        out.push_back(LinkOutput::Prepare(id, config.backends[0]));
        Self::Negotiating(Box::new(Negotiation {
            binding,
            candidates: config.backends.iter().copied().collect(),
            awaited: Awaited::OwnTerms,
            refusals: Vec::new(),
            retried: false,
            short: false,
        }))
    }
}

impl Negotiation {
    /// Returns the outcome, once there is one: the bound link, or why no back end will do.
    fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        out: &mut LinkOutputs,
    ) -> Result<Option<Result<Link>>> {
        use HandshakeEvent::{Attached, Frame as Heard, Prepared};
        let backend = self.candidates[0];
        if let Prepared(Err(why)) | Heard(Frame::Reject(why)) | Attached(Err(why)) = &event {
            self.short |= why.cause() == Cause::Busy;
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
                self.commit(id, out);
                return Ok(Some(Ok(Link { id, streamed })));
            }
            (Awaited::OwnTerms, Prepared(Err(why))) => {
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
            return Ok(Some(Err(match self.short {
                true => error!(Busy, "no back end can be set up now ({why})"),
                false => error!(Incompatible, "backends: the two sides share none ({why})"),
            })));
        };
        out.push_back(LinkOutput::Prepare(id, next));
        self.awaited = Awaited::OwnTerms;
        Ok(None)
    }

    fn commit(&self, id: LinkId, out: &mut LinkOutputs) {
        let why = match &self.refusals[..] {
            [] => "gen's first choice".into(),
            refusals => refusals.join("; "),
        };
        out.push_back(LinkOutput::Send(id, Frame::Commit { why: why.clone() }));
        out.push_back(LinkOutput::Open { link: id, binding: self.binding.clone(), why });
    }
}
