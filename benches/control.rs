//! The control path: one-block requests between two processes, every byte checked.
//! A number as the argument runs only that row.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kvferry::{
    Config, Element, Geometry, Memory, Paging, Pool, ReceiveRequest, Role, SendRequest, Shard,
    Ticket, Transceiver,
};

mod support;
use support::{Outcome, Spread};

const TOKENS: u32 = 16;
const BLOCK_BYTES: usize = TOKENS as usize * 128;
const CONTENTS: u64 = 61;
const REQUESTS: u64 = 20_000;
const ROUNDS: u64 = 7;

/// How many requests are open at once, and over how many peers.
const CASES: [(usize, usize); 6] =
    [(1, 1), (64, 1), (1_000, 1), (10_000, 1), (1_000, 64), (10_000, 64)];

fn rank(blocks: u32) -> kvferry::Result<Transceiver> {
    let model = Geometry::mla(1, 64, Element::Bf16);
    let pool = Pool::new(model.layout(Shard::WHOLE, Paging::new(blocks, TOKENS))?, Memory::Host)?;
    Transceiver::new(&pool, Config::default())
}

fn content(id: u64) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK_BYTES];
    fastrand::Rng::with_seed(id % CONTENTS).fill(&mut bytes);
    bytes
}

/// Serves `REQUESTS` ids for each line that it reads, keeping as many open as the line says.
fn serve(peers: usize) -> Outcome {
    let ranks = (0..peers).map(|_| rank(CONTENTS as u32)).collect::<Result<Vec<_>, _>>()?;
    let fill = |rank: &Transceiver, id| {
        let mut lease = rank.pool().allocate(TOKENS)?;
        lease.write(0, Role::Latent, &content(id)).map(|()| lease.into_filled())
    };
    let stock = |rank| (0..CONTENTS).map(|id| fill(rank, id)).collect::<Result<Vec<_>, _>>();
    let stocks = ranks.iter().map(stock).collect::<Result<Vec<_>, _>>()?;
    println!("{}", ranks.iter().map(Transceiver::address).collect::<Vec<_>>().join(" "));
    for (round, line) in (0..).zip(std::io::stdin().lines()) {
        let (window, mut open) = (line?.parse()?, VecDeque::new());
        for id in round * REQUESTS..(round + 1) * REQUESTS {
            let peer = id as usize % peers;
            let request = SendRequest::new(id, stocks[peer][(id % CONTENTS) as usize].clone());
            open.push_back(ranks[peer].respond_and_send_async(request)?);
            if open.len() > window {
                open.pop_front().map(|send| send.wait()).transpose()?;
            }
        }
        open.into_iter().try_for_each(|send| send.wait().map(drop))?;
    }
    Ok(())
}

/// Returns the round's time, and the median time of a submit.
fn receive(
    rank: &Transceiver,
    peers: &[&str],
    round: u64,
    window: usize,
) -> Outcome<(Duration, f64)> {
    let contents: Vec<_> = (0..CONTENTS).map(content).collect();
    let finish = |receiving: kvferry::Receiving| -> Outcome {
        let received = receiving.wait()?;
        let expected = &contents[(received.id() % CONTENTS) as usize];
        support::check(received.blocks().read(0, Role::Latent)? == *expected)
    };
    let (mut open, mut submits, start) = (VecDeque::new(), Vec::new(), Instant::now());
    for id in round * REQUESTS..(round + 1) * REQUESTS {
        let ticket = Ticket::new(peers[id as usize % peers.len()], id);
        let request = ReceiveRequest::new(ticket, rank.pool().allocate(TOKENS)?);
        let submitted = Instant::now();
        open.push_back(rank.request_and_receive_async(request)?);
        submits.push(submitted.elapsed().as_secs_f64());
        if open.len() == window {
            open.pop_front().map(finish).transpose()?;
        }
    }
    open.into_iter().try_for_each(finish)?;
    Ok((start.elapsed(), Spread::of(submits).median))
}

fn measure(window: usize, peers: usize) -> Outcome {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", &peers.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut ctx = command.spawn()?;
    let mut addresses = String::new();
    BufReader::new(ctx.stdout.take().ok_or("no pipe")?).read_line(&mut addresses)?;
    let addresses: Vec<_> = addresses.split_whitespace().collect();
    let (rank, mut orders) = (rank(2 * window as u32)?, ctx.stdin.take().ok_or("no pipe")?);
    let (mut rates, mut submits) = (Vec::new(), Vec::new());
    for round in 0..=ROUNDS {
        writeln!(orders, "{window}")?;
        let (elapsed, submit) = receive(&rank, &addresses, round, window)?;
        rates.push(REQUESTS as f64 / elapsed.as_secs_f64());
        submits.push(submit * 1e6);
    }
    drop(orders);
    support::check(ctx.wait()?.success())?;
    // The first round made the links.
    let (rates, submits) = (Spread::of(rates.split_off(1)), Spread::of(submits.split_off(1)));
    println!(
        "| {window} | {peers} | {rates:.0} | {:.1} | {:.1} |",
        1e6 / rates.median,
        submits.median
    );
    Ok(())
}

fn main() -> Outcome {
    if let [_, role, peers] = &std::env::args().collect::<Vec<_>>()[..]
        && role == "serve"
    {
        return serve(peers.parse()?);
    }
    println!("| Open requests | Peers | Requests a second | µs a request | µs a submit |");
    println!("|---|---|---|---|---|");
    let only = std::env::args().nth(1).and_then(|row| row.parse::<usize>().ok());
    let mut rows = (1..).zip(CASES).filter(|(row, _)| only.is_none_or(|it| it == *row));
    rows.try_for_each(|(_, (window, peers))| measure(window, peers))
}
