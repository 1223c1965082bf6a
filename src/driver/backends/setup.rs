//! One link's back end, from the first proposal to a bound link. It answers the link core.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::transport::Proposal;
use super::{Attachment, Backends, LinkEnd};
use crate::backend::{Path, Pending};
use crate::error::error;
use crate::layout::Layout;
use crate::proto::link::HandshakeEvent;
use crate::wire::Terms;
use crate::{Backend, Error, Result, Side};

#[derive(Default)]
enum SetupStage {
    #[default]
    Nothing,
    Preparing(Pending<Proposal>),
    Prepared(Proposal),
    Attaching(Pending<Attachment>),
    Attached(Attachment),
    /// Only on gen.
    Proving(Attachment, Pending<()>),
    /// The mover has the back end.
    Bound,
}

#[derive(Default)]
pub struct Setup {
    stage: SetupStage,
    /// The last that was prepared.
    pub backend: Option<Backend>,
    /// The peer may have this rank's pool mapped, which must then not be freed.
    pub pins_pool: bool,
    path: Option<Box<dyn Path>>,
}

fn failed<T: 'static>(why: Error) -> Pending<T> {
    Box::pin(async { Err(why) })
}

impl Setup {
    pub fn is_bound(&self) -> bool {
        matches!(self.stage, SetupStage::Bound)
    }

    /// Whether [`poll`](Self::poll) has an answer to give, now or later.
    pub fn is_pending(&self) -> bool {
        matches!(
            self.stage,
            SetupStage::Preparing(_) | SetupStage::Attaching(_) | SetupStage::Proving(..)
        )
    }

    pub fn prepare(&mut self, backend: Backend, end: LinkEnd, backends: &mut Backends) {
        // Gen proposes again only if the last back end failed, so it has mapped nothing.
        *self = Self { backend: Some(backend), ..Self::default() };
        self.stage = SetupStage::Preparing(backends.prepare(backend, end));
    }

    pub fn attach(&mut self, theirs: Terms, source: Option<Arc<Layout>>, backends: &Backends) {
        self.stage = SetupStage::Attaching(match std::mem::take(&mut self.stage) {
            SetupStage::Prepared(ours) => backends.attach(ours, theirs, source),
            _ => failed(error!(Backend, "no back end was prepared")),
        });
    }

    pub fn prove(&mut self, side: Side, backends: &Backends) {
        let Some((path, backend)) = self.path.as_mut().zip(self.backend) else { return };
        let proof = path.prove(backends.resources.chores(backend));
        self.stage = match std::mem::take(&mut self.stage) {
            SetupStage::Attached(attachment) if side == Side::Gen => {
                SetupStage::Proving(attachment, proof)
            }
            stage => stage,
        };
    }

    /// The answer to the step that is under way, once there is one. Then the driver is woken.
    pub fn poll(&mut self, backends: &Backends) -> Option<HandshakeEvent> {
        let context = &mut Context::from_waker(&backends.resources.driver);
        fn ready<T>(step: &mut Pending<T>, context: &mut Context) -> Option<Result<T>> {
            let Poll::Ready(result) = step.as_mut().poll(context) else { return None };
            Some(result)
        }
        let (stage, event) = match &mut self.stage {
            SetupStage::Preparing(step) => match ready(step, context)? {
                Ok(ours) => {
                    let terms = ours.terms.clone();
                    (SetupStage::Prepared(ours), HandshakeEvent::Prepared(Ok(terms)))
                }
                Err(why) => (SetupStage::Nothing, HandshakeEvent::Prepared(Err(why))),
            },
            SetupStage::Attaching(step) => match ready(step, context)? {
                Ok(mut attachment) => {
                    let (path, terms) = attachment.unproven.take().unzip();
                    (self.path, self.pins_pool) = (path, attachment.pins_pool);
                    let attached = HandshakeEvent::Attached(Ok(attachment.is_streamed()));
                    (
                        SetupStage::Attached(attachment),
                        terms.map_or(attached, HandshakeEvent::Unproven),
                    )
                }
                Err(why) => (SetupStage::Nothing, HandshakeEvent::Attached(Err(why))),
            },
            SetupStage::Proving(attachment, step) => match ready(step, context)? {
                Ok(()) => {
                    let attachment = std::mem::replace(attachment, Attachment::IDLE);
                    (SetupStage::Attached(attachment), HandshakeEvent::Proved(Ok(())))
                }
                Err(why) => (SetupStage::Nothing, HandshakeEvent::Proved(Err(why))),
            },
            _ => return None,
        };
        self.stage = stage;
        Some(event)
    }

    /// Fails if a bound link's path has stalled. A proof that has stalled gives its own answer.
    pub fn tick(&mut self, peer_answers: bool) -> Result<()> {
        match (&self.stage, &mut self.path) {
            (SetupStage::Proving(..), Some(path)) => path.tick(peer_answers).or(Ok(())),
            (SetupStage::Bound, Some(path)) => path.tick(peer_answers),
            _ => Ok(()),
        }
    }

    /// Hands the back end over. A link with no routes has none.
    pub fn bind(&mut self) -> Attachment {
        match std::mem::replace(&mut self.stage, SetupStage::Bound) {
            SetupStage::Attached(attachment) => attachment,
            _ => Attachment::IDLE,
        }
    }
}
