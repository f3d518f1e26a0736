use crate::{BlockSpec, PublicBlock};

/// The result of a pool operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a pool operation failed. The pool is as it was before the call.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No public block is free now.
    #[error("no public block is free: {num_used} are used, and {num_pending} are still shared")]
    #[non_exhaustive]
    NoFreeBlocks {
        /// The blocks that are out.
        num_used: usize,
        /// The blocks that were freed, but that queued work or a handle still holds.
        num_pending: usize,
    },
    /// The public blocks have been allocated before.
    #[error("the pool already has its {num_blocks} public blocks")]
    #[non_exhaustive]
    AlreadyAllocated {
        /// How many it has.
        num_blocks: usize,
    },
    /// No private block of this spec was ever allocated.
    #[error("no private block of {spec} was allocated")]
    #[non_exhaustive]
    UnknownSpec {
        /// The spec asked for.
        spec: BlockSpec,
    },
    /// Every private block of this spec has been given out.
    #[error("all {num_blocks} private blocks of {spec} have been given out")]
    #[non_exhaustive]
    SpecExhausted {
        /// The spec asked for.
        spec: BlockSpec,
        /// How many were allocated.
        num_blocks: usize,
    },
    /// The device could not allocate the blocks.
    #[error("cannot allocate blocks of {spec}: {cause}")]
    #[non_exhaustive]
    Device {
        /// The spec of the block that failed, or of the last if they can never fit together.
        spec: BlockSpec,
        /// The device's reason.
        cause: infermem_device::Error,
    },
}

/// A block was given to a pool that it does not belong to. Here it is back.
#[derive(Debug, thiserror::Error)]
#[error("public block {} of {} does not belong to this pool", .0.id(), .0.spec())]
pub struct ForeignBlock(pub PublicBlock);
