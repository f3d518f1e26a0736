//! Sizing and allocating a cache.

use std::{any::Any, sync::Arc, time::Duration};

use crate::{
    BuildError, Device, KvCache, KvLayout, StridedBuffer, adopt,
    device::{Buffer, Stream, StreamMode},
    kv::{self, EvictionPolicy, KvManager, KvManagerBuilder},
    model::Placement,
    storage::{Shard, StorageBuffer},
    tier::{HostStore, Store, TierConfig, TieredManager, Worker},
};

#[derive(Debug)]
enum Size {
    Budget(usize),
    Blocks(usize),
    Storage(Vec<Buffer>),
    Strided(Vec<StridedBuffer>),
}

/// Options for a [`KvCache`]. Its size must be given, in one of four ways.
#[derive(Debug)]
#[must_use]
pub struct KvCacheBuilder {
    devices: Vec<Device>,
    layout: KvLayout,
    size: Option<Size>,
    max_blocks: Option<usize>,
    streams: Option<Vec<Stream>>,
    manager: KvManagerBuilder,
    /// Absent if the layout is not valid, which `build` reports.
    config: Option<TierConfig>,
    /// Of host memory, for all the devices together.
    host_bytes: Option<usize>,
    stores: Vec<Arc<dyn Store>>,
    staging_bytes: usize,
    /// Whether blocks can ever leave the device.
    needs_worker: bool,
}

impl KvCacheBuilder {
    pub(crate) fn new(devices: &[Device], layout: KvLayout) -> Self {
        let manager = KvManager::builder(0, layout.block_size()).draft_depth(layout.draft_depth());
        Self {
            devices: devices.to_vec(),
            config: layout.sharding(devices.len()).ok().map(TierConfig::new),
            layout,
            size: None,
            max_blocks: None,
            streams: None,
            manager,
            host_bytes: None,
            stores: Vec::new(),
            staging_bytes: TierConfig::DEFAULT_STAGING_BYTES,
            needs_worker: false,
        }
    }

    fn configure(self, change: impl FnOnce(TierConfig) -> TierConfig) -> Self {
        Self { config: self.config.map(change), ..self }
    }

    /// Takes as many blocks as fit in this many bytes on each device, the null block included.
    /// The device may round each buffer up to its page size on top of that.
    pub fn budget_bytes(self, budget_bytes: usize) -> Self {
        Self { size: Some(Size::Budget(budget_bytes)), ..self }
    }

    /// Takes this many usable blocks, and the null block.
    pub fn num_blocks(self, num_blocks: usize) -> Self {
        Self { size: Some(Size::Blocks(num_blocks)), ..self }
    }

    /// Uses the engine's memory, and as many blocks as it holds. [`Device::adopt`] makes a buffer
    /// of a raw pointer.
    ///
    /// Give, for each shard in turn, the buffers that [`KvLayout::buffer_block_bytes`] lists for
    /// [its layout](KvLayout::shard). On the host, use the engine's own handles to that memory only
    /// inside [`KvCache::with_storage_claimed`].
    pub fn storage(self, buffers: impl IntoIterator<Item = Buffer>) -> Self {
        Self { size: Some(Size::Storage(buffers.into_iter().collect())), ..self }
    }

