//! What the scheduler tells its workers, and what they answer.
//!
//! Both are plain data. They are for a scheduler and workers of one release that trust each other,
//! and are not a format to store.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use infermem_kv::transfer::{Digest, Prefix};
use serde::{Deserialize, Serialize};

use crate::{Checksum, Error, Namespace, TierStats};

/// The threads that read each store.
pub(crate) const NUM_READERS: usize = 2;

/// Numbers a scheduler's transfers, in the order in which they were planned.
pub(crate) type TransferId = u64;

/// The transfers that every [`Worker`](crate::Worker) is to start or stop, from
/// [`take_transfers`](crate::TieredManager::take_transfers). It holds tokens and salts of prompts.
#[derive(Clone, Serialize, Deserialize)]
#[must_use = "every worker must start every plan"]
pub struct Plan {
    /// The [digest](crate::TierConfig::digest) of the scheduler's config.
    pub(crate) config: u64,
    pub(crate) scheduler: u64,
    /// How many plans came before it.
    pub(crate) number: u64,
    /// The ranks whose new workers start with this plan. It counts on nothing in their memory.
    pub(crate) joining: Vec<usize>,
    /// Whether to report the tags by which events name stored blocks.
    pub(crate) wants_tags: bool,
    /// Copies within the device, from the first id to the second, that come before the transfers.
    pub(crate) copies: Vec<(u32, u32)>,
    pub(crate) started: Vec<(TransferId, Task)>,
    pub(crate) cancelled: Vec<TransferId>,
}

impl Plan {
    /// Whether it starts and stops nothing. Workers must still get it.
    pub fn is_empty(&self) -> bool {
        self.started.is_empty() && self.cancelled.is_empty()
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let started = Vec::from_iter(self.started.iter().map(|(id, task)| (id, task.name())));
        f.debug_struct("Plan")
            .field("number", &self.number)
            .field("started", &started)
            .field("cancelled", &self.cancelled)
            .finish_non_exhaustive()
    }
}

/// A prompt's blocks in one store: all that a worker needs to compute their keys.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredPrompt {
    /// The store's place among the stores.
    pub(crate) store: usize,
    pub(crate) namespace: Namespace,
    pub(crate) prefix: Arc<Prefix>,
}

/// A block on the device, and its place in the pinned memory of the host tier and the swap space.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PinnedCopy {
    /// The block's place in the transfer's [`Outcome::done`].
    pub(crate) at: u32,
    pub(crate) id: u32,
    pub(crate) slot: u32,
}

/// A block on the device, and its index in a [`Prefix`].
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StoreCopy {
    pub(crate) at: u32,
    pub(crate) id: u32,
    pub(crate) index: u32,
}

/// One transfer, as a worker sees it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Tell which blocks the store has. The device has the first `num_cached`.
    Lookup {
        blocks: StoredPrompt,
        num_cached: usize,
    },
    /// Copy blocks to the device.
    Load {
        from_host: Vec<PinnedCopy>,
        from_stores: Vec<(StoredPrompt, Vec<StoreCopy>)>,
    },
    /// Copy blocks to host memory.
    Offload(Vec<PinnedCopy>),
    /// Give the store the blocks with these indices, which are `ids` on the device. A check asks
    /// the store first, and may have no `ids`.
    Save {
        blocks: StoredPrompt,
        indices: Vec<u32>,
        ids: Vec<u32>,
        is_check: bool,
    },
    /// Make durable what the store was given, and tell its first failure since the last time.
    Sync {
        store: usize,
    },
    /// Empty the store.
    Clear {
        store: usize,
    },
    SwapOut(Vec<PinnedCopy>),
    /// Copy back what the transfer `out` swapped out.
    SwapIn {
        blocks: Vec<PinnedCopy>,
        out: TransferId,
    },
    /// Report the bytes of blocks, each given by its id, its group and its written slots.
    Export {
        blocks: Vec<(u32, usize, usize)>,
        namespace: Namespace,
    },
    Import(Arc<Import>),
}

/// The blocks of a hand-off message, and where they go.
#[derive(Serialize, Deserialize)]
pub(crate) struct Import {
    /// The exporter's number of ranks.
    pub(crate) num_ranks: usize,
    pub(crate) namespace: Namespace,
    pub(crate) bytes: Bytes,
    pub(crate) checksums: Vec<Checksum>,
    /// The position and group of each of the exporter's blocks.
    pub(crate) sources: Vec<(usize, usize)>,
    /// The id, position and group of each block to fill.
    pub(crate) blocks: Vec<(u32, usize, usize)>,
}

