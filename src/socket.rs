//! Sockets that a forked child does not keep.
//!
//! Close-on-exec does nothing for a child that never calls `exec`. Its copy of a listener would keep
//! the port, and its copy of a connection would hide this process's death from the peer.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::net::{Shutdown, shutdown};

/// Locked while a socket is made or closed, and across a fork, so that the child's list is exact.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

/// One more in a child than in its parent.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Tells a child from its parent, once a socket has been made, and needs no system call.
pub fn forks() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

thread_local! {
    /// Without a destructor, it can be used however late in its thread's life the fork comes.
    static FORKING: Cell<Option<ManuallyDrop<Locked>>> = const { Cell::new(None) };
}

type Locked = MutexGuard<'static, Vec<RawFd>>;

fn lock() -> Locked {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// Puts an inert descriptor in each socket's place. If it only closed them, their owners' destructors
/// could close whatever the child has opened since.
extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut open) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    let Some(&first) = open.first() else { return };
    // SAFETY: each listed descriptor belongs to a `Socket`, and no other thread exists here.
    unsafe {
        // This makes room, if the process is at its limit.
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &socket in open.iter().filter(|&&socket| socket != inert) {
            libc::dup3(inert, socket, libc::O_CLOEXEC);
        }
        if inert != first {
            libc::close(inert);
        }
    }
    open.clear();
}

/// A socket that only this process holds.
#[derive(Debug)]
pub struct Socket<S: AsFd>(ManuallyDrop<S>);

impl<S: AsFd> Socket<S> {
    /// `make` must not block, since forks and other sockets wait for it.
    pub fn open(make: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        Self::accept(|| Ok((make()?, ()))).map(|(socket, ())| socket)
    }

    /// As [`open`](Self::open), for a call that also gives the peer's address.
    pub fn accept<A>(make: impl FnOnce() -> io::Result<(S, A)>) -> io::Result<(Self, A)> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers neither allocate nor unwind, and each lock has its unlock.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut open = lock();
        let (socket, address) = make()?;
        open.push(socket.as_fd().as_raw_fd());
        Ok((Self(ManuallyDrop::new(socket)), address))
    }
}

impl<S: AsFd> Deref for Socket<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsFd> DerefMut for Socket<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.0
    }
}

impl<S: AsFd> Drop for Socket<S> {
    fn drop(&mut self) {
        // A child that has yet to be scheduled still has its copy.
        let _ = shutdown(&*self.0, Shutdown::Both);
        let (own, mut open) = (self.0.as_fd().as_raw_fd(), lock());
        open.retain(|&socket| socket != own);
        // SAFETY: it is dropped only here, and never used afterwards.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
