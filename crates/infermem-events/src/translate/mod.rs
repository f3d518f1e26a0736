//! From a KV manager's events to vLLM's.
//!
//! The manager names a block by an [`EntryId`], and vLLM by a hash that is chained from the
//! parent's. So the translator mirrors the index: it hashes each block when it is stored, and keeps
//! the hash for the block's children and its removal. The [`Announcer`] then merges neighbouring
//! blocks into vLLM's events.

mod announcer;
mod block;
mod dynamo;

use std::{collections::HashMap, fmt, mem};

use infermem_kv::{Adapter, BlockKeys, EntryId, Event, KvManager, Medium, OffloadedBlock};
use lru::LruCache;

use self::{
    announcer::{Announcer, VllmMedium},
    block::{AdapterPaths, Block},
};
use crate::{BlockHasher, Digest, KvEvent};

/// Turns a [`KvManager`]'s events into those that vLLM would send for the same cache.
///
/// It must see all of them, in order, from when the manager was built or last reset. It keeps the
/// hash, tokens and keys of each cached block, and the hash of each block in a lower tier.
#[must_use]
pub struct Translator {
    block_size: usize,
    #[cfg(feature = "zmq")]
    pub(crate) has_events: bool,
    hasher: BlockHasher,
    adapter_paths: AdapterPaths,
    max_offloaded_blocks: usize,
    /// Without private blocks and what follows them: no request can hit those, and their keys are
    /// incomplete.
    blocks: HashMap<EntryId, Block>,
    /// The hash and layer group of each block in a lower tier, by its tag. Such a block outlives its
    /// entry in the index.
    tiers: HashMap<Medium, LruCache<u64, (Digest, usize)>>,
    announcer: Announcer,
}

impl Translator {
    /// A translator for `kv`, which must [record events](KvManager::records_events).
    pub fn new(kv: &KvManager) -> Self {
        Self {
            block_size: kv.block_size(),
            #[cfg(feature = "zmq")]
            has_events: kv.records_events(),
            hasher: BlockHasher::default(),
            adapter_paths: AdapterPaths::default(),
            max_offloaded_blocks: 1 << 20,
            blocks: HashMap::new(),
            tiers: HashMap::new(),
            announcer: Announcer::new(kv.groups().to_vec()),
        }
    }

    /// The algorithm and seed. By default, `sha256_cbor` with vLLM's own seed.
    pub fn with_hasher(self, hasher: BlockHasher) -> Self {
        Self { hasher, ..self }
    }

    /// Sends whole digests in place of integers, as `VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0` does.
    pub fn with_whole_digests(mut self, whole_digests: bool) -> Self {
        self.announcer.whole_digests = whole_digests;
        self
    }

    /// Writes salts and media ids as NVIDIA Dynamo reads them. Without this, Dynamo takes their blocks
    /// for plain ones. Hashes do not change.
    ///
    /// It leaves out what Dynamo could only mistake: the blocks of an adapter with an empty name or of
    /// a salt that is empty or not UTF-8, and the windows and recurrent states in a store.
    ///
    /// Leave it off for other routers, and behind Dynamo's vLLM worker, whose requests come with
    /// their keys in that form.
    pub fn with_dynamo_keys(mut self, dynamo_keys: bool) -> Self {
        self.announcer.dynamo_keys = dynamo_keys;
        self
    }

    /// The path that is hashed with an adapter's name. By default it is the name again, which will
    /// do unless the hashes must equal those of a vLLM that serves the same adapter.
    pub fn with_adapter_path(mut self, name: &str, path: &str) -> Self {
        self.adapter_paths.by_name.insert(name.into(), path.into());
        self
    }

    /// As [`with_adapter_path`](Self::with_adapter_path), for one version of an adapter, and at any
    /// time before its first block is translated. It takes precedence over the path of the name.
    pub fn set_adapter_path(&mut self, adapter: &Adapter, path: &str) {
        self.adapter_paths.by_adapter.insert(adapter.clone(), path.into());
    }

    /// The most blocks to keep track of in each kind of lower tier, since a remote one never says
    /// what has expired. Past that, the oldest are reported as removed. By default 2²⁰.
    pub fn with_max_offloaded_blocks(self, max_offloaded_blocks: usize) -> Self {
        Self { max_offloaded_blocks, ..self }
    }

