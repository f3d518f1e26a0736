//! Running cargo.

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Every feature that needs no download.
pub const FEATURES: &str = "--features infermem/cuda,infermem/hooks,infermem/metrics,infermem/ndarray,infermem/redis,infermem/zmq";

/// The workspace's folder.
pub fn root() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).with_file_name("")
}

/// Where files that are not checked in go.
pub fn target() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| root().join("target"), PathBuf::from)
}

/// A cargo command on the workspace. It runs in the caller's folder, so that relative paths among
/// later arguments mean what the user meant.
pub fn cargo(args: &str) -> Command {
    cargo_on(&root(), args)
}

/// A cargo command on one of the workspaces in `xtask/standalone`.
pub fn standalone(name: &str, args: &str) -> Command {
    let mut command = cargo_on(&root().join("xtask/standalone").join(name), args);
    command.env("CARGO_TARGET_DIR", target().join("standalone"));
    command
}

/// The reference engine, optimised and able to download models. It lacks only ZeroMQ, which is slow
/// to build.
pub fn engine() -> Command {
    engine_with(&["hub", "cuda", "redis"])
}

/// The reference engine, optimised, with these features of `infermem-demo`.
pub fn engine_with(features: &[&str]) -> Command {
    cargo(&format!("run --locked --release -p infermem-demo -F {} --", features.join(",")))
}

fn cargo_on(folder: &Path, args: &str) -> Command {
    let mut command = bare();
    let mut args = args.split_whitespace();
    command.args(args.next()).arg("--manifest-path").arg(folder.join("Cargo.toml")).args(args);
    command
}

/// Cargo, with no arguments yet.
pub fn bare() -> Command {
    outside_cargo(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// A program that may build Rust code.
pub fn outside_cargo(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // `cargo run` sets these for xtask itself. Some build scripts watch them, and would rebuild
    // whenever xtask and a plain cargo command took turns.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// The program that one of cargo's artifacts is, if it is a test.
pub fn test_executable(artifact: &Value) -> Option<&Path> {
    artifact["executable"].as_str().filter(|_| artifact["profile"]["test"] == true).map(Path::new)
}

/// Ways to run a command that fail if it does.
pub trait Run {
    fn run(&mut self) -> Result<()>;

    /// Parses what it prints.
    fn json(&mut self) -> Result<Value>;

    /// What a cargo build made, as cargo describes it.
    fn artifacts(&mut self) -> Result<Vec<Value>>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| describe(self))?;
        check(self, status)
    }

    fn json(&mut self) -> Result<Value> {
        serde_json::from_slice(&stdout(self)?)
            .with_context(|| format!("the output of {}", describe(self)))
    }

    fn artifacts(&mut self) -> Result<Vec<Value>> {
        let output = stdout(self.arg("--message-format=json-render-diagnostics"))?;
        let mut messages: Vec<Value> =
            serde_json::Deserializer::from_slice(&output).into_iter().collect::<Result<_, _>>()?;
        messages.retain(|message| message["reason"] == "compiler-artifact");
        Ok(messages)
    }
}

fn stdout(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| describe(command))?;
    check(command, output.status).map(|()| output.stdout)
}

fn check(command: &Command, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "{} ended with {status}", describe(command));
    Ok(())
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default();
    let words = Vec::from_iter([program].into_iter().chain(command.get_args().next()));
    format!("`{}`", words.join(" ".as_ref()).display())
}
