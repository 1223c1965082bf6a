//! Ctx's end of a link, from the greeting to a back end that gen has committed to.

use super::{Binding, HandshakeEvent, LinkConfig, LinkId, LinkOutput, LinkOutputs};
use crate::error::{ensure, error, printable};
use crate::layout::HeadRoute;
use crate::proto::{Input, Link, ToCtx};
use crate::wire::{Frame, Terms};
use crate::{Error, Result};

/// Each proposal may cost ctx a UCX worker. This leaves room for back ends of later releases.
const MAX_PROPOSALS: u8 = 8;

/// What [`LinkStatus::why`](crate::LinkStatus::why) says of a link with no head routes.
pub(super) const NO_ROUTES: &str = "the two ranks share no bytes";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Listener {
    /// Waits for the greeting, and then for room.
    Greeting,
    /// Waits for Bind. Gen may ask for the directory once.
    Unbound {
        discovered: bool,
    },
    Negotiating {
        binding: Binding,
        proposals: u8,
        answer: Answer,
    },
    Bound(Link),
}

/// How far the answer to gen's last proposal has come.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Answer {
    /// There has been no proposal, or the last was rejected.
    Nothing,
    Preparing {
        theirs: Terms,
    },
    Attaching {
        ours: Terms,
    },
    /// Gen may ask for test bytes, or propose another.
    Unproven,
    /// Gen may commit to it, or propose another.
    Accepted {
        streamed: bool,
    },
}

impl Listener {
    /// Says who this rank is to a caller that has proved the secret.
    pub fn welcome(id: LinkId, version: u16, config: &LinkConfig, out: &mut LinkOutputs) -> Self {
        let model = config.model.clone().filter(|_| version >= 2).map(Frame::Model);
        let frames = model.into_iter().chain([Frame::Welcome(config.rank_id)]);
        out.extend(frames.map(|frame| LinkOutput::Send(id, frame)));
        Self::Unbound { discovered: false }
    }

    /// An error ends the link.
    pub fn handle(
        &mut self,
        id: LinkId,
        event: HandshakeEvent,
        config: &LinkConfig,
        out: &mut LinkOutputs,
    ) -> Result<()> {
        use HandshakeEvent::Frame as Heard;
        let mut send = |frame| out.push_back(LinkOutput::Send(id, frame));
        match (&mut *self, event) {
            (Self::Bound(link), Heard(Frame::ToCtx(message))) => {
                out.push_back(LinkOutput::Deliver(Input::FromGen(*link, message)));
            }
            // A gen that can use no back end must still be able to free ctx's blocks (R36). The
            // request core knows a decline's link by its id alone, so `streamed` is not used.
            (
                Self::Unbound { .. } | Self::Negotiating { .. },
                Heard(Frame::ToCtx(decline @ ToCtx::Decline(_))),
            ) => {
                let link = Link { id, streamed: true };
                out.push_back(LinkOutput::Deliver(Input::FromGen(link, decline)));
            }
            (Self::Unbound { discovered: discovered @ false }, Heard(Frame::Discover)) => {
                *discovered = true;
                send(Frame::Directory(config.members.clone()));
            }
            (Self::Unbound { .. }, Heard(Frame::Bind { rank, layout, routes })) => {
                // With no byte wanted twice, an ask costs no more than its send's size.
                let ascend =
                    |a: &HeadRoute, b: &HeadRoute| (a.dst, a.heads.end) <= (b.dst, b.heads.start);
                let ascending = routes.is_sorted_by(ascend);
                ensure!(ascending, Protocol, "routes overlap or are out of order");
                let binding = Binding { rank, layout, routes };
                *self = if binding.routes.is_empty() {
                    Self::open(Link { id, streamed: true }, binding, NO_ROUTES.into(), out)
                } else {
                    Self::Negotiating { binding, proposals: 0, answer: Answer::Nothing }
                };
            }
            (
                Self::Negotiating { binding, answer: Answer::Accepted { streamed }, .. },
                Heard(Frame::Commit { why }),
            ) => {
                let link = Link { id, streamed: *streamed };
                *self = Self::open(link, binding.clone(), printable(&why), out);
            }
            (Self::Negotiating { proposals, answer, .. }, event) => {
                *proposals += u8::from(matches!(event, Heard(Frame::Propose { .. })));
                ensure!(*proposals <= MAX_PROPOSALS, Protocol, "too many proposals");
                *answer = answer.next(id, event, out)?;
            }
            (_, event) => return Err(out_of_turn(event)),
        }
        Ok(())
    }

    fn open(link: Link, binding: Binding, why: String, out: &mut LinkOutputs) -> Self {
        out.push_back(LinkOutput::Open { link: link.id, binding, why });
        Self::Bound(link)
    }
}

impl Answer {
    fn next(&self, id: LinkId, event: HandshakeEvent, out: &mut LinkOutputs) -> Result<Self> {
        use HandshakeEvent::{Attached, Frame as Heard, Prepared, Unproven};
        let reject = |why| (LinkOutput::Send(id, Frame::Reject(why)), Self::Nothing);
        let (output, next) = match (self, event) {
            (
                Self::Nothing | Self::Unproven | Self::Accepted { .. },
                Heard(Frame::Propose { backend, terms }),
            ) => match backend.parse() {
                Ok(known) => (LinkOutput::Prepare(id, known), Self::Preparing { theirs: terms }),
                Err(unknown) => reject(unknown),
            },
            (Self::Preparing { theirs }, Prepared(Ok(ours))) => {
                let attach = LinkOutput::Attach { link: id, theirs: theirs.clone(), source: None };
                (attach, Self::Attaching { ours })
            }
            (Self::Attaching { ours }, Attached(Ok(streamed))) => {
                (LinkOutput::Send(id, Frame::Accept(ours.clone())), Self::Accepted { streamed })
            }
            (Self::Attaching { .. }, Unproven(ours)) => {
                (LinkOutput::Send(id, Frame::Accept(ours)), Self::Unproven)
            }
            (Self::Unproven, Heard(Frame::Prove)) => {
                (LinkOutput::Prove(id), Self::Accepted { streamed: true })
            }
            (Self::Preparing { .. }, Prepared(Err(why)))
            | (Self::Attaching { .. }, Attached(Err(why))) => reject(why),
            (_, event) => return Err(out_of_turn(event)),
        };
        out.push_back(output);
        Ok(next)
    }
}

/// The error for an event that has no place in a link's present stage. A Bye gives its own.
pub(super) fn out_of_turn(event: HandshakeEvent) -> Error {
    match event {
        HandshakeEvent::Frame(frame) => frame.out_of_turn("the link's next step"),
        _ => error!(Backend, "the driver gave an answer that the link had not asked for"),
    }
}
