//! What kvferry promises, checked through its public interface.
//!
//! The cases in [`cases`] run on every route, that is, every back end and pairing of memories.
//! The other modules check what no back end has a part in.

#[path = "../support/mod.rs"]
mod support;

mod agreement;
mod cases;
mod engines;
mod generation_first;
mod models;
mod planner;
mod polls;
mod properties;
mod route;
mod upstream;
mod workflows;

use std::fmt::Debug;

use kvferry::{Cause, Failed};

/// The failure that a request must have ended in.
#[track_caller]
fn failure<T: Debug, B: Debug>(outcome: Result<T, Failed<B>>, cause: Cause) -> Failed<B> {
    let failed = outcome.unwrap_err();
    assert_eq!(failed.error().cause(), cause, "{failed}");
    failed
}
