//! The remote tier on real servers. The tests start and stop their own, and are otherwise ignored.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};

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
}

/// Gives the number of tests that ran.
fn test(target: &str, filter: &str) -> Result<usize> {
    // They mostly wait for their servers, so more can run at once than there are cores.
    let args = format!("--test {target} -- --ignored --test-threads 4 {filter}");
    let mut command = cargo(&format!("test --locked {PACKAGES} {args}"));
    let output = command.stderr(Stdio::inherit()).output().context("running cargo")?;
    let report = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "the tests ended with {}\n{report}", output.status);
    let count = report.lines().filter(|line| line.ends_with("... ok")).count();
    ensure!(count > 0, "no test ran");
    Ok(count)
}
