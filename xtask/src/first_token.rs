//! How much sooner a new engine process has its first token, when a tier has the prompt.

use std::{ffi::OsStr, fs, path::Path};

use anyhow::{Context, Result, ensure};
use infermem_testredis::Server;
use serde_json::json;

use crate::cargo::{self, Run};

/// The length of the conformance suite's first prompt. The time does not depend on the tokens.
const PROMPT_TOKENS: u64 = 387;
const CACHED_TOKENS: u64 = 384;
const ROUNDS: usize = 5;

/// The peer is the same engine with no tier, run just before.
pub fn run(json: bool) -> Result<()> {
    let (scratch, server) = (tempfile::tempdir_in(cargo::target())?, Server::start()?);
    let requests = scratch.path().join("requests.jsonl");
    let request = json!({ "prompt_ids": Vec::from_iter(1000..1000 + PROMPT_TOKENS) });
    fs::write(&requests, request.to_string())?;

    let (dir, url) = (scratch.path().join("kv"), server.url());
    for (kind, place) in [("disk", dir.as_os_str()), ("remote", url.as_ref())] {
        let flag = format!("--{kind}-tier");
        let tier = [flag.as_ref(), place];
        first_token_ms(&requests, &tier, 0)?;
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let computed = first_token_ms(&requests, &[], 0)?;
            let loaded = first_token_ms(&requests, &tier, CACHED_TOKENS)?;
            rounds.push((computed / loaded, computed, loaded));
        }
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (ratio, computed, loaded) = rounds[ROUNDS / 2];
        if json {
            let name = format!("engine/first_token/{kind}");
            println!("{}", json!({ "name": name, "peer": "no tier", "ratio": ratio }));
        } else {
            let (least, most) = (rounds[0].0, rounds[ROUNDS - 1].0);
            println!(
                "First token from the {kind} tier: {loaded:.1} ms against {computed:.0} ms, \
                 {ratio:.1} times sooner ({least:.1} to {most:.1})."
            );
        }
    }
    Ok(())
}

fn first_token_ms(requests: &Path, flags: &[&OsStr], cached_tokens: u64) -> Result<f64> {
    let mut engine = cargo::engine();
    let report =
        engine.args(["--json", "--max-tokens=1", "--requests"]).arg(requests).args(flags).json()?;
    let answer = &report["requests"][0];
    let found = &answer["cached_tokens"];
    ensure!(found == cached_tokens, "{found} tokens were cached, not {cached_tokens}");
    answer["ttft_ms"].as_f64().context("no ttft_ms")
}
