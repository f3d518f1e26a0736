//! Cross attention's cached blocks.
//!
//! They depend on the media alone, so they are found by an [`EncoderKey`] and not in the tree. All
//! the blocks of one key are held, and evicted, together. The cache is one of their counted owners.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{BlockId, blocks::Blocks, prompt::EncoderKey};

#[derive(Debug)]
struct Entry {
    /// Those of each cross-attention group in turn.
    blocks: Vec<BlockId>,
    /// The tick at which its last holder let go.
    idle_since: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct CrossCache {
    entries: HashMap<Arc<EncoderKey>, Entry>,
    idle: BTreeMap<u64, Arc<EncoderKey>>,
    num_idle_blocks: usize,
}

impl CrossCache {
    #[inline]
    pub(crate) fn num_idle_blocks(&self) -> usize {
        self.num_idle_blocks
    }

    /// Makes the caller an owner of the blocks for `key`, if they are cached.
    pub(crate) fn hold(&mut self, key: &EncoderKey, blocks: &mut Blocks) -> Option<&[BlockId]> {
        let entry = self.entries.get_mut(key)?;
        if let Some(tick) = entry.idle_since.take() {
            self.idle.remove(&tick);
            self.num_idle_blocks -= entry.blocks.len();
        }
        entry.blocks.iter().for_each(|&block| blocks.share(block));
        Some(&entry.blocks)
    }

    /// Caches the caller's `written` blocks, unless there are some for `key` already.
    pub(crate) fn insert(
        &mut self,
        key: &Arc<EncoderKey>,
        written: Vec<BlockId>,
        blocks: &mut Blocks,
    ) {
        self.entries.entry(Arc::clone(key)).or_insert_with(|| {
            written.iter().for_each(|&block| blocks.share(block));
            Entry { blocks: written, idle_since: None }
        });
    }

    /// A sequence has released its blocks for `key`. If nobody holds the cached ones now, they
    /// become idle from `tick` on, or with no tick are freed.
    pub(crate) fn release(
        &mut self,
        key: &Arc<EncoderKey>,
        tick: Option<u64>,
        blocks: &mut Blocks,
    ) {
        let is_unheld =
            |entry: &&mut Entry| entry.idle_since.is_none() && !blocks.is_shared(entry.blocks[0]);
        let Some(entry) = self.entries.get_mut(key).filter(is_unheld) else { return };
        let Some(tick) = tick else { return self.remove(key, blocks) };
        entry.idle_since = Some(tick);
        self.idle.insert(tick, Arc::clone(key));
        self.num_idle_blocks += entry.blocks.len();
    }

    /// Whether some entry became idle before `tick`.
    #[inline]
    pub(super) fn is_idle_since(&self, tick: u64) -> bool {
        self.num_idle_blocks > 0 && self.idle.range(..tick).next().is_some()
    }

    pub(super) fn evict_oldest(&mut self, blocks: &mut Blocks) {
        if let Some(key) = self.idle.values().next().cloned() {
            self.remove(&key, blocks);
        }
    }

    /// Removes every entry that has such a block. Sequences that hold the blocks keep them.
    pub(super) fn evict_if(&mut self, blocks: &mut Blocks, is_unwanted: impl Fn(BlockId) -> bool) {
        let entries = self.entries.iter();
        let unwanted = entries.filter(|(_, entry)| entry.blocks.iter().any(|&b| is_unwanted(b)));
        // By block, since the map's order differs from run to run.
        let keys = BTreeMap::from_iter(unwanted.map(|(key, entry)| (entry.blocks[0], key.clone())));
        keys.values().for_each(|key| self.remove(key, blocks));
    }

    fn remove(&mut self, key: &EncoderKey, blocks: &mut Blocks) {
        let Some(entry) = self.entries.remove(key) else { return };
        if let Some(tick) = entry.idle_since {
            self.idle.remove(&tick);
            self.num_idle_blocks -= entry.blocks.len();
        }
        entry.blocks.into_iter().rev().for_each(|block| blocks.release(block));
    }

    #[cfg(test)]
    pub(crate) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.entries.values().flat_map(|entry| entry.blocks.iter().copied())
    }
}
