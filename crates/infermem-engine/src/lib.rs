//! A small reference engine: Llama-architecture models on a CPU or a GPU, with all memory in infermem.
//!
//! ```text
//! infermem-engine --model DIR --prompt "The capital of France is" --max-tokens 8
//! ```
//!
//! The [`frontend`] sends token ids to the core in [`engine`]. There, each step has the
//! [`scheduler`] reserve KV slots, prepares the [`batch`], and runs the [`forward`] pass: on
//! the kernels of [`cpu`] or `cuda`, as [`explicit`] graphs or by [`capture`].

// Only `main` is public, and these pages are for reading with `--document-private-items`.
#![allow(rustdoc::private_intra_doc_links)]

mod args;
mod batch;
mod blocks;
mod capture;
mod checkpoint;
mod config;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod engine;
#[cfg(feature = "zmq")]
mod events;
mod explicit;
mod fingerprint;
mod forward;
mod frontend;
mod handoff;
#[cfg(feature = "hub")]
mod hub;
mod kernels;
#[path = "../../infermem-cli/src/log.rs"]
mod log;
mod operator;
mod profile;
mod protocol;
mod report;
mod requests;
mod sampler;
mod scheduler;
mod stopwatch;
mod streaming;
mod tiers;
mod weights;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use serde::Serialize;

use crate::args::Args;
use crate::engine::Engine;

/// Does what the process's arguments ask.
pub fn main() -> ExitCode {
    let args = Args::parse();
    log::to_stderr(if args.verbose { tracing::Level::DEBUG } else { tracing::Level::WARN });
    let Err(error) = run(&args) else { return ExitCode::SUCCESS };
    // If standard error is closed too, the exit code is all that is left to say it.
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let inputs = requests::gather(args)?;
    // Before any download, so that a missing GPU is reported at once.
    let (stream, gpu) = device::open(args.device)?;
    let dir = locate(&args.model)?;
    let mut engine = Engine::load(&dir, args, stream, gpu)?;
    if args.profile {
        return print(
            &rayon::scope(|_| profile::profile(&mut engine, args.max_tokens))?,
            args.json,
        );
    }
    let tokenizer = frontend::load_tokenizer(&dir)?;
    print(&frontend::generate(&mut engine, &tokenizer, inputs)?, args.json)
}

/// The folder that `--model` names.
fn locate(model: &str) -> Result<PathBuf> {
    let path = PathBuf::from(model);
    if path.is_dir() {
        return Ok(path);
    }
    if path.exists() || model.starts_with(['/', '.', '~']) || model.split('/').count() != 2 {
        bail!("--model {model} is neither a folder nor a name of the form OWNER/MODEL");
    }
    #[cfg(feature = "hub")]
    return hub::fetch(model);
    #[cfg(not(feature = "hub"))]
    bail!("{model} is not a folder: pass --model DIR, or build with `--features hub` to fetch it");
}

fn print(result: &(impl Display + Serialize), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string(result)? + "\n" } else { result.to_string() };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}
