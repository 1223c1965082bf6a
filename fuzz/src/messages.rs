//! Messages and frames. Their numbers are mostly small, so that they meet open requests.

use std::sync::Arc;

use kvferry::internals::backend::Label;
use kvferry::internals::proto::{
    Ask, Attempt, Decline, Offer, Part, Patience, RankId, Stance, Tables, TicketEpoch, ToCtx,
    ToGen, Vote, Want,
};
use kvferry::internals::wire::{Frame, Member, Purpose, Terms};
use kvferry::{Aux, Cause, Error, RequestId, Side, Ticket};

use crate::Dice;

impl Dice<'_> {
    pub fn id(&mut self) -> RequestId {
        self.wide(0..=2)
    }

    pub fn attempt(&mut self) -> Attempt {
        Attempt(self.wide(1..=4))
    }

    pub fn digest(&mut self) -> u64 {
        self.wide(0..=0)
    }

    /// Printable text, which the wire leaves as it is.
    pub fn text(&mut self) -> String {
        self.list(0..=3, |dice| char::from(dice.within(32..=126) as u8)).into_iter().collect()
    }

    pub fn error(&mut self) -> Error {
        Error::new(self.pick(Cause::ALL), self.text())
    }

    pub fn part(&mut self) -> Part {
        let part = |dice: &mut Self| Part {
            layers: dice.number(0..=2)..dice.number(1..=3),
            tokens: dice.number(0..=40),
        };
        self.maybe(part).unwrap_or(Part::ALL)
    }

    pub fn aux(&mut self) -> Option<Arc<Aux>> {
        self.rarely().then(|| {
            let mut aux = Aux::default();
            aux.first_tokens = self.list(0..=2, Self::any);
            aux.draft_tokens = self.list(0..=2, Self::any);
            aux.opaque = self.list(0..=2, Self::any);
            Arc::new(aux)
        })
    }

    fn issue(&mut self) -> Option<TicketEpoch> {
        self.maybe(|dice| TicketEpoch { instance: dice.wide(0..=0), stamp: dice.wide(0..=3) })
    }

    pub fn ticket(&mut self) -> Ticket {
        let epoch = self.issue().map(|it| format!("/{:x}.{}", it.instance, it.stamp));
        let text = format!("ctx:1/{}{}", self.id(), epoch.unwrap_or_default());
        text.parse().expect("this is a ticket's syntax")
    }

    fn rank_id(&mut self) -> RankId {
        RankId { instance: self.wide(0..=1), rank: self.number(0..=1), size: self.number(1..=2) }
    }

    fn loose_tables(&mut self) -> Tables {
        self.list(0..=2, |dice| dice.list(0..=2, |dice| dice.maybe(|it| it.number(0..=9))))
    }

    fn loose_want(&mut self) -> Want {
        let range = |dice: &mut Self| dice.number(0..=1)..dice.number(1..=2);
        let tokens = self.number(1..=1);
        Want { tokens, ranges: self.list(0..=1, |dice| dice.list(0..=2, range)) }
    }

    pub fn for_ctx(&mut self) -> ToCtx {
        let (id, attempt) = (self.id(), self.attempt());
        match self.within(0..=3) {
            0 => {
                let (epoch, rank_id, want) =
                    (self.issue(), self.rank_id(), self.loose_want().into());
                ToCtx::Ask(Ask { id, attempt, epoch, rank_id, want })
            }
            1 => ToCtx::Read { id, attempt, digest: self.digest() },
            2 => ToCtx::Withdraw { id, attempt, reason: self.error() },
            _ => {
                let (epoch, instance, reason) = (self.issue(), self.wide(0..=1), self.error());
                ToCtx::Decline(Decline { id, epoch, instance, reason })
            }
        }
    }

    pub fn for_gen(&mut self) -> ToGen {
        let attempt = self.attempt();
        match self.within(0..=2) {
            0 => {
                let tables = self.maybe(|dice| dice.loose_tables().into());
                ToGen::Offer(Offer { attempt, part: self.part(), tables, aux: self.aux() })
            }
            1 => ToGen::Sealed { attempt, digest: self.digest() },
            _ => ToGen::Revoke { attempt, reason: self.error() },
        }
    }

    pub fn vote(&mut self) -> Vote {
        let stance = match self.within(0..=2) {
            0 => Stance::Done,
            1 => Stance::Failed(self.error()),
            _ => Stance::Draining(self.error()),
        };
        let patience = self.pick(&[Patience::Waiting, Patience::Overdue, Patience::Spent]);
        let side = self.pick(&[Side::Ctx, Side::Gen]);
        Vote { side, id: self.id(), stance, echo: self.any(), patience }
    }

    fn terms(&mut self) -> Terms {
        let (connect_info, checksums) = (self.list(0..=9, Self::any), self.any());
        Terms { connect_info, checksums, preferred_chunk: self.any(), largest_chunk: self.any() }
    }

    fn any_layout(&mut self) -> Option<Arc<kvferry::Layout>> {
        let model = self.model();
        self.layout(&model).map(Arc::new)
    }

    pub fn frame(&mut self) -> Option<Frame> {
        Some(match self.within(0..=17) {
            0 => Frame::Hello {
                magic: if self.rarely() { self.any() } else { *b"KVFY" },
                oldest: self.number(1..=2) as u16,
                newest: self.number(1..=2) as u16,
                purpose: self.pick(&[Purpose::Link, Purpose::Team]),
                nonce: self.any(),
            },
            1 => Frame::Bye(self.error()),
            2 => Frame::Challenge { version: self.number(1..=2) as u16, nonce: self.any() },
            3 => Frame::Proof(self.any()),
            4 => Frame::Welcome(self.rank_id()),
            5 => Frame::Ping,
            6 => Frame::Pong,
            7 => Frame::Discover,
            8 => {
                let member = |dice: &mut Self| {
                    Some(Member { address: dice.text(), layout: dice.any_layout()? })
                };
                Frame::Directory(Arc::new(self.list(0..=2, member).into_iter().flatten().collect()))
            }
            9 => Frame::Bind {
                rank: self.number(0..=3),
                layout: self.any_layout()?,
                routes: self.list(0..=3, Self::head_route),
            },
            10 => Frame::Propose { backend: self.any(), terms: self.terms() },
            11 => Frame::Accept(self.terms()),
            12 => Frame::Reject(self.error()),
            13 => Frame::Commit { why: self.any() },
            14 => Frame::ToCtx(self.for_ctx()),
            15 => Frame::ToGen(self.for_gen()),
            16 => Frame::Chunk {
                label: Label { attempt: self.attempt(), index: self.wide(0..=9) },
                bytes: self.wide(0..=9),
            },
            _ => Frame::Gather(self.list(0..=3, |dice| dice.list(0..=3, Self::any))),
        })
    }
}
