//! Two-level segregated fit, with a node for each live span and none for a free range.
//!
//! A node also describes the gap that follows its span. So allocating makes exactly one node,
//! freeing drops exactly one, and coalescing is an addition to the gap of the node before.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, iter};

use super::classes::{ClassSet, NUM_CLASSES, class_of};
use super::{ForeignSpan, OffsetError};

/// Ends a class's list. The node at this index absorbs writes, which saves a branch on each.
const NIL: u32 = 0;
/// An empty span at offset 0, which closes the ring of spans and owns the gap before the first.
const ORIGIN: u32 = 1;
const MAX_SPANS: u32 = u32::MAX - 1;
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
    owner: u64,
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

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
struct Node {
    /// Where the span ends and its gap starts.
    end: u64,
    /// The gap's size. It is in its class's list unless this is zero, as it is for the last span.
    gap: u64,
    before: u32,
    /// The next span by address or, in a spare node, the next spare.
    after: u32,
    newer: u32,
    older: u32,
}

impl Node {
    #[inline]
    fn holds(&self, size: u64, align: u64) -> bool {
        self.gap.checked_sub(size).is_some_and(|slack| padding(self.end, align) <= slack)
    }
}

#[inline]
fn padding(offset: u64, align: u64) -> u64 {
    offset.wrapping_neg() & (align - 1)
}

/// Hands out ranges of `0..capacity`, in any unit. The [module page](super) has an example.
///
/// Allocating and freeing take constant time (amortised, while the number of live spans reaches a
/// new high). A request goes to the smallest size class that has a range for it, and to the free
/// end of the arena last. Free neighbours merge at once.
pub struct OffsetAllocator {
    id: u64,
    capacity: u64,
    free_size: u64,
    nodes: Vec<Node>,
    spare: u32,
    occupied: ClassSet,
    newest: Box<[u32; NUM_CLASSES]>,
}

