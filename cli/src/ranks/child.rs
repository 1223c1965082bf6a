//! A rank process's end: its pool, its team, and its replies.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Error, Result};
use cudarc::driver::{CudaContext, sys};
use kvferry::{
    Cause, Config, Failed, Filled, Lease, Memory, Pool, Region, Rendezvous, Secret, Shipment, Side,
    TcpAllGather, Transceiver,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Assignment, Blame, Event, Exchange, HEARTBEAT, Network};
use crate::cache::Cache;
use crate::children::Parent;
use crate::exit::{BadInput, Summary};
use crate::image::POISON;
use crate::job::{Job, MemoryKind, RankId};

pub struct Rank {
    pub job: Job,
    pub id: RankId,
    local_rank: u32,
    network: Network,
    orders: Parent,
    events: Arc<Mutex<Parent>>,
}

fn report(events: &Mutex<Parent>, event: &Event) -> Result<()> {
    events.lock().unwrap_or_else(PoisonError::into_inner).tell(event)
}

/// Before any request, these causes mean that the flags ask for what this host cannot do.
fn setting_up(error: kvferry::Error) -> Error {
    match error.cause() {
        Cause::InvalidInput | Cause::Unavailable => BadInput(error.detail().into()).into(),
        _ => error.into(),
    }
}

fn blame(error: &Error) -> Blame {
    let cause = (error.downcast_ref::<kvferry::Error>())
        .or_else(|| error.downcast_ref::<Failed<Lease>>().map(Failed::error))
        .or_else(|| error.downcast_ref::<Failed<Filled>>().map(Failed::error))
        .map(kvferry::Error::cause);
    match cause {
        _ if error.is::<BadInput>() => Blame::BadInput,
        Some(Cause::PeerLost | Cause::RankLost | Cause::StaleTicket | Cause::Unreachable) => {
            Blame::AnotherRank
        }
        _ => Blame::Itself,
    }
}

impl Rank {
    /// Is a rank process until the parent ends it, so that any earlier exit is a death.
    pub fn serve<T: DeserializeOwned>(work: fn(&mut Self, T) -> Result<()>) -> Result<Summary> {
        let (mut orders, events) = (Parent::connect()?, Arc::new(Mutex::new(Parent::connect()?)));
        let (Assignment { job, rank_id, local_rank, network }, task) = orders.hear()?;
        let pulse = events.clone();
        std::thread::Builder::new().spawn(move || {
            while report(&pulse, &Event::Alive).is_ok() {
                std::thread::sleep(HEARTBEAT);
            }
        })?;
        let mut rank = Self { job, id: rank_id, local_rank, network, orders, events };
        let Err(error) = work(&mut rank, task) else {
            return rank.hear().map(|()| Summary::default());
        };
        report(&rank.events, &Event::Failed { blame: blame(&error), why: format!("{error:#}") })?;
        loop {
            rank.hear::<serde::de::IgnoredAny>()?;
        }
    }

    pub fn hear<M: DeserializeOwned>(&mut self) -> Result<M> {
        self.orders.hear()
    }

    pub fn reply(&self, reply: impl Serialize) -> Result<()> {
        report(&self.events, &Event::Reply(serde_json::to_value(reply)?))
    }

    /// This rank's pool, full of poison.
    pub fn pool(&self, cache: &Cache) -> Result<Pool> {
        let layout = self.job.layout(cache, self.id)?;
        let too_large = |why: kvferry::Error| BadInput(format!("no pool: {}", why.detail()));
        let mut region =
            Region::allocate(self.memory(), layout.region_sizes()[0]).map_err(too_large)?;
        region.fill(POISON)?;
        Pool::from_regions(layout, vec![region]).map_err(setting_up)
    }

    /// A host's ranks take its visible GPUs in turn.
    fn memory(&self) -> Memory {
        if self.job.memory == MemoryKind::Host {
            return Memory::Host;
        }
        // SAFETY: this runs the driver library's initialisers, which is what loading it means.
        let has_driver = unsafe { sys::is_culib_present() };
        let gpus = if has_driver { CudaContext::device_count().unwrap_or(0) } else { 0 };
        // With no GPU, the library says what is missing.
        Memory::Cuda(self.local_rank.checked_rem(gpus as u32).unwrap_or(0))
    }

    fn config(&self) -> kvferry::Result<Config> {
        let mut config = self.job.config();
        config.listen = self.network.listen.clone();
        config.advertise = self.network.advertise.clone();
        config.secret = self.network.secret.as_ref().map(Secret::new).transpose()?;
        config.allow_unauthenticated = self.network.allow_unauthenticated;
        Ok(config)
    }

    /// Meets the rest of the team, once every rank of this parent has come this far.
    pub fn join(&mut self, pool: &Pool) -> Result<Transceiver> {
        let config = self.config().map_err(setting_up)?;
        let shape = self.job.sharding(self.id.side).shape;
        let (member, size) = (shape.place(self.id.rank).1, shape.team_size());
        let hosts_meeting = member == 0 && size > 1 && self.network.meeting.is_none();
        let rendezvous = hosts_meeting.then(|| Rendezvous::bind("127.0.0.1:0", &config));
        let rendezvous = rendezvous.transpose().map_err(setting_up)?;
        self.reply(rendezvous.as_ref().map(|it| it.address().to_string()))?;
        let meeting = self.hear::<Option<String>>()?.or(self.network.meeting.clone());
        let team = match (rendezvous, meeting) {
            (Some(rendezvous), _) => Some(rendezvous.accept(size)),
            (None, meeting) => meeting.map(|at| TcpAllGather::join(&at, member, size, &config)),
        };
        let transceiver = match team.transpose().map_err(setting_up)? {
            Some(team) => Transceiver::in_team(pool, config, team),
            None => Transceiver::new(pool, config),
        };
        let transceiver = transceiver.map_err(setting_up)?;
        self.reply(transceiver.address())?;
        Ok(transceiver)
    }

    /// A request's shipments, with ranks numbered as on the command line.
    pub fn exchanges(
        &self,
        transceiver: &Transceiver,
        request: u32,
        shipments: &[Shipment],
    ) -> Vec<Exchange> {
        let (links, ours) = (transceiver.status().links, self.id.rank);
        let exchange = |&Shipment { rank, backend, bytes, .. }: &Shipment| {
            let (ctx_rank, gen_rank) = match self.id.side {
                Side::Ctx => (ours, self.job.sharding(Side::Gen).shape.rank(request, rank)),
                Side::Gen => (
                    self.job.sharding(Side::Ctx).shape.rank(self.job.sender_of(request), rank),
                    ours,
                ),
            };
            let link = links.iter().find(|it| it.rank == rank && it.backend == Some(backend));
            let (transport, why) =
                link.map(|it| (it.transport.clone(), it.why.clone())).unwrap_or_default();
            Exchange {
                request,
                ctx_rank,
                gen_rank,
                bytes,
                backend: backend.to_string(),
                transport,
                why,
            }
        };
        shipments.iter().map(exchange).collect()
    }
}
