//! Sizes and times, as people type and read them.

use std::time::Duration;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Parses `4096` or `4KiB`.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let power = UNITS.iter().position(|name| unit.is_empty() || name.eq_ignore_ascii_case(unit));
    let bytes =
        digits.parse::<u64>().ok().zip(power).and_then(|(n, p)| n.checked_mul(1 << (10 * p)));
    bytes.filter(|&bytes| bytes > 0).ok_or("a size is a positive number, as in 4096 or 4KiB".into())
}

pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("not a number from 0.001 to 1000000".into())
}

pub fn show_bytes(bytes: u64) -> String {
    match (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1) {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power]),
    }
}
