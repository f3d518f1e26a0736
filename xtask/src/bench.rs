//! `cargo xtask bench`.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::json;

use crate::{
    cargo::{self, Run, cargo, standalone},
    conformance::require,
    python::{self, Vllm},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Area {
    Kv,
    Pool,
    Graph,
    Wire,
    Tier,
    /// Downloads a model
    Engine,
    /// Installs vLLM and SGLang's wheel
    Vllm,
}

/// A benchmark that can be run alone.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Part {
    ReplayHost,
    ReplayDisk,
    ReplayEvents,
    AdmitDisk,
    Poll,
    Step,
    PythonReplay,
    Hits,
    HitsHost,
}

impl Part {
    fn area(self) -> Area {
        match self {
            Self::ReplayHost
            | Self::ReplayDisk
            | Self::ReplayEvents
            | Self::AdmitDisk
            | Self::Poll => Area::Kv,
            Self::Step | Self::PythonReplay | Self::Hits | Self::HitsHost => Area::Vllm,
        }
    }
}

const TRACE: &str = "traces/conversation.jsonl";
const SGLANG_VERSION: &str = "1.0.1";

pub fn run(only: Option<Area>, parts: &[Part], data: Option<&Path>, json: bool) -> Result<()> {
    let input = |name| data.map(|data| require(data, name)).transpose();
    if let Some(first) = parts.first() {
        let area = only.unwrap_or(first.area());
        ensure!(
            parts.iter().all(|part| part.area() == area),
            "--only names benchmarks of `kv`, or of `vllm`; docs/benchmarks.md lists them"
        );
        let run = if area == Area::Kv { cache } else { vllm };
        return run(parts, input(TRACE)?, json);
    }
    let wanted = |&&area: &&Area| only.map_or(area != Area::Vllm, |only| only == area);
    for &area in Area::value_variants().iter().filter(wanted) {
        let criterion = |name: &str| {
            if json { Ok(()) } else { cargo("bench --locked --bench * --package").arg(name).run() }
        };
        match area {
            Area::Kv => criterion("infermem-kv")
                .and_then(|()| peers("kv", "thin-lto", json).args(input(TRACE)?).run())
                .and_then(|()| cache(&[], input(TRACE)?, json))?,
            Area::Pool => criterion("infermem-pool")
                .and_then(|()| peers("pool", "thin-lto", json).args(input("allocations")?).run())?,
            Area::Graph => criterion("infermem-graph")?,
            Area::Wire => {
                criterion("infermem-wire").and_then(|()| peers("wire", "no-lto", json).run())?
            }
            // Not the system's temporary folder, which may be in memory.
            Area::Tier => peers("tier", "no-lto", json).arg(cargo::target()).run()?,
            Area::Engine => engine(json).and_then(|()| crate::first_token::run(json))?,
            Area::Vllm => vllm(&[], input(TRACE)?, json)?,
        }
    }
    Ok(())
}

/// Builds and runs one program of `xtask/standalone/peers`, whose manifest has the profiles.
fn peers(name: &str, profile: &str, json: bool) -> Command {
    let args = format!("run --locked --bin {name} --features {name} --profile {profile} --");
    let mut command = standalone("peers", &args);
    command.args(json.then_some("--json"));
    command
}

/// What tiers and events cost the engine's thread. With no `parts`, it runs them all.
fn cache(parts: &[Part], trace: Option<PathBuf>, json: bool) -> Result<()> {
    peers("cache", "release", json).arg(cargo::target()).args(trace).args(only_flags(parts)).run()
}

/// The Python package beside stock vLLM and SGLang. With no `parts`, it runs them all.
fn vllm(parts: &[Part], trace: Option<PathBuf>, json: bool) -> Result<()> {
    let vllm = Vllm::with_infermem("release")?;
    // Only the tree's extension is loaded, so SGLang needs none of its dependencies.
    let sglang = cargo::target().join(format!("python/sglang-{SGLANG_VERSION}"));
    let needs_sglang = parts.is_empty() || parts.contains(&Part::PythonReplay);
    if needs_sglang && !sglang.exists() {
        vllm.pip("install --no-deps --no-compile --only-binary=:all: --target")
            .arg(&sglang)
            .arg(format!("sglang=={SGLANG_VERSION}"))
            .run()?;
    }
    vllm.python()
        .arg(python::package().join("benches/main.py"))
        .args(trace)
        .arg("--sglang")
        .arg(sglang)
        .args(only_flags(parts))
        .args(json.then_some("--json"))
        .run()
}

fn only_flags(parts: &[Part]) -> impl Iterator<Item = String> {
    let names = parts.iter().filter_map(Part::to_possible_value);
    names.map(|name| format!("--only={}", name.get_name()))
}

/// The peer is a plain read of as many bytes as the weights.
fn engine(json: bool) -> Result<()> {
    let mut engine = cargo::engine();
    if !json {
        return engine.arg("--profile").run();
    }
    let profile = engine.args(["--profile", "--json"]).json()?;
    println!(
        "{}",
        json!({ "name": "engine/decode", "peer": "memory read", "ratio": profile["bandwidth_fraction"] })
    );
    Ok(())
}
