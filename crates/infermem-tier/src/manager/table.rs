//! Every transfer from when it is planned until all ranks have reported it.

use std::collections::BTreeMap;
use std::ops::Range;

use infermem_kv::transfer::{Lease, Offload, Save};
use infermem_kv::{KvManager, SequenceId};

use super::loading::Loading;
use crate::Error;
use crate::plan::{Outcome, Plan, Task, TransferId};

/// What a transfer holds, and what its end is for.
pub(super) enum TransferKind {
    Lookup {
        store: usize,
        sequence: SequenceId,
    },
    /// From the tiers, the swap space or a hand-off.
    Load(Box<Loading>),
    Offload(Offload),
    Save {
        store: usize,
        save: Box<Save>,
    },
    Sync {
        store: usize,
    },
    Clear {
        store: usize,
    },
    SwapOut(Lease),
    Export {
        lease: Lease,
        number: u64,
    },
}

struct Transfer {
    kind: TransferKind,
    holds_blocks: bool,
    is_cancelled: bool,
    /// By rank.
    has_reported: Vec<bool>,
    /// Of the ranks that have reported.
    outcome: Option<Outcome>,
}

#[derive(Default)]
pub(super) struct TransferTable {
    num_ranks: usize,
    transfers: BTreeMap<TransferId, Transfer>,
    pub(super) next_id: TransferId,
    /// The transfers that hold blocks of the device.
    pub(super) num_holding: usize,
    pub(super) num_plans: u64,
    /// What the next plan has.
    started: Vec<(TransferId, Task)>,
    cancelled: Vec<TransferId>,
    joining: Vec<usize>,
}

impl TransferTable {
    pub(super) fn new(num_ranks: usize) -> Self {
        Self { num_ranks, joining: (0..num_ranks).collect(), ..Self::default() }
    }

    pub(super) fn start(&mut self, kind: TransferKind, task: Task) -> TransferId {
        let (id, num_blocks) = (self.next_id, task.num_blocks());
        tracing::debug!(transfer = id, kind = task.name(), num_blocks, "planned a transfer");
        let holds_blocks = num_blocks > 0
            || matches!(kind, TransferKind::SwapOut(_) | TransferKind::Export { .. });
        let has_reported = vec![false; self.num_ranks];
        let transfer =
            Transfer { kind, holds_blocks, is_cancelled: false, has_reported, outcome: None };
        self.transfers.insert(id, transfer);
        self.started.push((id, task));
        self.next_id += 1;
        self.num_holding += usize::from(holds_blocks);
        id
    }

    /// Asks the workers to stop a transfer, for the `reason` that the log gives.
    pub(super) fn cancel(&mut self, id: TransferId, reason: &str) {
        if let Some(transfer) = self.transfers.get_mut(&id).filter(|it| !it.is_cancelled) {
            tracing::debug!(transfer = id, reason, "cancelled a transfer");
            transfer.is_cancelled = true;
            self.cancelled.push(id);
        }
    }

    pub(super) fn loading(&mut self, id: TransferId) -> Option<&mut Loading> {
        match &mut self.transfers.get_mut(&id)?.kind {
            TransferKind::Load(loading) => Some(loading),
            _ => None,
        }
    }

    /// The loads that have not ended.
    pub(super) fn loads(&self) -> impl Iterator<Item = (TransferId, &Loading)> {
        self.transfers.iter().filter_map(|(&id, transfer)| match &transfer.kind {
            TransferKind::Load(loading) => Some((id, &**loading)),
            _ => None,
        })
    }

    pub(super) fn take_plan(&mut self, config: u64, scheduler: u64, kv: &KvManager) -> Plan {
        // A sequence's last block may be the destination of a copy that no step has made yet. Such
        // copies can safely run again before their step.
        let reads_sequence =
            |(_, task): &(_, Task)| matches!(task, Task::SwapOut(_) | Task::Export { .. });
        let copies =
            if self.started.iter().any(reads_sequence) { kv.pending_copies() } else { &[] };
        let copies =
            copies.iter().map(|it| (it.source.index() as u32, it.destination.index() as u32));
        self.num_plans += 1;
        Plan {
            config,
            scheduler,
            number: self.num_plans - 1,
            joining: std::mem::take(&mut self.joining),
            wants_tags: kv.records_events(),
            copies: copies.collect(),
            started: std::mem::take(&mut self.started),
            cancelled: std::mem::take(&mut self.cancelled),
        }
    }

    /// Notes how a transfer ended on some ranks, and gives it if those were the last.
    pub(super) fn report(
        &mut self,
        id: TransferId,
        ranks: Range<usize>,
        outcome: Outcome,
    ) -> Option<(TransferKind, Outcome)> {
        let transfer = self.transfers.get_mut(&id)?;
        transfer.has_reported.get_mut(ranks).filter(|it| it.contains(&false))?.fill(true);
        transfer.add(outcome);
        if transfer.has_reported.contains(&false) {
            return None;
        }
        let Transfer { kind, holds_blocks, outcome, .. } = self.transfers.remove(&id)?;
        let outcome = outcome.unwrap_or_default();
        let num_done = || outcome.done.iter().filter(|&&done| done).count();
        tracing::debug!(transfer = id, num_done = num_done(), "a transfer has ended");
        self.num_holding -= usize::from(holds_blocks);
        Some((kind, outcome))
    }

    /// Fails every transfer, since the worker of `rank` is gone with its memory. Gives those that
    /// wait for no other rank.
    pub(super) fn lose_rank(&mut self, rank: usize) -> Vec<(TransferId, TransferKind, Outcome)> {
        let error = Error::store(format!("the worker of rank {rank} was replaced"));
        // No worker has been sent the newest transfers yet, and the new one must not run them on
        // its blank memory.
        let first_unsent = self.started.first().map_or(self.next_id, |&(id, _)| id);
        self.started.clear();
        self.joining.push(rank);
        let mut ended = Vec::new();
        for id in Vec::from_iter(self.transfers.keys().copied()) {
            self.cancel(id, "a worker was replaced");
            let Some(transfer) = self.transfers.get_mut(&id) else { continue };
            // Only these kinds report an error. The blocks of the other kinds are no longer cached,
            // so a flush does not miss them.
            let is_missed = matches!(
                transfer.kind,
                TransferKind::Sync { .. }
                    | TransferKind::Clear { .. }
                    | TransferKind::Export { .. }
            );
            let failure =
                || Outcome { error: is_missed.then(|| error.clone()), ..Outcome::default() };
            transfer.add(failure());
            let ranks = if id < first_unsent { rank..rank + 1 } else { 0..self.num_ranks };
            ended.extend(
                self.report(id, ranks, failure()).map(|(kind, outcome)| (id, kind, outcome)),
            );
        }
        ended
    }
}

impl Transfer {
    fn add(&mut self, outcome: Outcome) {
        match &mut self.outcome {
            Some(merged) => merged.merge(outcome),
            None => self.outcome = Some(outcome),
        }
    }
}
