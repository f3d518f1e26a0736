//! What tiers and events cost the engine's thread. Run it with `cargo xtask bench kv`.
//!
//! Every time here is the CPU time of the thread that calls the cache. So the work of other threads
//! does not count, and neither does sleep, but the system calls that wake and wait do.

mod admit;
mod engine;
mod poll;
mod replay;
mod router;

use std::{num::NonZero, path::PathBuf};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use infermem_cli::{request_trace, workload};
use peers::Report;

#[derive(Parser)]
struct Args {
    /// Where the disk tier's temporary folders go
    dir: PathBuf,
    /// The trace to replay [default: the built-in workload]
    trace: Option<PathBuf>,
    /// Run these alone
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Replay only so many of the trace's first requests
    #[arg(long)]
    requests: Option<NonZero<usize>>,
    /// How many samples each contestant gets
    #[arg(long, default_value = "3")]
    rounds: NonZero<usize>,
    /// Print a line of JSON for each comparison
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    ReplayHost,
    ReplayDisk,
    ReplayEvents,
    AdmitDisk,
    Poll,
}

impl Args {
    /// Reports a cost against that with no tier, which it should be at most `max_times`.
    fn report(&self, name: &str, [ours, plain]: [f64; 2], max_times: f64, detail: &str) {
        let detail = format!("costs {:.2}×, target {max_times}×; {detail}", ours / plain);
        Report { json: self.json }.ratio(name, "no tier", plain / ours, &detail);
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut requests =
        args.trace.as_deref().map_or_else(|| Ok(workload::multi_turn()), request_trace::read)?;
    requests.truncate(args.requests.map_or(usize::MAX, NonZero::get));
    let parts = if args.only.is_empty() { Part::value_variants() } else { &args.only };
    parts.iter().try_for_each(|part| match part {
        Part::ReplayHost => replay::host(&args, &requests),
        Part::ReplayDisk => replay::disk(&args, &requests),
        Part::ReplayEvents => replay::events(&args, &requests),
        Part::AdmitDisk => admit::disk(&args),
        Part::Poll => poll::run(&args),
    })
}
