use std::sync::Arc;
use std::time::Duration;

use infermem_device::BoxError;

/// The result of using a store.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a store, or a transfer to or from one, failed. A block that is missing or damaged is no
/// error, but a miss.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store's own medium failed.
    #[error("{0}")]
    Store(Arc<dyn std::error::Error + Send + Sync>),
    /// A device refused an allocation, a view or a copy.
    #[error(transparent)]
    Device(#[from] infermem_device::Error),
    /// The pinned memory of a [`BlockPool`](crate::BlockPool) could not be allocated.
    #[error("cannot allocate pinned memory: {0}")]
    Pool(#[from] infermem_pool::Error),
    /// A [`BlockPool`](crate::BlockPool) has too few blocks free.
    #[error("{needed_blocks} pinned blocks are needed, but {free_blocks} of {num_blocks} are free")]
    #[non_exhaustive]
    OutOfBlocks {
        /// How many were asked for.
        needed_blocks: usize,
        /// How many are free now.
        free_blocks: usize,
        /// How many the pool has. If they are too few, waiting cannot help.
        num_blocks: usize,
    },
    /// A worker thread could not be started.
    #[error("cannot start a worker thread: {0}")]
    Thread(Arc<std::io::Error>),
    /// A store did not finish in time.
    #[error("it did not finish within {0:?}")]
    TimedOut(Duration),
}

impl Error {
    /// Wraps a failure of a store's own medium.
    pub fn store(cause: impl Into<BoxError>) -> Self {
        Self::Store(cause.into().into())
    }
}
