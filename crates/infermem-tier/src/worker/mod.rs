//! Moving bytes, for the ranks of one process.
//!
//! A worker decides nothing and reads no engine's clock. Each transfer of a plan becomes a [`Job`],
//! whose work is queued on these threads:
//!
//! | Threads | What they do |
//! |---|---|
//! | Two [`Mover`]s | Copy between the devices and pinned memory, one each way |
//! | For each store: lookup, write, and two to read | Call the store, and hash the names of its blocks |
//! | For each store: feed | Waits for room in the store's staging memory, and has the mover fill it |
//!
//! No copy to or from the devices' blocks ever waits for a store. So a cancelled job ends, and
//! gives its blocks back, as soon as the devices do, even if a store hangs.

mod builder;
mod handoff;
mod job;
mod load;
mod lookup;
mod mover;
mod pinned;
mod ranks;
mod save;
mod staging;
mod store;
mod thread;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use infermem_device::Stream;

pub use self::builder::WorkerBuilder;
use self::{
    job::{Completions, Job, JobHandle},
    load::Reader,
    mover::{DeviceBuffers, Direction, Mover},
    pinned::PinnedSlots,
    ranks::Ranks,
    store::WatchedStore,
    thread::{Queue, Threads},
};
use crate::plan::{Plan, Report, Status, Task, TransferId};
use crate::{BlockPool, PlanError, SetupError, StridedBuffer, TierConfig, lock};

/// What the threads share.
struct Shared {
    completions: Arc<Completions>,
    ranks: Ranks,
    stores: Vec<WatchedStore>,
    slots: PinnedSlots,
    /// One for each rank. Each pool is large enough that taking a block never fails.
    pools: Vec<BlockPool>,
    batch_blocks: usize,
    /// The batch of a load from host memory.
    host_batch_blocks: usize,
}

/// The queues of one store's threads.
struct StoreQueues {
    lookup: Queue,
    read: Vec<Queue<Reader>>,
    feed: Queue,
    write: Queue,
}

/// Runs a [`TieredManager`](crate::TieredManager)'s plans on one rank's buffers, or on those of
/// several ranks in one process. The [crate page](crate) has an example.
///
/// Only [`wait`](Self::wait) blocks. Dropping a worker stops its transfers, and waits for its copies.
pub struct Worker {
    config: u64,
    /// Each rank's stream and buffers.
    memory: Vec<(Stream, Arc<[StridedBuffer]>)>,
    shared: Arc<Shared>,
    queues: Vec<StoreQueues>,
    to_host: Queue<Mover>,
    to_device: Queue<Mover>,
    num_reports: u64,
    /// Both are absent before the first plan.
    scheduler: Option<u64>,
    next_plan: Option<u64>,
    wants_tags: bool,
    jobs: HashMap<TransferId, Arc<Job>>,
    /// The status that was last reported.
    status: Status,
    seen: AtomicU64,
    // Last, since the threads end only once their queues are dropped.
    _threads: Threads,
}

impl Worker {
    /// Starts building a worker for the scheduler that has this config.
    pub fn builder(config: &TierConfig) -> WorkerBuilder {
        WorkerBuilder::new(config.clone())
    }

    /// Starts and stops the plan's transfers. Each comes after all that is on the ranks' streams now.
    ///
    /// Give a worker every plan, and start plans and queue steps in the order in which the manager
    /// made them. A plan that is refused changes nothing.
    pub fn start(&mut self, plan: &Plan) -> Result<(), PlanError> {
        if plan.config != self.config {
            return Err(PlanError::OtherConfig);
        }
        let is_joining = self.next_plan.is_none();
        match self.next_plan {
            None if !self.shared.ranks.range.clone().all(|rank| plan.joining.contains(&rank)) => {
                return Err(PlanError::NewWorker);
            }
            Some(expected) if expected != plan.number => {
                return Err(PlanError::OutOfOrder { number: plan.number, expected });
            }
            _ if self.scheduler.is_some_and(|id| id != plan.scheduler) => {
                return Err(PlanError::OtherScheduler);
            }
            _ => (self.scheduler, self.next_plan) = (Some(plan.scheduler), Some(plan.number + 1)),
        }
        if is_joining {
            // The scheduler has ignored whatever was reported until now.
            (self.num_reports, self.status.num_distinct_ranks) = (0, 0);
        }
        self.wants_tags = plan.wants_tags && self.shared.ranks.range.start == 0;

        let mut device_buffers = None;
        for (id, task) in &plan.started {
            let device_buffers = (task.num_blocks() > 0).then(|| {
                device_buffers
                    .get_or_insert_with(|| DeviceBuffers::new(&self.memory, &plan.copies))
                    .clone()
            });
            let handle =
                Job::start(*id, task.num_blocks(), device_buffers, &self.shared.completions);
            self.jobs.insert(*id, Arc::clone(handle.job()));
            self.run(*id, task, handle);
        }
        plan.cancelled.iter().filter_map(|id| self.jobs.get(id)).for_each(|job| job.cancel());
        Ok(())
    }

