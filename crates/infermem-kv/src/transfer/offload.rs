//! Blocks that are being copied to host memory.

use super::{Transfer, TransferId};
use crate::index::{HostCopies, Index, Location};
use crate::{BlockId, Event, Foreign, KvError, KvManager, Medium, OffloadedBlock, Sequence};
use crate::{group::TableKind, sequence::SequenceState};

/// How large an engine's steps are taken to be, until it has made a larger one.
const USUAL_STEP_TOKENS: u32 = 8192;

/// Blocks to copy to [host memory](crate::KvManagerBuilder::host_blocks). They keep their contents
/// until [`finish_offload`](KvManager::finish_offload) consumes this.
#[derive(Debug)]
#[must_use = "an offload holds its blocks until it is finished"]
pub struct Offload {
    id: TransferId,
    copies: HostCopies,
}

impl Offload {
    /// Each block to read, and the host block to write, which is counted from 0.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = (BlockId, usize)> {
        self.copies.blocks.iter().map(|&(original, copy)| (original, copy.index() - 1))
    }
}

impl KvManager {
    /// Starts copying about `max_blocks` or fewer of the blocks that the device will evict next.
    /// Call it once a step.
    ///
    /// While host memory has room, that is every idle block. After that it is only a small margin, so
    /// that the two capacities nearly add up. What a reservation evicts uncopied is
    /// [counted](crate::HostStats) and lost, and the margin grows by as much. Until an offload is
    /// finished, it holds its blocks and those before them in their prompts.
    pub fn begin_offload(&mut self, max_blocks: usize) -> Option<Offload> {
        self.offload(0, max_blocks)
    }

    /// As [`begin_offload`](Self::begin_offload), for every idle block that host memory can hold, as
    /// before the pool is shrunk or emptied.
    pub fn begin_full_offload(&mut self, max_blocks: usize) -> Option<Offload> {
        self.offload(usize::MAX, max_blocks)
    }

    /// Whether the rest of a sequence's prompt would evict blocks that host memory is still to get.
    /// A scheduler that can run other requests meanwhile then calls
    /// [`begin_offload_for`](Self::begin_offload_for), and lets the sequence wait for the copies.
    pub fn would_lose_blocks(&self, sequence: &Sequence) -> Result<bool, KvError> {
        let state = self.sequences.get(sequence)?;
        Ok(self.index.host.is_on() && self.index.would_lose(blocks_to_come(state, &self.index)))
    }

    /// As [`begin_offload`](Self::begin_offload), for all that the rest of a sequence's prompt will
    /// evict. What host memory has of that prompt is not dropped to make room.
    pub fn begin_offload_for(
        &mut self,
        sequence: &Sequence,
        max_blocks: usize,
    ) -> Result<Option<Offload>, KvError> {
        let (state, index) = (self.sequences.get(sequence)?, &mut self.index);
        let (wanted, matched) = (blocks_to_come(state, index), state.matched_run);
        // If that run has gone since the admission, this protects another for a moment.
        let is_protected =
            index.tree[matched].location == Location::Host && index.tree[matched].len() > 0;
        if is_protected {
            index.protect(matched);
        }
        let offload = self.offload(wanted, max_blocks);
        if is_protected {
            self.index.unprotect(matched);
        }
        Ok(offload)
    }

    fn offload(&mut self, wanted: usize, max_blocks: usize) -> Option<Offload> {
        let index = &mut self.index;
        if !index.host.is_on() || !index.unwritten.is_empty() {
            return None;
        }
        if wanted == usize::MAX {
            index.leave_excess_uncopied();
        }
        let (nodes, copies) = index.choose_copies(wanted, max_blocks);
        if copies.blocks.is_empty() {
            return None;
        }
        let mut transfer = Transfer { nodes, ..Transfer::default() };
        if index.shape.is_hybrid() {
            let originals = copies.blocks.iter().map(|&(original, _)| original);
            transfer
                .blocks
                .extend(originals.filter(|&block| index.blocks.idle.backlink(block).is_some()));
            transfer.blocks.iter().for_each(|&block| index.blocks.share(block));
        }
        transfer.host_blocks.extend(copies.blocks.iter().map(|&(_, copy)| copy));
        Some(Offload { id: self.transfers.insert(transfer), copies })
    }

    /// Ends an offload, once nothing touches its blocks any more. `is_copied` is given a position in
    /// [`Offload::blocks`], and tells whether that host block now has the right bytes.
    pub fn finish_offload(
        &mut self,
        offload: Offload,
        is_copied: impl Fn(usize) -> bool,
    ) -> Result<(), Foreign<Box<Offload>>> {
        let Some(mut transfer) = self.transfers.in_flight.remove(&offload.id) else {
            return Err(Foreign(offload.into()));
        };
        // The index takes over the host blocks.
        transfer.host_blocks.clear();
        let (index, mut listed) = (&mut self.index, Vec::new());
        let has_events = index.events.is_on();
        let mut first = 0;
        for &row in &offload.copies.rows {
            let copies = &offload.copies.blocks[first..][..row.len()];
            index.list_copies(
                row,
                copies,
                |at| is_copied(first + at),
                |node, position, copy| {
                    if has_events {
                        listed.push((position, node, row.group as usize, u64::from(copy.0)));
                    }
                },
            );
            first += row.len();
        }
        if !listed.is_empty() {
            // A router needs each block's parent before the block.
            listed.sort_by_key(|&(position, ..)| position);
            let block = |(position, node, group, tag)| OffloadedBlock {
                entry: index.events.entry(&index.tree, node, position),
                group,
                tag,
            };
            let blocks = listed.into_iter().map(block).collect();
            index.events.pending.push(Event::Offloaded { medium: Medium::Host, blocks });
        }
        self.end_transfer(transfer);
        Ok(())
    }
}

/// About how many more blocks a sequence takes by the end of its prompt, in steps as large as any so far.
fn blocks_to_come(state: &SequenceState, index: &Index) -> usize {
    let shape = &index.shape;
    let step_blocks = index.host.largest_step_blocks.max(USUAL_STEP_TOKENS / shape.block_size);
    let positions =
        state.usage.prompt_tokens.saturating_sub(state.reserved).div_ceil(shape.block_size);
    let of_group = |&group: &crate::Group| match group.table_kind() {
        TableKind::Prefix => positions,
        TableKind::Window => {
            positions.min(shape.most_behind(group).saturating_add(step_blocks + 1))
        }
        TableKind::Recurrent => positions.min(2),
        TableKind::Encoder => positions.min(1) * shape.encoder_blocks(&state.keys),
    };
    shape.groups.iter().map(|group| of_group(group) as usize).sum()
}
