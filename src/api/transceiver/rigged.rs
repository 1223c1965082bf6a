//! Transceivers whose surroundings a test plays. None has a communicator: the test tallies.

use std::sync::{Arc, Mutex};

use super::Transceiver;
use crate::hub::Hub;
use crate::team::Team;
use crate::{Config, Pool};

impl Transceiver {
    /// One with no driver.
    pub(crate) fn around(hub: Arc<Hub>, pool: &Pool, config: Config, address: &str) -> Self {
        let team = Arc::new(Team::new(hub, None, config.agreement_timeout));
        Self { team, pool: pool.clone(), config, address: address.into(), driver: Mutex::new(None) }
    }

    /// One with the real driver, in a chosen seat, whose copies go to `copier`.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn scripted(
        pool: &Pool,
        config: Config,
        seat: crate::proto::Seat,
        copier: Box<dyn crate::backend::Copier + Send>,
    ) -> crate::Result<(Self, Arc<Hub>)> {
        let mut launch = crate::driver::Launch::bind(pool, &config)?;
        launch.copier = Some(copier);
        let address = launch.address();
        let (hub, driver) = launch.spawn(seat, Vec::new())?;
        let mut transceiver = Self::around(hub.clone(), pool, config, &address);
        transceiver.driver = Mutex::new(Some(driver));
        Ok((transceiver, hub))
    }
}
