//! Back ends: the only code that touches a pool's bytes.

mod contract;
pub mod cuda;
mod digest;
pub mod host;
mod kind;
mod pages;
pub mod shm;
pub mod staging;
pub mod tcp;
pub mod ucx;

pub use contract::{Carrier, CarrierEvent, Copier, JobId, Mapping, Pieces, Task, Wake};
pub use kind::Backend;

pub use crate::wire::Label;