    /// Uses the engine's memory however it is cut into buffers, and as many blocks as it holds.
    ///
    /// Give the same number of buffers for each shard in turn. A block's bytes are its share of
    /// each of them, in that order, and [`KvLayout::placement`] says where each tensor lies in
    /// those bytes. No tensor may cross from one buffer to the next. The cache touches no other
    /// bytes, and stored blocks are the same however they were cut.
    ///
    /// ```
    /// use infermem::{DType, Device, KvCache, KvLayout, StridedBuffer};
    ///
    /// // One pool, with all of a block's layers together.
    /// let (device, layout) = (Device::host(), KvLayout::new(4, 2, 64, DType::BF16));
    /// let block_bytes = layout.bytes_per_block()?;
    /// let pool = StridedBuffer::new(device.alloc(9 * block_bytes, "pool")?, block_bytes, block_bytes);
    /// let cache = KvCache::builder(&device, layout).strided_storage([pool]).build()?;
    /// assert_eq!(cache.num_blocks(), 8);
    /// assert_eq!(cache.tensors(0, 3)[1].block_stride_bytes(), block_bytes);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn strided_storage(self, buffers: impl IntoIterator<Item = StridedBuffer>) -> Self {
        Self { size: Some(Size::Strided(buffers.into_iter().collect())), ..self }
    }

    /// Lets the cache be [resized](KvCache::resize) up to this many blocks, or its first size if
    /// that is more, and never past [`kv::MAX_BLOCKS`].
    ///
    /// It reserves addresses for them, and so needs devices with virtual memory.
    /// Adopted storage cannot be resized.
    pub fn resizable(self, max_blocks: usize) -> Self {
        Self { max_blocks: Some(max_blocks), ..self }
    }

    /// The stream that each shard's kernels run on, so that block copies are ordered with them.
    /// By default each shard gets an inline one.
    pub fn streams(self, streams: impl IntoIterator<Item = Stream>) -> Self {
        Self { streams: Some(streams.into_iter().collect()), ..self }
    }

    /// Identifies the model, for tiers and hand-off: any bytes that change whenever its K and V
    /// would. A digest of the weights and the config will do; a name or a path will not.
    pub fn fingerprint(self, fingerprint: &[u8]) -> Self {
        Self { needs_worker: true, ..self }.configure(|it| it.fingerprint(fingerprint))
    }

    /// For a layout that is one [shard](KvLayout::shard) of a model, which one it is. Its stores need
    /// that to tell its heads from the other shards'.
    pub fn rank(self, rank: usize) -> Self {
        self.configure(|it| it.shard_rank(rank))
    }

    /// Adds a tier below those given so far, which serves the prefixes that the device has lost: see
    /// [`KvCache::poll_load`].
    ///
    /// A [`HostStore`] that comes first, and by value, becomes [host memory](TierConfig::host_bytes),
    /// whose capacity adds to the device's. Any other store gets every block that is worth caching.
    pub fn tier(mut self, store: impl Store) -> Self {
        if self.host_bytes.is_none()
            && self.stores.is_empty()
            && (&store as &dyn Any).is::<HostStore>()
        {
            return Self { host_bytes: Some(store.resident_bytes()), ..self };
        }
        let medium = store.medium();
        self.stores.push(Arc::new(store));
        self.configure(|it| it.store(medium))
    }

    /// See [`TierConfig::tier_timeout`].
    pub fn tier_timeout(self, timeout: Duration) -> Self {
        self.configure(|it| it.tier_timeout(timeout))
    }

    /// See [`TierConfig::load_timeout`].
    pub fn load_timeout(self, timeout: Duration) -> Self {
        self.configure(|it| it.load_timeout(timeout))
    }

    /// See [`TierConfig::staging_bytes`].
    pub fn staging_bytes(self, staging_bytes: usize) -> Self {
        Self { staging_bytes, ..self }
    }

    /// Pins this much memory, for each device, to [swap sequences out](KvCache::swap_out) to.
    pub fn swap_bytes(self, swap_bytes: usize) -> Self {
        let needs_worker = self.needs_worker || swap_bytes > 0;
        Self { needs_worker, ..self }.configure(|it| it.swap_bytes(swap_bytes))
    }

    /// See [`KvManagerBuilder::policy`].
    pub fn policy(self, policy: impl EvictionPolicy + 'static) -> Self {
        Self { manager: self.manager.policy(policy), ..self }
    }

    /// See [`KvManagerBuilder::prefix_cache`].
    pub fn prefix_cache(self, prefix_cache: bool) -> Self {
        Self { manager: self.manager.prefix_cache(prefix_cache), ..self }
    }

    /// See [`KvManagerBuilder::events`].
    pub fn events(self, events: bool) -> Self {
        Self { manager: self.manager.events(events), ..self }
    }

    /// See [`KvManagerBuilder::history_tokens`].
    pub fn history_tokens(self, history_tokens: usize) -> Self {
        Self { manager: self.manager.history_tokens(history_tokens), ..self }
    }

    /// See [`KvManagerBuilder::append_only`].
    pub fn append_only(self, append_only: bool) -> Self {
        Self { manager: self.manager.append_only(append_only), ..self }
    }

    /// See [`KvManagerBuilder::draft_depth`]. The default is [the layout's](KvLayout::draft_depth).
    pub fn draft_depth(self, draft_depth: usize) -> Self {
        Self { manager: self.manager.draft_depth(draft_depth), ..self }
    }

    /// See [`KvManagerBuilder::clear_blocks`].
    pub fn clear_blocks(self, clear_blocks: bool) -> Self {
        Self { manager: self.manager.clear_blocks(clear_blocks), ..self }
    }

    /// Allocates the storage and builds the cache.
    pub fn build(self) -> Result<KvCache, BuildError> {
        let sharding = self.layout.sharding(self.devices.len())?;
        let placement = sharding.placement();
        let streams = check_streams(&self.devices, self.streams)?;
        let (num_blocks, adopted) =
            self.size.ok_or(BuildError::NoSize)?.resolve(placement, &streams)?;
        let max_blocks =
            self.max_blocks.map(|max_blocks| max_blocks.min(kv::MAX_BLOCKS).max(num_blocks));

        let pool_bytes =
            max_blocks.unwrap_or(num_blocks).saturating_mul(placement.bytes_per_block());
        let config = self.config.unwrap_or_else(|| TierConfig::new(sharding.clone()));
        let mut config = config.staging_bytes(self.staging_bytes.min(pool_bytes));
        if let Some(host_bytes) = self.host_bytes {
            config = config.host_bytes(host_bytes / sharding.num_distinct_shards());
        }
        let manager = config.configure(self.manager.num_blocks(num_blocks))?.build()?;
        let manager = TieredManager::new(manager, &config)?;
        if max_blocks.is_some() && !adopted.is_empty() {
            return Err(BuildError::ResizableStorage);
        }
        let per_shard = adopted.len() / streams.len();
        let (mut adopted, mut shards) =
            (adopted.into_iter().map(StorageBuffer::adopted), Vec::new());
        for stream in streams {
            let allocate = |&len: &usize| match max_blocks {
                Some(max_blocks) => StorageBuffer::resizable(stream.device(), len, max_blocks + 1),
                None => StorageBuffer::fixed(stream.device(), len, num_blocks + 1),
            };
            let storages = match per_shard {
                0 => {
                    placement.buffer_block_bytes().iter().map(allocate).collect::<Result<_, _>>()?
                }
                _ => adopted.by_ref().take(per_shard).collect(),
            };
            shards.push(Shard::new(stream, storages, placement.clone(), num_blocks + 1)?);
        }
        let first_group = |layer| placement.tensors(layer).first().map_or(0, |place| place.group);
        let layer_groups = (0..placement.num_layers()).map(first_group).collect();
        let mut worker =
            self.stores.into_iter().fold(Worker::builder(&config), |with, store| with.store(store));
        for (rank, shard) in shards.iter().enumerate() {
            worker = worker.rank(rank, &shard.stream, shard.buffers());
        }
        let worker = self.needs_worker.then(|| worker.build().map(Box::new)).transpose()?;
        let mut cache =
            KvCache { worker, manager, shards, layer_groups, layout: self.layout, max_blocks };
        // A worker reports on its stores once it has had a plan.
        cache.between_exchanges(|_| ());
        Ok(cache)
    }
}

