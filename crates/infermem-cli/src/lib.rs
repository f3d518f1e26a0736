//! The `infermem` command.
//!
//! This library exists so that the project's benchmarks replay a trace exactly as the command
//! does. It is not an API, and may change in any release.

#![doc(hidden)]

#[cfg(target_os = "linux")]
pub mod alloc_trace;
pub mod explain;
pub mod input;
pub mod inspect;
mod markup;
mod model;
pub mod output;
pub mod plan;
pub mod replay;
pub mod report;
pub mod request_trace;
pub mod size;
mod table;
pub mod workload;
