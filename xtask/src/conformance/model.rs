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
}

const SHARED_PREFIX_TOKENS: u64 = 368;
const RUNS: [(&str, Also); 6] = [
    ("--max-batch 1", Also::SharedPrefix),
    ("--max-batch 8 --block-size 16", Also::SharedPrefix),
    ("--max-batch 8 --no-prefix-cache", Also::NoHits),
    ("--max-batch 8 --block-size 1", Also::Nothing),
    ("--max-batch 8 --block-size 32", Also::Nothing),
    ("--max-batch 8 --kv-blocks 30", Also::Preemptions),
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
    };
    ensure!(holds, "{found}");
    Ok(found)
}
