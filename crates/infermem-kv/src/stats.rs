//! Counters.

/// Where the pool's blocks are. The three add up to its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockCounts {
    /// Blocks that hold nothing.
    pub free: usize,
    /// Blocks that are cached and can be evicted.
    pub idle: usize,
    /// Blocks that a sequence, a pin or a transfer holds.
    pub held: usize,
}

/// What [host memory](crate::KvManagerBuilder::host_blocks) holds, and what it has lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostStats {
    /// Its size.
    pub num_blocks: usize,
    /// Blocks that hold a copy, or are being given one.
    pub used_blocks: usize,
    /// Blocks that it dropped or turned away for lack of room, and that the device no longer has.
    pub evicted_blocks: u64,
    /// Blocks that the device evicted before they could be copied, or whose copy failed.
    pub missed_blocks: u64,
}

/// What became of every prompt token so far: a hit, or a miss for one of four reasons.
///
/// A sequence is counted once it has committed its prompt, or at its release if it committed only
/// part. One that never starts is not counted, so retries leave no trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The sum of the next five.
    pub prompt_tokens: u64,
    /// Served from the cache.
    pub hit_tokens: u64,
    /// Not seen before, as far as the [history](crate::KvManagerBuilder::history_tokens) goes.
    pub cold_tokens: u64,
    /// Cached once, then evicted or expired. A larger pool would have served them.
    pub evicted_tokens: u64,
    /// Still indexed, but a window's blocks or a recurrent checkpoint were missing, the prompt
    /// allowed no longer hit, or the blocks were in host memory and were not loaded.
    pub outside_window_tokens: u64,
    /// In the last block of a prompt whose other blocks had all been seen. Hits are whole blocks,
    /// and the last token is always computed.
    pub unaligned_tokens: u64,
    /// Blocks evicted to make room.
    pub evicted_blocks: u64,
    /// Sequences whose handles were dropped, and which `advance` released.
    pub dropped_sequences: u64,
}

impl Stats {
    /// The fraction of prompt tokens served from the cache, or 0 before the first.
    pub fn hit_rate(&self) -> f64 {
        self.hit_tokens as f64 / self.prompt_tokens.max(1) as f64
    }
}
