//! Host mappings that start on a huge page's boundary, so that the kernel can use huge pages.

use std::ffi::c_void;
use std::fs::File;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

pub const HUGE_PAGE: u64 = 2 << 20;

#[derive(Debug)]
pub struct Mmap {
    /// The address and length of the reserved range that the mapping lies in.
    reserved: (usize, usize),
    address: u64,
}

impl Mmap {
    /// Zeroed private memory, which costs nothing until it is used.
    pub fn anonymous(bytes: u64) -> io::Result<Self> {
        let length = (bytes + HUGE_PAGE) as usize;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel chooses a free range.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, access, flags) }? as usize;
        Ok(Self { reserved: (start, length), address: (start as u64).next_multiple_of(HUGE_PAGE) })
    }

    /// A file's first `bytes`, shared with whoever else maps them.
    pub fn of_file(file: &File, bytes: u64, access: ProtFlags) -> io::Result<Self> {
        let (pages, flags) = (Self::anonymous(bytes)?, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces part of the range that was just reserved, which nothing uses.
        unsafe { mm::mmap(pages.address as *mut c_void, bytes as usize, access, flags, file, 0) }?;
        Ok(pages)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Asks for huge pages behind the first `bytes`. A kernel that has none leaves them as they are.
    pub fn collapse(&self, bytes: u64) {
        const MADV_COLLAPSE: i32 = 25;
        // SAFETY: this advice changes neither the contents nor the protection of any page.
        unsafe { libc::madvise(self.address as *mut c_void, bytes as usize, MADV_COLLAPSE) };
    }
}

impl Drop for Mmap {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own. Unmapping a whole mapping cannot fail.
        let _ = unsafe { mm::munmap(self.reserved.0 as *mut c_void, self.reserved.1) };
    }
}