impl OffsetAllocator {
    /// An allocator with all of `0..capacity` free. Its own memory does not depend on `capacity`.
    pub fn new(capacity: u64) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            capacity,
            free_size: capacity,
            nodes: vec![Node::default(), Node { before: ORIGIN, after: ORIGIN, ..Node::default() }],
            spare: NIL,
            occupied: ClassSet::default(),
            newest: Box::new([NIL; NUM_CLASSES]),
        }
    }

    /// Takes a span of `size`, which is not zero, at a multiple of `align`, a power of two.
    ///
    /// It always succeeds if the free end of the arena holds the request, or if some free range
    /// is a sixteenth larger than `size + align - 1`. To keep to constant time, it looks at no more
    /// than 64 of the ranges that are a closer call before it reports [`OffsetError::NoRoom`].
    #[inline]
    pub fn allocate(&mut self, size: u64, align: u64) -> Result<Span, OffsetError> {
        if size == 0 {
            return Err(OffsetError::ZeroSize);
        }
        if !align.is_power_of_two() {
            return Err(OffsetError::BadAlignment { align });
        }
        let Some(host) = self.find(size, align) else {
            let Self { free_size, capacity, .. } = *self;
            return Err(OffsetError::NoRoom { size, align, free_size, capacity });
        };
        let node = self.take_node().ok_or(OffsetError::TooManySpans { max_spans: MAX_SPANS })?;

        let Node { end: start, gap, after, .. } = *self.node(host);
        let padding = padding(start, align);
        let offset = start + padding;
        self.clear_gap(host);
        self.set_gap(host, padding);
        self.node_mut(host).after = node;
        self.node_mut(after).before = node;
        *self.node_mut(node) = Node { end: offset + size, before: host, after, ..Node::default() };
        self.set_gap(node, gap.saturating_sub(padding + size));
        self.free_size -= size;
        Ok(Span { offset, size, owner: self.id, node })
    }

    /// Gives a span back. Another allocator's span comes back in the error.
    #[inline]
    pub fn free(&mut self, span: Span) -> Result<(), ForeignSpan> {
        if span.owner != self.id {
            return Err(ForeignSpan(span));
        }
        let Node { end, gap, before, after, .. } = *self.node(span.node);
        self.clear_gap(span.node);
        self.clear_gap(before);
        self.node_mut(before).after = after;
        self.node_mut(after).before = before;
        if after != ORIGIN {
            self.set_gap(before, end + gap - self.node(before).end);
        }
        self.node_mut(span.node).after = self.spare;
        self.spare = span.node;
        self.free_size += span.size;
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
        let largest = self.occupied.last().into_iter().flat_map(|class| self.members(class));
        let free_end = self.capacity - self.node(self.last()).end;
        largest.map(|node| self.node(node).gap).fold(free_end, u64::max)
    }

    /// The free ranges in rising order. None is empty and no two touch. It walks the live spans.
    pub fn free_ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        let next = |node: &&Node| (node.after != ORIGIN).then(|| self.node(node.after));
        iter::successors(Some(self.node(ORIGIN)), next)
            .map(|node| match node.after {
                ORIGIN => node.end..self.capacity,
                _ => node.end..node.end + node.gap,
            })
            .filter(|range| !range.is_empty())
    }

    /// The node after whose span the request should go.
    #[inline]
    fn find(&self, size: u64, align: u64) -> Option<u32> {
        let mut class = class_of(size);
        // Every gap of a class above this one holds the request, wherever it starts.
        let last_in_doubt = class_of(size.saturating_add(align - 1));
        for attempt in 0..3 {
            let Some(found) = self.occupied.first_from(class) else { break };
            let node = self.newest[found % NUM_CLASSES];
            if self.node(node).holds(size, align) {
                return Some(node);
            }
            class = 1 + if attempt == 0 { found } else { found.max(last_in_doubt) };
        }
        let last = self.last();
        let end = self.node(last).end;
        let free_end = Node { end, gap: self.capacity - end, ..Node::default() };
        if free_end.holds(size, align) { Some(last) } else { self.probe(size, align) }
    }

    /// Looks behind the newest gap of each class, for a request that would otherwise be refused.
    #[cold]
    fn probe(&self, size: u64, align: u64) -> Option<u32> {
        let first = self.occupied.first_from(class_of(size));
        iter::successors(first, |class| self.occupied.first_from(class + 1))
            .flat_map(|class| self.members(class))
            .take(MAX_PROBES)
            .find(|&node| self.node(node).holds(size, align))
    }

    fn members(&self, class: usize) -> impl Iterator<Item = u32> + '_ {
        iter::successors(Some(self.newest[class]), |&node| Some(self.node(node).older))
            .take_while(|&node| node != NIL)
    }

    /// Gives a gap to a node that has none.
    #[inline]
    fn set_gap(&mut self, index: u32, gap: u64) {
        if gap == 0 {
            return;
        }
        let class = class_of(gap);
        let older = std::mem::replace(&mut self.newest[class], index);
        let node = self.node_mut(index);
        (node.gap, node.newer, node.older) = (gap, NIL, older);
        self.node_mut(older).newer = index;
        self.occupied.insert(class);
    }

    #[inline]
    fn clear_gap(&mut self, index: u32) {
        let node = self.node_mut(index);
        let Node { gap, newer, older, .. } = *node;
        if gap == 0 {
            return;
        }
        node.gap = 0;
        self.node_mut(older).newer = newer;
        if newer == NIL {
            let class = class_of(gap);
            self.newest[class] = older;
            self.occupied.remove_if(class, older == NIL);
        } else {
            self.node_mut(newer).older = older;
        }
    }

    #[inline]
    fn take_node(&mut self) -> Option<u32> {
        let index = self.spare;
        if index == NIL {
            return self.add_node();
        }
        self.spare = self.node(index).after;
        Some(index)
    }

    #[cold]
    fn add_node(&mut self) -> Option<u32> {
        let index = u32::try_from(self.nodes.len()).ok()?;
        self.nodes.push(Node::default());
        Some(index)
    }

    #[inline]
    fn last(&self) -> u32 {
        self.node(ORIGIN).before
    }

    #[inline]
    fn node(&self, index: u32) -> &Node {
        &self.nodes[index as usize]
    }

    #[inline]
    fn node_mut(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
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
