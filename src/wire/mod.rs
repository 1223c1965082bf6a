//! Frames and their encoding: a little-endian `u32` length, then that many bytes of postcard.
#![forbid(unsafe_code)]

mod frame;
mod greeting;
mod size;
mod v1;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use frame::{Frame, Label, Member, Terms};
pub use greeting::{Greeting, Purpose, Secret, VERSION};
pub use size::{check_tables, check_want, frame_limit};

use crate::Result;
use crate::error::{ensure, error};

pub const LENGTH_BYTES: usize = 4;

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(cannot_encode)
}

fn cannot_encode(why: postcard::Error) -> crate::Error {
    error!(InvalidInput, "cannot encode: {why}")
}

/// Decodes one value that fills `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let decoded = postcard::take_from_bytes(bytes);
    let (value, rest) = decoded.map_err(|why| error!(Protocol, "a malformed message: {why}"))?;
    ensure!(rest.is_empty(), Protocol, "{} stray bytes after a message", rest.len());
    Ok(value)
}

/// Appends a frame in the newest version.
pub fn append_frame(frame: &Frame, stream: &mut Vec<u8>) -> Result<()> {
    append_frame_in(VERSION, frame, stream)
}

/// After an error, `stream` is as it was.
pub fn append_frame_in(version: u16, frame: &Frame, stream: &mut Vec<u8>) -> Result<()> {
    let start = stream.len();
    stream.extend([0; LENGTH_BYTES]);
    let length = append_body(version, frame, stream).inspect_err(|_| stream.truncate(start))?;
    stream[start..][..LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// Returns the body's length.
fn append_body(version: u16, frame: &Frame, stream: &mut Vec<u8>) -> Result<u32> {
    let start = stream.len();
    if version == 1 {
        stream.extend(v1::encode(frame)?);
    } else {
        postcard::to_io(frame, &mut *stream).map_err(cannot_encode)?;
    }
    let length = stream.len() - start;
    ensure!(
        length <= frame.limit(version),
        InvalidInput,
        "a frame of {length} bytes is over the limit"
    );
    Ok(length as u32)
}

/// The length that a frame announces, checked before any of it is stored (R1).
pub fn frame_length(prefix: [u8; LENGTH_BYTES], limit: usize) -> Result<usize> {
    let length = u32::from_le_bytes(prefix) as usize;
    ensure!(length <= limit, Protocol, "a frame of {length} bytes is over the limit of {limit}");
    Ok(length)
}

/// Splits off a frame in the newest version.
#[cfg(any(test, feature = "internals"))]
pub fn split_frame(stream: &[u8], limit: usize) -> Result<Option<(Frame, usize)>> {
    split_frame_in(VERSION, stream, limit)
}

/// The stream's first frame and the bytes that it took, if all of it is there.
pub fn split_frame_in(version: u16, stream: &[u8], limit: usize) -> Result<Option<(Frame, usize)>> {
    let Some((prefix, rest)) = stream.split_first_chunk() else { return Ok(None) };
    let Some(body) = rest.get(..frame_length(*prefix, limit)?) else { return Ok(None) };
    let frame = if version == 1 { v1::decode(body) } else { decode(body) }?;
    Ok(Some((frame, LENGTH_BYTES + body.len())))
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|why| error!(Backend, "no random numbers: {why}"))?;
    Ok(bytes)
}

pub fn random_id() -> Result<u64> {
    random().map(u64::from_le_bytes)
}
