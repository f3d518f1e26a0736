//! The allocator's state, kept under one lock. Nothing here waits for a caller's stream.
//!
//! A freed range goes straight back to the heap, where it joins its neighbours whichever stream
//! freed them. `StreamOrder` remembers which streams may still be using which free addresses.

mod blocks;
mod checking;
mod routes;
mod shrink;

use std::ops::Range;
use std::sync::Arc;

use infermem_device::{ALIGNMENT_BYTES, Buffer, Event, Stream};
use smallvec::smallvec;

use self::blocks::{Block, Blocks};
use super::arena::Route;
use super::checker::{Checker, GUARD_BYTES};
use super::drop_guard::{DropQueue, Holder};
use super::heap::{Extent, Heap};
use super::idle::IdlePages;
use super::order::StreamOrder;
use super::{Error, LiveBuffer, Result, Snapshot, Stats};

/// How many ranges in use by other streams an allocation looks past before it settles for a wait.
const MAX_PROBES: usize = 64;

/// Which free ranges will do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    /// Those that no other stream may still be using.
    Ready,
    /// Any, behind events if need be.
    Any,
    /// Any that has memory already, however long the search.
    Cached,
}

/// The events that a range's new stream must wait for, and where they were recorded.
type Fences = Vec<(Stream, Event)>;

pub(super) struct State {
    heap: Heap,
    order: StreamOrder,
    live: Blocks,
    drop_queue: DropQueue,
    /// Trades places with the list in `drop_queue`, so that both keep their capacity.
    dropped: Vec<(usize, Holder)>,
    checker: Option<Checker>,
    /// In checking mode, freed blocks that have yet to be inspected and poisoned.
    quarantine: Vec<Block>,
    /// Present if the heap grows by pages.
    idle: Option<IdlePages>,
    /// One for each stream whose buffers come from an arena now.
    routes: Vec<Route>,
    pub(super) stats: Stats,
}

impl State {
    pub(super) fn new(heap: Heap, checker: Option<Checker>) -> Self {
        let (order, live, drop_queue, dropped, quarantine, routes, stats) = Default::default();
        let idle = heap.pages().map(IdlePages::new);
        Self { heap, order, live, drop_queue, dropped, checker, quarantine, idle, routes, stats }
    }

    /// Frees the ranges of the buffers that have gone since the last call.
    pub(super) fn free_dropped(&mut self) {
        self.drop_queue.take(&mut self.dropped);
        for index in 0..self.dropped.len() {
            let (slot, holder) = self.dropped[index];
            if let Some(block) = self.live.let_go(slot, holder) {
                self.free(block);
            }
        }
    }

    fn free(&mut self, block: Block) {
        let range = &block.extent.range;
        self.stats.live_bytes -= block.buffer.len_bytes;
        self.stats.padding_bytes -= range.len() - block.buffer.len_bytes;
        // A stream with an open arena was idle when the arena opened, and has only been captured
        // since. So it needs no event, and could not record one.
        let is_routed = |stream: &Stream| self.routes.iter().any(|route| route.stream == *stream);
        self.order.add_uses(range, &block.timelines, is_routed);
        match self.checker {
            Some(_) => self.quarantine.push(block),
            None => self.vacate(block.extent),
        }
    }

    /// Gives back an extent that has been through `make_buffer`.
    fn vacate(&mut self, extent: Extent) {
        self.idle.iter_mut().for_each(|idle| idle.vacate(&extent.range));
        self.heap.give_back(extent);
    }

