//! Messages about requests, as wire version 1 encodes them. The bytes follow the frame's number.

use crate::Result;
use crate::proto::{ToCtx, ToGen};
use crate::wire::{decode, encode};

pub fn encode_to_ctx(message: &ToCtx) -> Result<Vec<u8>> {
    encode(message)
}

pub fn decode_to_ctx(bytes: &[u8]) -> Result<ToCtx> {
    decode(bytes)
}

pub fn encode_to_gen(message: &ToGen) -> Result<Vec<u8>> {
    encode(message)
}

pub fn decode_to_gen(bytes: &[u8]) -> Result<ToGen> {
    decode(bytes)
}
