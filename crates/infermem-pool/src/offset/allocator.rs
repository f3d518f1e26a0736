//! The allocator and its placement policy: two-level segregated fit.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, iter};

use super::classes::class_of;
use super::nodes::{GapLists, MAX_NODES, NIL, Node, ORIGIN, insert_after, padding};
use super::{Error, ForeignSpan, Result};

/// How many gaps a request looks at before it is refused.
const MAX_PROBES: usize = 64;

/// A range of an arena, held until it is given to [`OffsetAllocator::free`].
///
/// Freeing consumes it and it cannot be cloned, so it can never be stale or freed twice:
///
/// ```compile_fail,E0382
/// let mut arena = infermem_pool::offset::OffsetAllocator::new(64);
/// let span = arena.allocate(8, 1).unwrap();
/// arena.free(span).unwrap();
/// arena.free(span).unwrap();
/// ```
#[derive(Debug)]
#[must_use = "a span that is dropped stays allocated"]
pub struct Span {
    offset: u64,
    size: u64,
    owner: NonZeroU64,
    node: u32,
}

impl Span {
    /// Where it starts.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Its size, which is exactly what was asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The offsets that it covers.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }
}

/// Offsets that were [added](OffsetAllocator::add_region) to an allocator.
pub(crate) struct Region {
    node: u32,
    size: u64,
}

/// Hands out ranges of `0..capacity`, in any unit. The [module page](super) has an example.
///
/// Allocating and freeing take constant time (amortised, while the number of live spans reaches a
/// new high). A request goes to the smallest size class that has a range for it, and to the free
/// end of the arena last. Free neighbours merge at once.
pub struct OffsetAllocator {
    id: NonZeroU64,
    capacity: u64,
    free_size: u64,
    nodes: Vec<Node>,
    spare: u32,
    lists: GapLists,
}

impl OffsetAllocator {
    /// An allocator with all of `0..capacity` free. Its own memory does not depend on `capacity`.
    pub fn new(capacity: u64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NonZeroU64::MIN.saturating_add(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            capacity,
            free_size: capacity,
            nodes: vec![Node { before: ORIGIN, after: ORIGIN, ..Node::default() }],
            spare: NIL,
            lists: GapLists::new(),
        }
    }

    /// Takes a span of `size`, which is not zero, at a multiple of `align`, a power of two.
    ///
    /// It always succeeds if the free end of the arena holds the request, or if some free range
    /// is a sixteenth larger than `size + align - 1`. To keep to constant time, it looks at no more
    /// than 64 of the ranges that are a closer call before it reports [`Error::NoRoom`].
    #[inline]
    pub fn allocate(&mut self, size: u64, align: u64) -> Result<Span> {
        if size == 0 {
            return Err(Error::ZeroSize);
        }
        if !align.is_power_of_two() {
            return Err(Error::BadAlignment { align });
        }
        self.ensure_spare()?;
        let (node, offset) = match self.place_unpadded(size, align) {
            Some(placed) => placed,
            None => self.place_anywhere(size, align)?,
        };
        self.free_size -= size;
        Ok(Span { offset, size, owner: self.id, node })
    }

    /// Gives a span back. Another allocator's span comes back in the error.
    #[inline]
    pub fn free(&mut self, span: Span) -> Result<(), ForeignSpan> {
        if span.owner != self.id {
            return Err(ForeignSpan(span));
        }
        let nodes = &mut self.nodes[..];
        let node = &mut nodes[span.node as usize];
        let Node { gap, before, after, .. } = *node;
        node.after = std::mem::replace(&mut self.spare, span.node);
        self.free_size += span.size;
        if gap != 0 {
            self.lists.remove(nodes, span.node);
        }
        nodes[after as usize].before = before;
        let previous = &mut nodes[before as usize];
        previous.after = after;
        let gap_before = previous.gap;
        if gap_before != 0 {
            self.lists.remove(nodes, before);
        }
        if after == ORIGIN {
            nodes[before as usize].gap = 0;
        } else {
            self.lists.push(nodes, before, gap_before + span.size + gap);
        }
        Ok(())
    }

