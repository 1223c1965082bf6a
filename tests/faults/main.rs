//! What happens when requests are given up, peers die or misbehave, and limits are reached.
//!
//! `docs/operations.md` lists each kind of fault with its tests. Deadlines are far away unless a
//! test sets one, so a request that fails here was told to, and did not merely time out.

#[path = "../support/mod.rs"]
mod support;

/// Makes a test of each function for each back end that needs nothing installed.
macro_rules! on_tcp_and_shm {
    ($($test:ident),* $(,)?) => {
        mod tcp {
            $(#[test] fn $test() { super::$test(kvferry::Backend::Tcp) })*
        }
        mod shm {
            $(#[test] fn $test() { super::$test(kvferry::Backend::Shm) })*
        }
    };
}

mod aborts;
mod authentication;
mod cancellation;
mod checksums;
mod data_sockets;
mod dialling;
mod forks;
mod holds;
mod identity;
mod idle;
mod independent;
mod joining;
mod layouts;
mod limits;
mod liveness;
mod load;
mod malformed;
mod negotiation;
mod netns;
mod observability;
mod ordering;
mod overload;
mod partitions;
mod processes;
mod receivers;
mod rig;
mod shortage;
mod shutdown;
mod teams;
mod versions;
mod waiting;
