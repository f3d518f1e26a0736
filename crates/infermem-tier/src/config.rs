//! What a scheduler and its workers must agree on.

use std::sync::Arc;
use std::time::Duration;

use infermem_kv::transfer::BlockLayout;
use infermem_kv::{KvManager, KvManagerBuilder};

use crate::{Medium, Namespace, SetupError};

/// The most blocks that may wait in one store's staging memory, however small they are.
const MAX_STAGING_BLOCKS: usize = 4096;

/// The layout, the ranks and the tiers of one cache. Make the same one in every process, for the
/// [`TieredManager`](crate::TieredManager) and for each [`Worker`](crate::Worker).
#[derive(Clone, Debug)]
#[must_use]
pub struct TierConfig {
    pub(crate) layout: Arc<dyn BlockLayout>,
    pub(crate) num_ranks: usize,
    pub(crate) shard_rank: Option<usize>,
    pub(crate) fingerprint: Option<Vec<u8>>,
    pub(crate) host_bytes: Option<usize>,
    pub(crate) stores: Vec<Medium>,
    pub(crate) swap_bytes: usize,
    pub(crate) staging_bytes: usize,
    pub(crate) tier_timeout: Duration,
    pub(crate) load_timeout: Duration,
}

impl TierConfig {
    /// The default of [`staging_bytes`](Self::staging_bytes).
    pub const DEFAULT_STAGING_BYTES: usize = 64 << 20;

    /// No tiers yet, for a rank for each of the layout's shards. `KvLayout::sharding` gives a layout.
    pub fn new(layout: impl BlockLayout) -> Self {
        Self {
            num_ranks: layout.num_shards(),
            layout: Arc::new(layout),
            shard_rank: None,
            fingerprint: None,
            host_bytes: None,
            stores: Vec::new(),
            swap_bytes: 0,
            staging_bytes: Self::DEFAULT_STAGING_BYTES,
            tier_timeout: Duration::from_secs(2),
            load_timeout: Duration::from_secs(10),
        }
    }

    /// Identifies the model, for tiers and hand-off: any bytes that change whenever its K and V
    /// would. A digest of the weights and the config will do; a name or a path will not.
    pub fn fingerprint(self, fingerprint: &[u8]) -> Self {
        Self { fingerprint: Some(fingerprint.to_vec()), ..self }
    }

    /// Pins this much memory for each rank, as the first tier. Its capacity adds to the device's.
    ///
    /// Ranks that have the same heads and share a worker share one copy, and so pin it only once.
    pub fn host_bytes(self, host_bytes: usize) -> Self {
        Self { host_bytes: Some(host_bytes), ..self }
    }

    /// Adds a tier below those given so far, for which each worker gets a [`Store`](crate::Store).
    pub fn store(mut self, medium: Medium) -> Self {
        self.stores.push(medium);
        self
    }

    /// Pins this much memory for each rank, to [swap sequences out](crate::TieredManager::swap_out) to.
    pub fn swap_bytes(self, swap_bytes: usize) -> Self {
        Self { swap_bytes, ..self }
    }

    /// The pinned memory, for each rank, in which blocks wait for each store. The default is 64 MiB.
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes, ..self }
    }

    /// How long one call on a store, one request's lookup or a worker's silence may last by the
    /// engine's clock, before requests go on without it. The default is two seconds.
    pub fn tier_timeout(self, tier_timeout: Duration) -> Self {
        Self { tier_timeout, ..self }
    }

    /// How long the stores may spend reading one prefix, by the engine's clock. Its requests then
    /// go on with what has arrived. The default is ten seconds.
    pub fn load_timeout(self, load_timeout: Duration) -> Self {
        Self { load_timeout, ..self }
    }

    /// For a layout that is itself a [shard](BlockLayout::shard_of), which one it is. That keeps its stored
    /// blocks apart from the other shards', each of which has a manager of its own.
    pub fn shard_rank(self, rank: usize) -> Self {
        Self { shard_rank: Some(rank), ..self }
    }

    /// Starts building the manager for a pool of `num_blocks`, with the layout's groups and these tiers.
    pub fn manager(&self, num_blocks: usize) -> Result<KvManagerBuilder, SetupError> {
        let builder = KvManager::builder(num_blocks, self.layout.block_size());
        self.configure(builder.draft_depth(self.layout.draft_depth()))
    }

    /// Gives a manager of the layout's block size the layout's groups and these tiers.
    pub fn configure(&self, builder: KvManagerBuilder) -> Result<KvManagerBuilder, SetupError> {
        let sizes = self.sizes()?;
        let builder = builder.groups(self.layout.groups().to_vec());
        Ok(builder.host_blocks(sizes.host_blocks).num_tiers(self.stores.len()))
    }

    /// Checks it, and turns its bytes into blocks.
    pub(crate) fn sizes(&self) -> Result<Sizes, SetupError> {
        let block_bytes = self.layout.block_bytes();
        SetupError::check("bytes of a block", block_bytes, &block_bytes.max(1))?;
        SetupError::check("number of shards", self.num_ranks, &self.num_ranks.max(1))?;
        let num_groups = self.layout.groups().len();
        SetupError::check("number of layer groups", num_groups, &num_groups.max(1))?;
        let has_tiers = self.host_bytes.is_some() || !self.stores.is_empty();
        if self.fingerprint.as_ref().map_or(has_tiers, Vec::is_empty) {
            return Err(SetupError::NoFingerprint);
        }
        let num_shards = self.layout.shard_of();
        let lacks_rank = num_shards > 1 && !self.stores.is_empty();
        if self.shard_rank.map_or(lacks_rank, |rank| rank >= num_shards) {
            return Err(SetupError::NoRank { num_shards });
        }
        Ok(Sizes {
            block_bytes,
            host_blocks: self.host_bytes.unwrap_or(0) / block_bytes,
            swap_blocks: (self.swap_bytes / block_bytes).min(i32::MAX as usize),
            staging_blocks: (self.staging_bytes / block_bytes).clamp(1, MAX_STAGING_BLOCKS),
        })
    }

    /// Names and values for all that gives the bytes of `layout` their meaning. Stored data
    /// depends on their spelling and their order.
    pub(crate) fn describe(&self, layout: &dyn BlockLayout) -> Vec<(&'static str, String)> {
        let (mut fields, num_shards) = (layout.describe(), layout.shard_of());
        let rank = self.shard_rank.filter(|_| num_shards > 1);
        fields.extend(rank.map(|rank| ("rank", format!("{rank} of {num_shards}"))));
        fields
    }

    /// Differs between any two whose workers could not serve each other's scheduler.
    pub(crate) fn digest(&self) -> u64 {
        let Self { fingerprint, host_bytes, stores, swap_bytes, staging_bytes, .. } = self;
        let layout = self.describe(&*self.layout);
        let text =
            format!("{:?}", (layout, fingerprint, host_bytes, stores, swap_bytes, staging_bytes));
        Namespace::new([text.as_bytes()]).key(&[0; 32], 0, 0).tag()
    }
}

/// A [`TierConfig`] in blocks, each of `block_bytes` on each rank.
#[derive(Debug)]
pub(crate) struct Sizes {
    pub(crate) block_bytes: usize,
    pub(crate) host_blocks: usize,
    pub(crate) swap_blocks: usize,
    pub(crate) staging_blocks: usize,
}
