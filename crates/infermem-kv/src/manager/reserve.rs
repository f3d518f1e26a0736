//! Giving a sequence room for its next step.

use super::KvManager;
use crate::{
    BlockId, Group, KvError, MAX_SEQUENCE_TOKENS, Sequence,
    index::Index,
    sequence::{Checkpoint, CopyFence, State, Table},
};

/// What a step needs, for [`KvManager::reserve_with`].
///
/// ```
/// # use infermem_kv::{KvManager, Prompt, Slots};
/// # let mut kv = KvManager::new(8, 4)?;
/// # let seq = kv.admit(Prompt::new(&[7]))?;
/// kv.reserve_with(&seq, Slots::new(1).drafts(3))?;
/// // The model runs all four tokens, and agrees with the first draft only.
/// kv.commit(&seq, &[7, 8])?;
/// kv.rollback(&seq)?;
/// assert_eq!(kv.num_reserved(&seq)?, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Slots {
    certain: usize,
    drafts: usize,
    lookahead: usize,
}

impl Slots {
    /// Slots for this many tokens.
    pub fn new(num_slots: usize) -> Self {
        Self { certain: num_slots, drafts: 0, lookahead: 0 }
    }

    /// Further slots in the same step, for tokens that may be rolled back.
    ///
    /// A recurrent group gets one more state for each, listed after its own. The kernel leaves the
    /// state before the drafts in the first block, and the state after each draft in the next.
    pub fn drafts(self, drafts: usize) -> Self {
        Self { drafts, ..self }
    }

    /// Blocks for this many tokens after the step, without slots in it: for a draft model that
    /// writes ahead, or to secure a whole prompt before its first chunk.
    pub fn lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }
}

impl KvManager {
    /// Adds `num_slots` slots to the sequence's next step, evicting idle blocks if need be. It gets
    /// all of them or none.
    ///
    /// The tokens need not be known, and earlier steps need not be committed, so an engine can
    /// schedule one step while the last still runs.
    #[inline]
    pub fn reserve(&mut self, sequence: &Sequence, num_slots: usize) -> Result<(), KvError> {
        let state = self.sequences.get_mut(sequence)?;
        if num_slots <= state.writable.saturating_sub(state.reserved) as usize {
            state.reserved += num_slots as u32;
            return Ok(());
        }
        self.reserve_with(sequence, Slots::new(num_slots))
    }

    /// As [`reserve`](Self::reserve), for speculative decoding.
    pub fn reserve_with(&mut self, sequence: &Sequence, slots: Slots) -> Result<(), KvError> {
        let is_alone = self.sequences.len() == 1 && self.transfers.len() == 0;
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        state.check_loaded()?;
        let num_slots = slots.certain.saturating_add(slots.drafts);
        let num_tokens =
            num_slots.saturating_add(slots.lookahead).saturating_add(state.reserved as usize);
        if num_tokens > MAX_SEQUENCE_TOKENS {
            return Err(KvError::TooLong { num_tokens });
        }
        if num_tokens == state.reserved as usize {
            return Ok(());
        }
        if state.num_drafts > 0 {
            // Which state the next step starts from is not known yet.
            return Err(KvError::Uncommitted { reserved_slots: state.num_uncommitted() });
        }
        let end = (num_tokens as u32).div_ceil(index.shape.block_size);
        let needed_blocks = count_new_blocks(state, index, end, slots.drafts);
        if needed_blocks > index.num_available() {
            return Err(refusal(state, index, is_alone, end, slots.drafts, needed_blocks));
        }

        // A checkpoint is a luxury: it is skipped rather than refuse the step.
        let with_checkpoint = needed_blocks + index.shape.num_recurrent;
        let checkpoint = num_slots > 0
            && is_at_checkpoint(state, index)
            && with_checkpoint <= index.num_available();
        index.make_free(if checkpoint { with_checkpoint } else { needed_blocks });
        let waits_for_copies = take_blocks(state, index, end, slots.drafts, checkpoint);
        if waits_for_copies
            && state.copies_before.is_none_or(|fence| fence.round != self.copy_round)
        {
            state.copies_before =
                Some(CopyFence { num_tokens: state.reserved, round: self.copy_round });
            state.is_plain = false;
        }

        state.reserved += num_slots as u32;
        if index.shape.num_recurrent > 0 {
            state.num_drafts = slots.drafts as u32;
        } else {
            let room = state.tables[0].blocks.len() * index.shape.block_size as usize;
            state.writable = room.min(MAX_SEQUENCE_TOKENS) as u32;
        }
        Ok(())
    }

    /// For a model with recurrent groups, the next length at which a step should end so that a
    /// checkpoint is taken there.
    ///
    /// Besides the groups' intervals, these are where the prompt parts from an earlier one and
    /// where its last block starts: the places where later prompts tend to stop matching.
    pub fn next_checkpoint(&self, sequence: &Sequence) -> Result<Option<usize>, KvError> {
        let state = self.sequences.get(sequence)?;
        Ok(checkpoint_from(state, &self.index, state.reserved + 1).map(|length| length as usize))
    }
}

