//! Making sure that every tier has all that the device has cached.
//!
//! Each store goes through three stages. It is given its unsaved blocks. Then it is asked for every
//! cached prompt, and given again what it has lost. Last it is synced. Host memory meanwhile gets
//! the idle blocks.

use std::time::Duration;

use super::{TieredManager, TransferKind};
use crate::plan::{Outcome, Task};
use crate::{Error, FlushError, Medium};

/// A flush may hold this many times a store's staging memory, however few blocks are available.
const BACKLOG_STAGINGS: usize = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    /// The store is given what it has not been given.
    Saving,
    /// The store is asked for every cached prompt, and given again what it has lost.
    Checking,
}

#[derive(Clone, Default)]
struct StoreFlush {
    stage: Stage,
    /// Its failed writes when the flush began. Even a store that is in backoff gets one more try.
    num_failures: u64,
    num_syncs: usize,
    /// Its first failure that no flush has reported.
    error: Option<Error>,
}

#[derive(Default)]
pub(super) struct Flush {
    is_offloading: bool,
    host_error: Option<Error>,
    stores: Vec<StoreFlush>,
}

impl Flush {
    pub(super) fn new(num_stores: usize) -> Self {
        Self { stores: vec![StoreFlush::default(); num_stores], ..Self::default() }
    }

    pub(super) fn fail_host(&mut self, error: Error) {
        self.host_error.get_or_insert(error);
        self.is_offloading = false;
    }

    /// A check of a flush was cancelled before its answer came.
    pub(super) fn check_again(&mut self, store: usize) {
        if self.stores[store].stage == Stage::Checking {
            self.stores[store].stage = Stage::Saving;
        }
    }

    pub(super) fn fail_store(&mut self, store: usize, error: Error) {
        self.stores[store].error.get_or_insert(error);
    }
}

impl TieredManager {
    /// Starts giving each store all that is cached on the device, whatever it was given before and has
    /// lost since, and making that durable. Host memory gets the idle blocks. Call it before the
    /// processes exit, and exchange plans and reports for as long as it [`is_flushing`](Self::is_flushing).
    pub fn start_flush(&mut self) {
        self.flush.is_offloading = self.sizes.host_blocks > 0;
        for (store, flush) in self.flush.stores.iter_mut().enumerate() {
            (flush.stage, flush.num_failures) =
                (Stage::Saving, self.workers.num_failed_writes(store));
        }
    }

    /// Whether some tier has yet to be flushed.
    pub fn is_flushing(&self) -> bool {
        let is_busy = |flush: &StoreFlush| flush.stage != Stage::Idle || flush.num_syncs > 0;
        self.flush.is_offloading || self.flush.stores.iter().any(is_busy)
    }

    /// Ends a flush, done or not. The error names the first tier that has failed to store or clear
    /// since the last flush, or that is not done although the caller has `waited` that long.
    ///
    /// A store that has failed is given everything again, so a flush can be retried.
    pub fn finish_flush(&mut self, waited: Duration) -> Result<(), FlushError> {
        let (first_store, mut errors) = (usize::from(self.config.host_bytes.is_some()), Vec::new());
        let host_error = |cause| FlushError { tier: 0, medium: Medium::Host, cause };
        errors.extend(self.flush.host_error.take().map(host_error));
        for store in 0..self.config.stores.len() {
            if self.flush.stores[store].stage != Stage::Idle {
                self.cancel_backlogs(0);
                self.sync(store);
            }
            let (flush, medium) = (&mut self.flush.stores[store], self.config.stores[store]);
            let cause = if flush.num_syncs > 0 {
                Some(Error::TimedOut(waited))
            } else {
                flush.error.take()
            };
            errors.extend(cause.map(|cause| FlushError {
                tier: first_store + store,
                medium,
                cause,
            }));
        }
        // Host memory waits for the blocks that a store holds, so a late store is named first.
        errors.extend(
            std::mem::take(&mut self.flush.is_offloading)
                .then(|| host_error(Error::TimedOut(waited))),
        );
        errors.into_iter().next().map_or(Ok(()), Err)
    }

    pub(super) fn continue_flush(&mut self) {
        let num_stores = self.config.stores.len();
        if self.flush.is_offloading && !self.offload_idle() {
            self.flush.is_offloading = (0..num_stores).any(|store| self.saves.is_holding(store));
        }
        for store in 0..num_stores {
            while let StoreFlush { stage, num_failures, .. } = self.flush.stores[store]
                && stage != Stage::Idle
            {
                let has_failed = self.workers.num_failed_writes(store) != num_failures;
                if !has_failed {
                    self.plan_store(store, BACKLOG_STAGINGS * self.sizes.staging_blocks);
                }
                // A check that is still open may find more to save.
                let has_more = self.kv.may_have_unsaved(store) || self.saves.is_checking(store);
                if self.saves.is_holding(store) || has_more && !has_failed {
                    break;
                } else if stage == Stage::Saving && !has_failed {
                    self.kv.check_all(store);
                    self.flush.stores[store].stage = Stage::Checking;
                } else {
                    self.sync(store);
                }
            }
        }
    }

    fn sync(&mut self, store: usize) {
        self.table.start(TransferKind::Sync { store }, Task::Sync { store });
        let flush = &mut self.flush.stores[store];
        (flush.stage, flush.num_syncs) = (Stage::Idle, flush.num_syncs + 1);
    }

    pub(super) fn end_sync(&mut self, store: usize, outcome: Outcome) {
        self.flush.stores[store].num_syncs -= 1;
        if let Some(error) = outcome.error {
            // A disk forgets the blocks of a failed sync, though it may still say that it has them.
            self.kv.mark_unsaved(store);
            self.flush.fail_store(store, error);
        }
    }
}
