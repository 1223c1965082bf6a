//! Chunks as UCX active messages that the receiver accepts.

use std::os::fd::RawFd;

use super::Carrier;
use crate::Result;
use crate::error::error;

/// One UCX context and worker, shared by all of a rank's links.
pub struct Worker;

/// One end of a link that has not met the other yet.
pub struct HalfLink;

impl Worker {
    /// Loads UCX. With `loopback_only`, it uses no other network device unless the user names one.
    pub fn open(_loopback_only: bool, _device: Option<&super::cuda::Device>) -> Result<Self> {
        Err(error!(Unavailable, "UCX is not built yet"))
    }

    /// The library's version and path.
    pub fn describe(&self) -> String {
        String::new()
    }

    /// Whether chunks may be in device memory.
    pub fn takes_device_memory(&self) -> bool {
        false
    }

    /// Becomes readable, after [`arm`](Self::arm), when there is work.
    pub fn descriptor(&self) -> RawFd {
        -1
    }

    /// Does a bounded amount of work. Returns whether there was any.
    pub fn progress(&self) -> bool {
        false
    }

    /// The driver is about to sleep. Returns false if it should call `progress` again instead.
    pub fn arm(&self) -> bool {
        true
    }

    pub fn half_link(&self) -> Result<HalfLink> {
        Ok(HalfLink)
    }
}

impl HalfLink {
    /// What the other end passes to [`join`](Self::join).
    pub fn card(&self) -> Vec<u8> {
        Vec::new()
    }

    pub fn join(self, _peer_card: &[u8]) -> Result<Box<dyn Carrier>> {
        Err(error!(Unavailable, "UCX is not built yet"))
    }
}
