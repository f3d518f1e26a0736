//! Timing contestants fairly, and reporting the result.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

const ROUNDS: usize = 11;
const MIN_PAIRS_A_ROUND: usize = 200_000;

/// The median nanoseconds a pair of each contestant, a call of which does `num_pairs`.
///
/// They take turns, so that a slow spell hits all alike, and each turn starts with an untimed call.
pub fn medians<const N: usize>(
    num_pairs: usize,
    mut contestants: [&mut dyn FnMut() -> Result<()>; N],
) -> Result<[f64; N]> {
    let num_calls = MIN_PAIRS_A_ROUND.div_ceil(num_pairs);
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for (contestant, samples) in contestants.iter_mut().zip(&mut samples) {
            contestant()?;
            let start = Instant::now();
            (0..num_calls).try_for_each(|_| contestant())?;
            samples.push(start.elapsed().as_nanos() as f64 / (num_calls * num_pairs) as f64);
        }
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    }))
}

#[derive(Clone, Copy)]
pub struct Report {
    pub json: bool,
}

impl Report {
    /// A line for people, kept out of the JSON.
    pub fn text(self, line: &str) {
        if self.json { eprintln!("{line}") } else { println!("{line}") }
    }

    /// A result. A `ratio` above 1 is in our favour.
    pub fn ratio(self, name: &str, peer: &str, ratio: f64, detail: &str) {
        self.text(&format!("{name}: {ratio:.3}× {peer} ({detail})"));
        if self.json {
            println!("{}", json!({ "name": name, "peer": peer, "ratio": ratio }));
        }
    }
}
