//! Blocks that turn out to hold bad bytes.

use std::collections::HashSet;

use super::KvManager;
use crate::{
    BlockId, KvError, Sequence,
    group::TableKind,
    index::{Index, NodeId},
    sequence::SequenceState,
};

impl KvManager {
    /// Takes `blocks` out of the index, with all that follows them, as when a load of the engine's
    /// own has failed. A bidirectional span goes as a whole. It takes time in proportion to the pool.
    ///
    /// A sequence that has used any of them is [`Invalidated`](crate::KvError::Invalidated) until it
    /// is truncated to its [valid tokens](Self::num_valid) or released. Copies that have been made of
    /// the blocks, in the pool or in a tier, are not known here: invalidate before the next step.
    pub fn invalidate(&mut self, blocks: &[BlockId]) {
        let mut bad = HashSet::<_>::from_iter(blocks.iter().copied().filter(|b| !b.is_null()));
        for copy in self.index.blocks.copies.pending() {
            bad.extend(bad.contains(&copy.source).then_some(copy.destination));
        }
        let mut places = Vec::new();
        for slot in self.sequences.live_slots() {
            let state = &mut self.sequences.states[slot];
            if let Some(position) = first_bad(state, &self.index, &bad) {
                let position = state.keys.outside_spans(position, self.index.shape.block_size);
                limit(state, position * self.index.shape.block_size);
                let is_indexed = position < self.index.tree[state.last].end;
                places.extend(is_indexed.then_some((state.last, position)));
            }
        }
        self.invalidate_indexed(&bad, &places);
    }

    /// [Invalidates](Self::invalidate) every block, in host memory too, as when the memory that held
    /// them is gone. Unlike [`reset`](Self::reset), it works while there are sequences and transfers.
    pub fn invalidate_all(&mut self) {
        for slot in self.sequences.live_slots() {
            let state = &mut self.sequences.states[slot];
            if state.reserved > 0 || state.tables.iter().any(|table| !table.blocks.is_empty()) {
                limit(state, 0);
            }
        }
        // A load may be reading host memory although its sequence has nothing yet.
        for shadow in
            self.transfers.in_flight.values().filter_map(|transfer| transfer.sequence.as_ref())
        {
            limit(&mut self.sequences.states[shadow.slot as usize], 0);
        }
        self.index.invalidate(|_| true, &[]);
    }

    /// How many of the sequence's committed tokens owe nothing to an [invalidated](Self::invalidate)
    /// block.
    pub fn num_valid(&self, sequence: &Sequence) -> Result<usize, KvError> {
        let state = self.sequences.get(sequence)?;
        Ok(if state.is_invalid { state.valid_tokens } else { state.committed } as usize)
    }

    /// The blocks that a sequence has published for a step that was never prepared. The sequence is
    /// about to lose those slots, so the caller then [invalidates](Self::invalidate_unwritten) the
    /// blocks.
    #[inline]
    pub(super) fn take_unwritten(&mut self, slot: u32) -> Vec<BlockId> {
        let Some(at) = self.index.unwritten.iter().position(|&other| other == slot) else {
            return Vec::new();
        };
        self.index.unwritten.remove(at);
        let (state, index) = (&self.sequences.states[slot as usize], &self.index);
        let hit = (state.hit_tokens / index.shape.block_size).min(state.matched_blocks);
        let first =
            index.shape.final_blocks(state.prepared.max(state.handed_out)).max(hit) as usize;
        let end = first.max(index.tree[state.last].end as usize);
        let tables = index.shape.groups.iter().zip(&state.tables);
        let paged = tables.filter(|(group, _)| group.table_kind().is_by_position());
        paged.flat_map(|(_, table)| &table.blocks[first..end]).copied().collect()
    }

    #[inline]
    pub(super) fn invalidate_unwritten(&mut self, unwritten: Vec<BlockId>) {
        if !unwritten.is_empty() {
            self.invalidate_indexed(&HashSet::from_iter(unwritten), &[]);
        }
    }

    fn invalidate_indexed(&mut self, bad: &HashSet<BlockId>, places: &[(NodeId, u32)]) {
        let index = &mut self.index;
        index.invalidate(|block| bad.contains(&block), places);
        for slot in self.sequences.live_slots() {
            let state = &mut self.sequences.states[slot];
            if index.tree[state.last].eviction.is_invalid {
                limit(state, index.tree[index.last_valid(state.last)].end * index.shape.block_size);
            }
        }
    }
}

/// The first position that is bad, or may have been computed from a bad block of the sequence's.
fn first_bad(state: &SequenceState, index: &Index, bad: &HashSet<BlockId>) -> Option<u32> {
    let after_hit = state.hit_tokens / index.shape.block_size;
    let of_tables = index.shape.groups.iter().zip(&state.tables).filter_map(|(group, table)| {
        let at = table.blocks.iter().position(|block| bad.contains(block))? as u32;
        Some(match group.table_kind() {
            TableKind::Prefix | TableKind::Window => at,
            // There is no telling since when these have been bad.
            TableKind::Recurrent => after_hit,
            TableKind::Encoder => 0,
        })
    });
    let checkpoints = state.checkpoints.iter().filter(|taken| bad.contains(&taken.block));
    of_tables.chain(checkpoints.map(|_| after_hit)).min()
}

/// Stops a sequence until it is truncated to `valid_tokens` or fewer.
fn limit(state: &mut SequenceState, valid_tokens: u32) {
    let before = if state.is_invalid { state.valid_tokens } else { state.committed };
    (state.is_invalid, state.valid_tokens) = (true, valid_tokens.min(before));
    (state.writable, state.has_fast_commit) = (0, false);
}
