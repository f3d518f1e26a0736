//! Addresses, and the device memory behind them: pages of one reservation, or segments.
//!
//! With virtual memory, the heap reserves one long range of addresses and maps pages as buffers
//! need them, like PyTorch's expandable segments. Without it, the heap allocates separate segments.
//! Either way an [`OffsetAllocator`] chooses the addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use infermem_device::{ALIGNMENT_BYTES, Buffer, Device, Error, MemoryType, Reservation, Result};

use super::mappings::LargeMappings;
use super::ranges::Ranges;
use crate::offset::{OffsetAllocator, Region, Span};

const LABEL: &str = "caching allocator";
const DEFAULT_SEGMENT_BYTES: usize = 32 << 20;
/// For a device that does not say how much memory it has.
const ASSUMED_DEVICE_BYTES: usize = 1 << 38;
/// With addresses to spare, a large buffer fits even when those of the free pages are scattered.
const ADDRESSES_PER_BYTE: usize = 4;

/// Addresses that are taken until they are given back to the heap.
pub(super) struct Extent {
    pub(super) range: Range<usize>,
    span: Span,
}

enum Memory {
    Pages(Reservation),
    Segments { segment_bytes: usize, by_base: BTreeMap<usize, (Buffer, Region)> },
}

pub(super) struct Heap {
    pub(super) device: Device,
    pub(super) memory_type: MemoryType,
    memory: Memory,
    /// Hands out the offsets of the reservation, or the addresses of all segments, each as a region.
    offsets: OffsetAllocator,
    /// The address of offset 0.
    base: usize,
    /// The addresses that have memory.
    backed: Ranges,
    pub(super) large: LargeMappings,
    pub(super) capacity_bytes: usize,
    pub(super) reserved_bytes: usize,
    /// What this heap and its [siblings](Self::sibling), the arenas, have reserved together, which
    /// `capacity_bytes` limits. The count grows only under the allocator's lock.
    shared_reserved_bytes: Arc<AtomicUsize>,
}

impl Heap {
    pub(super) fn new(
        device: &Device,
        limit_bytes: usize,
        segment_bytes: Option<usize>,
    ) -> Result<Self> {
        let device_bytes = supported(device.memory_info())?.map(|info| info.total_bytes);
        let mut capacity_bytes = limit_bytes.min(device_bytes.unwrap_or(ASSUMED_DEVICE_BYTES));
        let (mut offsets, mut base) = (OffsetAllocator::new(0), 0);
        let memory = match (segment_bytes, supported(device.page_bytes())?) {
            (None, Some(page_bytes)) => {
                capacity_bytes -= capacity_bytes % page_bytes;
                let len_bytes = capacity_bytes.saturating_mul(ADDRESSES_PER_BYTE);
                let pages = device.reserve(len_bytes, LABEL)?;
                offsets.grow(pages.len_bytes() as u64);
                base = pages.address();
                Memory::Pages(pages)
            }
            _ => Memory::Segments {
                segment_bytes: segment_bytes.unwrap_or(DEFAULT_SEGMENT_BYTES),
                by_base: BTreeMap::new(),
            },
        };
        Ok(Self {
            device: device.clone(),
            memory_type: device.alloc(0, LABEL)?.memory_type(),
            memory,
            offsets,
            base,
            backed: Ranges::default(),
            large: LargeMappings::new(device, limit_bytes),
            capacity_bytes,
            reserved_bytes: 0,
            shared_reserved_bytes: Arc::default(),
        })
    }

    /// An empty heap that grows in the same way, and shares this one's limit.
    pub(super) fn sibling(&self) -> Result<Self> {
        let segment_bytes = match self.memory {
            Memory::Pages(_) => None,
            Memory::Segments { segment_bytes, .. } => Some(segment_bytes),
        };
        let mut sibling = Self::new(&self.device, self.capacity_bytes, segment_bytes)?;
        sibling.shared_reserved_bytes = Arc::clone(&self.shared_reserved_bytes);
        sibling.large.is_allowed = self.large.is_allowed;
        Ok(sibling)
    }

