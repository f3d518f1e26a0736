//! The log on standard error. The reference engine uses this file too.

use std::{env, io};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Shows warnings, what `RUST_LOG` asks for, and infermem's debug events if `is_verbose`.
pub fn to_stderr(is_verbose: bool) {
    let asked = env::var("RUST_LOG").unwrap_or_default();
    // Of two directives for one target, the later wins.
    let directives = ["warn"].into_iter().chain(asked.split(',').map(str::trim));
    let parsed =
        Vec::from_iter(directives.filter(|it| !it.is_empty())).join(",").parse::<Targets>();
    let mut filter = parsed.as_ref().cloned().unwrap_or(Targets::new().with_default(Level::WARN));
    if is_verbose && !filter.would_enable("infermem", &Level::DEBUG) {
        filter = filter.with_target("infermem", Level::DEBUG);
    }
    let lines = fmt::layer().with_writer(io::stderr).with_ansi(false).log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(lines).init();
    if let Err(error) = parsed {
        tracing::warn!(%error, "ignored RUST_LOG");
    }
}
