//! Makes up a cache that moves in contiguous runs of one size.

use anyhow::Result;
use kvferry::limits::{MAX_HEAD_BYTES, MAX_TOKENS};

use crate::cache::Source;
use crate::exit::{BadInput, require};
use crate::job::{Axes, Sharding, Workload};
use crate::shape::Shape;

// Llama 3 8B's figures, which are kept as far as the sizes allow.
const BUFFERS: u64 = 64;
const HEADS: u64 = 8;
const BLOCK_TOKENS: u64 = 16;
const HEAD_BYTES: u64 = 256;

/// The largest divisor of `number` up to `limit`.
fn divisor(number: u64, limit: u64) -> u64 {
    (1..=limit).rfind(|&it| number.is_multiple_of(it)).unwrap_or(1)
}

pub fn workload(fragment: u64, total: u64, whole_blocks: bool) -> Result<Workload> {
    require!(fragment <= total, "--fragment {fragment} is more than --total {total}");
    let (count, head_block) = (total / fragment, BLOCK_TOKENS * HEAD_BYTES);
    // From token-major to head-major, no two rows stay neighbours.
    let sliced =
        fragment < head_block && !whole_blocks && count.is_multiple_of(HEADS * BLOCK_TOKENS);
    let (heads, head_bytes, block_tokens) = if sliced {
        (HEADS, fragment, BLOCK_TOKENS)
    } else if fragment.is_multiple_of(head_block) {
        let heads = divisor(fragment / head_block, HEADS);
        (heads, HEAD_BYTES, fragment / HEAD_BYTES / heads)
    } else {
        let head_bytes = divisor(fragment, fragment.min(MAX_HEAD_BYTES.into()));
        (1, head_bytes, fragment / head_bytes)
    };
    let blocks = if sliced { count / (HEADS * BLOCK_TOKENS) } else { count };
    let buffers = divisor(blocks, BUFFERS);
    let tokens = u32::try_from(blocks / buffers * block_tokens).ok().filter(|&it| it <= MAX_TOKENS);
    let tokens = tokens.ok_or_else(|| {
        BadInput(format!("--total {total} needs more than a request's {MAX_TOKENS} tokens"))
    })?;
    let (buffers, heads, head_bytes) = (buffers as u32, heads as u32, head_bytes as u32);
    let shape = Shape { dp: 1, tp: 1, pp: 1, cp: 1 };
    let sharding = |axes| Sharding { shape, axes, block_tokens: block_tokens as u32 };
    Ok(Workload {
        source: Source::Bytes { buffers, heads, head_bytes, tokens },
        ctx: sharding(if sliced { Axes::Nhd } else { Axes::Hnd }),
        r#gen: sharding(Axes::Hnd),
    })
}
