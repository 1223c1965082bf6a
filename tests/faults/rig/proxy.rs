//! A relay in front of a ctx rank that holds, cuts, slows or corrupts what passes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;

use super::mock::{framed, read_frame};
use super::*;

type Trap = fn(&Frame) -> bool;

#[derive(Default)]
struct Rules {
    trap: Option<Trap>,
    held: usize,
    corrupt: bool,
    pause: Duration,
    closed: bool,
    sockets: Vec<TcpStream>,
    seen: Vec<Frame>,
    edit: Option<fn(&mut Frame)>,
    /// The bytes that data sockets have carried, by index.
    sliced: BTreeMap<u32, usize>,
    /// Data socket 0 stops once it has carried this many.
    stall_at: Option<usize>,
    /// Gen's connection for the last data socket 0.
    first_data_socket: Option<TcpStream>,
}

#[derive(Default)]
struct Shared(Mutex<Rules>, Condvar);

impl Shared {
    fn rules(&self) -> MutexGuard<'_, Rules> {
        self.0.lock().unwrap()
    }

    fn pass(&self, frame: &Frame) {
        let mut rules = self.rules();
        rules.seen.push(frame.clone());
        rules.held += 1;
        let trapped = |rules: &mut Rules| rules.trap.is_some_and(|trap| trap(frame));
        self.1.wait_while(rules, trapped).unwrap().held -= 1;
    }

    fn relay(&self, mut from: &TcpStream, mut to: &TcpStream, from_ctx: bool) -> io::Result<()> {
        loop {
            let mut frame = read_frame(&mut from)?;
            self.rules().edit.inspect(|edit| edit(&mut frame));
            let mut bytes = framed(&frame);
            let mut before_the_trap = 0;
            if let Frame::Chunk { bytes: size, .. } = frame {
                from.take(size).read_to_end(&mut bytes)?;
                before_the_trap = bytes.len() / 2;
                let mut rules = self.rules();
                bytes[before_the_trap] ^= u8::from(std::mem::take(&mut rules.corrupt));
                let pause = rules.pause;
                drop(rules);
                thread::sleep(pause);
            }
            to.write_all(&bytes[..before_the_trap])?;
            self.pass(&frame);
            to.write_all(&bytes[before_the_trap..])?;
            if let Frame::Join { index, .. } = frame
                && from_ctx
            {
                return self.relay_slices(index, from, to);
            }
        }
    }

    fn relay_slices(&self, index: u32, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        if index == 0 {
            self.rules().first_data_socket = Some(to.try_clone()?);
        }
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from.read(&mut buffer)? {
            let mut rules = self.rules();
            buffer[0] ^= u8::from(std::mem::take(&mut rules.corrupt));
            *rules.sliced.entry(index).or_default() += count;
            rules.held += 1;
            let stalled =
                |it: &mut Rules| index == 0 && it.stall_at.is_some_and(|at| it.sliced[&0] > at);
            self.1.wait_while(rules, stalled).unwrap().held -= 1;
            let pause = self.rules().pause;
            thread::sleep(pause);
            to.write_all(&buffer[..count])?;
        }
        Ok(())
    }

    fn join(self: &Arc<Self>, near: TcpStream, far: TcpStream) {
        for (from, to, from_ctx) in [(&near, &far, false), (&far, &near, true)] {
            to.set_nodelay(true).unwrap();
            self.rules().sockets.push(from.try_clone().unwrap());
            let (shared, from, to) =
                (self.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
            thread::spawn(move || {
                let _ = shared.relay(&from, &to, from_ctx);
                // The end of the stream travels like a frame, so a partition holds it too.
                shared.pass(&Frame::Pong);
                let _ = to.shutdown(Shutdown::Write);
            });
        }
    }
}

pub struct Proxy {
    address: String,
    /// Where the rank itself listens.
    pub behind: String,
    shared: Arc<Shared>,
}

/// Where a transfer has begun and gen lacks bytes: inside a chunk, or before a mapped offer.
pub fn in_flight(frame: &Frame) -> bool {
    matches!(frame, Frame::Chunk { .. } | Frame::ToGen(ToGen::Offer(Offer { tables: Some(_), .. })))
}

impl Proxy {
    fn new() -> Self {
        let ((listener, address), behind) = (listener(), vacant_address());
        let proxy = Self { address, behind: behind.clone(), shared: Arc::default() };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.rules().closed) {
                TcpStream::connect(&behind).map(|far| shared.join(near, far)).ok();
            }
        });
        proxy
    }

    /// Stops each direction of each connection at its first such frame: for a chunk, halfway in.
    pub fn hold(&self, trap: Trap) {
        self.shared.rules().trap = Some(trap);
    }

    pub fn await_held(&self, connections: usize) {
        eventually("the proxy holds a frame", || self.shared.rules().held >= connections);
    }

    pub fn release(&self) {
        self.shared.rules().trap = None;
        self.shared.rules().stall_at = None;
        self.shared.1.notify_all();
    }

    /// Ends the present connections. New ones are relayed.
    pub fn cut(&self) {
        self.shared.rules().sockets.drain(..).for_each(|it| drop(it.shutdown(Shutdown::Both)));
        self.release();
    }

    /// Holds the bytes of data socket 0 after about this many more. They count as a held frame.
    pub fn stall_a_data_socket(&self, after: usize) {
        let mut rules = self.shared.rules();
        rules.stall_at = Some(rules.sliced.get(&0).unwrap_or(&0) + after);
    }

    /// Ends gen's connection for data socket 0.
    pub fn cut_a_data_socket(&self) {
        self.shared.rules().first_data_socket.take().unwrap().shutdown(Shutdown::Both).unwrap();
    }

    /// The bytes that the data sockets have carried, by index.
    pub fn sliced(&self) -> Vec<usize> {
        self.shared.rules().sliced.values().copied().collect()
    }

    /// Changes each frame before it is seen.
    pub fn edit(&self, edit: fn(&mut Frame)) {
        self.shared.rules().edit = Some(edit);
    }

    /// Flips one bit of the next chunk.
    pub fn corrupt(&self) {
        self.shared.rules().corrupt = true;
    }

    /// On a data socket, it pauses at each 64 KiB.
    pub fn pause_at_each_chunk(&self, pause: Duration) {
        self.shared.rules().pause = pause;
    }

    /// The frames of both directions so far.
    pub fn seen(&self) -> Vec<Frame> {
        self.shared.rules().seen.clone()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.rules().closed = true;
        self.cut();
        // Wakes the thread that accepts.
        let _ = TcpStream::connect(&self.address);
    }
}

/// Starts a team whose every rank is reached through a proxy of its own.
pub fn proxied(spec: &Spec) -> (Team, Vec<Proxy>) {
    let proxies: Vec<_> = spec.shards().map(|_| Proxy::new()).collect();
    let ranks = spec.layouts().into_iter().zip(ThreadGather::team(spec.size())).zip(&proxies);
    let start = |((layout, gather), proxy): ((_, ThreadGather), &Proxy)| {
        let mut config = spec.config.clone();
        (config.listen, config.advertise) = (proxy.behind.clone(), Some(proxy.address.clone()));
        let (index, pool) = (gather.rank() as usize, pool(layout, spec.storage));
        Rank::new(index, Transceiver::in_team(&pool, config, gather).unwrap())
    };
    (Team(together(ranks, start)), proxies)
}
