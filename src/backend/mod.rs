//! Back ends: the only code that touches a pool's bytes.

mod chores;
mod contract;
pub mod cuda;
mod descriptors;
mod digest;
pub mod host;
mod kind;
mod pages;
mod sample;
pub mod scarcity;
pub mod shm;
pub mod staging;
pub mod tcp;
pub mod ucx;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use chores::{Chores, Pending};
pub use contract::{Carrier, CarrierEvent, Copier, JobId, Mapping, Path, Pieces, Task, Wake};
pub use kind::Backend;

pub use crate::wire::Label;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
