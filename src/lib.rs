//! Moves an LLM's paged KV cache from prefill ranks to decode ranks.
// The private modules that `internals` opens are no documented surface.
#![cfg_attr(feature = "internals", allow(missing_docs))]

mod backend;
mod error;
mod layout;
pub mod limits;
mod proto;
mod readiness;

pub use error::{Cause, Error, Origin, Result};
pub use layout::{
    Buffer, Element, Geometry, Group, Layout, Lifetime, Order, Paging, Role, Shard, Stripe, Tensor,
};
pub use proto::{Aux, RequestId, Side, Ticket};
pub use readiness::{Readiness, Trigger};

/// Private modules, for this repository's models and fuzzers. They may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub mod backend {
        pub use crate::backend::*;
    }
    pub mod layout {
        pub use crate::layout::*;
    }
    pub mod proto {
        pub use crate::proto::*;
    }
}
