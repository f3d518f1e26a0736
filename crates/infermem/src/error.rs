//! What can go wrong in the façade.

use thiserror::Error;

use crate::{DType, device, kv};

/// A [`KvLayout`](crate::KvLayout) describes no storage that can exist.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayoutError {
    /// A dimension is too small or too large.
    #[error("{name} is {value}, but must be from 1 to {max}")]
    #[non_exhaustive]
    OutOfRange {
        /// The dimension.
        name: &'static str,
        /// What it was.
        value: usize,
        /// The most that it may be.
        max: usize,
    },
    /// The split format packs keys in 16-byte vectors.
    #[error("the split format needs heads of a multiple of 16 bytes, not {head_dim} × {dtype}")]
    #[non_exhaustive]
    UnalignedHead {
        /// Elements in a head.
        head_dim: usize,
        /// Their type.
        dtype: DType,
    },
    /// The heads can be neither divided among the shards nor repeated evenly on them.
    #[error("{num_kv_heads} KV heads cannot be spread evenly over {num_shards} shards")]
    #[non_exhaustive]
    UnevenShards {
        /// Heads in the model.
        num_kv_heads: usize,
        /// Devices given.
        num_shards: usize,
    },
}

/// A [`KvCache`](crate::KvCache) cannot be built. Whatever was allocated has been freed.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The layout is not valid.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The manager's settings are not valid.
    #[error(transparent)]
    Manager(#[from] kv::ConfigError),
    /// A device refused.
    #[error(transparent)]
    Device(#[from] device::Error),
    /// Nothing says how large the cache is.
    #[error("the cache has no size: give `budget_bytes`, `num_blocks` or `storage`")]
    NoSize,
    /// The budget or the adopted storage does not hold the null block and one more.
    #[error(
        "{available_bytes} bytes a device is too little: the smallest cache takes {needed_bytes}"
    )]
    #[non_exhaustive]
    TooSmall {
        /// The budget, or what the shortest adopted buffer allows.
        available_bytes: usize,
        /// The least that would do.
        needed_bytes: usize,
    },
    /// The wrong number of streams or buffers was given.
    #[error("{given} {what} were given, but the cache needs {needed}")]
    #[non_exhaustive]
    WrongCount {
        /// What was counted.
        what: &'static str,
        /// How many there were.
        given: usize,
        /// How many there must be.
        needed: usize,
    },
    /// A stream is not of its shard's device.
    #[error("the stream for shard {shard} belongs to another device")]
    #[non_exhaustive]
    ForeignStream {
        /// The shard.
        shard: usize,
    },
    /// Memory that the engine allocated was also asked to be resizable.
    #[error("adopted storage cannot be resized")]
    ResizableStorage,
    /// Two adopted buffers have bytes in common.
    #[error("storage buffers {first} and {second} overlap")]
    #[non_exhaustive]
    OverlappingStorage {
        /// One buffer's position in the list.
        first: usize,
        /// The other's.
        second: usize,
    },
}

/// A step could not be prepared. Nothing has changed, so it can be tried again.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum PrepareError {
    /// The manager refused the batch.
    #[error(transparent)]
    Manager(#[from] kv::KvError),
    /// A block copy could not be queued.
    #[error(transparent)]
    Device(#[from] device::Error),
}

/// A cache could not be resized, and is as it was.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum ResizeError {
    /// The cache was not built to be [resizable](crate::KvCacheBuilder::resizable).
    #[error("the cache has a fixed size: build it with `resizable`")]
    Fixed,
    /// The size is 0, or more than the cache has addresses for.
    #[error("cannot resize to {num_blocks} blocks: the cache can have from 1 to {max_blocks}")]
    #[non_exhaustive]
    OutOfRange {
        /// The size asked for.
        num_blocks: usize,
        /// The most that it can have.
        max_blocks: usize,
    },
    /// A device has no more memory, or its stream has failed.
    #[error(transparent)]
    Device(#[from] device::Error),
}
