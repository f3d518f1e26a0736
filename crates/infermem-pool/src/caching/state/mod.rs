//! The allocator's books, kept under one lock. Nothing here waits for a caller's stream.
//!
//! A freed range goes straight back to the heap, where it joins its neighbours whichever stream
//! freed them. `Order` remembers who may still be using which free addresses.

mod checking;
mod routes;
mod shrink;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use infermem_device::{ALIGNMENT_BYTES, Buffer, Event, Stream};
use smallvec::{SmallVec, smallvec};

use super::arena::Route;
use super::checker::{Checker, GUARD_BYTES};
use super::heap::{Extent, Heap};
use super::lease::{Holder, Returns, lend};
use super::order::Order;
use super::ranges::Ranges;
use super::{Error, LiveBuffer, Result, Snapshot, Stats, lock};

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

struct Block {
    extent: Extent,
    buffer: LiveBuffer,
    streams: SmallVec<[Stream; 1]>,
    has_buffer: bool,
    /// The graphs that may use it.
    num_graphs: usize,
}

pub(super) struct State {
    heap: Heap,
    order: Order,
    /// By the address of the buffer.
    live: BTreeMap<usize, Block>,
    returns: Returns,
    /// Trades places with the list in `returns`, so that both keep their capacity.
    spare_returns: Vec<(usize, Holder)>,
    checker: Option<Checker>,
    /// In checking mode, freed blocks that have yet to be inspected and poisoned.
    quarantine: Vec<Block>,
    /// The addresses that `shed` has unmapped before.
    shed: Ranges,
    /// One for each stream whose buffers come from an arena now.
    routes: Vec<Route>,
    pub(super) stats: Stats,
}

impl State {
    pub(super) fn new(heap: Heap, checker: Option<Checker>) -> Self {
        let (order, live, returns, spare_returns, quarantine, shed, routes, stats) =
            Default::default();
        Self { heap, order, live, returns, spare_returns, checker, quarantine, shed, routes, stats }
    }

    /// Frees the ranges of the buffers that have gone since the last call.
    pub(super) fn take_returns(&mut self) {
        mem::swap(&mut *lock(&self.returns), &mut self.spare_returns);
        for (address, holder) in self.spare_returns.drain(..) {
            let Entry::Occupied(mut entry) = self.live.entry(address) else { continue };
            match holder {
                Holder::Buffer => entry.get_mut().has_buffer = false,
                Holder::Graph => entry.get_mut().num_graphs -= 1,
            }
            if entry.get().has_buffer || entry.get().num_graphs > 0 {
                continue;
            }
            let block = entry.remove();
            let range = &block.extent.range;
            self.stats.live_bytes -= block.buffer.len_bytes;
            self.stats.padding_bytes -= range.len() - block.buffer.len_bytes;
            // A routed stream was idle when its route opened, has run nothing since, and can take no
            // event.
            let is_routed =
                |stream: &Stream| self.routes.iter().any(|route| route.stream == *stream);
            for stream in block.streams.iter().filter(|stream| !is_routed(stream)) {
                self.order.tie(stream, range.clone());
            }
            match self.checker {
                Some(_) => self.quarantine.push(block),
                None => self.heap.give_back(block.extent),
            }
        }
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
        let opened = self.open(&extent, &(address..address + len_bytes), label);
        self.stats.peak_reserved_bytes =
            self.stats.peak_reserved_bytes.max(self.heap.reserved_bytes);
        let Ok(Some(buffer)) = opened else {
            self.heap.give_back(extent);
            return opened.map(|_| None);
        };

        self.order.untie(&extent.range);
        let label = Arc::clone(&buffer.allocation().label);
        let (record, streams) =
            (LiveBuffer { label, address, len_bytes }, smallvec![stream.clone()]);
        let block = Block { extent, buffer: record, streams, has_buffer: true, num_graphs: 0 };
        self.live.insert(address, block);
        let stats = &mut self.stats;
        stats.live_bytes += len_bytes;
        stats.padding_bytes += padded_bytes - len_bytes;
        stats.peak_live_bytes = stats.peak_live_bytes.max(stats.live_bytes);
        stats.num_allocations += 1;
        stats.num_stream_waits += u64::from(!fences.is_empty());
        Ok(Some((buffer, fences)))
    }

    /// Takes addresses. Those that would not do are kept in `passed`, or they would come up again.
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
                    // Half of what is left of the range in use, to cross a long one in a few steps.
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
    fn open(
        &mut self,
        extent: &Extent,
        inner: &Range<usize>,
        label: &str,
    ) -> Result<Option<Buffer>> {
        self.shed(&extent.range)?;
        if !self.heap.back(&extent.range)? {
            return Ok(None);
        }
        if let Some(checker) = &mut self.checker {
            checker.arm(&self.heap, &extent.range, inner)?;
        }
        // SAFETY: extents do not overlap, and this one goes back to the heap only when `returns`
        // names it. Until then the checker keeps outside `inner`, and its earlier work is done.
        Ok(Some(unsafe { lend(self.heap.buffer(inner)?, label, &self.returns) }?))
    }

    pub(super) fn record_stream(&mut self, buffer: &Buffer, stream: &Stream) -> Result<()> {
        if self.routes.iter_mut().any(|route| route.record_stream(buffer, stream)) {
            return Ok(());
        }
        let route = self.route_of(stream);
        let block = (self.live.get_mut(&buffer.allocation().address))
            .ok_or_else(|| Error::ForeignBuffer { label: buffer.label().into() })?;
        if let Some(index) = route {
            self.routes[index].pins.push(block.pin(&self.heap, &self.returns)?);
        }
        if !block.streams.contains(stream) {
            block.streams.push(stream.clone());
        }
        Ok(())
    }

    /// Events after which no stream uses any range that is free now.
    pub(super) fn fence(&mut self) -> Result<Vec<Event>> {
        self.order.poll()?;
        Ok(self.order.last_events().cloned().collect())
    }

    fn taken(&self) -> impl Iterator<Item = Range<usize>> {
        self.live.values().chain(&self.quarantine).map(|block| block.extent.range.clone())
    }

    /// Every stream that may be using its memory, once each.
    pub(super) fn streams(&self) -> Vec<Stream> {
        let mut streams = Vec::from_iter(self.order.streams().cloned());
        for stream in self.live.values().flat_map(|block| &block.streams) {
            if !streams.contains(stream) {
                streams.push(stream.clone());
            }
        }
        streams
    }

    pub(super) fn stats(&self) -> Stats {
        let (reserved_bytes, num_live) = (self.heap.reserved_bytes, self.live.len());
        let cached_bytes = reserved_bytes - self.stats.live_bytes - self.stats.padding_bytes;
        Stats { reserved_bytes, cached_bytes, num_live, ..self.stats }
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let live = self.live.values().map(|block| block.buffer.clone()).collect();
        let cached = self.heap.unused(self.live.values().map(|block| block.extent.range.clone()));
        Snapshot { stats: self.stats(), live, cached }
    }
}

impl Drop for State {
    /// Raw work holds no buffer, so each busy stream is handed the memory to drop in its turn.
    fn drop(&mut self) {
        let memory = Arc::new(self.heap.buffers());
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
