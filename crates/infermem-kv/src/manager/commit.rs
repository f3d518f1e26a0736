//! Making tokens visible, and giving back what their step no longer needs.
//!
//! `commit` does both once the step has run. `publish` does the first of them earlier.

use super::{KvManager, encoder, reserve};
use crate::{
    BlockId, KvError, Sequence, Stats,
    blocks::HitChance,
    group::TableKind,
    index::Index,
    sequence::{CopyFence, DivergencePoints, EncoderStage, Phase, SequenceState},
};

impl KvManager {
    /// Records that the K and V of `token_ids` have been written to the sequence's next reserved
    /// slots. Only now can other requests reuse them.
    ///
    /// If another sequence has committed the same block meanwhile, this one switches to that
    /// block, and its own is freed once no reserved step can still read it. With
    /// [`append_only`](crate::KvManagerBuilder::append_only) it keeps its own.
    #[inline]
    pub fn commit(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        let state = self.sequences.get_mut(sequence)?;
        if let [token] = *token_ids
            && state.has_fast_commit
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

    /// Lets other requests reuse `token_ids` before their step has run, as vLLM does when it
    /// schedules them. They are the sequence's next tokens that are neither committed nor published.
    ///
    /// Nothing is given back and no table changes until they are [committed](Self::commit), which
    /// they still must be. Put the sequence in the next batch, if its slots are not prepared yet:
    /// another request may read the blocks in that batch or a later one. If the sequence is released
    /// or rolled back instead, the blocks are [invalidated](Self::invalidate).
    pub fn publish(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        check_reserved(state, state.num_known(), token_ids.len(), self.copy_round)?;
        if token_ids.is_empty() {
            return Ok(());
        }
        start(state, index);
        (state.num_published, state.has_fast_commit) =
            (state.num_published + token_ids.len() as u32, false);
        append_tokens(state, index, token_ids);
        if state.num_known() > state.prepared && !index.unwritten.contains(&sequence.slot) {
            index.unwritten.push(sequence.slot);
        }
        Ok(())
    }

    fn commit_in_full(&mut self, sequence: &Sequence, token_ids: &[u32]) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        if let [token] = *token_ids
            && state.has_fast_commit
            && state.committed < state.reserved
            && state.tail.len() + 1 == index.tree.block_size()
            && index.shape.draft_depth == 0
            && !index.shape.is_hybrid()
        {
            complete_block(state, index, token);
            return Ok(());
        }
        let fence = check_reserved(state, state.committed, token_ids.len(), self.copy_round)?;
        if token_ids.is_empty() {
            return Ok(());
        }
        let (published, new) =
            token_ids.split_at(token_ids.len().min(state.num_published as usize));
        if !published.is_empty() {
            check_published(state, index, published)?;
        }

        let committed = state.committed + token_ids.len() as u32;
        state.copies_before = fence;
        start(state, index);
        (state.committed, state.prepared) = (committed, state.prepared.max(committed));
        state.num_published -= published.len() as u32;
        if state.num_known() <= state.prepared {
            index.unwritten.retain(|&slot| slot != sequence.slot);
        }
        append_tokens(state, index, new);

        if index.shape.is_hybrid() {
            let points = state.divergence_points(&index.shape);
            move_windows(state, index, &points);
            store_checkpoints(state, index, &points);
            if state.num_uncommitted() == 0 {
                resolve_drafts(state, index);
            }
            if state.encoder_stage != EncoderStage::Written {
                encoder::cache(state, index);
            }
            reserve::roll_lookahead(state, index);
        }
        for (block, _) in state.deferred_frees.extract_if(.., |(_, until)| *until <= committed) {
            index.blocks.release(block);
        }
        if committed >= state.usage.prompt_tokens {
            count_prompt(sequence.slot, state, index.shape.block_size, &mut self.stats);
        }
        state.has_fast_commit = state.phase == Phase::Decode
            && fence.is_none()
            && state.deferred_frees.is_empty()
            && state.num_published == 0
            && index.shape.num_recurrent == 0;
        Ok(())
    }
}

/// Commits the token that fills the last block, when there is nothing to do but index that.
#[inline]
fn complete_block(state: &mut SequenceState, index: &mut Index, token: u32) {
    state.committed += 1;
    state.prepared = state.prepared.max(state.committed);
    let mut tail = std::mem::take(&mut state.tail);
    tail.push(token);
    index_run(state, index, &tail);
    tail.clear();
    (state.tail, state.has_fast_commit) = (tail, state.deferred_frees.is_empty());
}

