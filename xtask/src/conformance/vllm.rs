//! Messages and KV events, exchanged with the real vLLM over ZeroMQ.

use std::process::Command;

use anyhow::{Context, Result, anyhow};

use super::Checks;
use crate::{
    cargo::{Run, standalone},
    python,
};

pub fn run(checks: &mut Checks) {
    if let Err(error) = python::vllm("suite.py").and_then(|it| run_with_peer("vllm", it, checks)) {
        checks.record("vllm", Err(error));
    }
}

/// Gives a script the Rust program of `xtask/standalone/vllm`, and records the checks that it reports.
pub(super) fn run_with_peer(name: &str, mut suite: Command, checks: &mut Checks) -> Result<()> {
    let artifacts = standalone("vllm", "build --locked").artifacts()?;
    let peer = artifacts.iter().find_map(|artifact| artifact["executable"].as_str());
    let report = suite.arg(peer.context("cargo built no program")?).json()?;

    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let outcomes = report["checks"].as_array().filter(|outcomes| !outcomes.is_empty());
    for check in outcomes.context("no check was run")? {
        let name = format!("{name} {}: {}", text(&report["version"]), text(&check["name"]));
        let found = check.get("found").map(text);
        checks.record(&name, found.ok_or_else(|| anyhow!(text(&check["error"]))));
    }
    Ok(())
}
