//! The reference engine on a real model, against the tokens that transformers gives.

use std::{ffi::OsStr, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use infermem_testredis::Server;
use serde_json::{Value, json};

use super::{Checks, judged, require};
use crate::{
    cargo::{self, Run},
    demo,
};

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
/// The whole blocks of the first prompt.
const TIER_TOKENS: u64 = 384;
const RUNS: [(&str, Also); 7] = [
    ("--max-batch 1", Also::SharedPrefix),
    ("--max-batch 8 --block-size 16", Also::SharedPrefix),
    ("--max-batch 8 --no-prefix-cache", Also::NoHits),
    ("--max-batch 8 --block-size 1", Also::Nothing),
    ("--max-batch 8 --block-size 32", Also::Nothing),
    ("--max-batch 8 --kv-blocks 30", Also::Preemptions),
    ("--max-batch 8 --weight-budget-mib 160", Also::Streaming),
];
/// The simulated driver is slow, so it gets the start of the shortest cases.
const SIMULATED_CASES: usize = 2;
const SIMULATED_TOKENS: usize = 8;

pub fn run(data: &Path, checks: &mut Checks) {
    let reference = || Reference::read(data);
    for (flags, also) in RUNS {
        checks
            .record(&format!("model: {flags}"), reference().and_then(|it| check(&it, flags, also)));
    }
    checks.record("model: a second process with --disk-tier", reference().and_then(check_disk));
    checks.record("model: a second process with --remote-tier", reference().and_then(check_remote));
    checks.record("model: hand-off between two processes", reference().and_then(check_handoff));
    for graphs in ["explicit", "capture"] {
        let outcome = reference().and_then(|it| check_simulated(it, graphs));
        checks.record(&format!("model: --device cudasim --graphs {graphs}"), outcome);
    }
}

struct Reference {
    model: String,
    cases: Vec<Value>,
}

impl Reference {
    fn read(data: &Path) -> Result<Self> {
        let json: Value =
            serde_json::from_slice(&fs::read(require(data, "models/smollm2_greedy.json")?)?)?;
        let cases =
            json["cases"].as_array().filter(|cases| !cases.is_empty()).context("no cases")?;
        Ok(Self { model: json["model"].as_str().context("no model")?.into(), cases: cases.clone() })
    }

    /// The report of a new engine process that is given this `field` of each case.
    fn run(&self, field: &str, flags: &[&OsStr]) -> Result<Value> {
        self.run_on(cargo::engine().args(["--max-tokens", "32"]).args(flags), field)
    }

    fn run_on(&self, engine: &mut Command, field: &str) -> Result<Value> {
        let requests = cargo::target().join("conformance-requests.jsonl");
        let line = |case: &Value| format!("{}\n", json!({ field: case[field] }));
        fs::write(&requests, self.cases.iter().map(line).collect::<String>())?;
        engine.args(["--json", "--model", &self.model, "--requests"]).arg(requests).json()
    }

    /// Each case's cached tokens, if all have the reference's output.
    fn compare(&self, report: &Value) -> Result<Vec<u64>> {
        let (cases, results) = (&self.cases, report["requests"].as_array().context("no requests")?);
        ensure!(
            results.len() == cases.len(),
            "{} results for {} cases",
            results.len(),
            cases.len()
        );
        for (case, result) in cases.iter().zip(results) {
            let same =
                result["output_ids"] == case["output_ids"] && result["text"] == case["output_text"];
            ensure!(same, "{} gave {}, not {}", case["name"], result["text"], case["output_text"]);
        }
        let cached = results.iter().map(|result| result["cached_tokens"].as_u64());
        cached.collect::<Option<_>>().context("no cached_tokens")
    }
}

fn check_simulated(mut reference: Reference, graphs: &str) -> Result<String> {
    reference.cases.sort_by_key(|case| case["prompt_ids"].as_array().map(Vec::len));
    reference.cases.truncate(SIMULATED_CASES);
    let flags = format!("--device cuda --graphs {graphs} --max-tokens {SIMULATED_TOKENS}");
    let report = demo::simulated(cargo::engine(), |it| {
        reference.run_on(it.args(flags.split(' ')), "prompt_ids")
    })?;
    for (index, case) in reference.cases.iter().enumerate() {
        let expected = case["output_ids"].as_array().and_then(|ids| ids.get(..SIMULATED_TOKENS));
        let (found, expected) = (&report["requests"][index]["output_ids"], json!(expected));
        ensure!(
            expected.is_array() && *found == expected,
            "{} gave {found}, not {expected}",
            case["name"]
        );
    }
    let names = Value::from_iter(reference.cases.iter().map(|case| case["name"].clone()));
    Ok(format!("the first {SIMULATED_TOKENS} tokens of {names} are exact on {}", report["gpu"]))
}

fn check_disk(reference: Reference) -> Result<String> {
    let dir = tempfile::tempdir_in(cargo::target())?;
    check_tier(reference, &["--disk-tier".as_ref(), dir.path().as_os_str()])
}

fn check_remote(reference: Reference) -> Result<String> {
    let server = Server::start()?;
    check_tier(reference, &["--remote-tier".as_ref(), server.url().as_ref()])
}

/// Runs the first case in one process, and then in another.
fn check_tier(mut reference: Reference, flags: &[&OsStr]) -> Result<String> {
    reference.cases.truncate(1);
    let cached = || anyhow::Ok(reference.compare(&reference.run("prompt_ids", flags)?)?[0]);
    let (name, first, second) = (&reference.cases[0]["name"], cached()?, cached()?);
    let found = format!("{name} exact, with {first} cached tokens and then {second}");
    judged((first, second) == (0, TIER_TOKENS), found)
}

/// The decoder must get every prompt but its last token from the prefiller.
fn check_handoff(reference: Reference) -> Result<String> {
    let file = tempfile::NamedTempFile::new_in(cargo::target())?;
    let run = |flag: &str| reference.run("prompt_ids", &[flag.as_ref(), file.path().as_os_str()]);
    run("--export-kv")?;
    let report = run("--import-kv")?;
    let (cached, computed) = (reference.compare(&report)?, &report["computed_tokens"]);
    let found =
        format!("{} cases exact, imported tokens {cached:?}, {computed} computed", cached.len());
    let len = |case: &Value, field| case[field].as_array().map_or(0, Vec::len) as u64;
    let cases = reference.cases.iter();
    let holds =
        cases.clone().zip(cached).all(|(case, cached)| cached + 1 == len(case, "prompt_ids"))
            && computed == cases.map(|case| len(case, "output_ids")).sum::<u64>();
    judged(holds, found)
}

fn check(reference: &Reference, flags: &str, also: Also) -> Result<String> {
    // The first run also checks the tokenizer.
    let field = if flags == RUNS[0].0 { "prompt" } else { "prompt_ids" };
    let report = reference.run(field, &Vec::from_iter(flags.split_whitespace().map(OsStr::new)))?;
    let cached = reference.compare(&report)?;
    let preemptions = report["preemptions"].as_u64().context("no preemptions")?;
    let found = format!(
        "{} cases exact, cached tokens {cached:?}, {preemptions} preemptions",
        cached.len()
    );
    let holds = match also {
        Also::Nothing => true,
        Also::SharedPrefix => cached.get(1) == Some(&SHARED_PREFIX_TOKENS),
        Also::NoHits => cached.iter().all(|&tokens| tokens == 0),
        Also::Preemptions => preemptions > 0,
        Also::Streaming => return Ok(format!("{found}, {}", check_streaming(&report)?)),
    };
    judged(holds, found)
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
    judged(holds, found)
}
