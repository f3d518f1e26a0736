//! Pinning a worker's memory, and starting its threads.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use infermem_device::{DeviceKind, Stream};

use super::{
    Mover, PinnedSlots, Ranks, Reader, Shared, StoreQueues, Threads, WatchedStore, Worker,
};
use crate::plan::{NUM_READERS, Status, StoreStatus};
use crate::{BlockPool, SetupError, Store, StridedBuffer, TierConfig};

/// Blocks move in batches of about this size: large enough for a bus or a disk, and small enough
/// that reading one overlaps with copying the last.
pub(super) const BATCH_BYTES: usize = 8 << 20;
const MAX_BATCH_BLOCKS: usize = 2048;
/// The batch of a load from host memory to an accelerator. There is no reading to overlap with, and
/// a batch of 8 MiB would take the bus little longer than its thirty calls take the driver.
const HOST_BATCH_BYTES: usize = 64 << 20;

/// The memory and the stores of a [`Worker`].
#[derive(Debug)]
#[must_use]
pub struct WorkerBuilder {
    config: TierConfig,
    ranks: Vec<(usize, Stream, Vec<StridedBuffer>)>,
    stores: Vec<Box<dyn Store>>,
}

impl WorkerBuilder {
    pub(super) fn new(config: TierConfig) -> Self {
        Self { config, ranks: Vec::new(), stores: Vec::new() }
    }

    /// Gives it a rank, with the stream that the rank's kernels run on. Several must be consecutive.
    ///
    /// A block's bytes are its share of each of the `buffers`, in that order, and the layout's
    /// placement says where each tensor lies in those bytes.
    pub fn rank(
        mut self,
        rank: usize,
        stream: &Stream,
        buffers: impl IntoIterator<Item = StridedBuffer>,
    ) -> Self {
        self.ranks.push((rank, stream.clone(), buffers.into_iter().collect()));
        self
    }

    /// Gives it the next of the [config's stores](TierConfig::store). Ranks may share a store.
    pub fn store(mut self, store: impl Store) -> Self {
        self.stores.push(Box::new(store));
        self
    }

    /// Pins the memory and starts the threads.
    pub fn build(self) -> Result<Worker, SetupError> {
        let Self { config, ranks, stores } = self;
        let sizes = config.sizes()?;
        SetupError::check(
            "stores",
            Vec::from_iter(stores.iter().map(|it| it.medium())),
            &config.stores,
        )?;
        SetupError::check("number of ranks", ranks.len(), &ranks.len().max(1))?;
        let (first, mut memory) = (ranks[0].0, Vec::new());
        for (next, (rank, stream, buffers)) in (first..).zip(ranks) {
            if rank != next || rank >= config.num_ranks {
                let expected = if rank == next { 0..config.num_ranks } else { next..next + 1 };
                return Err(SetupError::WrongRank { rank, expected });
            }
            let buffers = check_buffers(&stream, buffers, sizes.block_bytes)?;
            memory.push((stream, buffers));
        }
        let devices = Vec::from_iter(memory.iter().map(|(stream, _)| stream.device().clone()));
        let ranks = Ranks::new(&config, first..first + devices.len());

        let blocks_in = |bytes: usize| bytes / sizes.block_bytes;
        let staging_blocks = sizes.staging_blocks;
        let batch_blocks = blocks_in(BATCH_BYTES).clamp(1, MAX_BATCH_BLOCKS).min(staging_blocks);
        let sources = ranks.first_replicas();
        let pool = |(rank, device)| {
            let is_distinct = sources[rank] == rank;
            // A store has its staging memory, and each reader fills a batch while its last is copied.
            let of_store = |store: &dyn Store| {
                let kept = blocks_in(store.resident_bytes()).div_ceil(ranks.fewest_distinct());
                (if is_distinct { kept } else { 0 })
                    .saturating_add(staging_blocks + 2 * NUM_READERS * batch_blocks)
            };
            let own = if is_distinct { sizes.host_blocks } else { 0 };
            let of_stores = stores.iter().map(|store| of_store(&**store));
            BlockPool::new(
                device,
                sizes.block_bytes,
                of_stores.fold(own + 5 * batch_blocks, usize::saturating_add),
            )
        };
        let pools = devices.iter().enumerate().map(pool).collect::<Result<Vec<_>, _>>()?;
        let slots = PinnedSlots::new(&pools, sources, sizes.host_blocks, sizes.swap_blocks)?;
        let is_host = devices.iter().all(|device| device.kind() == DeviceKind::Host);
        // A rank that repeats another's bytes gets them through batches of its own pinned memory.
        let is_direct = !is_host && slots.num_distinct_ranks() == devices.len();
        let host_batch_blocks =
            blocks_in(if is_direct { HOST_BATCH_BYTES } else { 0 }).max(batch_blocks);

        let (mut threads, mut queues) = (Threads::new(), Vec::new());
        for store in &stores {
            let name = |role| format!("{} {role}", store.medium());
            let reader = |number| {
                let reader = Reader::new(number, &devices)?;
                threads.spawn(&name("read"), reader)
            };
            let read = (0..NUM_READERS).map(reader).collect::<Result<_, _>>()?;
            queues.push(StoreQueues {
                lookup: threads.spawn(&name("lookup"), ())?,
                read,
                feed: threads.spawn(&name("feed"), ())?,
                write: threads.spawn(&name("write"), ())?,
            });
        }
        let status = stores.iter().map(|store| StoreStatus::new(store.medium())).collect();
        let stores =
            stores.into_iter().map(|store| WatchedStore::new(store, staging_blocks)).collect();
        Ok(Worker {
            config: config.digest(),
            memory,
            shared: Arc::new(Shared {
                completions: Arc::default(),
                ranks,
                stores,
                slots,
                pools,
                batch_blocks,
                host_batch_blocks,
            }),
            queues,
            to_host: Mover::spawn(&devices, &mut threads, "to host")?,
            to_device: Mover::spawn(&devices, &mut threads, "to device")?,
            num_reports: 0,
            scheduler: None,
            next_plan: None,
            wants_tags: false,
            jobs: HashMap::new(),
            status: Status { num_distinct_ranks: 0, stores: status },
            seen: AtomicU64::new(0),
            _threads: threads,
        })
    }
}

/// Checks that `buffers` are of the stream's device, and make up a block.
pub(super) fn check_buffers(
    stream: &Stream,
    buffers: Vec<StridedBuffer>,
    block_bytes: usize,
) -> Result<Arc<[StridedBuffer]>, SetupError> {
    let total_bytes = buffers.iter().map(StridedBuffer::block_bytes).fold(0, usize::saturating_add);
    SetupError::check("bytes of a block", total_bytes, &block_bytes)?;
    for one in &buffers {
        stream.check_buffer(one.buffer()).map_err(crate::Error::from)?;
        let stride_bytes = one.stride_bytes();
        SetupError::check(
            "stride of a buffer",
            stride_bytes,
            &stride_bytes.max(one.block_bytes()),
        )?;
    }
    Ok(buffers.into())
}
