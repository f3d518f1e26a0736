//! Timing contestants fairly, and reporting the result.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

/// The median sample of each contestant. They take turns, so that a slow spell hits all alike.
pub fn medians<S: Copy, const N: usize>(
    num_rounds: usize,
    nanos: fn(&S) -> f64,
    mut contestants: [impl FnMut() -> Result<S>; N],
) -> Result<[S; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..num_rounds {
        for (contestant, samples) in contestants.iter_mut().zip(&mut samples) {
            samples.push(contestant()?);
        }
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(|a, b| nanos(a).total_cmp(&nanos(b)));
        samples[num_rounds / 2]
    }))
}

/// The median nanoseconds an operation of each contestant, over 11 turns.
///
/// A turn is one untimed call, then as many as it takes to do `ops_a_turn`.
pub fn nanos_each<const N: usize>(
    ops_a_turn: usize,
    ops_a_call: usize,
    contestants: [&mut dyn FnMut() -> Result<()>; N],
) -> Result<[f64; N]> {
    let num_calls = ops_a_turn.div_ceil(ops_a_call);
    let turns = contestants.map(|contestant| {
        move || {
            contestant()?;
            let start = Instant::now();
            (0..num_calls).try_for_each(|_| contestant())?;
            Ok(start.elapsed().as_nanos() as f64 / (num_calls * ops_a_call) as f64)
        }
    });
    medians(11, |&nanos| nanos, turns)
}

/// Prints results for people, and with `json` for programs too.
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
