//! Development tasks, run as `cargo xtask TASK`.

#![forbid(unsafe_code)]
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a command, not a library")]

mod bench;
mod cargo;
mod conformance;
#[cfg(test)]
mod layering;
mod lint;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::cargo::{Run, cargo};

/// Development tasks for infermem
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a real model through infermem; any arguments go to the engine
    #[command(disable_help_flag = true)]
    Demo {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run every test that needs no download or service
    Test,
    /// Check formatting, clippy, rustdoc and the layering of the crates
    Lint,
    /// Check against outside data and models
    Conformance {
        /// The folder of traces and reference outputs; see docs/testing.md
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
        /// [default: all]
        suite: Option<conformance::Suite>,
    },
    /// Run the benchmarks, and the comparisons with peers
    Bench {
        /// [default: all]
        area: Option<bench::Area>,
        /// The folder of traces [default: built-in workloads]
        #[arg(long, value_name = "DIR")]
        data: Option<PathBuf>,
        /// Run only the comparisons, and print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { args } => cargo::engine().args(args).run(),
        Task::Test => {
            cargo("test --workspace --locked").env_remove(conformance::DATA_VARIABLE).run()
        }
        Task::Lint => lint::run(),
        Task::Conformance { data, suite } => conformance::run(&data, suite),
        Task::Bench { area, data, json } => bench::run(area, data.as_deref(), json),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
