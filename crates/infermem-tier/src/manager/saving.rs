//! Planning the copies to host memory and to the stores.
//!
//! A save that fits its store's staging memory holds the device's blocks only while they are copied.
//! One that does not is a *backlog*: it holds them until the store has made room, and so goes on with
//! no further call. A backlog takes only a share of the available blocks, and gives way to the engine.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use infermem_kv::transfer::{Offload, Save};
use infermem_kv::{BlockId, KvError, KvManager};

use super::{TieredManager, TransferKind, log_if_foreign};
use crate::plan::{Outcome, PinnedCopy, StoredPrompt, Task, TransferId};

/// The most that is on its way to host memory at once, from each rank.
const MAX_OFFLOAD_BYTES: usize = 4 << 30;
/// Backlogs take at most this share of the blocks that are available without them.
const BACKLOG_DIVISOR: usize = 3;
/// A store that has yet to answer this many checks is given nothing more. Further uses of one prompt
/// then become one check.
const MAX_OPEN_CHECKS: usize = 64;

pub(super) struct Saves {
    stores: Vec<StoreSaves>,
    /// The blocks of each backlog, and of them all.
    backlogs: BTreeMap<TransferId, usize>,
    backlog_blocks: usize,
    pub(super) offloading_blocks: usize,
}

#[derive(Clone, Default)]
struct StoreSaves {
    /// The saves that hold blocks, and how many those are.
    holding: VecDeque<TransferId>,
    held_blocks: usize,
    /// The blocks that the saves in `holding` have made unavailable since that list was last empty.
    /// A save holds its whole prompt up to its last block, so that can be far more than it copies.
    charged_blocks: usize,
    /// Whether the next backlog has proved too large for its share.
    is_backlog_refused: bool,
    num_checks: usize,
    /// Blocks that could not be copied off the device.
    lost_blocks: u64,
    /// Tags that the store has lost, each with the first transfer that was planned after that was
    /// reported. An earlier save may have those blocks, and routers must hear of the save first.
    dropped: VecDeque<(TransferId, Vec<u64>)>,
}

impl Saves {
    pub(super) fn new(num_stores: usize) -> Self {
        let stores = vec![StoreSaves::default(); num_stores];
        Self { stores, backlogs: BTreeMap::new(), backlog_blocks: 0, offloading_blocks: 0 }
    }

    pub(super) fn num_lost(&self, store: usize) -> u64 {
        self.stores[store].lost_blocks
    }

    pub(super) fn is_checking(&self, store: usize) -> bool {
        self.stores[store].num_checks > 0
    }

    pub(super) fn is_holding(&self, store: usize) -> bool {
        self.stores[store].held_blocks > 0
    }
}

impl TieredManager {
    pub(super) fn plan_saves(&mut self) {
        if self.workers.is_unresponsive {
            return;
        }
        self.cancel_backlogs(self.kv.num_available_blocks());
        self.plan_offload(KvManager::begin_offload);
        for store in 0..self.config.stores.len() {
            if self.workers.can_write(store) {
                self.plan_store(store, 0);
            } else if !self.is_flushing() {
                let holding = &self.saves.stores[store].holding;
                holding
                    .iter()
                    .for_each(|&id| self.table.cancel(id, "its store has failed or got stuck"));
            }
        }
    }

    /// Plans to copy every idle block to host memory, as far as it has room, and tells whether copies
    /// are under way. Call it until it is false before the pool is emptied or much reduced: otherwise
    /// host memory has only the blocks that were next to be evicted.
    pub fn offload_idle(&mut self) -> bool {
        self.plan_offload(KvManager::begin_full_offload) || self.saves.offloading_blocks > 0
    }

    /// Plans what `begin` gives for the room that there is, and tells whether that was anything.
    pub(super) fn plan_offload(
        &mut self,
        begin: impl FnOnce(&mut KvManager, usize) -> Option<Offload>,
    ) -> bool {
        let most = (MAX_OFFLOAD_BYTES / self.sizes.block_bytes).max(1);
        let room = most.saturating_sub(self.saves.offloading_blocks);
        let Some(offload) = begin(&mut self.kv, room) else { return false };
        let pinned = |(at, (block, slot)): (u32, (BlockId, usize))| PinnedCopy {
            at,
            id: block.index() as u32,
            slot: slot as u32,
        };
        let blocks = Vec::from_iter((0..).zip(offload.blocks()).map(pinned));
        self.saves.offloading_blocks += blocks.len();
        self.table.start(TransferKind::Offload(offload), Task::Offload(blocks));
        true
    }

    pub(super) fn end_offload(&mut self, offload: Offload, outcome: Outcome) {
        let (num_blocks, num_copied) =
            (offload.blocks().len(), outcome.done.iter().filter(|&&it| it).count());
        self.saves.offloading_blocks -= num_blocks;
        self.host.saved_blocks += num_copied as u64;
        self.host.unsaved_blocks += num_blocks.saturating_sub(num_copied) as u64;
        log_if_foreign(self.kv.finish_offload(offload, |at| outcome.is_done(at)));
        if let Some(error) = outcome.error {
            self.host.errors += 1;
            self.flush.fail_host(error);
        }
    }

