//! A server's process, which never outlives ours.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Names the server's program, if that is not `redis-server`.
pub const PROGRAM_VARIABLE: &str = "INFERMEM_REDIS_SERVER";

fn program() -> OsString {
    std::env::var_os(PROGRAM_VARIABLE).unwrap_or("redis-server".into())
}

fn advice() -> String {
    format!(
        "cannot run {}: install it with `apt-get install redis-server`, or set {PROGRAM_VARIABLE} \
         to a Redis or Valkey server's program",
        program().display()
    )
}

/// The server's name and version. If there is none, the error says how to install one.
pub fn version() -> Result<String> {
    let output = Command::new(program()).arg("--version").output().with_context(advice)?;
    ensure!(output.status.success(), advice());
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.split(" sha=").next().unwrap_or_default().trim().to_owned())
}

#[derive(Debug)]
pub(crate) struct Process {
    server: Child,
    /// Kills the server when its input closes, which is when we die without dropping this.
    watchdog: Option<Child>,
}

impl Process {
    pub(crate) fn spawn(args: &[String]) -> Result<Self> {
        let server = Command::new(program()).args(args).stdin(Stdio::null()).spawn();
        let mut process = Self { server: server.with_context(advice)?, watchdog: None };
        let mut watchdog = process.shell("read _; kill -KILL $0");
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        process.watchdog = Some(watchdog.process_group(0).spawn()?);
        Ok(process)
    }

    pub(crate) fn has_ended(&mut self) -> Result<bool> {
        Ok(self.server.try_wait()?.is_some())
    }

    pub(crate) fn signal(&self, name: &str) -> Result<()> {
        let status = self.shell(&format!("kill -{name} $0")).status()?;
        ensure!(status.success(), "cannot send SIG{name} to the server");
        Ok(())
    }

    /// In `script`, `$0` is the server's id.
    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script, &self.server.id().to_string()]);
        command
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // The watchdog goes first, so that it cannot kill whatever gets the server's id next.
        for child in self.watchdog.iter_mut().chain([&mut self.server]) {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
