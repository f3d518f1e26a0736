//! The `infermem` command.

#![forbid(unsafe_code)]

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use infermem_cli::{inspect, output, plan, replay, size::parse_count, trace, workload};

/// Tools for sizing and checking the memory of an LLM inference engine
#[derive(Parser)]
#[command(name = "infermem", version)]
enum Command {
    /// Replay a request trace through the KV manager, and report its cache hits
    Replay {
        /// A trace in Mooncake's format, plain or gzip, or - for standard input
        /// [default: a built-in multi-turn workload]
        trace: Option<PathBuf>,
        #[command(flatten)]
        options: replay::Options,
        /// Size of a tier in host memory below the pool, such as 30M; 0 is none
        #[arg(long, default_value = "0", value_parser = parse_count::<usize>, value_name = "TOKENS")]
        host_capacity_tokens: usize,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Pack buffers with known lifetimes into one arena, and report its size
    Plan(plan::Options),
    /// Print a tensor message that was saved one frame a file
    Inspect(inspect::Options),
    /// Run a program, and report its CUDA allocations: the peak, the leaks and the largest
    #[cfg(target_os = "linux")]
    Trace(infermem_cli::profile::Options),
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Replay { trace, options, host_capacity_tokens, json } => {
            run_replay(trace, &options, host_capacity_tokens, json)
        }
        Command::Plan(options) => plan::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Inspect(options) => inspect::run(&options).map(|()| ExitCode::SUCCESS),
        #[cfg(target_os = "linux")]
        Command::Trace(options) => infermem_cli::profile::run(&options),
    }
}

fn run_replay(
    trace: Option<PathBuf>,
    options: &replay::Options,
    host_capacity_tokens: usize,
    json: bool,
) -> Result<ExitCode> {
    let (mut kv, host) = options.caches(host_capacity_tokens)?;
    let requests = trace.map_or_else(|| Ok(workload::multi_turn()), |path| trace::read(&path))?;
    let report = replay::replay_above(&mut kv, host, &requests, options)?;
    let text = if json { serde_json::to_string(&report)? } else { report.to_string() };
    output::print(io::stdout(), text).map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        // There is nowhere left to report a failure to write this.
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}
