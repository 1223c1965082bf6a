//! One rank's part in a benchmark.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kvferry::{
    Buffer, Layout, Pool, ReceiveRequest, SendRequest, Sending, Side, Ticket, Transceiver,
};

use super::ceiling::{Kind, Replica};
use super::memory::{Raw, device_of, heap_pool};
use super::shuffle::{self, Origins, Paged};
use super::streams::Streams;
use super::{Lap, Schedule, now};
use crate::cache::Cache;
use crate::image::{Grid, POISON, Table};
use crate::job::Job;
use crate::ranks::{Exchange, Rank};

/// The most threads that check one pool.
const CHECKERS: usize = 8;

/// Added to a request's id, it gives that of its lead-in.
const LEAD_IN: u64 = 1 << 32;

pub fn run(rank: &mut Rank, schedule: Schedule) -> Result<()> {
    let cache = rank.job.open_cache()?;
    let pool = if schedule.engine_memory {
        heap_pool(rank.job.layout(&cache, rank.id)?)
    } else {
        rank.pool(&cache)
    }?;
    let transceiver = match rank.id.side {
        Side::Ctx => send(rank, &cache, &pool, schedule)?,
        Side::Gen => receive(rank, &cache, &pool, schedule)?,
    };
    rank.hear::<()>()?;
    transceiver.shutdown()?;
    rank.reply(())
}

/// Runs `work` once the shared clock reads `at`.
pub(super) fn timed<T>(at: Duration, work: impl FnOnce() -> Result<T>) -> Result<(Lap, T)> {
    while now() < at {
        std::thread::yield_now();
    }
    let start = now();
    let value = work()?;
    Ok((Lap { start, end: now() }, value))
}

fn send(rank: &mut Rank, cache: &Cache, pool: &Pool, schedule: Schedule) -> Result<Transceiver> {
    let Schedule { rounds, lead_in, .. } = schedule;
    let (job, layout, device) = (rank.job.clone(), pool.layout(), device_of(pool)?);
    // SAFETY: the pool has no transceiver yet.
    let (mut raw, mut scratch) = (unsafe { Raw::new(pool, device.as_ref()) }, Vec::new());
    for buffer in layout.buffers() {
        let (grid, start) =
            (Grid::of(layout, buffer, job.sharding(Side::Ctx).axes), buffer.offset as usize);
        let group = &layout.groups()[buffer.group as usize];
        let paged = Paged::of(&job, group.lifetime, cache.tokens);
        let values = cache.values(buffer.layer, buffer.role);
        let fill = |bytes: &mut [u8]| paged.fill(&grid, group.stripe.index, &values, bytes);
        raw.write(start..start + grid.bytes(), &mut scratch, fill)?;
    }
    let transceiver = rank.join(pool)?;
    for round in 0..rounds {
        let share = |round| {
            pool.share(cache.tokens, shuffle::tables(&job, Side::Ctx, round, layout, cache.tokens))
        };
        // A lead-in sends other blocks, so it leaves wrong bytes for the timed request to replace.
        let (blocks, others) = (share(round)?, share(rounds + round)?);
        rank.hear::<()>()?;
        let mut sends = Vec::new();
        for id in job.requests(rank.id).into_iter().map(u64::from) {
            sends.push(transceiver.respond_and_send_async(SendRequest::new(id, blocks.clone()))?);
            if lead_in {
                sends.push(
                    transceiver
                        .respond_and_send_async(SendRequest::new(LEAD_IN + id, others.clone()))?,
                );
            }
        }
        rank.reply(Vec::from_iter(sends.iter().map(Sending::ticket)))?;
        // Waiting on the sends only now keeps this thread off the cores while gen's clock runs.
        rank.hear::<()>()?;
        sends.into_iter().try_for_each(|sending| sending.wait().map(drop))?;
        rank.reply(Vec::<Exchange>::new())?;
    }
    Ok(transceiver)
}