impl Task {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Lookup { .. } => "lookup",
            Self::Load { .. } => "load",
            Self::Offload(_) => "offload",
            Self::Save { is_check: false, .. } => "save",
            Self::Save { .. } => "check",
            Self::Sync { .. } => "sync",
            Self::Clear { .. } => "clear",
            Self::SwapOut(_) => "swap out",
            Self::SwapIn { .. } => "swap in",
            Self::Export { .. } => "export",
            Self::Import(_) => "import",
        }
    }

    /// How many of the device's blocks it reads or writes.
    pub(crate) fn num_blocks(&self) -> usize {
        match self {
            Self::Lookup { .. } | Self::Sync { .. } | Self::Clear { .. } => 0,
            Self::Load { from_host, from_stores } => {
                from_host.len() + from_stores.iter().map(|(_, blocks)| blocks.len()).sum::<usize>()
            }
            Self::Offload(blocks) | Self::SwapOut(blocks) | Self::SwapIn { blocks, .. } => {
                blocks.len()
            }
            Self::Save { ids, .. } => ids.len(),
            Self::Export { blocks, .. } => blocks.len(),
            Self::Import(import) => import.blocks.len(),
        }
    }
}

/// What has ended on one [`Worker`](crate::Worker) since its last report, and how its stores are.
/// Give every one to [`finish_transfers`](crate::TieredManager::finish_transfers), in order.
#[derive(Clone, Serialize, Deserialize)]
#[must_use = "blocks stay held until the scheduler has every worker's report"]
pub struct Report {
    pub(crate) config: u64,
    /// Whose plans the worker has started, if any.
    pub(crate) scheduler: Option<u64>,
    pub(crate) ranks: Range<usize>,
    /// How many reports came before it, since the worker's first plan.
    pub(crate) number: u64,
    /// The number of the next plan that the worker expects, or 0 before its first.
    pub(crate) next_plan: u64,
    pub(crate) ended: Vec<(TransferId, Outcome)>,
    /// Absent if it is as in the last report.
    pub(crate) status: Option<Status>,
    /// A store, and the tags of blocks that it has lost.
    pub(crate) dropped: Vec<(usize, Vec<u64>)>,
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("ranks", &self.ranks)
            .field("ended", &Vec::from_iter(self.ended.iter().map(|(id, _)| id)))
            .finish_non_exhaustive()
    }
}

/// How one transfer ended on one worker, which no longer touches its blocks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// For each block, whether it was copied or found, for all the worker's ranks. Those past the end
    /// were not.
    pub(crate) done: Vec<bool>,
    pub(crate) error: Option<Error>,
    /// Whether the store has answered a check. If not, `done` says nothing.
    pub(crate) is_answered: bool,
    /// The last digest of a save's prefix.
    pub(crate) digest: Option<Digest>,
    /// The first rank's tag for some of the blocks, each with its place in `done`.
    pub(crate) tags: Vec<(u32, u64)>,
    /// The bytes of an export, from each worker.
    pub(crate) rows: Vec<Rows>,
}

impl Outcome {
    pub(crate) fn is_done(&self, at: usize) -> bool {
        self.done.get(at) == Some(&true)
    }

    /// Merges in another worker's outcome. A block is done only if it is done on both.
    pub(crate) fn merge(&mut self, mut other: Self) {
        self.done.truncate(other.done.len());
        self.done.iter_mut().zip(other.done).for_each(|(ours, theirs)| *ours &= theirs);
        self.error = self.error.take().or(other.error);
        self.is_answered &= other.is_answered;
        self.digest = self.digest.or(other.digest);
        self.tags.append(&mut other.tags);
        self.rows.append(&mut other.rows);
    }
}

/// A worker's part of an export: each block's bytes for each of its ranks in turn.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rows {
    pub(crate) ranks: Range<usize>,
    pub(crate) bytes: Bytes,
    pub(crate) checksums: Vec<Checksum>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Status {
    /// How many of the worker's ranks have bytes that no earlier one of them repeats.
    pub(crate) num_distinct_ranks: usize,
    pub(crate) stores: Vec<StoreStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoreStatus {
    pub(crate) stats: TierStats,
    /// By [`Purpose`].
    pub(crate) calls: [Calls; 3],
    /// The load for which each read thread is reading it now.
    pub(crate) reading_for: [Option<TransferId>; NUM_READERS],
    /// The blocks in the store's staging memory.
    pub(crate) staged_blocks: usize,
    /// Whether a save has given up waiting for room there, and the store has taken nothing since.
    pub(crate) is_stalled: bool,
}

/// What a call on a store is for. Each has threads of its own, so none waits behind another.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Lookup,
    Read,
    Write,
}

/// Counts the calls on a store for one purpose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Calls {
    pub(crate) started: u64,
    pub(crate) ended: u64,
    pub(crate) failed: u64,
}
