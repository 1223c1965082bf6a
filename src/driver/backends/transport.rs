//! From one end's half of a back end, and the peer's terms, to a link's transport.

use std::rc::Rc;
use std::sync::Arc;

use super::mapped::Mappings;
use super::provider::{Connected, ExportCheck, Half, Join, OwnPath, Resources};
use crate::backend::staging::Arena;
use crate::backend::{Carrier, Chores, Mapping, Path};
use crate::error::ensure;
use crate::layout::Layout;
use crate::wire::Terms;
use crate::{Backend, Result};

/// Chunks and copies on the host are sized to stay in a core's cache.
pub const HOST_CHUNK: u64 = 256 << 10;

/// A link has at most three large chunks in staging, so one stalled peer leaves room for others.
const CHUNKS_PER_ARENA: u64 = 4;

const LARGEST_CHUNK: u64 = 1 << 30;

pub fn largest_chunk(staging_bytes: u64) -> u32 {
    LARGEST_CHUNK.min(staging_bytes / CHUNKS_PER_ARENA) as u32
}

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
    pub export_check: Option<ExportCheck>,
}

impl Transport {
    pub const IDLE: Self = Self {
        backend: None,
        kind: TransportKind::Idle,
        checksums: false,
        tile_bytes: 1,
        may_go_direct: false,
        export_check: None,
    };

    /// Another tile may start while fewer bytes than this are in flight: three large tiles, or
    /// enough small ones to cover a rendezvous or keep the copier's threads busy.
    pub fn window(&self) -> u64 {
        let small_tiles = if let TransportKind::Mapped(_) = self.kind { 16 } else { 8 };
        (2 * self.tile_bytes + 1).max(small_tiles * HOST_CHUNK)
    }

    /// The most tiles in flight, however small. Mapped links share one lane, and with few tiles each
    /// link's write would answer only one request. A GPU's window is too wide for many: a tile that
    /// has started can be neither overtaken nor shed.
    pub fn most_tiles(&self) -> usize {
        match self.kind {
            TransportKind::Mapped(_) if self.tile_bytes <= HOST_CHUNK => 1024,
            _ => 32,
        }
    }
}

/// One end's half of a back end, and the terms that it offers the peer.
pub struct Proposal {
    link: u64,
    pub backend: Backend,
    pub terms: Terms,
    join: Join,
    on_device: bool,
    chores: Chores,
}

/// A back end that is joined to the peer's, for a link that is not bound yet.
pub struct Attachment {
    pub transport: Transport,
    /// What moves the bytes, for people.
    pub description: String,
    /// This is ctx, and must keep its pool until gen has ended its stream.
    pub pins_pool: bool,
    /// A path that has yet to be proved, and this end's terms now that it has met the peer's.
    pub unproven: Option<(Box<dyn Path>, Terms)>,
}

impl Attachment {
    pub const IDLE: Self = Self {
        transport: Transport::IDLE,
        description: String::new(),
        pins_pool: false,
        unproven: None,
    };

    pub fn is_streamed(&self) -> bool {
        !matches!(self.transport.kind, TransportKind::Mapped(_))
    }
}

impl Proposal {
    pub(super) fn new(link: u64, backend: Backend, half: Half, resources: &Resources) -> Self {
        let Half { connect_info, join } = half;
        let (on_device, checksums) =
            (resources.pool.device().is_some(), resources.config.checksums);
        let largest_chunk = match join {
            Join::Mapped { .. } => LARGEST_CHUNK as u32,
            Join::Carried { staging_bytes, .. } => largest_chunk(staging_bytes),
        };
        let preferred_chunk = if on_device { largest_chunk } else { HOST_CHUNK as u32 };
        let terms = Terms { connect_info, checksums, preferred_chunk, largest_chunk };
        Self { link, backend, terms, join, on_device, chores: resources.chores(backend).clone() }
    }

    /// Joins this end to the peer's. Gen passes the layout of the pool that it may map.
    pub(super) async fn attach(
        self,
        theirs: Terms,
        source: Option<Arc<Layout>>,
        mappings: Mappings,
    ) -> Result<Attachment> {
        let Self { link, backend, terms: mut ours, join, on_device, chores } = self;
        chunk_bytes(&ours, &theirs)?;
        let (mut unproven, mut export_check) = (None, None);
        let (kind, tile_bytes, description, pins_pool) = match join {
            Join::Mapped { import, tile_bytes, description, pins_pool, check } => {
                export_check = check;
                let mapping = match source {
                    Some(source) => Some(
                        mappings.map(link, import, theirs.connect_info, source, &chores).await?,
                    ),
                    None => None,
                };
                let pins_pool = pins_pool && mapping.is_none();
                let description =
                    mapping.as_ref().and_then(|it| it.describe()).unwrap_or(description);
                (TransportKind::Mapped(mapping), tile_bytes, description.into(), pins_pool)
            }
            Join::Carried { connect, .. } => {
                let Connected { carrier, staging, own_path, preferred_chunk } =
                    connect(theirs.connect_info.clone()).await?;
                ours.preferred_chunk = ours.preferred_chunk.max(preferred_chunk);
                // Only now is it known where each end stages. Ctx's terms take in both limits.
                ours.largest_chunk = largest_chunk(staging.bytes());
                if let Some(OwnPath { path, connect_info, peer_chunk }) = own_path {
                    ours.largest_chunk = ours.largest_chunk.min(peer_chunk.unwrap_or(u32::MAX));
                    unproven = Some((path, Terms { connect_info, ..ours }));
                }
                let (chunk, description) = (chunk_bytes(&ours, &theirs)?, carrier.describe());
                (TransportKind::Carried(carrier, staging), chunk, description, false)
            }
        };
        let (backend, checksums) = (Some(backend), ours.checksums || theirs.checksums);
        let transport = Transport {
            backend,
            kind,
            checksums,
            tile_bytes,
            may_go_direct: !on_device,
            export_check,
        };
        Ok(Attachment { transport, description, pins_pool, unproven })
    }
}

fn chunk_bytes(ours: &Terms, theirs: &Terms) -> Result<u64> {
    let preferred = ours.preferred_chunk.max(theirs.preferred_chunk);
    let chunk = u64::from(preferred.min(ours.largest_chunk).min(theirs.largest_chunk));
    ensure!(chunk >= HOST_CHUNK, Protocol, "chunks of {chunk} bytes are too small");
    Ok(chunk)
}
