//! Device memory: allocation, the gather kernel, CUDA IPC and readiness events.

mod connect_info;
mod context;
mod copier;
mod device;
mod ipc;
mod launcher;
mod memory;
mod readiness;
mod ring;
mod step;
mod stream;
#[cfg(test)]
mod tests;
mod waiter;

pub use device::Device;
pub use ipc::Export;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
