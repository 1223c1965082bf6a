//! What the benchmarks share.

use std::fmt;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub fn check(right: bool) -> Outcome {
    if right { Ok(()) } else { Err("a wrong result".into()) }
}

/// Prints as `median (least-most)`.
pub struct Spread {
    pub median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self {
            median: samples[samples.len() / 2],
            least: samples[0],
            most: samples[samples.len() - 1],
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$})", self.median, self.least, self.most)
    }
}
