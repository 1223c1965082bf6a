//! Transceivers whose surroundings a test plays. None has a communicator: the test tallies.

use std::sync::Arc;

use super::Transceiver;
use crate::shared::Shared;
use crate::team::Team;
use crate::{Config, Pool};

impl Transceiver {
    /// One with no driver.
    pub(crate) fn around(shared: Arc<Shared>, pool: &Pool, config: Config, address: &str) -> Self {
        let team = Arc::new(Team { shared, voter: None });
        Self { team, pool: pool.clone(), config, address: address.into(), driver: None }
    }

    /// One with the real driver, in a chosen rank id, whose copies go to `copier`.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn scripted(
        pool: &Pool,
        config: Config,
        rank_id: crate::proto::RankId,
        copier: Box<dyn crate::backend::Copier + Send>,
    ) -> crate::Result<(Self, Arc<Shared>)> {
        let mut launch = crate::driver::Launch::bind(pool, &config)?;
        launch.copier = Some(copier);
        let address = launch.address();
        let (shared, driver) = launch.spawn(rank_id, Vec::new())?;
        let mut transceiver = Self::around(shared.clone(), pool, config, &address);
        transceiver.driver = Some(super::DriverThread::new(driver));
        Ok((transceiver, shared))
    }
}
