//! The scheduler's side of the tiers: it decides what moves, and owns every transfer.
//!
//! All transfers live in one [`TransferTable`], and have one life:
//!
//! ```text
//!   planned ── take_transfers ──▶ under way ── every rank has reported ──▶ ended
//!                                     │                 ▲
//!                                     └── cancelled ────┘
//! ```
//!
//! A transfer holds its blocks from the first step to the last. Cancelling only asks the workers to
//! stop, so no block is reused while one of them may still touch it. Nothing here waits, reads a
//! clock or starts a thread: the same calls and reports give the same plans.

mod flush;
mod handoff;
mod health;
mod identity;
mod loading;
#[cfg(feature = "metrics")]
mod meters;
mod reset;
mod saving;
mod swap;
mod table;
mod workers;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use infermem_kv::{Foreign, KvError, KvManager, Retention, Sequence, Slots};

use self::{
    flush::Flush,
    handoff::Handoffs,
    loading::Loads,
    saving::Saves,
    swap::SwapSpace,
    table::{TransferKind, TransferTable},
    workers::Workers,
};
pub use self::{handoff::Export, swap::Swapped};
use crate::config::Sizes;
use crate::plan::{Outcome, Plan, Report, TransferId};
use crate::{Medium, Namespace, PlanError, SetupError, TierConfig, TierStats};

/// A [`KvManager`] with tiers, swapping and hand-off, for a scheduler whose [`Worker`](crate::Worker)s
/// move the bytes. The [crate page](crate) has an example.
///
/// It dereferences to the manager for every verb that tiers make no difference to. Do not reach
/// through it for one that it has itself: the manager's own `reset` would leave the stores serving
/// the old weights' blocks.
pub struct TieredManager {
    kv: KvManager,
    config: TierConfig,
    /// The [digest](TierConfig::digest) of the config that it was built with.
    config_digest: u64,
    /// Tells its plans, and the reports on them, from another scheduler's.
    id: u64,
    sizes: Sizes,
    namespace: Namespace,
    /// Every namespace that it has had since host memory was emptied. Host memory knows each by its
    /// place here.
    namespaces: Vec<Namespace>,
    now: Duration,
    table: TransferTable,
    workers: Workers,
    loads: Loads,
    saves: Saves,
    flush: Flush,
    swap_space: SwapSpace,
    handoffs: Handoffs,
    /// What host memory has done, in whole blocks.
    host: TierStats,
    #[cfg(feature = "metrics")]
    meters: Vec<meters::TierMetrics>,
}

impl Deref for TieredManager {
    type Target = KvManager;

    #[inline]
    fn deref(&self) -> &KvManager {
        &self.kv
    }
}

impl DerefMut for TieredManager {
    #[inline]
    fn deref_mut(&mut self) -> &mut KvManager {
        &mut self.kv
    }
}

impl TieredManager {
    /// Gives tiers to a new manager that was built from [`TierConfig::manager`].
    pub fn new(kv: KvManager, config: &TierConfig) -> Result<Self, SetupError> {
        let (sizes, num_stores) = (config.sizes()?, config.stores.len());
        SetupError::check("block size", kv.block_size(), &config.layout.block_size())?;
        SetupError::check("layer groups", kv.groups(), &config.layout.groups())?;
        SetupError::check("number of stores", kv.num_tiers(), &num_stores)?;
        let host_blocks = kv.host_stats().num_blocks;
        SetupError::check("host blocks", host_blocks, &host_blocks.min(sizes.host_blocks))?;
        let namespace = identity::namespace(config);
        #[allow(unused_mut, reason = "the meters are a feature")]
        let mut manager = Self {
            kv,
            config: config.clone(),
            config_digest: config.digest(),
            id: RandomState::new().hash_one(()),
            namespace,
            namespaces: vec![namespace],
            now: Duration::ZERO,
            table: TransferTable::new(config.num_ranks),
            workers: Workers::new(config),
            loads: Loads::new(num_stores),
            saves: Saves::new(num_stores),
            flush: Flush::new(num_stores),
            swap_space: SwapSpace::new(sizes.host_blocks, sizes.swap_blocks),
            handoffs: Handoffs::default(),
            host: TierStats::new(Medium::Host),
            #[cfg(feature = "metrics")]
            meters: Vec::new(),
            sizes,
        };
        #[cfg(feature = "metrics")]
        {
            manager.meters =
                manager.each_tier().enumerate().map(meters::TierMetrics::new).collect();
        }
        Ok(manager)
    }