/// Fails unless `num_tokens` slots from `first` on are reserved, and their copies taken. Gives the
/// fence that later slots still wait at.
#[inline]
fn check_reserved(
    state: &SequenceState,
    first: u32,
    num_tokens: usize,
    copy_round: u64,
) -> Result<Option<CopyFence>, KvError> {
    state.check_valid()?;
    let reserved_slots = (state.reserved - first) as usize;
    if num_tokens > reserved_slots {
        return Err(KvError::NotReserved { num_tokens, reserved_slots });
    }
    let fence = state.copies_before.filter(|fence| fence.round == copy_round);
    if num_tokens > 0 && fence.is_some_and(|fence| first + num_tokens as u32 > fence.num_tokens) {
        return Err(KvError::CopiesNotTaken);
    }
    Ok(fence)
}

fn check_published(state: &SequenceState, index: &Index, token_ids: &[u32]) -> Result<(), KvError> {
    let position = (state.committed / index.shape.block_size).min(index.tree[state.last].end);
    let known = index.tree.tokens_from(state.last, position).chain(state.tail.iter().copied());
    let published = known.skip((state.committed - position * index.shape.block_size) as usize);
    match published.zip(token_ids).position(|(published, &token)| published != token) {
        Some(offset) => {
            Err(KvError::NotAsPublished { position: state.committed as usize + offset })
        }
        None => Ok(()),
    }
}

/// Notes that the sequence is about to add tokens.
#[inline]
fn start(state: &mut SequenceState, index: &mut Index) {
    if state.phase == Phase::Waiting {
        index.record_start(state.last, &mut state.usage);
        state.phase = Phase::Prefill;
    }
    if let Some(cow_source) = state.cow_source.take() {
        index.unhold(cow_source);
    }
}

/// Adds tokens to the tail, and moves every block that they make final into the index.
pub(crate) fn append_tokens(state: &mut SequenceState, index: &mut Index, tokens: &[u32]) {
    let (block_size, key_tokens) = (index.tree.block_size(), index.tree.key_tokens());
    let mut next = 0;
    while !state.tail.is_empty() {
        let end = tokens.len().min(next + key_tokens - state.tail.len());
        state.tail.extend_from_slice(&tokens[next..end]);
        if state.tail.len() < key_tokens {
            return;
        }
        let mut tail = std::mem::take(&mut state.tail);
        index_run(state, index, &tail);
        // The draft depth's tokens still belong to the next block. If they all came from `tokens`,
        // empty the tail and read them from there again.
        match end.checked_sub(key_tokens - block_size) {
            Some(first_left) => {
                tail.clear();
                next = first_left;
            }
            None => {
                tail.drain(..block_size);
                next = end;
            }
        }
        state.tail = tail;
    }
    while tokens.len() - next >= key_tokens {
        next += index_run(state, index, &tokens[next..]) * block_size;
    }
    state.tail.extend_from_slice(&tokens[next..]);
}

/// Indexes up to one run of the final blocks in `tokens`, and tells how many blocks that was.
fn index_run(state: &mut SequenceState, index: &mut Index, tokens: &[u32]) -> usize {
    let start = index.tree[state.last].end;
    let inserted = index.insert(state.last, tokens, &state.keys, &mut state.usage);
    let (node, end) = (inserted.node, index.tree[inserted.node].end);
    state.last = node;
    let skipped = (start - index.tree[node].start) as usize;

    for group_index in 0..state.tables.len() {
        let table_kind = index.shape.groups[group_index].table_kind();
        if inserted.is_new {
            let listed = &mut index.tree.blocks_mut(node, group_index)[skipped..];
            if table_kind == TableKind::Prefix {
                let own = &state.tables[group_index].blocks[start as usize..end as usize];
                listed.copy_from_slice(own);
                index.save_queues.listed(node, own);
                continue;
            }
            listed.fill(BlockId::NULL);
        }
        if table_kind.is_by_position() {
            (start..end).for_each(|position| index_block(state, index, group_index, position));
        }
    }
    (end - start) as usize
}

/// Lists one of the sequence's blocks in its last run, or deals with it as a duplicate.
fn index_block(state: &mut SequenceState, index: &mut Index, group_index: usize, position: u32) {
    let (group, own) =
        (index.shape.groups[group_index], state.tables[group_index].blocks[position as usize]);
    // After a load, the window may start beyond the end of the index.
    if own.is_null() {
        return;
    }
    let listed = index.tree.block_at(state.last, group_index, position);
    if listed.is_null() {
        let is_sink = position < index.shape.sink_blocks(group);
        let hit_chance = if is_sink { HitChance::Likely } else { HitChance::Unlikely };
        return index.fill(state.last, group_index, position, own, hit_chance);
    }
    // A load has taken this very block from the index, with a reference of its own.
    if own == listed {
        if group.keeps_every_block() {
            index.blocks.release(own);
        }
        return;
    }
    // No table may switch to a block that is not written yet, or away from one that is not.
    if state.is_append_only || state.num_published > 0 || !index.unwritten.is_empty() {
        if group.keeps_every_block() && !index.replace(state.last, group_index, position, own) {
            state.duplicates.push((own, position));
        }
        return;
    }
    if !group.keeps_every_block() {
        index.blocks.share(listed);
    }
    state.tables[group_index].blocks[position as usize] = listed;
    if state.reserved > state.committed {
        state.deferred_frees.push((own, state.reserved));
    } else {
        index.blocks.release(own);
    }
}

