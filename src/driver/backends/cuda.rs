//! Sets up `cuda`: gen maps ctx's device pool by CUDA IPC.

use std::rc::Rc;
use std::sync::{Arc, Mutex, Weak};

use super::provider::{ExportCheck, Half, Import, Join, LinkEnd, Provider, Resources};
use crate::backend::cuda::{Device, Export};
use crate::backend::{Pending, lock};
use crate::error::{ensure, error};
use crate::{Backend, Pool, Result, Side, wire};

/// One kernel's work through a mapping: enough to hide its launch, and no long wait for others.
const DEVICE_TILE: u64 = 512 << 20;

#[derive(Default)]
pub struct CudaProvider {
    /// Made for the first gen that asks, and shared by the later ones.
    export: Arc<Mutex<Option<Arc<Export>>>>,
}

fn device(pool: &Pool) -> Result<&Arc<Device>> {
    pool.device().ok_or_else(|| error!(Unavailable, "the pool is not in device memory"))
}

fn export(latest: &mut Option<Arc<Export>>, pool: &Pool) -> Result<Arc<Export>> {
    if let Some(export) = latest.as_ref().filter(|export| export.is_current()) {
        return Ok(export.clone());
    }
    let ranges: Vec<_> =
        pool.regions().iter().map(|it| (it.address() as u64, it.bytes())).collect();
    Ok(latest.insert(device(pool)?.export(&ranges, Arc::new(pool.clone()))?.into()).clone())
}

/// Since wire version 2, test bytes are exported beside the pool.
fn connect_info(export: &Export, pool: &Pool, version: u16) -> Result<Vec<u8>> {
    if version > 1 {
        return wire::encode(&(export.connect_info(), device(pool)?.export_sample()?));
    }
    ensure!(!export.has_slabs(), Unavailable, "mapping memory from cuMemMap needs wire version 2");
    Ok(export.connect_info().to_vec())
}

/// An export that a later one has replaced is gone.
fn check(export: Weak<Export>) -> ExportCheck {
    Box::new(move || {
        let current = export.upgrade().is_some_and(|export| export.is_current());
        ensure!(current, PeerLost, "ctx's pool has other GPU memory than gen has mapped");
        Ok(())
    })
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
            let offer = move || {
                let export = export(&mut lock(&exported), &pool)?;
                Ok((connect_info(&export, &pool, version)?, Some(check(Arc::downgrade(&export)))))
            };
            let (connect_info, check) = match side {
                Side::Ctx => chores.ask(offer).await?,
                Side::Gen => (Vec::new(), None),
            };
            let (tile_bytes, description) = (DEVICE_TILE, "CUDA IPC");
            let join = Join::Mapped { import, tile_bytes, description, pins_pool: true, check };
            Ok(Half { connect_info, join })
        })
    }
}