    /// Plans the saves that fit the store's staging memory, and then a backlog. That may have at
    /// least `least_backlog` blocks, however few are available.
    pub(super) fn plan_store(&mut self, store: usize, least_backlog: usize) {
        while self.kv.may_have_unsaved(store)
            && self.saves.stores[store].num_checks < MAX_OPEN_CHECKS
            && let Some(staged_blocks) = self.workers.staged_blocks(store)
        {
            let (own, available) = (&mut self.saves.stores[store], self.kv.num_available_blocks());
            let room = self.sizes.staging_blocks.saturating_sub(staged_blocks + own.held_blocks);
            own.is_backlog_refused &= room == 0;
            let taken = own.charged_blocks.max(self.saves.backlog_blocks);
            let share = ((available + taken) / BACKLOG_DIVISOR).saturating_sub(taken);
            let max_blocks = match room {
                0 if own.is_backlog_refused && least_backlog == 0 => return,
                0 => share.max(least_backlog.saturating_sub(own.held_blocks)),
                room => room,
            };
            let Some(save) = self.kv.begin_save(store, max_blocks) else { return };
            let (is_check, charge) = (save.is_check(), available - self.kv.num_available_blocks());
            if room == 0 && least_backlog == 0 && !is_check && charge > share {
                own.is_backlog_refused = true;
                return log_if_foreign(self.kv.finish_save(save, |_| true, None));
            }

            let ids = Vec::from_iter(save.blocks().iter().map(|block| block.index() as u32));
            let (num_blocks, indices) = (ids.len(), save.indices().to_vec());
            let blocks = StoredPrompt {
                store,
                namespace: self.namespace,
                prefix: Arc::clone(save.prefix()),
            };
            let task = Task::Save { blocks, indices, ids, is_check };
            let id = self.table.start(TransferKind::Save { store, save: Box::new(save) }, task);
            own.num_checks += usize::from(is_check);
            own.held_blocks += num_blocks;
            own.charged_blocks += charge;
            own.holding.extend((num_blocks > 0).then_some(id));
            if num_blocks > 0 && (room == 0 || is_check) {
                self.saves.backlogs.insert(id, num_blocks);
                self.saves.backlog_blocks += num_blocks;
            }
        }
    }

    pub(super) fn end_save(
        &mut self,
        id: TransferId,
        store: usize,
        save: Save,
        mut outcome: Outcome,
    ) {
        let (own, num_blocks) = (&mut self.saves.stores[store], save.blocks().len());
        own.held_blocks -= num_blocks;
        own.charged_blocks *= usize::from(own.held_blocks > 0);
        own.num_checks -= usize::from(save.is_check());
        own.holding.binary_search(&id).ok().inspect(|&at| _ = own.holding.remove(at));
        self.saves.backlog_blocks -= self.saves.backlogs.remove(&id).unwrap_or(0);
        if let Some(error) = outcome.error.as_ref().filter(|_| num_blocks > 0) {
            own.lost_blocks += (0..num_blocks).filter(|&at| !outcome.is_done(at)).count() as u64;
            self.flush.fail_store(store, error.clone());
        }
        if !outcome.tags.is_empty() {
            outcome.tags.sort_unstable();
            let tag = |at: usize| {
                let found = outcome.tags.binary_search_by_key(&at, |&(at, _)| at as usize).ok();
                found.filter(|_| outcome.is_done(at)).map(|found| outcome.tags[found].1)
            };
            self.kv.log_saved(self.config.stores[store].for_events(), &save, tag);
        }
        let is_unanswered = save.is_check() && !outcome.is_answered;
        if is_unanswered && num_blocks > 0 && outcome.error.is_none() {
            self.flush.check_again(store);
        }
        // Offer blocks again only if there was no error: a copy that the device has failed would
        // most likely fail again.
        let is_due = |at| outcome.error.is_none() && !is_unanswered && !outcome.is_done(at);
        log_if_foreign(self.kv.finish_save(save, is_due, outcome.digest));
    }

    /// Tells routers what the stores have lost, once they have heard of every earlier save.
    pub(super) fn log_dropped(&mut self, dropped: Vec<(usize, Vec<u64>)>) {
        for (store, tags) in dropped {
            self.saves.stores[store].dropped.push_back((self.table.next_id, tags));
        }
        for (own, medium) in self.saves.stores.iter_mut().zip(&self.config.stores) {
            let oldest = own.holding.front().copied().unwrap_or(TransferId::MAX);
            while let Some((_, tags)) = own.dropped.pop_front_if(|(before, _)| *before <= oldest) {
                self.kv.log_dropped(medium.for_events(), tags.into_iter());
            }
        }
    }

    /// After a lack of blocks, cancels every backlog.
    #[cold]
    pub(super) fn cancel_backlogs_if_short(&mut self, error: &KvError) {
        if error.is_retryable() {
            self.cancel_backlogs(0);
        }
    }

    /// Cancels the newest backlogs, until they hold at most `max_blocks`.
    pub(super) fn cancel_backlogs(&mut self, max_blocks: usize) {
        while self.saves.backlog_blocks > max_blocks
            && let Some((id, num_blocks)) = self.saves.backlogs.pop_last()
        {
            self.saves.backlog_blocks -= num_blocks;
            self.table.cancel(id, "the engine needs its blocks");
        }
    }
}
