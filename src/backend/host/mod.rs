//! Copies and checksums in host memory.

mod backlog;
mod copier;
#[cfg(target_arch = "x86_64")]
mod stream;

use std::ptr;

pub use self::copier::HostCopier;
use super::digest;
use crate::layout::{End, Tile};

/// # Safety
/// The tile's source must be readable, and its destination writable and apart from the source.
/// A peer may be rewriting a mapped source, so no reference to it is ever made; what is read then
/// is garbage that no seal follows.
pub unsafe fn copy(tile: &Tile) {
    // A packed destination is read again at once, and so may a small request be.
    #[cfg(target_arch = "x86_64")]
    if tile.packed() != Some(End::Dst) && tile.bytes() >= 64 << 10 {
        // SAFETY: the caller makes the same promise.
        return unsafe { stream::copy(tile) };
    }
    // SAFETY: the caller makes the same promise.
    unsafe { copy_through_cache(tile) }
}

/// # Safety
/// As [`copy`].
unsafe fn copy_through_cache(tile: &Tile) {
    for runs in tile.all_runs() {
        // SAFETY: each run lies inside the tile.
        runs.for_each(|src, dst| unsafe {
            ptr::copy_nonoverlapping(src as *const u8, dst as *mut u8, runs.bytes as usize);
        });
    }
}

/// # Safety
/// That end of the tile must be readable.
pub unsafe fn checksum(tile: &Tile, end: End) -> u64 {
    let mut sum = 0u64;
    for copy in tile.copies() {
        for span in tile.spans() {
            let cell = tile.cell(end, copy, span);
            for head in 0..copy.heads {
                for token in 0..span.tokens {
                    let row =
                        cell.address + u64::from(head) * cell.head + u64::from(token) * cell.token;
                    let salt = digest::row_salt(copy.number, head, span.position + token);
                    // SAFETY: the row lies inside the tile.
                    sum = sum.wrapping_add(unsafe {
                        row_sum(row as *const u8, copy.head_bytes as usize, salt)
                    });
                }
            }
        }
    }
    sum
}

/// # Safety
/// `row` must be readable for `bytes`.
unsafe fn row_sum(row: *const u8, bytes: usize, salt: u64) -> u64 {
    let (words, rest) = (bytes / 8, bytes % 8);
    let mut sum = 0u64;
    for index in 0..words {
        // SAFETY: the word lies inside the row.
        let word = u64::from_le_bytes(unsafe { row.add(index * 8).cast::<[u8; 8]>().read() });
        sum = sum.wrapping_add(digest::term(salt, index as u64, word));
    }
    if rest > 0 {
        let mut word = [0; 8];
        // SAFETY: these are the row's last bytes, and they fit in a word.
        unsafe { ptr::copy_nonoverlapping(row.add(words * 8), word.as_mut_ptr(), rest) };
        sum = sum.wrapping_add(digest::term(salt, words as u64, u64::from_le_bytes(word)));
    }
    sum
}