    /// The aligned length of a buffer with `extra_bytes` more, if the heap could ever hold it.
    pub(super) fn padded_bytes(
        &self,
        len_bytes: usize,
        extra_bytes: usize,
    ) -> super::Result<usize> {
        let capacity_bytes = self.capacity_bytes;
        (len_bytes.checked_next_multiple_of(ALIGNMENT_BYTES))
            .and_then(|aligned_bytes| aligned_bytes.checked_add(extra_bytes))
            .filter(|&padded_bytes| padded_bytes <= capacity_bytes)
            .ok_or(super::Error::TooLarge { requested_bytes: len_bytes, capacity_bytes })
    }

    /// Takes free addresses, which may have no memory yet.
    pub(super) fn take(&mut self, len_bytes: usize) -> Option<Extent> {
        // Every length is a multiple of the alignment, and so every offset is.
        debug_assert!(len_bytes.is_multiple_of(ALIGNMENT_BYTES));
        self.offsets.allocate(len_bytes as u64, 1).ok().map(|span| self.extent(span))
    }

    /// Takes exactly `wanted`, if it is free. Unless it is in the newest segment, this is slow.
    pub(super) fn take_at(&mut self, wanted: &Range<usize>) -> Option<Extent> {
        let offsets = (wanted.start - self.base) as u64..(wanted.end - self.base) as u64;
        self.offsets.allocate_at(offsets).map(|span| self.extent(span))
    }

    fn extent(&self, span: Span) -> Extent {
        let start = self.base + span.offset() as usize;
        Extent { range: start..start + span.size() as usize, span }
    }

    pub(super) fn give_back(&mut self, extent: Extent) {
        let outcome = self.offsets.free(extent.span);
        debug_assert!(outcome.is_ok(), "an extent goes back to the heap that it came from");
    }

    /// Takes the start of a new segment, if the heap has segments and there is room for one.
    pub(super) fn take_new(&mut self, len_bytes: usize) -> Result<Option<Extent>> {
        let Memory::Segments { segment_bytes, by_base } = &mut self.memory else { return Ok(None) };
        let _span = tracing::debug_span!("grow", wanted_bytes = len_bytes).entered();
        let larger = (*segment_bytes > len_bytes).then_some(*segment_bytes);
        let room_bytes = self.capacity_bytes - self.shared_reserved_bytes.load(Relaxed);
        for size_bytes in larger.into_iter().chain([len_bytes]).filter(|&size| size <= room_bytes) {
            let Some(segment) = if_room(self.device.alloc(size_bytes, LABEL))? else { continue };
            let base = segment.address();
            let region = self.offsets.add_region(base as u64..(base + size_bytes) as u64);
            let region =
                region.inspect_err(|error| tracing::warn!(%error, "a new segment is unusable"));
            let Ok(region) = region else { break };
            by_base.insert(base, (segment, region));
            self.backed.insert(base..base + size_bytes);
            self.count_growth(size_bytes);
            return Ok(self.take_at(&(base..base + len_bytes)));
        }
        Ok(None)
    }

    /// Its reservation, if it grows by pages.
    pub(super) fn pages(&self) -> Option<&Reservation> {
        match &self.memory {
            Memory::Pages(pages) => Some(pages),
            Memory::Segments { .. } => None,
        }
    }

    /// The segments that have no extent.
    pub(super) fn free_segments(&self) -> Vec<Range<usize>> {
        let Memory::Segments { by_base, .. } = &self.memory else { return Vec::new() };
        let free = by_base.values().filter(|(_, region)| self.offsets.is_free(region));
        free.map(|(segment, _)| addresses(segment)).collect()
    }

    /// Whether all of an extent has memory.
    pub(super) fn is_backed(&self, range: &Range<usize>) -> bool {
        self.pages().is_none() || self.backed.covers(range)
    }

    /// How much it would grow by to give memory to all of `range`.
    pub(super) fn missing_bytes(&self, range: &Range<usize>) -> usize {
        let Memory::Pages(pages) = &self.memory else { return 0 };
        let whole = pages_around(pages, range);
        whole.len() - self.backed.within(&whole).map(|part| part.len()).sum::<usize>()
    }

