//! Sets up `tcp`: the link's own socket is its carrier.

use std::rc::Rc;

use super::provider::{Connect, Connected, Half, Join, LinkEnd, Provider, Resources};
use crate::backend::Pending;
use crate::{Config, Result, Side};

pub struct TcpProvider;

impl Provider for TcpProvider {
    fn probe(&self) -> Result<String> {
        let config = Config::default();
        config.bind(&config.listen).map(|_| "sockets".into())
    }

    fn start(&mut self, _: &Resources) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, resources: &Rc<Resources>, end: LinkEnd) -> Pending<Half> {
        let (LinkEnd { side, connection, .. }, resources) = (end, resources.clone());
        Box::pin(async move {
            let staging = resources.staging(side, false).await?;
            let staging_bytes = staging.bytes();
            let connect: Connect = Box::new(move |_| {
                if side == Side::Gen {
                    connection.expect_chunks();
                }
                let carrier = Box::new(connection);
                Box::pin(async { Ok(Connected { carrier, staging, own_path: None }) })
            });
            Ok(Half { connect_info: Vec::new(), join: Join::Carried { connect, staging_bytes } })
        })
    }
}
