//! The bookkeeping of blocks that leave the pool or come back: tiers, swapping and hand-off.
//!
//! The manager moves no bytes. It says which blocks to copy and what they are called, and keeps
//! them from reuse until you say that the copy is over. `KvCache` in the `infermem` crate does all
//! of this by itself; these verbs are for an engine that owns its memory.
//!
//! | To | Start with | Copy | End with |
//! |---|---|---|---|
//! | Fill a tier | [`lease_unsaved`](KvManager::lease_unsaved) | out of a [`Lease`] | [`end_lease`](KvManager::end_lease) |
//! | Hit in a tier | [`expect_load`](KvManager::expect_load), [`begin_load`](KvManager::begin_load) | into a [`Load`] | [`finish_load`](KvManager::finish_load), [`stop_loading`](KvManager::stop_loading) |
//! | Take a sequence out | [`lease_sequence`](KvManager::lease_sequence) | out of a [`Lease`] | [`end_lease`](KvManager::end_lease) |
//! | Bring a sequence in | [`begin_restore`](KvManager::begin_restore) | into a [`Load`] | as for a hit |
//!
//! Every copy must come after the steps that were prepared before it was started.
//!
//! ```
//! use std::collections::HashSet;
//! use infermem_kv::{KvManager, Prompt};
//!
//! let (tokens, mut tier) = ([1, 2, 3, 4, 5], HashSet::new());
//! let mut kv = KvManager::builder(8, 4).num_tiers(1).build()?;
//! let seq = kv.admit(Prompt::new(&tokens))?;
//! kv.reserve(&seq, 5)?;
//! kv.commit(&seq, &tokens)?;
//! kv.release(seq)?;
//! while let Some(lease) = kv.lease_unsaved(0, 64) {
//!     tier.extend(lease.names().to_vec()); // and copy out of `lease.blocks()`
//!     kv.end_lease(lease)?;
//! }
//!
//! let mut kv = KvManager::builder(8, 4).num_tiers(1).build()?;
//! let seq = kv.admit(Prompt::new(&tokens))?;
//! if let Some(wanted) = kv.expect_load(&seq, Prompt::new(&tokens))? {
//!     let load = kv.begin_load(&wanted, |index| tier.contains(&wanted.names()[index]))?;
//!     // Copy `wanted.names()[index]` into `block`, for each of `load.blocks()`.
//!     kv.finish_load(load, |_| Some(0))?;
//!     kv.stop_loading(&seq)?;
//! }
//! assert_eq!(kv.num_committed(&seq)?, 4);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod digest;
mod lease;
mod load;
mod transcript;
mod wanted;

use std::collections::BTreeMap;

pub use self::{
    digest::{BlockName, Digest},
    lease::Lease,
    load::Load,
    transcript::Transcript,
    wanted::Wanted,
};
use crate::{
    BlockId, KvError, KvManager, Retention, Sequence, index::NodeId, sequence::next_owner,
};

/// The most lower tiers that a manager may have.
pub const MAX_TIERS: usize = 8;

/// What one lease or load keeps from reuse.
#[derive(Debug, Default)]
pub(crate) struct Claim {
    /// Runs that it holds.
    pub(crate) nodes: Vec<NodeId>,
    /// Blocks of which it is a counted owner.
    pub(crate) blocks: Vec<BlockId>,
    pub(crate) sequence: Option<Sequence>,
}

/// Names a manager between two resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Era(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClaimId(Era, u64);

/// The leases and loads that have not ended.
#[derive(Debug)]
pub(crate) struct Transfers {
    era: Era,
    num_started: u64,
    pub(crate) claims: BTreeMap<ClaimId, Claim>,
}

impl Transfers {
    pub(crate) fn new() -> Self {
        Self { era: Era(next_owner()), num_started: 0, claims: BTreeMap::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.claims.len()
    }

    pub(crate) fn num_sequences(&self) -> usize {
        self.claims.values().filter(|claim| claim.sequence.is_some()).count()
    }

    fn next_number(&mut self) -> u64 {
        self.num_started += 1;
        self.num_started
    }

    fn insert(&mut self, claim: Claim) -> ClaimId {
        let id = ClaimId(self.era, self.next_number());
        self.claims.insert(id, claim);
        id
    }

    fn check_era(&self, era: Era) -> Result<(), KvError> {
        if era == self.era { Ok(()) } else { Err(KvError::Stale) }
    }
}

impl KvManager {
    /// The leases and loads that have not ended. While there are any, a full pool may get room
    /// without a preemption.
    pub fn num_transfers(&self) -> usize {
        self.transfers.len()
    }

    fn drop_claim(&mut self, Claim { nodes, blocks, sequence }: Claim) {
        blocks.into_iter().rev().for_each(|block| self.index.blocks.release(block));
        nodes.into_iter().for_each(|node| self.index.unhold(node));
        if let Some(sequence) = sequence {
            self.close(sequence, Retention::new());
        }
    }
}
