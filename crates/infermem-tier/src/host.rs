//! Blocks in pinned memory.

use std::fmt;
use std::sync::Mutex;

use lru::LruCache;

use crate::{Block, BlockPool, Key, Medium, Result, Store, lock};

/// A store in the host's pinned memory, which evicts the block used longest ago.
///
/// It keeps the very blocks that it is given, so a block crosses the bus once each way and is never
/// copied on the host. As a store it repeats what the device has, and several caches can share it.
/// For one cache, [`TierConfig::host_bytes`](crate::TierConfig::host_bytes) gets more hits from the
/// same memory, and `KvCache` uses that in place of a `HostStore` that it is given first and by value.
pub struct HostStore {
    budget_bytes: usize,
    contents: Mutex<Contents>,
}

struct Contents {
    blocks: LruCache<Key, Block>,
    used_bytes: usize,
}

impl HostStore {
    /// A store of at most `budget_bytes`. A cache pins that much when it is built.
    pub fn new(budget_bytes: usize) -> Self {
        Self {
            budget_bytes,
            contents: Mutex::new(Contents { blocks: LruCache::unbounded(), used_bytes: 0 }),
        }
    }
}

impl Store for HostStore {
    fn medium(&self) -> Medium {
        Medium::Host
    }

    fn contains(&self, keys: &[Key]) -> Result<Vec<bool>> {
        let blocks = &mut lock(&self.contents).blocks;
        // Backwards, so that a prefix is evicted from its end.
        let mut found = Vec::from_iter(keys.iter().rev().map(|key| blocks.get(key).is_some()));
        found.reverse();
        Ok(found)
    }

    fn get(&self, keys: &[Key], pool: &BlockPool) -> Result<Vec<Option<Block>>> {
        let found = {
            let blocks = &lock(&self.contents).blocks;
            Vec::from_iter(keys.iter().map(|key| blocks.peek(key).cloned()))
        };
        let deliver = |block: Block| {
            if block.buffer().device() == pool.device() {
                return Ok(block);
            }
            // It was put by a cache on another device.
            block.copy_into(pool)
        };
        let fits = |block: &Block| block.len_bytes() == pool.block_bytes();
        found.into_iter().map(|block| block.filter(fits).map(deliver).transpose()).collect()
    }

    fn put(&self, blocks: &[(Key, Block)], evicted: &mut Vec<Key>) -> Result<()> {
        let (mut guard, num_before) = (lock(&self.contents), evicted.len());
        let contents = &mut *guard;
        for (key, block) in blocks {
            if block.len_bytes() > self.budget_bytes {
                evicted.push(*key);
                continue;
            }
            let old = contents.blocks.put(*key, block.clone());
            contents.used_bytes += block.len_bytes();
            contents.used_bytes -= old.map_or(0, |old| old.len_bytes());
            while contents.used_bytes > self.budget_bytes
                && let Some((key, block)) = contents.blocks.pop_lru()
            {
                contents.used_bytes -= block.len_bytes();
                evicted.push(key);
            }
        }
        drop(guard);
        if evicted.len() > num_before {
            tracing::debug!(count = evicted.len() - num_before, "the host store evicted blocks");
        }
        Ok(())
    }

    fn clear(&self) -> Result<()> {
        let contents = &mut *lock(&self.contents);
        contents.blocks.clear();
        contents.used_bytes = 0;
        Ok(())
    }

    fn resident_bytes(&self) -> usize {
        self.budget_bytes
    }

    fn used_bytes(&self) -> Option<u64> {
        Some(lock(&self.contents).used_bytes as u64)
    }
}

impl fmt::Debug for HostStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostStore")
            .field("budget_bytes", &self.budget_bytes)
            .finish_non_exhaustive()
    }
}
