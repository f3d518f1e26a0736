//! What can go wrong in the façade.

use thiserror::Error;

use crate::{LayoutError, device, kv, tier};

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
    /// The tiers' memory or threads could not be had.
    #[error(transparent)]
    Tier(#[from] tier::Error),
    /// There are tiers, but nothing says which model's blocks they hold.
    #[error("tiers need the model's `fingerprint`, and it cannot be empty")]
    NoFingerprint,
    /// The layout is one [shard](crate::KvLayout::shard) of a model, and nothing says which.
    #[error("the layout is one shard of a model, so its stores need the cache's `rank` among them")]
    NoRank,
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
    /// The wrong number of streams, buffers or bytes was given.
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
    /// A [strided buffer](crate::StridedBuffer) cannot hold blocks as it says.
    #[error(
        "storage buffer {buffer} has {block_bytes} bytes of each block, but must have from 1 to its stride of {stride_bytes}"
    )]
    #[non_exhaustive]
    BadStride {
        /// The buffer's position in the list.
        buffer: usize,
        /// The bytes that a block has in it.
        block_bytes: usize,
        /// The distance between its blocks.
        stride_bytes: usize,
    },
    /// A tensor would not lie whole and aligned in one of the [strided buffers](crate::StridedBuffer).
    #[error("layer {layer}'s tensor `{name}` {reason} storage buffer {buffer}")]
    #[non_exhaustive]
    MisplacedTensor {
        /// The layer.
        layer: usize,
        /// The tensor's name.
        name: String,
        /// What is wrong.
        reason: &'static str,
        /// The position in the list of the buffer in which the tensor starts.
        buffer: usize,
    },
}

impl BuildError {
    pub(crate) fn check_count(what: &'static str, given: usize, needed: usize) -> Result<(), Self> {
        if given == needed { Ok(()) } else { Err(Self::WrongCount { what, given, needed }) }
    }
}

impl From<tier::SetupError> for BuildError {
    fn from(error: tier::SetupError) -> Self {
        match error {
            tier::SetupError::Tier(error) => Self::Tier(error),
            tier::SetupError::NoFingerprint => Self::NoFingerprint,
            tier::SetupError::NoRank { .. } => Self::NoRank,
            other => Self::Tier(tier::Error::store(other)),
        }
    }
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
