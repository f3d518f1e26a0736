//! `cargo xtask candle`.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    cargo::{Run, standalone},
    conformance::require,
    python::{self, Step},
};

/// Its workspace in `xtask/standalone`.
pub const NAME: &str = "candle";

/// The hub's Rust client would take about as long to build as candle.
const HUB: [Step; 2] = [Step::Create("python3 -m venv"), Step::Pip("huggingface_hub<2")];
const DOWNLOAD: &str = "import huggingface_hub as hub, json, sys; print(json.dumps(\
    hub.snapshot_download(sys.argv[1], allow_patterns=['config.json', 'model.safetensors'])))";

/// candle is slow to build, so `cargo xtask lint` leaves it out and this one build lints as well.
pub fn run(data: Option<&Path>) -> Result<()> {
    let mut program = standalone(NAME, "run --locked --");
    if let Some(data) = data {
        let reference = require(data, "models/smollm2_greedy.json")?;
        program.arg(download(&reference)?).arg(reference);
    }
    program.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").run()
}

/// Fetches the model that gave the reference tokens into the usual cache, and returns its folder.
fn download(reference: &Path) -> Result<String> {
    let reference: Value = serde_json::from_slice(&fs::read(reference)?)?;
    let model = reference["model"].as_str().context("the reference names no model")?;
    let python = python::provide("hub", &HUB)
        .context("cannot install huggingface_hub, which takes python3 with venv")?;
    let folder = Command::new(python).args(["-c", DOWNLOAD, model]).json();
    Ok(serde_json::from_value(folder.with_context(|| format!("cannot fetch {model}"))?)?)
}
