//! Benchmarks of infermem-pool beside other allocators. Run them with `cargo xtask bench`.

mod public_blocks;
mod suballoc;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::workload::Workload;

/// How many allocations and frees a contestant is timed over.
const PAIRS_A_TURN: usize = 200_000;

#[derive(Parser)]
struct Args {
    /// A folder with CSV traces at any depth, to replay besides the seeded workload
    traces: Option<PathBuf>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let Args { traces, json } = Args::parse();
    let mut workloads = traces.as_deref().map_or(Ok(Vec::new()), Workload::read_all)?;
    workloads.push(Workload::mixed());
    let report = compare::Report { json };
    suballoc::run(&workloads, report)?;
    public_blocks::run(report)
}
