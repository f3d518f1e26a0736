//! Giving the tiers each block that enters the index.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Tiered, site};
use crate::kv::KvManager;
use crate::storage::Shard;
use crate::tier::{self, Tiers};
use crate::{FlushError, KvCache};

impl Tiered {
    /// Starts saving as much as there is room for in the tiers that `is_open` allows. Gives the
    /// device's error if it could start nothing.
    pub(super) fn save(
        &mut self,
        manager: &mut KvManager,
        shards: &[Shard],
        is_open: impl Fn(&Tiers, usize) -> bool,
    ) -> Option<(usize, tier::Error)> {
        let is_due = |tiers: &Tiers, manager: &KvManager, tier| {
            manager.may_have_unsaved(tier) && is_open(tiers, tier) && tiers.room(tier) > 0
        };
        let first = (0..self.media.len()).find(|&tier| is_due(&self.tiers, manager, tier))?;
        let site = match site(shards) {
            Ok(site) => site,
            Err(error) => return Some((first, error)),
        };
        for (tier, &medium) in self.media.iter().enumerate() {
            while is_due(&self.tiers, manager, tier)
                && let Some(lease) = manager.lease_unsaved(tier, self.tiers.room(tier))
            {
                let keys = self.identity.keys(lease.names());
                manager.log_offloaded(
                    medium,
                    &lease,
                    keys.iter().step_by(shards.len()).map(|key| key.tag()),
                );
                let ids = lease.blocks().iter().map(|block| block.index()).collect();
                self.leases.push((lease, Arc::new(self.tiers.save(&site, tier, ids, keys))));
            }
        }
        None
    }
}

impl KvCache {
    /// Waits until every tier has all that is cached on the device, as durably as it can. Call it
    /// before the process exits.
    ///
    /// The error names the first tier that has failed to take a block since the last flush, or that
    /// is not done within `timeout`. The other tiers are flushed all the same.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), FlushError> {
        let (Some(tiered), manager) = (&mut self.tiered, &mut self.manager) else { return Ok(()) };
        let (start, num_tiers) = (Instant::now(), tiered.media.len());
        let left = || timeout.saturating_sub(start.elapsed());
        // Even a tier that is resting gets one more try.
        let failures =
            Vec::from_iter((0..num_tiers).map(|tier| tiered.tiers.num_failed_writes(tier)));
        let is_open = |tiers: &Tiers, tier: usize| tiers.num_failed_writes(tier) == failures[tier];
        let unfinished = loop {
            tiered.tiers.advance(tiered.now);
            tiered.reap(manager);
            if let Some(failure) = tiered.save(manager, &self.shards, is_open) {
                break Some(failure);
            }
            let behind = (0..num_tiers)
                .find(|&tier| manager.may_have_unsaved(tier) && is_open(&tiered.tiers, tier));
            if num_tiers == 0 || behind.is_none() && tiered.leases.is_empty() {
                break None;
            }
            if !tiered.tiers.wait(left()) || left().is_zero() {
                break Some((behind.unwrap_or(0), tier::Error::TimedOut(timeout)));
            }
        };
        let flushed = tiered.tiers.flush(left());
        unfinished.map_or(flushed, Err).map_err(|(tier, cause)| {
            let cause = if matches!(cause, tier::Error::TimedOut(_)) {
                tier::Error::TimedOut(timeout)
            } else {
                cause
            };
            FlushError { tier, kind: tiered.tiers.kind(tier), cause }
        })
    }
}
