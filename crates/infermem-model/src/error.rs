//! What can be wrong with a layout.

use thiserror::Error;

use crate::DType;

/// A [`KvLayout`](crate::KvLayout) describes no storage that can exist, or its blocks cannot be
/// [built](crate::Sharding::pieces_from) from another's.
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
    /// An array's settings contradict each other, its span or the format.
    #[error("the array `{name}` {reason}")]
    #[non_exhaustive]
    BadArray {
        /// The array's name.
        name: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A layer does not say what it keeps, or shares a cache that is not there.
    #[error("layer {layer} {reason}")]
    #[non_exhaustive]
    BadLayer {
        /// The layer's index.
        layer: usize,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A block would end in the middle of an entry that stands for several tokens.
    #[error("the block size is {block_size}, but must be a multiple of {multiple}")]
    #[non_exhaustive]
    UnevenBlock {
        /// Tokens in a block.
        block_size: usize,
        /// Tokens in an entry.
        multiple: usize,
    },
    /// Two shardings are of different layouts.
    #[error("the source's layout differs from this one in `{field}`")]
    #[non_exhaustive]
    OtherLayout {
        /// The first of the names in [`describe`](crate::KvLayout::describe) whose values differ.
        field: &'static str,
    },
    /// An array does not say which of its bytes belong to which head.
    #[error(
        "`{name}` of layer {layer} cannot go from {from_shards} shards to {to_shards}: {reason}"
    )]
    #[non_exhaustive]
    CannotReshard {
        /// The layer's index.
        layer: usize,
        /// The tensor's name.
        name: String,
        /// The source's number of shards.
        from_shards: usize,
        /// The number of shards asked for.
        to_shards: usize,
        /// Why not.
        reason: &'static str,
    },
}

pub(crate) fn check(name: &'static str, value: usize, max: usize) -> Result<(), LayoutError> {
    if (1..=max).contains(&value) {
        Ok(())
    } else {
        Err(LayoutError::OutOfRange { name, value, max })
    }
}
