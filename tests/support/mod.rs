//! Teams of ranks in one process, and an oracle for every byte of their pools.
//!
//! ```ignore
//! let model = Geometry::attention(4, 4, 16, Element::Bf16);
//! let ctx = Spec::new(&model).shape(2, 2).over(Backend::Tcp).start();
//! let decode = Spec::new(&model).shape(4, 1).start();
//! transfer(&ctx, &decode, 1, 30);
//! ```
// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

mod gather;
mod oracle;
mod rank;
mod team;

use std::time::{Duration, Instant};

pub use gather::ThreadGather;
pub use oracle::{BLANK, Image, Tables, dense, entries, extent, is_kept, tokens_of};
pub use rank::{Rank, Storage, pool};
pub use team::{Spec, Team, complete, transfer};

/// A bound that only a hang reaches, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for something that no call reports.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let until = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < until, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs `work` on each item, each on a thread of its own, as ranks do.
pub fn together<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