    /// Gives memory to all of `range`, and says whether there was room.
    pub(super) fn back(&mut self, range: &Range<usize>) -> Result<bool> {
        let new_bytes = self.missing_bytes(range);
        let Memory::Pages(pages) = &mut self.memory else { return Ok(true) };
        if new_bytes > 0 {
            let _span = tracing::debug_span!("grow", wanted_bytes = range.len()).entered();
            let (base, whole) = (pages.address(), pages_around(pages, range));
            let offsets = whole.start - base..whole.end - base;
            let room_bytes = self.capacity_bytes - self.shared_reserved_bytes.load(Relaxed);
            let large_bytes = self.large.size_for(new_bytes, pages.page_bytes());
            let mapping_bytes = large_bytes.unwrap_or(pages.page_bytes());
            if new_bytes > room_bytes || if_room(pages.map_with(offsets, mapping_bytes))?.is_none()
            {
                return Ok(false);
            }
            if let Some(large_bytes) = large_bytes {
                self.large.add(&whole, &self.backed, large_bytes);
            }
            self.backed.insert(whole);
            self.count_growth(new_bytes);
        }
        Ok(true)
    }

    fn count_growth(&mut self, new_bytes: usize) {
        self.reserved_bytes += new_bytes;
        let reserved_bytes = self.shared_reserved_bytes.fetch_add(new_bytes, Relaxed) + new_bytes;
        tracing::debug!(new_bytes, reserved_bytes, "a caching allocator grew");
    }

    /// A buffer over `range`, which is in one segment or mapped. It keeps the memory from being freed.
    pub(super) fn buffer(&self, range: &Range<usize>) -> Result<Buffer> {
        match &self.memory {
            Memory::Pages(pages) => {
                pages.buffer(range.start - pages.address()..range.end - pages.address())
            }
            Memory::Segments { by_base, .. } => {
                let found = by_base.range(..=range.start).next_back();
                let (base, (segment, _)) = found
                    .ok_or(Error::BadRegion { address: range.start, len_bytes: range.len() })?;
                segment.slice(range.start - base..range.end - base)
            }
        }
    }

    /// The addresses that have memory and are not among `used`. No range spans two segments.
    pub(super) fn unused(&self, used: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
        let mut unused = self.backed.clone();
        used.for_each(|range| unused.remove(&range));
        let Memory::Segments { by_base, .. } = &self.memory else { return unused.iter().collect() };
        let mut ranges = Vec::new();
        for (segment, _) in by_base.values().rev() {
            ranges.extend(unused.within(&addresses(segment)));
        }
        ranges.reverse();
        ranges
    }

    /// Frees whole mappings, or one whole segment. No extent may be in them.
    pub(super) fn release(&mut self, freed: &Range<usize>) -> Result<()> {
        match &mut self.memory {
            Memory::Pages(pages) => pages.unmap(freed.start - self.base..freed.end - self.base)?,
            Memory::Segments { by_base, .. } => {
                let Some((_, region)) = by_base.remove(&freed.start) else { return Ok(()) };
                self.offsets.remove_region(region);
            }
        }
        self.large.remove(freed);
        self.backed.remove(freed);
        self.reserved_bytes -= freed.len();
        let reserved_bytes =
            self.shared_reserved_bytes.fetch_sub(freed.len(), Relaxed) - freed.len();
        tracing::debug!(freed_bytes = freed.len(), reserved_bytes, "a caching allocator shrank");
        Ok(())
    }

    pub(super) fn backed(&self) -> &Ranges {
        &self.backed
    }

    /// Buffers that keep all its memory alive.
    pub(super) fn buffers(&self) -> Vec<Buffer> {
        let all = self.unused([].into_iter());
        let log = |error: &Error| tracing::warn!(%error, "cannot keep a heap's memory alive");
        all.iter().filter_map(|range| self.buffer(range).inspect_err(log).ok()).collect()
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.shared_reserved_bytes.fetch_sub(self.reserved_bytes, Relaxed);
    }
}

fn pages_around(pages: &Reservation, range: &Range<usize>) -> Range<usize> {
    let (base, page_bytes) = (pages.address(), pages.page_bytes());
    let start = (range.start - base) / page_bytes * page_bytes;
    base + start..base + (range.end - base).next_multiple_of(page_bytes)
}

fn addresses(segment: &Buffer) -> Range<usize> {
    segment.address()..segment.address() + segment.len_bytes()
}

fn supported<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Unsupported { .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn if_room<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error @ (Error::OutOfMemory { .. } | Error::TooLarge { .. })) => {
            tracing::debug!(%error, "the device has no room for a caching allocator to grow");
            Ok(None)
        }
        other => other.map(Some),
    }
}
