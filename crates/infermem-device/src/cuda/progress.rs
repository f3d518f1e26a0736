//! How far each stream has come, and which operations are ordered across streams.
//!
//! A stream numbers its operations from 1. Its [`Progress`] is the timeline that a view of pinned
//! memory asks whether a copy is done, and otherwise waits on.
//!
//! A view inside a host function cannot wait, or ask the driver. It needs to know the order instead.
//! Operations ordered before the function must be done, since the function is running:
//! [`Predecessors`] lists them. Operations ordered after it cannot have started: a stream's
//! dependencies tell which those are.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use super::keep_alive::KeepAlive;
use super::stream::GpuStream;
use crate::backend::deferred::is_in_host_function;
use crate::backend::{Timeline, is_in_view};
use crate::{Error, Result, lock};

thread_local! {
    /// The stream id and the operation number of the host function that is running on this thread.
    pub(super) static HOST_FUNCTION: Cell<Option<(usize, u64)>> = const { Cell::new(None) };
}

/// From its operation `at` on, a stream is behind operation `number` of the stream with this id.
struct Dependency {
    at: u64,
    stream: usize,
    number: u64,
}

pub(super) struct Progress {
    pub(super) stream: Weak<GpuStream>,
    /// Operations up to this one are known to be done. More may be.
    done: AtomicU64,
    id: usize,
    /// One for each operation of another stream that this stream waits for, oldest first.
    dependencies: Mutex<VecDeque<Dependency>>,
}

impl Progress {
    pub(super) fn new(stream: Weak<GpuStream>) -> Arc<Self> {
        static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
        let id = NEXT_ID.fetch_add(1, SeqCst);
        Arc::new(Self { stream, done: AtomicU64::new(0), id, dependencies: Mutex::default() })
    }

    pub(super) fn has_done(&self, number: u64) -> bool {
        self.done.load(SeqCst) >= number
    }

    pub(super) fn advance(&self, number: u64) {
        self.done.fetch_max(number, SeqCst);
    }

    /// Identifies the stream. Unlike an address, it is never reused.
    pub(super) fn id(&self) -> usize {
        self.id
    }

    /// Notes that operation `at` waits for all of `predecessors`.
    pub(super) fn add_dependencies(&self, at: u64, predecessors: &Predecessors) {
        let mut dependencies = lock(&self.dependencies);
        while dependencies.pop_front_if(|old| self.has_done(old.at)).is_some() {}
        let pending = predecessors.0.iter().filter(|point| !point.is_done());
        dependencies.extend(pending.map(|point| Dependency {
            at,
            stream: point.progress.id,
            number: point.number,
        }));
    }
}

impl Timeline for Progress {
    fn is_done(&self, number: u64) -> bool {
        self.has_done(number)
    }

    fn wait(&self, number: u64) -> Result<()> {
        if is_in_host_function() {
            return Err(Error::WouldDeadlock);
        }
        let Some(stream) = self.stream.upgrade() else {
            // A stream is dropped only once its work is done.
            self.advance(number);
            return Ok(());
        };
        if !is_in_view() {
            return stream.wait_for(number);
        }
        stream.poll()?;
        if self.has_done(number) { Ok(()) } else { Err(Error::WouldDeadlock) }
    }

    fn is_behind_this_thread(&self, number: u64) -> bool {
        let Some((stream, function)) = HOST_FUNCTION.get() else { return false };
        let is_the_cause =
            |one: &Dependency| one.at <= number && one.stream == stream && one.number >= function;
        (self.id == stream && number >= function)
            || lock(&self.dependencies).iter().any(is_the_cause)
    }
}

/// One operation of one stream.
#[derive(Clone)]
pub(super) struct SyncPoint {
    pub(super) progress: Arc<Progress>,
    pub(super) number: u64,
}

impl SyncPoint {
    pub(super) fn is_done(&self) -> bool {
        self.progress.has_done(self.number)
    }
}

/// All that is ordered before some operation or event, as the last such operation of each stream.
/// This is a vector clock.
#[derive(Clone, Default)]
pub(super) struct Predecessors(SmallVec<[SyncPoint; 2]>);

impl Predecessors {
    pub(super) fn add(&mut self, point: &SyncPoint) {
        self.0.retain(|known| !known.is_done());
        match self.0.iter_mut().find(|known| Arc::ptr_eq(&known.progress, &point.progress)) {
            Some(known) => known.number = known.number.max(point.number),
            None => self.0.push(point.clone()),
        }
    }

    pub(super) fn points(&self) -> &[SyncPoint] {
        &self.0
    }

    /// Notes that all these operations are done, because what follows them has been seen to run.
    pub(super) fn mark_done(&self) {
        self.0.iter().for_each(|point| point.progress.advance(point.number));
    }

    /// As `mark_done`, and retires those operations.
    pub(super) fn retire(&self) {
        self.mark_done();
        let streams = self.0.iter().filter_map(|point| point.progress.stream.upgrade());
        streams.for_each(|stream| stream.retire(true));
    }
}

impl KeepAlive {
    /// Drops it once the operation at `point` is done, or now if there is none.
    pub(super) fn drop_after(self, point: Option<&SyncPoint>) {
        let Some(point) = point.filter(|point| !point.is_done()) else { return };
        // If the stream is gone its work is done, and `self` can be dropped now.
        if let Some(stream) = point.progress.stream.upgrade() {
            let mut keep_alive = lock(&stream.keep_alive);
            let place = keep_alive.partition_point(|(number, _)| *number <= point.number);
            keep_alive.insert(place, (point.number, self));
        }
    }
}
