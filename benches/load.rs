//! Overload and bursts: what completes, and how soon the rest fails. All ranks are in this process.
//!
//! The two sides order their blocks differently and heads are tiny. That makes moving a request far
//! slower than checking its bytes, so the queue forms inside kvferry.
//!
//! Pass back ends by name. `cuda` uses device memory.

use std::time::{Duration, Instant};

use kvferry::{
    Backend, Cause, Element, Filled, Geometry, Order, Paging, ReceiveRequest, Received, Receiving,
    Role, SendRequest, Sending, State, Wait,
};

#[path = "../tests/support/mod.rs"]
mod ranks;
#[allow(dead_code)]
mod support;
use ranks::{Spec, Storage, Team};
use support::Outcome;

const DEADLINE: Duration = Duration::from_secs(1);
const HEADS: u32 = 1024;
/// A token is 4 KiB, so a request is 2 MiB.
const TOKENS: u32 = 512;
const SMALL_TOKENS: u32 = 16;
/// Requests take turns at these, so that an earlier one seldom leaves the right bytes behind.
const PROMPTS: usize = 7;
/// The requests that gen's pool holds.
const ROOM: u32 = 1024;
const BURST: usize = 64;
/// A burst's requests must all fit in their deadline.
const BURST_DEADLINE: Duration = Duration::from_secs(60);

/// One rank's share of a prompt, with its keys and values.
type Prompt = (Filled, [Vec<u8>; 2]);

struct Fleet {
    ctx: Team,
    decode: Team,
    /// For each rank. The last is the small one.
    prompts: Vec<Vec<Prompt>>,
    requests: u64,
}

struct Open {
    prompt: usize,
    began: Instant,
    sends: Vec<Sending>,
    receives: Vec<Receiving>,
}

/// How requests ended, and after how many milliseconds.
#[derive(Default)]
struct Tally {
    completed: Vec<f64>,
    failed: Vec<f64>,
    timed_out: usize,
}

