//! Memory for captured graphs, which keep the addresses that they were given.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use infermem_device::{Buffer, Stream};

use super::drop_guard::{DropGuard, DropQueue, Holder};
use super::heap::{Extent, Heap};
use super::{CachingAllocator, Error, Result, lock, wait_for};

/// Memory that graphs share, and that eager work never gets. The graph cache of `infermem-graph`
/// makes one for itself.
///
/// Every capture has the whole arena, so it is as large as the largest needs, and a graph overwrites
/// the buffers of the others. It counts towards its allocator's limit, and has no canaries.
///
/// ```
/// use infermem_device::{Device, StreamMode};
/// use infermem_pool::caching::CachingAllocator;
///
/// let device = Device::host();
/// let (stream, allocator) = (device.stream(StreamMode::Inline)?, CachingAllocator::new(&device)?);
/// let arena = allocator.arena()?;
/// let capture = |len_bytes| {
///     // SAFETY: nothing uses the buffer.
///     let routing = unsafe { arena.open(&stream) }?;
///     allocator.alloc(&stream, len_bytes, "logits").map(|logits| (logits, routing.close()))
/// };
/// let (large, small) = (capture(4096)?, capture(1024)?);
/// assert_eq!(large.0.address(), small.0.address());
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
pub struct Arena {
    allocator: CachingAllocator,
    heap: Arc<Mutex<Heap>>,
}

impl Arena {
    pub(super) fn new(allocator: &CachingAllocator, heap: Heap) -> Self {
        Self { allocator: allocator.clone(), heap: Arc::new(Mutex::new(heap)) }
    }

    /// Waits for `stream`, and then serves its allocations from the arena until the result is closed
    /// or dropped. Meanwhile the allocator records no event on it. Call this before the capture begins.
    ///
    /// # Safety
    ///
    /// - Work that is given to `stream` while the arena is open runs only while the [`Footprint`]
    ///   lives.
    /// - Buffers from different calls of `open` may overlap, so the caller must never have them in
    ///   use at the same time.
    pub unsafe fn open(&self, stream: &Stream) -> Result<Routing<'_>> {
        self.allocator.check_stream(stream)?;
        wait_for(stream)?;
        self.allocator.state().open_route(stream, &self.heap)?;
        Ok(Routing { arena: self, stream: Some(stream.clone()) })
    }

    /// What it has from the device, which it keeps until it and its footprints are gone.
    pub fn reserved_bytes(&self) -> usize {
        lock(&self.heap).reserved_bytes
    }

    /// Whether any byte of `buffer` is in the arena.
    pub fn contains(&self, buffer: &Buffer) -> bool {
        let range = buffer.address()..buffer.address() + buffer.len_bytes();
        !range.is_empty() && lock(&self.heap).backed().last_overlap(&range).is_some()
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("reserved_bytes", &self.reserved_bytes()).finish()
    }
}

/// Keeps an arena [open](Arena::open) for a stream.
#[derive(Debug)]
#[must_use = "the arena closes as soon as this is dropped"]
pub struct Routing<'a> {
    arena: &'a Arena,
    stream: Option<Stream>,
}

impl Routing<'_> {
    /// Closes the arena, and returns what the graph must keep.
    pub fn close(mut self) -> Footprint {
        self.take_footprint()
    }

    fn take_footprint(&mut self) -> Footprint {
        // The lock is held to the end, so that the next opening, on any thread, finds the arena
        // empty.
        let mut state = self.arena.allocator.state();
        let route = self.stream.take().and_then(|stream| state.close_route(&stream));
        let (buffers, _guards) =
            route.map(|mut route| (route.vacate(), route.guards)).unwrap_or_default();
        Footprint { _heap: Arc::clone(&self.arena.heap), _guards, buffers }
    }
}

impl Drop for Routing<'_> {
    fn drop(&mut self) {
        self.take_footprint();
    }
}

/// The memory that one graph may use. It keeps the arena, and keeps from reuse every buffer of the
/// allocator that was live when the arena opened, or was [recorded](CachingAllocator::record_stream)
/// on its stream.
pub struct Footprint {
    _heap: Arc<Mutex<Heap>>,
    _guards: Vec<DropGuard>,
    /// Each allocation has a label of its own, which tells apart those at one address.
    buffers: BTreeMap<usize, Arc<str>>,
}

