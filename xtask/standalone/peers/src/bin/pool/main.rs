//! Benchmarks of infermem-pool beside other allocators. Run them with `cargo xtask bench`.

mod caching;
mod public_blocks;
mod suballoc;
mod workload;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::workload::Workload;

/// How many allocations and frees a contestant is timed over.
const PAIRS_A_TURN: usize = 200_000;

#[derive(Parser)]
struct Args {
    /// A folder with CSV traces at any depth, to replay besides the seeded workload
    traces: Option<PathBuf>,
    /// Run one part alone
    #[arg(long)]
    only: Option<Part>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Suballoc,
    PublicBlocks,
    Caching,
}

fn main() -> Result<()> {
    let Args { traces, only, json } = Args::parse();
    let mut workloads = traces.as_deref().map_or(Ok(Vec::new()), Workload::read_all)?;
    workloads.push(Workload::mixed());
    let report = peers::Report { json };
    let parts = only.map_or(Part::value_variants().to_vec(), |part| vec![part]);
    parts.into_iter().try_for_each(|part| match part {
        Part::Suballoc => suballoc::run(&workloads, report),
        Part::PublicBlocks => public_blocks::run(report),
        Part::Caching => caching::run(report),
    })
}
