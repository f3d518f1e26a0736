//! Counters, as read-only records.

use infermem::{kv, tier};
use pyo3::prelude::*;

/// A class with these fields of a Rust struct, and perhaps some that are worked out from it.
macro_rules! record {
    (
        $(#[$doc:meta])* $name:ident from $source:ty { $($field:ident: $type:ty),* $(,)? }
        $(and $other:ident: $other_type:ty = $value:expr)?
    ) => {
        $(#[$doc])*
        #[pyclass(module = "infermem", frozen, get_all)]
        #[derive(Debug)]
        pub struct $name {
            $($other: $other_type,)?
            $($field: $type,)*
        }

        #[pymethods]
        impl $name {
            fn __repr__(&self) -> String {
                format!("{self:?}")
            }
        }

        impl From<$source> for $name {
            fn from(source: $source) -> Self {
                Self { $($other: $value(&source),)? $($field: source.$field,)* }
            }
        }
    };
}

record! {
    /// The blocks that hold nothing, that are cached and can be evicted, and that are in use.
    BlockCounts from kv::BlockCounts { free: usize, idle: usize, held: usize }
}

record! {
    /// What became of every prompt token so far: a hit, or a miss for one of four reasons.
    Stats from kv::Stats {
        prompt_tokens: u64,
        hit_tokens: u64,
        cold_tokens: u64,
        evicted_tokens: u64,
        outside_window_tokens: u64,
        unaligned_tokens: u64,
        evicted_blocks: u64,
        dropped_sequences: u64,
    } and hit_rate: f64 = kv::Stats::hit_rate
}

record! {
    /// What one tier has done. Each rank's part of a block counts as a block.
    TierStats from tier::TierStats {
        is_healthy: bool,
        used_bytes: Option<u64>,
        wanted_blocks: u64,
        found_blocks: u64,
        loaded_blocks: u64,
        loaded_bytes: u64,
        unreadable_blocks: u64,
        saved_blocks: u64,
        saved_bytes: u64,
        unsaved_blocks: u64,
        missed_blocks: u64,
        evicted_blocks: u64,
        errors: u64,
    } and medium: String = |stats: &tier::TierStats| stats.medium.to_string()
}
