//! `cargo xtask test`.

use anyhow::Result;

use crate::{
    cargo::{FEATURES, Run, cargo},
    conformance::DATA_VARIABLE,
};

/// Makes the CUDA tests use the real driver, and fail if there is none.
pub const GPU_VARIABLE: &str = "INFERMEM_GPU";
/// Leaves out the tests that need the simulator's controls.
pub const GPU_FILTER: [&str; 2] = ["--skip", "simulated::"];
/// The crates that have a `cuda` test target.
pub const GPU_TESTS: &str = "--package infermem-device --package infermem-graph --package infermem-hooks --package infermem-pool --package infermem --test cuda";

pub fn run() -> Result<()> {
    cargo(&format!("test --locked --workspace {FEATURES}"))
        .env("INFERMEM_CUDASIM", infermem_cudasim::folder())
        .env_remove(DATA_VARIABLE)
        .env_remove(GPU_VARIABLE)
        .run()
}

pub fn on_gpu() -> Result<()> {
    cargo(&format!("test --locked --no-fail-fast {GPU_TESTS} {FEATURES} --"))
        .args(GPU_FILTER)
        .env(GPU_VARIABLE, "1")
        .run()
}
