//! Device memory: allocation, the gather kernel, CUDA IPC and readiness events.

mod connect_info;
mod context;
mod copier;
mod device;
mod ipc;
mod launcher;
mod library;
mod memory;
mod peers;
mod readiness;
mod ring;
mod step;
mod stream;
#[cfg(test)]
mod tests;
mod vmm;
mod waiter;

pub use device::Device;
pub use ipc::Export;

use super::lock;