    fn run(&self, id: TransferId, task: &Task, handle: JobHandle) {
        match task.clone() {
            Task::Lookup { blocks, num_cached } => self.lookup(handle, blocks, num_cached),
            Task::Load { from_host, from_stores } => {
                self.copy_host(handle.clone(), Direction::ToDevice, from_host);
                from_stores
                    .into_iter()
                    .for_each(|(prompt, blocks)| self.load(handle.clone(), prompt, blocks));
            }
            Task::Offload(blocks) => self.copy_host(handle, Direction::ToHost, blocks),
            Task::Save { blocks, indices, ids, is_check } => {
                self.save(handle, blocks, indices, ids, is_check);
            }
            Task::Sync { store } => self.sync(handle, store),
            Task::Clear { store } => self.clear(handle, store),
            Task::SwapOut(blocks) => self.swap_out(handle, blocks, id),
            Task::SwapIn { blocks, out } => self.swap_in(handle, blocks, out),
            Task::Export { blocks, namespace } => self.export(handle, blocks, namespace),
            Task::Import(import) => self.import(handle, import),
        }
    }

    /// What has ended since the last call. Send every report, and at least one for each plan even if
    /// nothing has: a worker that is not heard from counts as stuck.
    pub fn poll(&mut self) -> Report {
        let ended = std::mem::take(&mut *lock(&self.shared.completions.ended));
        ended.iter().for_each(|(id, _)| drop(self.jobs.remove(id)));

        // After the outcomes, so that the statistics cover them.
        let (mut has_changed, mut dropped) = (self.status.num_distinct_ranks == 0, Vec::new());
        for (index, (store, last)) in
            self.shared.stores.iter().zip(&mut self.status.stores).enumerate()
        {
            has_changed |= store.update(last);
            let tags = store.take_dropped();
            dropped.extend((self.wants_tags && !tags.is_empty()).then_some((index, tags)));
        }
        self.status.num_distinct_ranks = self.shared.slots.num_distinct_ranks();
        self.num_reports += 1;
        Report {
            config: self.config,
            scheduler: self.scheduler,
            number: self.num_reports - 1,
            ranks: self.shared.ranks.range.clone(),
            next_plan: self.next_plan.unwrap_or(0),
            ended,
            status: has_changed.then(|| self.status.clone()),
            dropped,
        }
    }

    /// Sleeps until some transfer has got further since this or [`mark_seen`](Self::mark_seen) was last
    /// called, and tells whether that was within `timeout`.
    pub fn wait(&self, timeout: Duration) -> bool {
        let has_changed = self.shared.completions.signal.wait(self.seen.load(Relaxed), timeout);
        self.mark_seen();
        has_changed
    }

    /// As [`wait`](Self::wait), but in place of sleeping it has the context's waker woken, once and
    /// from another thread. Only the latest waker is kept.
    pub fn poll_wait(&self, context: &mut Context<'_>) -> Poll<()> {
        if !self.shared.completions.signal.poll(self.seen.load(Relaxed), context.waker()) {
            return Poll::Pending;
        }
        self.mark_seen();
        Poll::Ready(())
    }

    /// Has [`wait`](Self::wait) ignore all that has happened so far. Poll after it.
    pub fn mark_seen(&self) {
        self.seen.store(self.shared.completions.signal.count(), Relaxed);
    }

    /// Stops the transfers that use the ranks' buffers, as before the engine unmaps those, and tells
    /// whether the last copy ended within `timeout`. They are reported as having got no further.
    pub fn stop_transfers(&self, timeout: Duration) -> bool {
        let (signal, start) = (&self.shared.completions.signal, Instant::now());
        loop {
            let seen = signal.count();
            if self.jobs.values().filter(|job| !job.stop_copying()).count() == 0 {
                self.shared.stores.iter().for_each(|store| store.staging.wake());
                return true;
            }
            if !signal.wait(seen, timeout.saturating_sub(start.elapsed())) {
                return false;
            }
        }
    }

    /// Gives a rank other buffers for the transfers from now on, as after its pool has been resized.
    pub fn set_buffers(
        &mut self,
        rank: usize,
        buffers: impl IntoIterator<Item = StridedBuffer>,
    ) -> Result<(), SetupError> {
        let (ranks, block_bytes) = (&self.shared.ranks.range, self.shared.pools[0].block_bytes());
        if !ranks.contains(&rank) {
            return Err(SetupError::WrongRank { rank, expected: ranks.clone() });
        }
        let (stream, old) = &mut self.memory[rank - ranks.start];
        *old = builder::check_buffers(stream, buffers.into_iter().collect(), block_bytes)?;
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.jobs.values().for_each(|job| job.cancel());
        self.shared.stores.iter().for_each(|store| store.staging.wake());
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stores = Vec::from_iter(self.shared.stores.iter().map(|watched| &watched.store));
        f.debug_struct("Worker")
            .field("ranks", &self.shared.ranks.range)
            .field("stores", &stores)
            .finish_non_exhaustive()
    }
}
