//! Real vLLM engines on our manager, and the Python package's own tests.

use std::{path::Path, process::Command, time::Instant};

use anyhow::Result;
use infermem_testredis::Server;

use super::{Checks, DATA_VARIABLE, require};
use crate::{
    cargo::Run,
    python::{self, Vllm},
};

/// A name, and what pytest is to run in the package's folder.
const PARTS: [(&str, &str); 4] = [
    ("the package's tests", "tests --ignore tests/engine --ignore tests/upstream --quiet"),
    ("SmolLM2 gives the reference tokens", "tests/engine/test_reference.py --verbose"),
    ("SmolLM2 over HTTP", "tests/engine/test_server.py --verbose"),
    ("tiny models give stock vLLM's tokens", "tests/engine/test_tiny.py --verbose"),
];

/// What `--quick` runs in their place.
const QUICK_PARTS: [(&str, &str); 2] = [
    PARTS[0],
    (
        "SmolLM2 from disk in a second process, and a window under preemption",
        "tests/engine/test_reference.py::test_second_process_hits_from_disk \
         tests/engine/test_tiny.py::test_hits_and_preemption[window-18-async] --verbose",
    ),
];

pub fn run(data: &Path, quick: bool, checks: &mut Checks) {
    if quick {
        println!("skipped vllm-engine: most real engines, because of --quick");
    }
    if let Err(error) = suite(data, if quick { &QUICK_PARTS } else { &PARTS }, checks) {
        checks.record("vllm-engine", Err(error));
    }
}

fn suite(data: &Path, parts: &[(&str, &str)], checks: &mut Checks) -> Result<()> {
    require(data, "models/smollm2_greedy.json")?;
    let redis = Server::start()?;
    let vllm = Vllm::with_infermem("dev")?;
    for (name, args) in parts {
        let mut python = vllm.python();
        python.current_dir(python::package()).env("INFERMEM_CUDASIM", infermem_cudasim::folder());
        // The tests read the line in which the plug-in says whose manager runs.
        python.env("VLLM_LOGGING_LEVEL", "INFO");
        python.env(DATA_VARIABLE, data).env("INFERMEM_REDIS_URL", redis.url());
        checks.record(&format!("vllm-engine: {name}"), pytest(&mut python, args));
    }
    Ok(())
}

/// pytest prints what passed, failed or was skipped. This adds how long it all took.
pub fn pytest(python: &mut Command, args: &str) -> Result<String> {
    let start = Instant::now();
    python.args(["-m", "pytest", "-p", "no:cacheprovider", "-ra"]).args(args.split(' ')).run()?;
    Ok(format!("passed in {} s", start.elapsed().as_secs()))
}
