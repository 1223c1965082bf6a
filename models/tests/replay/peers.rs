//! The other side's ends of the subject's links, which speak through the real codec.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use kvferry::internals::layout::route;
use kvferry::internals::proto::RankId;
use kvferry::internals::shared::Shared;
use kvferry::internals::wire::{self, Frame, Greeting, Member, Purpose, Terms};
use kvferry::limits::MAX_FRAME_BYTES;
use kvferry::{Cause, Error};
use kvferry_models::Scenario;

use crate::cache::{self, Contents};
use crate::{PATIENCE, eventually, likeness};

pub struct Socket {
    stream: TcpStream,
    /// Declines that came during the link's set-up.
    early: VecDeque<Frame>,
}

impl Socket {
    fn new(stream: TcpStream) -> Self {
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(PATIENCE))).unwrap();
        Self { stream, early: VecDeque::new() }
    }

    pub fn send(&mut self, frame: &Frame, payload: &[u8]) {
        let mut bytes = Vec::new();
        wire::append_frame(frame, &mut bytes).unwrap();
        self.stream.write_all(&[&bytes, payload].concat()).unwrap();
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).expect("the subject has more to say");
        bytes
    }

    /// The models leave out Deadline, which is only advice.
    fn frame(&mut self) -> Frame {
        let prefix = self.bytes(wire::LENGTH_BYTES).try_into().unwrap();
        let body = self.bytes(wire::frame_length(prefix, MAX_FRAME_BYTES).unwrap());
        match wire::decode(&body).unwrap() {
            Frame::Deadline { .. } => self.frame(),
            frame => frame,
        }
    }

    fn set_up_frame(&mut self) -> Frame {
        loop {
            match self.frame() {
                early @ Frame::ToCtx(_) => self.early.push_back(early),
                frame => return frame,
            }
        }
    }

    pub fn expect(&mut self, frame: Frame, payload: &[u8]) {
        let heard = self.early.pop_front().unwrap_or_else(|| self.frame());
        assert_eq!(likeness::frame(heard), likeness::frame(frame));
        assert_eq!(self.bytes(payload.len()), payload);
    }

    /// The subject has said nothing more.
    pub fn assert_silent(&mut self) {
        self.send(&Frame::Ping, &[]);
        self.expect(Frame::Pong, &[]);
    }

    fn greet(&mut self, mut greeting: Greeting) {
        while !greeting.is_complete() {
            greeting.hear(self.frame()).unwrap().inspect(|reply| self.send(reply, &[]));
        }
    }
}

pub struct Peers {
    scenario: Scenario,
    subject: u8,
    shared: Arc<Shared>,
    /// By ctx rank, where a gen subject finds it.
    listeners: Vec<TcpListener>,
    /// By the model's number, the links that the subject has not seen go down.
    pub sockets: BTreeMap<u8, Socket>,
    /// The driver's id for each link that there has been.
    ids: HashMap<u8, u64>,
}

