//! The native half of the Python package `infermem`.
//!
//! It only converts: each class wraps the Rust type of the same name. The doc comments of classes
//! and methods are Python's docstrings, and `python/infermem/_infermem.pyi` has their types.

#![expect(missing_debug_implementations, reason = "no Rust code can use these types")]

mod array;
mod error;
mod events;
mod group;
mod list;
#[path = "../../infermem-cli/src/log.rs"]
mod log;
mod manager;
mod metadata;
mod prompt;
mod stats;
mod tier_config;
mod tiered;
mod worker;

use pyo3::prelude::*;

/// The native half of `infermem`. Import from that.
#[pymodule]
mod _infermem {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        events::Translator,
        group::Group,
        manager::{KvManager, PinnedPrefix, Sequence},
        metadata::{Metadata, Step},
        prompt::{Adapter, Media, Prompt},
        stats::{BlockCounts, Stats, TierStats},
        tier_config::TierConfig,
        tiered::TieredManager,
        worker::Worker,
    };

    /// Writes the library's log to standard error, from `level` up: "error", "warn", "info" or "debug".
    ///
    /// The tiers' threads log without waiting for Python, so this does not go through `logging`.
    /// `RUST_LOG` can ask for more. Only the first call in a process has an effect.
    #[pyfunction]
    #[pyo3(signature = (level = "warn"))]
    fn log_to_stderr(level: &str) -> PyResult<()> {
        crate::log::to_stderr(level.parse().map_err(crate::error::bad_config)?);
        Ok(())
    }
}
