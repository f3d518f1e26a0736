//! Our KV events, scored by NVIDIA Dynamo's real indexer.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Checks, vllm};
use crate::{
    cargo::{Run, root},
    python::{self, Step},
};

const DYNAMO: [Step; 2] =
    [Step::Create("python3 -m venv"), Step::Pip("ai-dynamo-runtime==1.6.1 msgspec pyzmq xxhash")];

pub fn run(checks: &mut Checks) {
    if let Err(error) = script().and_then(|script| vllm::run_with_peer("dynamo", script, checks)) {
        checks.record("dynamo", Err(error));
    }
}

fn script() -> Result<Command> {
    isolated().arg("true").run().context(
        "the indexer listens on every address, so it runs only in a network namespace of its own, \
         which takes Linux, `unshare` and leave to make user namespaces",
    )?;
    let python = python::provide("dynamo", &DYNAMO)
        .context("cannot install Dynamo, which takes python3 with venv")?;
    let mut script = isolated();
    script.arg(python).arg("-B").arg(root().join("xtask/standalone/vllm/python/router.py"));
    Ok(script)
}

/// Runs its arguments with no network but a loopback of their own, and lets no process outlive them.
fn isolated() -> Command {
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--pid", "--kill-child"]);
    unshare
}
