//! Any sequence of frames, lookups, back end answers, closures and ticks, into a live link core.
//!
//! The driver here answers only what it was asked. Peers keep to nothing.
#![no_main]

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;

use kvferry::internals::layout::route;
use kvferry::internals::proto::link::{
    HandshakeEvent, LinkConfig, LinkCore, LinkId, LinkInput, LinkOutput,
};
use kvferry::internals::proto::{Attempt, CtxTeam, Input, RankId, ToCtx};
use kvferry::internals::wire::{Frame, Member};
use kvferry::{Backend, Cause, Config, Element, Error, Geometry, Layout, Paging, Shard};
use kvferry_fuzz::{Dice, carry};

const MAX_PEERS: usize = 4;
const MAX_HALF_OPEN: usize = 2;
const MODEL: &str = "m";

/// Addresses are only values here: nothing is dialled.
const ALLOWED: [u8; 4] = [192, 0, 2, 1];
const FORBIDDEN: [u8; 4] = [198, 51, 100, 1];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut dice = Dice::new(bytes);
    let mut rank = Rank::new();
    while !dice.is_empty() {
        rank.act(&mut dice);
    }
    rank.come_to_rest();
});

/// What a connection waits for, if its peer is correct.
#[derive(Clone, Copy, Default, PartialEq)]
enum Awaited {
    #[default]
    Greeting,
    Prepared,
    Attached,
    Welcome,
    Directory,
    Bind,
    Answer,
    Commit,
    Message,
}

#[derive(Default)]
struct Connection {
    dialled: bool,
    version: Option<u16>,
    awaited: Awaited,
    /// Who the peer says that it is, and the model that it names.
    identity: Option<RankId>,
    model: Option<String>,
    welcomed: bool,
    attached: bool,
    bound: bool,
}

struct Rank {
    core: LinkCore,
    layout: Arc<Layout>,
    connections: BTreeMap<LinkId, Connection>,
    lookups: Vec<u64>,
    attempts: u64,
    /// The receives that wait for a team.
    locating: BTreeSet<Attempt>,
    /// The receives that have not ended.
    open: Vec<Attempt>,
    stopped: bool,
}

fn error() -> Error {
    Error::new(Cause::PeerLost, "injected")
}

impl Rank {
    fn new() -> Self {
        let geometry = Geometry::attention(1, 1, 1, Element::U8);
        let layout = Arc::new(geometry.layout(Shard::WHOLE, Paging::new(1, 1)).unwrap());
        let mut config = Config::default();
        config.backends = vec![Backend::Shm, Backend::Tcp];
        config.model = Some(MODEL.into());
        config.allowed_peers = Some(vec!["192.0.2.0/24".into()]);
        (config.max_peers, config.max_half_open) = (MAX_PEERS, MAX_HALF_OPEN);
        config.idle_timeout = config.peer_timeout / 4;
        let members = vec![Member { address: "own:1".into(), layout: layout.clone() }];
        let rank_id = RankId { instance: 0, rank: 0, size: 1 };
        let core =
            LinkCore::new(LinkConfig::new(rank_id, layout.clone(), members, &config).unwrap(), 0);
        let (connections, lookups, attempts, locating, open, stopped) = Default::default();
        Self { core, layout, connections, lookups, attempts, locating, open, stopped }
    }