    /// vLLM's events for what [`drain_events`](KvManager::drain_events) gave.
    pub fn translate(&mut self, events: impl IntoIterator<Item = Event>) -> Vec<KvEvent> {
        events.into_iter().for_each(|event| self.apply(event));
        mem::take(&mut self.announcer.pending)
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Stored { parent, entries, mut token_ids, next_token_ids, keys, .. } => {
                token_ids.extend(next_token_ids);
                self.store(parent, &entries, &token_ids, keys.as_deref());
            }
            Event::Removed { entries, .. } => {
                for group in 0..self.announcer.groups.len() {
                    entries.iter().for_each(|&entry| self.empty(entry, group));
                }
                entries.iter().for_each(|entry| drop(self.blocks.remove(entry)));
            }
            Event::Filled { entry, group, .. } => self.fill(entry, group),
            Event::Emptied { entry, group, .. } => self.empty(entry, group),
            Event::Offloaded { medium, blocks, .. } => self.offload(medium, &blocks),
            Event::Dropped { medium, tags, .. } => {
                let tier = self.tiers.entry(medium).or_insert_with(LruCache::unbounded);
                for (digest, group) in tags.into_iter().filter_map(|tag| tier.pop(&tag)) {
                    self.announcer.remove(digest, group, vllm_medium(medium));
                }
            }
            Event::Cleared => {
                (self.blocks, self.tiers) = Default::default();
                self.announcer.clear();
            }
            _ => {}
        }
    }

    /// `token_ids` are those of the entries, and then the last one's lookahead.
    fn store(
        &mut self,
        mut parent: Option<EntryId>,
        entries: &[EntryId],
        token_ids: &[u32],
        mut keys: Option<&BlockKeys>,
    ) {
        if keys.is_some_and(BlockKeys::is_private)
            || self.announcer.dynamo_keys && !keys.is_none_or(dynamo::can_query)
            || parent.is_some_and(|parent| !self.blocks.contains_key(&parent))
        {
            return;
        }
        let num_lookahead = token_ids.len().saturating_sub(entries.len() * self.block_size);
        let windows = token_ids.windows(self.block_size + num_lookahead).step_by(self.block_size);
        for (&entry, window) in entries.iter().zip(windows) {
            let (tokens, lookahead) = window.split_at(self.block_size);
            let before = parent.replace(entry).and_then(|parent| self.blocks.get(&parent));
            let (paths, hasher) = (&self.adapter_paths, &mut self.hasher);
            let block = Block::new(before, tokens, lookahead, keys.take(), paths, hasher);
            self.blocks.insert(entry, block);
        }
        for group in 0..self.announcer.groups.len() {
            if self.announcer.groups[group].keeps_every_block() {
                entries.iter().for_each(|&entry| self.fill(entry, group));
            }
        }
    }

    fn fill(&mut self, entry: EntryId, group: usize) {
        if let Some(block) = self.blocks.get_mut(&entry)
            && group < self.announcer.groups.len()
            && block.groups & 1 << group == 0
        {
            block.groups |= 1 << group;
            self.announcer.add(block, group, VllmMedium::Gpu);
        }
    }

    fn empty(&mut self, entry: EntryId, group: usize) {
        if let Some(block) = self.blocks.get_mut(&entry)
            && block.groups & 1 << group != 0
        {
            block.groups &= !(1 << group);
            self.announcer.remove(block.digest, group, VllmMedium::Gpu);
        }
    }

    fn offload(&mut self, medium: Medium, blocks: &[OffloadedBlock]) {
        let tier = self.tiers.entry(medium).or_insert_with(LruCache::unbounded);
        let mut lost = Vec::new();
        for &OffloadedBlock { entry, group, tag, .. } in blocks {
            if let Some(block) = self.blocks.get(&entry)
                && group < self.announcer.groups.len()
            {
                self.announcer.add(block, group, vllm_medium(medium));
                lost.extend(tier.put(tag, (block.digest, group)));
                if tier.len() > self.max_offloaded_blocks {
                    lost.extend(tier.pop_lru().map(|(_, oldest)| oldest));
                }
            }
        }
        // Last, so that a block that is offloaded again is never said to be gone.
        for (digest, group) in lost {
            self.announcer.remove(digest, group, vllm_medium(medium));
        }
    }
}

fn vllm_medium(medium: Medium) -> VllmMedium {
    if medium == Medium::Host { VllmMedium::Cpu } else { VllmMedium::Storage }
}

/// Shows no tokens and no salts.
impl fmt::Debug for Translator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Translator")
            .field("block_size", &self.block_size)
            .field("groups", &self.announcer.groups)
            .field("num_blocks", &self.blocks.len())
            .finish_non_exhaustive()
    }
}
