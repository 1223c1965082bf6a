//! Sets up `tcp`: the link's own socket is its carrier.

use super::provider::{Connect, Half, Join, LinkEnd, Provider, Resources};
use crate::{Config, Result, Side};

pub struct TcpProvider;

impl Provider for TcpProvider {
    fn probe(&self) -> Result<String> {
        let config = Config::default();
        config.bind(&config.listen).map(|_| "sockets".into())
    }

    fn start(&mut self, _: &mut Resources) -> Result<()> {
        Ok(())
    }

    fn prepare(&mut self, resources: &mut Resources, end: &LinkEnd) -> Result<Half> {
        let (side, connection) = (end.side, end.connection.clone());
        let connect: Connect = Box::new(move |_| {
            if side == Side::Gen {
                connection.expect_chunks();
            }
            Ok(Box::new(connection))
        });
        let staging = resources.staging(side, false)?;
        Ok(Half { connect_info: Vec::new(), join: Join::Carried { connect, staging } })
    }
}
