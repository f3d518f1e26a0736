//! `cargo xtask bench`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::json;

use crate::{
    cargo::{self, Run, cargo, standalone},
    conformance::require,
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
}

/// What tiers and events cost the engine's thread.
#[derive(Clone, Copy, ValueEnum)]
pub enum CacheBenchmark {
    ReplayHost,
    ReplayDisk,
    ReplayEvents,
    AdmitDisk,
    Poll,
}

const TRACE: &str = "traces/conversation.jsonl";

pub fn run(
    only: Option<Area>,
    named: &[CacheBenchmark],
    data: Option<&Path>,
    json: bool,
) -> Result<()> {
    let input = |name| data.map(|data| require(data, name)).transpose();
    if !named.is_empty() {
        ensure!(only.is_none_or(|area| area == Area::Kv), "--only names benchmarks of `kv`");
        return cache(named, input(TRACE)?, json);
    }
    for &area in Area::value_variants().iter().filter(|&&area| only.is_none_or(|only| only == area))
    {
        let criterion = |name: &str| {
            if json { Ok(()) } else { cargo("bench --locked --bench * --package").arg(name).run() }
        };
        match area {
            Area::Kv => criterion("infermem-kv")
                .and_then(|()| peers("peers", input(TRACE)?, json))
                .and_then(|()| cache(&[], input(TRACE)?, json))?,
            Area::Pool => criterion("infermem-pool")
                .and_then(|()| peers("pool-peers", input("allocations")?, json))?,
            Area::Graph => criterion("infermem-graph")?,
            Area::Wire => {
                criterion("infermem-wire").and_then(|()| peers("wire-peers", None, json))?
            }
            // Not the system's temporary folder, which may be in memory.
            Area::Tier => peers("tier-peers", Some(cargo::target()), json)?,
            Area::Engine => engine(json).and_then(|()| crate::first_token::run(json))?,
        }
    }
    Ok(())
}

/// Runs one of the standalone benchmarks beside other projects.
fn peers(name: &str, input: Option<PathBuf>, json: bool) -> Result<()> {
    standalone(name, "run --locked --release --").args(input).args(json.then_some("--json")).run()
}

/// Runs all of them if none is `named`.
fn cache(named: &[CacheBenchmark], trace: Option<PathBuf>, json: bool) -> Result<()> {
    let names = named.iter().filter_map(CacheBenchmark::to_possible_value);
    standalone("cache-peers", "run --locked --release --")
        .arg(cargo::target())
        .args(trace)
        .args(names.map(|name| format!("--only={}", name.get_name())))
        .args(json.then_some("--json"))
        .run()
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
