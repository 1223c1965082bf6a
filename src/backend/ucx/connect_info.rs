//! What the two ends of a link swap before they join.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::error;
use crate::{Result, Side, wire};

const CHECKSUM_BYTES: usize = 32;

/// On the wire: these in order, and a checksum of them. UCX parses an address without knowing its
/// length, so a damaged one must never reach it.
#[derive(Clone, Debug, PartialEq)]
pub struct UcxConnectInfo {
    pub token: u64,
    /// Since wire version 2.
    pub traits: Option<Traits>,
    pub address: Vec<u8>,
}

/// What an end says of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    /// Names the worker, if other links use it too.
    pub shared_worker: Option<u64>,
    /// From ctx: how many endpoints to gen's worker its own had made before this link's.
    pub ordinal: u64,
    pub verbs: bool,
    /// The pool's GPU, if UCX can move its memory.
    pub gpu: Option<Gpu>,
    /// The largest chunk that it can stage on the host.
    pub host_chunk: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub id: [u8; 16],
    /// A random number for the process, within which UCX has no CUDA IPC.
    pub process: u64,
    /// The GPUs whose memory it can map, itself included.
    pub readable: Vec<[u8; 16]>,
    /// Whether UCX has CUDA IPC.
    pub ipc: bool,
    /// Whether an RDMA adapter can reach its memory.
    pub direct: bool,
}

impl Traits {
    /// Only if gen can fetch with this end's chunks there. UCX would otherwise copy device memory
    /// 8 KiB at a time.
    pub fn stages_on_device(&self, side: Side, peer: &Self) -> bool {
        let Some(ours) = &self.gpu else { return false };
        let mapped = peer.gpu.as_ref().is_some_and(|theirs| {
            let (source, reader) = if side == Side::Ctx { (ours, theirs) } else { (theirs, ours) };
            source.process != reader.process
                && source.ipc
                && reader.ipc
                && reader.readable.contains(&source.id)
        });
        mapped || ours.direct && peer.verbs
    }
}

impl UcxConnectInfo {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let traits = self.traits.as_ref().map(wire::encode).transpose()?.unwrap_or_default();
        let mut bytes = [&self.token.to_le_bytes()[..], &traits, &self.address].concat();
        bytes.extend(Sha256::digest(&bytes));
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8], has_traits: bool) -> Result<Self> {
        let parse = || {
            let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>()?;
            (Sha256::digest(body)[..] == checksum[..]).then_some(())?;
            let (token, rest) = body.split_first_chunk()?;
            let (traits, address) = match has_traits {
                true => postcard::take_from_bytes(rest).map(|(it, rest)| (Some(it), rest)).ok()?,
                false => (None, rest),
            };
            let (token, address) = (u64::from_le_bytes(*token), address.to_vec());
            (!address.is_empty()).then_some(Self { token, traits, address })
        };
        parse().ok_or_else(|| error!(Protocol, "the peer's UCX connect info is damaged"))
    }
}
