//! Physical blocks: which are free, who shares them, and which wait to be copied.

mod copy_list;
mod free_list;
mod idle_list;

use std::fmt;

pub(crate) use self::idle_list::{Backlink, HitChance};
use self::{copy_list::CopyList, free_list::FreeList, idle_list::IdleLists};

/// The index of a block in the engine's KV storage.
///
/// A pool of `n` blocks hands out the ids `1..=n`, so its storage needs room for `n + 1`.
/// Id 0 is [`NULL`](Self::NULL). `bytemuck::cast_slice` turns a table into `i32` or `u32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, bytemuck::NoUninit)]
#[repr(transparent)]
pub struct BlockId(pub(crate) u32);

impl BlockId {
    /// The block that pads tables and stands for those behind a sliding window. It is never handed
    /// out, so a kernel that reads or writes it harms no sequence.
    pub const NULL: Self = Self(0);

    /// The block at this position in storage, as when a worker names one to
    /// [invalidate](crate::KvManager::invalidate).
    #[inline]
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// The block's position in storage.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether this is [`NULL`](Self::NULL).
    #[inline]
    pub const fn is_null(self) -> bool {
        self.0 == 0
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A whole block to copy, in every layer, before the next step's kernels run.
///
/// Among copies handed out together no block is written twice, or both read and written, so they
/// may run in any order or all at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockCopy {
    /// The block to read.
    pub source: BlockId,
    /// The block to overwrite.
    pub destination: BlockId,
}

/// Ownership of every block in a pool.
///
/// A block's first owner is implicit: whoever allocated it, or the index once it is there. Only
/// further references are counted, so whole runs enter and leave the index without touching a
/// counter.
#[derive(Debug)]
pub(crate) struct Blocks {
    pub(crate) free: FreeList,
    pub(crate) copies: CopyList,
    pub(crate) idle: IdleLists,
    extra_refs: Vec<u32>,
    /// Blocks taken out of the pool, whose storage must stay because a higher block is in use.
    pub(crate) withdrawn: Vec<BlockId>,
}

impl Blocks {
    /// `with_backlinks` makes room to track indexed blocks one by one, for windows and checkpoints.
    pub(crate) fn new(num_blocks: u32, with_backlinks: bool) -> Self {
        let num_ids = num_blocks as usize + 1;
        Self {
            free: FreeList::new(num_blocks),
            copies: CopyList::new(num_ids),
            idle: IdleLists::new(if with_backlinks { num_ids } else { 0 }),
            extra_refs: vec![0; num_ids],
            withdrawn: Vec::new(),
        }
    }

    /// One more than the highest id.
    pub(crate) fn num_ids(&self) -> usize {
        self.extra_refs.len()
    }

    /// Makes every unused id up to `last` free and withdraws those above it. Gives the number of
    /// blocks then in the pool.
    pub(crate) fn resize(&mut self, last: u32) -> u32 {
        let mut highest = last.max(self.num_ids() as u32 - 1);
        self.withdrawn.extend((self.num_ids() as u32..=last).map(BlockId));
        self.free.exchange(BlockId(last), &mut self.withdrawn);
        while self.withdrawn.pop_if(|block| block.0 == highest).is_some() {
            highest -= 1;
        }
        let num_ids = highest as usize + 1;
        self.extra_refs.resize(num_ids, 0);
        self.copies.resize(num_ids);
        self.idle.resize(num_ids);
        highest - self.withdrawn.len() as u32
    }

    /// Adds an owner.
    pub(crate) fn share(&mut self, block: BlockId) {
        let owners = &mut self.extra_refs[block.index()];
        *owners += 1;
        if *owners == 1 && self.idle.backlink(block).is_some() {
            self.idle.remove(block);
        }
    }

    /// Removes an owner. The block is then free if it has none, and idle if only the index has it.
    pub(crate) fn release(&mut self, block: BlockId) {
        let owners = &mut self.extra_refs[block.index()];
        if *owners > 0 {
            *owners -= 1;
            if *owners == 0 && self.idle.backlink(block).is_some() {
                self.idle.push(block);
            }
            return;
        }
        self.free.push(block);
        if let Some(source) = self.copies.cancel_into(block) {
            self.release(source);
        }
    }

    /// Makes the index an owner of `block`, beside the caller.
    pub(crate) fn enter_index(&mut self, block: BlockId, backlink: Backlink) {
        self.extra_refs[block.index()] += 1;
        self.idle.set_backlink(block, backlink);
    }

    /// Frees an idle block, which the index has let go of.
    pub(crate) fn leave_index(&mut self, block: BlockId) {
        self.idle.remove(block);
        self.idle.clear_backlink(block);
        self.free.push(block);
    }

    /// Whether an owner may write to `block`: any other owners are copies, which run first.
    pub(crate) fn is_writable(&self, block: BlockId) -> bool {
        self.extra_refs[block.index()] == self.copies.num_reading(block)
    }

    /// Whether `block` has more than one owner.
    pub(crate) fn is_shared(&self, block: BlockId) -> bool {
        self.extra_refs[block.index()] > 0
    }

    /// Takes a free block and records a copy of `source` into it. The copy owns its source until
    /// it is drained, so that the source cannot become another copy's destination.
    pub(crate) fn duplicate(&mut self, source: BlockId) -> BlockId {
        let destination = self.free.pop();
        self.copy_into(source, destination);
        destination
    }

    /// Records a copy of `source` into a block of the caller's that no pending copy involves.
    pub(crate) fn copy_into(&mut self, source: BlockId, destination: BlockId) {
        let source = self.copies.source_of(source).unwrap_or(source);
        self.share(source);
        self.copies.push(BlockCopy { source, destination });
    }

    /// Trades the caller's share of `block` for a copy of its own.
    pub(crate) fn copy_on_write(&mut self, block: BlockId) -> BlockId {
        let copy = self.duplicate(block);
        self.release(block);
        copy
    }

    /// Replaces the contents of `out` with the pending copies.
    pub(crate) fn drain_copies(&mut self, out: &mut Vec<BlockCopy>) {
        self.copies.drain_into(out);
        for copy in out {
            self.release(copy.source);
        }
    }

    #[cfg(test)]
    pub(crate) fn num_owners(&self, block: BlockId) -> u32 {
        self.extra_refs[block.index()] + 1
    }
}
