//! Starts a driver's thread, and sees that its end leaves no request waiting.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;

use mio::net::TcpListener;
use mio::{Interest, Poll};

use super::backends::Backends;
use super::links::Links;
use super::{Driver, LISTENER, Life, WAKER};
use crate::backend::Copier;
use crate::backend::host::HostCopier;
use crate::config::is_loopback;
use crate::error::{error, from_os};
use crate::proto::RankId;
use crate::proto::link::LinkConfig;
use crate::shared::Shared;
use crate::socket::Socket;
use crate::wire::Member;
use crate::{Cause, Config, Error, Pool, Result};

struct WakeDriver(mio::Waker);

impl Wake for WakeDriver {
    fn wake(self: Arc<Self>) {
        // It writes to an eventfd that this owns, which cannot fail.
        let _ = self.0.wake();
    }
}

fn failed(why: std::io::Error) -> Error {
    from_os(Cause::Backend, "cannot start the driver", &why)
}

/// A rank that listens, and does not know its team yet.
pub struct Launch {
    pool: Pool,
    config: Config,
    listener: Socket<TcpListener>,
    bound: SocketAddr,
    address: String,
    /// Stands in for the pool's own.
    pub copier: Option<Box<dyn Copier + Send>>,
}

impl Launch {
    pub fn bind(pool: &Pool, config: &Config) -> Result<Self> {
        let (listener, bound) = config.bind(&config.listen)?;
        let listener = Socket::open(|| Ok(TcpListener::from_std(listener))).map_err(failed)?;
        let address = config.advertised(bound)?;
        Ok(Self {
            pool: pool.clone(),
            config: config.clone(),
            listener,
            bound,
            address,
            copier: None,
        })
    }

    pub fn address(&self) -> String {
        self.address.clone()
    }

    /// Returns once the back ends have started, or with why they could not.
    pub fn spawn(
        self,
        rank_id: RankId,
        members: Vec<Member>,
    ) -> Result<(Arc<Shared>, JoinHandle<Result<()>>)> {
        let poll = Poll::new().map_err(failed)?;
        let waker = mio::Waker::new(poll.registry(), WAKER).map_err(failed)?;
        let waker = Waker::from(Arc::new(WakeDriver(waker)));
        let shared = Shared::new(rank_id, &self.config, waker.clone());
        let (started, has_started) = mpsc::channel();
        let for_driver = shared.clone();
        let run = move || {
            let driver = self.build(for_driver, poll, waker, rank_id, members)?;
            let _ = started.send(());
            supervise(driver)
        };
        let thread =
            std::thread::Builder::new().name("kvferry".into()).spawn(run).map_err(failed)?;
        match has_started.recv() {
            Ok(()) => Ok((shared, thread)),
            Err(_) => Err(thread.join().ok().and_then(Result::err).unwrap_or_else(panicked)),
        }
    }

    fn build(
        mut self,
        shared: Arc<Shared>,
        poll: Poll,
        waker: Waker,
        rank_id: RankId,
        members: Vec<Member>,
    ) -> Result<Driver> {
        let registry = poll.registry().try_clone().map_err(failed)?;
        poll.registry()
            .register(&mut *self.listener, LISTENER, Interest::READABLE)
            .map_err(failed)?;
        let on_loopback = is_loopback(&self.bound);
        let backends =
            Backends::new(&self.pool, &self.config, on_loopback, registry, waker.clone())?;
        let copier: Box<dyn Copier> = match (self.copier, self.pool.device()) {
            (Some(copier), _) => copier,
            (None, Some(device)) => device.copier(self.config.gpu_share, waker.clone())?,
            (None, None) => Box::new(HostCopier::new(waker.clone())),
        };
        let Config { spin, drain_timeout, .. } = self.config;
        let config = LinkConfig::new(rank_id, self.pool.shared_layout(), members, &self.config)?;
        let links = Links::new(config, backends, self.listener, copier, waker);
        let alarms = Default::default();
        Ok(Driver {
            shared,
            pool: self.pool,
            poll,
            links,
            alarms,
            commands: Vec::new(),
            life: Life::Running,
            spin,
            drain_timeout,
        })
    }
}

fn panicked() -> Error {
    error!(Backend, "the driver's thread panicked")
}

fn supervise(mut driver: Driver) -> Result<()> {
    let ran = catch_unwind(AssertUnwindSafe(|| driver.run())).unwrap_or_else(|_| Err(panicked()));
    if let Err(error) = &ran {
        tracing::error!(%error, "the driver has stopped");
        driver.shared.update(|state| state.lose_driver(error.clone()));
    }
    driver.dismantle().and(ran)
}
