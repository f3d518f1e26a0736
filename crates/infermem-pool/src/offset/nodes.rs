//! The metadata: a node for each live span, and none for a free range.
//!
//! A node also describes the gap that follows its span. So allocating makes exactly one node,
//! freeing drops exactly one, and coalescing is an addition to the gap of the node before.
//!
//! The nodes come as a slice argument so that its address and length stay in registers.

use super::classes::{ClassSet, NUM_CLASSES, class_of};

/// Links from here up are past every node, so that one bounds check also finds a list's end.
pub(super) const MAX_NODES: u32 = (NUM_CLASSES as u32).wrapping_neg();
/// The end of a list.
pub(super) const NIL: u32 = u32::MAX;
/// An empty span at offset 0, which closes the ring of spans and owns the gap before the first.
pub(super) const ORIGIN: u32 = 0;

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub(super) struct Node {
    /// Where the span ends and its gap starts.
    pub(super) end: u64,
    /// The gap's size. It is in its class's list unless this is zero, as it is for the last span.
    pub(super) gap: u64,
    pub(super) before: u32,
    /// The next span by address or, in a spare node, the next spare.
    pub(super) after: u32,
    /// For the newest gap of a class, `MAX_NODES` plus the class.
    pub(super) newer: u32,
    pub(super) older: u32,
}

impl Node {
    #[inline]
    pub(super) fn holds(&self, size: u64, align: u64) -> bool {
        self.gap.checked_sub(size).is_some_and(|slack| padding(self.end, align) <= slack)
    }
}

#[inline]
pub(super) fn padding(offset: u64, align: u64) -> u64 {
    offset.wrapping_neg() & (align - 1)
}

/// Turns the first spare node into a span that ends at `end`, with no gap on either side.
#[inline(always)]
pub(super) fn insert_after(nodes: &mut [Node], spare: &mut u32, previous: u32, end: u64) -> u32 {
    let index = *spare;
    let previous_node = &mut nodes[previous as usize];
    previous_node.gap = 0;
    let after = std::mem::replace(&mut previous_node.after, index);
    nodes[after as usize].before = index;
    let node = &mut nodes[index as usize];
    *spare = node.after;
    (node.end, node.gap, node.before, node.after) = (end, 0, previous, after);
    index
}

/// The gaps of each size class, newest first.
pub(super) struct GapLists {
    pub(super) occupied: ClassSet,
    newest: Box<[u32; NUM_CLASSES]>,
}

impl GapLists {
    pub(super) fn new() -> Self {
        Self { occupied: ClassSet::default(), newest: Box::new([NIL; NUM_CLASSES]) }
    }

    #[inline]
    pub(super) fn newest(&self, class: usize) -> u32 {
        self.newest[class % NUM_CLASSES]
    }

    /// Sets and lists the gap, not zero, of a node that is in no list.
    #[inline(always)]
    pub(super) fn push(&mut self, nodes: &mut [Node], index: u32, gap: u64) {
        let class = class_of(gap);
        let older = std::mem::replace(&mut self.newest[class], index);
        let node = &mut nodes[index as usize];
        (node.gap, node.newer, node.older) = (gap, MAX_NODES | class as u32, older);
        match nodes.get_mut(older as usize) {
            Some(older) => older.newer = index,
            None => self.occupied.insert(class),
        }
    }

    /// Unlists the newest gap of `class`, which `older` follows.
    #[inline(always)]
    pub(super) fn pop(&mut self, nodes: &mut [Node], class: usize, older: u32) {
        self.newest[class % NUM_CLASSES] = older;
        match nodes.get_mut(older as usize) {
            Some(older) => older.newer = MAX_NODES | class as u32,
            None => self.occupied.remove(class),
        }
    }

    /// Unlists the gap of a node, and leaves its size for the caller to overwrite.
    #[inline(always)]
    pub(super) fn remove(&mut self, nodes: &mut [Node], index: u32) {
        let Node { newer, older, .. } = nodes[index as usize];
        let Some(newer_node) = nodes.get_mut(newer as usize) else {
            return self.pop(nodes, newer as usize % NUM_CLASSES, older);
        };
        newer_node.older = older;
        if let Some(older) = nodes.get_mut(older as usize) {
            older.newer = newer;
        }
    }
}
