//! Taking tokens back.

use super::{KvManager, admit, commit, encoder, release, reserve::blocks_to_continue};
use crate::{
    KvError, Sequence,
    group::TableKind,
    index::Index,
    sequence::{CopyFence, EncoderStage, SequenceState},
};

impl KvManager {
    /// Gives back the slots that were reserved but not committed, such as rejected drafts.
    ///
    /// A recurrent state can be rolled back only over [drafts](crate::Slots::drafts), or before the
    /// next [`prepare`](Self::prepare).
    pub fn rollback(&mut self, sequence: &Sequence) -> Result<(), KvError> {
        self.truncate(sequence, self.num_committed(sequence)?)
    }

    /// Shortens a sequence to `num_tokens`, counting its committed tokens and then its reserved
    /// slots. What is left stays in the same blocks. Those cut off are freed, unless another
    /// sequence has used them.
    ///
    /// With full attention any length will do. A window needs its earlier blocks to be still
    /// cached, and a recurrent state needs a checkpoint; failing that, the error gives the nearest
    /// length that works. After a cut before the end of a media span, the sequence's new blocks are
    /// its own.
    pub fn truncate(&mut self, sequence: &Sequence, num_tokens: usize) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        state.check_loaded()?;
        let possible = longest_possible(state, index, self.copy_round, num_tokens);
        if possible as usize != num_tokens {
            return Err(KvError::CannotTruncate { num_tokens, possible_tokens: possible as usize });
        }
        if possible > state.committed {
            drop_slots(state, index, possible);
            if state.num_known() <= state.prepared {
                index.unwritten.retain(|&slot| slot != sequence.slot);
            }
            return Ok(());
        }

        let keeps_states = has_state_after(state, index, self.copy_round, possible);
        let is_cut = indexed_after(state, index, possible) < index.tree[state.last].end;
        if state.is_append_only && (is_cut || !keeps_states || state.is_invalid) {
            return Err(KvError::AppendOnly { num_tokens });
        }
        // An append-only table would keep the leased block after the cut, and later write to it as
        // if it were new.
        if state.is_append_only && possible < state.committed && is_leased(state, index) {
            return Err(KvError::Leased);
        }
        if is_cut && index.unwritten.iter().any(|&slot| slot != sequence.slot) {
            return Err(KvError::Unwritten);
        }
        let unwritten = self.take_unwritten(sequence.slot);
        let (state, index) = (&mut self.sequences.states[sequence.slot as usize], &mut self.index);
        if possible < state.committed {
            commit::count_prompt(sequence.slot, state, index.shape.block_size, &mut self.stats);
        }
        drop_tokens(state, index, possible, keeps_states);
        self.invalidate_unwritten(unwritten);
        Ok(())
    }
}

/// Whether a lease shares a block that an append-only sequence would write to next.
fn is_leased(state: &SequenceState, index: &Index) -> bool {
    state.tables.iter().enumerate().any(|(group, table)| {
        let continued = &table.blocks[blocks_to_continue(state, index, group)];
        continued.iter().any(|&block| !index.blocks.is_writable(block))
    })
}

/// How many blocks stay indexed when the sequence is cut to `num_tokens`.
fn indexed_after(state: &SequenceState, index: &Index, num_tokens: u32) -> u32 {
    let indexed = index.tree[state.last].end;
    // With nothing cut, a hit stays whole although the draft depth's tokens are not committed yet.
    if num_tokens == state.num_known() {
        indexed
    } else {
        index.shape.final_blocks(num_tokens).min(indexed)
    }
}

/// Whether the sequence's own recurrent states, if it has any, can be those after `num_tokens`.
fn has_state_after(state: &SequenceState, index: &Index, copy_round: u64, num_tokens: u32) -> bool {
    let is_untouched =
        |fence: CopyFence| fence.round == copy_round && fence.num_tokens <= num_tokens;
    let is_saved = state.reserved - num_tokens <= state.num_drafts;
    index.shape.num_recurrent == 0
        || num_tokens >= state.committed
            && !state.is_invalid
            && (is_saved || state.copies_before.is_some_and(is_untouched))
}

/// The greatest length up to `num_tokens` that the sequence can continue from.
fn longest_possible(
    state: &SequenceState,
    index: &Index,
    copy_round: u64,
    num_tokens: usize,
) -> u32 {
    let most = if state.is_invalid { state.valid_tokens } else { state.reserved };
    let num_tokens = num_tokens.min(most as usize) as u32;
    if num_tokens > state.committed.max(state.num_known().saturating_sub(1))
        && has_state_after(state, index, copy_round, num_tokens)
    {
        return num_tokens;
    }

    let (shape, num_tokens) = (&index.shape, num_tokens.min(state.committed));
    let (whole, indexed) = (num_tokens / shape.block_size, index.tree[state.last].end);
    let has_state = has_state_after(state, index, copy_round, num_tokens);
    let windows = || shape.groups_of_kind(TableKind::Window);
    if has_state
        && windows().all(|(at, group)| state.tables[at].first <= shape.first_needed(group, whole))
    {
        return num_tokens;
    }
    let servable = index.longest_servable(state.last, whole.min(indexed));
    let has_partial_block = || {
        let node = index.tree.ancestor_reaching(state.last, whole + 1);
        whole >= indexed || windows().all(|(at, _)| !index.tree.block_at(node, at, whole).is_null())
    };
    if has_state && servable == whole.min(indexed) && has_partial_block() {
        num_tokens
    } else {
        servable * shape.block_size
    }
}

