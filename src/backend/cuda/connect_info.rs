//! What an exporter tells its peers, and the checks on it that need no GPU.

use serde::{Deserialize, Serialize};

use crate::backend::descriptors::ServerKey;
use crate::error::{ensure, error};
use crate::limits::MAX_BUFFERS;
use crate::{Result, wire};

/// A `CUipcMemHandle`, which names one allocation for that allocation's life.
pub type IpcHandle = [[u8; 32]; 2];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportedRegion {
    /// All zeros if the region lies in the export's slabs.
    pub handle: IpcHandle,
    /// The region's place in the handle's allocation, or in the slabs.
    pub offset: u64,
    pub bytes: u64,
}

/// See [`vmm`](super::vmm).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExportedSlabs {
    pub server: ServerKey,
    pub sizes: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CudaConnectInfo {
    /// The kernel's boot id, which containers on one host share.
    pub host: String,
    /// Drawn at random for the exporting process, since containers reuse process ids.
    pub process: u64,
    /// Counts that process's exports.
    pub export: u64,
    pub regions: Vec<ExportedRegion>,
    /// Encoded after the rest and only if present, since wire version 1 has none.
    #[serde(skip)]
    pub slabs: Option<ExportedSlabs>,
}

impl CudaConnectInfo {
    pub fn encode(&self) -> Result<Vec<u8>> {
        match &self.slabs {
            None => wire::encode(self),
            Some(slabs) => wire::encode(&(self, slabs)),
        }
    }

    /// Reads a peer's connect info, which must be from `host` and offer regions of at least these sizes.
    pub fn decode(bytes: &[u8], host: &str, sizes: &[u64]) -> Result<Self> {
        let (mut connect_info, rest) =
            postcard::take_from_bytes::<Self>(bytes).map_err(|cause| {
                error!(Protocol, "the peer's CUDA connect info is malformed: {cause}")
            })?;
        connect_info.slabs = (!rest.is_empty()).then(|| wire::decode(rest)).transpose()?;
        ensure!(
            connect_info.host == host,
            Unavailable,
            "CUDA IPC cannot reach a peer on another host"
        );
        let (offered, needed) = (connect_info.regions.len(), sizes.len());
        ensure!(
            offered == needed && offered <= MAX_BUFFERS,
            Protocol,
            "the peer's CUDA connect info has {offered} regions, and its layout has {needed}"
        );
        for (index, (region, &size)) in connect_info.regions.iter().zip(sizes).enumerate() {
            check_size(index, region.bytes, size)?;
        }
        Ok(connect_info)
    }
}

pub fn check_size(index: usize, has: u64, needs: u64) -> Result<()> {
    ensure!(has >= needs, Protocol, "the peer's region {index} has {has} bytes, and needs {needs}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cause;

    #[test]
    fn only_whole_connect_info_from_this_host_with_large_enough_regions_is_read() {
        let region = ExportedRegion { handle: [[7; 32]; 2], offset: 512, bytes: 4096 };
        let (host, regions) = ("here".into(), vec![region]);
        let mut connect_info =
            CudaConnectInfo { host, process: 1, export: 2, regions, slabs: None };
        let bytes = connect_info.encode().unwrap();
        assert_eq!(CudaConnectInfo::decode(&bytes, "here", &[4096]), Ok(connect_info.clone()));
        let with_slabs = [&bytes[..], &[3, 4, 2, 5, 6]].concat();
        connect_info.slabs =
            Some(ExportedSlabs { server: wire::decode(&[3, 4]).unwrap(), sizes: vec![5, 6] });
        assert_eq!(connect_info.encode().unwrap(), with_slabs);
        assert_eq!(CudaConnectInfo::decode(&with_slabs, "here", &[4096]), Ok(connect_info));

        let cause = |bytes: &[u8], host, sizes| {
            CudaConnectInfo::decode(bytes, host, sizes).unwrap_err().cause()
        };
        assert_eq!(cause(&bytes, "there", &[4096]), Cause::Unavailable);
        for sizes in [&[4097][..], &[], &[1, 1]] {
            assert_eq!(cause(&bytes, "here", sizes), Cause::Protocol);
        }
        for length in 0..bytes.len() {
            assert_eq!(cause(&bytes[..length], "here", &[4096]), Cause::Protocol);
        }
        assert_eq!(cause(&[&bytes[..], &[0]].concat(), "here", &[4096]), Cause::Protocol);
    }
}
