//! Benchmarks of infermem-kv beside other projects. Run them with `cargo xtask bench kv`.

mod kv;
mod kvbm;
mod sample;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use infermem_cli::{request_trace, workload};

#[derive(Parser)]
struct Args {
    /// The trace to replay [default: the built-in workload]
    trace: Option<PathBuf>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let Args { trace, json } = Args::parse();
    let requests =
        trace.map_or_else(|| Ok(workload::multi_turn()), |path| request_trace::read(&path))?;
    kv::run(&requests, |comparison| comparison.print(peers::Report { json }))
}