impl Size {
    /// The number of usable blocks, and the engine's buffers if it gave any.
    fn resolve(
        self,
        placement: &Placement,
        streams: &[Stream],
    ) -> Result<(usize, Vec<StridedBuffer>), BuildError> {
        let bytes_per_block = placement.bytes_per_block();
        let held = |buffers: Vec<StridedBuffer>| {
            adopt::count_ids(&buffers, streams)
                .map(|ids| (ids.saturating_mul(bytes_per_block), buffers))
        };
        let (available_bytes, adopted) = match self {
            Self::Blocks(num_blocks) => return Ok((num_blocks, Vec::new())),
            Self::Budget(budget_bytes) => (budget_bytes, Vec::new()),
            Self::Storage(buffers) => held(adopt::dense(buffers, placement, streams.len())?)?,
            Self::Strided(buffers) => {
                adopt::check_fit(&buffers, placement, streams.len())?;
                held(buffers)?
            }
        };
        match available_bytes / bytes_per_block {
            0 | 1 => Err(BuildError::TooSmall {
                available_bytes,
                needed_bytes: bytes_per_block.saturating_mul(2),
            }),
            num_ids => Ok(((num_ids - 1).min(kv::MAX_BLOCKS), adopted)),
        }
    }
}

fn check_streams(
    devices: &[Device],
    streams: Option<Vec<Stream>>,
) -> Result<Vec<Stream>, BuildError> {
    let Some(streams) = streams else {
        return devices.iter().map(|device| Ok(device.stream(StreamMode::Inline)?)).collect();
    };
    BuildError::check_count("streams", streams.len(), devices.len())?;
    match devices.iter().zip(&streams).position(|(device, stream)| stream.device() != device) {
        Some(shard) => Err(BuildError::ForeignStream { shard }),
        None => Ok(streams),
    }
}
