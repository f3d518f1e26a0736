//! Timing contestants fairly, and reporting the result.

use anyhow::Result;
use serde_json::json;

const ROUNDS: usize = 5;

/// One timed run.
#[derive(Clone, Copy)]
pub struct Sample {
    pub nanos: f64,
    pub hit_rate: Option<f64>,
}

/// The median sample of each contestant. They take turns, so that a slow spell hits all alike.
pub fn medians<const N: usize>(
    mut contestants: [&mut dyn FnMut() -> Result<Sample>; N],
) -> Result<[Sample; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for (contestant, samples) in contestants.iter_mut().zip(&mut samples) {
            samples.push(contestant()?);
        }
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(|a, b| a.nanos.total_cmp(&b.nanos));
        samples[ROUNDS / 2]
    }))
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
    pub fn print(&self, json: bool) {
        let Self { name, peer, unit, ours, theirs } = self;
        let ratio = theirs.nanos / ours.nanos;
        let describe = |sample: &Sample| {
            let hits = sample.hit_rate.map(|rate| format!(", {:.2}% hits", 100.0 * rate));
            format!("{:.1} ns a {unit}{}", sample.nanos, hits.unwrap_or_default())
        };
        let text = format!(
            "{name}: {ratio:.2}× {peer} (ours {}; theirs {})",
            describe(ours),
            describe(theirs)
        );
        if json {
            eprintln!("{text}");
            println!("{}", json!({ "name": name, "peer": peer, "ratio": ratio }));
        } else {
            println!("{text}");
        }
    }
}
