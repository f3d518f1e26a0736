//! What the scheduler knows of its workers and their stores, which is what they have reported.

use std::time::Duration;

use super::health::Health;
use crate::plan::{Calls, Purpose, Report, Status, StoreStatus, TransferId};
use crate::{PlanError, TierConfig, TierStats};

#[derive(Clone, Default)]
struct RankState {
    /// The first plan that the rank's present worker has had, or will have.
    first_plan: u64,
    /// How many plans it is known to have started.
    next_plan: u64,
    next_report: u64,
    responsiveness: Health,
    /// Empty unless this is its worker's first rank.
    status: Status,
    /// By store and [`Purpose`].
    health: Vec<[Health; 3]>,
}

pub(super) struct Workers {
    /// By rank.
    ranks: Vec<RankState>,
    /// By store, what the workers that have been replaced did.
    past: Vec<TierStats>,
    /// By store and [`Purpose`], whether it was in good health on every worker at the last `advance`.
    is_good: Vec<[bool; 3]>,
    /// Whether some worker had then answered no plan for longer than the timeout.
    pub(super) is_unresponsive: bool,
}

impl Workers {
    pub(super) fn new(config: &TierConfig) -> Self {
        Self {
            ranks: vec![RankState::default(); config.num_ranks],
            past: config.stores.iter().map(|&medium| TierStats::new(medium)).collect(),
            is_good: vec![[true; 3]; config.stores.len()],
            is_unresponsive: false,
        }
    }

    /// Takes a report's status, and tells whether it is from the ranks' present worker.
    pub(super) fn accept_report(&mut self, report: &mut Report) -> Result<bool, PlanError> {
        let Some(ranks) = self.ranks.get_mut(report.ranks.clone()) else { return Ok(false) };
        // A worker that has had no plan yet has nothing to tell, and may never be let in.
        let is_stale = |state: &RankState| report.next_plan <= state.first_plan;
        if ranks.iter().any(is_stale) {
            return Ok(false);
        }
        let (rank, number) = (report.ranks.start, report.number);
        if let Some(expected) =
            ranks.first().map(|state| state.next_report).filter(|&it| it != number)
        {
            return Err(PlanError::ReportOutOfOrder { rank, number, expected });
        }
        for state in ranks.iter_mut() {
            (state.next_plan, state.next_report) =
                (state.next_plan.max(report.next_plan), number + 1);
        }
        if let Some((first, status)) = ranks.first_mut().zip(report.status.take()) {
            first.health.resize(status.stores.len(), Default::default());
            first.status = status;
        }
        Ok(true)
    }

    pub(super) fn replace(&mut self, rank: usize, num_plans: u64) {
        let new = RankState { first_plan: num_plans, next_plan: num_plans, ..RankState::default() };
        let old = std::mem::replace(&mut self.ranks[rank], new);
        // Host memory's counters are multiplied by this number, and must not fall to 0 before the
        // new worker reports.
        self.ranks[rank].status.num_distinct_ranks = old.status.num_distinct_ranks;
        for (past, store) in self.past.iter_mut().zip(old.status.stores) {
            past.add(&TierStats { used_bytes: None, ..store.stats });
        }
        self.is_unresponsive = false;
    }

    /// Judges every worker and store by the engine's clock.
    pub(super) fn observe(&mut self, num_plans: u64, now: Duration, timeout: Duration) {
        let was_unresponsive = std::mem::take(&mut self.is_unresponsive);
        for state in &mut self.ranks {
            state.responsiveness.observe(
                Calls { started: num_plans, ended: state.next_plan, failed: 0 },
                now,
                // The latest plan is never answered yet, so some time must pass.
                timeout.max(Duration::from_nanos(1)),
            );
            self.is_unresponsive |= !state.responsiveness.is_good(now);
            for (health, store) in state.health.iter_mut().zip(&state.status.stores) {
                health
                    .iter_mut()
                    .zip(store.calls)
                    .for_each(|(it, calls)| it.observe(calls, now, timeout));
            }
        }
        if self.is_unresponsive && !was_unresponsive {
            tracing::warn!("a worker has stopped reporting, so requests go on without the tiers");
        }
        for (store, was_good) in self.is_good.iter_mut().enumerate() {
            let healths = || self.ranks.iter().filter_map(|state| state.health.get(store));
            let is_good =
                std::array::from_fn(|purpose| healths().all(|it| it[purpose].is_good(now)));
            if std::mem::replace(was_good, is_good) != is_good {
                let [lookups, reads, writes] = is_good;
                tracing::debug!(store, lookups, reads, writes, "a store's health has changed");
            }
        }
    }

    pub(super) fn is_good(&self, store: usize, purpose: Purpose) -> bool {
        self.is_good[store][purpose as usize] && !self.is_unresponsive
    }

    pub(super) fn can_write(&self, store: usize) -> bool {
        self.is_good(store, Purpose::Write)
    }

    /// The store, as each worker last reported it.
    fn statuses(&self, store: usize) -> impl Iterator<Item = &StoreStatus> {
        self.ranks.iter().filter_map(move |state| state.status.stores.get(store))
    }

    /// The most blocks that any worker has in the store's staging memory, unless one has stalled.
    pub(super) fn staged_blocks(&self, store: usize) -> Option<usize> {
        let staged = |status: &StoreStatus| (!status.is_stalled).then_some(status.staged_blocks);
        self.statuses(store).try_fold(0, |most, status| Some(staged(status)?.max(most)))
    }

    pub(super) fn num_failed_writes(&self, store: usize) -> u64 {
        self.statuses(store).map(|status| status.calls[Purpose::Write as usize].failed).sum()
    }

    /// The loads for which some store is being read, perhaps more than once each.
    pub(super) fn loads_being_read(&self) -> impl Iterator<Item = TransferId> {
        self.ranks
            .iter()
            .flat_map(|state| &state.status.stores)
            .flat_map(|store| store.reading_for)
            .flatten()
    }

    /// How many copies of different bytes make up a block, summed over the workers.
    pub(super) fn num_distinct_ranks(&self) -> u64 {
        self.ranks.iter().map(|state| state.status.num_distinct_ranks as u64).sum()
    }

    pub(super) fn stats(&self, store: usize) -> TierStats {
        let is_healthy = !self.is_unresponsive && !self.is_good[store].contains(&false);
        let mut stats = TierStats { is_healthy, ..self.past[store] };
        self.statuses(store).for_each(|status| stats.add(&status.stats));
        stats
    }
}
