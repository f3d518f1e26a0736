//! Copies that have been decided but not yet handed to the engine.

use super::{BlockCopy, BlockId};

#[derive(Debug)]
pub(crate) struct CopyList {
    pending: Vec<BlockCopy>,
    /// By block: how many pending copies read it.
    num_reading: Vec<u32>,
    /// By block: one more than the position in `pending` of the copy that writes it, or 0.
    writing: Vec<u32>,
}

impl CopyList {
    pub(crate) fn new(num_ids: usize) -> Self {
        Self { pending: Vec::new(), num_reading: vec![0; num_ids], writing: vec![0; num_ids] }
    }

    pub(super) fn resize(&mut self, num_ids: usize) {
        self.num_reading.resize(num_ids, 0);
        self.writing.resize(num_ids, 0);
    }

    #[inline]
    pub(crate) fn pending(&self) -> &[BlockCopy] {
        &self.pending
    }

    pub(crate) fn num_reading(&self, block: BlockId) -> u32 {
        self.num_reading[block.index()]
    }

    /// The block whose contents `destination` is still waiting for.
    pub(crate) fn source_of(&self, destination: BlockId) -> Option<BlockId> {
        self.position_of(destination).map(|position| self.pending[position].source)
    }

    /// Whether a pending copy reads or writes `block`.
    pub(crate) fn involves(&self, block: BlockId) -> bool {
        self.num_reading(block) > 0 || self.position_of(block).is_some()
    }

    pub(crate) fn push(&mut self, copy: BlockCopy) {
        self.pending.push(copy);
        self.num_reading[copy.source.index()] += 1;
        self.writing[copy.destination.index()] = self.pending.len() as u32;
    }

    /// Forgets the copy into `destination`, if there is one, and gives its source.
    pub(crate) fn cancel_into(&mut self, destination: BlockId) -> Option<BlockId> {
        let position = self.position_of(destination)?;
        let copy = self.pending.swap_remove(position);
        if let Some(moved) = self.pending.get(position) {
            self.writing[moved.destination.index()] = position as u32 + 1;
        }
        self.forget(copy);
        Some(copy.source)
    }

    pub(crate) fn drain_into(&mut self, out: &mut Vec<BlockCopy>) {
        out.clear();
        out.append(&mut self.pending);
        for &copy in out.iter() {
            self.forget(copy);
        }
    }

    fn position_of(&self, destination: BlockId) -> Option<usize> {
        // The list is nearly always empty, and then the look-up would only miss the cache.
        if self.pending.is_empty() {
            return None;
        }
        (self.writing[destination.index()] as usize).checked_sub(1)
    }

    fn forget(&mut self, copy: BlockCopy) {
        self.num_reading[copy.source.index()] -= 1;
        self.writing[copy.destination.index()] = 0;
    }
}
