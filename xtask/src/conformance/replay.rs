//! Hit rates on public traces, against those of other managers.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Checks, judged, require};
use crate::cargo::{Run, cargo};

const CAPACITIES: [&str; 3] = ["1M", "3M", "10M"];
const LRU_TOLERANCE_POINTS: f64 = 0.25;

/// How far `adaptive` may fall under `lru` and still be level with it.
const LEVEL_POINTS: f64 = 0.5;

pub struct Trace {
    file: &'static str,
    /// The percentage of input tokens that `kvbm-logical` hits at each capacity under LRU, for
    /// prompts only, one at a time, in blocks of 16. vLLM also gives the 14.19.
    lru_percent: &'static [f64],
    /// The least that `adaptive` must hit at each capacity, as a multiple of `lru`, with decoding.
    /// At 1, it must only be level.
    adaptive_gains: [f64; 3],
    /// Sizes of host memory beside a pool of 1M tokens, and the least percentage that each must hit.
    /// That is about 94% of what one pool as large as both hits.
    host_percent: &'static [(&'static str, f64)],
}

pub const CONVERSATION: Trace = Trace {
    file: "conversation.jsonl",
    lru_percent: &[5.52, 14.19, 29.36],
    adaptive_gains: [1.7, 1.25, 1.02],
    host_percent: &[("1M", 15.0), ("3M", 20.6), ("10M", 31.0)],
};
pub const SYNTHETIC: Trace = Trace {
    file: "synthetic.jsonl",
    lru_percent: &[14.81, 31.74, 58.40],
    adaptive_gains: [1.05, 1.10, 1.04],
    host_percent: &[("3M", 40.5)],
};
pub const AGENTS: Trace = Trace {
    file: "agents.jsonl.gz",
    lru_percent: &[33.43, 85.69],
    adaptive_gains: [1.25, 1.0, 1.0],
    host_percent: &[("1M", 69.6)],
};

pub fn run(data: &Path, traces: &[Trace], checks: &mut Checks) {
    for Trace { file, lru_percent, adaptive_gains, host_percent } in traces {
        if *file == CONVERSATION.file {
            hybrids(data, checks);
        }
        for (capacity, expected) in CAPACITIES.iter().zip(*lru_percent) {
            let found = hit_percent(
                data,
                file,
                capacity,
                "--block-size 16 --policy lru --concurrency 1 --prompts-only",
            );
            let outcome = found.and_then(|found| {
                ensure!(
                    (found - expected).abs() <= LRU_TOLERANCE_POINTS,
                    "{found:.2}%, not {expected}%"
                );
                Ok(format!("{found:.2}%"))
            });
            checks.record(&format!("replay: LRU on {file} at {capacity}"), outcome);
        }
        for &(host, least) in *host_percent {
            let name = format!("replay: 1M and {host} of host memory on {file}");
            checks.record(&name, with_host(data, file, host, least));
        }
        let alone =
            CAPACITIES.iter().zip(adaptive_gains).map(|(capacity, &gain)| (capacity, 1, gain));
        for (capacity, concurrency, gain) in
            alone.chain(CAPACITIES.iter().map(|capacity| (capacity, 64, 1.0)))
        {
            let name = format!("replay: adaptive on {file} at {capacity}, {concurrency} in flight");
            checks.record(&name, compare_policies(data, file, capacity, concurrency, gain));
        }
    }
}

/// Layer groups, a block size, and the least percentage of the conversation trace's prompts that
/// `adaptive` must hit with them in 10M tokens' worth of blocks.
const HYBRIDS: [(&str, usize, f64); 5] = [
    ("full", 16, 30.75),
    ("full,window:128", 16, 28.5),
    ("full,5xwindow:1024", 16, 23.5),
    ("full,3xwindow:4096", 16, 22.0),
    ("full,3xrecurrent:2352", 784, 22.5),
];

fn hybrids(data: &Path, checks: &mut Checks) {
    for (groups, block_size, least) in HYBRIDS {
        let flags = format!("--prompts-only --groups {groups} --block-size {block_size}");
        let outcome = hit_percent(data, CONVERSATION.file, "10M", &flags).and_then(|found| {
            ensure!(found >= least, "{found:.2}%, short of {least}%");
            Ok(format!("{found:.2}%"))
        });
        checks.record(&format!("replay: {groups} on {}", CONVERSATION.file), outcome);
    }
}

/// Real logs in other forms, their prompt tokens, and the hits of a cache that never evicts.
const SAMPLES: [(&str, u64, u64); 3] = [
    ("dynamo.jsonl.gz", 66_520, 47_680),
    ("kv-cache-tester.json.gz", 4_246_585, 3_934_144),
    ("llmservingsim.jsonl.gz", 24_725, 0),
];