    /// Replaces the random number by which workers tell its plans from another scheduler's, so that a
    /// run can be repeated byte for byte. Call it before the first plan.
    #[must_use]
    pub fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Sets the clock, as [`KvManager::advance`] does, gives up on what is overdue, and plans the
    /// copies to the tiers that there is room for. Call it once a step.
    pub fn advance(&mut self, now: Duration) {
        self.kv.advance(now);
        let elapsed = now.saturating_sub(self.now);
        self.now += elapsed;
        self.workers.observe(self.table.num_plans, self.now, self.config.tier_timeout);
        self.forget_dropped();
        self.cancel_late_loads(elapsed);
        self.expire_exports();
        self.plan_saves();
        self.record();
    }

    /// The transfers to start and to stop since the last call. Send it to every worker with the
    /// step, even if it [is empty](Plan::is_empty).
    pub fn take_transfers(&mut self) -> Plan {
        self.continue_flush();
        self.table.take_plan(self.config_digest, self.id, &self.kv)
    }

    /// Takes in workers' reports. A transfer ends, and frees its blocks, once every rank has reported
    /// it, in this call or an earlier one. Only a report that is refused is left out.
    pub fn finish_transfers(
        &mut self,
        reports: impl IntoIterator<Item = Report>,
    ) -> Result<(), PlanError> {
        reports.into_iter().map(|report| self.take_report(report)).fold(Ok(()), Result::and)
    }

    fn take_report(&mut self, mut report: Report) -> Result<(), PlanError> {
        if report.config != self.config_digest {
            return Err(PlanError::OtherConfig);
        }
        if report.scheduler.is_some_and(|id| id != self.id) {
            return Err(PlanError::OtherScheduler);
        }
        let has_changes = report.status.is_some() || !report.ended.is_empty();
        if !self.workers.accept_report(&mut report)? {
            return Ok(());
        }
        for (id, outcome) in report.ended {
            if let Some((kind, outcome)) = self.table.report(id, report.ranks.clone(), outcome) {
                self.end(id, kind, outcome);
            }
        }
        self.log_dropped(report.dropped);
        if has_changes {
            self.record();
        }
        Ok(())
    }

    fn end(&mut self, id: TransferId, kind: TransferKind, outcome: Outcome) {
        match kind {
            TransferKind::Lookup { store, sequence } => {
                self.end_lookup(id, store, sequence, outcome)
            }
            TransferKind::Load(loading) => self.end_load(id, *loading, &outcome),
            TransferKind::Offload(offload) => self.end_offload(offload, outcome),
            TransferKind::Save { store, save } => self.end_save(id, store, *save, outcome),
            TransferKind::Sync { store } => self.end_sync(store, outcome),
            TransferKind::Clear { store } => {
                outcome.error.into_iter().for_each(|error| self.flush.fail_store(store, error))
            }
            TransferKind::SwapOut(lease) => log_if_foreign(self.kv.end_lease(lease)),
            TransferKind::Export { lease, number } => self.end_export(lease, number, outcome),
        }
    }

    /// Whether blocks are on their way to or from the device, or waiting for a tier that is in good
    /// health. An engine with nothing to run goes on advancing and exchanging plans until it is false.
    pub fn is_transferring(&self) -> bool {
        let is_due = |store: usize| {
            // A store in memory takes its blocks at once, so they are there when this turns false.
            let is_in_memory = self.config.stores[store] == Medium::Host;
            let is_putting =
                is_in_memory && self.workers.staged_blocks(store).is_some_and(|it| it > 0);
            (self.kv.may_have_unsaved(store) || is_putting) && self.workers.can_write(store)
        };
        self.table.num_holding > 0
            || self.loads.has_open_lookups()
            || (0..self.config.stores.len()).any(is_due)
    }