/// Ends the reserved slots at `num_tokens`, which is past the committed tokens.
fn drop_slots(state: &mut SequenceState, index: &mut Index, num_tokens: u32) {
    let num_drafts = state.num_drafts.saturating_sub(state.reserved - num_tokens);
    (state.reserved, state.prepared) = (num_tokens, state.prepared.min(num_tokens));
    (state.num_drafts, state.rolling) = (num_drafts, None);
    drop_checkpoints_from(state, index, num_tokens);
    if state.is_append_only {
        return;
    }
    let end = num_tokens.div_ceil(index.shape.block_size);
    release::shorten_tables(state, index, end);
    state.writable = state.writable.min(end * index.shape.block_size);
    for (group, _) in index.shape.groups_of_kind(TableKind::Recurrent) {
        let unused = state.tables[group].blocks.drain(1 + num_drafts as usize..);
        unused.for_each(|block| index.blocks.release(block));
    }
}

/// Gives up the checkpoints that steps from `num_tokens` on were to take.
fn drop_checkpoints_from(state: &mut SequenceState, index: &mut Index, num_tokens: u32) {
    let dropped = state.checkpoints.extract_if(.., |taken| taken.num_tokens >= num_tokens);
    dropped.for_each(|taken| index.blocks.release(taken.block));
}

/// Leaves the sequence at rest after `num_tokens` of its committed tokens.
fn drop_tokens(state: &mut SequenceState, index: &mut Index, num_tokens: u32, keeps_states: bool) {
    let block_size = index.shape.block_size;
    let (end, indexed) = (indexed_after(state, index, num_tokens), index.tree[state.last].end);
    state.usage.known_blocks = state.usage.known_blocks.min(end);
    if num_tokens < state.committed || end < indexed {
        state.matched_blocks = state.matched_blocks.min(end);
    }
    if num_tokens < state.committed {
        state.hit_tokens = state.hit_tokens.min(num_tokens);
        // What is computed in the place of the media may or may not be the same.
        if state.keys.has_media_after(num_tokens as usize) {
            state.keys.make_private(end, index.next_tick());
        }
    }
    if std::mem::take(&mut state.is_invalid) && num_tokens == 0 {
        encoder::drop_blocks(state, index, true);
    } else if state.encoder_stage == EncoderStage::Prepared {
        state.encoder_stage = EncoderStage::Due;
    }
    if keeps_states {
        drop_checkpoints_from(state, index, num_tokens);
        commit::resolve_drafts(state, index);
    } else {
        release::drop_recurrent_states(state, index);
    }

    let used = num_tokens.div_ceil(block_size);
    if !state.is_append_only {
        release::drop_blocks_from(state, index, used);
    }
    if end < indexed {
        move_back(state, index, end, num_tokens);
    } else {
        state.tail.truncate((num_tokens - end * block_size) as usize);
        // An append-only table keeps its copy of the borrowed block, which may still be pending.
        if let Some(cow_source) = state.cow_source.take_if(|_| used == end && !state.is_append_only)
        {
            index.unhold(cow_source);
        }
        admit::hold_sparse_blocks(state, index, state.last, num_tokens / block_size);
    }
    state.rest_at(num_tokens);
    if let Some(fence) = &mut state.copies_before {
        fence.num_tokens = fence.num_tokens.min(num_tokens);
    }
}

/// Moves the sequence's end back to `num_tokens`, of which `end` blocks stay indexed.
fn move_back(state: &mut SequenceState, index: &mut Index, end: u32, num_tokens: u32) {
    let (block_size, old_last) = (index.shape.block_size, state.last);
    let (indexed, used) = (index.tree[old_last].end, num_tokens.div_ceil(block_size));
    let known =
        index.tree.tokens_from(index.tree.ancestor_reaching(old_last, used.min(indexed)), end);
    let in_tail = (num_tokens - end * block_size) as usize;
    let unindexed = Vec::from_iter(known.take(in_tail));
    state.tail.splice(..0, unindexed);
    state.tail.truncate(in_tail);

    // The blocks that are cut through stay as they are in the index. The sequence borrows them, and
    // so copies them before writing. If an earlier `cow_source` is still needed, it already covers
    // these blocks.
    let borrowed = end..used.min(indexed);
    let reach = index.hold_prefix(old_last, borrowed.end);
    state.last = index.hold_prefix(old_last, end);
    for (group, _) in index.shape.groups_of_kind(TableKind::Prefix) {
        let table = &state.tables[group].blocks;
        borrowed.clone().for_each(|position| index.blocks.share(table[position as usize]));
    }
    release::drop_duplicates_from(state, index, end);
    admit::hold_sparse_blocks(state, index, reach, num_tokens / block_size);

    let unneeded = if used > indexed && state.cow_source.is_some() {
        [Some(reach), None]
    } else if borrowed.is_empty() {
        [Some(reach), state.cow_source.take()]
    } else {
        [None, state.cow_source.replace(reach)]
    };
    unneeded.into_iter().flatten().chain([old_last]).for_each(|held| index.unhold(held));
}
