//! What the allocator says about itself.

use std::ops::Range;
use std::sync::Arc;

/// The counters of a caching allocator. Reserved bytes are live, padding or cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The lengths of the buffers that a handle, queued work or a graph still holds.
    pub live_bytes: usize,
    /// What alignment and canaries add to them.
    pub padding_bytes: usize,
    /// What it holds for later buffers.
    pub cached_bytes: usize,
    /// What it has from the device.
    pub reserved_bytes: usize,
    /// The most that was live at once.
    pub peak_live_bytes: usize,
    /// The most that was reserved at once.
    pub peak_reserved_bytes: usize,
    /// The buffers that are live.
    pub num_live: usize,
    /// The buffers handed out so far, empty ones aside.
    pub num_allocations: u64,
    /// The allocations that made their stream wait for another.
    pub num_stream_waits: u64,
    /// The allocations that found no room, and had to wait for the streams on the host.
    pub num_retries: u64,
}

/// A buffer in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveBuffer {
    /// Its label.
    pub label: Arc<str>,
    /// Its first address.
    pub address: usize,
    /// Its length.
    pub len_bytes: usize,
}

/// The whole of a caching allocator at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its counters.
    pub stats: Stats,
    /// The live buffers, by address.
    pub live: Vec<LiveBuffer>,
    /// The addresses that have memory and no buffer, in order.
    pub cached: Vec<Range<usize>>,
}

impl Snapshot {
    /// The length of the longest cached range.
    pub fn largest_free_bytes(&self) -> usize {
        self.cached.iter().map(Range::len).max().unwrap_or(0)
    }
}
