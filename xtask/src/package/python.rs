//! A new user of the Python package, outside the checkout and with no vLLM.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::QUICK;
use crate::{
    cargo::Run,
    python::{maturin, package, pip, wheel_in},
};

/// Installs and runs the package from a wheel built here, and then from the `repository` URL.
pub fn try_everything(scratch: &Path, target: &Path, repository: &str) -> Result<()> {
    let python = scratch.join("venv/bin/python");
    let build = |command: &mut Command| command.env("CARGO_TARGET_DIR", target).envs(QUICK).run();
    Command::new("python3").args(["-m", "venv"]).arg(scratch.join("venv")).run()?;
    pip(&python, "install maturin").run()?;
    build(&mut maturin(&python, "dev", scratch))?;
    let wheel = wheel_in(scratch)?.display().to_string();
    ensure!(wheel.contains("-abi3-"), "{wheel} is for one version of Python only");

    let git = format!("git+{repository}#subdirectory=crates/infermem-py");
    for (name, source) in [("a wheel", wheel), ("git", git)] {
        build(pip(&python, "install --config-settings build-args=--profile=dev").arg(source))?;
        Command::new(&python)
            .arg("-I")
            .arg(package().join("tests/consumer.py"))
            .current_dir(scratch)
            .run()
            .with_context(|| format!("the Python package, from {name}"))?;
        pip(&python, "uninstall --yes infermem").run()?;
        println!("ok      from {name}: the Python package installs and runs");
    }
    Ok(())
}
