//! `infermem trace`: runs a program with the hooks preloaded, and reports its CUDA allocations.

mod launch;
mod preload;
mod report;
mod summary;

use std::{
    ffi::OsString,
    fs,
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};

use self::report::Report;
use crate::{
    output::{self, Destination},
    size::Bytes,
};

/// What to run, and where its report goes.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Write every event, the peak and the leaked bytes as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write id,lower,upper,size: each allocation is live over events [lower, upper)
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// The library to preload [default: libinfermem_preload.so beside this command]
    #[arg(long, value_name = "PATH")]
    preload: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Traces the program, and ends as it did: this does not return if a signal killed it.
pub fn run(options: &Options) -> Result<ExitCode> {
    let (program, arguments) = options.command.split_first().context("no program to run")?;
    let private = fs::Permissions::from_mode(0o700);
    let folder = tempfile::Builder::new().prefix("infermem-trace-").permissions(private).tempdir();
    let folder = folder.context("cannot make a temporary folder for the log")?;
    let logs = std::path::absolute(folder.path())?;
    // The library removes this if it ever fails to log.
    fs::write(logs.join("complete"), "")?;

    let mut command = Command::new(program);
    command.args(arguments).env("INFERMEM_TRACE_FOLDER", &logs);
    command.env("LD_PRELOAD", preload::variable(options.preload.as_deref(), &logs)?);
    // Opened before the program runs, so that a long run is never wasted.
    let json = options.json.as_deref().map(Destination::open).transpose()?;
    let csv = options.csv.as_deref().map(Destination::open).transpose()?;
    output::ensure_apart("--json and --csv", json.as_ref(), csv.as_ref())?;

    let (pid, status) = match launch::run(command) {
        Ok(ended) => ended,
        Err(error) => {
            say(&format!("error: cannot run {}: {error}\n", program.display()));
            // The statuses that a shell gives.
            return Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into());
        }
    };
    let reported = report(&logs, pid, json, csv);
    drop(folder);
    match reported {
        Err(error) if status.success() => return Err(error),
        Err(error) => say(&format!("error: {error:#}\n")),
        Ok(()) => {}
    }
    Ok(launch::pass_on(status))
}

fn report(
    logs: &Path,
    pid: u32,
    json: Option<Destination>,
    csv: Option<Destination>,
) -> Result<()> {
    let log = read_log(logs, pid)?;
    let mut report = Report::parse(&log)?;
    if !logs.join("complete").exists() {
        report.warnings.push("some events could not be logged, so the report is incomplete".into());
    }
    report.warnings.extend(children(logs, pid));
    say(&report.to_string());
    let json = json.map_or(Ok(()), |output| output.replace(|out| report.write_json(out)));
    let csv = csv.map_or(Ok(()), |output| output.replace(|out| report.write_csv(out)));
    json.and(csv)
}

fn read_log(logs: &Path, pid: u32) -> Result<String> {
    match fs::read_to_string(logs.join(pid.to_string())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        log => log.context("cannot read the log"),
    }
}

/// A line for each other process that allocated, lest a launcher's empty report mislead.
fn children(logs: &Path, program_pid: u32) -> Vec<String> {
    let entries = fs::read_dir(logs).into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut pids: Vec<u32> = pids.filter(|&pid| pid != program_pid).collect();
    pids.sort_unstable();
    let line = |pid| {
        let peak_bytes = Report::parse(&read_log(logs, pid).ok()?).ok()?.peak_bytes;
        (peak_bytes > 0).then(|| {
            format!("child process {pid} is not in the report; its peak was {}", Bytes(peak_bytes))
        })
    };
    pids.into_iter().filter_map(line).collect()
}

fn say(text: &str) {
    // There is nowhere left to report a failure to write this.
    let _ = io::stderr().write_all(text.as_bytes());
}
