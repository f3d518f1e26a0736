//! The log on standard error. The reference engine and the Python package use this file too.

use std::{env, io};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Shows infermem's events from `level` up, and what `RUST_LOG` asks for. Only the first call in a
/// process has an effect.
pub fn to_stderr(level: Level) {
    let default = level.min(Level::WARN);
    let asked = env::var("RUST_LOG").unwrap_or_default();
    // Of two directives for one target, the later wins.
    let directives = [default.as_str()].into_iter().chain(asked.split(',').map(str::trim));
    let parsed =
        Vec::from_iter(directives.filter(|it| !it.is_empty())).join(",").parse::<Targets>();
    let mut filter = parsed.as_ref().cloned().unwrap_or(Targets::new().with_default(default));
    if level > default && !filter.would_enable("infermem", &level) {
        filter = filter.with_target("infermem", level);
    }
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(false).log_internal_errors(false);
    let is_first = tracing_subscriber::registry().with(filter).with(lines).try_init().is_ok();
    if is_first && let Err(error) = parsed {
        tracing::warn!(%error, "ignored RUST_LOG");
    }
}
