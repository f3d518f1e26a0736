//! Asking every tier what it has.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::stats::Count;
use super::{Purpose, Tier, Tiers};
use crate::Key;

/// A tier that is this far behind is not asked.
const MAX_QUEUED_LOOKUPS: usize = 1024;

/// A question to the tiers. Dropping it withdraws it.
#[derive(Debug)]
pub struct Lookup {
    pub(super) keys: Arc<[Key]>,
    num_shards: usize,
    /// For each tier that was asked, whether it has each key.
    answers: Vec<Option<Arc<OnceLock<Vec<bool>>>>>,
    /// The clock when it was asked, which may have been set long before.
    asked: Duration,
    /// The first later time at which it was seen to be open.
    open_since: Option<Duration>,
}

impl Lookup {
    /// The first tier that has said that it has every shard of the block with this index.
    pub fn tier_of(&self, block: usize) -> Option<usize> {
        let has = |found: &Vec<bool>| {
            found.chunks(self.num_shards).nth(block).is_some_and(|all| !all.contains(&false))
        };
        self.answers
            .iter()
            .position(|answer| answer.as_ref().and_then(|answer| answer.get()).is_some_and(has))
    }

    /// Whether some tier has yet to answer.
    pub fn is_open(&self) -> bool {
        self.answers.iter().flatten().any(|answer| answer.get().is_none())
    }

    /// Forgets every answer, so that nothing is loaded.
    pub fn abandon(&mut self) {
        self.answers.clear();
    }

    /// Whether no tier has said that it has any block from this index on.
    pub fn is_miss_from(&self, block: usize) -> bool {
        (block..self.keys.len() / self.num_shards).all(|block| self.tier_of(block).is_none())
    }
}

impl Tiers {
    /// Asks the tiers for the blocks of one prompt. The device has the first `num_cached` of them,
    /// which are named so that the tiers go on keeping them too.
    pub fn find(&self, keys: Vec<Key>, num_cached: usize) -> Lookup {
        let (keys, num_shards): (Arc<[Key]>, _) = (keys.into(), self.num_shards());
        let first_wanted = num_cached.saturating_mul(num_shards).min(keys.len());
        let ask = move |tier: &Tier, keys: &[Key]| {
            let found = tier.find(keys);
            tier.count(Count::WantedBlocks, keys.len() - first_wanted);
            tier.count(
                Count::FoundBlocks,
                found[first_wanted..].iter().filter(|&&has| has).count(),
            );
            found
        };

        let (mut answers, mut is_all_found) = (Vec::new(), false);
        for (index, tier) in self.shared.tiers.iter().enumerate() {
            let is_good = |purpose| self.health(index, purpose).is_good(self.now);
            let is_behind = tier.num_lookups.load(SeqCst) >= MAX_QUEUED_LOOKUPS;
            if is_all_found || is_behind || !is_good(Purpose::Find) || !is_good(Purpose::Read) {
                answers.push(None);
                continue;
            }
            let answer = Arc::new(OnceLock::new());
            if tier.is_in_memory() {
                is_all_found =
                    !answer.get_or_init(|| ask(tier, &keys))[first_wanted..].contains(&false);
            } else {
                let (shared, keys, answer) =
                    (Arc::clone(&self.shared), Arc::clone(&keys), Arc::downgrade(&answer));
                tier.num_lookups.fetch_add(1, SeqCst);
                self.worker(index, Purpose::Find).run(move |()| {
                    let tier = &shared.tiers[index];
                    answer.upgrade().inspect(|answer| _ = answer.set(ask(tier, &keys)));
                    tier.num_lookups.fetch_sub(1, SeqCst);
                });
            }
            answers.push(Some(answer));
        }
        Lookup { keys, num_shards, answers, asked: self.now, open_since: None }
    }

    /// Whether every tier has answered, apart from those that have since failed, got stuck or
    /// taken longer than the timeout. Those are then left out for good.
    pub fn is_answered(&self, lookup: &mut Lookup) -> bool {
        // A tier can be slow to get to a question without any one call being slow.
        lookup.open_since = lookup.open_since.or((self.now > lookup.asked).then_some(self.now));
        let is_late =
            lookup.open_since.is_some_and(|at| self.now.saturating_sub(at) >= self.timeout);
        for (answer, lane) in lookup.answers.iter_mut().zip(&self.lanes) {
            let is_good = |purpose: Purpose| lane.health[purpose as usize].is_good(self.now);
            let is_hopeless = is_late || !is_good(Purpose::Find);
            answer
                .take_if(|answer| answer.get().is_none() && is_hopeless || !is_good(Purpose::Read));
        }
        !lookup.is_open()
    }
}
