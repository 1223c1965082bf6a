//! What the two ends of a link swap before they join.

use sha2::{Digest, Sha256};

use crate::Result;
use crate::error::error;

const CHECKSUM_BYTES: usize = 32;

/// On the wire: the token, the address, and a checksum of both. UCX parses an address without
/// knowing its length, so a damaged one must never reach it.
pub struct UcxConnectInfo {
    pub token: u64,
    pub address: Vec<u8>,
}

impl UcxConnectInfo {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [&self.token.to_le_bytes()[..], &self.address].concat();
        bytes.extend(Sha256::digest(&bytes));
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        bytes
            .split_last_chunk::<CHECKSUM_BYTES>()
            .filter(|(body, checksum)| Sha256::digest(body)[..] == checksum[..])
            .and_then(|(body, _)| body.split_first_chunk())
            .filter(|(_, address)| !address.is_empty())
            .map(|(token, address)| Self {
                token: u64::from_le_bytes(*token),
                address: address.to_vec(),
            })
            .ok_or_else(|| error!(Protocol, "the peer's UCX connect info is damaged"))
    }
}
