//! The remote tier on real servers. The tests start and stop their own, and are otherwise ignored.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use infermem_testredis::Server;

use super::Checks;
use crate::cargo::cargo;

const PACKAGES: &str = "--package infermem --package infermem-tier --features infermem/redis";

/// A name, a test target, and a filter.
const PARTS: [(&str, &str, &str); 4] = [
    ("the stores' suite, plain and with passwords, users, TLS and clusters", "remote", "suite::"),
    ("damage, expiry and restarts on one server", "remote", "server::"),
    ("a cluster that loses nodes and moves slots", "remote", "cluster::"),
    ("KvCache over servers that fail", "redis", ""),
];

pub fn run(checks: &mut Checks) {
    let version = match infermem_testredis::version() {
        Ok(version) => version,
        Err(error) => return checks.record("redis", Err(error)),
    };
    for (name, target, filter) in PARTS {
        let outcome = test(target, filter).map(|count| format!("{count} tests on {version}"));
        checks.record(&format!("redis: {name}"), outcome);
    }
    checks.record("redis: a scheduler and two ranks, through a restart and a kill", ranks());
}

/// Runs the example, which checks itself, and gives the blocks that it loaded from the server.
fn ranks() -> Result<String> {
    let server = Server::start()?;
    let args = format!("--example ranks -- --redis {}", server.url());
    let report = passing(&args)?;
    let counts = report.lines().filter_map(|line| line.split_once(" remote "));
    let num_blocks =
        counts.map(|(_, count)| count.trim().parse::<u64>()).sum::<Result<u64, _>>()?;
    ensure!(num_blocks > 0, "the example did not use the server\n{report}");
    Ok(format!("every byte was right, with {num_blocks} blocks from the server"))
}

/// Gives the number of tests that ran.
fn test(target: &str, filter: &str) -> Result<usize> {
    // They mostly wait for their servers, so more can run at once than there are cores.
    let args = format!("--test {target} -- --ignored --test-threads 4 {filter}");
    let report = passing(&args)?;
    let count = report.lines().filter(|line| line.ends_with("... ok")).count();
    ensure!(count > 0, "no test ran");
    Ok(count)
}

/// Runs `cargo test`, and gives what it printed if it passed.
fn passing(args: &str) -> Result<String> {
    let mut command = cargo(&format!("test --locked {PACKAGES} {args}"));
    let output = command.stderr(Stdio::inherit()).output().context("running cargo")?;
    let report = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "the tests ended with {}\n{report}", output.status);
    Ok(report.into_owned())
}
