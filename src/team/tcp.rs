//! The built-in all-gather: a star of TCP connections around rank 0.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Once, Weak, mpsc};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socket_with};

use super::AllGather;
use crate::error::{ensure, error};
use crate::limits::{MAX_FRAME_BYTES, MAX_GREETING_BYTES, MAX_TEAM};
use crate::proto::RankId;
use crate::socket::Socket;
use crate::wire::{self, Frame, Greeting, Purpose};
use crate::{Config, Error, Origin, Result};

/// How often rank 0 looks for ranks that join, and they for rank 0.
const RETRY: Duration = Duration::from_millis(5);

/// A blocking connection whose every call ends by a deadline.
#[derive(Debug)]
struct Wire(Socket<TcpStream>);

fn broken(why: io::Error) -> Error {
    match why.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => {
            error!(RankLost, "no answer in time")
        }
        _ => error!(RankLost, "the connection broke: {why}"),
    }
}

/// Names the rank at the other end, unless the error is that rank's own account of a loss.
fn blame(rank: u32) -> impl Fn(Error) -> Error {
    move |why| match why.origin() {
        Origin::Peer => why,
        _ => error!(RankLost, "rank {rank}: {}", why.detail()),
    }
}

fn left(until: Instant) -> io::Result<Duration> {
    let left = until.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
    left.ok_or(io::ErrorKind::TimedOut.into())
}

/// A socket whose timeout shrinks towards a deadline, so that a trickle cannot outlast it.
struct Until<'a>(&'a TcpStream, Instant);

impl Read for Until<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(left(self.1)?))?;
        self.0.read(into)
    }
}

