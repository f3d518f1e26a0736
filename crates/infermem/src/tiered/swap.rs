//! A preempted sequence, kept in pinned memory.

use std::fmt;
use std::sync::Arc;

use super::{Reading, end, settled_site, site};
use crate::kv::transfer::Transcript;
use crate::tier::{self, Block, internal::Ticket};
use crate::{KvCache, Sequence, TransferError};

/// A copy of a sequence in the cache's [swap space](crate::KvCacheBuilder::swap_bytes). Dropping it
/// gives the space back.
#[must_use = "dropping it discards the sequence's K and V"]
pub struct Swapped {
    transcript: Transcript,
    /// Each block's shards in turn.
    blocks: Vec<Block>,
    filling: Arc<Ticket>,
}

impl Swapped {
    /// The sequence's committed tokens.
    pub fn tokens(&self) -> &[u32] {
        self.transcript.tokens()
    }
}

impl fmt::Debug for Swapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Swapped").field("num_tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}

impl KvCache {
    /// Starts copying a sequence with no step under way to the swap space. Release the sequence
    /// next: its blocks become available once the copy has ended.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use infermem::{DType, Device, KvCache, KvLayout, Prompt};
    /// # let layout = KvLayout::new(2, 2, 64, DType::BF16);
    /// let mut cache = KvCache::builder(&Device::host(), layout).num_blocks(8).swap_bytes(1 << 20).build()?;
    /// # let seq = cache.admit(Prompt::new(&[7; 20]))?;
    /// # cache.reserve(&seq, 20)?;
    /// # cache.commit(&seq, &[7; 20])?;
    /// let swapped = cache.swap_out(&seq)?;
    /// cache.release(seq)?;
    ///
    /// let seq = cache.swap_in(&swapped)?;
    /// while cache.poll_load(&seq)?.is_pending() {
    ///     cache.wait(Duration::from_millis(10));
    /// }
    /// assert_eq!(cache.num_committed(&seq)?, 20);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn swap_out(&mut self, sequence: &Sequence) -> Result<Swapped, TransferError> {
        let tiered = self.tiered.as_mut().ok_or(TransferError::NoSwapSpace)?;
        let site = settled_site(&self.manager, &mut self.shards)?;
        let (transcript, lease) = self.manager.lease_sequence(sequence)?;
        let ids = Vec::from_iter(lease.blocks().iter().map(|block| block.index()));
        let by_shard = tiered.swap_pools.iter().map(|pool| pool.take_many(ids.len()));
        let by_shard = match by_shard.collect::<tier::Result<Vec<_>>>() {
            Ok(by_shard) => by_shard,
            Err(error) => {
                end(&mut self.manager, lease);
                return Err(match error {
                    tier::Error::OutOfBlocks { num_blocks: 0, .. } => TransferError::NoSwapSpace,
                    tier::Error::OutOfBlocks { needed_blocks, free_blocks, num_blocks, .. } => {
                        TransferError::SwapFull { needed_blocks, free_blocks, num_blocks }
                    }
                    other => other.into(),
                });
            }
        };
        let shards_of = |index: usize| by_shard.iter().map(move |blocks| blocks[index].clone());
        let blocks = Vec::from_iter((0..ids.len()).flat_map(shards_of));
        let filling = Arc::new(tiered.tiers.swap_out(&site, &ids, &blocks));
        tiered.leases.push(Reading { lease, ticket: Arc::clone(&filling), tier: None });
        Ok(Swapped { transcript, blocks, filling })
    }

    /// Starts a sequence from a swapped one, copying back what is no longer cached.
    /// [`poll_load`](Self::poll_load) tells when it can run.
    pub fn swap_in(&mut self, swapped: &Swapped) -> Result<Sequence, TransferError> {
        let site = site(&self.shards)?;
        let (sequence, load, tiered) = self.begin_restore(&swapped.transcript)?;
        let num_shards = tiered.swap_pools.len();
        let (mut ids, mut blocks) = (Vec::new(), Vec::new());
        for &(index, block) in load.blocks() {
            ids.push(block.index());
            blocks.extend_from_slice(&swapped.blocks[index * num_shards..][..num_shards]);
        }
        let ticket = tiered.tiers.swap_in(&site, &ids, &blocks, &swapped.filling);
        tiered.await_restore(&sequence, load, ticket);
        Ok(sequence)
    }
}
