//! The end-to-end checksum. It is a sum over words salted by their place in the request, so it
//! does not depend on blocks, strides or tiles, and a GPU can add it up in any order.
//!
//! It finds accidents, not forgeries. The CUDA kernel computes the same function.

const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

#[inline]
fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
    value ^ (value >> 32)
}

/// The salt of the row at a head route's `head`, counted from the head route's first, and a request's token.
#[inline]
pub fn row_salt(head_route: u32, head: u32, position: u32) -> u64 {
    mix(u64::from(head_route) << 48 | u64::from(head) << 24 | u64::from(position))
}

/// The term of a row's `index`-th little-endian word. A short last word is padded with zeros.
#[inline]
pub fn term(salt: u64, index: u64, word: u64) -> u64 {
    mix(word ^ salt.wrapping_add((index + 1).wrapping_mul(GOLDEN)))
}
