//! Sets up `shm`: gen maps the segments of ctx's host pool.

use std::rc::Rc;

use super::provider::{Half, Join, LinkEnd, Provider, Resources};
use super::transport::HOST_CHUNK;
use crate::backend::{Pending, shm};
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

    fn start(&mut self, resources: &Resources) -> Result<()> {
        ensure!(resources.pool.device().is_none(), Unavailable, "the pool is not in host memory");
        Ok(())
    }

    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half> {
        let connect_info = self.start(resources).and_then(|()| match end.side {
            Side::Ctx => export(&resources.pool),
            Side::Gen => Ok(Vec::new()),
        });
        let join = Join::Mapped {
            import: Box::new(shm::import),
            tile_bytes: HOST_CHUNK,
            description: "shared memory",
            // The kernel keeps a segment for as long as anybody maps it.
            pins_pool: false,
        };
        Box::pin(async { Ok(Half { connect_info: connect_info?, join }) })
    }
}