/// Gives back the blocks behind each window.
///
/// The window is taken from the last indexed block, not the last token, so that what the sequence
/// holds is always enough for a hit on all its indexed blocks.
fn move_windows(state: &mut SequenceState, index: &mut Index, points: &DivergencePoints) {
    let (shape, DivergencePoints { earlier_prompt, next_turn }) = (&index.shape, points);
    let end = index.tree[state.last].end.min(state.committed / shape.block_size);
    for (group_index, group) in shape.groups_of_kind(TableKind::Window) {
        let table = &mut state.tables[group_index];
        let first = shape.first_needed(group, end).max(table.first);
        let passed =
            std::mem::replace(&mut table.first, first).max(shape.sink_blocks(group))..first;
        let kept = [(*earlier_prompt, *earlier_prompt), (next_turn.start, next_turn.end)]
            .map(|(from, to)| shape.first_needed(group, from)..to + u32::from(to > 0));
        for position in passed {
            let block = std::mem::replace(&mut table.blocks[position as usize], BlockId::NULL);
            if kept.iter().any(|kept| kept.contains(&position)) {
                index.blocks.idle.mark_likely(block);
                if let Some(backlink) = index.blocks.idle.backlink(block) {
                    index.save_queues.became_likely(backlink.node, block);
                }
            }
            index.blocks.release(block);
        }
    }
}

/// Indexes the checkpoints whose copies have run, which they have if a later token is committed.
fn store_checkpoints(state: &mut SequenceState, index: &mut Index, points: &DivergencePoints) {
    let block_size = index.shape.block_size;
    let last = (state.committed - 1).min(index.tree[state.last].end * block_size);
    for taken in state.checkpoints.extract_if(.., |taken| taken.num_tokens <= last) {
        let end = taken.num_tokens / block_size;
        // A checkpoint just one block after the first one for the next turn would save too few
        // tokens for its memory.
        let first = points.next_turn.start;
        let is_likely =
            end == points.earlier_prompt || end == first || end > first + u32::from(first > 0);
        let hit_chance = if is_likely { HitChance::Likely } else { HitChance::Unlikely };
        index.add_checkpoint(state.last, taken.group, end, taken.block, hit_chance);
    }
}

/// Keeps, of each recurrent group's states, the one after the last committed token.
pub(super) fn resolve_drafts(state: &mut SequenceState, index: &mut Index) {
    let num_drafts = std::mem::take(&mut state.num_drafts) as usize;
    if num_drafts == 0 {
        return;
    }
    let accepted = num_drafts.saturating_sub(state.num_uncommitted());
    for (group, _) in index.shape.groups_of_kind(TableKind::Recurrent) {
        let states = &mut state.tables[group].blocks;
        if !state.is_append_only {
            states.swap(0, accepted);
            states.drain(1..).for_each(|block| index.blocks.release(block));
        } else if accepted > 0 {
            index.blocks.copy_into(states[accepted], states[0]);
        }
    }
}

/// Adds the committed part of a started prompt to the statistics, once.
pub(super) fn count_prompt(
    slot: u32,
    state: &mut SequenceState,
    block_size: u32,
    stats: &mut Stats,
) {
    if state.phase != Phase::Prefill {
        return;
    }
    state.phase = Phase::Decode;
    if state.is_resumed {
        return;
    }
    let total = state.usage.prompt_tokens.min(state.committed);
    let servable = (state.usage.prompt_tokens - 1) / block_size * block_size;
    let servable = servable.min(total);

    let hit = state.hit_tokens.min(total);
    let evicted = (state.usage.recomputed_blocks * block_size).min(servable.saturating_sub(hit));
    let indexed = (state.matched_blocks * block_size).min(servable - evicted);
    let outside_window = indexed.saturating_sub(hit);
    let explained = hit + evicted + outside_window;
    let unaligned = if explained >= servable.max(1) { total - explained } else { 0 };
    let cold = total - explained - unaligned;
    let sequence = state.id(slot);
    tracing::debug!(
        ?sequence,
        total,
        hit,
        cold,
        evicted,
        outside_window,
        unaligned,
        "counted a prompt"
    );

    stats.prompt_tokens += u64::from(total);
    stats.hit_tokens += u64::from(hit);
    stats.evicted_tokens += u64::from(evicted);
    stats.outside_window_tokens += u64::from(outside_window);
    stats.unaligned_tokens += u64::from(unaligned);
    stats.cold_tokens += u64::from(cold);
}