    fn act(&mut self, dice: &mut Dice) {
        let links = Vec::from_iter(self.connections.keys().copied());
        let address = |dice: &mut Dice| dice.pick(&["a:1", "b:1"]).into();
        let input = match dice.within(0..=15) {
            0 => {
                self.attempts += 1;
                self.locating.insert(Attempt(self.attempts));
                self.open.push(Attempt(self.attempts));
                LinkInput::Locate { attempt: Attempt(self.attempts), address: address(dice) }
            }
            1 => LinkInput::Decline { address: address(dice), decline: dice.decline() },
            2 if !self.stopped => {
                let mut outputs = VecDeque::new();
                let link = self.core.accept((ALLOWED, 1).into(), &mut outputs);
                assert!(self.connections.insert(link, Connection::default()).is_none());
                return self.carry_out(outputs);
            }
            3 if !links.is_empty() => LinkInput::Close(dice.pick(&links), error()),
            4 if dice.rarely() => {
                self.stopped = true;
                LinkInput::Stop
            }
            4 if dice.rarely() => LinkInput::Shortage,
            4 if !self.open.is_empty() && dice.any() => {
                let place = dice.within(0..=self.open.len() as u32 - 1) as usize;
                LinkInput::Ended { attempt: self.open.remove(place), failed: dice.any() }
            }
            4 => LinkInput::Tick,
            5 if !links.is_empty() => {
                let link = dice.pick(&links);
                return dice.frame().into_iter().for_each(|frame| self.hear(link, frame));
            }
            6..=8 if !self.lookups.is_empty() => {
                let place = dice.within(0..=self.lookups.len() as u32 - 1) as usize;
                let found = |dice: &mut Dice| {
                    SocketAddr::from((if dice.rarely() { FORBIDDEN } else { ALLOWED }, 1))
                };
                let result =
                    if dice.rarely() { Err(dice.error()) } else { Ok(dice.list(1..=2, found)) };
                LinkInput::Resolved { lookup: self.lookups.remove(place), result }
            }
            _ if !links.is_empty() => return self.play_along(dice.pick(&links), dice),
            _ => return,
        };
        self.step(input);
    }

    /// Gives a connection the kind of event that it waits for, with any contents.
    fn play_along(&mut self, link: LinkId, dice: &mut Dice) {
        let connection = self.connections.get_mut(&link).unwrap();
        let event = match connection.awaited {
            Awaited::Greeting => {
                let version = dice.pick(&[2, 1]);
                (connection.version, connection.awaited) = (Some(version), Awaited::Welcome);
                HandshakeEvent::Greeted { version }
            }
            Awaited::Prepared => {
                connection.awaited = Awaited::Message;
                HandshakeEvent::Prepared(if dice.rarely() {
                    Err(error())
                } else {
                    Ok(dice.terms())
                })
            }
            Awaited::Attached => {
                (connection.attached, connection.awaited) = (!dice.rarely(), Awaited::Message);
                HandshakeEvent::Attached(connection.attached.then(|| dice.any()).ok_or_else(error))
            }
            _ => return self.hear(link, self.likely_frame(link, dice)),
        };
        self.step(LinkInput::Handshake(link, event));
    }

    fn likely_frame(&self, link: LinkId, dice: &mut Dice) -> Frame {
        let (connection, layout) = (&self.connections[&link], self.layout.clone());
        match connection.awaited {
            Awaited::Welcome if dice.any() => Frame::Model(dice.pick(&[MODEL, "other"]).into()),
            Awaited::Welcome => Frame::Welcome(dice.rank_id()),
            Awaited::Directory => {
                let size = dice.spoil(connection.identity.map_or(1, |it| it.size)).min(8);
                let member = Member { address: "c:1".into(), layout };
                Frame::Directory(Arc::new(vec![member; size as usize]))
            }
            Awaited::Bind if dice.any() => Frame::Discover,
            Awaited::Bind => {
                let routes = route(&layout, 0, 1, &[&layout]).unwrap().remove(0);
                Frame::Bind { rank: 0, layout, routes }
            }
            Awaited::Answer if dice.any() => Frame::Reject(dice.error()),
            Awaited::Answer => Frame::Accept(dice.terms()),
            Awaited::Commit if dice.any() => Frame::Commit { why: dice.text() },
            _ if connection.bound && dice.rarely() => match connection.dialled {
                true => Frame::Vacate,
                false => dice.pick(&[Frame::InUse, Frame::Unused]),
            },
            _ if connection.dialled => Frame::ToGen(dice.for_gen()),
            _ if connection.bound || dice.rarely() => Frame::ToCtx(dice.for_ctx()),
            _ => Frame::Propose {
                backend: dice.pick(&["tcp", "shm", "?"]).into(),
                terms: dice.terms(),
            },
        }
    }

    fn hear(&mut self, link: LinkId, frame: Frame) {
        let connection = self.connections.get_mut(&link).unwrap();
        let Some(Ok(frame)) = connection.version.map(|it| carry(it, &frame)) else { return };
        match &frame {
            Frame::Welcome(rank_id) => connection.identity = Some(*rank_id),
            Frame::Model(model) => connection.model = Some(model.clone()),
            Frame::Bind { .. } => connection.awaited = Awaited::Message,
            _ => {}
        }
        self.step(LinkInput::Handshake(link, HandshakeEvent::Frame(frame)));
    }

