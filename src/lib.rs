//! Moves an LLM's paged KV cache from prefill (*ctx*) ranks to decode (*gen*) ranks, and reshards
//! it on the way.
//!
//! Each rank describes its cache as a [`Layout`], puts it in a [`Pool`], and starts a
//! [`Transceiver`]. Ctx submits a send and gets a [`Ticket`]; gen receives with that ticket.
//!
//! A request's state is its type, so blocks cannot be read early, reused in flight or freed twice:
//!
//! | | INIT | IN_PROGRESS | COMPLETED | TRANS_ERROR |
//! |---|---|---|---|---|
//! | ctx | [`SendRequest`] | [`Sending`], [`Streaming`] | [`Sent`] | [`Failed`] |
//! | gen | [`ReceiveRequest`] | [`Receiving`] | [`Received`] | [`Failed`] |
//!
//! ```
#![doc = include_str!("../examples/quickstart.rs")]
//! ```
//!
//! # Beside another user of cudarc
//!
//! cudarc does not compile with two CUDA version features, and kvferry's default feature,
//! `cuda-12020`, names one. If your build already names a version for cudarc 0.19, depend on kvferry
//! with `default-features = false`. cudarc must load the driver at run time (`dynamic-loading`).
//!
//! # Stability
//!
//! Everything documented here is kept, with these exceptions:
//!
//! - The serde forms of [`Layout`], its parts and [`Aux`] follow the wire version. Do not store
//!   them. [`Ticket`] and [`Status`] are meant to be serialised, and `Status` may gain fields.
//! - Text for people may change: [`Error::detail`], `Debug` output, and the fields of [`Status`]
//!   that are in words.
//! - [`limits`] may rise, and [`Histogram`]'s buckets and [`Config`]'s tuning defaults may change.
//! - The `internals` and `bindings` features serve this repository's own tests and Python package,
//!   and promise nothing.
// The private modules that `internals` opens are no documented surface.
#![cfg_attr(feature = "internals", allow(missing_docs))]
// Detached requests are reached only through `bindings`. A build with it finds dead code.
#![cfg_attr(not(feature = "bindings"), allow(dead_code))]

#[cfg(not(target_os = "linux"))]
compile_error!("kvferry runs only on Linux");

mod api;
mod backend;
#[cfg(feature = "bindings")]
#[doc(hidden)]
pub mod bindings;
mod bounded;
mod config;
mod driver;
mod error;
#[cfg(test)]
mod golden;
mod layout;
pub mod limits;
mod observe;
mod pool;
mod proto;
mod readiness;
mod shared;
mod socket;
mod sync;
mod team;
mod wire;

pub use api::{
    Failed, Hold, Prepared, ReceiveFuture, ReceiveRequest, Received, Receiving, Report, SendFuture,
    SendRequest, Sending, Sent, State, Streaming, Transceiver, Wait,
};
pub use backend::Backend;
pub use config::Config;
pub use driver::probe;
pub use error::{Cause, Error, Origin, Result};
pub use layout::{
    Axis, Buffer, Element, Geometry, Group, Layout, Lifetime, Order, Paging, Role, Shard, Stripe,
    Tensor, View,
};
pub use observe::{
    Histogram, LinkStatus, Metrics, RequestStatus, Shipment, SideMetrics, Status, Survey,
};
pub use pool::{Filled, Lease, Memory, Pool, Region, Usage};
pub use proto::{Aux, RequestId, Side, Ticket};
pub use readiness::{Readiness, Trigger};
pub use team::{AllGather, Rendezvous, TcpAllGather};
pub use wire::Secret;

/// Private modules, for this repository's models and fuzzers. They may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
#[allow(missing_docs)]
pub mod internals {
    pub mod backend {
        pub use crate::backend::*;
    }
    pub mod shared {
        pub use crate::shared::*;
    }
    pub mod layout {
        pub use crate::layout::*;

        pub fn want(of: &Layout, tokens: u32, tables: &crate::proto::Tables) -> crate::proto::Want {
            of.want(tokens, tables)
        }
    }
    pub mod proto {
        pub use crate::proto::*;
    }
    pub mod wire {
        pub use crate::wire::*;
    }
}

#[cfg(doctest)]
#[doc = include_str!("../docs/layouts.md")]
mod layouts_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/workflows.md")]
mod workflows_page {}

#[cfg(doctest)]
#[doc = include_str!("../docs/engines.md")]
mod engines_page {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
