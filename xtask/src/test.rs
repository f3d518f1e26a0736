//! `cargo xtask test`.

use std::{fs, path::Path, process::Command, sync::Mutex, thread};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    bundle::jobs,
    cargo::{FEATURES, Run, cargo, outside_cargo, test_executable},
    conformance::DATA_VARIABLE,
};

/// Makes the CUDA tests use the real driver, and fail if there is none.
pub const GPU_VARIABLE: &str = "INFERMEM_GPU";
/// Leaves out the tests that need the simulator's controls.
pub const GPU_FILTER: [&str; 2] = ["--skip", "simulated::"];
/// What the CUDA tests run with on a GPU.
pub const GPU_ENVIRONMENT: [(&str, &str); 4] = [
    (GPU_VARIABLE, "1"),
    // The rest keep the driver from waiting for a stream that a test holds. By default it loads a
    // kernel at its first launch, which may wait for the whole context.
    ("CUDA_MODULE_LOADING", "EAGER"),
    // Streams that share a hardware queue wait for each other, and by default there are 8.
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
    ("CUDA_LAUNCH_BLOCKING", "0"),
];
/// Each test program has a thread for every core, so more programs than this would only compete.
const MAX_PROGRAMS: usize = 4;

/// Runs several test programs at once, since one that uses the simulator runs a test at a time.
pub fn run() -> Result<()> {
    let mut artifacts = build()?;
    // The slowest start first.
    artifacts.sort_by_key(|built| built["target"]["name"] != "cuda");
    let mut programs = Vec::from_iter(artifacts.iter().filter_map(test_program));
    let mut examples = cargo_test();
    examples.args(["--doc", "--no-fail-fast", "--quiet"]);
    programs.push(("the examples in the documentation", examples));

    let queue = Mutex::new(programs.into_iter());
    let next = || queue.lock().unwrap().next();
    let failed = Mutex::new(Vec::new());
    let num_programs = thread::available_parallelism()?.get().min(MAX_PROGRAMS);
    thread::scope(|scope| {
        for _ in 0..num_programs {
            scope.spawn(|| {
                while let Some((name, program)) = next() {
                    if let Err(error) = run_then_print(name, program) {
                        failed.lock().unwrap().push(format!("{name}: {error:#}"));
                    }
                }
            });
        }
    });
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "these tests failed:\n{}", failed.join("\n"));
    Ok(())
}

fn cargo_test() -> Command {
    cargo(&format!("test --locked --workspace {FEATURES}"))
}

/// Builds all the tests, and gives cargo's description of what it made.
pub fn build() -> Result<Vec<Value>> {
    cargo_test().arg("--no-run").artifacts()
}

/// The main source file of a test program, and the command that runs it as cargo would.
pub fn test_program(built: &Value) -> Option<(&str, Command)> {
    let mut command = outside_cargo(test_executable(built)?);
    command.current_dir(Path::new(built["manifest_path"].as_str()?).parent()?);
    Some((built["target"]["src_path"].as_str()?, command))
}

/// Prints a program's output in one piece, so that it is not mixed with another's.
fn run_then_print(name: &str, mut program: Command) -> Result<()> {
    let log = tempfile::NamedTempFile::new()?;
    let outcome = program
        .env("INFERMEM_CUDASIM", infermem_cudasim::folder())
        .env_remove(DATA_VARIABLE)
        .env_remove(GPU_VARIABLE)
        .stdout(log.as_file().try_clone()?)
        .stderr(log.as_file().try_clone()?)
        .run();
    print!("Running {name}\n{}", String::from_utf8_lossy(&fs::read(log.path())?));
    outcome
}

pub fn on_gpu() -> Result<()> {
    cargo(&format!("test --locked --no-fail-fast --test cuda {FEATURES}"))
        .args(jobs::suites().flat_map(|package| ["--package", package]))
        .arg("--")
        .args(GPU_FILTER)
        .envs(GPU_ENVIRONMENT)
        .run()
}
