//! One rank's part in a transfer.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvferry::{
    Aux, Filled, Pool, ReceiveRequest, Report, RequestId, SendRequest, Sending, Side, Ticket,
    Transceiver, Wait,
};

use super::{Moved, Task, Workflow, dump};
use crate::cache::{Cache, mix};
use crate::exit::BadInput;
use crate::image::{self, Grid, Table};
use crate::job::Job;
use crate::ranks::Rank;

const RETRY: Duration = Duration::from_millis(20);

/// How long ctx waits for gen to hang up first, so that gen can still describe its links.
const LINGER: Duration = Duration::from_secs(2);

pub fn run(rank: &mut Rank, task: Task) -> Result<()> {
    let cache = rank.job.open_cache()?;
    let pool = rank.pool(&cache)?;
    let seed = mix(rank.job.seed, u64::from(rank.id.rank) * 2 + rank.id.side as u64);
    let cached = if rank.id.side == Side::Gen { task.cached_tokens } else { 0 };
    let shuffled = |group: &kvferry::Group| image::shuffled(group.blocks, group.lifetime, seed);
    let tables = image::tables(pool.layout(), cache.tokens, cached, shuffled);
    let checked_bytes = match rank.id.side {
        Side::Ctx => send(rank, &task, &pool, prefill(&cache, &pool, tables)?).map(|()| 0)?,
        Side::Gen => {
            let got = receive(rank, &task, &pool, cache.tokens, tables.clone())?;
            let checked_bytes = check(rank, &task, &cache, &pool, &tables)?;
            let sent = aux(&rank.job, rank.job.group(rank.id).into());
            let (found, wanted) = (&got.first_tokens, &sent.first_tokens);
            ensure!(got == sent, "the first token is {found:?}, not {wanted:?}");
            checked_bytes
        }
    };
    let held = pool.usage().held;
    ensure!(held == 0, "{held} blocks are still held");
    rank.reply(checked_bytes)
}

fn prefill(cache: &Cache, pool: &Pool, tables: Vec<Table>) -> Result<Filled> {
    let (mut lease, mut dense) = (pool.claim(cache.tokens, tables)?, Vec::new());
    for buffer in pool.layout().buffers() {
        let values = cache.values(buffer.layer, buffer.role);
        let tokens = cache.extent(pool.layout().groups()[buffer.group as usize].lifetime);
        let row_bytes = buffer.head_bytes() as usize;
        dense.resize(buffer.heads.len() * tokens as usize * row_bytes, 0);
        let rows = buffer.heads.clone().flat_map(|head| (0..tokens).map(move |it| (head, it)));
        for ((head, token), row) in rows.zip(dense.chunks_mut(row_bytes)) {
            values.row(head, token, row);
        }
        lease.write(buffer.layer, buffer.role, &dense)?;
    }
    Ok(lease.into_filled())
}

/// What prefill is supposed to have sampled.
fn aux(job: &Job, id: RequestId) -> Aux {
    let mut aux = Aux::default();
    aux.first_tokens = vec![u32::from(mix(job.seed, id) as u16)];
    aux
}

fn send(rank: &mut Rank, task: &Task, pool: &Pool, blocks: Filled) -> Result<()> {
    let transceiver = rank.join(pool)?;
    rank.hear::<()>()?;
    let ids: Vec<RequestId> = rank.job.requests(rank.id).into_iter().map(u64::from).collect();
    let tickets: Vec<_> = ids.iter().map(|&id| transceiver.ticket(id)).collect();
    let gen_leads = matches!(task.workflow, Workflow::GenFirst | Workflow::AskFirst);
    if gen_leads {
        rank.reply(&tickets)?;
        await_asks(&transceiver, task.workflow, &ids, rank.job.timeout)?;
    }
    let started = Instant::now();
    let request = |id| SendRequest::new(id, blocks.clone()).with_aux(aux(&rank.job, id));
    let sends = ids.iter().map(|&id| transceiver.respond_and_send_async(request(id)));
    let sends: Vec<Sending> = sends.collect::<Result<_, _>>()?;
    if !gen_leads {
        rank.reply(&tickets)?;
    }
    all_completed(transceiver.check_context_transfer_status(Wait::ALL), &ids)?;
    let mut moved = Moved { exchanges: Vec::new(), seconds: started.elapsed().as_secs_f64() };
    for sending in sends {
        let sent = sending.wait()?;
        moved.exchanges.extend(rank.exchanges(&transceiver, sent.id() as u32, sent.shipments()));
    }
    rank.reply(moved)?;
    rank.hear::<()>()?;
    eventually(LINGER, || transceiver.status().links.is_empty());
    Ok(transceiver.shutdown()?)
}