    fn step(&mut self, input: LinkInput) {
        let mut outputs = VecDeque::new();
        self.core.step(input, &mut outputs);
        self.carry_out(outputs);
    }

    fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.connections.get_mut(&link).expect("an output names a closed link")
    }

    fn carry_out(&mut self, outputs: VecDeque<LinkOutput>) {
        let mut lost = BTreeSet::new();
        for output in outputs {
            match output {
                LinkOutput::Resolve { lookup, .. } => self.lookups.push(lookup),
                LinkOutput::Connect(link, address) => {
                    assert_eq!(address, (ALLOWED, 1).into());
                    let connection = Connection { dialled: true, ..Connection::default() };
                    assert!(self.connections.insert(link, connection).is_none());
                }
                LinkOutput::Send(link, frame) => self.connection(link).send(&frame),
                LinkOutput::Prepare(link, _) => {
                    let connection = self.connection(link);
                    (connection.awaited, connection.attached) = (Awaited::Prepared, false);
                }
                LinkOutput::Attach { link, .. } => {
                    self.connection(link).awaited = Awaited::Attached
                }
                LinkOutput::Prove(_) => unreachable!("no back end here has a path of its own"),
                LinkOutput::Open { link, binding, .. } => {
                    let connection = self.connection(link);
                    assert!(
                        !connection.bound && (connection.attached || binding.routes.is_empty())
                    );
                    (connection.bound, connection.awaited) = (true, Awaited::Message);
                }
                LinkOutput::Close(link, _) => {
                    let connection = self.connections.remove(&link).expect("a link closes twice");
                    lost.extend(connection.bound.then_some(link));
                }
                LinkOutput::Deliver(Input::LinkDown(link, _)) => assert!(lost.remove(&link.id)),
                LinkOutput::Deliver(input) => self.deliver(input),
            }
        }
        assert!(lost.is_empty(), "the requests are not told of a lost link");
        let strangers = self.connections.values().filter(|it| !it.dialled && !it.welcomed);
        let strangers = strangers.count();
        assert!(strangers <= MAX_HALF_OPEN && self.connections.len() - strangers <= MAX_PEERS);
    }

    fn deliver(&mut self, input: Input) {
        match input {
            Input::FromGen(link, ToCtx::Decline(_)) => assert!(!self.connection(link.id).dialled),
            Input::FromGen(link, _) | Input::FromCtx(link, _) => {
                assert!(self.connection(link.id).bound, "a request frame before the link is bound");
            }
            Input::Fail { attempt, .. } => {
                assert!(self.locating.remove(&attempt), "a second answer")
            }
            Input::Located { attempt, team: CtxTeam { instance, version, links } } => {
                assert!(self.locating.remove(&attempt), "a second answer");
                for (rank, link) in (0..).zip(&links) {
                    let (peer, size) = (self.connection(link.id), links.len() as u32);
                    assert!(peer.bound && peer.version >= Some(version));
                    assert_eq!(peer.identity, Some(RankId { instance, rank, size }));
                    assert!(peer.model.as_ref().is_none_or(|model| model == MODEL));
                }
            }
            other => panic!("{other:?}"),
        }
    }

    /// Every lookup fails and every peer leaves. Nothing may then be left, or still wait.
    fn come_to_rest(mut self) {
        loop {
            if let Some(lookup) = self.lookups.pop() {
                self.step(LinkInput::Resolved { lookup, result: Ok(Vec::new()) });
            } else if let Some(&link) = self.connections.keys().next() {
                self.step(LinkInput::Close(link, error()));
            } else if let Some(attempt) = self.open.pop() {
                self.step(LinkInput::Ended { attempt, failed: true });
            } else {
                return assert!(self.core.is_empty() && self.locating.is_empty());
            }
        }
    }
}

impl Connection {
    fn send(&mut self, frame: &Frame) {
        if !matches!(frame, Frame::Bye(_)) {
            carry(self.version.expect("a frame before the greeting"), frame).unwrap();
        }
        self.welcomed |= matches!(frame, Frame::Welcome(_));
        self.awaited = match frame {
            Frame::Welcome(_) => Awaited::Bind,
            Frame::Discover => Awaited::Directory,
            Frame::Propose { .. } => Awaited::Answer,
            Frame::Accept(_) => Awaited::Commit,
            _ => self.awaited,
        };
    }
}
