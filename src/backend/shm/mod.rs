//! Host memory that a process of the same user can map read-only.
//!
//! A segment is an anonymous file, so nothing outlives its process. A peer opens it through
//! `/proc`, which the kernel allows only to the same user.

pub mod private;

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::mm::ProtFlags;
use serde::{Deserialize, Serialize};

use super::Mapping;
use super::pages::{HUGE_PAGE, Mmap};
use crate::error::{ensure, error, from_os};
use crate::{Cause, Result, wire};

/// Where a peer finds a segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Locator {
    process: u32,
    descriptor: u32,
    /// Part of the file's name, so that a reused process id or descriptor is never mistaken for it.
    token: u64,
}

fn file_name(token: u64) -> String {
    format!("kvferry-{token:016x}")
}

#[derive(Debug)]
pub struct Segment {
    file: File,
    pages: Mmap,
    token: u64,
}

impl Segment {
    pub fn create(bytes: u64) -> Result<Self> {
        let token = wire::random_id()?;
        let create = || -> std::io::Result<Self> {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(rustix::fs::memfd_create(file_name(token), flags)?);
            rustix::fs::fchmod(&file, Mode::RUSR)?;
            file.set_len(bytes)?;
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            let pages = Mmap::of_file(&file, bytes, ProtFlags::READ | ProtFlags::WRITE)?;

            // Scattered copies spend much of their time on page walks without huge pages. The
            // kernel makes one only around a page that has been written.
            for at in (0..bytes / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
                file.write_all_at(&[0], at)?;
            }
            pages.collapse(bytes / HUGE_PAGE * HUGE_PAGE);
            // Running out of memory is an error now, and not a signal at the first write.
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes)?;
            Ok(Self { file, pages, token })
        };
        let memory = rustix::system::sysinfo();
        let installed = memory.totalram.saturating_mul(memory.mem_unit.into());
        ensure!(bytes <= installed, InvalidInput, "{bytes} bytes is more than this host's memory");
        create()
            .map_err(|why| error!(Backend, "cannot allocate {bytes} bytes of host memory: {why}"))
    }

    pub fn address(&self) -> u64 {
        self.pages.address()
    }

    pub fn locator(&self) -> Locator {
        let descriptor = self.file.as_raw_fd() as u32;
        Locator { process: std::process::id(), descriptor, token: self.token }
    }
}

struct Mapped {
    _maps: Vec<Mmap>,
    bases: Vec<u64>,
}

impl Mapping for Mapped {
    fn bases(&self) -> &[u64] {
        &self.bases
    }
}

/// Maps the segments of a peer's connect info, which must have at least these sizes.
pub fn import(connect_info: &[u8], sizes: &[u64]) -> Result<Box<dyn Mapping>> {
    let locators: Vec<Locator> = wire::decode(connect_info)?;
    ensure!(locators.len() >= sizes.len(), Protocol, "the connect info has too few regions");
    let maps = locators.iter().zip(sizes).map(|(locator, &size)| map(locator, size));
    let maps = maps.collect::<Result<Vec<_>>>()?;
    let bases = maps.iter().map(Mmap::address).collect();
    Ok(Box::new(Mapped { _maps: maps, bases }))
}

fn map(locator: &Locator, size: u64) -> Result<Mmap> {
    let is_segment = |path: &str| {
        let expected = format!("/memfd:{} (deleted)", file_name(locator.token));
        std::fs::read_link(path).is_ok_and(|target| target.as_os_str() == expected.as_str())
    };
    let path = format!("/proc/{}/fd/{}", locator.process, locator.descriptor);
    ensure!(is_segment(&path), Unavailable, "ctx is on another host, user or process namespace");
    let failed = |why| from_os(Cause::Unavailable, "cannot map ctx's pool", &why);
    let file = File::open(&path).map_err(failed)?;
    // A file that could shrink would turn a read into a fatal signal.
    let fixed = rustix::fs::fcntl_get_seals(&file).is_ok_and(|it| it.contains(SealFlags::SHRINK));
    ensure!(
        is_segment(&format!("/proc/self/fd/{}", file.as_raw_fd()))
            && fixed
            && file.metadata().map_err(failed)?.len() >= size,
        Protocol,
        "ctx's segment is not what its layout describes"
    );
    Mmap::of_file(&file, size.max(1), ProtFlags::READ).map_err(failed)
}
