//! One store as its workers use it: every call is watched, checked and counted.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;

use super::health::Calls;
use super::stats::{Count, TierStats};
use crate::{Block, BlockPool, Error, Key, Medium, Result, Store, lock};

/// What a call on a store is for. Each has a thread of its own, so none waits behind another.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    Find,
    Read,
    Write,
}

#[derive(Debug)]
pub(super) struct Tier {
    pub(super) store: Box<dyn Store>,
    /// By [`Purpose`].
    pub(super) calls: [Calls; 3],
    pub(super) num_lookups: AtomicUsize,
    /// Blocks that were accepted for saving, and are not yet stored or lost.
    pub(super) num_unwritten: AtomicUsize,
    pub(super) stats: Mutex<TierStats>,
    #[cfg(feature = "metrics")]
    pub(super) meters: super::meters::Meters,
    /// Keys that it has lost since the engine last asked.
    pub(super) dropped: Mutex<Vec<Key>>,
    /// The first failure to save, flush or clear that no flush has reported.
    pub(super) write_error: Mutex<Option<Error>>,
}

impl Tier {
    pub(super) fn new((_index, store): (usize, Box<dyn Store>)) -> Self {
        Self {
            calls: Default::default(),
            num_lookups: AtomicUsize::new(0),
            num_unwritten: AtomicUsize::new(0),
            stats: Mutex::new(TierStats::new(store.medium())),
            #[cfg(feature = "metrics")]
            meters: super::meters::Meters::new(_index, &*store),
            dropped: Mutex::default(),
            write_error: Mutex::default(),
            store,
        }
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.store.medium() == Medium::Host
    }

    pub(super) fn count(&self, what: Count, amount: usize) {
        lock(&self.stats).add(what, amount as u64);
        #[cfg(feature = "metrics")]
        self.meters.add(what, amount);
    }

    pub(super) fn call<T>(
        &self,
        purpose: Purpose,
        call: impl FnOnce(&dyn Store) -> Result<T>,
    ) -> Result<T> {
        let calls = &self.calls[purpose as usize];
        calls.start();
        let outcome = catch_unwind(AssertUnwindSafe(|| call(&*self.store)))
            .unwrap_or_else(|payload| Err(infermem_device::Error::from_panic(&*payload).into()));
        if let Err(error) = &outcome {
            tracing::warn!(tier = %self.store.medium(), ?purpose, %error, "a tier failed");
            self.count(Count::Errors, 1);
            if let Purpose::Write = purpose {
                lock(&self.write_error).get_or_insert_with(|| error.clone());
            }
        }
        #[cfg(feature = "metrics")]
        self.meters.measure(&*self.store);
        calls.end(outcome.is_err());
        outcome
    }

    /// Whether it has each key. A store that fails has none.
    pub(super) fn find(&self, keys: &[Key]) -> Vec<bool> {
        let mut found = self.call(Purpose::Find, |store| store.contains(keys)).unwrap_or_default();
        found.resize(keys.len(), false);
        found
    }

    /// Reads `keys`, which come one for each shard in turn.
    pub(super) fn read(&self, keys: &[Key], pools: &[BlockPool]) -> Result<Vec<Option<Block>>> {
        let mut blocks = vec![None; keys.len()];
        for (shard, pool) in pools.iter().enumerate() {
            let own = Vec::from_iter(keys.iter().skip(shard).step_by(pools.len()).copied());
            let found = self.call(Purpose::Read, |store| store.get(&own, pool))?;
            let fits = |block: &Block| block.len_bytes() == pool.block_bytes();
            let places = blocks.iter_mut().skip(shard).step_by(pools.len());
            places.zip(found).for_each(|(place, block)| *place = block.filter(fits));
        }
        Ok(blocks)
    }

    pub(super) fn write(&self, blocks: &[(Key, Block)]) {
        let mut evicted = Vec::new();
        match self.call(Purpose::Write, |store| store.put(blocks, &mut evicted)) {
            Ok(()) => {
                self.count(Count::SavedBlocks, blocks.len());
                self.count(
                    Count::SavedBytes,
                    blocks.iter().map(|(_, block)| block.len_bytes()).sum(),
                );
            }
            Err(error) => self.lose(&Vec::from_iter(blocks.iter().map(|(key, _)| *key)), error),
        }
        self.count(Count::EvictedBlocks, evicted.len());
        lock(&self.dropped).append(&mut evicted);
    }

    /// Notes blocks that were to be saved, and were not.
    pub(super) fn lose(&self, keys: &[Key], cause: Error) {
        self.count(Count::UnsavedBlocks, keys.len());
        lock(&self.dropped).extend(keys);
        lock(&self.write_error).get_or_insert(cause);
    }
}
