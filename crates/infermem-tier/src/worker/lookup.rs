//! Asking a store what it has.

use std::sync::Arc;

use super::{JobHandle, Shared, Worker};
use crate::plan::{Purpose, StoredPrompt};
use crate::{Key, Result};

impl Worker {
    /// Asks for all of a prompt's blocks. The device has the first `num_cached`, which are named so
    /// that the store goes on keeping them too.
    pub(super) fn lookup(&self, handle: JobHandle, prompt: StoredPrompt, num_cached: usize) {
        let shared = Arc::clone(&self.shared);
        self.queues[prompt.store].lookup.run(move |()| {
            if handle.is_cancelled() {
                return;
            }
            let num_blocks = prompt.prefix.num_positions() * shared.ranks.num_groups();
            let indices = Vec::from_iter(0..num_blocks as u32);
            let keys = shared.keys(&prompt, &indices);
            let mut found =
                shared.has(&prompt, &indices, &keys, Purpose::Lookup).unwrap_or_default();
            let num_parts = |index: &u32| shared.ranks.num_parts(*index) as u64;
            let wanted = indices.iter().skip(num_cached);
            shared.stores[prompt.store].count(|stats| {
                stats.wanted_blocks += wanted.clone().map(num_parts).sum::<u64>();
                let had = wanted.filter(|&&index| found.get(index as usize) == Some(&true));
                stats.found_blocks += had.map(num_parts).sum::<u64>();
            });
            found.truncate(found.iter().rposition(|&has| has).map_or(0, |last| last + 1));
            handle.report(|outcome| outcome.done = found);
        });
    }
}

impl Shared {
    /// The keys of every part of the blocks with these indices.
    pub(super) fn keys(&self, prompt: &StoredPrompt, indices: &[u32]) -> Vec<Key> {
        let mut keys = Vec::with_capacity(indices.len());
        indices
            .iter()
            .for_each(|&index| keys.extend(self.ranks.parts(prompt, index).map(|it| it.1)));
        keys
    }

    /// Whether the store has every part of each block, given their [`keys`](Self::keys).
    pub(super) fn has(
        &self,
        prompt: &StoredPrompt,
        indices: &[u32],
        keys: &[Key],
        purpose: Purpose,
    ) -> Result<Vec<bool>> {
        let mut found = self.stores[prompt.store].contains(purpose, keys)?.into_iter();
        let is_whole = |&index: &u32| {
            found.by_ref().take(self.ranks.num_parts(index)).fold(true, |all, has| all & has)
        };
        Ok(indices.iter().map(is_whole).collect())
    }
}
