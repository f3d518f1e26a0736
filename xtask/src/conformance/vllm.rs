//! Messages and KV events, exchanged with the real vLLM over ZeroMQ.

use anyhow::{Context, Result, anyhow};

use super::Checks;
use crate::{
    cargo::{Run, standalone},
    python,
};

pub fn run(checks: &mut Checks) {
    if let Err(error) = suite(checks) {
        checks.record("vllm", Err(error));
    }
}

fn suite(checks: &mut Checks) -> Result<()> {
    let mut suite = python::vllm("suite.py")?;
    let artifacts = standalone("vllm", "build --locked").artifacts()?;
    let peer = artifacts.iter().find_map(|artifact| artifact["executable"].as_str());
    let report = suite.arg(peer.context("cargo built no program")?).json()?;

    let text = |value: &serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    let outcomes = report["checks"].as_array().filter(|outcomes| !outcomes.is_empty());
    for check in outcomes.context("no check was run")? {
        let name = format!("vllm {}: {}", text(&report["version"]), text(&check["name"]));
        let found = check.get("found").map(text);
        checks.record(&name, found.ok_or_else(|| anyhow!(text(&check["error"]))));
    }
    Ok(())
}