fn receive(rank: &mut Rank, cache: &Cache, pool: &Pool, schedule: Schedule) -> Result<Transceiver> {
    let Schedule { rounds, lead_in, .. } = schedule;
    let (job, layout, device) = (rank.job.clone(), pool.layout(), device_of(pool)?);
    let kind = Kind::of(&job);
    let replica =
        (kind == Kind::Fragments).then(|| Replica::new(&job, cache, layout)).transpose()?;
    let streams = match kind {
        Kind::Sockets(count) => Some(Streams::open(count, job.timeout)?),
        Kind::DeviceCopy | Kind::Fragments => None,
    };
    // Sockets cannot reach a pool on the GPU, so they get host memory in its place.
    let mut stand_in = Vec::new();
    let transceiver = rank.join(pool)?;
    // SAFETY: only this thread opens receives, and it leaves `raw` alone until they return.
    let mut raw = unsafe { Raw::new(pool, device.as_ref()) };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut scratch = vec![Vec::new(); cores.min(CHECKERS)];
    for round in 0..rounds {
        rank.hear::<()>()?;
        let tables = shuffle::tables(&job, Side::Gen, round, layout, cache.tokens);
        let origin =
            |group: &kvferry::Group| Origins::new(&job, round, group.lifetime, cache.tokens);
        let origins: Vec<_> = layout.groups().iter().map(origin).collect();
        let expected = Expected { job: &job, cache, layout, tables: &tables, origins: &origins };
        let claim = || pool.claim(cache.tokens, tables.clone());
        raw.poison()?;
        rank.reply(())?;
        let (at, ticket): (_, Ticket) = rank.hear()?;
        if lead_in {
            let ticket = Ticket::new(ticket.address(), LEAD_IN + ticket.id());
            transceiver.request_and_receive_sync(ReceiveRequest::new(ticket, claim()?))?;
        }
        let request = ReceiveRequest::new(ticket, claim()?);
        let (lap, received) = timed(at, || Ok(transceiver.request_and_receive_sync(request)?))?;
        rank.reply(lap)?;

        rank.hear::<()>()?;
        expected.check(&raw, &mut scratch)?;
        let exchanges = rank.exchanges(&transceiver, received.id() as u32, received.shipments());
        let bytes = exchanges.iter().map(|exchange| exchange.bytes as usize).sum();
        let plan = replica.as_ref().map(|it| it.plan(layout, &tables, &origins)).transpose()?;
        raw.poison()?;
        if streams.is_some() && device.is_some() {
            stand_in.resize(2 * bytes, POISON);
        }
        rank.reply(exchanges)?;
        let at = rank.hear()?;
        let lap = if let Some((replica, plan)) = replica.as_ref().zip(plan) {
            let copy = || {
                replica.copy(&plan, &mut raw);
                Ok(())
            };
            let (lap, ()) = timed(at, copy)?;
            if round == 0 {
                expected.check(&raw, &mut scratch).context("the ceiling's copy")?;
            }
            lap
        } else if let Some(streams) = &streams {
            streams.copy(if device.is_some() { &mut stand_in } else { raw.host() }, bytes, at)?
        } else {
            if lead_in {
                raw.copy_within_device(1)?;
            }
            timed(at, || raw.copy_within_device(bytes))?.0
        };
        rank.reply(lap)?;
    }
    Ok(transceiver)
}

/// What gen's pool should hold after one round. `tables` and `origins` are by group.
struct Expected<'a> {
    job: &'a Job,
    cache: &'a Cache,
    layout: &'a Layout,
    tables: &'a [Table],
    origins: &'a [Origins],
}

impl Expected<'_> {
    /// Checks every block, on a thread for each scratch buffer.
    fn check(&self, raw: &Raw, scratch: &mut [Vec<u8>]) -> Result<()> {
        let buffers = self.layout.buffers();
        let shares = buffers.chunks(buffers.len().div_ceil(scratch.len())).zip(scratch);
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (share, scratch) in shares {
                let check =
                    move || share.iter().try_for_each(|it| self.check_buffer(it, raw, scratch));
                threads.push(scope.spawn(check));
            }
            threads
                .into_iter()
                .try_for_each(|it| it.join().map_err(|_| anyhow!("a check panicked"))?)
        })
    }

    fn check_buffer(&self, buffer: &Buffer, raw: &Raw, scratch: &mut Vec<u8>) -> Result<()> {
        let grid = Grid::of(self.layout, buffer, self.job.sharding(Side::Gen).axes);
        let (start, group) = (buffer.offset as usize, buffer.group as usize);
        let actual = raw.read(start..start + grid.bytes(), scratch)?;
        let values = self.cache.values(buffer.layer, buffer.role);
        grid.check(actual, &self.tables[group], &values, |token| self.origins[group].source(token))
            .with_context(|| format!("wrong bytes in {buffer}"))
    }
}
