//! A position in a chunk's pieces, for vectored reads and writes.

use std::io;

use crate::backend::Pieces;

/// The kernel takes 1024 pieces in a call. One is left for frames.
const MAX_PIECES: usize = 1023;

#[derive(Debug)]
pub struct Cursor {
    runs: Vec<libc::iovec>,
    next: usize,
    left: usize,
}

pub fn iovec(address: *const u8, bytes: usize) -> libc::iovec {
    libc::iovec { iov_base: address.cast_mut().cast(), iov_len: bytes }
}

impl Cursor {
    pub fn new(pieces: Pieces) -> Self {
        let left = pieces.bytes();
        let runs = pieces.runs.into_iter().map(|(address, bytes)| iovec(address as _, bytes));
        Self { runs: runs.collect(), next: 0, left }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// The pieces for one call, and whether they are the last.
    pub fn window(&self) -> (&[libc::iovec], bool) {
        let rest = &self.runs[self.next..];
        (&rest[..rest.len().min(MAX_PIECES)], rest.len() <= MAX_PIECES)
    }

    /// Steps over `bytes`, which is at most [`left`](Self::left), showing `visit` each stretch.
    pub fn advance(&mut self, mut bytes: usize, mut visit: impl FnMut(*mut u8, usize)) {
        self.left -= bytes;
        while bytes > 0 {
            let run = &mut self.runs[self.next];
            let step = run.iov_len.min(bytes);
            visit(run.iov_base.cast(), step);
            *run = iovec(run.iov_base.cast::<u8>().wrapping_add(step), run.iov_len - step);
            self.next += usize::from(run.iov_len == 0);
            bytes -= step;
        }
    }
}

/// A system call's byte count, or nothing if it would have blocked.
pub fn transferred(returned: isize) -> io::Result<Option<usize>> {
    match usize::try_from(returned).map_err(|_| io::Error::last_os_error()) {
        Err(why) if why.kind() == io::ErrorKind::WouldBlock => Ok(None),
        other => other.map(Some),
    }
}
