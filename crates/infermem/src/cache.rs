//! A manager and its storage, as one.

use std::{ops::Deref, time::Duration};

use crate::{
    Device, KvCacheBuilder, KvError, KvLayout, KvTensor, Metadata, PrepareError, Prompt, Sequence,
    device::{self, Access, Stream},
    kv::{BlockId, Event, Foreign, KvManager, Media, PinnedPrefix, Retention, Slots, Step},
    storage::Shard,
    tier::{TieredManager, Worker},
};

/// A paged KV cache on one device, or sharded over several for tensor parallelism.
///
/// It has the verbs of [`KvManager`], and dereferences to it for everything that only reads. What
/// it adds is the memory, that [`prepare`](Self::prepare) performs the block copies and clearing, and
/// [tiers](Self::poll_load), [swapping](Self::swap_out) and [hand-off](Self::export). The
/// [crate page](crate) shows an engine's loop.
#[derive(Debug)]
pub struct KvCache {
    /// Absent if no block can leave the device.
    pub(crate) worker: Option<Box<Worker>>,
    pub(crate) manager: TieredManager,
    pub(crate) shards: Vec<Shard>,
    pub(crate) layer_groups: Vec<usize>,
    pub(crate) layout: KvLayout,
    /// The most that it can grow to, if it can be resized.
    pub(crate) max_blocks: Option<usize>,
}

impl Deref for KvCache {
    type Target = KvManager;

    fn deref(&self) -> &KvManager {
        &self.manager
    }
}

impl KvCache {
    /// Starts building a cache on one device.
    pub fn builder(device: &Device, layout: KvLayout) -> KvCacheBuilder {
        Self::sharded(std::slice::from_ref(device), layout)
    }

    /// Starts building a cache whose heads are [divided](KvLayout::shard) among `devices`. One
    /// manager serves them all, so a block has the same id on each.
    pub fn sharded(devices: &[Device], layout: KvLayout) -> KvCacheBuilder {
        KvCacheBuilder::new(devices, layout)
    }

    /// The whole model's layout.
    pub fn layout(&self) -> &KvLayout {
        &self.layout
    }

    /// How many devices it spans.
    pub fn num_shards(&self) -> usize {
        self.shards.len()
    }

    /// A layer's storage on one shard: K then V, or the one tensor of a fused, latent or recurrent
    /// layer. It is empty if there is no such shard or layer.
    pub fn tensors(&self, shard: usize, layer: usize) -> &[KvTensor] {
        self.shards.get(shard).and_then(|shard| shard.layers.get(layer)).map_or(&[], Vec::as_slice)
    }

    /// For each layer, the group whose [`Metadata`] its kernels must use.
    pub fn layer_groups(&self) -> &[usize] {
        &self.layer_groups
    }

    /// The stream on which a shard's block copies are queued, and so its kernels must be.
    pub fn stream(&self, shard: usize) -> Option<&Stream> {
        self.shards.get(shard).map(|shard| &shard.stream)
    }

    /// Runs `work` while no transfer touches the cache's storage, for a CPU engine that reaches
    /// [lent memory](KvCacheBuilder::storage) through its own tensors.
    ///
    /// Tiers copy blocks on other threads. Those are never the step's blocks, but a tensor library in
    /// Rust borrows a whole tensor to reach any part of it. Transfers wait meanwhile, so keep `work` to
    /// the reads and writes of K and V. A GPU's memory needs no claim, and gets none.
    ///
    /// # Errors
    ///
    /// See [`device::with_claims`].
    pub fn with_storage_claimed<R>(&self, work: impl FnOnce() -> R) -> device::Result<R> {
        let tensors = self.shards.iter().flat_map(|shard| shard.layers.iter().flatten());
        device::with_claims(tensors.map(|tensor| (tensor.buffer(), Access::Write)), work)
    }

