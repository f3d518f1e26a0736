//! The `infermem` command.

#![forbid(unsafe_code)]

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use infermem_cli::{replay, trace, workload};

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
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
}

fn run(command: Command) -> Result<String> {
    let Command::Replay { trace, options, json } = command;
    let mut kv = options.manager()?;
    let requests = trace.map_or_else(|| Ok(workload::multi_turn()), |path| trace::read(&path))?;
    let report = replay::replay(&mut kv, &requests, &options)?;
    Ok(if json { serde_json::to_string(&report)? } else { report.to_string() })
}

fn main() -> ExitCode {
    let print = |output| match writeln!(io::stdout(), "{output}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    };
    match run(Command::parse()).and_then(print) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // There is nowhere left to report a failure to write this.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
