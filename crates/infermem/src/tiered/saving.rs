//! Giving the tiers each block that enters the index.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Reading, Tiered, site};
use crate::kv::KvManager;
use crate::storage::Shard;
use crate::tier::internal::{Flush, Tiers};
use crate::{FlushError, KvCache, tier};

impl Tiered {
    /// Starts saving as much as there is room for in the tiers that `is_open` allows.
    pub(super) fn save(
        &mut self,
        manager: &mut KvManager,
        shards: &[Shard],
        is_open: impl Fn(&Tiers, usize) -> bool,
    ) -> tier::Result<()> {
        let is_due = |tiers: &Tiers, manager: &KvManager, tier| {
            manager.may_have_unsaved(tier) && is_open(tiers, tier) && tiers.room(tier) > 0
        };
        if !(0..self.media.len()).any(|tier| is_due(&self.tiers, manager, tier)) {
            return Ok(());
        }
        let site = site(shards)?;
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
                let ticket = Arc::new(self.tiers.save(&site, tier, ids, keys));
                self.leases.push(Reading { lease, ticket, tier: Some(tier) });
            }
        }
        Ok(())
    }
}

impl KvCache {
    /// Waits until every tier has been given all that is cached on the device, and has stored it as
    /// durably as it can. Call it before the process exits. A block that was loaded from one tier is
    /// not given again to those below it.
    ///
    /// The error names the first tier that has failed to store or clear since the last flush, or that
    /// is not done within `timeout`. The other tiers are flushed all the same. A tier that has failed
    /// is given everything again, so a flush can be retried.
    pub fn flush(&mut self, timeout: Duration) -> Result<(), FlushError> {
        let (Some(tiered), manager) = (&mut self.tiered, &mut self.manager) else { return Ok(()) };
        let (start, num_tiers) = (Instant::now(), tiered.media.len());
        // Even a tier that is resting gets one more try.
        let failures =
            Vec::from_iter((0..num_tiers).map(|tier| tiered.tiers.num_failed_writes(tier)));
        let is_open = |tiers: &Tiers, tier: usize| tiers.num_failed_writes(tier) == failures[tier];
        // Each starts once its own blocks are off the device, so that none waits for a slower tier.
        let mut flushes = Vec::from_iter((0..num_tiers).map(|_| None));
        let cause = loop {
            tiered.tiers.advance(tiered.now);
            tiered.reap(manager);
            let saved = tiered.save(manager, &self.shards, is_open);
            for (tier, flush) in flushes.iter_mut().enumerate().filter(|(_, flush)| flush.is_none())
            {
                let is_behind = manager.may_have_unsaved(tier) && is_open(&tiered.tiers, tier)
                    || tiered.leases.iter().any(|reading| reading.tier == Some(tier));
                *flush = (!is_behind).then(|| tiered.tiers.flush(tier));
            }
            if let Err(cause) = saved {
                break cause;
            }
            let left = timeout.saturating_sub(start.elapsed());
            if flushes.iter().all(Option::is_some) || left.is_zero() || !tiered.tiers.wait(left) {
                break tier::Error::TimedOut(timeout);
            }
        };

        let finish = |(tier, flush): (usize, Option<Flush>)| {
            let outcome =
                match flush.map(|flush| flush.wait(timeout.saturating_sub(start.elapsed()))) {
                    Some(Some(outcome)) => outcome.inspect_err(|_| manager.mark_unsaved(tier)),
                    Some(None) => Err(tier::Error::TimedOut(timeout)),
                    None => Err(cause.clone()),
                };
            outcome.map_err(|cause| FlushError { tier, medium: tiered.tiers.medium(tier), cause })
        };
        flushes.into_iter().enumerate().map(finish).fold(Ok(()), Result::and)
    }
}
