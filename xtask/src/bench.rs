//! `cargo xtask bench`.

use std::path::Path;

use anyhow::Result;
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
    /// Downloads a model
    Engine,
}

pub fn run(only: Option<Area>, data: Option<&Path>, json: bool) -> Result<()> {
    for &area in Area::value_variants().iter().filter(|&&area| only.is_none_or(|only| only == area))
    {
        let criterion = |name: &str| {
            if json { Ok(()) } else { cargo("bench --locked --bench * --package").arg(name).run() }
        };
        match area {
            Area::Kv => criterion("infermem-kv").and_then(|()| kv_peers(data, json))?,
            Area::Pool => criterion("infermem-pool").and_then(|()| pool_peers(data, json))?,
            Area::Graph => criterion("infermem-graph")?,
            Area::Wire => criterion("infermem-wire")?,
            Area::Engine => engine(json)?,
        }
    }
    Ok(())
}

fn kv_peers(data: Option<&Path>, json: bool) -> Result<()> {
    let trace = data.map(|data| require(data, "traces/conversation.jsonl")).transpose()?;
    standalone("peers", "run --locked --release --")
        .args(trace)
        .args(json.then_some("--json"))
        .run()
}

fn pool_peers(data: Option<&Path>, json: bool) -> Result<()> {
    let traces = data.map(|data| require(data, "allocations")).transpose()?;
    standalone("pool-peers", "run --locked --release --")
        .args(traces)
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
