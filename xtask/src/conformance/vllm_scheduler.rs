//! vLLM's own tests of its scheduler, on our manager. They are fetched, and run as they are.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use super::{Checks, vllm_engine::pytest};
use crate::{
    cargo::{Run, target},
    python::Vllm,
};

const VERSION: &str = "0.35.0";
const TESTS: &str = "tests/v1/core/test_scheduler.py tests/v1/core/test_async_scheduler.py";

pub fn run(checks: &mut Checks) {
    checks.record(&format!("vllm-scheduler: the tests of vLLM {VERSION}"), suite());
}

fn suite() -> Result<String> {
    let vllm = Vllm::with_infermem("dev")?;
    let source = fetch(&vllm)?;
    // vLLM's conftest.py needs far more packages than these tests do.
    let args =
        format!("--noconftest -p on_infermem --quiet --disable-warnings --rootdir . {TESTS}");
    pytest(vllm.python().current_dir(source), &args)
}

/// Returns a folder that has the `tests` of vLLM's source distribution.
fn fetch(vllm: &Vllm) -> Result<PathBuf> {
    let name = format!("vllm-{VERSION}");
    let source = target().join(&name);
    if !source.exists() {
        let scratch = tempfile::tempdir_in(std::path::absolute(target())?)?;
        let scratch = scratch.path();
        download(vllm, scratch)?;
        let archive = format!("{name}.tar.gz");
        Command::new("tar")
            .args(["-xzf", &archive, &format!("{name}/tests")])
            .current_dir(scratch)
            .run()?;
        fs::rename(scratch.join(name), &source)?;
    }
    Ok(source)
}

/// pip runs vLLM's `setup.py` even to download it. Left to itself, it would first install a whole
/// PyTorch for CUDA, so we give it the few packages that it lacks.
fn download(vllm: &Vllm, folder: &Path) -> Result<()> {
    vllm.pip("install setuptools-rust setuptools-scm --target").arg(folder).run()?;
    vllm.pip(&format!("download --no-deps --no-binary vllm --no-build-isolation vllm=={VERSION}"))
        .current_dir(folder)
        .env("PYTHONPATH", folder)
        .envs([("VLLM_TARGET_DEVICE", "empty"), ("VLLM_VERSION_OVERRIDE", VERSION)])
        .run()
}
