//! Turns a fuzzer's bytes into kvferry's values.

mod dice;
mod layouts;
mod messages;

pub use dice::Dice;
pub use layouts::Model;
pub use messages::{SEND_TOKENS, carry};
