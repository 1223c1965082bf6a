//! An engine's own host memory, which cannot be mapped. The kernel copies it out of ctx's process,
//! where it lets gen's process trace that one.

use std::io;

use serde::{Deserialize, Serialize};

use super::{Locator, Segment};
use crate::backend::Mapping;
use crate::error::{ensure, error, from_os};
use crate::layout::Tile;
use crate::{Cause, Result, wire};

/// The kernel pins pages for each run. Below this, a back end that packs is faster.
pub const SHORTEST_RUN: u64 = 16 << 10;

pub const DESCRIPTION: &str = "reads of ctx's memory";

/// The most runs in one call.
const RUNS: usize = libc::UIO_MAXIOV as usize;

/// What follows an empty list of segments in ctx's connect info.
#[derive(Serialize, Deserialize)]
struct Export {
    /// Gen reads from no process but one that has this segment.
    marker: Locator,
    /// Where ctx has the marker, which begins with its own token.
    marker_address: u64,
    addresses: Vec<u64>,
}

/// A segment by which gen knows that a process id means ctx on its own host.
pub struct Marker(Segment);

impl Marker {
    pub fn create() -> Result<Self> {
        let segment = Segment::create(8)?;
        // SAFETY: the segment is aligned and large enough, and nothing else knows of it yet.
        unsafe { (segment.address() as *mut u64).write(segment.token) };
        Ok(Self(segment))
    }

    pub fn export(&self, addresses: Vec<u64>) -> Result<Vec<u8>> {
        let export =
            Export { marker: self.0.locator(), marker_address: self.0.address(), addresses };
        wire::encode(&(Vec::<Locator>::new(), export))
    }
}

pub fn is_export(connect_info: &[u8]) -> bool {
    matches!(connect_info, [0, _, ..])
}

struct Regions {
    process: u32,
    bases: Vec<u64>,
}

impl Mapping for Regions {
    fn bases(&self) -> &[u64] {
        &self.bases
    }

    fn process(&self) -> Option<u32> {
        Some(self.process)
    }

    fn describe(&self) -> Option<&'static str> {
        Some(DESCRIPTION)
    }
}

/// Fails unless ctx's token, and the first and last byte of each region, can be read.
pub fn import(connect_info: &[u8], sizes: &[u64]) -> Result<Box<dyn Mapping>> {
    let (_, Export { marker, marker_address, addresses }): (Vec<Locator>, _) =
        wire::decode(connect_info)?;
    ensure!(addresses.len() >= sizes.len(), Protocol, "the connect info has too few regions");
    super::map(&marker, 1)?;
    let peek = |address, into: &mut [u8]| {
        let bytes = into.len() as u64;
        // SAFETY: the one local run is `into`.
        unsafe {
            read_runs(
                marker.process,
                &[run(address, bytes)],
                &[run(into.as_mut_ptr() as u64, bytes)],
            )
        }
        .map_err(|why| {
            from_os(Cause::Unavailable, "cannot read the engine's own memory in ctx", &why)
        })
    };
    // The system call and /proc may number processes differently.
    let mut token = [0; 8];
    peek(marker_address, &mut token)?;
    ensure!(
        token == marker.token.to_ne_bytes(),
        Unavailable,
        "ctx is in another process namespace"
    );
    for (&first, &size) in addresses.iter().zip(sizes) {
        let last = first.checked_add(size.saturating_sub(1));
        let last =
            last.ok_or_else(|| error!(Protocol, "no region has {size} bytes at {first:#x}"))?;
        peek(first, &mut [0]).and_then(|()| peek(last, &mut [0]))?;
    }
    Ok(Box::new(Regions { process: marker.process, bases: addresses }))
}