    /// Extends the arena to `new_capacity`, unless it is that large already. No span moves.
    pub fn grow(&mut self, new_capacity: u64) {
        let added = new_capacity.saturating_sub(self.capacity);
        self.capacity += added;
        self.free_size += added;
    }

    /// The size of the arena.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The sum of the free ranges.
    pub fn free_size(&self) -> u64 {
        self.free_size
    }

    /// The size of the largest free range. It walks the ranges of the largest size class.
    pub fn largest_free(&self) -> u64 {
        let largest = self.lists.occupied.last().into_iter().flat_map(|class| self.members(class));
        let free_end = self.capacity - self.node(self.last()).end;
        largest.map(|node| self.node(node).gap).fold(free_end, u64::max)
    }

    /// The free ranges in rising order. None is empty and no two touch. It walks the live spans.
    pub fn free_ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.gaps().map(|(_, range)| range).filter(|range| !range.is_empty())
    }

    /// Takes exactly `range`, if it is free and not empty. It walks the live spans.
    pub(crate) fn allocate_at(&mut self, range: Range<u64>) -> Option<Span> {
        let holds = |free: Range<u64>| free.start <= range.start && range.end <= free.end;
        let (previous, _) = self.gaps().find(|(_, free)| holds(free.clone()))?;
        self.ensure_spare().ok()?;
        let (offset, size) = (range.start, range.end - range.start);
        let node = self.split(previous, offset, size);
        self.free_size -= size;
        Some(Span { offset, size, owner: self.id, node })
    }

    /// Adds free offsets that never merge with others, so that one allocator can serve separate
    /// pieces of memory. The allocator's own capacity must be zero, and regions must not overlap.
    ///
    /// A region is the gap after an empty span. That span is never freed, so no gap grows past it.
    pub(crate) fn add_region(&mut self, range: Range<u64>) -> Result<Region> {
        debug_assert!(self.capacity == 0 && !range.is_empty());
        if self.last() == ORIGIN {
            // The last span can have no gap, so an empty one takes that place for good.
            self.ensure_spare()?;
            insert_after(&mut self.nodes, &mut self.spare, ORIGIN, 0);
        }
        self.ensure_spare()?;
        let size = range.end - range.start;
        let node = insert_after(&mut self.nodes, &mut self.spare, ORIGIN, range.start);
        self.lists.push(&mut self.nodes, node, size);
        self.free_size += size;
        Ok(Region { node, size })
    }

    /// Whether no span is in `region`.
    pub(crate) fn is_free(&self, region: &Region) -> bool {
        self.node(region.node).gap == region.size
    }

    /// Takes away a region that [is free](Self::is_free).
    pub(crate) fn remove_region(&mut self, region: Region) {
        debug_assert!(self.is_free(&region));
        self.lists.remove(&mut self.nodes, region.node);
        let Node { before, after, .. } = *self.node(region.node);
        self.nodes[before as usize].after = after;
        self.nodes[after as usize].before = before;
        self.nodes[region.node as usize].after = std::mem::replace(&mut self.spare, region.node);
        self.free_size -= region.size;
    }

    /// Each node with the free range after it, which may be empty.
    fn gaps(&self) -> impl Iterator<Item = (u32, Range<u64>)> + '_ {
        let next = |&index: &u32| Some(self.node(index).after).filter(|&after| after != ORIGIN);
        iter::successors(Some(ORIGIN), next).map(|index| {
            let Node { end, gap, after, .. } = *self.node(index);
            (index, end..if after == ORIGIN { self.capacity } else { end + gap })
        })
    }

    /// The usual case: the first place that comes to hand starts at a multiple of `align`.
    #[inline(always)]
    fn place_unpadded(&mut self, size: u64, align: u64) -> Option<(u32, u64)> {
        let nodes = &mut self.nodes[..];
        // A gap of the request's own class may fall short. One of a higher class cannot.
        let own = class_of(size);
        let fits = nodes.get(self.lists.newest(own) as usize).is_some_and(|node| node.gap >= size);
        let class = if fits { Some(own) } else { self.lists.occupied.first_from(own + 1) };
        if let Some(class) = class {
            let previous = self.lists.newest(class);
            let Node { end: offset, gap, older, .. } = nodes[previous as usize];
            if padding(offset, align) != 0 {
                return None;
            }
            self.lists.pop(nodes, class, older);
            let node = insert_after(nodes, &mut self.spare, previous, offset + size);
            if gap > size {
                self.lists.push(nodes, node, gap - size);
            }
            return Some((node, offset));
        }
        let last = nodes[ORIGIN as usize].before;
        let offset = nodes[last as usize].end;
        (padding(offset, align) == 0 && size <= self.capacity - offset)
            .then(|| (insert_after(nodes, &mut self.spare, last, offset + size), offset))
    }

    #[inline(never)]
    fn place_anywhere(&mut self, size: u64, align: u64) -> Result<(u32, u64), Error> {
        let Some(previous) = self.find(size, align) else {
            let Self { free_size, capacity, .. } = *self;
            return Err(Error::NoRoom { size, align, free_size, capacity });
        };
        let start = self.node(previous).end;
        let offset = start + padding(start, align);
        Ok((self.split(previous, offset, size), offset))
    }

    /// Makes the spare node a span at `offset`, in the free range after `previous`.
    fn split(&mut self, previous: u32, offset: u64, size: u64) -> u32 {
        let nodes = &mut self.nodes[..];
        let Node { end: start, gap, .. } = nodes[previous as usize];
        let padding = offset - start;
        if gap != 0 {
            self.lists.remove(nodes, previous);
        }
        let node = insert_after(nodes, &mut self.spare, previous, offset + size);
        for (index, gap) in [(previous, padding), (node, gap.saturating_sub(padding + size))] {
            if gap != 0 {
                self.lists.push(nodes, index, gap);
            }
        }
        node
    }

    /// The node after whose span the request should go.
    fn find(&self, size: u64, align: u64) -> Option<u32> {
        let holds = |&node: &u32| self.node(node).holds(size, align);
        let classes = |from| self.lists.occupied.iter_from(from);
        let newest = |class| self.lists.newest(class);
        // Every gap of this class or above holds the request, wherever it starts.
        let certain = class_of(size.saturating_add(align - 1)) + 1;
        let mut likely =
            classes(class_of(size)).take(2).chain(classes(certain).take(1)).map(newest);

        let end = self.node(self.last()).end;
        let free_end = Node { end, gap: self.capacity - end, ..Node::default() };
        let others = classes(class_of(size)).flat_map(|class| self.members(class));
        likely
            .find(holds)
            .or_else(|| free_end.holds(size, align).then(|| self.last()))
            .or_else(|| others.take(MAX_PROBES).find(holds))
    }

    fn members(&self, class: usize) -> impl Iterator<Item = u32> + '_ {
        let link = |node| (node != NIL).then_some(node);
        iter::successors(link(self.lists.newest(class)), move |&node| link(self.node(node).older))
    }

    #[inline]
    fn ensure_spare(&mut self) -> Result<(), Error> {
        if self.spare == NIL { self.add_spare() } else { Ok(()) }
    }

    #[cold]
    fn add_spare(&mut self) -> Result<(), Error> {
        if self.nodes.len() == MAX_NODES as usize {
            return Err(Error::TooManySpans { max_spans: MAX_NODES - 1 });
        }
        self.spare = self.nodes.len() as u32;
        self.nodes.push(Node { after: NIL, ..Node::default() });
        Ok(())
    }

    #[inline]
    fn last(&self) -> u32 {
        self.node(ORIGIN).before
    }

    #[inline]
    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }
}

impl fmt::Debug for OffsetAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OffsetAllocator")
            .field("capacity", &self.capacity)
            .field("free_size", &self.free_size)
            .finish_non_exhaustive()
    }
}
