//! Which other GPUs this one can read, and whether it reads them right.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice, CUuuid};

use super::context::{Fault, call};
use super::{Device, lock};
use crate::Result;
use crate::backend::sample;
use crate::error::error;
use crate::layout::{End, HeadCopy, Place, Span, Tile};

fn handle(ordinal: u32) -> Result<CUdevice, Fault> {
    let mut device = 0;
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGet(&mut device, ordinal as i32)) }.map(|()| device)
}

fn uuid(ordinal: u32) -> Result<[u8; 16], Fault> {
    let mut id = CUuuid { bytes: [0; 16] };
    // SAFETY: the output is a local. This form tells MIG instances apart.
    unsafe { call!(cuDeviceGetUuid_v2(&mut id, handle(ordinal)?)) }?;
    Ok(id.bytes.map(|byte| byte.to_ne_bytes()[0]))
}

fn count() -> Result<u32, Fault> {
    let mut count = 0;
    // SAFETY: the output is a local.
    unsafe { call!(cuDeviceGetCount(&mut count)) }.map(|()| count as u32)
}

pub(super) fn name(ordinal: u32) -> Result<String, Fault> {
    let mut name = [0u8; 256];
    // SAFETY: the output is a local, and its length is stated.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 256, handle(ordinal)?)) }?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
}

/// The other GPUs whose memory this one can map.
fn peers(own: u32) -> Result<Vec<u32>, Fault> {
    let mut peers = Vec::new();
    for other in (0..count()?).filter(|&other| other != own) {
        let mut can = 0;
        // SAFETY: the output is a local.
        unsafe { call!(cuDeviceCanAccessPeer(&mut can, handle(own)?, handle(other)?)) }?;
        peers.extend((can != 0).then_some(other));
    }
    Ok(peers)
}

impl Device {
    /// Its name in every process.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        Ok(uuid(self.context.ordinal)?)
    }

    /// This process's number, as its exports have it.
    pub fn process(&self) -> Result<u64> {
        Ok(super::ipc::identity()?.1)
    }

    /// Each visible GPU's name, and the others whose memory it can map. It opens none of them.
    pub fn visible_gpus(&self) -> Result<Vec<(String, Vec<u32>)>> {
        (0..count()?).map(|ordinal| Ok((name(ordinal)?, peers(ordinal)?))).collect()
    }

    /// The [names](Self::uuid) of the GPUs whose memory it can map.
    pub fn readable_gpus(&self) -> Result<Vec<[u8; 16]>> {
        let own = self.context.ordinal;
        [own].into_iter().chain(peers(own)?).map(|ordinal| Ok(uuid(ordinal)?)).collect()
    }

    /// What a peer passes to [`check_sample`](Self::check_sample).
    pub fn export_sample(self: &Arc<Self>) -> Result<Vec<u8>> {
        let mut exported = lock(&self.sample);
        if let Some(export) = &*exported {
            return Ok(export.connect_info().to_vec());
        }
        let bytes = sample::BYTES as u64;
        let memory = self.allocate(bytes).map_err(|why| error!(Busy, "{}", why.detail()))?;
        // SAFETY: the memory is new, and has that size.
        unsafe { self.write(memory.address(), &sample::bytes()) }?;
        let export = self.export(&[(memory.address(), bytes)], Arc::new(memory))?;
        Ok(exported.insert(export).connect_info().to_vec())
    }

    /// Maps a peer's test bytes and reads them with the gather kernel, as a transfer would. A plain
    /// copy could take another way.
    pub fn check_sample(self: &Arc<Self>, connect_info: &[u8]) -> Result<()> {
        const ROW: u32 = 256;
        let mapping = self.import(connect_info, &[sample::BYTES as u64])?;
        let place = Place { address: mapping.bases()[0], block: 0, head: 0, token: ROW.into() };
        let (src, dst, tokens) = (place, place, sample::BYTES as u32 / ROW);
        let copy = HeadCopy { src, dst, heads: 1, head_bytes: ROW, number: 0, token_major: true };
        let (src_block, dst_block, src_token, dst_token, position, before) = Default::default();
        let span = Span { src_block, dst_block, src_token, dst_token, tokens, position, before };
        let (tile, mut read) =
            (Tile::new(vec![copy], Arc::new(vec![span]), 0..1), vec![0; sample::BYTES]);
        // SAFETY: the mapping and the array both have the tile's size.
        unsafe { self.exchange(tile, End::Dst, read.as_mut_ptr() as u64) }?;
        sample::check(&read)
    }
}
