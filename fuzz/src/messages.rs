//! Messages and frames. Their numbers are mostly small, so that they meet open requests.

use std::sync::Arc;

use kvferry::internals::backend::Label;
use kvferry::internals::proto::{
    Ask, Attempt, Content, Decline, Entry, Intent, Interest, Offer, Part, Patience, RankId,
    ReceiveName, Seal, SendName, Stance, TableUpdate, Tables, TicketEpoch, ToCtx, ToGen, Vote,
    Want,
};
use kvferry::internals::wire::{self, Frame, Member, Purpose, Terms};
use kvferry::limits::MAX_FRAME_BYTES;
use kvferry::{Aux, Cause, Error, RequestId, Side, Ticket};

use crate::Dice;

/// The length that most asks name.
pub const SEND_TOKENS: u32 = 2;

/// What the other end reads when a frame is sent in this wire version, if it can be sent.
pub fn carry(version: u16, frame: &Frame) -> kvferry::Result<Frame> {
    let mut stream = Vec::new();
    wire::append_frame_in(version, frame, &mut stream)?;
    let split = wire::split_frame_in(version, &stream, MAX_FRAME_BYTES);
    Ok(split.expect("what was encoded decodes").expect("the frame is whole").0)
}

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

    fn epoch(&mut self) -> Option<TicketEpoch> {
        self.maybe(|dice| TicketEpoch {
            instance: dice.wide(0..=0),
            stamp: dice.pick(&[0, 1, 2, 3, TicketEpoch::UNSTAMPED]),
        })
    }

    pub fn ticket(&mut self) -> Ticket {
        let epoch = self.epoch().map(|it| format!("/{:x}.{}", it.instance, it.stamp));
        let id = self.id();
        let second = self.maybe(|_| format!(",ctx:2/{id}")).unwrap_or_default();
        let text = format!("ctx:1/{id}{}{second}", epoch.unwrap_or_default());
        text.parse().expect("this is a ticket's syntax")
    }

    pub fn rank_id(&mut self) -> RankId {
        RankId { instance: self.wide(0..=2), rank: self.number(0..=1), size: self.number(1..=2) }
    }

    fn loose_tables(&mut self) -> Tables {
        self.list(0..=2, |dice| dice.list(0..=2, |dice| dice.maybe(|it| it.number(0..=9))))
    }

    fn loose_want(&mut self) -> Want {
        let range = |dice: &mut Self| dice.number(0..=1)..dice.number(1..=2);
        let tokens = self.pick(&[SEND_TOKENS, SEND_TOKENS, 1, 3]);
        let tokens = self.spoil(tokens);
        Want { tokens, ranges: self.list(0..=1, |dice| dice.list(0..=2, range)) }
    }

    fn receive_name(&mut self) -> ReceiveName {
        ReceiveName { id: self.id(), retry: self.number(0..=1) }
    }

    pub fn ask(&mut self) -> Ask {
        Ask {
            id: self.id(),
            attempt: self.attempt(),
            epoch: self.epoch(),
            rank_id: self.rank_id(),
            want: self.loose_want().into(),
            receive: self.receive_name(),
            prefix: self.any(),
            version_1: false,
        }
    }

    pub fn decline(&mut self) -> Decline {
        Decline {
            id: self.id(),
            epoch: self.epoch(),
            instance: self.wide(0..=2),
            reason: self.maybe(Self::error).unwrap_or_else(|| Error::new(Cause::Declined, "")),
            receive: self.receive_name(),
            rank: self.maybe(|dice| dice.number(0..=1)),
        }
    }

    pub fn for_ctx(&mut self) -> ToCtx {
        match self.within(0..=6) {
            0 => ToCtx::Ask(self.ask()),
            1 => ToCtx::Read { id: self.id(), attempt: self.attempt(), digest: self.digest() },
            2 => ToCtx::Withdraw { id: self.id(), attempt: self.attempt(), reason: self.error() },
            3 => ToCtx::Decline(self.decline()),
            4 => ToCtx::Confirm { id: self.id(), attempt: self.attempt() },
            5 => ToCtx::Hold { id: self.id(), attempt: self.attempt(), epoch: self.epoch() },
            _ => ToCtx::Release { id: self.id(), attempt: self.attempt() },
        }
    }

    pub fn offer(&mut self) -> Offer {
        let update = |dice: &mut Self| TableUpdate {
            group: dice.number(0..=1),
            first: dice.number(0..=2),
            blocks: dice.list(0..=2, |dice| dice.maybe(|it| it.number(0..=9))),
        };
        Offer {
            attempt: self.attempt(),
            part: self.part(),
            tables: self.maybe(|dice| dice.loose_tables().into()),
            aux: self.aux(),
            updates: self.list(0..=2, update),
            send_tokens: self.maybe(|dice| dice.number(0..=3)),
        }
    }

    pub fn seal(&mut self) -> Seal {
        Seal { digest: self.digest(), send: self.wide(0..=1), confirm: self.any() }
    }

    pub fn for_gen(&mut self) -> ToGen {
        match self.within(0..=2) {
            0 => ToGen::Offer(self.offer()),
            1 => ToGen::Sealed { attempt: self.attempt(), seal: self.seal() },
            _ => ToGen::Revoke { attempt: self.attempt(), reason: self.error() },
        }
    }

    fn content(&mut self) -> Content {
        let source = self.maybe(|dice| SendName {
            instance: dice.wide(0..=0),
            id: dice.id(),
            attempt: dice.wide(0..=1),
        });
        Content { tokens: self.spoil(SEND_TOKENS), source }
    }

    pub fn entry(&mut self) -> Entry {
        let interests = [Interest::Pending, Interest::Asked, Interest::Withdrawn];
        let intent = match self.within(0..=2) {
            0 => Intent::Vote,
            1 => Intent::Poll {
                side: self.pick(&[Side::Ctx, Side::Gen]),
                remaining: self.wide(0..=2),
                expired: self.any(),
            },
            _ => Intent::Prepare {
                interests: self.list(0..=2, |dice| (dice.id(), dice.pick(&interests))),
                expired: self.any(),
            },
        };
        Entry {
            intent,
            eager: self.any(),
            at_rest: self.any(),
            ballot: self.list(0..=3, Self::vote),
        }
    }

    pub fn vote(&mut self) -> Vote {
        let stance = match self.within(0..=2) {
            0 => Stance::Done(self.content()),
            1 => Stance::Failed(self.error()),
            _ => Stance::Draining(self.error()),
        };
        let patience = self.pick(&[Patience::Waiting, Patience::Overdue, Patience::Spent]);
        let side = self.pick(&[Side::Ctx, Side::Gen]);
        Vote { side, id: self.id(), stance, echo: self.any(), patience }
    }

    pub fn terms(&mut self) -> Terms {
        // Random bytes would seldom get a `tcp` link bound.
        let connect_info = if self.any() {
            let wish = self.any::<bool>().then(|| self.number(1..=4));
            wire::encode(&(wish, self.any::<bool>(), self.wide(0..=9))).unwrap()
        } else {
            self.list(0..=9, Self::any)
        };
        let checksums = self.any();
        Terms { connect_info, checksums, preferred_chunk: self.any(), largest_chunk: self.any() }
    }

    fn any_layout(&mut self) -> Option<Arc<kvferry::Layout>> {
        let model = self.model();
        self.layout(&model).map(Arc::new)
    }

    pub fn frame(&mut self) -> Option<Frame> {
        Some(match self.within(0..=21) {
            0 => Frame::Hello {
                magic: if self.rarely() { self.any() } else { *b"KVFY" },
                oldest: self.number(1..=2) as u16,
                newest: self.number(1..=2) as u16,
                purpose: self.pick(&[Purpose::Link, Purpose::Team, Purpose::Data]),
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
            17 => Frame::Gather(self.list(0..=3, |dice| dice.list(0..=3, Self::any))),
            18 => Frame::Model(self.text()),
            19 => Frame::SlicedChunk {
                label: Label { attempt: self.attempt(), index: self.wide(0..=9) },
                bytes: self.wide(0..=9),
            },
            20 if self.any() => Frame::Join { token: self.any(), index: self.number(0..=3) },
            20 => Frame::Joined(self.any()),
            _ => {
                let deadline = Frame::Deadline { attempt: self.attempt(), millis: self.any() };
                self.pick(&[Frame::Vacate, Frame::InUse, Frame::Unused, deadline, Frame::Prove])
            }
        })
    }
}
