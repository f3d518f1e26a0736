//! Branching a sequence.

use super::{KvManager, admit::SPARE_TABLE_BLOCKS, reserve::blocks_to_continue};
use crate::{
    KvError, Retention, Sequence,
    group::TableKind,
    sequence::{EncoderStage, Phase},
};

impl KvManager {
    /// Makes a second sequence with the same committed tokens, for parallel sampling or beam search.
    ///
    /// It takes no blocks. The two share them all, and the first to write to a shared one gets a
    /// copy. The sequence must have no step under way.
    ///
    /// An [append-only](crate::KvManagerBuilder::append_only) table cannot switch to a copy, so there
    /// the new sequence takes its copies now, and there may be too few blocks.
    pub fn fork(&mut self, sequence: &Sequence) -> Result<Sequence, KvError> {
        let fork = self.share(sequence)?;
        let ([parent, child], index) = (self.sequences.pair(sequence, &fork), &mut self.index);
        if !parent.is_append_only {
            return Ok(fork);
        }
        let continued =
            Vec::from_iter((0..child.tables.len()).flat_map(|group| {
                blocks_to_continue(child, index, group).map(move |at| (group, at))
            }));
        let (needed_blocks, available_blocks) = (continued.len(), index.num_available());
        if needed_blocks > available_blocks {
            child.phase = Phase::Waiting;
            self.close(fork, Retention::new());
            return Err(KvError::OutOfBlocks { needed_blocks, available_blocks });
        }
        index.make_free(needed_blocks);
        for (group, at) in continued {
            let block = &mut child.tables[group].blocks[at];
            *block = index.blocks.copy_on_write(*block);
        }
        Ok(fork)
    }

    /// Makes a second sequence that shares every block.
    pub(crate) fn share(&mut self, sequence: &Sequence) -> Result<Sequence, KvError> {
        let state = self.sequences.get(sequence)?;
        state.check_loaded()?;
        state.check_valid()?;
        let reserved_slots = state.num_uncommitted();
        if reserved_slots > 0 {
            return Err(KvError::Uncommitted { reserved_slots });
        }
        let (fork, index) = (self.sequences.insert(), &mut self.index);
        let [parent, child] = self.sequences.pair(sequence, &fork);

        // The parent must look again at whether it may write.
        parent.writable = 0;
        child.rest_at(parent.committed);
        child.tail.extend_from_slice(&parent.tail);
        child.keys.clone_from(&parent.keys);
        if child.keys.is_private() {
            child.keys.make_private(index.tree[parent.last].end, index.next_tick());
        }
        // The prompt is counted once, by the parent.
        child.phase = if parent.phase == Phase::Waiting { Phase::Waiting } else { Phase::Decode };
        (child.usage, child.copies_before) = (parent.usage, parent.copies_before);
        (child.hit_tokens, child.matched_blocks) = (parent.hit_tokens, parent.matched_blocks);
        (child.is_resumed, child.divergence_tokens) = (parent.is_resumed, parent.divergence_tokens);
        child.usage.divergence = None;
        (child.last, child.cow_source) = (parent.last, parent.cow_source);
        index.hold(child.last);
        child.cow_source.inspect(|&cow_source| index.hold(cow_source));

        child.duplicates.clone_from(&parent.duplicates);
        child.duplicates.iter().for_each(|&(block, _)| index.blocks.share(block));
        if parent.encoder_stage == EncoderStage::Written {
            child.encoder_stage = EncoderStage::Written;
        }

        let indexed = index.tree[parent.last].end as usize;
        let used = parent.committed.div_ceil(index.shape.block_size) as usize;
        for ((group, from), to) in
            index.shape.groups.iter().zip(&parent.tables).zip(&mut child.tables)
        {
            let (first_counted, len) = match group.table_kind() {
                TableKind::Prefix => (indexed, used),
                TableKind::Window => (0, used),
                TableKind::Recurrent => (0, used.min(1)),
                TableKind::Encoder if child.encoder_stage == EncoderStage::Written => {
                    (0, from.blocks.len())
                }
                TableKind::Encoder => (0, 0),
            };
            to.first = from.first;
            let spare = if group.table_kind().is_by_position() { SPARE_TABLE_BLOCKS } else { 0 };
            to.blocks.reserve(len + spare);
            to.blocks.extend_from_slice(&from.blocks[..len]);
            let counted = to.blocks[first_counted..].iter().filter(|block| !block.is_null());
            counted.for_each(|&block| index.blocks.share(block));
        }
        Ok(fork)
    }
}