    /// A new buffer, or `None` if there is no room.
    pub(super) fn place(
        &mut self,
        stream: &Stream,
        len_bytes: usize,
        label: &str,
        placement: Placement,
    ) -> Result<Option<(Buffer, Fences)>> {
        if let Some(index) = self.route_of(stream) {
            return Ok(Some((self.place_in_arena(index, len_bytes, label)?, Vec::new())));
        }
        if stream.is_capturing() {
            return Err(Error::NoArena { label: label.into() });
        }
        let guard_bytes = if self.checker.is_some() { GUARD_BYTES } else { 0 };
        let padded_bytes = self.heap.padded_bytes(len_bytes, 2 * guard_bytes)?;
        self.drain_quarantine()?;

        let mut passed = Vec::new();
        let found = self.find(stream, padded_bytes, placement, &mut passed);
        passed.into_iter().for_each(|extent| self.heap.give_back(extent));
        let Some((extent, fences)) = found? else { return Ok(None) };

        let address = extent.range.start + guard_bytes;
        let made = self.make_buffer(&extent, &(address..address + len_bytes), label);
        self.stats.peak_reserved_bytes =
            self.stats.peak_reserved_bytes.max(self.heap.reserved_bytes);
        let Ok(Some(buffer)) = made else {
            self.vacate(extent);
            return made.map(|_| None);
        };

        let timelines = smallvec![self.order.join(stream)];
        self.order.remove_uses(&extent.range);
        let label = Arc::clone(&buffer.allocation().label);
        let record = LiveBuffer { label, address, len_bytes };
        self.live.insert(Block {
            extent,
            buffer: record,
            timelines,
            has_buffer: true,
            num_graphs: 0,
        });
        let stats = &mut self.stats;
        stats.live_bytes += len_bytes;
        stats.padding_bytes += padded_bytes - len_bytes;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.num_allocations += 1;
        stats.num_stream_waits += u64::from(!fences.is_empty());
        Ok(Some((buffer, fences)))
    }

