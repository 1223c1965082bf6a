//! Sets up `tcp`: the link's own socket is its carrier, with data sockets if the ends agree.

use std::rc::Rc;

use super::provider::{Connect, Connected, Half, Join, LinkEnd, Provider, Resources};
use crate::backend::tcp::data::{DATA_CHUNK, DataCarrier, Destination, SocketTerms};
use crate::backend::{Carrier, Pending};
use crate::{Config, Result, Side, wire};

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
        let resources = resources.clone();
        Box::pin(async move {
            let staging = resources.staging(end.side, false).await?;
            let staging_bytes = staging.bytes();
            let ours = SocketTerms {
                wish: resources.config.tcp_sockets,
                on_device: resources.pool.device().is_some(),
                token: if end.side == Side::Ctx { wire::random_id()? } else { 0 },
            };
            let connect_info = if end.version == 1 { Vec::new() } else { wire::encode(&ours)? };
            let connect: Connect = Box::new(move |theirs| {
                Box::pin(async move {
                    let (carrier, preferred_chunk) = carrier(end, ours, &theirs, &resources)?;
                    Ok(Connected { carrier, staging, own_path: None, preferred_chunk })
                })
            });
            Ok(Half { connect_info, join: Join::Carried { connect, staging_bytes } })
        })
    }
}

/// One end's carrier, and the chunks that it prefers.
fn carrier(
    LinkEnd { side, peer, version, connection, .. }: LinkEnd,
    ours: SocketTerms,
    theirs: &[u8],
    resources: &Resources,
) -> Result<(Box<dyn Carrier>, u32)> {
    let agreed = if version == 1 { None } else { ours.agree(theirs)? };
    if side == Side::Gen {
        connection.expect_chunks();
    }
    let Some((count, token)) = agreed else { return Ok((Box::new(connection), 0)) };
    let Resources { config, driver, lobby, .. } = resources;
    let carrier = match side {
        Side::Ctx => {
            DataCarrier::for_ctx(connection, lobby.reserve(ours.token, count), driver.clone())
        }
        Side::Gen => {
            let (secret, timeout) = (config.secret.clone(), config.peer_timeout);
            let destination = Destination { address: peer, secret, token, count, timeout };
            DataCarrier::for_gen(connection, destination, driver.clone())
        }
    };
    Ok((Box::new(carrier), DATA_CHUNK))
}
