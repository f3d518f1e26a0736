//! One store as a worker's threads use it: every call is watched, checked and counted.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use super::staging::Staging;
use crate::plan::{Purpose, StoreStatus, TransferId};
use crate::{Block, BlockPool, Error, Key, Medium, Result, Store, TierStats, lock};

pub(super) struct WatchedStore {
    pub(super) store: Box<dyn Store>,
    pub(super) staging: Staging,
    status: Mutex<StoreStatus>,
    /// The tags of the keys that it has lost since the last report.
    dropped: Mutex<Vec<u64>>,
    /// The first failure to save, sync or clear that no sync has reported.
    pub(super) write_error: Mutex<Option<Error>>,
}

impl StoreStatus {
    pub(crate) fn new(medium: Medium) -> Self {
        let (stats, calls) = (TierStats::new(medium), Default::default());
        Self { stats, calls, reading_for: Default::default(), staged_blocks: 0, is_stalled: false }
    }
}

impl WatchedStore {
    pub(super) fn new(store: Box<dyn Store>, staging_blocks: usize) -> Self {
        let mut status = StoreStatus::new(store.medium());
        status.stats.used_bytes = store.used_bytes();
        Self {
            store,
            staging: Staging::new(staging_blocks),
            status: status.into(),
            dropped: Mutex::default(),
            write_error: Mutex::default(),
        }
    }

    /// Brings `last` up to date, and tells whether that changed it.
    pub(super) fn update(&self, last: &mut StoreStatus) -> bool {
        let (staged_blocks, is_stalled) = self.staging.status();
        let status = StoreStatus { staged_blocks, is_stalled, ..*lock(&self.status) };
        std::mem::replace(last, status) != status
    }

    pub(super) fn count(&self, add: impl FnOnce(&mut TierStats)) {
        add(&mut lock(&self.status).stats);
    }

    pub(super) fn note_dropped(&self, keys: impl IntoIterator<Item = Key>) {
        lock(&self.dropped).extend(keys.into_iter().map(|key| key.tag()));
    }

    pub(super) fn take_dropped(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.dropped))
    }

    pub(super) fn call<T>(
        &self,
        purpose: Purpose,
        call: impl FnOnce(&dyn Store) -> Result<T>,
    ) -> Result<T> {
        lock(&self.status).calls[purpose as usize].started += 1;
        let call = || (call(&*self.store), self.store.used_bytes());
        let (outcome, used_bytes) =
            catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
                (Err(infermem_device::Error::from_panic(&*payload).into()), None)
            });
        if let Err(error) = &outcome {
            tracing::warn!(tier = %self.store.medium(), ?purpose, %error, "a tier failed");
        }
        let (status, has_failed) = (&mut *lock(&self.status), u64::from(outcome.is_err()));
        let calls = &mut status.calls[purpose as usize];
        (calls.ended, calls.failed) = (calls.ended + 1, calls.failed + has_failed);
        status.stats.errors += has_failed;
        status.stats.used_bytes = used_bytes.or(status.stats.used_bytes);
        outcome
    }

    /// A call whose failure the next sync reports.
    pub(super) fn write(&self, call: impl FnOnce(&dyn Store) -> Result<()>) -> bool {
        self.call(Purpose::Write, call).map_err(|error| self.fail_write(error)).is_ok()
    }

    pub(super) fn fail_write(&self, error: Error) {
        lock(&self.write_error).get_or_insert(error);
    }

    /// Whether it has each key.
    pub(super) fn contains(&self, purpose: Purpose, keys: &[Key]) -> Result<Vec<bool>> {
        let mut found = self.call(purpose, |store| store.contains(keys))?;
        found.resize(keys.len(), false);
        Ok(found)
    }

    /// Reads `parts` for a load, on the thread `reader`, each into the pool of its rank.
    pub(super) fn get(
        &self,
        reader: usize,
        load: TransferId,
        parts: &[(usize, Key)],
        pools: &[BlockPool],
    ) -> Result<Vec<Option<Block>>> {
        let mut blocks = vec![None; parts.len()];
        lock(&self.status).reading_for[reader] = Some(load);
        let read = pools.iter().enumerate().try_for_each(|(rank, pool)| {
            let own = || (0..parts.len()).filter(|&at| parts[at].0 == rank);
            let keys = Vec::from_iter(own().map(|at| parts[at].1));
            if !keys.is_empty() {
                let found = self.call(Purpose::Read, |store| store.get(&keys, pool))?;
                let fits = |block: &Block| block.len_bytes() == pool.block_bytes();
                if !found.iter().flatten().all(fits) {
                    tracing::warn!("a store gave a block of the wrong size");
                }
                own().zip(found).for_each(|(at, block)| blocks[at] = block.filter(fits));
            }
            Ok(())
        });
        lock(&self.status).reading_for[reader] = None;
        read.map(|()| blocks)
    }

    pub(super) fn put(&self, blocks: &[(Key, Block)]) {
        let mut evicted = Vec::new();
        if self.write(|store| store.put(blocks, &mut evicted)) {
            let len_bytes: usize = blocks.iter().map(|(_, block)| block.len_bytes()).sum();
            self.count(|stats| {
                stats.saved_blocks += blocks.len() as u64;
                stats.saved_bytes += len_bytes as u64;
            });
        } else {
            self.count(|stats| stats.unsaved_blocks += blocks.len() as u64);
            self.note_dropped(blocks.iter().map(|(key, _)| *key));
        }
        self.count(|stats| stats.evicted_blocks += evicted.len() as u64);
        self.note_dropped(evicted);
    }
}
