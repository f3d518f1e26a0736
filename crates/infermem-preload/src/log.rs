//! The log that `infermem trace` reads: a file for each process, named by its id, of lines like
//!
//! ```text
//! start VERSION
//! alloc ADDRESS SIZE RESERVED MEMORY-TYPE ALLOCATED-AS CALL
//! free ADDRESS SIZE RESERVED MEMORY-TYPE ALLOCATED-AS CALL
//! error MESSAGE
//! ```
//!
//! Each line is appended as it happens, so a crash loses nothing. The file is opened each time,
//! because a program may close any descriptor and then reuse its number.

use std::fs::{self, File};
use std::{env, fmt, io::Write, path::PathBuf, process, sync::OnceLock};

use infermem_hooks::{AllocEvent, AllocEventKind, Allocation};

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Starts the log if need be, and says whether the process is being traced.
pub(crate) fn start() -> bool {
    if FOLDER.get().is_none()
        && let Some(folder) = env::var_os("INFERMEM_TRACE_FOLDER")
        && FOLDER.set(folder.into()).is_ok()
    {
        append(format_args!("start {}", env!("CARGO_PKG_VERSION")));
    }
    FOLDER.get().is_some()
}

pub(crate) fn event(event: &AllocEvent) {
    let AllocEvent { address, size_bytes, memory_type, .. } = event;
    let Allocation { reserved_bytes, memory_type: allocated_as, label, .. } = &event.allocation;
    let kind = match event.kind {
        AllocEventKind::Alloc => "alloc",
        AllocEventKind::Free => "free",
        _ => return,
    };
    append(format_args!(
        "{kind} {address} {size_bytes} {reserved_bytes} {memory_type} {allocated_as} {label}"
    ));
}

pub(crate) fn error(error: &dyn fmt::Display) {
    append(format_args!("error {error}"));
}

fn append(line: fmt::Arguments<'_>) {
    let Some(folder) = FOLDER.get() else { return };
    let file =
        File::options().append(true).create(true).open(folder.join(process::id().to_string()));
    if file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())).is_err() {
        // The command takes the absence of this file to mean that lines were lost. Removing it needs
        // neither disk space nor a descriptor, whichever has run out.
        let _ = fs::remove_file(folder.join("complete"));
    }
}
