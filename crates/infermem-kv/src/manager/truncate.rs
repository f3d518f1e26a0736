//! Taking tokens back.

use super::{KvManager, admit, commit, release};
use crate::{
    Group, KvError, Sequence,
    index::Index,
    sequence::{CopyFence, State},
};

impl KvManager {
    /// Gives back the slots that were reserved but not committed, such as rejected drafts.
    ///
    /// A recurrent state can be rolled back only over [drafts](crate::Slots::drafts), or before the
    /// next [`prepare`](Self::prepare).
    pub fn rollback(&mut self, sequence: &Sequence) -> Result<(), KvError> {
        self.truncate(sequence, self.num_committed(sequence)?)
    }

    /// Shortens a sequence to `num_tokens` of its committed tokens, and drops its reserved slots.
    /// The blocks cut off are freed, unless another sequence has used them.
    ///
    /// With full attention any length will do. A window needs its earlier blocks to be still
    /// cached, and a recurrent state needs a checkpoint; failing that, the error gives the nearest
    /// length that works. After a cut before the end of a media span, the sequence's new blocks are
    /// its own.
    pub fn truncate(&mut self, sequence: &Sequence, num_tokens: usize) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        state.check_loaded()?;
        let possible = longest_possible(
            state,
            index,
            self.copy_round,
            num_tokens.min(state.committed as usize) as u32,
        );
        if possible as usize != num_tokens {
            return Err(KvError::CannotTruncate { num_tokens, possible_tokens: possible as usize });
        }

        let block_size = index.shape.block_size;
        let (end, in_tail) = (possible / block_size, (possible % block_size) as usize);
        let keeps_states = has_state_after(state, index, self.copy_round, possible);
        if possible < state.committed {
            commit::count_prompt(state, block_size, &mut self.stats);
            state.hit_tokens = state.hit_tokens.min(possible);
            state.matched_blocks = state.matched_blocks.min(end);
            state.visit.known_blocks = state.visit.known_blocks.min(end);
            // What is computed in the place of the media may or may not be the same.
            if state.keys.has_media_after(possible as usize) {
                state.keys.make_private(end, index.next_tick());
            }
        }
        if keeps_states {
            commit::settle_drafts(state, index);
        } else {
            release::drop_recurrent_states(state, index);
        }
        release::drop_blocks_from(state, index, possible.div_ceil(block_size));
        if end < index.tree[state.last].end || !keeps_states {
            move_back(state, index, end, in_tail);
        } else if in_tail == 0
            && let Some(lender) = state.lender.take()
        {
            index.unhold(lender);
        }
        state.tail.truncate(in_tail);
        state.rest_at(possible);
        if let Some(fence) = &mut state.copies_before {
            fence.num_tokens = fence.num_tokens.min(possible);
        }
        Ok(())
    }
}

/// Whether the sequence's own recurrent states, if it has any, include that after `num_tokens`.
fn has_state_after(state: &State, index: &Index, copy_round: u64, num_tokens: u32) -> bool {
    let is_untouched =
        |fence: CopyFence| fence.round == copy_round && fence.num_tokens == state.committed;
    let is_saved = state.num_uncommitted() <= state.num_drafts as usize;
    index.shape.num_recurrent == 0
        || num_tokens == state.committed
            && (is_saved || state.copies_before.is_some_and(is_untouched))
}

/// The greatest length up to `num_tokens` that the sequence can continue from.
fn longest_possible(state: &State, index: &Index, copy_round: u64, num_tokens: u32) -> u32 {
    let block_size = index.shape.block_size;
    let end = num_tokens / block_size;
    let has_state = has_state_after(state, index, copy_round, num_tokens);
    if has_state && end == index.tree[state.last].end {
        return num_tokens;
    }
    let servable = index.longest_servable(state.last, end);
    let has_partial_block = || {
        let node = index.tree.ancestor_reaching(state.last, end + 1);
        index
            .shape
            .partial_groups()
            .all(|(group, _)| !index.tree.block_at(node, group, end).is_null())
    };
    if has_state && servable == end && has_partial_block() {
        num_tokens
    } else {
        servable * block_size
    }
}

/// Moves the sequence's end back to `end` blocks and `in_tail` tokens of its indexed path.
fn move_back(state: &mut State, index: &mut Index, end: u32, in_tail: usize) {
    let (old_last, old_lender) = (state.last, state.lender.take());
    // The block that is cut through stays as it is in the index. The sequence borrows it, and so
    // copies it before writing.
    state.lender = (in_tail > 0).then(|| index.hold_prefix(old_last, end + 1));
    state.last = index.hold_prefix(old_last, end);
    if let Some(lender) = state.lender {
        let lender_tokens = index.tree.tokens(lender);
        state.tail.clear();
        state.tail.extend_from_slice(&lender_tokens[..in_tail]);
        for (group, table) in index.shape.groups.iter().zip(&state.tables) {
            if *group == Group::Full {
                index.blocks.share(table.blocks[end as usize]);
            }
        }
    }
    admit::load_tables(state, index, state.lender.unwrap_or(state.last), end);
    for held in old_lender.into_iter().chain([old_last]) {
        index.unhold(held);
    }
}
