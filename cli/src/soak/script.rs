//! Draws what each request will be, and what will go wrong with it.

use std::time::Duration;

use fastrand::Rng;

use super::content::{Content, MAX_TOKENS};
use super::fleet::{Fleet, Timing};
use super::instance::Instance;
use super::talk::{Fault, Mishap, ReceiveStyle, SendStyle, Serial, Submission};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workflow {
    /// Ctx sends, and its ticket goes to gen.
    CtxFirst,
    /// Ctx issues a ticket, and sends once it has heard gen ask.
    GenFirst,
    /// Both start at once, with a ticket made from the address and an id that is never reused.
    Racing,
    /// The same, with a ticket that names ctx's instance too, as a scheduler makes it.
    Scheduled,
    /// Gen alone, with the ticket of a send that has ended. It must not complete.
    Replay,
    /// Gen alone, as one more receiver of this request's send.
    Fork(Serial),
    /// Gen alone, in place of a receiver of this request's send that has failed.
    Retry(Serial),
}

/// Gen holds the ticket before it receives, declines or lets go.
#[derive(Clone, Copy, Debug)]
pub struct Holding {
    /// The one rank that holds, or else all do.
    pub rank: Option<u32>,
    pub length: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub workflow: Workflow,
    pub send: Submission<SendStyle>,
    pub receive: Submission<ReceiveStyle>,
    pub fault: Option<Fault>,
    /// How many receivers the send waits for, if it outlives its receives.
    pub receivers: Option<u32>,
    /// The receive has an id of its own.
    pub chooses_id: bool,
    pub holding: Option<Holding>,
    /// Every gen rank declines twice. Without the fault of that name, it does so while it receives.
    pub repeats_decline: bool,
    /// It is a surge's send, or one of its receives.
    pub in_surge: bool,
}

pub fn weighted<T: Copy>(rng: &mut Rng, choices: &[(u32, T)]) -> T {
    let mut left = rng.u32(..choices.iter().map(|choice| choice.0).sum::<u32>());
    let passes = |choice: &&(u32, T)| left.checked_sub(choice.0).map(|it| left = it).is_none();
    choices.iter().find(passes).expect("the draw is below the sum").1
}

fn mishap(rng: &mut Rng, fault: Fault, instance: &Instance) -> Option<Mishap> {
    Some(Mishap { fault, rank: rng.u32(..instance.spec.size()), steps: rng.u64(..4) })
}

impl Script {
    /// A plain request with no fault. Its ids are chosen when it starts.
    pub fn plain(serial: Serial, tokens: u32, timeout: Duration) -> Self {
        let (id, content, owned, mishap) = (0, Content::new(serial, tokens), false, None);
        let (style, ends_lull) = (ReceiveStyle::Polled, false);
        Self {
            workflow: Workflow::CtxFirst,
            send: Submission {
                serial,
                id,
                content,
                timeout,
                style: SendStyle::Whole,
                owned,
                ends_lull,
                mishap,
            },
            receive: Submission { serial, id, content, timeout, style, owned, ends_lull, mishap },
            fault: None,
            receivers: None,
            chooses_id: false,
            holding: None,
            repeats_decline: false,
            in_surge: false,
        }
    }

    /// A send of the largest size, with so many receivers on one gen.
    pub fn surge(serial: Serial, receivers: u32, timeout: Duration) -> Self {
        let script = Self::plain(serial, MAX_TOKENS, timeout);
        Self { fault: Some(Fault::Surge), receivers: Some(receivers), in_surge: true, ..script }
    }

    /// Another receive of this script's send.
    pub fn follower(&self, rng: &mut Rng, serial: Serial, workflow: Workflow) -> Self {
        // With deadlines this far apart, some end in mid-queue on fast and slow machines.
        let hurried = Duration::from_millis(50).mul_f32(32_f32.powf(rng.f32()));
        let timeout = if self.in_surge { hurried } else { self.receive.timeout };
        let mut script = Self::plain(serial, 0, timeout);
        script.receive.content = self.send.content;
        Self { workflow, chooses_id: true, in_surge: self.in_surge, ..script }
    }

