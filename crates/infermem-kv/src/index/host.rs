//! The blocks of host memory: which are free, who else reads them, and how many to copy ahead.

use std::collections::VecDeque;

use super::NodeId;
use crate::{BlockId, eviction::LeafQueue, stats::HostStats};

/// The margin is never less than this share of both places together, which costs next to no hits.
const LEAST_MARGIN_DIVISOR: usize = 64;
/// What the margin has grown shrinks by a factor of e while this many times the pool passes through the device.
const MARGIN_MEMORY_POOLS: f32 = 8.0;

/// Host blocks are numbered from 1 like the device's, so that [`BlockId::NULL`] can mean none.
#[derive(Debug, Default)]
pub(crate) struct Host {
    num_blocks: usize,
    free: Vec<BlockId>,
    /// For each id that has ever been used, the references besides its first owner's, and the sum
    /// of those. The first owner is whoever took the block, or the index once the block is listed.
    /// Only loads add references.
    extra_refs: Vec<u32>,
    num_extra_refs: usize,
    /// The leaves among the runs that are [leaving](super::Location::Leaving) the device.
    pub(crate) leaving: LeafQueue,
    /// The leaves among the runs that are only here.
    pub(crate) leaves: LeafQueue,
    /// Runs that were hit after they had been copied, and so may stay both on the device and here.
    /// Their copies are dropped first.
    pub(super) in_both: VecDeque<NodeId>,
    /// The device blocks of the leaving runs, and how many of those no copy holds.
    pub(crate) leaving_blocks: usize,
    pub(crate) idle_leaving_blocks: usize,
    pub(super) margin: Margin,
    /// The most positions that one reservation has had.
    pub(crate) largest_step_blocks: u32,
    pub(crate) evicted_blocks: u64,
    pub(super) missed_blocks: u64,
}

impl Host {
    pub(super) fn new(num_blocks: usize) -> Self {
        Self { num_blocks, extra_refs: vec![0], ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.num_blocks > 0
    }

    pub(crate) fn num_blocks(&self) -> usize {
        self.num_blocks
    }

    pub(crate) fn num_free(&self) -> usize {
        self.free.len() + self.num_blocks + 1 - self.extra_refs.len()
    }

    /// Takes a block. The caller has checked that one is free.
    #[inline]
    pub(super) fn take(&mut self) -> BlockId {
        self.free.pop().unwrap_or_else(|| {
            self.extra_refs.push(0);
            BlockId(self.extra_refs.len() as u32 - 1)
        })
    }

    #[inline]
    pub(crate) fn share(&mut self, block: BlockId) {
        self.extra_refs[block.index()] += 1;
        self.num_extra_refs += 1;
    }

    #[inline]
    pub(crate) fn release(&mut self, block: BlockId) {
        // The sum is usually 0, which avoids a cache miss on the block's own count.
        if self.num_extra_refs == 0 || self.extra_refs[block.index()] == 0 {
            return self.free.push(block);
        }
        self.extra_refs[block.index()] -= 1;
        self.num_extra_refs -= 1;
    }

    pub(crate) fn stats(&self) -> HostStats {
        HostStats {
            num_blocks: self.num_blocks,
            used_blocks: self.num_blocks - self.num_free(),
            evicted_blocks: self.evicted_blocks,
            missed_blocks: self.missed_blocks,
        }
    }

    #[cfg(test)]
    pub(crate) fn owners(&self) -> Vec<u32> {
        let mut owners = Vec::from_iter(self.extra_refs.iter().map(|further| further + 1));
        self.free.iter().for_each(|block| owners[block.index()] -= 1);
        owners
    }
}

/// How many of the device's blocks should be ready for reuse at no loss: free, or copied already.
///
/// A reservation that takes more than is ready evicts blocks uncopied, and loses them. But a copied
/// block is in both places, and adds nothing to the capacity. So the margin is small, grows by the
/// number of blocks that were evicted uncopied, and shrinks back slowly.
#[derive(Debug, Default)]
pub(super) struct Margin {
    extra_blocks: f32,
    /// The blocks that the device has evicted since the last update, and those that were not ready.
    pub(super) evicted_blocks: usize,
    pub(super) shortfall_blocks: usize,
}

impl Margin {
    /// Learns from the evictions since the last call.
    pub(super) fn update(&mut self, pool_blocks: usize) {
        let turnover = std::mem::take(&mut self.evicted_blocks) as f32 / pool_blocks as f32;
        let faded = self.extra_blocks / (1.0 + turnover / MARGIN_MEMORY_POOLS);
        let shortfall = std::mem::take(&mut self.shortfall_blocks) as f32;
        self.extra_blocks = (faded + shortfall).min(pool_blocks as f32);
    }

    pub(super) fn num_blocks(&self, pool_blocks: usize, host_blocks: usize) -> usize {
        let most = pool_blocks.min(host_blocks.div_ceil(2));
        ((pool_blocks + host_blocks) / LEAST_MARGIN_DIVISOR + self.extra_blocks as usize).min(most)
    }
}