    /// As [`KvManager::reserve`]. If blocks are short, saves that wait for a store give theirs up, so
    /// try again after the next reports before you preempt.
    #[inline]
    pub fn reserve(&mut self, sequence: &Sequence, num_slots: usize) -> Result<(), KvError> {
        self.kv
            .reserve(sequence, num_slots)
            .inspect_err(|error| self.cancel_backlogs_if_short(error))
    }

    /// As [`reserve`](Self::reserve), with drafts or lookahead.
    pub fn reserve_with(&mut self, sequence: &Sequence, slots: Slots) -> Result<(), KvError> {
        self.kv
            .reserve_with(sequence, slots)
            .inspect_err(|error| self.cancel_backlogs_if_short(error))
    }

    /// As [`KvManager::fork`], and like [`reserve`](Self::reserve) if blocks are short.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence, KvError> {
        self.kv.fork(sequence).inspect_err(|error| self.cancel_backlogs_if_short(error))
    }

    /// Ends a sequence, and cancels its load. See [`KvManager::release`].
    pub fn release(&mut self, sequence: Sequence) -> Result<(), Foreign<Sequence>> {
        self.release_with(sequence, Retention::new())
    }

    /// Ends a sequence, with a priority, an expiry or a hint. See [`KvManager::release_with`].
    pub fn release_with(
        &mut self,
        sequence: Sequence,
        retention: Retention,
    ) -> Result<(), Foreign<Sequence>> {
        self.forget(sequence.id());
        self.kv.release_with(sequence, retention)
    }

    /// What each tier has done: host memory first if there is any, and then the stores.
    pub fn tier_stats(&self) -> Vec<TierStats> {
        self.each_tier().collect()
    }

    fn each_tier(&self) -> impl Iterator<Item = TierStats> {
        let (num_parts, block_bytes) =
            (self.workers.num_distinct_ranks(), self.sizes.block_bytes as u64);
        let (host, own) = (self.kv.host_stats(), &self.host);
        let host = self.config.host_bytes.map(|_| TierStats {
            is_healthy: !self.workers.is_unresponsive,
            used_bytes: Some(host.used_blocks as u64 * num_parts * block_bytes),
            wanted_blocks: own.wanted_blocks * num_parts,
            found_blocks: own.found_blocks * num_parts,
            loaded_blocks: own.loaded_blocks * num_parts,
            loaded_bytes: own.loaded_blocks * num_parts * block_bytes,
            saved_blocks: own.saved_blocks * num_parts,
            saved_bytes: own.saved_blocks * num_parts * block_bytes,
            unsaved_blocks: own.unsaved_blocks * num_parts,
            missed_blocks: host.missed_blocks * num_parts,
            evicted_blocks: host.evicted_blocks * num_parts,
            ..*own
        });
        let of_store = move |store| {
            let mut stats = self.workers.stats(store);
            stats.missed_blocks = self.kv.num_missed(store) * num_parts;
            stats.unsaved_blocks += stats.missed_blocks + self.saves.num_lost(store) * num_parts;
            stats
        };
        host.into_iter().chain((0..self.config.stores.len()).map(of_store))
    }

    /// Brings the metrics up to date.
    fn record(&mut self) {
        #[cfg(feature = "metrics")]
        {
            let mut meters = std::mem::take(&mut self.meters);
            meters
                .iter_mut()
                .zip(self.each_tier())
                .for_each(|(meters, stats)| meters.record(stats));
            self.meters = meters;
        }
    }
}

/// It leaves out the transfers, which hold prompts and salts.
impl fmt::Debug for TieredManager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TieredManager")
            .field("kv", &self.kv)
            .field("stores", &self.config.stores)
            .finish_non_exhaustive()
    }
}

/// The manager refuses to end a transfer only if it has been swapped for another.
fn log_if_foreign<T: fmt::Debug>(outcome: Result<(), Foreign<T>>) {
    if outcome.is_err() {
        tracing::error!("a transfer has ended that is not this manager's");
    }
}
