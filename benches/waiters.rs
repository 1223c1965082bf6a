//! What a one-block request costs while 500 threads on each gen rank wait for other things, as a
//! ratio to its cost while one does, and while none does.

use std::thread::{Scope, scope};
use std::time::{Duration, Instant};

use kvferry::{
    Config, Element, Geometry, Memory, Paging, Pool, ReceiveRequest, Rendezvous, Role, SendRequest,
    Shard, TcpAllGather, Ticket, Transceiver, Wait,
};

mod support;
use support::{Outcome, Spread};

const TOKENS: u32 = 16;
const THREADS: u64 = 500;
const REQUESTS: u64 = 1_000;
const ROUNDS: u64 = 7;
const NEVER: Duration = Duration::from_secs(3600);

/// What the threads wait in. Each has a request of its own, which never ends.
#[derive(Clone, Copy, Debug)]
enum Waiting {
    Handles,
    Futures,
    Polls,
    Prepares,
}

/// The size of the gen team, and what its threads do. A voting team makes one poll at a time.
const CASES: [(u32, Waiting); 6] = [
    (1, Waiting::Handles),
    (1, Waiting::Futures),
    (1, Waiting::Polls),
    (1, Waiting::Prepares),
    (2, Waiting::Handles),
    (2, Waiting::Futures),
];

fn team(size: u32) -> kvferry::Result<Vec<Transceiver>> {
    let mut config = Config::default();
    // A spinning thread would hide work from the processor time.
    (config.kv_transfer_timeout, config.spin) = (NEVER, Duration::ZERO);
    let start = |gather: TcpAllGather| {
        let paging = Paging::new(2 * THREADS as u32, TOKENS);
        let layout = Geometry::mla(1, 64, Element::Bf16).layout(Shard::WHOLE, paging)?;
        Transceiver::in_team(&Pool::new(layout, Memory::Host)?, config.clone(), gather)
    };
    let rendezvous = Rendezvous::bind("127.0.0.1:0", &config)?;
    let address = rendezvous.address().to_string();
    let join = |rank| start(TcpAllGather::join(&address, rank, size, &config)?);
    scope(|scope| {
        let others: Vec<_> = (1..size).map(|rank| scope.spawn(move || join(rank))).collect();
        let first = rendezvous.accept(size).and_then(start);
        std::iter::once(first).chain(others.into_iter().map(|it| it.join().unwrap())).collect()
    })
}

/// Starts the threads, which end when the rank shuts down.
fn crowd<'a>(
    scope: &'a Scope<'a, '_>,
    rank: &'a Transceiver,
    threads: u64,
    waiting: Waiting,
) -> Outcome {
    for id in (0..threads).map(|n| u64::MAX - n) {
        let send = rank.respond_and_send_async(SendRequest::new(id, rank.pool().allocate(1)?))?;
        scope.spawn(move || match waiting {
            Waiting::Handles => drop(send.wait()),
            Waiting::Futures => drop(pollster::block_on(send.into_future())),
            Waiting::Polls => drop(rank.check_context_transfer_status(Wait::ALL)),
            Waiting::Prepares => drop(rank.prepare_context_requests(&[id - THREADS], NEVER)),
        });
    }
    Ok(())
}

fn processor_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value of the right type.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// Moves requests one at a time. Returns the microseconds for each: elapsed, and of processor time.
fn round(ctx: &Transceiver, decode: &[Transceiver], round: u64) -> Outcome<[f64; 2]> {
    let ids = || round * REQUESTS..(round + 1) * REQUESTS;
    let content = |id: u64| id.to_le_bytes().repeat(TOKENS as usize * 16);
    let receive = |rank: &Transceiver| {
        ids().try_fold(true, |right, id| -> kvferry::Result<bool> {
            let (ticket, lease) = (Ticket::new(ctx.address(), id), rank.pool().allocate(TOKENS)?);
            let received = rank.request_and_receive_sync(ReceiveRequest::new(ticket, lease))?;
            Ok(right && received.blocks().read(0, Role::Latent)? == content(id))
        })
    };
    let (start, used) = (Instant::now(), processor_time());
    scope(|scope| {
        let ranks: Vec<_> = decode.iter().map(|rank| scope.spawn(|| receive(rank))).collect();
        for id in ids() {
            let mut lease = ctx.pool().allocate(TOKENS)?;
            lease.write(0, Role::Latent, &content(id))?;
            ctx.respond_and_send_async(SendRequest::new(id, lease))?.wait()?;
        }
        ranks.into_iter().try_for_each(|rank| support::check(rank.join().unwrap()?))
    })?;
    Ok([start.elapsed(), processor_time() - used]
        .map(|it| it.as_secs_f64() * 1e6 / REQUESTS as f64))
}

fn measure(size: u32, waiting: Waiting) -> Outcome {
    let ctx = team(1)?.remove(0);
    let teams = [(0, team(size)?), (1, team(size)?), (THREADS, team(size)?)];
    let ranks = || teams.iter().flat_map(|(threads, team)| team.iter().map(|it| (*threads, it)));
    let samples = scope(|scope| {
        let run = || -> Outcome<Vec<_>> {
            ranks().try_for_each(|(threads, rank)| crowd(scope, rank, threads, waiting))?;
            let turn = |n, index: usize| round(&ctx, &teams[index].1, 3 * n + index as u64);
            let each = |n| Ok([turn(n, 0)?, turn(n, 1)?, turn(n, 2)?]);
            let samples = (0..=ROUNDS).map(each).collect::<Outcome<Vec<_>>>()?;
            let still_waiting = ranks().all(|(threads, rank)| rank.metrics().sends.open == threads);
            support::check(still_waiting).map(|()| samples)
        };
        let samples = run();
        ranks().try_for_each(|(_, rank)| rank.shutdown()).map_err(Into::into).and(samples)
    })?;
    // The first round made the links.
    let spread =
        |of: &dyn Fn(&[[f64; 2]; 3]) -> f64| Spread::of(samples[1..].iter().map(of).collect());
    let [elapsed, used] = [0, 1].map(|clock| spread(&|[_, one, many]| many[clock] / one[clock]));
    let to_none = spread(&|[none, _, many]| many[0] / none[0]);
    let with_one = spread(&|[_, one, _]| one[1]).median;
    println!("| {size} | {waiting:?} | {with_one:.0} | {used} | {elapsed} | {to_none} |");
    Ok(())
}

fn main() -> Outcome {
    println!(
        "| Gen ranks | Threads wait in | Processor µs with one | Processor ratio to one \
         | Time ratio to one | Time ratio to none |"
    );
    println!("|---|---|---|---|---|---|");
    CASES.into_iter().try_for_each(|(size, waiting)| measure(size, waiting))
}
