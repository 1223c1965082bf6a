//! Sets up `shm`: gen maps the segments of ctx's host pool.

use super::provider::{Half, Join, LinkEnd, Provider, Resources};
use super::transport::HOST_CHUNK;
use crate::backend::shm;
use crate::error::{ensure, error};
use crate::{Pool, Result, Side, wire};

pub struct ShmProvider;

fn export(pool: &Pool) -> Result<Vec<u8>> {
    let locators: Option<Vec<_>> = pool.regions().iter().map(|region| region.locator()).collect();
    let foreign = || error!(Unavailable, "the engine's own host memory cannot be shared");
    wire::encode(&locators.ok_or_else(foreign)?)
}

impl Provider for ShmProvider {
    fn probe(&self) -> Result<String> {
        let segment = shm::Segment::create(1)?;
        shm::import(&wire::encode(&vec![segment.locator()])?, &[1])?;
        Ok("anonymous shared memory, opened through /proc".into())
    }

    fn start(&mut self, resources: &mut Resources) -> Result<()> {
        ensure!(resources.pool.device().is_none(), Unavailable, "the pool is not in host memory");
        Ok(())
    }

    fn prepare(&mut self, resources: &mut Resources, end: &LinkEnd) -> Result<Half> {
        self.start(resources)?;
        let connect_info = match end.side {
            Side::Ctx => export(&resources.pool)?,
            Side::Gen => Vec::new(),
        };
        let join = Join::Mapped {
            import: Box::new(shm::import),
            tile_bytes: HOST_CHUNK,
            description: "shared memory",
            // The kernel keeps a segment for as long as anybody maps it.
            pins_pool: false,
        };
        Ok(Half { connect_info, join })
    }
}