fn await_asks(
    transceiver: &Transceiver,
    workflow: Workflow,
    ids: &[RequestId],
    timeout: Duration,
) -> Result<()> {
    if workflow == Workflow::AskFirst && !ids.is_empty() {
        let asked = eventually(timeout, || transceiver.metrics().unclaimed > 0);
        ensure!(asked, "gen did not ask within {timeout:?}");
        return Ok(());
    }
    for &id in ids {
        let prepared = transceiver.prepare_context_requests(&[id], timeout)?;
        ensure!(prepared.withdrawn.is_empty(), "gen withdrew request {id}");
        ensure!(prepared.asked == [id], "gen did not ask for request {id} within {timeout:?}");
    }
    Ok(())
}

fn receive(
    rank: &mut Rank,
    task: &Task,
    pool: &Pool,
    tokens: u32,
    tables: Vec<Table>,
) -> Result<Aux> {
    let transceiver = rank.join(pool)?;
    let ticket: Ticket = rank.hear()?;
    await_listener(ticket.address(), rank.job.timeout)?;
    let id = ticket.id();
    let request = ReceiveRequest::new(ticket, pool.claim(tokens, tables)?);
    let started = Instant::now();
    let received = if task.workflow == Workflow::Sync {
        transceiver.request_and_receive_sync(request)?
    } else {
        let receiving = transceiver.request_and_receive_async(request)?;
        all_completed(transceiver.check_gen_transfer_status(Wait::ALL), &[id])?;
        receiving.wait()?
    };
    let seconds = started.elapsed().as_secs_f64();
    let exchanges = rank.exchanges(&transceiver, id as u32, received.shipments());
    rank.reply(Moved { exchanges, seconds })?;
    rank.hear::<()>()?;
    transceiver.shutdown()?;
    Ok(received.aux().clone())
}

/// Lets gen start before ctx. Retrying the request would not do: one rank's failure ends the send.
fn await_listener(address: &str, timeout: Duration) -> Result<()> {
    let unknown = |why| BadInput(format!("cannot resolve `{address}`: {why}"));
    let candidates: Vec<_> = address.to_socket_addrs().map_err(unknown)?.collect();
    let patience = timeout.min(Duration::from_secs(2));
    let answers = || candidates.iter().any(|to| TcpStream::connect_timeout(to, patience).is_ok());
    ensure!(eventually(timeout, answers), "no ctx listened at {address} within {timeout:?}");
    Ok(())
}

fn eventually(within: Duration, holds: impl Fn() -> bool) -> bool {
    let until = Instant::now() + within;
    while !holds() {
        if Instant::now() >= until {
            return false;
        }
        std::thread::sleep(RETRY);
    }
    true
}

fn all_completed(report: Report, ids: &[RequestId]) -> Result<()> {
    if let Some((id, error)) = report.failed.into_iter().next() {
        return Err(error).context(format!("request {id} failed"));
    }
    ensure!(report.completed == ids, "a poll reported {:?} of requests {ids:?}", report.completed);
    Ok(())
}

/// Returns the number of bytes that it checked.
fn check(rank: &Rank, task: &Task, cache: &Cache, pool: &Pool, tables: &[Table]) -> Result<u64> {
    let (raw, layout, axes) = (pool.dump(0)?, pool.layout(), rank.job.sharding(Side::Gen).axes);
    if let Some(directory) = &task.dump {
        let path = directory.join(format!("rank{}.safetensors", rank.id.rank));
        let unwritable = |why| BadInput(format!("cannot write {}: {why}", path.display()));
        dump::write(&path, &cache.geometry, layout, axes, &raw, tables).map_err(unwritable)?;
    }
    let mut unchecked = 0;
    for buffer in layout.buffers() {
        let (grid, start) = (Grid::of(layout, buffer, axes), buffer.offset as usize);
        let padding_is_intact = raw[unchecked..start].iter().all(|&byte| byte == image::POISON);
        ensure!(padding_is_intact, "wrong bytes in the padding before {buffer}");
        let group = buffer.group as usize;
        let lifetime = layout.groups()[group].lifetime;
        let kept = |token| image::is_kept(lifetime, token, cache.tokens).then_some(token);
        grid.check(&raw[start..], &tables[group], &cache.values(buffer.layer, buffer.role), kept)
            .with_context(|| format!("wrong bytes in {buffer}"))?;
        unchecked = start + grid.bytes();
    }
    Ok(unchecked as u64)
}