fn percentile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples.get((samples.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

impl Fleet {
    fn new(backend: Backend, ranks: u32, deadline: Duration) -> Outcome<Self> {
        // Heads of one byte keep the GPU slower than the thread that checks.
        let (storage, heads, element) = match backend {
            Backend::Cuda => (Storage::Cuda, 2 * HEADS, Element::U8),
            _ => (Storage::Host, HEADS, Element::Bf16),
        };
        let spec = Spec::new(&Geometry::attention(1, heads, 1, element))
            .shape(ranks, 1)
            .storage(storage)
            .over(backend)
            .with(|config| (config.kv_transfer_timeout, config.gpu_share) = (deadline, 0.01));
        let start = |requests: u32, order| {
            let paging = Paging::new(requests, TOKENS).with_order(order);
            spec.clone().paging(paging).start_builtin()
        };
        let (ctx, decode) = (start(PROMPTS as u32 + 1, Order::Nhd), start(ROOM, Order::Hnd));
        let mut prompts = Vec::new();
        for tokens in [TOKENS; PROMPTS].into_iter().chain([SMALL_TOKENS]) {
            let prompt = |rank: &ranks::Rank| -> Outcome<Prompt> {
                let mut lease = rank.pool().allocate(tokens)?;
                let mut halves = [(); 2].map(|()| vec![0; (tokens * HEADS * 2 / ranks) as usize]);
                for (role, bytes) in [Role::Key, Role::Value].into_iter().zip(&mut halves) {
                    fastrand::fill(bytes);
                    lease.write(0, role, bytes)?;
                }
                Ok((lease.into_filled(), halves))
            };
            prompts.push(ctx.iter().map(prompt).collect::<Outcome<_>>()?);
        }
        Ok(Self { ctx, decode, prompts, requests: 0 })
    }

    fn begin(&mut self, prompt: usize) -> Outcome<Open> {
        self.requests += 1;
        let began = Instant::now();
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (rank, (blocks, _)) in self.ctx.iter().zip(&self.prompts[prompt]) {
            sends.push(
                rank.respond_and_send_async(SendRequest::new(self.requests, blocks.clone()))?,
            );
        }
        for rank in self.decode.iter() {
            let lease = rank.pool().allocate(self.prompts[prompt][0].0.tokens())?;
            let request = ReceiveRequest::new(sends[0].ticket().clone(), lease);
            receives.push(rank.request_and_receive_async(request)?);
        }
        Ok(Open { prompt, began, sends, receives })
    }

    /// An engine's step. A team's requests end in its polls.
    fn step(&self, pause: Duration) {
        std::thread::sleep(pause);
        self.ctx.each(|rank| rank.check_context_transfer_status(Wait::NONE));
        self.decode.each(|rank| rank.check_gen_transfer_status(Wait::NONE));
    }

    fn begin_next(&mut self) -> Outcome<Open> {
        self.begin(self.requests as usize % PROMPTS)
    }

    /// Checks every byte of a request that has completed, and returns the cause of one that has not.
    fn end(&self, open: Open) -> Outcome<Option<Cause>> {
        while !open.has_ended() {
            self.step(Duration::from_millis(1));
        }
        let mut cause = None;
        for (receive, (_, [keys, values])) in
            open.receives.into_iter().zip(&self.prompts[open.prompt])
        {
            match receive.wait().map(Received::into_blocks) {
                Ok(it) => support::check(
                    it.read(0, Role::Key)? == *keys && it.read(0, Role::Value)? == *values,
                )?,
                Err(failed) => cause = Some(failed.error().cause()),
            }
        }
        open.sends.into_iter().for_each(|send| drop(send.wait()));
        Ok(cause)
    }

    /// Keeps a load up for `settle` and then for `window`, and tallies what ends in the window.
    /// `is_due` is given the requests begun, the requests open and the seconds gone.
    fn run(
        &mut self,
        [settle, window]: [Duration; 2],
        is_due: impl Fn(usize, usize, f64) -> bool,
    ) -> Outcome<Tally> {
        let (start, mut begun) = (Instant::now(), 0);
        let (mut open, mut tally) = (Vec::<Open>::new(), Tally::default());
        while start.elapsed() < settle + window {
            while open.len() < ROOM as usize
                && is_due(begun, open.len(), start.elapsed().as_secs_f64())
            {
                open.push(self.begin_next()?);
                begun += 1;
            }
            self.step(Duration::from_millis(2));
            for request in open.extract_if(.., |it| it.has_ended()) {
                let after = millis(request.began);
                match self.end(request)? {
                    _ if start.elapsed() < settle => {}
                    None => tally.completed.push(after),
                    Some(cause) => {
                        tally.failed.push(after);
                        tally.timed_out += usize::from(cause == Cause::TimedOut);
                    }
                }
            }
        }
        open.into_iter().try_for_each(|request| self.end(request).map(drop))?;
        Ok(tally)
    }

    /// Requests a second, with 64 always open.
    fn capacity(&mut self) -> Outcome<f64> {
        let window = 2 * DEADLINE;
        let tally = self.run([DEADLINE / 4, window], |_, open, _| open < 64)?;
        Ok(tally.completed.len() as f64 / window.as_secs_f64())
    }

    /// Returns the mean request's end as a share of the last one's.
    fn burst(&mut self) -> Outcome<f64> {
        let start = Instant::now();
        let open = (0..BURST).map(|_| self.begin_next()).collect::<Outcome<Vec<_>>>()?;
        let mut ends = Vec::new();
        while ends.len() < BURST {
            self.step(Duration::from_millis(1));
            ends.resize(open.iter().filter(|it| it.has_ended()).count(), millis(start));
        }
        open.into_iter().try_for_each(|request| support::check(self.end(request)?.is_none()))?;
        Ok(ends.iter().sum::<f64>() / BURST as f64 / ends[BURST - 1])
    }

    /// Returns the milliseconds that a small request takes behind 16 others.
    fn small_behind_large(&mut self) -> Outcome<f64> {
        let mut open = (0..16).map(|_| self.begin_next()).collect::<Outcome<Vec<_>>>()?;
        std::thread::sleep(Duration::from_millis(5));
        let small = self.begin(PROMPTS)?;
        ranks::together(&small.receives, |receive| receive.wait_timeout(DEADLINE));
        let took = millis(small.began);
        open.push(small);
        open.into_iter().try_for_each(|request| support::check(self.end(request)?.is_none()))?;
        Ok(took)
    }
}

impl Open {
    fn has_ended(&self) -> bool {
        let receives = self.receives.iter().map(Receiving::state);
        let mut states = receives.chain(self.sends.iter().map(Sending::state));
        states.all(|state| matches!(state, State::Completed | State::TransError))
    }
}

fn median_of(runs: usize, mut run: impl FnMut() -> Outcome<f64>) -> Outcome<f64> {
    Ok(percentile(&mut (0..runs).map(|_| run()).collect::<Outcome<Vec<_>>>()?, 0.5))
}

fn main() -> Outcome {
    let named = std::env::args().skip(1).filter(|it| !it.starts_with('-')).map(|it| it.parse());
    let mut backends = named.collect::<Result<Vec<Backend>, _>>()?;
    if backends.is_empty() {
        backends = vec![Backend::Tcp, Backend::Shm];
    }
    let mut bursts = "| Back end | Ranks a side | Mean end in a burst | 64 KiB behind 16 requests, ms |\n|---|---|---|---|".to_owned();
    println!(
        "| Back end | Ranks a side | Capacity, requests a second | Load | Completed, of capacity | p50, ms | p99, ms | Failures' p50, ms | Timed out |"
    );
    println!("{}|", "|---".repeat(9));
    for (backend, ranks) in backends.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let mut fleet = Fleet::new(backend, ranks, DEADLINE)?;
        let mut before = fleet.capacity()?;
        for load in [1.3, 2.0, 5.0] {
            let window = 4 * DEADLINE;
            let mut tally = fleet.run([3 * DEADLINE, window], |begun, _, seconds| {
                (begun as f64) < seconds * before * load
            })?;
            let after = fleet.capacity()?;
            let capacity = (before + after) / 2.0;
            let share = 100.0 * tally.completed.len() as f64 / window.as_secs_f64() / capacity;
            let [p50, p99] = [0.5, 0.99].map(|it| percentile(&mut tally.completed, it));
            let (failed, timed_out) = (percentile(&mut tally.failed, 0.5), tally.timed_out);
            println!(
                "| `{backend}` | {ranks} | {capacity:.0} | {load} | {share:.0}% | {p50:.0} | {p99:.0} | {failed:.0} | {timed_out} |"
            );
            before = after;
        }
        drop(fleet);
        let mut fleet = Fleet::new(backend, ranks, BURST_DEADLINE)?;
        let mean = 100.0 * median_of(3, || fleet.burst())?;
        let small = median_of(9, || fleet.small_behind_large())?;
        bursts += &format!("\n| `{backend}` | {ranks} | {mean:.0}% | {small:.1} |");
    }
    println!("\n{bursts}");
    Ok(())
}
