//! Timed runs with their hit rates.

use anyhow::Result;
use peers::Report;

const ROUNDS: usize = 5;

/// One timed run.
#[derive(Clone, Copy)]
pub struct Sample {
    pub nanos: f64,
    pub hit_rate: Option<f64>,
}

/// The median sample of each contestant.
pub fn medians<const N: usize>(
    contestants: [&mut dyn FnMut() -> Result<Sample>; N],
) -> Result<[Sample; N]> {
    peers::medians(ROUNDS, |sample| sample.nanos, contestants)
}

pub struct Comparison {
    pub name: &'static str,
    pub peer: &'static str,
    /// What one sample's time is for.
    pub unit: &'static str,
    pub ours: Sample,
    pub theirs: Sample,
}

impl Comparison {
    pub fn print(&self, report: Report) {
        let Self { name, peer, unit, ours, theirs } = self;
        let describe = |sample: &Sample| {
            let hits = sample.hit_rate.map(|rate| format!(", {:.2}% hits", 100.0 * rate));
            format!("{:.1} ns a {unit}{}", sample.nanos, hits.unwrap_or_default())
        };
        let detail = format!("ours {}; theirs {}", describe(ours), describe(theirs));
        report.ratio(name, peer, theirs.nanos / ours.nanos, &detail);
    }
}
