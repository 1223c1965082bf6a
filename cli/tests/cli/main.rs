//! Runs the `kvferry` binary as its users do.

mod bad_input;
mod bench;
mod faults;
mod fixture;
mod hosts;
mod input;
mod run;
mod soak;
mod transfer;
