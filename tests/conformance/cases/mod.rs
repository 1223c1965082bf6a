//! The cases that run on every [`Route`](crate::route::Route).

pub mod interruptions;
pub mod kinds;
pub mod lifecycle;
pub mod shapes;
pub mod streaming;
pub mod sync;

use std::ops::Range;
use std::time::Duration;

use kvferry::{Lifetime, SendRequest, Streaming};

use crate::support::{Rank, dense};

/// Long enough for something that must not happen to show, most of the time.
pub const MOMENT: Duration = Duration::from_millis(30);

/// Opens a stream whose blocks [`produce`] must fill completely.
pub fn open_stream(rank: &Rank, id: u64, tokens: u32) -> Streaming {
    let lease = rank.lease(0, tokens);
    rank.image().paint(id, tokens, lease.tables());
    rank.respond_and_stream(SendRequest::unfilled(id, lease)).unwrap()
}

/// Writes some layers and some of a request's `total` tokens, as a step of prefill does.
pub fn produce(
    rank: &Rank,
    stream: &mut Streaming,
    layers: Range<u32>,
    tokens: Range<u32>,
    total: u32,
) {
    let layout = rank.pool().layout();
    for buffer in layout.buffers().iter().filter(|buffer| layers.contains(&buffer.layer)) {
        let recurrent = layout.groups()[buffer.group as usize].lifetime == Lifetime::Recurrent;
        // State changes with every token, so an early copy of it is wrong.
        let content = stream.id() + if recurrent { u64::from(total - tokens.end) } else { 0 };
        let tokens = if recurrent { 0..1 } else { tokens.clone() };
        let values = dense(content, buffer, tokens.clone());
        stream.write(buffer.layer, buffer.role, tokens, &values).unwrap();
    }
}

/// Opens a stream of blocks that are full already, with nothing marked ready.
pub fn held_back(rank: &Rank, id: u64, tokens: u32) -> Streaming {
    rank.respond_and_stream(SendRequest::new(id, rank.prefill(id, tokens))).unwrap()
}
