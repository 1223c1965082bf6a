//! A scripted peer that speaks the real codec.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use kvferry::internals::backend::Label;
use kvferry::internals::layout::route;
use kvferry::internals::wire::{self, Greeting, Member, Purpose, Terms};

use super::*;

const RANK_ID: RankId = RankId { instance: 7, rank: 0, size: 1 };

pub fn read_frame(socket: &mut impl Read) -> std::io::Result<Frame> {
    let mut length = [0; wire::LENGTH_BYTES];
    socket.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut body)?;
    Ok(wire::decode(&body).unwrap())
}

pub fn framed(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    wire::append_frame(frame, &mut bytes).unwrap();
    bytes
}

pub struct Mock(TcpStream);

impl Mock {
    pub fn over(socket: TcpStream) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Self(socket)
    }

    pub fn connect(address: &str) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn accept(listener: &TcpListener) -> Self {
        Self::over(listener.accept().unwrap().0)
    }

    /// A rank that has closed the connection shows that in what is heard next.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }

    pub fn say(&mut self, frame: Frame) {
        self.write(&framed(&frame));
    }

    /// The next frame that is neither a heartbeat nor advice.
    pub fn hear(&mut self) -> Frame {
        loop {
            match read_frame(&mut self.0).unwrap() {
                Frame::Ping => self.say(Frame::Pong),
                Frame::Pong | Frame::Deadline { .. } => {}
                frame => return frame,
            }
        }
    }

    /// Expects the rank to end the connection now, and returns its reason.
    #[track_caller]
    pub fn hear_bye(&mut self) -> Error {
        match self.hear() {
            Frame::Bye(reason) => reason,
            other => panic!("{other:?} came in place of a farewell"),
        }
    }

    pub fn greet(&mut self, mut greeting: Greeting) -> Result<()> {
        while !greeting.is_complete() {
            greeting.hear(self.hear())?.into_iter().for_each(|reply| self.say(reply));
        }
        Ok(())
    }

    /// A caller that a rank with no secret has welcomed, or else why it was not.
    pub fn welcomed(address: &str) -> Result<Self> {
        let (mut mock, (greeting, hello)) =
            (Self::connect(address), Greeting::dial(Purpose::Link, None)?);
        mock.say(hello);
        mock.greet(greeting)?;
        match mock.hear() {
            Frame::Welcome(_) => Ok(mock),
            other => Err(other.out_of_turn("a welcome")),
        }
    }

    pub fn terms(connect_info: Vec<u8>) -> Terms {
        Terms { connect_info, checksums: false, preferred_chunk: 1 << 18, largest_chunk: 1 << 18 }
    }

    /// What a gen rank with this ctx rank's own layout says first.
    pub fn binding(ctx: &Rank) -> Frame {
        let layout = ctx.pool().layout();
        let routes = route(layout, 0, 1, &[layout]).unwrap().remove(0);
        Frame::Bind { rank: 0, layout: Arc::new(layout.clone()), routes }
    }

    /// A gen rank with a `tcp` link to this one.
    pub fn as_gen(ctx: &Rank, why: &str) -> Self {
        let mut mock = Self::welcomed(ctx.address()).unwrap();
        mock.say(Self::binding(ctx));
        mock.say(Frame::Propose { backend: "tcp".into(), terms: Self::terms(Vec::new()) });
        assert!(matches!(mock.hear(), Frame::Accept(_)));
        mock.say(Frame::Commit { why: why.into() });
        mock
    }

    /// Asks for a whole request with one layer group.
    pub fn ask(id: RequestId, attempt: u64, tokens: u32) -> Frame {
        let want = Arc::new(Want { tokens, ranges: vec![Vec::from_iter(Some(0..tokens))] });
        Frame::ToCtx(ToCtx::Ask(Ask {
            id,
            attempt: Attempt(attempt),
            epoch: None,
            rank_id: RANK_ID,
            want,
            receive: id.into(),
            prefix: false,
            version_1: false,
        }))
    }

    /// A ctx rank that has been asked for its directory.
    pub fn discovered(listener: &TcpListener) -> Self {
        let mut mock = Self::accept(listener);
        mock.greet(Greeting::listen(Purpose::Link, None)).unwrap();
        mock.say(Frame::Welcome(RANK_ID));
        assert_eq!(mock.hear(), Frame::Discover);
        mock
    }

    pub fn member(listener: &TcpListener, decode: &Rank) -> Member {
        let address = listener.local_addr().unwrap().to_string();
        Member { address, layout: Arc::new(decode.pool().layout().clone()) }
    }

    /// A ctx rank with this gen rank's own layout, which has accepted its first back end.
    pub fn as_ctx(listener: &TcpListener, decode: &Rank, connect_info: Vec<u8>) -> Self {
        let mut mock = Self::discovered(listener);
        mock.say(Frame::Directory(Arc::new(vec![Self::member(listener, decode)])));
        assert!(matches!(mock.hear(), Frame::Bind { .. }));
        assert!(matches!(mock.hear(), Frame::Propose { .. }));
        mock.say(Frame::Accept(Self::terms(connect_info)));
        assert!(matches!(mock.hear(), Frame::Commit { .. }));
        mock
    }

    /// Skips to the next ask.
    pub fn hear_ask(&mut self) -> Attempt {
        loop {
            if let Frame::ToCtx(ToCtx::Ask(ask)) = self.hear() {
                return ask.attempt;
            }
        }
    }

    pub fn offer(&mut self, attempt: Attempt, tables: Option<Tables>) {
        let offer = Offer { tables: tables.map(Arc::new), ..Offer::new(attempt, Part::ALL) };
        self.say(Frame::ToGen(ToGen::Offer(offer)));
    }

    /// Sends a flow's first chunk, with every byte the same.
    pub fn chunk(&mut self, attempt: Attempt, bytes: usize, value: u8) {
        self.say(Frame::Chunk { label: Label { attempt, index: 0 }, bytes: bytes as u64 });
        self.write(&vec![value; bytes]);
    }

    pub fn seal(&mut self, attempt: Attempt) {
        self.say(Frame::ToGen(ToGen::Sealed { attempt, seal: Default::default() }));
    }
}
