//! Figures as the report writes them.

use std::fmt;

use crate::{
    replay::{Policy, Report, Setup},
    size::Bytes,
};

/// A count to three digits, as `1.5M`. A round one reads back exactly as a flag.
pub struct Count(pub usize);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1000).min(4);
        let unit = ["", "k", "M", "G", "T"][power as usize];
        write!(f, "{}{unit}", three_digits(self.0 as f64 / 1000f64.powi(power as i32)))
    }
}

/// A whole number with commas.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Such as "1 token" or "1,024 tokens".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count as u64), if count == 1 { "" } else { "s" })
}

pub fn gib(bytes: u64) -> String {
    format!("{} GiB", three_digits(bytes as f64 / f64::from(1 << 30)))
}

/// What follows bytes on the device.
pub fn per_gpu(setup: &Setup) -> &'static str {
    if setup.num_gpus() > 1 { " per GPU" } else { "" }
}

/// The size of a run's host memory, in bytes if those are known.
pub fn host_memory(run: &Report) -> String {
    match run.host_capacity_bytes {
        _ if run.host_capacity_tokens == 0 => "None".to_owned(),
        Some(bytes) => {
            let (name, unit) = Bytes(bytes).unit();
            format!("{} {name}", three_digits(bytes as f64 / unit as f64))
        }
        None => format!("{} tokens", Count(run.host_capacity_tokens)),
    }
}

/// The points of hit rate that a run's host memory adds, if it has any.
pub fn added(run: &Report, points: f64) -> String {
    if run.host_capacity_tokens == 0 { String::new() } else { format!("{points:+.1}") }
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

pub fn name(policy: Policy) -> &'static str {
    match policy {
        Policy::Adaptive => "Adaptive",
        Policy::Lru => "LRU",
    }
}

/// It rounds only what follows the point.
fn three_digits(number: f64) -> String {
    if number >= 100.0 || number == 0.0 {
        return grouped(number.round() as u64);
    }
    let decimals = (2.0 - number.log10().floor()) as usize;
    format!("{number:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        let counts = [0, 20, 1000, 1500, 200_000, 12_345_678].map(|n| Count(n).to_string());
        assert_eq!(counts, ["0", "20", "1k", "1.5k", "200k", "12.3M"]);
        assert_eq!(
            [0.012_34, 99.99, 1_002_003.4].map(three_digits),
            ["0.0123", "100", "1,002,003"]
        );
    }
}