impl Write for Until<'_> {
    fn write(&mut self, from: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(Some(left(self.1)?))?;
        self.0.write(from)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Wire {
    fn connect(to: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let make =
            || Ok(socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?.into());
        let socket: Socket<TcpStream> = Socket::open(make)?;
        // Linux applies it to `connect` too.
        socket.set_write_timeout(Some(timeout))?;
        rustix::net::connect(&*socket, to)?;
        Ok(Self(socket))
    }

    fn send(&self, frame: &Frame, until: Instant) -> Result<()> {
        let mut bytes = Vec::new();
        wire::append_frame(frame, &mut bytes)?;
        self.write(&bytes, until)
    }

    fn write(&self, bytes: &[u8], until: Instant) -> Result<()> {
        Until(&self.0, until).write_all(bytes).map_err(broken)
    }

    fn receive(&self, limit: usize, until: Instant) -> Result<Frame> {
        let mut prefix = [0; wire::LENGTH_BYTES];
        Until(&self.0, until).read_exact(&mut prefix).map_err(broken)?;
        let mut body = vec![0; wire::frame_length(prefix, limit)?];
        Until(&self.0, until).read_exact(&mut body).map_err(broken)?;
        wire::decode(&body)
    }

    fn gathered(&self, until: Instant) -> Result<Vec<Vec<u8>>> {
        match self.receive(MAX_FRAME_BYTES, until)? {
            Frame::Gather(values) => Ok(values),
            other => Err(other.out_of_turn("a gathered value")),
        }
    }

    fn check_open(&self) -> Result<()> {
        match recv(&*self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok((0, _)) => Err(error!(RankLost, "it has left")),
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(why) => Err(broken(why.into())),
        }
    }

    fn greet(&self, mut greeting: Greeting, until: Instant) -> Result<()> {
        self.0.set_nodelay(true).map_err(broken)?;
        while !greeting.is_complete() {
            let heard = greeting.hear(self.receive(MAX_GREETING_BYTES, until)?);
            if let Some(reply) = heard.inspect_err(|error| self.part(error))? {
                self.send(&reply, until)?;
            }
        }
        Ok(())
    }

    /// Says why the connection ends, if that takes no waiting.
    fn part(&self, reason: &Error) {
        let _ = self.send(&Frame::Bye(reason.clone()), Instant::now() + RETRY);
    }
}

/// Rank 0's listening socket, bound before its team knows the port.
#[derive(Debug)]
pub struct Rendezvous {
    listener: TcpListener,
    address: SocketAddr,
    config: Config,
}

impl Rendezvous {
    /// Listens on `host:port`, under `config`'s secret and timeouts.
    pub fn bind(address: &str, config: &Config) -> Result<Self> {
        config.validate()?;
        let (listener, address) = config.bind(address)?;
        Ok(Self { listener, address, config: config.clone() })
    }

    /// The address that the other ranks pass to [`TcpAllGather::join`].
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the team's other ranks, for at most the agreement timeout.
    pub fn accept(self, size: u32) -> Result<TcpAllGather> {
        check_rank(0, size)?;
        // Until now a forked child has kept it, since that child may be the one that accepts.
        let (listener, config) = (Socket::open(|| Ok(self.listener)).map_err(broken)?, self.config);
        let until = Instant::now() + config.agreement_timeout;
        let mut wires: Vec<Option<Wire>> = (1..size).map(|_| None).collect();
        let (greeted, arrivals) = mpsc::channel();
        let (mut half_open, first_refusal) = (0, Once::new());
        while let Some(missing) = wires.iter().position(Option::is_none) {
            ensure!(Instant::now() < until, RankLost, "rank {} did not join in time", missing + 1);
            while half_open < config.max_half_open
                && let Ok((socket, _)) = Socket::accept(|| listener.accept())
            {
                half_open +=
                    usize::from(Self::greet_aside(&config, Wire(socket), greeted.clone()).is_ok());
            }
            let Ok(arrival) = arrivals.recv_timeout(RETRY) else { continue };
            half_open -= 1;
            match arrival {
                // Anybody can cause these, so only the first is logged.
                Err(error) => first_refusal.call_once(
                    || tracing::warn!(%error, "turned away a connection to the rendezvous"),
                ),
                Ok((wire, RankId { rank, size: theirs, .. })) => {
                    let place = wires.get_mut((rank as usize).wrapping_sub(1));
                    let Some(place) = place.filter(|place| place.is_none() && theirs == size)
                    else {
                        let error = error!(
                            InvalidInput,
                            "a team of {size} has no free rank {rank} of {theirs}"
                        );
                        wire.part(&error);
                        return Err(error);
                    };
                    *place = Some(wire);
                }
            }
        }
        Ok(TcpAllGather { rank: 0, size, wires: wires.into_iter().flatten().collect() })
    }

    /// Greets on a thread of its own, so that a silent stranger holds nobody up.
    fn greet_aside(
        config: &Config,
        wire: Wire,
        done: mpsc::Sender<Result<(Wire, RankId)>>,
    ) -> io::Result<()> {
        let greeting = Greeting::listen(Purpose::Team, config.secret.as_ref());
        let until = Instant::now() + config.peer_timeout;
        let greet = move || {
            wire.greet(greeting, until)?;
            match wire.receive(MAX_GREETING_BYTES, until)? {
                Frame::Welcome(rank_id) => Ok((wire, rank_id)),
                other => Err(other.out_of_turn("a rank's number")),
            }
        };
        std::thread::Builder::new().spawn(move || drop(done.send(greet()))).map(drop)
    }
}

/// An [`AllGather`] for engines that bring none.
#[derive(Debug)]
pub struct TcpAllGather {
    rank: u32,
    size: u32,
    /// On rank 0, one to each other rank. Elsewhere, one to rank 0.
    wires: Arc<[Wire]>,
}

/// Ends blocked reads. Writes go on, so that a result that one rank has got still reaches all.
struct Interrupter(Weak<[Wire]>);

impl Wake for Interrupter {
    fn wake(self: Arc<Self>) {
        for wire in self.0.upgrade().iter().flat_map(|wires| wires.iter()) {
            // A connection that is closed already has no blocked reader.
            let _ = wire.0.shutdown(Shutdown::Read);
        }
    }
}

fn check_rank(rank: u32, size: u32) -> Result<()> {
    ensure!(
        rank < size && size <= MAX_TEAM,
        InvalidInput,
        "no rank {rank} of {size} (at most {MAX_TEAM})"
    );
    Ok(())
}

impl TcpAllGather {
    /// Joins the team that meets at `host:port`. Rank 0 listens there, and the others keep trying
    /// to reach it for at most the agreement timeout.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::Cause::InvalidInput) for a bad rank, size, address or setting, and
    /// another cause if the team does not meet in time or shares no secret.
    pub fn join(address: &str, rank: u32, size: u32, config: &Config) -> Result<Self> {
        config.validate()?;
        check_rank(rank, size)?;
        if rank == 0 {
            return Rendezvous::bind(address, config)?.accept(size);
        }
        let until = Instant::now() + config.agreement_timeout;
        let unknown = |why| error!(InvalidInput, "cannot resolve `{address}`: {why}");
        let candidates: Vec<_> = address.to_socket_addrs().map_err(unknown)?.collect();
        let connect = |to| Wire::connect(to, left(until)?.min(config.peer_timeout));
        let wire = loop {
            if let Some(wire) = candidates.iter().find_map(|to| connect(to).ok()) {
                break wire;
            }
            ensure!(Instant::now() < until, RankLost, "rank 0 did not listen at {address} in time");
            std::thread::sleep(RETRY);
        };
        let (greeting, hello) = Greeting::dial(Purpose::Team, config.secret.as_ref())?;
        wire.send(&hello, until)?;
        wire.greet(greeting, until)?;
        wire.send(&Frame::Welcome(RankId { instance: 0, rank, size }), until)?;
        Ok(Self { rank, size, wires: [wire].into() })
    }

    fn lead(&self, value: &[u8], until: Instant) -> Result<Vec<Vec<u8>>> {
        let mut values = vec![value.to_vec()];
        for (rank, wire) in (1..).zip(self.wires.iter()) {
            values.extend(wire.gathered(until).map_err(blame(rank))?.pop());
        }
        let mut result = Vec::new();
        wire::append_frame(&Frame::Gather(values.clone()), &mut result)?;
        // A rank that has given up on this round has failed its requests, so its value is void.
        for (rank, wire) in (1..).zip(self.wires.iter()) {
            wire.check_open().map_err(blame(rank))?;
        }
        // Once one rank may have the result, all that are alive must get it. A dead one is found
        // in the next round.
        let until = until.max(Instant::now() + GRACE);
        self.wires.iter().for_each(|wire| drop(wire.write(&result, until)));
        Ok(values)
    }
}

/// Other ranks wait this much longer than rank 0, to hear from it which rank was missing.
const GRACE: Duration = Duration::from_millis(500);

impl AllGather for TcpAllGather {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn interrupter(&self) -> Option<Waker> {
        Some(Arc::new(Interrupter(Arc::downgrade(&self.wires))).into())
    }

    fn all_gather(
        &mut self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Box<dyn std::error::Error + Send + Sync>> {
        let until = Instant::now() + timeout.min(crate::config::FOREVER);
        let values = match &self.wires[..] {
            [root] if self.rank > 0 => root
                .send(&Frame::Gather(vec![value.to_vec()]), until)
                .and_then(|()| root.gathered(until + GRACE))
                .map_err(blame(0)),
            wires => {
                self.lead(value, until).inspect_err(|why| wires.iter().for_each(|it| it.part(why)))
            }
        };
        values.map_err(|why| why.detail().into())
    }
}
