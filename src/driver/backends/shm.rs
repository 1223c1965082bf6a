//! Sets up `shm`: gen maps the segments of ctx's host pool, or else has the kernel read that pool.

use std::rc::Rc;

use super::provider::{Half, Import, Join, LinkEnd, Provider, Resources};
use super::transport::HOST_CHUNK;
use crate::backend::Pending;
use crate::backend::shm::{self, Segment, private};
use crate::error::{ensure, error};
use crate::layout::mean_run;
use crate::{Backend, Pool, Result, Side, wire};

#[derive(Default)]
pub struct ShmProvider {
    /// Made for the first gen that asks for a pool in the engine's own memory.
    marker: Option<private::Marker>,
}

impl ShmProvider {
    fn export(&mut self, pool: &Pool, version: u16) -> Result<Vec<u8>> {
        let locators: Option<Vec<_>> = pool.regions().iter().map(|it| it.locator()).collect();
        if let Some(locators) = locators {
            return wire::encode(&locators);
        }
        ensure!(version > 1, Unavailable, "reading an engine's own memory needs wire version 2");
        let marker = match &mut self.marker {
            Some(marker) => marker,
            none => none
                .insert(private::Marker::create().map_err(|why| error!(Busy, "{}", why.detail()))?),
        };
        marker.export(pool.bases())
    }
}

fn import(resources: &Resources) -> Import {
    let ours = resources.pool.shared_layout();
    let is_last = resources.config.backends.last() == Some(&Backend::Shm);
    Box::new(move |connect_info, source| {
        if !private::is_export(connect_info) {
            return shm::import(connect_info, &source.region_sizes());
        }
        let run = mean_run(source, &ours);
        ensure!(
            run >= private::SHORTEST_RUN || is_last,
            Unavailable,
            "runs of {run} bytes are too short to read from an engine's own memory"
        );
        private::import(connect_info, &source.region_sizes())
    })
}

impl Provider for ShmProvider {
    fn probe(&self) -> Result<String> {
        let segment = Segment::create(1)?;
        shm::import(&wire::encode(&vec![segment.locator()])?, &[1])?;
        Ok("anonymous shared memory, opened through /proc".into())
    }

    fn start(&mut self, resources: &Resources) -> Result<()> {
        ensure!(resources.pool.device().is_none(), Unavailable, "the pool is not in host memory");
        Ok(())
    }

    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half> {
        let connect_info = self.start(resources).and_then(|()| match end.side {
            Side::Ctx => self.export(&resources.pool, end.version),
            Side::Gen => Ok(Vec::new()),
        });
        let is_read = connect_info.as_deref().is_ok_and(private::is_export);
        let join = Join::Mapped {
            import: import(resources),
            tile_bytes: HOST_CHUNK,
            description: if is_read { private::DESCRIPTION } else { "shared memory" },
            // The kernel keeps a segment for as long as anybody maps it, and checks each read of
            // other memory.
            pins_pool: false,
            check: None,
        };
        Box::pin(async { Ok(Half { connect_info: connect_info?, join }) })
    }
}