impl Peers {
    pub fn new(scenario: Scenario, subject: u8, shared: Arc<Shared>) -> Self {
        let listen = |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).map(|()| listener).unwrap()
        };
        let (listeners, (sockets, ids)) =
            ((0..scenario.ctx).map(listen).collect(), Default::default());
        Self { scenario, subject, shared, listeners, sockets, ids }
    }

    pub fn address(&self, ctx: u8) -> String {
        self.listeners[usize::from(ctx)].local_addr().unwrap().to_string()
    }

    /// The driver's name for one of the model's links.
    pub fn rename(&self, link: u64) -> u64 {
        self.ids[&(link as u8)]
    }

    pub fn has_used(&self, link: u8) -> bool {
        self.ids.contains_key(&link)
    }

    fn terms(&self, connect_info: Vec<u8>) -> Terms {
        let (checksums, chunk) = (self.scenario.checksums, 1 << 20);
        Terms { connect_info, checksums, preferred_chunk: chunk, largest_chunk: chunk }
    }

    fn backend(&self, link: u8) -> &'static str {
        if self.scenario.link(link).streamed { "tcp" } else { "shm" }
    }

    fn add(&mut self, link: u8, socket: Socket) {
        let address = socket.stream.local_addr().unwrap().to_string();
        let id = eventually("a link", || self.shared.read(|state| state.link_to(&address)));
        self.ids.insert(link, id);
        self.sockets.insert(link, socket);
    }

    /// As a gen rank, sets a link up with the subject.
    pub fn dial(&mut self, link: u8, address: &str) {
        let Self { scenario, subject, .. } = *self;
        let mut socket = Socket::new(TcpStream::connect(address).unwrap());
        let (greeting, hello) = Greeting::dial(Purpose::Link, None).unwrap();
        socket.send(&hello, &[]);
        socket.greet(greeting);
        socket.expect(Frame::Welcome(rank_id(&scenario, subject)), &[]);
        let reader = scenario.ends(link)[1];
        let (layout, RankId { rank, size, .. }) =
            (cache::layout(&scenario, reader), rank_id(&scenario, reader));
        let team: Vec<_> = (0..scenario.ctx).map(|ctx| cache::layout(&scenario, ctx)).collect();
        let mut routes = route(&layout, rank, size, &Vec::from_iter(team.iter().map(Arc::as_ref)));
        let routes = routes.as_mut().unwrap().swap_remove(subject.into());
        socket.send(&Frame::Bind { rank, layout, routes }, &[]);
        let (backend, terms) = (self.backend(link).into(), self.terms(Vec::new()));
        socket.send(&Frame::Propose { backend, terms }, &[]);
        assert!(matches!(socket.frame(), Frame::Accept(_)));
        socket.send(&Frame::Commit { why: String::new() }, &[]);
        self.add(link, socket);
    }

    fn accept(&self, ctx: u8) -> TcpStream {
        eventually("a connection", || self.listeners[usize::from(ctx)].accept().ok()).0
    }

    /// As the ctx team, lets the subject set up these links, one to each rank.
    pub fn answer(&mut self, links: &[u8], contents: &Contents) {
        let scenario = self.scenario;
        for (ctx, &link) in (0..).zip(links) {
            let mut socket = Socket::new(self.accept(ctx));
            socket.greet(Greeting::listen(Purpose::Link, None));
            socket.send(&Frame::Welcome(rank_id(&scenario, ctx)), &[]);
            if ctx == 0 {
                socket.expect(Frame::Discover, &[]);
                let member =
                    |it| Member { address: self.address(it), layout: cache::layout(&scenario, it) };
                socket.send(
                    &Frame::Directory(Arc::new((0..scenario.ctx).map(member).collect())),
                    &[],
                );
            }
            assert!(matches!(socket.set_up_frame(), Frame::Bind { .. }));
            while !matches!(socket.set_up_frame(), Frame::Propose { backend, .. } if backend == self.backend(link))
            {
                socket.send(&Frame::Reject(Error::new(Cause::Unavailable, "not this one")), &[]);
            }
            let streamed = self.scenario.link(link).streamed;
            let connect_info = if streamed { Vec::new() } else { contents.connect_info(ctx) };
            socket.send(&Frame::Accept(self.terms(connect_info)), &[]);
            assert!(matches!(socket.set_up_frame(), Frame::Commit { .. }));
            self.add(link, socket);
        }
    }

    pub fn leave(&mut self) {
        self.listeners.clear();
        self.sockets.clear();
    }

    /// As a ctx team that is down, hangs up on the subject.
    pub fn hang_up(&self) {
        let closed =
            || self.shared.read(|it| it.metrics().closed_connections.values().sum::<u64>());
        let before = closed();
        drop(self.accept(0));
        eventually("the subject to give up", || (closed() > before).then_some(()));
    }
}

/// A rank's rank id before any restart.
pub fn rank_id(scenario: &Scenario, rank: u8) -> RankId {
    let team = scenario.team(rank);
    RankId {
        instance: team.start.into(),
        rank: (rank - team.start).into(),
        size: team.len() as u32,
    }
}
