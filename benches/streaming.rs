//! How long gen waits after prefill's last layer, with and without streaming. Prefill is simulated
//! by pausing, and takes as long as the unstreamed transfer. Both ranks are in this process.
//!
//! Pass `cuda` to run it on device memory.

use std::time::{Duration, Instant};

use kvferry::{
    Backend, Config, Element, Filled, Geometry, Memory, Paging, Pool, ReceiveRequest, SendRequest,
    Shard, Transceiver,
};

mod support;
use support::{Outcome, Spread};

const LAYERS: u32 = 32;
const TOKEN_BYTES: usize = 8 * 128 * 2;
const ROUNDS: u64 = 5;
const CHECKERS: usize = 8;

struct Pair {
    ctx: Transceiver,
    decode: Transceiver,
    /// Requests take turns at these, so that no earlier transfer leaves the right bytes behind.
    prompts: Vec<(Filled, Vec<u8>)>,
    tokens: u32,
    requests: u64,
}

/// Each buffer is its own window on the noise.
fn values(noise: &[u8], buffer: usize) -> &[u8] {
    &noise[buffer..][..noise.len() - 2 * LAYERS as usize]
}

/// A sleep overshoots by more than a layer takes on the GPU, so short pauses poll.
fn pause_until(end: Instant) {
    let left = end.saturating_duration_since(Instant::now());
    if left > Duration::from_micros(300) {
        std::thread::sleep(left);
    }
    while Instant::now() < end {
        std::thread::yield_now();
    }
}

impl Pair {
    fn new(backend: Backend, memory: Memory, tokens: u32) -> Outcome<Self> {
        let llama = Geometry::attention(LAYERS, 8, 128, Element::Bf16);
        let rank = |prompts| {
            let layout = llama.layout(Shard::WHOLE, Paging::new(prompts * tokens / 16, 16))?;
            let mut config = Config::default();
            config.backends = vec![backend];
            Transceiver::new(&Pool::new(layout, memory)?, config)
        };
        let (ctx, decode) = (rank(2)?, rank(1)?);
        let prompt = |seed| {
            let mut noise = vec![0; tokens as usize * TOKEN_BYTES + 2 * LAYERS as usize];
            fastrand::Rng::with_seed(seed).fill(&mut noise);
            let mut lease = ctx.pool().allocate(tokens)?;
            for (index, buffer) in ctx.pool().layout().buffers().iter().enumerate() {
                lease.write(buffer.layer, buffer.role, values(&noise, index))?;
            }
            Ok((lease.into_filled(), noise))
        };
        let prompts = (0..2).map(prompt).collect::<kvferry::Result<_>>()?;
        Ok(Self { ctx, decode, prompts, tokens, requests: 0 })
    }

    /// Returns the wait after the last layer.
    fn transfer(&mut self, prefill: Duration, streamed: bool) -> Outcome<Duration> {
        self.requests += 1;
        let (blocks, noise) = &self.prompts[self.requests as usize % 2];
        let mut stream =
            self.ctx.respond_and_stream(SendRequest::new(self.requests, blocks.clone()))?;
        let request =
            ReceiveRequest::new(stream.ticket().clone(), self.decode.pool().allocate(self.tokens)?);
        let receiving = self.decode.request_and_receive_async(request)?;
        let start = Instant::now();
        for done in 1..=LAYERS {
            pause_until(start + prefill * done / LAYERS);
            if streamed && done < LAYERS {
                stream.mark_ready(0..done, self.tokens, None);
            }
        }
        let last_layer = Instant::now();
        let sending = stream.finish(None, None);
        let received = receiving.wait()?;
        let wait = last_layer.elapsed();
        sending.wait()?;
        let (blocks, buffers) = (received.blocks(), self.decode.pool().layout().buffers());
        let is_right = |index: usize| {
            let read = blocks.read(buffers[index].layer, buffers[index].role);
            read.is_ok_and(|bytes| bytes == values(noise, index))
        };
        support::check(std::thread::scope(|scope| {
            let share = |first| (first..buffers.len()).step_by(CHECKERS).all(is_right);
            let checks: [_; CHECKERS] =
                std::array::from_fn(|first| scope.spawn(move || share(first)));
            checks.into_iter().all(|check| check.join().is_ok_and(|right| right))
        }))?;
        Ok(wait)
    }
}

fn main() -> Outcome {
    let cases: &[_] = if std::env::args().any(|argument| argument == "cuda") {
        &[
            (Backend::Cuda, Memory::Cuda(0), 4096),
            (Backend::Cuda, Memory::Cuda(0), 32_768),
            (Backend::Tcp, Memory::Cuda(0), 4096),
        ]
    } else {
        &[(Backend::Shm, Memory::Host, 4096), (Backend::Tcp, Memory::Host, 4096)]
    };
    println!(
        "| Back end | Memory | Tokens | Unstreamed, ms | Streamed, ms | Ratio |\n|---|---|---|---|---|---|"
    );
    for &(backend, memory, tokens) in cases {
        let mut pair = Pair::new(backend, memory, tokens)?;
        // Touches each prompt's pages once.
        for _ in 0..2 {
            pair.transfer(Duration::ZERO, false)?;
        }
        let mut prefill = pair.transfer(Duration::ZERO, false)?;
        let (mut whole, mut streamed) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            prefill = pair.transfer(prefill, false)?;
            whole.push(prefill.as_secs_f64() * 1e3);
            streamed.push(pair.transfer(prefill, true)?.as_secs_f64() * 1e3);
        }
        let (whole, streamed) = (Spread::of(whole), Spread::of(streamed));
        let ratio = 100.0 * streamed.median / whole.median;
        println!(
            "| {backend} | {memory:?} | {tokens} | {whole:.2} | {streamed:.2} | {ratio:.0}% |"
        );
    }
    Ok(())
}
