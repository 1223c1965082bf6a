//! Draws what each request will be, and what will go wrong with it.

use std::time::Duration;

use fastrand::Rng;
use kvferry::RequestId;

use super::content::MAX_TOKENS;
use super::fleet::INSTANCES;
use super::talk::{Fault, Job, Mishap, ReceiveStyle, SendStyle, Serial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workflow {
    /// Ctx sends, and its ticket goes to gen.
    CtxFirst,
    /// Ctx issues a ticket, and sends once it has heard gen ask.
    GenFirst,
    /// Both start at once, with a ticket made from the address and an id that is never reused.
    Racing,
    /// Gen alone, with the ticket of a send that has ended. It must not complete.
    Replay,
}

#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub workflow: Workflow,
    pub send: Job<SendStyle>,
    pub receive: Job<ReceiveStyle>,
    pub fault: Option<Fault>,
}

pub fn weighted<T: Copy>(rng: &mut Rng, choices: &[(u32, T)]) -> T {
    let mut left = rng.u32(..choices.iter().map(|choice| choice.0).sum::<u32>());
    let passes = |choice: &&(u32, T)| left.checked_sub(choice.0).map(|it| left = it).is_none();
    choices.iter().find(passes).expect("the draw is below the sum").1
}

impl Script {
    /// A plain request with no fault.
    pub fn plain(serial: Serial, tokens: u32, timeout: Duration) -> Self {
        let (id, cached, mishap) = (0, 0, None);
        Self {
            workflow: Workflow::CtxFirst,
            send: Job { serial, id, tokens, cached, timeout, style: SendStyle::Whole, mishap },
            receive: Job {
                serial,
                id,
                tokens,
                cached,
                timeout,
                style: ReceiveStyle::Polled,
                mishap,
            },
            fault: None,
        }
    }

    pub fn draw(rng: &mut Rng, serial: Serial, pair: [usize; 2], timeout: Duration) -> Self {
        use {ReceiveStyle as R, SendStyle as S, Workflow as W};
        let faulty = rng.u32(..100) < 15;
        // A fault in a large request is the likeliest to strike in mid-transfer.
        let large = if faulty { 12 } else { 1 };
        let most = weighted(rng, &[(85, 48), (14, 320), (large, MAX_TOKENS)]);
        let mut script = Self::plain(serial, rng.u32(1..=most), timeout);
        let Self { workflow, send, receive, .. } = &mut script;
        receive.cached = if rng.u32(..5) == 0 { rng.u32(..receive.tokens) } else { 0 };
        *workflow = weighted(rng, &[(6, W::CtxFirst), (2, W::GenFirst), (1, W::Racing)]);
        send.style =
            weighted(rng, &[(7, S::Whole), (1, S::Gated), (1, S::ByLayer), (1, S::ByToken)]);
        // These hold up their whole instance, so they are few and follow their sends.
        let blocking = u32::from(*workflow == W::CtxFirst && send.style == S::Whole && !faulty);
        let styles = [
            (80, R::Polled),
            (8, R::Gated),
            (2, R::Watched),
            (blocking, R::Sync),
            (blocking, R::Awaited),
        ];
        receive.style = weighted(rng, &styles);
        if faulty {
            script.add_fault(rng, pair);
        }
        script
    }

    fn add_fault(&mut self, rng: &mut Rng, pair: [usize; 2]) {
        let faults = [
            (6, Fault::Cancel),
            (6, Fault::DroppedHandle),
            (4, Fault::ShortDeadline),
            (2, Fault::LateRank),
            (1, Fault::FailedReadiness),
            (1, Fault::Decline),
            (1, Fault::Reject),
            (2, Fault::StaleTicket),
        ];
        let fault = *self.fault.insert(weighted(rng, &faults));
        let side = rng.usize(..2);
        let (timeout, mishap) = match side {
            0 => (&mut self.send.timeout, &mut self.send.mishap),
            _ => (&mut self.receive.timeout, &mut self.receive.mishap),
        };
        if fault == Fault::ShortDeadline || (fault == Fault::LateRank && rng.bool()) {
            *timeout = Duration::from_micros(50 << rng.u32(..10));
        }
        match fault {
            Fault::ShortDeadline | Fault::Decline => {}
            Fault::Reject => self.workflow = Workflow::GenFirst,
            Fault::StaleTicket => self.workflow = Workflow::Replay,
            _ => {
                let (rank, steps) = (rng.u32(..INSTANCES[pair[side]].size()), rng.u64(..4));
                *mishap = Some(Mishap { fault, rank, steps });
            }
        }
    }

    pub fn set_id(&mut self, id: RequestId) {
        (self.send.id, self.receive.id) = (id, id);
    }
}
