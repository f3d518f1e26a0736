//! Making written tokens visible.

use super::KvManager;
use crate::{
    BlockId, Group, KvError, Sequence, Stats,
    blocks::Worth,
    index::Index,
    sequence::{Phase, State},
};

impl KvManager {
    /// Records that the K and V of `token_ids` have been written to the sequence's next reserved
    /// slots. Only now can other requests reuse them.
    ///
    /// If another sequence has committed the same block meanwhile, this one switches to that
    /// block, and its own is freed once no reserved step can still read it.
    #[inline]
    pub fn commit(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        let state = self.sequences.get_mut(sequence)?;
        if let [token] = *token_ids
            && state.is_plain
            && state.committed < state.reserved
            && state.tail.len() + 1 < self.index.shape.block_size as usize
        {
            state.tail.push(token);
            state.committed += 1;
            state.prepared = state.prepared.max(state.committed);
            return Ok(());
        }
        self.commit_in_full(sequence, token_ids)
    }

    fn commit_in_full(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        let (num_tokens, reserved_slots) = (token_ids.len(), state.num_uncommitted());
        if num_tokens > reserved_slots {
            return Err(KvError::NotReserved { num_tokens, reserved_slots });
        }
        if num_tokens == 0 {
            return Ok(());
        }
        let committed = state.committed + num_tokens as u32;
        let fence = state.copies_before.filter(|fence| fence.round == self.copy_round);
        if fence.is_some_and(|fence| committed > fence.num_tokens) {
            return Err(KvError::CopiesNotTaken);
        }

        state.copies_before = fence;
        if state.phase == Phase::Waiting {
            index.start(state.last, &mut state.visit);
            state.phase = Phase::Prefill;
        }
        if let Some(lender) = state.lender.take() {
            index.unhold(lender);
        }
        (state.committed, state.prepared) = (committed, state.prepared.max(committed));
        append_tokens(state, index, token_ids);

        if index.shape.is_hybrid() {
            move_windows(state, index);
            store_checkpoints(state, index);
            if state.num_uncommitted() == 0 {
                settle_drafts(state, index);
            }
        }
        for (block, _) in state.retired.extract_if(.., |(_, until)| *until <= committed) {
            index.blocks.release(block);
        }
        if committed >= state.visit.prompt_tokens {
            count_prompt(state, index.shape.block_size, &mut self.stats);
        }
        state.is_plain = state.phase == Phase::Decode
            && fence.is_none()
            && state.retired.is_empty()
            && index.shape.num_recurrent == 0;
        Ok(())
    }
}

/// Adds tokens to the tail, and moves every block that they complete into the index.
pub(crate) fn append_tokens(state: &mut State, index: &mut Index, mut tokens: &[u32]) {
    let block_size = index.shape.block_size as usize;
    if !state.tail.is_empty() {
        let (completing, rest) = tokens.split_at(tokens.len().min(block_size - state.tail.len()));
        state.tail.extend_from_slice(completing);
        if state.tail.len() < block_size {
            return;
        }
        let mut tail = std::mem::take(&mut state.tail);
        index_run(state, index, &tail);
        tail.clear();
        (state.tail, tokens) = (tail, rest);
    }
    while tokens.len() >= block_size {
        tokens = &tokens[index_run(state, index, tokens) * block_size..];
    }
    state.tail.extend_from_slice(tokens);
}