    pub fn draw(rng: &mut Rng, serial: Serial, pair: [&Instance; 2], fleet: &Fleet) -> Self {
        use {ReceiveStyle as R, SendStyle as S, Workflow as W};
        let faulty = rng.u32(..100) < 15;
        // A fault in a large request is the likeliest to strike in mid-transfer.
        let large = if faulty { 12 } else { 1 };
        let (tiny, timing) = (if fleet.tiny { 3000 } else { 0 }, fleet.timing);
        let most = weighted(rng, &[(tiny, 4), (85, 48), (14, 320), (large, MAX_TOKENS)]);
        let mut script = Self::plain(serial, rng.u32(1..=most), timing.deadline);
        let Self { workflow, send, receive, chooses_id, .. } = &mut script;
        let wanted = &mut receive.content;
        if wanted.tokens > 1 && rng.u32(..10) == 0 {
            (wanted.tokens, wanted.is_prefix) = (rng.u32(1..wanted.tokens), true);
        }
        wanted.cached = if rng.u32(..5) == 0 { rng.u32(..wanted.tokens) } else { 0 };
        [send.owned, receive.owned, *chooses_id] = [(); 3].map(|()| rng.u32(..4) == 0);
        let workflows = [(6, W::CtxFirst), (2, W::GenFirst), (1, W::Racing), (1, W::Scheduled)];
        *workflow = weighted(rng, &workflows);
        let styles =
            [(7, S::Whole), (1, S::Gated), (1, S::ByLayer), (1, S::ByToken), (1, S::Growing)];
        send.style = weighted(rng, &styles);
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
        if pair.iter().any(|it| it.is_release) {
            script.keep_to_first_release();
        } else if !faulty && matches!(script.workflow, W::CtxFirst | W::Scheduled) {
            match rng.u32(..100) {
                0..4 => script.add_hold(rng, pair[1], timing),
                4..7 => script.receivers = Some(rng.u32(2..4)),
                7..10 => script.add_failed_receiver(rng, pair[1]),
                // An independent rank's decline does not wait for the other ranks' receives.
                10..13 => script.repeats_decline = !pair[1].independent,
                _ => {}
            }
        }
        script
    }

    /// Leaves out what the first release cannot do.
    fn keep_to_first_release(&mut self) {
        if self.receive.content.is_prefix {
            self.receive.content = self.send.content;
        }
        if self.workflow == Workflow::Scheduled {
            self.workflow = Workflow::Racing;
        }
        if self.send.style == SendStyle::Growing {
            self.send.style = SendStyle::ByToken;
        }
        (self.chooses_id, self.repeats_decline) = (false, false);
    }

    fn add_fault(&mut self, rng: &mut Rng, pair: [&Instance; 2]) {
        let faults = [
            (6, Fault::Cancel),
            (6, Fault::DroppedHandle),
            (4, Fault::ShortDeadline),
            (2, Fault::LateRank),
            (1, Fault::FailedReadiness),
            (2, Fault::Decline),
            (1, Fault::Reject),
            (2, Fault::StaleTicket),
        ];
        let fault = *self.fault.insert(weighted(rng, &faults));
        let side = rng.usize(..2);
        let (timeout, slot) = match side {
            0 => (&mut self.send.timeout, &mut self.send.mishap),
            _ => (&mut self.receive.timeout, &mut self.receive.mishap),
        };
        if fault == Fault::ShortDeadline || (fault == Fault::LateRank && rng.bool()) {
            *timeout = Duration::from_micros(50 << rng.u32(..10));
        }
        match fault {
            Fault::ShortDeadline => {}
            Fault::Decline => self.repeats_decline = rng.bool(),
            Fault::Reject => self.workflow = Workflow::GenFirst,
            Fault::StaleTicket => self.workflow = Workflow::Replay,
            _ => *slot = mishap(rng, fault, pair[side]),
        }
    }

    /// Half of the holds outlast the send's deadline.
    fn add_hold(&mut self, rng: &mut Rng, holder: &Instance, timing: Timing) {
        self.send.timeout = timing.peer_timeout;
        let rank = rng.bool().then(|| rng.u32(..holder.spec.size()));
        self.holding = Some(Holding { rank, length: self.send.timeout.mul_f32(2.0 * rng.f32()) });
        self.receivers = rng.bool().then_some(1);
        let endings = [(3, None), (1, Some(Fault::ReleasedHold)), (1, Some(Fault::Decline))];
        self.fault = weighted(rng, &endings);
        // A blocking receive needs its send under way, which a hold can be ahead of.
        self.receive.style = ReceiveStyle::Polled;
    }

    fn add_failed_receiver(&mut self, rng: &mut Rng, receiver: &Instance) {
        let faults = [(2, Fault::FailedReadiness), (1, Fault::Cancel), (1, Fault::DroppedHandle)];
        let fault = *self.fault.insert(weighted(rng, &faults));
        self.receive.mishap = mishap(rng, fault, receiver);
        self.receive.style = ReceiveStyle::Polled;
        self.receivers = Some(rng.u32(1..3));
    }

    /// The most tokens that it takes up on either side.
    pub fn tokens(&self) -> u32 {
        self.send.content.tokens.max(self.receive.content.tokens)
    }

    pub fn has_send(&self) -> bool {
        !matches!(self.workflow, Workflow::Replay | Workflow::Fork(_) | Workflow::Retry(_))
    }

    /// The request that has this one's send.
    pub fn sender(&self) -> Serial {
        match self.workflow {
            Workflow::Fork(serial) | Workflow::Retry(serial) => serial,
            _ => self.send.serial,
        }
    }
}
