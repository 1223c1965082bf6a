//! Proves that bytes cross a link's path, and then watches that they still do (R43, R44).

use std::sync::Arc;
use std::task::Poll;

use super::end::WorkerOrder;
use super::lanes::Lanes;
use super::mailbox::Mailbox;
use super::samples::Sample;
use super::worker::Worker;
use crate::backend::{Chores, Path, Pending};
use crate::error::error;
use crate::{Result, Side};

/// After this many ticks in a row without a sign, the last was at most a peer timeout ago.
const PATIENCE: u32 = 3;

pub struct UcxPath {
    worker: Arc<Worker>,
    mailbox: Arc<Mailbox>,
    side: Side,
    lanes: String,
    /// Within a host, a path stalls only if the peer does.
    is_watched: bool,
    /// Until the proof begins.
    sample: Option<Arc<Sample>>,
    /// Ticks in a row in which nothing came, and in which receives ran and none ended.
    silent: u32,
    stuck: u32,
}

impl UcxPath {
    pub(super) fn new(
        worker: Arc<Worker>,
        mailbox: Arc<Mailbox>,
        lanes: &Lanes,
        side: Side,
        sample: Sample,
    ) -> Self {
        let (is_watched, lanes, sample) = (lanes.use_network(), lanes.to_string(), sample.into());
        Self { worker, mailbox, side, lanes, is_watched, sample: Some(sample), silent: 0, stuck: 0 }
    }

    fn submit(&self, order: WorkerOrder) {
        // SAFETY: these orders own their memory.
        unsafe { self.worker.submit(&self.mailbox, order) };
    }
}

impl Path for UcxPath {
    fn prove(&mut self, chores: &Chores) -> Pending<()> {
        let Some(sample) = self.sample.take() else {
            return Box::pin(async { Err(error!(Protocol, "a path is proved once")) });
        };
        if self.side == Side::Ctx {
            self.submit(WorkerOrder::SendSample(sample));
            return Box::pin(async { Ok(()) });
        }
        self.submit(WorkerOrder::AwaitSample(sample.clone()));
        let (mailbox, chores, lanes) = (self.mailbox.clone(), chores.clone(), self.lanes.clone());
        let landed = std::future::poll_fn(move |context| {
            let mut mail = mailbox.open();
            mail.prover = Some(context.waker().clone());
            mail.proof.clone().map_or(Poll::Pending, Poll::Ready)
        });
        Box::pin(async move {
            let lost = |why: crate::Error| {
                error!(Unreachable, "test bytes did not arrive over {lanes}: {}", why.detail())
            };
            landed.await.map_err(lost)?;
            chores.ask(move || sample.check()).await
        })
    }

    fn tick(&mut self, peer_answers: bool) -> Result<()> {
        let mut mail = self.mailbox.open();
        let is_proving = self.side == Side::Gen && mail.proof.is_none();
        if !(self.is_watched || is_proving) {
            return Ok(());
        }
        let heard = std::mem::take(&mut mail.heard) && !is_proving;
        let moved = std::mem::take(&mut mail.received) || mail.receiving == 0;
        drop(mail);
        // A peer that is silent everywhere is the heartbeat's business (R44).
        let step = u32::from(peer_answers);
        self.silent = if heard { 0 } else { self.silent + step };
        self.stuck = if moved { 0 } else { self.stuck + step };
        let lanes = &self.lanes;
        // These two may begin just before a tick, which then does not count.
        if self.silent >= PATIENCE + u32::from(is_proving) || self.stuck > PATIENCE {
            let why = error!(PeerLost, "nothing crosses {lanes}, though the peer answers");
            self.mailbox.settle_proof(Err(why.clone()));
            return Err(why);
        }
        if self.is_watched {
            self.submit(WorkerOrder::Ping);
        }
        Ok(())
    }
}
