//! The reference engine on a real model, against the tokens that transformers gives.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Checks, require};
use crate::cargo::{self, Run};

/// What a run must show besides the right tokens.
#[derive(Clone, Copy)]
enum Also {
    Nothing,
    /// The second request gets the first one's system prompt from the cache.
    SharedPrefix,
    NoHits,
    Preemptions,
    /// The weights stay within the budget, and a pass loads little more than it must.
    Streaming,
}

const SHARED_PREFIX_TOKENS: u64 = 368;
const RUNS: [(&str, Also); 7] = [
    ("--max-batch 1", Also::SharedPrefix),
    ("--max-batch 8 --block-size 16", Also::SharedPrefix),
    ("--max-batch 8 --no-prefix-cache", Also::NoHits),
    ("--max-batch 8 --block-size 1", Also::Nothing),
    ("--max-batch 8 --block-size 32", Also::Nothing),
    ("--max-batch 8 --kv-blocks 30", Also::Preemptions),
    ("--max-batch 8 --weight-budget-mib 160", Also::Streaming),
];

pub fn run(data: &Path, checks: &mut Checks) {
    for (flags, also) in RUNS {
        checks.record(&format!("model: {flags}"), check(data, flags, also));
    }
}

fn check(data: &Path, flags: &str, also: Also) -> Result<String> {
    let reference: Value =
        serde_json::from_slice(&fs::read(require(data, "models/smollm2_greedy.json")?)?)?;
    let cases =
        reference["cases"].as_array().filter(|cases| !cases.is_empty()).context("no cases")?;

    // The first run also checks the tokenizer.
    let field = if flags == RUNS[0].0 { "prompt" } else { "prompt_ids" };
    let requests = cargo::target().join("conformance-requests.jsonl");
    fs::write(
        &requests,
        cases.iter().map(|case| format!("{}\n", json!({ field: case[field] }))).collect::<String>(),
    )?;
    let report = cargo::engine()
        .args([
            "--json",
            "--max-tokens",
            "32",
            "--model",
            reference["model"].as_str().context("no model")?,
        ])
        .arg("--requests")
        .arg(requests)
        .args(flags.split_whitespace())
        .json()?;

    let results = report["requests"].as_array().context("no requests")?;
    ensure!(results.len() == cases.len(), "{} results for {} cases", results.len(), cases.len());
    for (case, result) in cases.iter().zip(results) {
        let same =
            result["output_ids"] == case["output_ids"] && result["text"] == case["output_text"];
        ensure!(same, "{} gave {}, not {}", case["name"], result["text"], case["output_text"]);
    }
    let cached: Vec<u64> = results
        .iter()
        .map(|result| result["cached_tokens"].as_u64())
        .collect::<Option<_>>()
        .context("no cached_tokens")?;
    let preemptions = report["preemptions"].as_u64().context("no preemptions")?;
    let found =
        format!("{} cases exact, cached tokens {cached:?}, {preemptions} preemptions", cases.len());
    let holds = match also {
        Also::Nothing => true,
        Also::SharedPrefix => cached.get(1) == Some(&SHARED_PREFIX_TOKENS),
        Also::NoHits => cached.iter().all(|&tokens| tokens == 0),
        Also::Preemptions => preemptions > 0,
        Also::Streaming => return Ok(format!("{found}, {}", check_streaming(&report)?)),
    };
    ensure!(holds, "{found}");
    Ok(found)
}

/// Holds a run under a budget of 160 MiB against the fewest loads that the model's shape allows.
fn check_streaming(report: &Value) -> Result<String> {
    const BUDGET_BYTES: f64 = (160 << 20) as f64;
    const RESIDENT_BYTES: f64 = (2 * (49_152 + 1) * 576) as f64;
    const LAYER_BYTES: f64 = (2 * (960 + 576 + 3 * 1536 + 2) * 576) as f64;
    const LAYERS: f64 = 30.0;
    const PREFETCH_STEPS: f64 = 1.0;

    let number = |name: &str| report[name].as_f64().with_context(|| format!("no {name}"));
    let blocks = ((BUDGET_BYTES - RESIDENT_BYTES) / LAYER_BYTES).floor();
    // At every step `LAYERS - blocks` layers are away, and a load ends an absence of at most
    // `LAYERS - 1 - PREFETCH_STEPS` steps.
    let fewest = LAYER_BYTES * LAYERS * (LAYERS - blocks) / (LAYERS - 1.0 - PREFETCH_STEPS);
    let first_fill = RESIDENT_BYTES + blocks * LAYER_BYTES;
    let per_pass = (number("weight_bytes_loaded")? - first_fill) / number("steps")?;
    let (peak, ratio) = (number("weight_bytes_peak")?, per_pass / fewest);
    let found = format!("a peak of {peak} bytes, {ratio:.3} of the fewest bytes a pass");
    // Far fewer than the fewest would mean that the count is wrong.
    let holds = (first_fill..=BUDGET_BYTES).contains(&peak) && (0.95..=1.15).contains(&ratio);
    ensure!(holds, "{found}");
    Ok(found)
}
