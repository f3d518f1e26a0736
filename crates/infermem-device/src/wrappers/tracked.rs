use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::backend::{AllocRequest, Backend, Op, RawEvent, RawStream};
use crate::{Allocation, Result, lock};

/// What a [`Tracked`] back end has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Allocations not yet freed.
    pub num_live: usize,
    /// The bytes that they asked for.
    pub live_bytes: usize,
    /// The bytes that they take, padding included.
    pub reserved_bytes: usize,
    /// The highest that `live_bytes` has been.
    pub peak_live_bytes: usize,
    /// The highest that `reserved_bytes` has been.
    pub peak_reserved_bytes: usize,
    /// Successful allocations so far.
    pub num_allocations: u64,
    /// Uploads, downloads and copied ranges or pieces so far. Merged ranges count once.
    pub num_copies: u64,
    /// The bytes of those copies.
    pub copied_bytes: u64,
}

/// The allocations that are still live, largest first. It prints one a line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// Their records.
    pub allocations: Vec<Allocation>,
}

impl LeakReport {
    /// Whether everything has been freed.
    pub fn is_empty(&self) -> bool {
        self.allocations.is_empty()
    }
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "live allocations: {}", self.allocations.len())?;
        self.allocations.iter().try_for_each(|live| {
            let Allocation { label, size_bytes, reserved_bytes, memory_type, .. } = live;
            write!(f, "\n  {label}: {size_bytes} bytes ({reserved_bytes} reserved), {memory_type}")
        })
    }
}

#[derive(Debug, Default)]
struct Counters {
    live: Mutex<(BTreeMap<usize, Allocation>, Stats)>,
    // Outside the mutex, so that tracking adds no lock to a stream's work.
    num_copies: AtomicU64,
    copied_bytes: AtomicU64,
}

/// A back end that keeps statistics and can report leaks. Clones share the counts.
///
/// ```
/// use infermem_device::{Device, HostBackend, Tracked};
///
/// let tracked = Tracked::new(HostBackend::new());
/// let device = Device::new(tracked.clone());
/// let logits = device.alloc(100, "logits")?;
/// assert_eq!((tracked.stats().live_bytes, tracked.stats().reserved_bytes), (100, 256));
/// assert!(tracked.leak_report().to_string().contains("logits"));
/// drop(logits);
/// assert!(tracked.leak_report().is_empty());
/// # Ok::<_, infermem_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Tracked {
    inner: Arc<dyn Backend>,
    counters: Arc<Counters>,
}

impl Tracked {
    /// Counts what goes to `inner`.
    pub fn new(inner: impl Backend) -> Self {
        Self { inner: Arc::new(inner), counters: Arc::default() }
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let (live, stats) = &*lock(&self.counters.live);
        let num_copies = self.counters.num_copies.load(Relaxed);
        let copied_bytes = self.counters.copied_bytes.load(Relaxed);
        Stats { num_live: live.len(), num_copies, copied_bytes, ..*stats }
    }

    /// What is live now. Synchronise streams first, since queued work keeps its buffers alive.
    pub fn leak_report(&self) -> LeakReport {
        let mut allocations = Vec::from_iter(lock(&self.counters.live).0.values().cloned());
        allocations.sort_by_key(|live| std::cmp::Reverse(live.size_bytes));
        LeakReport { allocations }
    }
}

impl fmt::Debug for Tracked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tracked").field("inner", &self.inner).finish_non_exhaustive()
    }
}

// SAFETY: all memory and all work are the inner back end's.
unsafe impl Backend for Tracked {
    forward!(kind, memory_info, is_mappable, create_stream, destroy_stream, synchronize);
    forward!(record_event, poll_event, destroy_event);
    forward!(page_bytes, reserve, map_pages, unreserve, native_handle, adopt_stream, as_cuda);

    fn allocate(&self, request: &AllocRequest<'_>) -> Result<Allocation> {
        let allocation = self.inner.allocate(request)?;
        let (live, stats) = &mut *lock(&self.counters.live);
        live.insert(allocation.address, allocation.clone());
        stats.num_allocations += 1;
        stats.live_bytes += allocation.size_bytes;
        stats.reserved_bytes += allocation.reserved_bytes;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
        Ok(allocation)
    }

    unsafe fn free(&self, allocation: &Allocation) {
        // First, because another thread can be given this address as soon as it is freed.
        {
            let (live, stats) = &mut *lock(&self.counters.live);
            live.remove(&allocation.address);
            stats.live_bytes -= allocation.size_bytes;
            stats.reserved_bytes -= allocation.reserved_bytes;
        }
        // SAFETY: the allocation is the inner back end's, and the caller is done with it.
        unsafe { self.inner.free(allocation) };
    }

    unsafe fn submit(&self, stream: RawStream, op: Op<'_>) -> Result<()> {
        let (num_copies, copied_bytes) = match &op {
            Op::Upload { src, .. } => (1, src.len()),
            Op::Download { dst, .. } => (1, dst.len()),
            Op::Copy { ranges, .. } => ranges
                .clone()
                .fold((0, 0), |(count, bytes), range| (count + 1, bytes + range.len_bytes)),
            Op::CopyPieces(pieces) => {
                let lens = pieces.iter().map(|piece| piece.range.len_bytes).filter(|&len| len > 0);
                (lens.clone().count() as u64, lens.sum())
            }
            _ => (0, 0),
        };
        // SAFETY: the handles are the inner back end's, so the caller's promises hold for it.
        unsafe { self.inner.submit(stream, op) }?;
        self.counters.num_copies.fetch_add(num_copies, Relaxed);
        self.counters.copied_bytes.fetch_add(copied_bytes as u64, Relaxed);
        Ok(())
    }
}
