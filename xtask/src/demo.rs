//! `cargo xtask demo`: the reference engine, which `--device cudasim` puts on the simulated driver.

use std::{ffi::OsString, fs, process::Command};

use anyhow::{Result, ensure};

use crate::cargo::{Run, engine_with};

pub fn run(args: Vec<OsString>) -> Result<()> {
    let mut demo = engine_with(&features(&args));
    let Some(args) = for_simulator(&args) else { return demo.args(args).run() };
    eprintln!(
        "This runs on the simulated CUDA driver, not on a GPU. The kernels' source is compiled for \
         the CPU, which is slow, and its times say nothing about a GPU."
    );
    simulated(demo, |engine| engine.args(args).run())
}

/// Gives `run` an engine's command on the simulated driver, and fails if it breaks a rule there.
pub fn simulated<T>(mut engine: Command, run: impl FnOnce(&mut Command) -> Result<T>) -> Result<T> {
    let file = tempfile::NamedTempFile::new()?;
    let outcome = run(engine
        .env("LD_LIBRARY_PATH", infermem_cudasim::folder())
        .env("INFERMEM_CUDASIM_VIOLATIONS", file.path()));
    let violations = fs::read_to_string(file.path())?;
    let first_few = Vec::from_iter(violations.lines().take(5)).join("\n");
    ensure!(violations.is_empty(), "the engine broke the driver's rules:\n{first_few}");
    outcome
}

/// The features of `infermem-demo` that the arguments need. A value that only looks like one of
/// these flags costs a longer build, and nothing else.
fn features(args: &[OsString]) -> Vec<&'static str> {
    let words = Vec::from_iter(args.iter().map(|arg| arg.to_string_lossy()));
    // Joined so, `--device cuda` reads as `--device=cuda` does.
    let line = words.join("=");
    let needs = [("--device=cuda", "cuda"), ("--remote-tier", "redis"), ("--kv-events", "zmq")];
    let needed = needs.into_iter().filter(|(flag, _)| line.contains(flag));
    ["hub"].into_iter().chain(needed.map(|(_, feature)| feature)).collect()
}

/// The arguments with `cuda` in place of `cudasim`, if that is the device.
fn for_simulator(args: &[OsString]) -> Option<Vec<OsString>> {
    let mut index = 0;
    while let Some(arg) = args.get(index) {
        let (at, prefix) = match arg.to_str() {
            Some("--device") => (index + 1, ""),
            _ => (index, "--device="),
        };
        let text = args.get(at).and_then(|value| value.to_str()).unwrap_or_default();
        if let Some(ordinal) = text.strip_prefix(&format!("{prefix}cudasim")) {
            let mut args = args.to_vec();
            args[at] = format!("{prefix}cuda{ordinal}").into();
            return Some(args);
        }
        // A prompt is any text, even one that looks like a flag.
        index += if arg == "--prompt" { 2 } else { 1 };
    }
    None
}

#[test]
fn only_the_device_flag_chooses_the_simulator() {
    let rewritten = |line: &str| {
        let args = for_simulator(&Vec::from_iter(line.split(' ').map(OsString::from)))?;
        args.join(" ".as_ref()).into_string().ok()
    };
    assert_eq!(rewritten("--n 2 --device cudasim").unwrap(), "--n 2 --device cuda");
    assert_eq!(rewritten("--device=cudasim:1 --json").unwrap(), "--device=cuda:1 --json");
    for line in ["--device cuda", "--prompt cudasim", "--prompt --device=cudasim", "--device"] {
        assert_eq!(rewritten(line), None);
    }
}

#[test]
fn only_what_the_flags_need_is_built() {
    let needed = |line: &str| features(&Vec::from_iter(line.split(' ').map(OsString::from)));
    assert_eq!(needed("--device cpu --prompt cuda --disk-tier redis"), ["hub"]);
    assert_eq!(needed("--device cudasim --kv-events=tcp://*:1"), ["hub", "cuda", "zmq"]);
    assert_eq!(needed("--remote-tier redis://a --device=cuda:1"), ["hub", "cuda", "redis"]);
}