impl Footprint {
    /// Whether `buffer` came from the arena in this graph's capture, rather than another's.
    pub fn owns(&self, buffer: &Buffer) -> bool {
        let allocation = buffer.allocation();
        let label = self.buffers.get(&allocation.address);
        label.is_some_and(|label| Arc::ptr_eq(label, &allocation.label))
    }
}

impl fmt::Debug for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Footprint").finish_non_exhaustive()
    }
}

struct Slot {
    extent: Extent,
    label: Arc<str>,
    /// Whether another stream uses the buffer. No event can be recorded in a capture to tell when
    /// that use ends, so the range is not reused until the arena closes.
    is_shared: bool,
}

/// The state of an open arena: the stream that it serves, and the buffers of this capture.
pub(super) struct Route {
    pub(super) stream: Stream,
    pub(super) heap: Arc<Mutex<Heap>>,
    pub(super) guards: Vec<DropGuard>,
    live: BTreeMap<usize, Slot>,
    drop_queue: DropQueue,
}

impl Route {
    pub(super) fn new(stream: &Stream, heap: &Arc<Mutex<Heap>>, guards: Vec<DropGuard>) -> Self {
        let (live, drop_queue) = Default::default();
        Self { stream: stream.clone(), heap: Arc::clone(heap), guards, live, drop_queue }
    }

    /// A range that was freed in this capture is reused at once: the graph keeps the stream's order.
    pub(super) fn place(&mut self, len_bytes: usize, label: &str) -> Result<Buffer> {
        let mut heap = lock(&self.heap);
        let mut returned = Vec::new();
        self.drop_queue.take(&mut returned);
        for (address, _) in returned {
            let freed = self.live.extract_if(address..=address, |_, slot| !slot.is_shared);
            freed.for_each(|(_, slot)| heap.give_back(slot.extent));
        }
        let padded_bytes = heap.padded_bytes(len_bytes, 0)?;
        let extent = match heap.take(padded_bytes) {
            None => heap.take_new(padded_bytes)?,
            found => found,
        };
        if let Some(extent) = extent {
            let address = extent.range.start;
            let lent = heap.back(&extent.range).and_then(|has_room| {
                let memory = has_room.then(|| heap.buffer(&(address..address + len_bytes)));
                let Some(memory) = memory.transpose()? else { return Ok(None) };
                let owner = (memory, self.drop_queue.guard(address, Holder::Buffer));
                // SAFETY: `owner` holds the heap's buffer over these bytes, which keeps the memory
                // alive. Extents handed out while the arena is open do not overlap each other. They
                // may overlap those of an earlier opening, but the caller of `Arena::open` has
                // promised never to use both at once.
                unsafe { heap.device.adopt(address, len_bytes, heap.memory_type, label, owner) }
                    .map(Some)
            });
            if let Ok(Some(buffer)) = lent {
                let label = Arc::clone(&buffer.allocation().label);
                self.live.insert(address, Slot { extent, label, is_shared: false });
                return Ok(buffer);
            }
            heap.give_back(extent);
            lent?;
        }
        let free = heap.unused(self.live.values().map(|slot| slot.extent.range.clone()));
        let cached_bytes = free.iter().map(|range| range.len()).sum();
        Err(Error::OutOfMemory {
            label: label.into(),
            requested_bytes: len_bytes,
            live_bytes: heap.reserved_bytes - cached_bytes,
            cached_bytes,
            largest_free_bytes: free.iter().map(|range| range.len()).max().unwrap_or(0),
        })
    }

    /// Notes that `stream` uses `buffer`, and says whether the buffer is this capture's.
    pub(super) fn record_stream(&mut self, buffer: &Buffer, stream: &Stream) -> bool {
        let slot = self.live.get_mut(&buffer.allocation().address);
        slot.map(|slot| slot.is_shared |= *stream != self.stream).is_some()
    }

    /// Frees every address for the next capture, and returns the labels of the buffers that had them.
    fn vacate(&mut self) -> BTreeMap<usize, Arc<str>> {
        let (mut heap, mut labels) = (lock(&self.heap), BTreeMap::new());
        for (address, Slot { extent, label, .. }) in mem::take(&mut self.live) {
            heap.give_back(extent);
            labels.insert(address, label);
        }
        labels
    }
}
