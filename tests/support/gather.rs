//! An all-gather between threads, as an engine would bring its own.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use kvferry::AllGather;

pub struct ThreadGather {
    rank: u32,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
    /// How many times this rank has called it.
    pub calls: Arc<AtomicU64>,
    /// Runs at the start of each call, with the number of earlier calls.
    pub on_call: Box<dyn FnMut(u64) + Send>,
}

impl ThreadGather {
    pub fn team(size: u32) -> Vec<Self> {
        let unlinked = |rank| {
            let (calls, on_call) = (Arc::default(), Box::new(|_| {}));
            Self { rank, to: Vec::new(), from: Vec::new(), calls, on_call }
        };
        let mut team: Vec<_> = (0..size).map(unlinked).collect();
        for sender in 0..team.len() {
            for receiver in 0..team.len() {
                let (to, from) = channel();
                team[sender].to.push(to);
                team[receiver].from.push(from);
            }
        }
        team
    }
}

impl AllGather for ThreadGather {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.to.len() as u32
    }

    fn all_gather(
        &mut self,
        value: &[u8],
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        (self.on_call)(self.calls.fetch_add(1, Ordering::SeqCst));
        let until = Instant::now() + timeout;
        // A rank that has gone is found below.
        self.to.iter().for_each(|to| drop(to.send(value.to_vec())));
        let left = || until.saturating_duration_since(Instant::now());
        self.from.iter().map(|from| Ok(from.recv_timeout(left())?)).collect()
    }
}