/// Copies a tile whose source lies in another process. It fails if that has ended or has freed
/// the memory, and may then have written any part of the destination.
///
/// # Safety
/// The tile's destination must be writable.
pub unsafe fn read(process: u32, tile: &Tile) -> Result<()> {
    let (mut from, mut into) = (Vec::new(), Vec::new());
    for runs in tile.all_runs() {
        runs.for_each(|src, dst| {
            from.push(run(src, runs.bytes));
            into.push(run(dst, runs.bytes));
        });
    }
    for (from, into) in from.chunks(RUNS).zip(into.chunks(RUNS)) {
        // SAFETY: the local runs are the tile's destination.
        unsafe { read_runs(process, from, into) }
            .map_err(|why| from_os(Cause::PeerLost, "cannot read ctx's memory", &why))?;
    }
    Ok(())
}

fn run(address: u64, bytes: u64) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: bytes as usize }
}

/// # Safety
/// The runs of `into` must be writable.
unsafe fn read_runs(process: u32, from: &[libc::iovec], into: &[libc::iovec]) -> io::Result<()> {
    let (ours, theirs) = (into.len() as _, from.len() as _);
    // SAFETY: the kernel checks the other process's runs, and the caller vouches for ours.
    let count = unsafe {
        libc::process_vm_readv(process as _, into.as_ptr(), ours, from.as_ptr(), theirs, 0)
    };
    match usize::try_from(count) {
        Ok(count) if count == into.iter().map(|run| run.iov_len).sum() => Ok(()),
        // It stops at the first page that is missing.
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

#[cfg(all(test, not(kvferry_loom)))]
mod tests {
    use rustix::mm::{MprotectFlags, mprotect};

    use super::*;
    use crate::backend::pages::{HUGE_PAGE, Mmap};
    use crate::layout::{HeadCopy, Place, Span};

    fn refusal(connect_info: &[u8], size: u64) -> Option<Cause> {
        import(connect_info, &[size]).err().map(|error| error.cause())
    }

    /// Memory whose second half is missing.
    fn half() -> Mmap {
        let memory = Mmap::anonymous(2 * HUGE_PAGE).unwrap();
        let second = (memory.address() + HUGE_PAGE) as *mut _;
        // SAFETY: the range is inside the mapping, which nothing uses.
        unsafe { mprotect(second, HUGE_PAGE as usize, MprotectFlags::empty()) }.unwrap();
        memory
    }

    #[test]
    fn only_readable_regions_of_a_process_with_the_marker_are_taken() {
        let (memory, marker) = (half(), Marker::create().unwrap());
        let info = marker.export(vec![memory.address()]).unwrap();
        assert_eq!(refusal(&info, HUGE_PAGE), None);
        assert_eq!(refusal(&info, HUGE_PAGE + 1), Some(Cause::Unavailable));
        assert_eq!(refusal(&info, u64::MAX), Some(Cause::Protocol));
        assert_eq!(refusal(&marker.export(Vec::new()).unwrap(), 1), Some(Cause::Protocol));
        let (locator, addresses) = (marker.0.locator(), vec![memory.address()]);
        let tokenless = Export { marker: locator, marker_address: memory.address(), addresses };
        let tokenless = wire::encode(&(0u8, tokenless)).unwrap();
        assert_eq!(refusal(&tokenless, HUGE_PAGE), Some(Cause::Unavailable));
        drop(marker);
        assert_eq!(refusal(&info, HUGE_PAGE), Some(Cause::Unavailable));
    }

    #[test]
    fn a_read_that_ends_early_fails() {
        let (memory, mut target) = (half(), [1u8; 64]);
        let mut read_at = |offset| {
            let place = |address| Place { address, block: 0, head: 0, token: 1 };
            let (src, dst) = (place(memory.address() + offset), place(target.as_mut_ptr() as u64));
            let copy =
                HeadCopy { src, dst, heads: 1, head_bytes: 1, number: 0, token_major: false };
            let span = Span { tokens: 64, ..Span::default() };
            // SAFETY: the destination is `target`.
            let result = unsafe {
                read(std::process::id(), &Tile::new(vec![copy], vec![span].into(), 0..1))
            };
            result.map_err(|error| error.cause())
        };
        assert_eq!(read_at(HUGE_PAGE - 63), Err(Cause::PeerLost));
        assert_eq!(read_at(HUGE_PAGE - 64), Ok(()));
        assert_eq!(target, [0; 64]);
    }
}
