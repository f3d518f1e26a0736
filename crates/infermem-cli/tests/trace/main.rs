//! `infermem trace`, as a user runs it. These need `cc` and `python3`.

#![cfg(all(target_os = "linux", target_env = "gnu"))]

#[cfg(target_arch = "x86_64")]
mod allocations;
mod process;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const COMMAND: &str = env!("CARGO_BIN_EXE_infermem");
const LIBRARY: &str = "libinfermem_preload.so";

/// The library is a dev-dependency, so cargo keeps it fresh beside this test.
fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(LIBRARY)
}

/// The command up to the program, which writes `r.json` and `r.csv` in `folder`.
fn trace(folder: &Path) -> Command {
    let mut command = Command::new(COMMAND);
    command.current_dir(folder).args(["trace", "--json", "r.json", "--csv", "r.csv", "--preload"]);
    command.arg(library()).arg("--");
    command
}

fn json(folder: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(folder.join("r.json")).unwrap()).unwrap()
}

fn stdout(output: &Output) -> &str {
    str::from_utf8(&output.stdout).unwrap()
}

fn stderr(output: &Output) -> &str {
    str::from_utf8(&output.stderr).unwrap()
}

#[track_caller]
fn assert_says(output: &Output, words: &str) {
    assert!(stderr(output).contains(words), "no {words:?} in {}", stderr(output));
}
