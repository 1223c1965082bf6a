//! The back ends' names.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::error::{error, printable};

/// A way of moving bytes. Its `Ord` serves for map keys and says nothing about speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Backend {
    /// Gen maps ctx's device pool by CUDA IPC, and one kernel reshards it. One host.
    Cuda,
    /// Gen copies once from ctx's host pool, on one host. It maps memory that kvferry allocated, and
    /// has the kernel read an engine's own.
    Shm,
    /// Chunks travel as UCX active messages.
    Ucx,
    /// Chunks travel on the link's own socket. It works everywhere.
    Tcp,
}

impl Backend {
    /// Every back end, fastest first.
    pub const ALL: &[Self] = &[Self::Cuda, Self::Shm, Self::Ucx, Self::Tcp];

    /// The name that it prints as and parses from.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Shm => "shm",
            Self::Ucx => "ucx",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let known = Self::ALL.iter().copied().find(|backend| backend.name() == name);
        known.ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|backend| backend.name()).collect();
            error!(InvalidInput, "`{}` is none of {}", printable(name), names.join(" "))
        })
    }
}
