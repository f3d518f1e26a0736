use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use infermem_device::BoxError;
use infermem_kv::KvError;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Medium;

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
    Pool(infermem_pool::Error),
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

// By hand, since `#[from]` would make a source of a cause that the message has already.
impl From<infermem_pool::Error> for Error {
    fn from(cause: infermem_pool::Error) -> Self {
        Self::Pool(cause)
    }
}

/// Only its message crosses from a worker's process to the scheduler's.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::store)
    }
}

/// A [`TieredManager`](crate::TieredManager) or a [`Worker`](crate::Worker) cannot be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// Memory or threads could not be had.
    #[error(transparent)]
    Tier(#[from] Error),
    /// There are tiers, but nothing says which model's blocks they hold.
    #[error("tiers need the model's `fingerprint`, and it cannot be empty")]
    NoFingerprint,
    /// The layout is one shard of a model, and nothing says which.
    #[error("the layout is one of {num_shards} shards, so its stores need a rank below that")]
    #[non_exhaustive]
    NoRank {
        /// How many shards the model was divided into.
        num_shards: usize,
    },
    /// A worker was given a rank that it cannot have.
    #[error("rank {rank} is not in {expected:?}")]
    #[non_exhaustive]
    WrongRank {
        /// The rank.
        rank: usize,
        /// Those that would do.
        expected: Range<usize>,
    },
    /// The manager, the buffers or the stores are not as the config says.
    #[error("wrong {what}: got {given}, but the config needs {needed}")]
    #[non_exhaustive]
    Mismatch {
        /// What differs.
        what: &'static str,
        /// What it is.
        given: String,
        /// What it must be.
        needed: String,
    },
}

impl SetupError {
    pub(crate) fn check<T: PartialEq + Debug>(
        what: &'static str,
        given: T,
        needed: &T,
    ) -> Result<(), Self> {
        if given == *needed {
            return Ok(());
        }
        Err(Self::Mismatch { what, given: format!("{given:?}"), needed: format!("{needed:?}") })
    }
}

/// A worker refuses a plan, or a scheduler a report.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The two were built from different [configs](crate::TierConfig).
    #[error("the scheduler and the worker were built from different configs")]
    OtherConfig,
    /// The scheduler counts on blocks that this worker never had.
    #[error("this worker has missed earlier plans: call `replace_worker` on the scheduler first")]
    NewWorker,
    /// A plan was skipped or repeated.
    #[error("got plan {number}, but the next is {expected}: a worker needs every plan, in order")]
    #[non_exhaustive]
    OutOfOrder {
        /// The plan's number.
        number: u64,
        /// The number that was due.
        expected: u64,
    },
    /// A report was skipped or repeated.
    #[error(
        "got report {number} of rank {rank}, but the next is {expected}: the scheduler needs every report, in order"
    )]
    #[non_exhaustive]
    ReportOutOfOrder {
        /// The worker's first rank.
        rank: usize,
        /// The report's number.
        number: u64,
        /// The number that was due.
        expected: u64,
    },
    /// The worker serves another scheduler.
    #[error("the worker has started plans of another scheduler")]
    OtherScheduler,
}

/// A sequence could not be swapped or handed off. Nothing has changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TransferError {
    /// The manager refused.
    #[error(transparent)]
    Manager(#[from] KvError),
    /// A device failed, or memory ran out.
    #[error(transparent)]
    Copy(#[from] Error),
    /// The cache was not built with [swap space](crate::TierConfig::swap_bytes) for one block.
    #[error("the cache has no swap space: build it with `swap_bytes`")]
    NoSwapSpace,
    /// The swap space is too full, or too small.
    #[error(
        "the sequence has {needed_blocks} blocks, but {free_blocks} of the swap space's {num_blocks} are free"
    )]
    #[non_exhaustive]
    SwapFull {
        /// The sequence's blocks.
        needed_blocks: usize,
        /// The blocks that no swapped sequence has.
        free_blocks: usize,
        /// All the blocks of the swap space.
        num_blocks: usize,
    },
    /// Nothing says which model's blocks these are.
    #[error("the cache has no fingerprint: build it with one, and after a reset use `reset_to`")]
    NoFingerprint,
    /// The export has expired, has been read already, or is another cache's.
    #[error("the export has expired, has been read already, or is another cache's")]
    Expired,
    /// The message comes from a cache of another model or layout.
    #[error("the exporter's {field} is {theirs:?}, but this cache's is {ours:?}")]
    #[non_exhaustive]
    Different {
        /// The first thing that differs.
        field: &'static str,
        /// What it is here.
        ours: String,
        /// What it is in the message.
        theirs: String,
    },
    /// The message contradicts itself.
    #[error("the hand-off message is damaged in its {part}")]
    #[non_exhaustive]
    Damaged {
        /// Where.
        part: &'static str,
    },
    /// The message is not one of a hand-off, or is past the limits of the wire format.
    #[error("bad hand-off message: {0}")]
    Wire(infermem_wire::Error),
}

// By hand, since `#[from]` would make a source of a cause that the message has already.
impl From<infermem_wire::Error> for TransferError {
    fn from(cause: infermem_wire::Error) -> Self {
        Self::Wire(cause)
    }
}

impl TransferError {
    /// Whether the same call can succeed once other sequences have been released or swapped in.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Manager(error) => error.is_retryable(),
            Self::SwapFull { needed_blocks, num_blocks, .. } => needed_blocks <= num_blocks,
            _ => false,
        }
    }
}

/// A tier may lack some of what the device has cached.
#[derive(Debug, thiserror::Error)]
#[error("cannot flush the {medium} tier: {cause}")]
#[non_exhaustive]
pub struct FlushError {
    /// The tier's place among those given.
    pub tier: usize,
    /// Where it keeps its blocks.
    pub medium: Medium,
    /// What went wrong first.
    pub cause: Error,
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use infermem_wire::ErrorKind;

    use super::*;

    #[test]
    fn a_cause_that_is_in_the_message_is_not_a_source_too() {
        let cause = || infermem_wire::Error::from(ErrorKind::NoFrames);
        let error = TransferError::from(cause());
        assert!(error.to_string().ends_with(&cause().to_string()) && error.source().is_none());
    }
}
