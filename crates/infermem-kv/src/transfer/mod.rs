//! The bookkeeping of blocks that leave the pool or come back: tiers, swapping and hand-off.
//!
//! The manager moves no bytes and starts no thread. It says which blocks to copy, and keeps them
//! from reuse until you say that the copy is over. Most engines leave these verbs to `TieredManager`
//! in the `infermem-tier` crate, or to `KvCache`.
//!
//! | To | Start with | Copy | End with |
//! |---|---|---|---|
//! | Fill host memory | [`begin_offload`](KvManager::begin_offload) | out of an [`Offload`] | [`finish_offload`](KvManager::finish_offload) |
//! | Fill a store | [`begin_save`](KvManager::begin_save) | out of a [`Save`] | [`finish_save`](KvManager::finish_save) |
//! | Hit in either | [`expect_load`](KvManager::expect_load), [`begin_load`](KvManager::begin_load) | into a [`Load`] | [`finish_load`](KvManager::finish_load), [`stop_loading`](KvManager::stop_loading) |
//! | Take a sequence out | [`lease_sequence`](KvManager::lease_sequence) | out of a [`Lease`] | [`end_lease`](KvManager::end_lease) |
//! | Bring a sequence in | [`begin_restore`](KvManager::begin_restore) | into a [`Load`] | as for a hit |
//!
//! Every copy must come after the steps that were prepared before it was started.
//!
//! ```
//! use infermem_kv::{KvManager, Prompt};
//!
//! let mut kv = KvManager::builder(2, 4).host_blocks(8).build()?;
//! // Each prompt pushes the last off the device.
//! for (token, expected) in [(1, 0), (2, 0), (1, 4)] {
//!     let tokens = [token; 8];
//!     let seq = kv.admit(Prompt::new(&tokens))?;
//!     if let Some(wanted) = kv.expect_load(&seq, Prompt::new(&tokens))? {
//!         let load = kv.begin_load(&wanted, |_| false)?; // no store has anything
//!         // Copy `load.host_block(i)` into `load.blocks()[i]`.
//!         kv.finish_load(load, |_| Some(0))?;
//!     }
//!     assert_eq!(kv.stop_loading(&seq)?, expected);
//!     kv.reserve(&seq, 8 - expected)?;
//!     kv.commit(&seq, &tokens[expected..])?;
//!     kv.release(seq)?;
//!
//!     if let Some(offload) = kv.begin_offload(64) {
//!         // Copy each of `offload.blocks()`.
//!         kv.finish_offload(offload, |_| true)?;
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod digest;
mod layout;
mod lease;
mod load;
mod matched;
mod offload;
mod prefix;
mod save;
mod transcript;
mod wanted;

use std::collections::BTreeMap;

use self::matched::MatchedBlocks;
pub use self::{
    digest::{BlockName, Digest},
    layout::{BlockLayout, BlockPart, Resharding, ShardPiece},
    lease::Lease,
    load::Load,
    offload::Offload,
    prefix::Prefix,
    save::Save,
    transcript::{BlockPlace, Transcript},
    wanted::Wanted,
};
use crate::{
    BlockId, KvError, KvManager, Retention, Sequence, index::NodeId, sequence::next_owner,
};

/// The most lower tiers that a manager may have.
pub const MAX_TIERS: usize = 8;

/// What one transfer keeps from reuse until it ends.
#[derive(Debug, Default)]
pub(crate) struct Transfer {
    /// Runs that it holds.
    pub(crate) nodes: Vec<NodeId>,
    /// Device blocks on which it has a reference.
    pub(crate) blocks: Vec<BlockId>,
    /// Host blocks on which it has a reference.
    pub(crate) host_blocks: Vec<BlockId>,
    pub(crate) sequence: Option<Sequence>,
}

/// Names a manager between two resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Generation(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TransferId(Generation, u64);

/// The transfers that have not ended.
#[derive(Debug)]
pub(crate) struct Transfers {
    /// Names the manager.
    owner: u32,
    generation: Generation,
    num_started: u64,
    pub(crate) in_flight: BTreeMap<TransferId, Transfer>,
}

impl Transfers {
    pub(crate) fn new() -> Self {
        let owner = next_owner();
        Self { owner, generation: Generation(owner), num_started: 0, in_flight: BTreeMap::new() }
    }

    /// Makes stale whatever was handed out so far.
    pub(crate) fn next_generation(&mut self) {
        self.generation = Generation(next_owner());
    }

    pub(crate) fn len(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn num_sequences(&self) -> usize {
        self.in_flight.values().filter(|transfer| transfer.sequence.is_some()).count()
    }

    fn next_number(&mut self) -> u64 {
        self.num_started += 1;
        self.num_started
    }

    fn insert(&mut self, transfer: Transfer) -> TransferId {
        let id = TransferId(self.generation, self.next_number());
        self.in_flight.insert(id, transfer);
        id
    }

    fn check_generation(&self, generation: Generation) -> Result<(), KvError> {
        if generation == self.generation { Ok(()) } else { Err(KvError::Stale) }
    }
}

impl KvManager {
    /// The transfers that still hold blocks. While there are any, a full pool may get room
    /// without a preemption.
    pub fn num_transfers(&self) -> usize {
        self.transfers.len()
    }

    fn end_transfer(&mut self, Transfer { nodes, blocks, host_blocks, sequence }: Transfer) {
        host_blocks.into_iter().for_each(|block| self.index.host.release(block));
        blocks.into_iter().rev().for_each(|block| self.index.blocks.release(block));
        nodes.into_iter().for_each(|node| self.index.unhold(node));
        if let Some(sequence) = sequence {
            self.close(sequence, Retention::new());
        }
    }
}
