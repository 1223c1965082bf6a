//! Blocking calls that release the GIL and answer signals.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;

use crate::error::Result;

/// The longest that a signal waits for its handler.
pub const SLICE: Duration = Duration::from_millis(50);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a bounded call that cannot be cut into slices, such as a start or a shutdown, on a thread of its
/// own. If a signal handler raises, the call still runs to its end and its result is dropped.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    call: impl FnOnce() -> kvferry::Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = channel();
    let thread = std::thread::Builder::new()
        .name("kvferry-call".into())
        .spawn(move || drop(sender.send(call())))?;
    let receiver = Mutex::new(receiver);
    loop {
        match py.detach(|| lock(&receiver).recv_timeout(SLICE)) {
            Ok(result) => return Ok(result?),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                std::panic::resume_unwind(thread.join().expect_err("it ended without a result"))
            }
        }
    }
}
