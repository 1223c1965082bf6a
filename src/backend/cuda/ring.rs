//! Hands out contiguous runs of a buffer, which come back in the same order.

#[derive(Debug)]
pub struct Ring {
    size: u64,
    /// Bytes ever given back, and ever taken.
    tail: u64,
    head: u64,
}

impl Ring {
    pub fn new(size: u64) -> Self {
        Self { size, tail: 0, head: 0 }
    }

    /// The offset of a free run. One of up to half the size is always free in an empty ring.
    pub fn take(&mut self, bytes: u64) -> Option<u64> {
        let fits = self.head % self.size + bytes <= self.size;
        let start = if fits { self.head } else { self.head.next_multiple_of(self.size) };
        (start + bytes - self.tail <= self.size).then(|| {
            self.head = start + bytes;
            start % self.size
        })
    }

    /// Stands for all the runs taken so far.
    pub fn mark(&self) -> u64 {
        self.head
    }

    /// Gives back the runs before a mark.
    pub fn give_back(&mut self, mark: u64) {
        self.tail = mark;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::ops::Range;

    use super::Ring;

    #[test]
    fn live_runs_never_overlap_and_an_empty_ring_has_room() {
        let (mut ring, mut rng) = (Ring::new(100), fastrand::Rng::with_seed(1));
        let mut live: VecDeque<(Range<u64>, u64)> = VecDeque::new();
        for _ in 0..10_000 {
            let bytes = rng.u64(1..=50);
            let Some(start) = ring.take(bytes) else {
                ring.give_back(live.pop_front().expect("an empty ring refused a run").1);
                continue;
            };
            let end = start + bytes;
            assert!(end <= 100 && live.iter().all(|(run, _)| run.end <= start || end <= run.start));
            live.push_back((start..end, ring.mark()));
        }
    }
}
