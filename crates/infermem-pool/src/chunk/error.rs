/// The result of an operation on chunks.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a chunk or a fetcher failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The tensor would not fit even if the chunk were empty.
    #[error("the tensor needs a chunk of {needed_bytes} bytes, and this one has {capacity_bytes}")]
    #[non_exhaustive]
    TensorTooLarge {
        /// The smallest chunk that holds it.
        needed_bytes: usize,
        /// The chunk's capacity.
        capacity_bytes: usize,
    },
    /// The tensor does not fit behind the chunk's other tensors. It would fit in a new chunk.
    #[error("the tensor would fill the chunk to {needed_bytes} bytes, of {capacity_bytes}")]
    #[non_exhaustive]
    ChunkFull {
        /// The smallest chunk that holds them all.
        needed_bytes: usize,
        /// The chunk's capacity.
        capacity_bytes: usize,
    },
    /// The budget cannot hold the resident chunks and the largest step together.
    #[error(
        "a budget of {budget_bytes} bytes is too small: the resident chunks and the largest step \
         need {needed_bytes}"
    )]
    #[non_exhaustive]
    BudgetTooSmall {
        /// The smallest budget that will do.
        needed_bytes: usize,
        /// The budget given.
        budget_bytes: usize,
    },
    /// The fetcher has no step of this number.
    #[error("there is no step {step}: the fetcher has {num_steps}")]
    #[non_exhaustive]
    NoSuchStep {
        /// The step asked for.
        step: usize,
        /// How many there are.
        num_steps: usize,
    },
    /// The tensor is of another chunk, or was pushed after the fetcher was built.
    #[error("the tensor is of another chunk, or was pushed after the fetcher was built")]
    UnknownTensor,
    /// The tensor's chunk is neither resident nor part of the step that was fetched last.
    #[error("the tensor is not pinned: fetch step {step}, or another that uses it")]
    #[non_exhaustive]
    NotPinned {
        /// The first step that uses it.
        step: usize,
    },
    /// The blocks could not be allocated.
    #[error(transparent)]
    Pool(#[from] crate::Error),
    /// The device refused or failed an operation.
    #[error(transparent)]
    Device(#[from] infermem_device::Error),
}