/// Indexes up to one run of the whole blocks in `tokens`, and tells how many blocks that was.
fn index_run(state: &mut State, index: &mut Index, tokens: &[u32]) -> usize {
    let start = index.tree[state.last].end;
    let inserted = index.insert(state.last, tokens, &state.keys, &mut state.visit);
    let (node, end) = (inserted.node, index.tree[inserted.node].end);
    state.last = node;
    let skipped = (start - index.tree[node].start) as usize;

    for (group_index, table) in state.tables.iter_mut().enumerate() {
        let group = index.shape.groups[group_index];
        if inserted.is_new {
            let listed = &mut index.tree.blocks_mut(node, group_index)[skipped..];
            if group == Group::Full {
                let own = &table.blocks[start as usize..end as usize];
                listed.copy_from_slice(own);
                index.outbox.listed(node, group_index, start, own);
                continue;
            }
            listed.fill(BlockId::NULL);
        }
        if group.is_recurrent() {
            continue;
        }
        // After a load, the window may start beyond the end of the index.
        for position in start.max(table.first)..end {
            let own = &mut table.blocks[position as usize];
            let listed = index.tree.block_at(node, group_index, position);
            if listed.is_null() {
                index.fill(node, group_index, position, *own, Worth::Spare);
                continue;
            }
            if group != Group::Full {
                index.blocks.share(listed);
            }
            let duplicate = std::mem::replace(own, listed);
            if state.reserved > state.committed {
                state.retired.push((duplicate, state.reserved));
            } else {
                index.blocks.release(duplicate);
            }
        }
    }
    (end - start) as usize
}

/// Gives back the blocks behind each window.
///
/// The window is taken from the last block boundary, not the last token, so that what the sequence
/// holds is always enough for a hit on all its whole blocks.
fn move_windows(state: &mut State, index: &mut Index) {
    let shape = &index.shape;
    let (end, landmarks) = (index.tree[state.last].end, state.landmarks(shape.block_size));
    for (group_index, group) in shape.partial_groups().filter(|(_, group)| !group.is_recurrent()) {
        let table = &mut state.tables[group_index];
        let first = shape.first_needed(group, end);
        for position in std::mem::replace(&mut table.first, first)..first {
            let block = std::mem::replace(&mut table.blocks[position as usize], BlockId::NULL);
            if landmarks
                .iter()
                .any(|&at| at > 0 && (shape.first_needed(group, at)..=at).contains(&position))
            {
                index.blocks.idle.keep(block);
            }
            index.blocks.release(block);
        }
    }
}

/// Indexes the checkpoints whose copies have run, which they have if a later token is committed.
fn store_checkpoints(state: &mut State, index: &mut Index) {
    for taken in state.checkpoints.extract_if(.., |taken| taken.num_tokens < state.committed) {
        let end = taken.num_tokens / index.shape.block_size;
        index.add_checkpoint(state.last, taken.group, end, taken.block);
    }
}

/// Keeps, of each recurrent group's states, the one after the last committed token.
pub(super) fn settle_drafts(state: &mut State, index: &mut Index) {
    let num_drafts = std::mem::take(&mut state.num_drafts) as usize;
    if num_drafts == 0 {
        return;
    }
    let accepted = num_drafts.saturating_sub(state.num_uncommitted());
    for (group, table) in index.shape.groups.iter().zip(&mut state.tables) {
        if group.is_recurrent() {
            table.blocks.swap(0, accepted);
            table.blocks.drain(1..).for_each(|block| index.blocks.release(block));
        }
    }
}

/// Adds the committed part of a started prompt to the statistics, once.
pub(super) fn count_prompt(state: &mut State, block_size: u32, stats: &mut Stats) {
    if state.phase != Phase::Prefill {
        return;
    }
    state.phase = Phase::Decode;
    if state.is_resumed {
        return;
    }
    let total = state.visit.prompt_tokens.min(state.committed);
    let servable = (state.visit.prompt_tokens - 1) / block_size * block_size;
    let servable = servable.min(total);

    let hit = state.hit_tokens.min(total);
    let evicted = (state.visit.recalled_blocks * block_size).min(servable.saturating_sub(hit));
    let indexed = (state.matched_blocks * block_size).min(servable - evicted);
    let outside_window = indexed.saturating_sub(hit);
    let explained = hit + evicted + outside_window;
    let unaligned = if explained >= servable.max(1) { total - explained } else { 0 };

    stats.prompt_tokens += u64::from(total);
    stats.hit_tokens += u64::from(hit);
    stats.evicted_tokens += u64::from(evicted);
    stats.outside_window_tokens += u64::from(outside_window);
    stats.unaligned_tokens += u64::from(unaligned);
    stats.cold_tokens += u64::from(total - explained - unaligned);
}
