//! Development tasks, run as `cargo xtask TASK`.

#![forbid(unsafe_code)]
#![expect(clippy::print_stdout, clippy::print_stderr, reason = "a command, not a library")]

mod bench;
mod bundle;
mod candle;
mod cargo;
mod compat;
mod conformance;
mod demo;
mod features;
mod first_token;
mod fuzz;
#[cfg(test)]
mod hidden;
mod install;
#[cfg(test)]
mod layering;
mod lint;
mod members;
mod nvidia_files;
mod package;
mod ptx;
mod python;
mod sanitize;
mod test;

use std::{ffi::OsString, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::cargo::Run;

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
    Test {
        /// Run the CUDA tests on a real GPU instead, and fail if there is none
        #[arg(long)]
        gpu: bool,
    },
    /// Check formatting, clippy, rustdoc, the layering of the crates, ruff and mypy
    Lint,
    /// Check that each published crate builds alone, with no features and with each, and documents them
    Features,
    /// Check that programs and scripts written against the release still compile and parse
    Compat,
    /// Package the crates, then build a consumer and install the command, from the packages and from a git URL
    Package,
    /// Run a candle-transformers model on KvCache in two processes with one disk tier, and check its tokens
    Candle {
        /// The folder of reference outputs, whose model is downloaded [default: a small seeded model]
        #[arg(long, value_name = "DIR")]
        data: Option<PathBuf>,
    },
    /// Run the tests of the crates that have `unsafe` under AddressSanitizer
    Sanitize {
        /// [default: all that have `unsafe`]
        #[arg(value_name = "CRATE")]
        crates: Vec<String>,
    },
    /// Check against outside data and models
    Conformance {
        /// The folder of traces and reference outputs; see docs/testing.md
        #[arg(long, value_name = "DIR")]
        data: Option<PathBuf>,
        /// [default: all but those that install vLLM]
        suite: Option<conformance::Suite>,
        /// Of `vllm-engine`, run the package's tests and only a few real engines
        #[arg(long)]
        quick: bool,
    },
    /// Run the benchmarks, and the comparisons with peers
    Bench {
        /// [default: all but vllm]
        area: Option<bench::Area>,
        /// The folder of traces [default: built-in workloads]
        #[arg(long, value_name = "DIR")]
        data: Option<PathBuf>,
        /// Run only the comparisons, and print a line of JSON for each
        #[arg(long)]
        json: bool,
        /// Run only these: of the `kv` benchmarks of tiers and events, or of `vllm`
        #[arg(long, value_name = "NAME", value_delimiter = ',')]
        only: Vec<bench::Part>,
    },
    /// Time vLLM's own encoder and decoder on the wire benchmarks' messages; installs vLLM
    BenchVllm,
    /// Fuzz the wire decoder and the framing under a memory cap
    Fuzz {
        /// [default: all]
        target: Option<fuzz::Target>,
        /// How long to run each target
        #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
    },
    /// Build the simulated CUDA driver, and print its folder
    Cudasim,
    /// Compile the CUDA kernels to the PTX that is committed beside them; installs NVRTC
    Ptx,
    /// Pack the GPU tests and benchmarks for a machine with no Rust, and print the archive's path
    GpuBundle {
        /// Run the bundle here on the simulated driver instead, unoptimised
        #[arg(long)]
        smoke_test: bool,
    },
    /// Run the tests and benchmarks of the GPU bundle, and write its report
    #[command(hide = true, override_usage = "sh run.sh [OPTIONS]")]
    RunGpuBundle(bundle::runner::Options),
    /// Install the `infermem` command, with the library that `infermem trace` needs
    Install {
        /// Install into DIR/bin [default: where `cargo install` would]
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
    },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo { args } => demo::run(args),
        Task::Test { gpu: false } => test::run(),
        Task::Test { gpu: true } => test::on_gpu(),
        Task::Cudasim => {
            println!("{}", infermem_cudasim::folder().display());
            Ok(())
        }
        Task::GpuBundle { smoke_test: false } => bundle::pack(),
        Task::GpuBundle { smoke_test: true } => bundle::smoke_test(),
        Task::RunGpuBundle(options) => bundle::runner::main(&options),
        Task::Install { root } => install::run(root),
        Task::Fuzz { target, seconds } => fuzz::run(target, seconds),
        Task::Ptx => ptx::run(),
        Task::Lint => lint::run(),
        Task::Features => features::run(),
        Task::Compat => compat::run(),
        Task::Package => package::run(),
        Task::Candle { data } => candle::run(data.as_deref()),
        Task::Sanitize { crates } => sanitize::run(&crates),
        Task::Conformance { data, suite, quick } => conformance::run(data.as_deref(), suite, quick),
        Task::Bench { area, data, json, only } => bench::run(area, &only, data.as_deref(), json),
        Task::BenchVllm => python::vllm("bench.py")?.run(),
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
