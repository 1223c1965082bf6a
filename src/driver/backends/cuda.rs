//! Sets up `cuda`: gen maps ctx's device pool by CUDA IPC.

use std::sync::Arc;

use super::provider::{Half, Join, LinkEnd, Provider, Resources};
use crate::backend::cuda::{Device, Export};
use crate::error::error;
use crate::{Pool, Result, Side};

/// One kernel's work through a mapping: enough to hide its launch, and no long wait for others.
const DEVICE_TILE: u64 = 512 << 20;

#[derive(Default)]
pub struct CudaProvider {
    /// Made for the first gen that asks, and shared by the later ones.
    export: Option<Export>,
}

fn device(pool: &Pool) -> Result<&Arc<Device>> {
    pool.device().ok_or_else(|| error!(Unavailable, "the pool is not in device memory"))
}

impl CudaProvider {
    fn export(&mut self, pool: &Pool) -> Result<Vec<u8>> {
        let export = match &mut self.export {
            Some(export) => export,
            none => {
                let ranges: Vec<_> =
                    pool.regions().iter().map(|it| (it.address() as u64, it.bytes())).collect();
                none.insert(device(pool)?.export(&ranges, Arc::new(pool.clone()))?)
            }
        };
        Ok(export.connect_info().to_vec())
    }
}

impl Provider for CudaProvider {
    fn probe(&self) -> Result<String> {
        Device::open(0).map(|device| device.describe())
    }

    fn start(&mut self, resources: &mut Resources) -> Result<()> {
        device(&resources.pool).map(drop)
    }

    fn prepare(&mut self, resources: &mut Resources, end: &LinkEnd) -> Result<Half> {
        let device = device(&resources.pool)?.clone();
        let connect_info = match end.side {
            Side::Ctx => self.export(&resources.pool)?,
            Side::Gen => Vec::new(),
        };
        let join = Join::Mapped {
            import: Box::new(move |connect_info, sizes| device.import(connect_info, sizes)),
            tile_bytes: DEVICE_TILE,
            description: "CUDA IPC",
            pins_pool: true,
        };
        Ok(Half { connect_info, join })
    }
}
