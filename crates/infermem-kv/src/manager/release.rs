//! Ending a sequence.

use super::{KvManager, commit, encoder};
use crate::{
    Foreign, Retention, Sequence,
    blocks::HitChance,
    group::TableKind,
    index::Index,
    sequence::{Phase, SequenceState},
};

impl KvManager {
    /// Ends a sequence. Its whole committed blocks stay cached, and the rest are freed.
    ///
    /// This also aborts or preempts one. Slots that a running step still writes may be handed out
    /// again at once, so later steps must run after it, as they do on one stream.
    pub fn release(&mut self, sequence: Sequence) -> Result<(), Foreign<Sequence>> {
        self.release_with(sequence, Retention::new())
    }

    /// As [`release`](Self::release), with what the engine knows of the sequence's future. That
    /// has no effect if the sequence never committed a token.
    pub fn release_with(
        &mut self,
        sequence: Sequence,
        retention: Retention,
    ) -> Result<(), Foreign<Sequence>> {
        if self.sequences.get(&sequence).is_err() {
            return Err(Foreign(sequence));
        }
        self.close(sequence, retention);
        Ok(())
    }

    /// Releases the sequences whose handles were dropped.
    #[inline]
    pub(super) fn release_dropped(&mut self) {
        if self.sequences.has_dropped() {
            for id in self.sequences.take_dropped() {
                let sequence = id.handle();
                let is_pin = self.sequences.states[sequence.slot as usize].is_pin;
                tracing::debug!(is_pin, "released a sequence whose handle was dropped");
                self.stats.dropped_sequences += u64::from(!is_pin);
                self.close(sequence, Retention::new());
            }
        }
    }

    pub(crate) fn close(&mut self, sequence: Sequence, retention: Retention) {
        let unwritten = self.take_unwritten(sequence.slot);
        let (state, index) = (&mut self.sequences.states[sequence.slot as usize], &mut self.index);
        self.num_pin_sequences -= usize::from(state.is_pin);
        commit::count_prompt(sequence.slot, state, index.shape.block_size, &mut self.stats);
        let caches = state.phase != Phase::Waiting && index.tree.is_searchable();
        if index.shape.is_hybrid() {
            if caches && !state.is_invalid {
                keep_for_next_turn(state, index);
            }
            drop_recurrent_states(state, index);
            let may_stay = retention.time_to_live.is_none() && !retention.will_not_return;
            encoder::drop_blocks(state, index, may_stay || !caches);
        }
        drop_blocks_from(state, index, 0);
        if let Some(cow_source) = state.cow_source.take() {
            index.unhold(cow_source);
        }
        if caches {
            index.record_release(
                index.last_valid(state.last),
                &state.usage,
                state.committed,
                retention,
            );
        }
        index.unhold(state.last);
        self.sequences.remove(sequence);
        self.invalidate_unwritten(unwritten);
    }
}

/// Saves what the next turn of a conversation needs: the last window, and the final state if it
/// is that of the indexed blocks.
fn keep_for_next_turn(state: &mut SequenceState, index: &mut Index) {
    let end = index.tree[state.last].end;
    let at_boundary = end > 0 && state.tail.is_empty() && state.num_uncommitted() == 0;
    for (group_index, table) in state.tables.iter_mut().enumerate() {
        match index.shape.groups[group_index].table_kind() {
            TableKind::Prefix | TableKind::Encoder => {}
            TableKind::Window => {
                let window = &table.blocks[table.first as usize..end as usize];
                window.iter().for_each(|&block| index.mark_likely(block));
            }
            TableKind::Recurrent => {
                let blocks = &index.blocks;
                let is_final =
                    |&block: &_| !blocks.is_shared(block) && !blocks.copies.involves(block);
                if at_boundary && table.blocks.first().is_some_and(is_final) {
                    let block = table.blocks.remove(0);
                    index.add_checkpoint(state.last, group_index, end, block, HitChance::Likely);
                }
            }
        }
    }
}

/// Gives back every recurrent state, and the checkpoints not yet indexed.
pub(crate) fn drop_recurrent_states(state: &mut SequenceState, index: &mut Index) {
    state.num_drafts = 0;
    state.checkpoints.drain(..).for_each(|taken| index.blocks.release(taken.block));
    for (group, _) in index.shape.groups_of_kind(TableKind::Recurrent) {
        state.tables[group].blocks.drain(..).for_each(|block| index.blocks.release(block));
    }
}

/// Gives back the sequence's blocks from `position` on, and those whose freeing was deferred.
pub(super) fn drop_blocks_from(state: &mut SequenceState, index: &mut Index, position: u32) {
    state.deferred_frees.drain(..).for_each(|(block, _)| index.blocks.release(block));
    drop_duplicates_from(state, index, position);
    shorten_tables(state, index, position);
}

pub(super) fn drop_duplicates_from(state: &mut SequenceState, index: &mut Index, position: u32) {
    let duplicates = state.duplicates.extract_if(.., |(_, at)| *at >= position);
    duplicates.for_each(|(block, _)| index.blocks.release(block));
}

/// Ends the tables at `position`, and gives back the counted blocks beyond it, duplicates aside.
pub(super) fn shorten_tables(state: &mut SequenceState, index: &mut Index, position: u32) {
    let indexed = index.tree[state.last].end;
    for (&group, table) in index.shape.groups.iter().zip(&mut state.tables) {
        let (num_sinks, first_counted) = match group.table_kind() {
            TableKind::Prefix => (0, indexed),
            TableKind::Window => (index.shape.sink_blocks(group).min(table.first), table.first),
            TableKind::Recurrent | TableKind::Encoder => continue,
        };
        let sinks = &table.blocks[position.min(num_sinks) as usize..num_sinks as usize];
        let counted = sinks.iter().chain(&table.blocks[first_counted.max(position) as usize..]);
        counted.rev().for_each(|&block| index.blocks.release(block));
        table.blocks.truncate(position as usize);
        (table.first, table.num_clean) = (table.first.min(position), table.num_clean.min(position));
    }
}
