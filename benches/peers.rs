//! What many links cost a rank: processor time at rest, memory, a request on one of them, and
//! requests on all of them.
//!
//! The measured rank has this process to itself. Its peers are real ranks in a second process.
//! An argument names the back end, which is otherwise `tcp`.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kvferry::{
    Backend, Config, Element, Geometry, Memory, Paging, Pool, ReceiveRequest, Role, SendRequest,
    Shard, Side, Ticket, Transceiver,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

#[allow(dead_code)]
mod support;
use support::Outcome;

const LINKS: [usize; 3] = [1, 100, 1_000];
const TOKENS: u32 = 16;
const REQUESTS: u64 = 5_000;

/// Requests on one link alternate, in batches of this size, with those of a rank that has no other.
/// So whatever else the machine does weighs on both.
const BATCH: u64 = 50;

/// How many requests are open at once when all links are in use.
const WINDOW: usize = 32;

/// Two heartbeat periods.
const REST: Duration = Duration::from_secs(5);

fn rank(backend: Backend) -> kvferry::Result<Transceiver> {
    let model = Geometry::mla(1, 64, Element::Bf16);
    let pool =
        Pool::new(model.layout(Shard::WHOLE, Paging::new(WINDOW as u32, TOKENS))?, Memory::Host)?;
    let mut config = Config::default();
    // Spinning would hide what a request costs.
    (config.backends, config.spin) = (vec![backend], Duration::ZERO);
    Transceiver::new(&pool, config)
}

fn content(id: u64) -> Vec<u8> {
    let mut bytes = vec![0; TOKENS as usize * 128];
    fastrand::Rng::with_seed(id).fill(&mut bytes);
    bytes
}

/// Plays one side of these requests, with `window` of them open. `ends` gives each one's rank on
/// this side and its ctx's address. Gen returns the microseconds until it had each, in order.
fn play<'a>(
    side: Side,
    ids: Range<u64>,
    window: usize,
    ends: impl Fn(u64) -> (&'a Transceiver, &'a str),
) -> Outcome<Vec<f64>> {
    let (mut sends, mut receives, mut times) = (VecDeque::new(), VecDeque::new(), Vec::new());
    for id in ids.clone() {
        let (rank, ctx) = ends(id);
        let mut lease = rank.pool().allocate(TOKENS)?;
        if side == Side::Ctx {
            lease.write(0, Role::Latent, &content(id))?;
            sends.push_back(rank.respond_and_send_async(SendRequest::new(id, lease))?);
        } else {
            let request = ReceiveRequest::new(Ticket::new(ctx, id), lease);
            receives.push_back((id, Instant::now(), rank.request_and_receive_async(request)?));
        }
        let kept = if id + 1 == ids.end { 0 } else { window - 1 };
        for send in sends.drain(..sends.len().saturating_sub(kept)) {
            send.wait()?;
        }
        for (id, start, receive) in receives.drain(..receives.len().saturating_sub(kept)) {
            let received = receive.wait()?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
            support::check(received.blocks().read(0, Role::Latent)? == content(id))?;
        }
    }
    Ok(times)
}

const TIMES: &str = "Median µs | 99% | 99.9%";

/// The cells under [`TIMES`].
fn percentiles(mut times: Vec<f64>) -> String {
    times.sort_by(f64::total_cmp);
    let at = |share| times.get(times.len() * share / 1000).map(|time| format!("{time:.0}"));
    [500, 990, 999].map(|share| at(share).unwrap_or_default()).join(" | ")
}

/// Each line has the other end's address, how many peers take turns, a window and a range of ids.
/// The answers are those peers' addresses, and then their times.
fn serve(backend: Backend, side: Side) -> Outcome {
    let mut peers = Vec::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        let (hub, numbers) = line.split_once(' ').ok_or("no address")?;
        let numbers = numbers.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let [count, window, first, end] = numbers[..] else { return Err("a bad order".into()) };
        while peers.len() < count as usize {
            peers.push(rank(backend)?);
        }
        let addresses: Vec<_> = peers[..count as usize].iter().map(Transceiver::address).collect();
        println!("{}", addresses.join(" "));
        let ends = |id| (&peers[(id % count) as usize], hub);
        let times = play(side, first..end, window as usize, ends)?;
        println!("{}", Vec::from_iter(times.iter().map(f64::to_string)).join(" "));
    }
    // Shutting a thousand ranks down in turn would take longer than the rest.
    std::process::exit(0)
}

