//! Logs as people have them, read by `infermem replay`.

mod files;
mod forms;
mod sizes;
mod text;
mod times;

use std::path::Path;

use clap::Parser;
use infermem_cli::request_trace::{Source, Trace};

use crate::folder::{Folder, lines};

/// The second request shares 1,024 tokens with the first, and the third is the first again.
const MOONCAKE: &str = r#"{"timestamp": 0, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
{"timestamp": 1000, "input_length": 1200, "output_length": 100, "hash_ids": [7, 8, 10]}
{"timestamp": 2000, "input_length": 1100, "output_length": 100, "hash_ids": [7, 8, 9]}
"#;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    source: Source,
    #[arg(long, default_value_t = 16)]
    block_size: usize,
}

fn read_path(path: &Path, flags: &str) -> Result<Trace, String> {
    let args = ["replay", path.to_str().unwrap()].into_iter().chain(flags.split_whitespace());
    let Flags { source, block_size } = Flags::parse_from(args);
    source.read(block_size).map_err(|error| format!("{error:#}"))
}

fn read(log: impl AsRef<[u8]>, flags: &str) -> Trace {
    read_path(&Folder::new().with("log", log).path("log"), flags).unwrap()
}

#[track_caller]
fn assert_refused(log: impl AsRef<[u8]>, flags: &str, cause: &str) {
    let error = read_path(&Folder::new().with("log", log).path("log"), flags).unwrap_err();
    assert!(error.contains(cause), "{error}");
}

#[track_caller]
fn assert_says(trace: &Trace, words: &str) {
    assert!(trace.to_string().contains(words), "{trace}");
}

/// The command's `hit_tokens`.
fn hits(log: impl AsRef<[u8]>, flags: &str) -> u64 {
    let report = Folder::new().with("log", log).json(&format!("replay log {flags}"));
    report["hit_tokens"].as_u64().unwrap()
}

/// For each request, its input tokens, how many of them an earlier one has, and its output tokens.
fn lengths(trace: &Trace) -> Vec<[usize; 3]> {
    let shared = infermem_cli::request_trace::shared_tokens(&trace.requests);
    let requests = trace.requests.iter().zip(shared);
    requests
        .map(|(request, shared)| [request.input_tokens, shared, request.output_tokens])
        .collect()
}

fn seconds(trace: &Trace) -> Vec<f64> {
    trace.requests.iter().map(|request| request.arrival.as_secs_f64()).collect()
}
