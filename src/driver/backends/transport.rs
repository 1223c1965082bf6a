//! From one end's half of a back end, and the peer's terms, to a link's transport.

use std::rc::Rc;

use super::provider::{Half, Join, Resources};
use crate::backend::staging::Arena;
use crate::backend::{Carrier, Mapping};
use crate::error::ensure;
use crate::layout::Layout;
use crate::wire::Terms;
use crate::{Backend, Result};

/// Chunks and copies on the host are sized to stay in a core's cache.
pub const HOST_CHUNK: u64 = 256 << 10;

/// A link has at most three large chunks in staging, so one stalled peer leaves room for others.
const CHUNKS_PER_ARENA: u64 = 4;

const LARGEST_CHUNK: u64 = 1 << 30;

/// How a link's bytes move.
pub enum TransportKind {
    /// The two ranks share no bytes.
    Idle,
    /// Gen reads ctx's pool. Only gen's end has the mapping.
    Mapped(Option<Box<dyn Mapping>>),
    Carried(Box<dyn Carrier>, Rc<Arena>),
}

/// What the two ends of a link have agreed on.
pub struct Transport {
    pub backend: Option<Backend>,
    pub kind: TransportKind,
    pub checksums: bool,
    /// The size that tiles are cut to.
    pub tile_bytes: u64,
    /// Whether a carrier can reach the pool's own memory.
    pub may_go_direct: bool,
}

impl Transport {
    pub const IDLE: Self = Self {
        backend: None,
        kind: TransportKind::Idle,
        checksums: false,
        tile_bytes: 1,
        may_go_direct: false,
    };

    /// Another tile may start while fewer bytes than this are in flight: three large tiles, or
    /// enough small ones to cover a rendezvous.
    pub fn window(&self) -> u64 {
        (2 * self.tile_bytes + 1).max(8 * HOST_CHUNK)
    }
}

/// One end's half of a back end, and the terms that it offers the peer.
pub struct Proposal {
    backend: Backend,
    pub terms: Terms,
    join: Join,
    on_device: bool,
}

/// A back end that is joined to the peer's, for a link that is not bound yet.
pub struct Attachment {
    pub transport: Transport,
    /// What moves the bytes, for people.
    pub description: String,
    /// This is ctx, and must keep its pool until gen has ended its stream.
    pub pins_pool: bool,
}

impl Attachment {
    pub const IDLE: Self =
        Self { transport: Transport::IDLE, description: String::new(), pins_pool: false };

    pub fn is_streamed(&self) -> bool {
        !matches!(self.transport.kind, TransportKind::Mapped(_))
    }
}

impl Proposal {
    pub(super) fn new(backend: Backend, half: Half, resources: &Resources) -> Self {
        let Half { connect_info, join } = half;
        let (on_device, checksums) =
            (resources.pool.device().is_some(), resources.config.checksums);
        let largest_chunk = match &join {
            Join::Mapped { .. } => LARGEST_CHUNK,
            Join::Carried { staging, .. } => LARGEST_CHUNK.min(staging.bytes() / CHUNKS_PER_ARENA),
        } as u32;
        let preferred_chunk = if on_device { largest_chunk } else { HOST_CHUNK as u32 };
        let terms = Terms { connect_info, checksums, preferred_chunk, largest_chunk };
        Self { backend, terms, join, on_device }
    }

    /// Joins this end to the peer's. Gen passes the layout of the pool that it may map.
    pub fn attach(self, theirs: &Terms, source: Option<&Layout>) -> Result<Attachment> {
        let Self { backend, terms: ours, join, on_device } = self;
        let preferred = ours.preferred_chunk.max(theirs.preferred_chunk);
        let chunk = u64::from(preferred.min(ours.largest_chunk).min(theirs.largest_chunk));
        ensure!(chunk >= HOST_CHUNK, Protocol, "chunks of {chunk} bytes are too small");
        let (kind, tile_bytes, description, pins_pool) = match join {
            Join::Mapped { import, tile_bytes, description, pins_pool } => {
                let mapping = source.map(|it| import(&theirs.connect_info, &it.region_sizes()));
                let kind = TransportKind::Mapped(mapping.transpose()?);
                (kind, tile_bytes, description.into(), pins_pool && source.is_none())
            }
            Join::Carried { connect, staging } => {
                let carrier = connect(&theirs.connect_info)?;
                let description = carrier.describe();
                (TransportKind::Carried(carrier, staging), chunk, description, false)
            }
        };
        let (backend, checksums) = (Some(backend), ours.checksums || theirs.checksums);
        let transport =
            Transport { backend, kind, checksums, tile_bytes, may_go_direct: !on_device };
        Ok(Attachment { transport, description, pins_pool })
    }
}
