//! Addresses, and the device memory behind them: pages of one reservation, or segments.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use infermem_device::{ALIGNMENT_BYTES, Buffer, Device, Error, Reservation, Result};

use super::ranges::Ranges;
use crate::offset::{OffsetAllocator, Span};

const LABEL: &str = "caching allocator";
const DEFAULT_SEGMENT_BYTES: usize = 32 << 20;
/// For a device that does not say how much memory it has.
const ASSUMED_DEVICE_BYTES: usize = 1 << 38;
/// With addresses to spare, a large buffer fits even when those of the free pages are scattered.
const ADDRESSES_PER_BYTE: usize = 4;

/// Addresses that are taken until they are given back to the heap.
pub(super) struct Extent {
    pub(super) range: Range<usize>,
    base: usize,
    span: Span,
}

enum Memory {
    Pages(Reservation),
    Segments { segment_bytes: usize, by_base: BTreeMap<usize, Buffer> },
}

pub(super) struct Heap {
    device: Device,
    memory: Memory,
    /// One for the reservation or for each segment, by its first address.
    arenas: BTreeMap<usize, OffsetAllocator>,
    /// The addresses that have memory.
    backed: Ranges,
    pub(super) capacity_bytes: usize,
    pub(super) reserved_bytes: usize,
    /// What it and its siblings have reserved, which `capacity_bytes` limits. It grows only under the
    /// allocator's lock.
    family_bytes: Arc<AtomicUsize>,
}

impl Heap {
    pub(super) fn new(
        device: &Device,
        limit_bytes: usize,
        segment_bytes: Option<usize>,
    ) -> Result<Self> {
        let device_bytes = supported(device.memory_info())?.map(|info| info.total_bytes);
        let mut capacity_bytes = limit_bytes.min(device_bytes.unwrap_or(ASSUMED_DEVICE_BYTES));
        let mut arenas = BTreeMap::new();
        let memory = match (segment_bytes, supported(device.page_bytes())?) {
            (None, Some(page_bytes)) => {
                capacity_bytes -= capacity_bytes % page_bytes;
                let len_bytes = capacity_bytes.saturating_mul(ADDRESSES_PER_BYTE);
                let pages = device.reserve(len_bytes, LABEL)?;
                arenas.insert(pages.address(), OffsetAllocator::new(pages.len_bytes() as u64));
                Memory::Pages(pages)
            }
            _ => Memory::Segments {
                segment_bytes: segment_bytes.unwrap_or(DEFAULT_SEGMENT_BYTES),
                by_base: BTreeMap::new(),
            },
        };
        let (device, (backed, reserved_bytes, family_bytes)) = (device.clone(), Default::default());
        Ok(Self { device, memory, arenas, backed, capacity_bytes, reserved_bytes, family_bytes })
    }

    /// An empty heap that grows in the same way, and shares this one's limit.
    pub(super) fn sibling(&self) -> Result<Self> {
        let segment_bytes = match self.memory {
            Memory::Pages(_) => None,
            Memory::Segments { segment_bytes, .. } => Some(segment_bytes),
        };
        let mut sibling = Self::new(&self.device, self.capacity_bytes, segment_bytes)?;
        sibling.family_bytes = Arc::clone(&self.family_bytes);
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
        self.arenas.iter_mut().find_map(|(&base, arena)| carve(base, arena, len_bytes))
    }

    /// Takes exactly `wanted`, which is free. An arena cannot be told where to allocate, so this
    /// takes all else for a moment. It is slow, and a last resort.
    pub(super) fn take_at(&mut self, wanted: &Range<usize>) -> Option<Extent> {
        let mut others = Vec::new();
        loop {
            let (free, num_taken) =
                (self.arenas.values().flat_map(|arena| arena.free_ranges()), others.len());
            for len in Vec::from_iter(free.map(|range| (range.end - range.start) as usize)) {
                // An arena may overlook an exact fit, but never one with room to spare.
                let half = (len / 2).next_multiple_of(ALIGNMENT_BYTES);
                others.extend(self.take(len).or_else(|| self.take(half)));
            }
            if others.len() == num_taken {
                break;
            }
        }
        let mut start = wanted.start;
        for extent in others.extract_if(.., |other| {
            other.range.start < wanted.end && wanted.start < other.range.end
        }) {
            start = start.min(extent.range.start);
            self.give_back(extent);
        }
        others.extend(self.take(wanted.start - start));
        let found = self.take(wanted.len());
        others.into_iter().for_each(|extent| self.give_back(extent));
        found
    }

    pub(super) fn give_back(&mut self, extent: Extent) {
        let arena = self.arenas.get_mut(&extent.base);
        let is_freed = arena.is_some_and(|arena| arena.free(extent.span).is_ok());
        debug_assert!(is_freed, "an arena stays while it has an extent");
    }

