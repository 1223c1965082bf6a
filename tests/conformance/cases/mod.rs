//! The cases that run on every [`Route`](crate::route::Route).

pub mod growth;
pub mod interruptions;
pub mod kinds;
pub mod lifecycle;
pub mod pages;
pub mod shapes;
pub mod sharing;
pub mod streaming;
pub mod sync;

use std::ops::Range;
use std::time::Duration;

use kvferry::{Lifetime, SendRequest, Streaming};

use crate::support::{Rank, dense, entries};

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
        let (group, id) = (&layout.groups()[buffer.group as usize], stream.id());
        let mut write = |content, tokens: Range<u32>| {
            let values = dense(content, buffer, entries(buffer, group, tokens.clone()));
            stream.write(buffer.layer, buffer.role, tokens, &values).unwrap();
        };
        // State and an opaque page change with every token, so an early copy of them is wrong.
        let unfinished = id + u64::from(total - tokens.end);
        if group.lifetime == Lifetime::Recurrent {
            write(unfinished, 0..1);
            continue;
        }
        write(id, tokens.clone());
        let page = group.tokens_per_block / buffer.kernel_blocks;
        if group.whole_blocks && !tokens.end.is_multiple_of(page) {
            write(unfinished, tokens.end - 1..tokens.end);
        }
    }
}

/// Opens a stream of blocks that are full already, with nothing marked ready.
pub fn held_back(rank: &Rank, id: u64, tokens: u32) -> Streaming {
    rank.respond_and_stream(SendRequest::new(id, rank.prefill(id, tokens))).unwrap()
}
