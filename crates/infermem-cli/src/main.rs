//! The `infermem` command.

#![forbid(unsafe_code)]

mod log;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, Subcommand};
use infermem_cli::{explain, inspect, plan, replay, report};

/// Tools for sizing and checking the memory of an LLM inference engine
#[derive(Parser)]
#[command(name = "infermem", version)]
struct Args {
    #[command(subcommand)]
    command: Command,
    /// Log what infermem decides to standard error; RUST_LOG gives finer control
    #[arg(short, long, global = true, display_order = 900)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Replay a request trace through the KV manager, and report its cache hits
    Replay(replay::Command),
    /// Find how much cache a request trace needs, and what host memory adds to the device's
    Report(report::Options),
    /// Explain what a model caches, from its config.json, and what a sequence costs
    Model(explain::Options),
    /// Pack buffers with known lifetimes into one arena, and report its size
    Plan(plan::Options),
    /// Print a tensor message that was saved one frame a file
    Inspect(inspect::Options),
    /// Run a program, and report its CUDA allocations: the peak, the leaks and the largest
    #[cfg(target_os = "linux")]
    Trace(infermem_cli::alloc_trace::Options),
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Replay(command) => replay::run(&command).map(|()| ExitCode::SUCCESS),
        Command::Report(options) => report::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Model(options) => explain::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Plan(options) => plan::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Inspect(options) => inspect::run(&options).map(|()| ExitCode::SUCCESS),
        #[cfg(target_os = "linux")]
        Command::Trace(options) => infermem_cli::alloc_trace::run(&options),
    }
}

fn main() -> ExitCode {
    let Args { command, verbose } = Args::parse();
    log::to_stderr(if verbose { tracing::Level::DEBUG } else { tracing::Level::WARN });
    run(command).unwrap_or_else(|error| {
        // There is nowhere left to report a failure to write this.
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}
