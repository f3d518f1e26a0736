//! The CUDA crates against NVIDIA's own header and driver library. No GPU is needed.
//!
//! Those files are proprietary, so they are fetched into `target/` and never committed.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use super::Checks;
use crate::cargo::{Run, cargo, standalone, target};

/// What the `nvidia` program in `xtask/standalone/cuda` checks.
const DRIVER_CHECKS: [&str; 3] = ["symbols", "hooks", "no-device"];
/// The oldest toolkit supported, the first with batched copies, and the newest that cudarc knows.
const TOOLKITS: [Option<&str>; 3] = [Some("12000"), Some("12080"), None];

pub fn run(checks: &mut Checks) {
    for check in DRIVER_CHECKS {
        checks.record(&format!("nvidia: {check} in the real libcuda"), against_driver(check));
    }
    checks.record("nvidia: the simulator's signatures", signatures());
}

pub fn cudarc(checks: &mut Checks) {
    let check = |args: &str, toolkit: Option<&str>| {
        let mut command = standalone("cuda", args);
        command
            .env_remove("CUDARC_CUDA_VERSION")
            .envs(toolkit.map(|toolkit| ("CUDARC_CUDA_VERSION", toolkit)));
        command.run().map(|()| "compiles".to_owned())
    };
    checks.record(
        "cudarc: beside candle's features",
        check("check --locked --features candle", None),
    );
    for toolkit in TOOLKITS {
        checks.record(
            &format!("cudarc: toolkit {}", toolkit.unwrap_or("newest")),
            check("check --locked", toolkit),
        );
    }
}

fn against_driver(check: &str) -> Result<String> {
    let found = standalone("cuda", "run --quiet --locked --")
        .arg(check)
        .env("LD_LIBRARY_PATH", driver()?)
        .env("CUDA_VISIBLE_DEVICES", "")
        .json()?;
    Ok(found.as_str().context("no result")?.to_owned())
}

fn signatures() -> Result<String> {
    cargo("test --locked --package infermem-cudasim --features nvidia-headers --test signatures")
        .env("INFERMEM_CUDA_INCLUDE", headers()?)
        .run()?;
    Ok("they agree with cuda.h".into())
}

fn headers() -> Result<PathBuf> {
    let prefix = target().join("nvidia/headers");
    let mut pip = Command::new("python3");
    pip.args(
        "-m pip install --quiet --upgrade --no-deps nvidia-cuda-runtime==13.5.76 --target"
            .split(' '),
    )
    .arg(&prefix);
    provide(prefix.join("nvidia/cu13/include"), "cuda.h", pip, "Python with pip")
}

fn driver() -> Result<PathBuf> {
    let prefix = target().join("nvidia/driver");
    let mut micromamba = Command::new("micromamba");
    micromamba
        .args(
            "create --quiet --yes --no-deps -c conda-forge cuda-compat-impl=595.45.04 --prefix"
                .split(' '),
        )
        .arg(&prefix);
    provide(prefix.join("cuda-compat"), "libcuda.so.1", micromamba, "micromamba")
}

/// Runs `install` unless `folder` has `file` already.
fn provide(folder: PathBuf, file: &str, mut install: Command, tool: &str) -> Result<PathBuf> {
    let path = folder.join(file);
    if !path.exists() {
        install.run().with_context(|| {
            format!("cannot fetch NVIDIA's {file}: install {tool}, or put it at {}", path.display())
        })?;
        ensure!(path.exists(), "{} is not in NVIDIA's package", path.display());
    }
    Ok(folder)
}