    /// Writes the metadata for one step, as [`KvManager::prepare`] does, and queues the step's
    /// block copies and [clearing](Step::clears) on every shard.
    ///
    /// Queue the step's kernels before calling the cache again: the next step's copies, and any
    /// transfer that a later call starts, are ordered after what is on the stream by then.
    pub fn prepare<'a, 'm>(
        &mut self,
        batch: impl IntoIterator<Item = &'a Sequence>,
        metadata: &mut (impl AsMut<[Metadata<'m>]> + ?Sized),
    ) -> Result<Step<'_>, PrepareError> {
        // Both can safely be repeated, so after a failure the manager still has them for the next
        // attempt.
        self.manager.prepare_with(batch, metadata, |step| {
            for shard in &mut self.shards {
                if !step.copies.is_empty() {
                    shard.copy_blocks(step.copies)?;
                }
                if !step.clears.is_empty() {
                    shard.clear_blocks(step.clears)?;
                }
            }
            Ok(())
        })
    }

    /// Sets the clock, as [`KvManager::advance`] does, and moves transfers along without waiting for
    /// any. Call it once a step.
    pub fn advance(&mut self, now: Duration) {
        let Some(worker) = &self.worker else { return KvManager::advance(&mut self.manager, now) };
        worker.mark_seen();
        self.between_exchanges(|manager| manager.advance(now));
    }

    /// Starts a sequence, which holds its cached prefix. See [`KvManager::admit`].
    ///
    /// With tiers, it also starts to look there, and [`poll_load`](Self::poll_load) comes next.
    pub fn admit(&mut self, prompt: Prompt<'_>) -> Result<Sequence, KvError> {
        self.then_start(|manager| manager.admit(prompt))
    }

    /// Repeats the lookup of a sequence that has not started. See [`KvManager::refresh`].
    ///
    /// It looks only on the device, and with tiers only once [`poll_load`](Self::poll_load) is ready.
    pub fn refresh(&mut self, sequence: &Sequence, prompt: Prompt<'_>) -> Result<usize, KvError> {
        self.manager.refresh(sequence, prompt)
    }

    /// Adds slots to the next step, all or none. See [`KvManager::reserve`].
    #[inline]
    pub fn reserve(&mut self, sequence: &Sequence, num_slots: usize) -> Result<(), KvError> {
        self.retrying(|manager| manager.reserve(sequence, num_slots))
    }

    /// Reserves with drafts or lookahead. See [`KvManager::reserve_with`].
    pub fn reserve_with(&mut self, sequence: &Sequence, slots: Slots) -> Result<(), KvError> {
        self.retrying(|manager| manager.reserve_with(sequence, slots))
    }

    /// Makes written tokens reusable. See [`KvManager::commit`].
    #[inline]
    pub fn commit(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        self.manager.commit(sequence, token_ids)
    }

    /// Makes tokens reusable before their step has run. See [`KvManager::publish`].
    pub fn publish(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        self.manager.publish(sequence, token_ids)
    }

    /// Gives a running sequence the keys of more media. See [`KvManager::add_media`].
    pub fn add_media(&mut self, sequence: &Sequence, media: &[Media]) -> Result<(), KvError> {
        self.manager.add_media(sequence, media)
    }

    /// Takes blocks with bad bytes out of the index. See [`KvManager::invalidate`].
    ///
    /// A store keeps what it has been given, so call this before the next [`advance`](Self::advance).
    pub fn invalidate(&mut self, blocks: &[BlockId]) {
        self.manager.invalidate(blocks);
    }

    /// Frees idle blocks on the device, and leaves the tiers as they are. See [`KvManager::evict_idle`].
    pub fn evict_idle(&mut self, max_blocks: usize) -> usize {
        self.between_exchanges(|manager| manager.evict_idle(max_blocks))
    }

    /// Gives back the uncommitted slots. See [`KvManager::rollback`].
    pub fn rollback(&mut self, sequence: &Sequence) -> Result<(), KvError> {
        self.manager.rollback(sequence)
    }

    /// Shortens a sequence. See [`KvManager::truncate`].
    pub fn truncate(&mut self, sequence: &Sequence, num_tokens: usize) -> Result<(), KvError> {
        self.manager.truncate(sequence, num_tokens)
    }

    /// Branches a sequence, with copy on write. See [`KvManager::fork`].
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence, KvError> {
        self.retrying(|manager| manager.fork(sequence))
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
        self.then_start(|manager| manager.release_with(sequence, retention))
    }

    /// Keeps a cached prefix from eviction. See [`KvManager::pin`].
    pub fn pin(&mut self, prompt: Prompt<'_>) -> Result<PinnedPrefix, KvError> {
        self.manager.pin(prompt)
    }

    /// Undoes a pin. See [`KvManager::unpin`].
    pub fn unpin(&mut self, pinned: PinnedPrefix) -> Result<(), Foreign<PinnedPrefix>> {
        self.manager.unpin(pinned)
    }

    /// The changes to the index since the last call. See [`KvManager::drain_events`].
    pub fn drain_events(&mut self) -> impl ExactSizeIterator<Item = Event> {
        self.manager.drain_events()
    }
}