fn processor_seconds() -> f64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// This process's private resident KiB, its descriptors and its mappings.
fn footprint() -> Outcome<[usize; 3]> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    let resident = resident.and_then(|it| it.split_whitespace().next()).ok_or("no RssAnon")?;
    let mappings = std::fs::read_to_string("/proc/self/maps")?.lines().count();
    Ok([resident.parse()?, std::fs::read_dir("/proc/self/fd")?.count(), mappings])
}

fn measure(backend: Backend, side: Side) -> Outcome {
    println!(
        "| Side | Links | Core at rest | Processor µs a request | Ratio | {TIMES} \
         | KiB a link | Descriptors | Mappings |\n{}|",
        "|---".repeat(11)
    );
    let (hub, lone) = (rank(backend)?, rank(backend)?);
    let mut command = Command::new(std::env::current_exe()?);
    command.args([backend.name(), if side == Side::Ctx { "gens" } else { "ctxs" }]);
    let mut peers = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut orders = peers.stdin.take().ok_or("no pipe")?;
    let mut answers = BufReader::new(peers.stdout.take().ok_or("no pipe")?).lines();
    let mut next_id = 0;
    // Returns this process's processor time for each request, the rate, and the times.
    let mut exchange = |rank: &Transceiver, count: usize, window, requests: u64| -> Outcome<_> {
        let ids = next_id..next_id + requests;
        next_id = ids.end;
        writeln!(orders, "{} {count} {window} {} {}", rank.address(), ids.start, ids.end)?;
        let addresses = answers.next().ok_or("no addresses")??;
        let addresses: Vec<_> = addresses.split(' ').collect();
        let (start, used) = (Instant::now(), processor_seconds());
        let mut times = play(side, ids, window, |id| (rank, addresses[id as usize % count]))?;
        let cost = (processor_seconds() - used) / requests as f64 * 1e6;
        let rate = requests as f64 / start.elapsed().as_secs_f64();
        let theirs = answers.next().ok_or("no times")??;
        for time in theirs.split_whitespace() {
            times.push(time.parse()?);
        }
        Ok((cost, rate, times))
    };
    let (mut linked, mut rows) = (1, Vec::new());
    exchange(&hub, 1, 1, BATCH)?;
    exchange(&lone, 1, 1, BATCH)?;
    for links in LINKS {
        let before = footprint()?;
        exchange(&hub, links, 1, links as u64)?;
        let added = links - std::mem::replace(&mut linked, links);
        let each = |(after, before): (usize, usize)| match added {
            0 => String::new(),
            _ => format!("{:.1}", (after as f64 - before as f64) / added as f64),
        };
        let each = footprint()?.into_iter().zip(before).map(each).collect::<Vec<_>>().join(" | ");
        let used = processor_seconds();
        std::thread::sleep(REST);
        let share = 100.0 * (processor_seconds() - used) / REST.as_secs_f64();
        let (batches, mut times) = (REQUESTS / BATCH, Vec::new());
        let (mut total, mut lone_total) = (0.0, 0.0);
        for _ in 0..batches {
            lone_total += exchange(&lone, 1, 1, BATCH)?.0;
            let (cost, _, more) = exchange(&hub, 1, 1, BATCH)?;
            total += cost;
            times.extend(more);
        }
        let (cost, ratio, times) = (total / batches as f64, total / lone_total, percentiles(times));
        println!(
            "| {side:?} | {links} | {share:.2}% | {cost:.0} | {ratio:.2} | {times} | {each} |"
        );
        let (cost, rate, times) = exchange(&hub, links, WINDOW, 4 * REQUESTS)?;
        let times = percentiles(times);
        rows.push(format!("| {side:?} | {links} | {rate:.0} | {cost:.0} | {times} |"));
        support::check(hub.metrics().links == links as u64)?;
    }
    println!(
        "\n| Side | Links in use | Requests a second | Processor µs a request | {TIMES} |\n{}|\n{}\n",
        "|---".repeat(7),
        rows.join("\n")
    );
    hub.shutdown()?;
    lone.shutdown()?;
    drop(orders);
    support::check(peers.wait()?.success())
}

fn main() -> Outcome {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let arguments: Vec<_> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    let backend: Backend = arguments.first().map_or("tcp", String::as_str).parse()?;
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "gens"] => serve(backend, Side::Gen),
        [_, "ctxs"] => serve(backend, Side::Ctx),
        [_, "ctx"] => measure(backend, Side::Ctx),
        [_, "gen"] => measure(backend, Side::Gen),
        // A process for each side, so that neither reuses memory that the other has freed.
        _ => ["ctx", "gen"].into_iter().try_for_each(|side| {
            let mut command = Command::new(std::env::current_exe()?);
            support::check(command.args([backend.name(), side]).status()?.success())
        }),
    }
}
