//! A real vLLM engine on our manager, and the Python package's own tests.

use std::{path::Path, time::Instant};

use anyhow::Result;

use super::{Checks, DATA_VARIABLE, require};
use crate::{
    cargo::Run,
    python::{self, Vllm},
};

/// A name, and what pytest is to run in the package's folder.
const PARTS: [(&str, &str); 2] = [
    ("the package's tests", "tests --ignore tests/engine --ignore tests/upstream"),
    ("real engines", "tests/engine --verbose --durations 0 --durations-min 1"),
];

pub fn run(data: &Path, checks: &mut Checks) {
    let vllm = require(data, "models/smollm2_greedy.json").and_then(|_| Vllm::with_infermem("dev"));
    match vllm {
        Ok(vllm) => {
            for (name, args) in PARTS {
                checks.record(&format!("vllm-engine: {name}"), pytest(&vllm, data, args));
            }
        }
        Err(error) => checks.record("vllm-engine", Err(error)),
    }
}

fn pytest(vllm: &Vllm, data: &Path, args: &str) -> Result<String> {
    let start = Instant::now();
    vllm.python()
        .args(["-m", "pytest", "-p", "no:cacheprovider", "-ra"])
        .args(args.split(' '))
        .current_dir(python::package())
        .env(DATA_VARIABLE, data)
        .run()?;
    Ok(format!("passed in {} s", start.elapsed().as_secs()))
}
