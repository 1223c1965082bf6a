//! Plain loopback connections: the ceiling of `tcp`.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::Lap;
use super::rank::timed;

struct Stream {
    sender: TcpStream,
    receiver: TcpStream,
}

impl Stream {
    fn send(&self, source: &[u8]) -> io::Result<()> {
        (&self.sender).read_exact(&mut [0])?;
        (&self.sender).write_all(source)
    }

    /// Asks with one byte.
    fn receive(&self, destination: &mut [u8]) -> io::Result<()> {
        (&self.receiver).write_all(&[0])?;
        (&self.receiver).read_exact(destination)
    }
}

/// During a copy, each end of each connection has a thread of its own.
pub struct Streams(Vec<Stream>);

impl Streams {
    pub fn open(count: u32, timeout: Duration) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let open = |_| {
            let receiver = TcpStream::connect(listener.local_addr()?)?;
            let sender = listener.accept()?.0;
            for socket in [&sender, &receiver] {
                socket.set_nodelay(true)?;
                socket.set_read_timeout(Some(timeout))?;
                socket.set_write_timeout(Some(timeout))?;
            }
            Ok(Stream { sender, receiver })
        };
        (0..count).map(open).collect::<Result<_>>().map(Self)
    }

    /// Moves the first `bytes` of `memory` into the rest of it, an equal share on each connection.
    pub fn copy(&self, memory: &mut [u8], bytes: usize, at: Duration) -> Result<Lap> {
        let (source, rest) = memory.split_at_mut(bytes);
        let share = bytes.div_ceil(self.0.len()).max(1);
        // The clock starts only when every thread exists.
        let ready = &Barrier::new(2 * source.chunks(share).len());
        let shares = self.0.iter().zip(source.chunks(share).zip(rest[..bytes].chunks_mut(share)));
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (stream, (from, to)) in shares {
                let send = move || {
                    ready.wait();
                    stream.send(from)
                };
                let receive = move || {
                    ready.wait();
                    timed(at, || Ok(stream.receive(to)?))
                };
                threads.push((scope.spawn(send), scope.spawn(receive)));
            }
            let mut laps = Vec::new();
            for (sending, receiving) in threads {
                laps.push(receiving.join().map_err(|_| anyhow!("a receiver panicked"))??.0);
                sending.join().map_err(|_| anyhow!("a sender panicked"))??;
            }
            Ok(laps.into_iter().reduce(Lap::covering).unwrap_or(Lap { start: at, end: at }))
        })
    }
}