/// The first length from `num_tokens` on that deserves a checkpoint.
fn checkpoint_from(state: &State, index: &Index, num_tokens: u32) -> Option<u32> {
    if index.shape.num_recurrent == 0 || !index.tree.is_searchable() {
        return None;
    }
    let block_size = index.shape.block_size;
    let regular =
        index.shape.checkpoint_intervals().map(|interval| num_tokens.next_multiple_of(interval));
    let landmarks = state.landmarks(block_size).map(|position| position * block_size);
    regular.chain(landmarks).filter(|&length| length >= num_tokens).min()
}

/// Whether the step being reserved starts where a checkpoint belongs, from a state of its own.
#[inline]
fn is_at_checkpoint(state: &State, index: &Index) -> bool {
    let is_own = |(group, table): (&Group, &Table)| {
        !group.is_recurrent() || table.blocks.first().is_some_and(|&b| index.blocks.is_writable(b))
    };
    index.shape.num_recurrent > 0
        && state.reserved > 0
        && state.reserved == state.prepared
        && checkpoint_from(state, index, state.reserved) == Some(state.reserved)
        && index.shape.groups.iter().zip(&state.tables).all(is_own)
}

/// Where in its table is the block, with contents that others may share, that a step writes to.
#[inline]
fn block_to_continue(state: &State, group: Group, table: &Table, block_size: u32) -> Option<usize> {
    if group.is_recurrent() {
        (!table.blocks.is_empty()).then_some(0)
    } else {
        (state.writable == 0 && !state.tail.is_empty())
            .then(|| (state.committed / block_size) as usize)
    }
}

#[inline]
fn wanted_len(group: Group, end: u32, num_drafts: usize) -> usize {
    if group.is_recurrent() { 1 + num_drafts } else { end as usize }
}

#[inline]
fn count_new_blocks(state: &State, index: &Index, end: u32, num_drafts: usize) -> usize {
    let of_group = |(&group, table): (&Group, &Table)| {
        let continued = block_to_continue(state, group, table, index.shape.block_size);
        let is_shared = continued.is_some_and(|at| !index.blocks.is_writable(table.blocks[at]));
        wanted_len(group, end, num_drafts).saturating_sub(table.blocks.len())
            + usize::from(is_shared)
    };
    index.shape.groups.iter().zip(&state.tables).map(of_group).sum()
}

/// Takes the blocks just counted and made free, and tells whether the step depends on a copy.
#[inline]
fn take_blocks(
    state: &mut State,
    index: &mut Index,
    end: u32,
    num_drafts: usize,
    checkpoint: bool,
) -> bool {
    // A recurrent step always counts as waiting, so that `truncate` can tell one that was never
    // handed out, and has left the state as it was.
    let (blocks, mut waits_for_copies) = (&mut index.blocks, index.shape.num_recurrent > 0);
    for (group_index, &group) in index.shape.groups.iter().enumerate() {
        let continued =
            block_to_continue(state, group, &state.tables[group_index], index.shape.block_size);
        let table = &mut state.tables[group_index].blocks;
        if let Some(at) = continued {
            let block: &mut BlockId = &mut table[at];
            if !blocks.is_writable(*block) {
                *block = blocks.copy_on_write(*block);
            } else if checkpoint && group.is_recurrent() {
                let block = blocks.duplicate(*block);
                state.checkpoints.push(Checkpoint {
                    num_tokens: state.reserved,
                    group: group_index,
                    block,
                });
            }
            waits_for_copies |= blocks.copies.involves(*block);
        }
        blocks.free.pop_into(wanted_len(group, end, num_drafts).saturating_sub(table.len()), table);
    }
    waits_for_copies
}

/// Says why a reservation up to `end` blocks does not fit.
#[cold]
fn refusal(
    state: &State,
    index: &Index,
    is_alone: bool,
    end: u32,
    num_drafts: usize,
    needed_blocks: usize,
) -> KvError {
    let (shape, available_blocks) = (&index.shape, index.num_available());
    let num_blocks = shape.num_blocks as usize;
    if let Err(never_fits) = shape.check_fits(end) {
        return never_fits;
    }
    let at_once = if is_alone && state.num_uncommitted() == 0 {
        num_blocks - available_blocks + needed_blocks
    } else {
        // Steps under way will move the windows on before this one has to fit.
        shape.footprint(state.reserved / shape.block_size, end) + shape.num_recurrent * num_drafts
    };
    if at_once > num_blocks {
        KvError::StepTooLarge { needed_blocks: at_once, num_blocks }
    } else {
        KvError::OutOfBlocks { needed_blocks, available_blocks }
    }
}