    /// Takes an extent for `stream`. Rejected extents are parked in `passed`, for the caller to
    /// give back: the heap would otherwise offer them again.
    fn find(
        &mut self,
        stream: &Stream,
        len_bytes: usize,
        placement: Placement,
        passed: &mut Vec<Extent>,
    ) -> Result<Option<(Extent, Fences)>> {
        if placement == Placement::Cached {
            let cached =
                self.heap.unused(self.taken()).into_iter().filter(|range| range.len() >= len_bytes);
            let Some(Range { start, .. }) = cached.min_by_key(Range::len) else { return Ok(None) };
            let Some(extent) = self.heap.take_at(&(start..start + len_bytes)) else {
                return Ok(None);
            };
            return match self.order.conflict(&extent.range, Some(stream)) {
                Ok(conflict) => Ok(Some((extent, conflict.fences))),
                Err(error) => {
                    passed.push(extent);
                    Err(error.into())
                }
            };
        }
        for _ in 0..MAX_PROBES {
            let Some(extent) = self.heap.take(len_bytes) else {
                return Ok(self.heap.take_new(len_bytes)?.map(|extent| (extent, Vec::new())));
            };
            let end = extent.range.end;
            match self.order.conflict(&extent.range, Some(stream)) {
                Ok(conflict) if conflict.fences.is_empty() || placement == Placement::Any => {
                    return Ok(Some((extent, conflict.fences)));
                }
                outcome => {
                    passed.push(extent);
                    // Skip half of the rest of the busy range, to cross a long one in a few probes.
                    let stride = outcome?.end.saturating_sub(end) / 2;
                    if stride > len_bytes {
                        passed.extend(self.heap.take(stride.next_multiple_of(ALIGNMENT_BYTES)));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Gives `extent` memory if there is room, and lends out `inner`, which is part of it.
    #[allow(unsafe_code)]
    fn make_buffer(
        &mut self,
        extent: &Extent,
        inner: &Range<usize>,
        label: &str,
    ) -> Result<Option<Buffer>> {
        self.idle.iter_mut().for_each(|idle| idle.occupy(&extent.range));
        if !self.heap.is_backed(&extent.range) {
            self.unmap_idle_pages(&extent.range)?;
            if !self.heap.back(&extent.range)? {
                return Ok(None);
            }
        }
        if let Some(checker) = &mut self.checker {
            checker.arm(&self.heap, &extent.range, inner)?;
        }
        let guard = self.drop_queue.guard(self.live.next_slot(), Holder::Buffer);
        let Heap { device, memory_type, .. } = &self.heap;
        // Adopt the range instead of slicing the heap's memory, so that the buffer has its own
        // label and claim. Work on two slices would have to take turns.
        // SAFETY: the device initialised the memory, and extents do not overlap. This extent stays
        // mapped and allocated until `guard` is dropped with the buffer, even if the allocator is
        // dropped first. Until then the checker writes only outside `inner`, and its earlier writes
        // are done.
        Ok(Some(unsafe { device.adopt(inner.start, inner.len(), *memory_type, label, guard) }?))
    }

    pub(super) fn record_stream(&mut self, buffer: &Buffer, stream: &Stream) -> Result<()> {
        if self.routes.iter_mut().any(|route| route.record_stream(buffer, stream)) {
            return Ok(());
        }
        let route = self.route_of(stream);
        let (slot, block) = (self.live.at_address(buffer.allocation().address))
            .ok_or_else(|| Error::ForeignBuffer { label: buffer.label().into() })?;
        if let Some(index) = route {
            self.routes[index].guards.push(block.hold_for_graph(slot, &self.drop_queue));
        }
        if !self
            .order
            .timeline_of(stream)
            .is_some_and(|timeline| block.timelines.contains(&timeline))
        {
            block.timelines.push(self.order.join(stream));
        }
        Ok(())
    }

    /// Events after which no stream uses any range that is free now.
    pub(super) fn fence(&mut self) -> Result<Vec<Event>> {
        self.order.poll()?;
        Ok(self.order.last_events().cloned().collect())
    }

    fn taken(&self) -> impl Iterator<Item = Range<usize>> {
        self.live
            .iter()
            .map(|(_, block)| block)
            .chain(&self.quarantine)
            .map(|block| block.extent.range.clone())
    }

    /// Every stream that may be using its memory, once each.
    pub(super) fn streams(&self) -> Vec<Stream> {
        self.order.streams().cloned().collect()
    }

    pub(super) fn stats(&self) -> Stats {
        let (reserved_bytes, num_live) = (self.heap.reserved_bytes, self.live.len());
        let cached_bytes = reserved_bytes - self.stats.live_bytes - self.stats.padding_bytes;
        Stats { reserved_bytes, cached_bytes, num_live, ..self.stats }
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let mut live = Vec::from_iter(self.live.iter().map(|(_, block)| block.buffer.clone()));
        live.sort_unstable_by_key(|buffer| buffer.address);
        let cached =
            self.heap.unused(self.live.iter().map(|(_, block)| block.extent.range.clone()));
        Snapshot { stats: self.stats(), live, cached }
    }
}

impl Drop for State {
    /// Buffers and graphs may outlive the allocator, so each drop guard takes over the memory under
    /// its block. Work launched on a raw stream handle has no guard, so each busy stream is given a
    /// host function that holds all the memory until that work is done.
    fn drop(&mut self) {
        let memory = Arc::new(self.heap.buffers());
        for (slot, block) in self.live.iter() {
            let own = self.heap.buffer(&block.extent.range).map(|own| Arc::new(vec![own]));
            let num_guards = usize::from(block.has_buffer) + block.num_graphs;
            self.drop_queue.keep_alive(
                slot,
                num_guards,
                own.unwrap_or_else(|_| Arc::clone(&memory)),
            );
        }
        self.drop_queue.close();
        for stream in self.streams() {
            if stream.record().and_then(|event| event.is_complete()).unwrap_or(false) {
                continue;
            }
            let held = Arc::clone(&memory);
            let release = move || {
                drop(held);
                Ok(())
            };
            if let Err(error) = stream.enqueue(release).or_else(|_| stream.synchronize()) {
                tracing::warn!(%error, "a caching allocator could not wait for a stream");
            }
        }
    }
}
