//! The caching allocator's peak memory on allocation traces of PyTorch.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Checks, judged, require};
use crate::cargo::{Run, cargo};

const TRACES: [&str; 3] =
    ["medium_128_inference.csv", "medium_1024_inference.csv", "medium_512_training.csv"];
const MIB: f64 = (1 << 20) as f64;
const MAX_RATIO: f64 = 1.06;
/// Two pages.
const ALLOWANCE_MIB: f64 = 4.0;

pub fn run(data: &Path, checks: &mut Checks) {
    for trace in TRACES {
        checks.record(&format!("pytorch: peak reserved bytes on {trace}"), check(data, trace));
    }
}

fn check(data: &Path, trace: &str) -> Result<String> {
    let report = cargo("run --quiet --locked --package infermem-pool --example replay-allocations")
        .arg(require(data, &format!("allocations/pytorch/{trace}"))?)
        .json()?;
    let mib = |key: &str| {
        report[key].as_f64().map(|bytes| bytes / MIB).with_context(|| format!("no {key} reported"))
    };
    let (live, reserved) = (mib("peak_live_bytes")?, mib("peak_reserved_bytes")?);
    ensure!(live > 0.0 && reserved >= live, "the trace is empty, or the report is wrong: {report}");
    let most = MAX_RATIO * live + ALLOWANCE_MIB;
    let found = format!("{reserved:.0} MiB for {live:.1} MiB live, where {most:.1} is allowed");
    judged(reserved <= most, found)
}
