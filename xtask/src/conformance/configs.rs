//! What `infermem model` says of published models, beside figures that were worked out from the
//! source of vLLM and transformers.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::{Checks, judged, require};
use crate::cargo::{Run, cargo};

const CONTEXT_TOKENS: u64 = 32_768;
/// The most that a sequence may take of the pool, over what it needs.
const MAX_MEAN_RATIO: f64 = 1.05;
const MAX_RATIO: f64 = 1.25;

/// The fields that the command and `expected.json` have in common.
const FIELDS: [&str; 8] = [
    "full_bytes_per_token",
    "window_bytes_per_token",
    "chunked_bytes_per_token",
    "cross_bytes_per_encoder_token",
    "state_elements_per_sequence",
    "window_tokens",
    "chunk_tokens",
    "layers",
];

pub fn run(data: &Path, checks: &mut Checks) -> Result<()> {
    let labels = fs::read(require(data, "models/configs/expected.json")?)?;
    let labels: Map<String, Value> = serde_json::from_slice(&labels).context("expected.json")?;
    let mut ratios = Vec::new();
    for (name, expected) in &labels {
        let outcome = explain(data, name).and_then(|found| compare(&found, expected));
        ratios.extend(outcome.as_ref().ok().map(|&ratio| (ratio, name)));
        let outcome = outcome.map(|ratio| format!("right, in {ratio:.4}× the ideal bytes"));
        checks.record(&format!("configs: {name}"), outcome);
    }
    let judge = || {
        ensure!(ratios.len() == labels.len(), "some configs were not read right");
        let worst = ratios.iter().max_by(|a, b| a.0.total_cmp(&b.0));
        let (worst, name) = worst.context("expected.json lists no model")?;
        let logs = ratios.iter().map(|(ratio, _)| ratio.ln());
        let mean = (logs.sum::<f64>() / ratios.len() as f64).exp();
        let found = format!(
            "{mean:.4}× as a geometric mean, where {MAX_MEAN_RATIO} is allowed, and {worst:.4}× \
             for {name}, where {MAX_RATIO} is"
        );
        judged(mean <= MAX_MEAN_RATIO && *worst <= MAX_RATIO, found)
    };
    checks.record(&format!("configs: pool ÷ ideal bytes at {CONTEXT_TOKENS} tokens"), judge());
    Ok(())
}

fn explain(data: &Path, name: &str) -> Result<Value> {
    cargo("run --quiet --locked --package infermem-cli -- model --json --kv-dtype bfloat16")
        .args(["--context-tokens", &CONTEXT_TOKENS.to_string()])
        .arg(require(data, &format!("models/configs/{name}.json"))?)
        .json()
}

/// Pool bytes ÷ ideal bytes, if all that was found is as expected.
fn compare(found: &Value, expected: &Value) -> Result<f64> {
    for field in FIELDS {
        let (found, expected) = (&found[field], &expected[field]);
        ensure!(found == expected, "{field} is {found}, and should be {expected}");
    }
    let assumptions = &found["assumptions"];
    ensure!(assumptions.as_array().is_some_and(Vec::is_empty), "it assumed {assumptions}");

    // The ideal is worked out again, so that a larger one cannot flatter the ratio.
    let number = |of: &Value, field| of[field].as_u64().unwrap_or(0);
    let kept =
        |bytes, tokens| number(expected, bytes) * number(expected, tokens).min(CONTEXT_TOKENS);
    let attention = number(expected, "full_bytes_per_token") * CONTEXT_TOKENS
        + kept("window_bytes_per_token", "window_tokens")
        + kept("chunked_bytes_per_token", "chunk_tokens")
        + number(expected, "cross_bytes_per_encoder_token") * number(found, "encoder_tokens");
    // An element of a state takes two bytes or four.
    let state = number(expected, "state_elements_per_sequence");
    let bounds = attention + 2 * state..=attention + 4 * state;
    let ideal = number(found, "ideal_bytes_per_sequence");
    ensure!(bounds.contains(&ideal), "the ideal is {ideal} bytes, and should be in {bounds:?}");
    let pool = number(found, "pool_bytes_per_sequence");
    ensure!(pool >= ideal, "the pool's {pool} bytes cannot hold the ideal {ideal}");
    Ok(pool as f64 / ideal as f64)
}
