//! Hands file descriptors to processes on this host that know a token.
//!
//! Each question and answer is one datagram, so a peer that stalls holds up no other.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};
use serde::{Deserialize, Serialize};

use crate::error::{ensure, error, from_os, printable};
use crate::socket::{self, Socket};
use crate::{Cause, Error, Result, wire};

/// The most descriptors in one answer. Neither process has more of them open at once.
const BATCH: usize = 64;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));

/// Where a peer finds a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServerKey {
    /// Part of the socket's name, which every process can see.
    name: u64,
    token: u64,
}

fn address(name: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("kvferry-{name:016x}"))
}

fn bind(name: u64) -> io::Result<Socket<UnixDatagram>> {
    Socket::open(|| UnixDatagram::bind_addr(&address(name)?))
}

/// Answers on a thread of its own, until it is dropped.
#[derive(Debug)]
pub struct DescriptorServer {
    key: ServerKey,
    shared: Arc<(Socket<UnixDatagram>, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

impl DescriptorServer {
    /// `open` makes a new descriptor for an index below `count`.
    pub fn start(
        count: usize,
        open: impl Fn(usize) -> Result<OwnedFd> + Send + 'static,
    ) -> Result<Self> {
        let key = ServerKey { name: wire::random_id()?, token: wire::random_id()? };
        let failed = |why| from_os(Cause::Unavailable, "cannot serve descriptors", &why);
        let shared = Arc::new((bind(key.name).map_err(failed)?, AtomicBool::new(false)));
        let for_thread = shared.clone();
        let serve = move || {
            let (socket, stopped) = &*for_thread;
            while !stopped.load(Ordering::Acquire) {
                if let Err(why) = answer(socket, key.token, count, &open) {
                    tracing::debug!(%why, "a question for descriptors was not answered");
                }
            }
        };
        let thread = std::thread::Builder::new().name("kvferry-export".into()).spawn(serve);
        Ok(Self { key, shared, thread: Some(thread.map_err(failed)?), forks: socket::forks() })
    }

    pub fn key(&self) -> ServerKey {
        self.key
    }
}

impl Drop for DescriptorServer {
    fn drop(&mut self) {
        let (socket, stopped) = &*self.shared;
        stopped.store(true, Ordering::Release);
        let _ = rustix::net::shutdown(&**socket, Shutdown::Both);
        // A forked child does not have the thread.
        if let Some(thread) = self.thread.take().filter(|_| self.forks == socket::forks()) {
            let _ = thread.join();
        }
    }
}

/// Waits for one question, and answers it if it has the token.
fn answer(
    socket: &UnixDatagram,
    token: u64,
    count: usize,
    open: impl Fn(usize) -> Result<OwnedFd>,
) -> io::Result<()> {
    let mut question = [0; 32];
    let (bytes, _, asker) = rustix::net::recvfrom(socket, &mut question, RecvFlags::empty())?;
    let question = wire::decode::<(u64, u32)>(&question[..bytes]).ok();
    let Some(((_, first), asker)) = question.filter(|it| it.0 == token).zip(asker) else {
        return Ok(());
    };
    let opened: Result<Vec<_>> = (first as usize..count).take(BATCH).map(open).collect();
    let refusal = opened.as_ref().err().map(|why| (why.cause() == Cause::Busy, why.detail()));
    let text = wire::encode(&refusal).map_err(io::Error::other)?;
    let descriptors: Vec<_> = opened.iter().flatten().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg_addr(socket, &asker, &[IoSlice::new(&text)], &mut control, flags)?;
    Ok(())
}

/// Gives `take` each of a server's first `count` descriptors, in order. It waits at most `patience`
/// for each answer.
pub fn fetch(
    key: ServerKey,
    count: usize,
    patience: Duration,
    mut take: impl FnMut(usize, OwnedFd) -> Result<()>,
) -> Result<()> {
    let failed = |why: io::Error| match why.kind() {
        io::ErrorKind::WouldBlock => {
            error!(Unreachable, "the peer gave no descriptors within {patience:?}")
        }
        _ => from_os(Cause::Unavailable, "cannot reach the peer's local socket", &why),
    };
    let socket = bind(wire::random_id()?).map_err(failed)?;
    socket.connect_addr(&address(key.name).map_err(failed)?).map_err(failed)?;
    socket.set_read_timeout(Some(patience)).map_err(failed)?;
    socket.set_write_timeout(Some(patience)).map_err(failed)?;
    for first in (0..count).step_by(BATCH) {
        let question = wire::encode(&(key.token, first as u32))?;
        let (text, descriptors) = ask(&socket, &question).map_err(failed)?;
        if let Some((busy, why)) = wire::decode::<Option<(bool, String)>>(&text)? {
            let cause = if busy { Cause::Busy } else { Cause::Unavailable };
            return Err(Error::new(cause, printable(&why)));
        }
        let wanted = first..count.min(first + BATCH);
        // The kernel drops those for which this process has no room.
        ensure!(descriptors.len() >= wanted.len(), Busy, "too few descriptors are free");
        wanted.zip(descriptors).try_for_each(|(index, descriptor)| take(index, descriptor))?;
    }
    Ok(())
}

fn ask(socket: &UnixDatagram, question: &[u8]) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut text, mut space) = (vec![0; 1024], [MaybeUninit::uninit(); CONTROL_BYTES]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| rustix::net::send(socket, question, SendFlags::NOSIGNAL))?;
    let received = rustix::io::retry_on_intr(|| {
        let into = &mut [IoSliceMut::new(&mut text)];
        rustix::net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    text.truncate(received.bytes);
    let rights = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok((text, rights.flatten().collect()))
}

#[cfg(all(test, not(kvferry_loom)))]
mod tests {
    use std::fs::File;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(20);

    /// A file whose length is its index.
    fn numbered(index: usize) -> Result<OwnedFd> {
        let file = File::from(memfd_create("numbered", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(index as u64).unwrap();
        Ok(file.into())
    }

    fn lengths(key: ServerKey, count: usize, patience: Duration) -> Result<Vec<u64>, Cause> {
        let mut lengths = Vec::new();
        let take = |_, descriptor| {
            lengths.push(File::from(descriptor).metadata().unwrap().len());
            Ok(())
        };
        fetch(key, count, patience, take).map(|()| lengths).map_err(|error| error.cause())
    }

    #[test]
    fn descriptors_come_in_order_to_whoever_has_the_token() {
        let server = DescriptorServer::start(2 * BATCH + 1, numbered).unwrap();
        let key = server.key();
        let stranger = ServerKey { token: !key.token, ..key };
        assert_eq!(lengths(stranger, 1, Duration::from_millis(50)), Err(Cause::Unreachable));
        assert_eq!(lengths(key, 2 * BATCH + 1, PATIENCE), Ok((0..=2 * BATCH as u64).collect()));
        assert_eq!(lengths(key, 2 * BATCH + 2, PATIENCE), Err(Cause::Busy));
        drop(server);
        assert_eq!(lengths(key, 1, PATIENCE), Err(Cause::Unavailable));
    }

    #[test]
    fn a_peer_that_reads_no_answers_holds_up_no_other() {
        let server = DescriptorServer::start(1, numbered).unwrap();
        let (key, deaf) = (server.key(), bind(wire::random_id().unwrap()).unwrap());
        let question = wire::encode(&(key.token, 0u32)).unwrap();
        for bytes in [&question[..], &[], &[0xFF; 100]].repeat(20) {
            deaf.send_to_addr(bytes, &address(key.name).unwrap()).unwrap();
        }
        assert_eq!(lengths(key, 1, PATIENCE), Ok(vec![0]));
    }

    #[test]
    fn the_servers_failure_reaches_the_peer() {
        for cause in [Cause::Busy, Cause::Unavailable] {
            let server = DescriptorServer::start(1, move |_| Err(Error::new(cause, "no"))).unwrap();
            assert_eq!(lengths(server.key(), 1, PATIENCE), Err(cause));
        }
    }
}