    /// Takes the start of a new segment, if the heap has segments and there is room for one.
    pub(super) fn take_new(&mut self, len_bytes: usize) -> Result<Option<Extent>> {
        let Memory::Segments { segment_bytes, by_base } = &mut self.memory else { return Ok(None) };
        let larger = (*segment_bytes > len_bytes).then_some(*segment_bytes);
        let room_bytes = self.capacity_bytes - self.family_bytes.load(Relaxed);
        for size_bytes in larger.into_iter().chain([len_bytes]).filter(|&size| size <= room_bytes) {
            let Some(segment) = if_room(self.device.alloc(size_bytes, LABEL))? else { continue };
            let base = segment.address();
            by_base.insert(base, segment);
            self.backed.insert(base..base + size_bytes);
            self.reserved_bytes += size_bytes;
            self.family_bytes.fetch_add(size_bytes, Relaxed);
            let arena = self.arenas.entry(base).or_insert(OffsetAllocator::new(size_bytes as u64));
            return Ok(carve(base, arena, len_bytes));
        }
        Ok(None)
    }

    /// The size of a page, if it grows by pages.
    pub(super) fn page_bytes(&self) -> Option<usize> {
        match &self.memory {
            Memory::Pages(pages) => Some(pages.page_bytes()),
            Memory::Segments { .. } => None,
        }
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
            let (base, whole) = (pages.address(), pages_around(pages, range));
            let offsets = whole.start - base..whole.end - base;
            let room_bytes = self.capacity_bytes - self.family_bytes.load(Relaxed);
            if new_bytes > room_bytes || if_room(pages.map(offsets))?.is_none() {
                return Ok(false);
            }
            self.backed.insert(whole);
            self.reserved_bytes += new_bytes;
            self.family_bytes.fetch_add(new_bytes, Relaxed);
        }
        Ok(true)
    }

    /// A buffer over `range`, which is in one arena. It keeps the memory from being freed.
    pub(super) fn buffer(&self, range: &Range<usize>) -> Result<Buffer> {
        match &self.memory {
            Memory::Pages(pages) => {
                pages.buffer(range.start - pages.address()..range.end - pages.address())
            }
            Memory::Segments { by_base, .. } => {
                let found = by_base.range(..=range.start).next_back();
                let (base, segment) = found
                    .ok_or(Error::BadRegion { address: range.start, len_bytes: range.len() })?;
                segment.slice(range.start - base..range.end - base)
            }
        }
    }

    /// The addresses that have memory and are not among `used`. Each range is in one arena.
    pub(super) fn unused(&self, used: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
        let mut unused = self.backed.clone();
        used.for_each(|range| unused.remove(&range));
        let mut ranges = Vec::new();
        for (&base, arena) in self.arenas.iter().rev() {
            ranges.extend(unused.within(&(base..base + arena.capacity() as usize)));
        }
        ranges.reverse();
        ranges
    }

    /// Frees the whole pages, or the whole segment, in a range from `unused`.
    pub(super) fn release(&mut self, range: &Range<usize>) -> Result<()> {
        let freed = match &mut self.memory {
            Memory::Pages(pages) => {
                let (base, page_bytes) = (pages.address(), pages.page_bytes());
                let start = (range.start - base).next_multiple_of(page_bytes);
                let end = (range.end - base) / page_bytes * page_bytes;
                if start >= end {
                    return Ok(());
                }
                pages.unmap(start..end)?;
                base + start..base + end
            }
            Memory::Segments { by_base, .. } => {
                if by_base.get(&range.start).map(Buffer::len_bytes) != Some(range.len()) {
                    return Ok(());
                }
                by_base.remove(&range.start);
                self.arenas.remove(&range.start);
                range.clone()
            }
        };
        self.backed.remove(&freed);
        self.reserved_bytes -= freed.len();
        self.family_bytes.fetch_sub(freed.len(), Relaxed);
        Ok(())
    }

    pub(super) fn backed(&self) -> &Ranges {
        &self.backed
    }

    /// Buffers that keep all its memory alive.
    pub(super) fn buffers(&self) -> Vec<Buffer> {
        let all = self.unused([].into_iter());
        all.iter().filter_map(|range| self.buffer(range).ok()).collect()
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.family_bytes.fetch_sub(self.reserved_bytes, Relaxed);
    }
}

fn pages_around(pages: &Reservation, range: &Range<usize>) -> Range<usize> {
    let (base, page_bytes) = (pages.address(), pages.page_bytes());
    let start = (range.start - base) / page_bytes * page_bytes;
    base + start..base + (range.end - base).next_multiple_of(page_bytes)
}

fn carve(base: usize, arena: &mut OffsetAllocator, len_bytes: usize) -> Option<Extent> {
    // Every length is a multiple of the alignment, and so every offset is.
    debug_assert!(len_bytes.is_multiple_of(ALIGNMENT_BYTES));
    let span = arena.allocate(len_bytes as u64, 1).ok()?;
    let start = base + span.offset() as usize;
    Some(Extent { range: start..start + len_bytes, base, span })
}

fn supported<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Unsupported { .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn if_room<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::OutOfMemory { .. } | Error::TooLarge { .. }) => Ok(None),
        other => other.map(Some),
    }
}
