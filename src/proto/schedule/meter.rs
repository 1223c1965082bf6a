//! Measures how fast a path moves bytes while flows queue for it.

use std::time::{Duration, Instant};

/// It errs on the fast side, since a rate that is too low fails requests that could have ended.
#[derive(Clone, Debug)]
pub struct Meter {
    /// The open window's start, its last tile's end, and its bytes.
    start: Instant,
    last: Instant,
    bytes: u64,
    /// The window's longest wait for a tile, and that tile's bytes. They are left out, so that one
    /// pause of either rank is not taken for a slow path.
    longest: (Duration, u64),
    /// Bytes a second in the last two windows.
    rates: [Option<f64>; 2],
    /// When a flow was last shed for this path.
    pub shed_at: Option<Instant>,
}

impl Meter {
    pub fn new(now: Instant) -> Self {
        let (bytes, longest, rates, shed_at) = Default::default();
        Self { start: now, last: now, bytes, longest, rates, shed_at }
    }

    /// A queue begins to form.
    pub fn restart(&mut self, now: Instant) {
        *self = Self::new(now);
    }

    pub fn record(&mut self, bytes: u64, now: Instant) {
        self.longest = self.longest.max((now.saturating_duration_since(self.last), bytes));
        self.bytes += bytes;
        self.last = self.last.max(now);
    }

    /// Closes the window if it has lasted `period`.
    ///
    /// It counts only if one flow has waited throughout, since `queued_since`. Without a standing
    /// queue the rate is that of the arrivals, and not what the path can do.
    pub fn roll(&mut self, period: Duration, queued_since: Instant) {
        let lasted = (self.last - self.start).saturating_sub(self.longest.0);
        if lasted >= period {
            let rate = (self.bytes - self.longest.1) as f64 / lasted.as_secs_f64();
            let counts = queued_since <= self.start && rate > 0.0;
            self.rates = if counts { [Some(rate), self.rates[0]] } else { [None; 2] };
            (self.start, self.bytes, self.longest) = (self.last, 0, (Duration::ZERO, 0));
        }
    }

    pub fn rate(&self) -> Option<f64> {
        Some(self.rates[0]?.max(self.rates[1]?))
    }

    pub fn last_tile(&self) -> Instant {
        self.last
    }
}
