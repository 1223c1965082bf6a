//! The primitives between the driver and other threads: the standard library's, or loom's in its tests.

#[cfg(all(test, kvferry_loom))]
use loom as source;
#[cfg(not(all(test, kvferry_loom)))]
use std as source;

pub use source::sync::atomic::AtomicBool;
pub use source::sync::{Condvar, Mutex, MutexGuard};
pub use source::thread::yield_now;

/// Like the driver's eventfd, it keeps a wake-up that comes before the sleep.
#[cfg(all(test, kvferry_loom))]
#[derive(Default)]
pub struct DriverWaker(Mutex<bool>, Condvar);

#[cfg(all(test, kvferry_loom))]
impl DriverWaker {
    pub fn sleep(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

#[cfg(all(test, kvferry_loom))]
impl std::task::Wake for DriverWaker {
    fn wake(self: std::sync::Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}
