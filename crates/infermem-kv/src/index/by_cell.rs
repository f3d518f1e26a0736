//! A value for each indexed block position, kept beside the tree.

use super::{NodeId, Tree};

/// The array grows only as it is written, so it costs nothing while events are off.
#[derive(Debug)]
pub(crate) struct ByCell<T> {
    values: Vec<T>,
    /// What a cell holds until it is written.
    blank: T,
}

impl<T: Copy> ByCell<T> {
    pub(crate) fn new(blank: T) -> Self {
        Self { values: Vec::new(), blank }
    }

    pub(crate) fn get(&self, tree: &Tree, node: NodeId, position: u32) -> T {
        // Index the one cell. The run may have just grown past the end of `values`, so a slice of
        // its whole row could be out of bounds.
        self.values[tree.cells(node).start + (position - tree[node].start) as usize]
    }

    /// The value before `position` on the path to `node`, unless that starts a sequence.
    pub(crate) fn before(&self, tree: &Tree, node: NodeId, position: u32) -> Option<T> {
        let before = position.checked_sub(1)?;
        Some(self.get(tree, tree.ancestor_reaching(node, position), before))
    }

    /// The values of `node` from `position` on.
    pub(crate) fn tail_mut(&mut self, tree: &Tree, node: NodeId, position: u32) -> &mut [T] {
        let cells = tree.cells(node);
        self.values.resize(self.values.len().max(cells.end), self.blank);
        &mut self.values[cells][(position - tree[node].start) as usize..]
    }

    /// `head` has been split off the front of `tail`.
    pub(crate) fn split(&mut self, tree: &Tree, head: NodeId, tail: NodeId) {
        let (len, end) =
            (self.tail_mut(tree, head, tree[head].start).len(), tree.cells(tail).start);
        self.values.copy_within(end - len..end, tree.cells(head).start);
    }
}
