//! The blocks that hold nothing.

use super::BlockId;

/// A stack of free blocks: the last one freed is the first one reused.
///
/// Callers check [`len`](Self::len) for a whole operation first, which is what makes operations
/// all-or-nothing; taking more than there is would be a bug.
#[derive(Debug)]
pub(crate) struct FreeList {
    stack: Vec<BlockId>,
}

impl FreeList {
    pub(crate) fn new(num_blocks: u32) -> Self {
        Self { stack: (1..=num_blocks).rev().map(BlockId).collect() }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.stack.len()
    }

    pub(crate) fn pop(&mut self) -> BlockId {
        self.stack.pop().expect("the caller counted the free blocks")
    }

    /// Moves `count` blocks to the end of `table`.
    pub(crate) fn pop_into(&mut self, count: usize, table: &mut Vec<BlockId>) {
        let rest = self.stack.len() - count;
        table.extend(self.stack[rest..].iter().rev());
        self.stack.truncate(rest);
    }

    pub(crate) fn push(&mut self, block: BlockId) {
        self.stack.push(block);
    }

    /// Frees a run so that it comes back in the same order, which keeps neighbours together.
    pub(crate) fn push_run(&mut self, run: &[BlockId]) {
        self.stack.extend(run.iter().rev());
    }

    /// Of its own blocks and those in `others`, keeps the ones up to `last`, and leaves the rest in
    /// `others`, in order.
    pub(super) fn exchange(&mut self, last: BlockId, others: &mut Vec<BlockId>) {
        others.append(&mut self.stack);
        others.sort_unstable();
        self.stack.extend(others.drain(..others.partition_point(|&block| block <= last)).rev());
    }

    #[cfg(test)]
    pub(crate) fn as_slice(&self) -> &[BlockId] {
        &self.stack
    }
}