pub fn samples(data: &Path, checks: &mut Checks) {
    for (file, input_tokens, hit_tokens) in SAMPLES {
        let outcome = replay(data, &format!("formats/{file}"), "10M", "").and_then(|report| {
            let (input, hits) = (&report["input_tokens"], &report["hit_tokens"]);
            let found = format!("{hits} hits in {input} tokens");
            judged(*input == input_tokens && *hits == hit_tokens, found)
        });
        checks.record(&format!("replay: {file} as it comes"), outcome);
    }
}

/// Three minutes of traffic, too little to learn much from.
const SHORT_TRACE: &str = "toolagent_1000.jsonl.gz";
/// Closest together where blocks stay for half the trace or more, and so the evidence is thinnest.
const SHORT_CAPACITIES: [&str; 12] =
    ["200k", "500k", "1M", "1.5M", "2M", "2.5M", "2.75M", "3M", "3.5M", "4M", "5M", "7M"];
/// How far `adaptive` may fall under `lru` on it.
const SHORT_POINTS: f64 = 0.3;

pub fn short_trace(data: &Path, checks: &mut Checks) {
    for concurrency in [1, 8, 64, 256] {
        let name = format!("replay: adaptive on {SHORT_TRACE}, {concurrency} in flight");
        checks.record(&name, least_gain(data, concurrency));
    }
}

fn least_gain(data: &Path, concurrency: usize) -> Result<String> {
    let mut least = f64::INFINITY;
    for capacity in SHORT_CAPACITIES {
        let (adaptive, lru) = both_policies(data, SHORT_TRACE, capacity, concurrency)?;
        ensure!(
            adaptive >= lru - SHORT_POINTS,
            "{adaptive:.2}% against LRU's {lru:.2}% at {capacity}, over {SHORT_POINTS} points fewer"
        );
        least = least.min(adaptive - lru);
    }
    Ok(format!("at worst {least:+.2} points from LRU, at {} capacities", SHORT_CAPACITIES.len()))
}

/// Copies that take three steps must keep it level, with or without decoding between the prompts.
fn with_host(data: &Path, file: &str, host: &str, least: f64) -> Result<String> {
    let run = |flags: &str| {
        hit_percent(data, file, "1M", &format!("--host-capacity-tokens {host} {flags}"))
    };
    let (found, prompts) = (run("")?, run("--prompts-only")?);
    ensure!(found >= least, "{found:.2}%, short of {least}%");
    let losses = [found - run("--copy-steps 3")?, prompts - run("--copy-steps 3 --prompts-only")?];
    let found = format!(
        "{found:.2}%; slow copies cost {:.2} points, and {:.2} for prompts alone",
        losses[0], losses[1]
    );
    judged(losses.iter().all(|&loss| loss <= LEVEL_POINTS), found)
}

/// The percentages that `adaptive` and `lru` hit.
fn both_policies(
    data: &Path,
    file: &str,
    capacity: &str,
    concurrency: usize,
) -> Result<(f64, f64)> {
    let run = |policy| {
        hit_percent(
            data,
            file,
            capacity,
            &format!("--block-size 16 --policy {policy} --concurrency {concurrency}"),
        )
    };
    Ok((run("adaptive")?, run("lru")?))
}

fn compare_policies(
    data: &Path,
    file: &str,
    capacity: &str,
    concurrency: usize,
    gain: f64,
) -> Result<String> {
    let (adaptive, lru) = both_policies(data, file, capacity, concurrency)?;
    let least = if gain > 1.0 { gain * lru } else { lru - LEVEL_POINTS };
    let found = format!("{adaptive:.2}% against LRU's {lru:.2}%, {:.3}×", adaptive / lru);
    ensure!(adaptive >= least, "{found}, short of {least:.2}%");
    Ok(found)
}

fn hit_percent(data: &Path, trace: &str, capacity: &str, flags: &str) -> Result<f64> {
    let report = replay(data, trace, capacity, flags)?;
    Ok(100.0 * report["hit_rate"].as_f64().context("the report has no hit rate")?)
}

fn replay(data: &Path, trace: &str, capacity: &str, flags: &str) -> Result<serde_json::Value> {
    cargo("run --quiet --locked --release --package infermem-cli -- replay --json")
        .arg(require(data, &format!("traces/{trace}"))?)
        .args(["--capacity-tokens", capacity])
        .args(flags.split_whitespace())
        .json()
}
