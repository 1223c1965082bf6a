//! Copies that bypass the cache. Ordinary stores first read each line that they overwrite, which
//! wastes a third of the memory's bandwidth on blocks that nobody reads soon.

use std::arch::x86_64::{
    __m128i, _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128,
};
use std::ptr;

use crate::layout::Tile;

const LINE: u64 = 64;

/// How many runs the prefetches are ahead by, and how much of each run they cover. The processor
/// foresees the rest of a run, but not the jump to the next.
const AHEAD: usize = 8;
const PREFETCHED_BYTES: u64 = 512;

/// # Safety
/// As [`super::copy`].
pub unsafe fn copy(tile: &Tile) {
    let (mut queue, mut queued) = ([(0, 0, 0); AHEAD], 0);
    for runs in tile.all_runs() {
        runs.for_each(|src, dst| {
            for offset in (0..runs.bytes.min(PREFETCHED_BYTES)).step_by(LINE as usize) {
                // SAFETY: every x86-64 processor has SSE, and a prefetch cannot fault.
                unsafe { _mm_prefetch::<_MM_HINT_T0>((src + offset) as *const i8) };
            }
            let oldest = std::mem::replace(&mut queue[queued % AHEAD], (src, dst, runs.bytes));
            queued += 1;
            // SAFETY: a run is empty or lies inside the tile.
            unsafe { copy_run(oldest) };
        });
    }
    // SAFETY: as above. The fence orders these stores before whatever reports the copy's end.
    unsafe {
        queue.into_iter().for_each(|run| copy_run(run));
        _mm_sfence();
    }
}

/// # Safety
/// The run must be readable at its source and writable at its destination. A fence must follow.
#[inline]
unsafe fn copy_run((src, dst, bytes): (u64, u64, u64)) {
    // SAFETY: every access lies inside the run, and the streaming stores are aligned.
    unsafe {
        if !(dst | bytes).is_multiple_of(LINE) {
            // Streaming a part of a line is slower than an ordinary store.
            return ptr::copy_nonoverlapping(src as *const u8, dst as *mut u8, bytes as usize);
        }
        for line in 0..bytes / LINE {
            let (from, to) =
                ((src + line * LINE) as *const __m128i, (dst + line * LINE) as *mut __m128i);
            for (index, value) in
                [0, 1, 2, 3].map(|index| (index, _mm_loadu_si128(from.add(index))))
            {
                _mm_stream_si128(to.add(index), value);
            }
        }
    }
}
