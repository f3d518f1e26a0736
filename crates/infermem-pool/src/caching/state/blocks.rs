//! The live blocks, each in a numbered slot that its drop guards name.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::caching::LiveBuffer;
use crate::caching::drop_guard::{DropGuard, DropQueue, Holder};
use crate::caching::heap::Extent;
use crate::caching::uses::TimelineId;

pub(super) struct Block {
    pub(super) extent: Extent,
    pub(super) buffer: LiveBuffer,
    /// Those of the streams that use it.
    pub(super) timelines: SmallVec<[TimelineId; 2]>,
    pub(super) has_buffer: bool,
    /// The graphs that may use it.
    pub(super) num_graphs: usize,
}

impl Block {
    /// Keeps the block, which is in `slot`, live for a graph, whatever becomes of its buffer.
    pub(super) fn hold_for_graph(&mut self, slot: usize, drop_queue: &DropQueue) -> DropGuard {
        self.num_graphs += 1;
        drop_queue.guard(slot, Holder::Graph)
    }
}

#[derive(Default)]
pub(super) struct Blocks {
    slots: Vec<Option<Block>>,
    empty_slots: Vec<usize>,
    /// By the address of the buffer.
    slot_of: HashMap<usize, usize>,
}

impl Blocks {
    pub(super) fn len(&self) -> usize {
        self.slot_of.len()
    }

    /// Where the next block will go.
    pub(super) fn next_slot(&self) -> usize {
        self.empty_slots.last().copied().unwrap_or(self.slots.len())
    }

    pub(super) fn insert(&mut self, block: Block) {
        self.slot_of.insert(block.buffer.address, self.next_slot());
        match self.empty_slots.pop() {
            Some(slot) => self.slots[slot] = Some(block),
            None => self.slots.push(Some(block)),
        }
    }

    /// Notes that a drop guard is gone, and takes the block out if that was its last.
    pub(super) fn let_go(&mut self, slot: usize, holder: Holder) -> Option<Block> {
        let block = self.slots.get_mut(slot)?.take_if(|block| {
            match holder {
                Holder::Buffer => block.has_buffer = false,
                Holder::Graph => block.num_graphs -= 1,
            }
            !block.has_buffer && block.num_graphs == 0
        })?;
        self.slot_of.remove(&block.buffer.address);
        self.empty_slots.push(slot);
        Some(block)
    }

    /// The block whose buffer starts at `address`, with its slot.
    pub(super) fn at_address(&mut self, address: usize) -> Option<(usize, &mut Block)> {
        let slot = *self.slot_of.get(&address)?;
        Some((slot, self.slots[slot].as_mut()?))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &Block)> {
        self.slots.iter().enumerate().filter_map(|(slot, block)| Some((slot, block.as_ref()?)))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut Block)> {
        self.slots.iter_mut().enumerate().filter_map(|(slot, block)| Some((slot, block.as_mut()?)))
    }
}
