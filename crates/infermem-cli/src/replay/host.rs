//! A host tier that keeps the names of blocks and no bytes, and whose copies take no time.

use anyhow::{Result, ensure};
use infermem::kv::{KvError, KvManager, Prompt, Sequence, transfer::BlockName};
use lru::LruCache;

/// It is filled, searched and evicted as a `HostStore` is by a `KvCache`.
#[derive(Debug)]
pub struct HostTier {
    names: LruCache<BlockName, ()>,
    num_blocks: usize,
}

impl HostTier {
    /// There is none if the capacity is 0.
    pub(super) fn new(capacity_tokens: usize, block_size: usize) -> Result<Option<Self>> {
        let num_blocks = capacity_tokens / block_size;
        ensure!(
            capacity_tokens == 0 || num_blocks > 0,
            "--host-capacity-tokens {capacity_tokens} is less than one block of {block_size}"
        );
        Ok((num_blocks > 0).then(|| Self { names: LruCache::unbounded(), num_blocks }))
    }

    /// Lengthens a new sequence's cached prefix by what the tier has.
    pub(super) fn load(
        &mut self,
        kv: &mut KvManager,
        sequence: &Sequence,
        prompt: Prompt<'_>,
    ) -> Result<(), KvError> {
        let Some(wanted) = kv.expect_load(sequence, prompt)? else { return Ok(()) };
        // Backwards, so that a prefix is evicted from its end.
        for name in wanted.names().iter().rev() {
            self.names.promote(name);
        }
        let is_stored = |index: usize| self.names.contains(&wanted.names()[index]);
        if is_stored(wanted.num_cached()) {
            let load = kv.begin_load(&wanted, is_stored)?;
            kv.finish_load(load, |_| Some(0))?;
        }
        kv.stop_loading(sequence).map(drop)
    }

    /// Takes the blocks that have been committed since the last call.
    pub(super) fn save(&mut self, kv: &mut KvManager) -> Result<(), KvError> {
        let Some(lease) = kv.lease_unsaved(0, usize::MAX) else { return Ok(()) };
        for name in lease.names() {
            // A block that is there already is not copied again, and so is not used.
            if !self.names.contains(name) {
                self.names.put(*name, ());
            }
            if self.names.len() > self.num_blocks {
                self.names.pop_lru();
            }
        }
        Ok(kv.end_lease(lease)?)
    }
}
