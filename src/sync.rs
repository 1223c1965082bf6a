//! The primitives between handles and the driver: the standard library's, or loom's in its tests.

#[cfg(all(test, kvferry_loom))]
use loom as source;
#[cfg(not(all(test, kvferry_loom)))]
use std as source;

pub use source::sync::atomic::{AtomicBool, AtomicU64};
pub use source::sync::{Condvar, Mutex, MutexGuard};
pub use source::thread::yield_now;
