//! The `infermem` command, run as a user would.

mod folder;
mod inspect;
mod logs;
#[cfg(target_os = "linux")]
mod memory_limit;
mod model;
mod plan;
mod real_models;
mod replay;
mod report;
