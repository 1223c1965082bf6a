//! Sets up `cuda`: gen maps ctx's device pool by CUDA IPC.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::provider::{Half, Import, Join, LinkEnd, Provider, Resources};
use crate::backend::cuda::{Device, Export};
use crate::backend::{Pending, lock};
use crate::error::error;
use crate::{Backend, Pool, Result, Side, wire};

/// One kernel's work through a mapping: enough to hide its launch, and no long wait for others.
const DEVICE_TILE: u64 = 512 << 20;

#[derive(Default)]
pub struct CudaProvider {
    /// Made for the first gen that asks, and shared by the later ones.
    export: Arc<Mutex<Option<Export>>>,
}

fn device(pool: &Pool) -> Result<&Arc<Device>> {
    pool.device().ok_or_else(|| error!(Unavailable, "the pool is not in device memory"))
}

/// Since wire version 2, test bytes are exported beside the pool.
fn export(export: &mut Option<Export>, pool: &Pool, version: u16) -> Result<Vec<u8>> {
    let export = match export {
        Some(export) => export,
        none => {
            let ranges: Vec<_> =
                pool.regions().iter().map(|it| (it.address() as u64, it.bytes())).collect();
            none.insert(device(pool)?.export(&ranges, Arc::new(pool.clone()))?)
        }
    };
    match version {
        1 => Ok(export.connect_info().to_vec()),
        _ => wire::encode(&(export.connect_info(), device(pool)?.export_sample()?)),
    }
}

/// Peer access between two GPUs can open, and then give wrong bytes (R43).
fn import(device: Arc<Device>, version: u16) -> Import {
    Box::new(move |connect_info, source| {
        let sizes = &source.region_sizes();
        if version == 1 {
            return device.import(connect_info, sizes);
        }
        let (pool, sample): (Vec<u8>, Vec<u8>) = wire::decode(connect_info)?;
        device.check_sample(&sample)?;
        device.import(&pool, sizes)
    })
}

impl Provider for CudaProvider {
    fn probe(&self) -> Result<String> {
        Device::open(0).map(|device| device.describe())
    }

    fn start(&mut self, resources: &Resources) -> Result<()> {
        device(&resources.pool).map(drop)
    }

    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half> {
        let (LinkEnd { side, version, .. }, resources) = (end, resources.clone());
        let exported = self.export.clone();
        Box::pin(async move {
            let (pool, chores) = (resources.pool.clone(), resources.chores(Backend::Cuda));
            let import = import(device(&pool)?.clone(), version);
            let connect_info = match side {
                Side::Ctx => {
                    chores.ask(move || export(&mut lock(&exported), &pool, version)).await?
                }
                Side::Gen => Vec::new(),
            };
            let (tile_bytes, description) = (DEVICE_TILE, "CUDA IPC");
            let join = Join::Mapped { import, tile_bytes, description, pins_pool: true };
            Ok(Half { connect_info, join })
        })
    }
}
