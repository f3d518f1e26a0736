//! Hit rates on public traces, against those of other managers.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Checks, require};
use crate::cargo::{Run, cargo};

const CAPACITIES: [&str; 3] = ["1M", "3M", "10M"];
const LRU_TOLERANCE_POINTS: f64 = 0.25;

pub struct Trace {
    file: &'static str,
    /// The percentage of input tokens that `kvbm-logical` hits at each capacity under LRU, for
    /// prompts only, one at a time, in blocks of 16. vLLM also gives the 14.19.
    lru_percent: &'static [f64],
}

pub const CONVERSATION: Trace =
    Trace { file: "conversation.jsonl", lru_percent: &[5.52, 14.19, 29.36] };
pub const SYNTHETIC: Trace = Trace { file: "synthetic.jsonl", lru_percent: &[14.81, 31.74, 58.40] };
pub const AGENTS: Trace = Trace { file: "agents.jsonl.gz", lru_percent: &[33.43, 85.69] };

pub fn run(data: &Path, traces: &[Trace], checks: &mut Checks) {
    for Trace { file, lru_percent } in traces {
        for (capacity, expected) in CAPACITIES.iter().zip(*lru_percent) {
            let found =
                hit_percent(data, file, capacity, "--policy lru --concurrency 1 --prompts-only");
            let outcome = found.and_then(|found| {
                ensure!(
                    (found - expected).abs() <= LRU_TOLERANCE_POINTS,
                    "{found:.2}%, not {expected}%"
                );
                Ok(format!("{found:.2}%"))
            });
            checks.record(&format!("replay: LRU on {file} at {capacity}"), outcome);
        }
    }
}

fn hit_percent(data: &Path, trace: &str, capacity: &str, flags: &str) -> Result<f64> {
    let report = cargo(
        "run --quiet --locked --release --package infermem-cli -- replay --json --block-size 16",
    )
    .arg(require(data, &format!("traces/{trace}"))?)
    .args(["--capacity-tokens", capacity])
    .args(flags.split_whitespace())
    .json()?;
    Ok(100.0 * report["hit_rate"].as_f64().context("the report has no hit rate")?)
}
