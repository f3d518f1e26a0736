//! Giving a sequence room for its next step.

use std::ops::Range;

use super::KvManager;
use crate::{
    Group, KvError, MAX_SEQUENCE_TOKENS, Sequence,
    group::TableKind,
    index::Index,
    sequence::{Checkpoint, CopyFence, DivergencePoints, RollingLookahead, SequenceState, Table},
    shape::Shape,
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
    /// writes ahead, or to secure a whole prompt before its first chunk. Write to them only after
    /// [`prepare`](KvManager::prepare), which may copy or clear them.
    ///
    /// If they do not all fit and the step ends inside the prompt, a window takes only the blocks that
    /// it holds at once in chunks of this step's size. Each commit then adds to its table as many as
    /// it gives back. A later chunk may still have to wait if it is larger, is reserved before the last
    /// is committed, or passes blocks that another sequence shares.
    pub fn lookahead(self, lookahead: usize) -> Self {
        Self { lookahead, ..self }
    }

    /// The slots of the step, and the sequence's length at the end of the lookahead.
    #[inline]
    fn totals(self, state: &SequenceState) -> Result<(usize, usize), KvError> {
        let num_slots = self.certain.saturating_add(self.drafts);
        let num_tokens =
            num_slots.saturating_add(self.lookahead).saturating_add(state.reserved as usize);
        if num_tokens > MAX_SEQUENCE_TOKENS {
            return Err(KvError::TooLong { num_tokens });
        }
        Ok((num_slots, num_tokens))
    }

    /// Whether windows may cover the lookahead a chunk at a time.
    #[inline]
    fn may_roll(self, state: &SequenceState, num_slots: usize) -> bool {
        self.lookahead > 0 && state.reserved + (num_slots as u32) < state.usage.prompt_tokens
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
        self.reserve_blocks(sequence, num_slots)
    }

    /// Reserves slots that need blocks, by a short cut for a running sequence of full attention.
    #[inline(never)]
    fn reserve_blocks(&mut self, sequence: &Sequence, num_slots: usize) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        let block_size = index.shape.block_size;
        if let [table] = &mut state.tables[..]
            && index.shape.num_full == 1
            && state.writable > 0
            && num_slots <= block_size as usize
            && state.writable as usize + block_size as usize <= MAX_SEQUENCE_TOKENS
            && index.num_available() > 0
        {
            index.make_free(1);
            table.blocks.push(index.blocks.free.pop());
            state.reserved += num_slots as u32;
            state.writable += block_size;
            return Ok(());
        }
        self.reserve_with(sequence, Slots::new(num_slots))
    }

    /// As [`reserve`](Self::reserve), for speculative decoding.
    pub fn reserve_with(&mut self, sequence: &Sequence, slots: Slots) -> Result<(), KvError> {
        let is_alone = self.sequences.len() == 1 && self.transfers.len() == 0;
        let (state, index) = (self.sequences.get_mut(sequence)?, &mut self.index);
        state.check_loaded()?;
        state.check_valid()?;
        let (num_slots, num_tokens) = slots.totals(state)?;
        if num_tokens == state.reserved as usize {
            return Ok(());
        }
        if state.num_drafts > 0 {
            // Which state the next step starts from is not known yet.
            return Err(KvError::Uncommitted { reserved_slots: state.num_uncommitted() });
        }
        let mut needs =
            Needs::new(state, &index.shape, num_slots as u32, num_tokens as u32, slots.drafts);
        let (mut needed_blocks, num_shared) = count_new_blocks(state, index, needs);
        if num_shared > 0 && state.is_append_only {
            return Err(KvError::Leased);
        }
        if slots.may_roll(state, num_slots) && needed_blocks > index.num_available() {
            needs.roll(state, &index.shape, num_slots as u32);
            needed_blocks = count_new_blocks(state, index, needs).0;
        }
        if needed_blocks > index.num_available() {
            return Err(refusal(state, index, is_alone, needs, needed_blocks));
        }

        // A checkpoint is optional: if there is no room for it, the step goes ahead without one.
        let with_checkpoint = needed_blocks + index.shape.num_recurrent;
        let checkpoint = num_slots > 0
            && is_at_checkpoint(state, index)
            && with_checkpoint <= index.num_available();
        index.make_free(if checkpoint { with_checkpoint } else { needed_blocks });
        let waits_for_copies = take_blocks(state, index, needs, checkpoint);
        if waits_for_copies
            && state.copies_before.is_none_or(|fence| fence.round != self.copy_round)
        {
            state.copies_before =
                Some(CopyFence { num_tokens: state.reserved, round: self.copy_round });
            state.has_fast_commit = false;
        }

        if index.host.is_on() {
            let step_blocks = (num_slots as u32).div_ceil(index.shape.block_size);
            index.host.largest_step_blocks = index.host.largest_step_blocks.max(step_blocks);
        }
        state.reserved += num_slots as u32;
        state.is_append_only = self.append_only;
        state.rolling = needs.rolling.or(state.rolling);
        if index.shape.num_recurrent > 0 {
            state.num_drafts = slots.drafts as u32;
        } else {
            let tables = index.shape.groups.iter().zip(&state.tables);
            let paged = tables.filter(|(group, _)| group.table_kind().is_by_position());
            let len =
                paged.map(|(_, table)| table.blocks.len()).min().unwrap_or(needs.end as usize);
            let room = len * index.shape.block_size as usize;
            state.writable = room.min(MAX_SEQUENCE_TOKENS) as u32;
        }
        Ok(())
    }

    /// The fewest available blocks with which [`reserve_with`](Self::reserve_with) would succeed. It
    /// changes nothing, so a scheduler can start a prompt only if all of it fits, or keep a watermark.
    ///
    /// For a sequence that waits for a load, the blocks that the load will take are included.
    pub fn num_needed_blocks(&self, sequence: &Sequence, slots: Slots) -> Result<usize, KvError> {
        let (state, index) = (self.sequences.get(sequence)?, &self.index);
        let (num_slots, num_tokens) = slots.totals(state)?;
        if num_tokens == state.reserved as usize {
            return Ok(0);
        }
        let mut needs =
            Needs::new(state, &index.shape, num_slots as u32, num_tokens as u32, slots.drafts);
        if slots.may_roll(state, num_slots) {
            needs.roll(state, &index.shape, num_slots as u32);
        }
        Ok(count_new_blocks(state, index, needs).0)
    }

    /// For a model with recurrent groups, the next length at which a step should end so that a
    /// checkpoint is taken there.
    ///
    /// Besides the groups' intervals, these are the places where later prompts tend to stop
    /// matching: where the prompt diverges from an earlier one, where its last block starts, and as
    /// far before its end as next turns have been seen to diverge. None is inside a bidirectional
    /// span.
    pub fn next_checkpoint(&self, sequence: &Sequence) -> Result<Option<usize>, KvError> {
        let state = self.sequences.get(sequence)?;
        Ok(checkpoint_from(state, &self.index, state.reserved + 1).map(|length| length as usize))
    }
}

/// The first length from `num_tokens` on that deserves a checkpoint.
fn checkpoint_from(state: &SequenceState, index: &Index, mut num_tokens: u32) -> Option<u32> {
    if index.shape.num_recurrent == 0 || !index.tree.is_searchable() {
        return None;
    }
    let DivergencePoints { earlier_prompt, next_turn } = state.divergence_points(&index.shape);
    let divergence_points =
        [earlier_prompt, next_turn.start, next_turn.end].map(|end| end * index.shape.block_size);
    loop {
        let intervals = index.shape.groups.iter().filter_map(|group| group.checkpoint_tokens());
        let regular = intervals.map(|interval| num_tokens.next_multiple_of(interval));
        let length =
            regular.chain(divergence_points).filter(|&length| length >= num_tokens).min()?;
        match state.keys.end_of_span_around(length) {
            Some(end) => num_tokens = end,
            None => return Some(length),
        }
    }
}

/// Whether the step being reserved starts where a checkpoint belongs, from a state of its own.
#[inline]
fn is_at_checkpoint(state: &SequenceState, index: &Index) -> bool {
    let is_own = |(group, table): (&Group, &Table)| {
        !group.is_recurrent() || table.blocks.first().is_some_and(|&b| index.blocks.is_writable(b))
    };
    index.shape.num_recurrent > 0
        && state.reserved > 0
        && state.reserved == state.prepared
        && checkpoint_from(state, index, state.reserved) == Some(state.reserved)
        && index.shape.groups.iter().zip(&state.tables).all(is_own)
}

/// What a reservation asks of the tables.
#[derive(Clone, Copy)]
struct Needs {
    /// In blocks: where the step ends, and where the lookahead does.
    step_end: u32,
    end: u32,
    num_drafts: usize,
    rolling: Option<RollingLookahead>,
}

impl Needs {
    #[inline]
    fn new(
        state: &SequenceState,
        shape: &Shape,
        num_slots: u32,
        num_tokens: u32,
        num_drafts: usize,
    ) -> Self {
        let end = num_tokens.div_ceil(shape.block_size);
        let step_tokens = state.reserved + num_slots;
        let step_end =
            if step_tokens == num_tokens { end } else { step_tokens.div_ceil(shape.block_size) };
        Self { step_end, end, num_drafts, rolling: None }
    }

    /// Has the windows cover the lookahead in steps of `num_slots`.
    fn roll(&mut self, state: &SequenceState, shape: &Shape, num_slots: u32) {
        let size = shape.block_size;
        let is_aligned = state.reserved.is_multiple_of(size) && num_slots.is_multiple_of(size);
        let touched = if is_aligned { num_slots } else { num_slots + size - 1 };
        self.rolling =
            Some(RollingLookahead { end: self.end, step_blocks: touched.div_ceil(size).max(1) });
    }

    /// The blocks that a group's table is short of.
    #[inline]
    fn missing(&self, state: &SequenceState, shape: &Shape, group_index: usize) -> usize {
        let (group, table) = (shape.groups[group_index], &state.tables[group_index]);
        let len = match (group.table_kind(), self.rolling) {
            (TableKind::Prefix, _) | (TableKind::Window, None) => self.end as usize,
            (TableKind::Window, Some(rolling)) => {
                rolling_len(rolling, shape, group, table).max(self.step_end as usize)
            }
            (TableKind::Recurrent, _) => 1 + self.num_drafts,
            (TableKind::Encoder, _) => shape.encoder_blocks(&state.keys) as usize,
        };
        len.saturating_sub(table.blocks.len())
    }
}

/// The length at which a window's table has all the blocks that it will hold at once.
fn rolling_len(rolling: RollingLookahead, shape: &Shape, group: Group, table: &Table) -> usize {
    let given_back = table.first.saturating_sub(shape.sink_blocks(group)) as usize;
    let held = shape.most_behind(group) as usize + rolling.step_blocks as usize;
    (given_back + held).min(rolling.end as usize)
}

/// Lengthens the windows that have moved, before another sequence can take what they gave back.
#[inline]
pub(super) fn roll_lookahead(state: &mut SequenceState, index: &mut Index) {
    let Some(rolling) = state.rolling.take() else { return };
    for (group_index, table) in state.tables.iter_mut().enumerate() {
        let group = index.shape.groups[group_index];
        if group.table_kind() == TableKind::Window {
            let len = rolling_len(rolling, &index.shape, group, table);
            // A block that was shared with another sequence has not become available.
            let count = len.saturating_sub(table.blocks.len()).min(index.num_available());
            index.make_free(count);
            index.blocks.free.pop_into(count, &mut table.blocks);
            if table.blocks.len() < rolling.end as usize {
                state.rolling = Some(rolling);
            }
        }
    }
}

/// The entries of a table that a step writes to, and that have contents which others may share.
#[inline]
pub(super) fn blocks_to_continue(
    state: &SequenceState,
    index: &Index,
    group: usize,
) -> Range<usize> {
    match index.shape.groups[group].table_kind() {
        TableKind::Prefix | TableKind::Window if state.writable == 0 && !state.tail.is_empty() => {
            let indexed = index.tree[state.last].end as usize;
            indexed..indexed + state.tail.len().div_ceil(index.shape.block_size as usize)
        }
        TableKind::Recurrent => 0..state.tables[group].blocks.len().min(1),
        TableKind::Prefix | TableKind::Window | TableKind::Encoder => 0..0,
    }
}

/// The blocks that a reservation takes, and how many of those are copies of shared ones.
#[inline]
fn count_new_blocks(state: &SequenceState, index: &Index, needs: Needs) -> (usize, usize) {
    let (mut num_missing, mut num_shared) = (0, 0);
    for (group, table) in state.tables.iter().enumerate() {
        let continued = &table.blocks[blocks_to_continue(state, index, group)];
        num_shared += continued.iter().filter(|&&block| !index.blocks.is_writable(block)).count();
        num_missing += needs.missing(state, &index.shape, group);
    }
    (num_missing + num_shared, num_shared)
}

/// Takes the blocks just counted and made free, and tells whether the step depends on a copy.
#[inline]
fn take_blocks(
    state: &mut SequenceState,
    index: &mut Index,
    needs: Needs,
    checkpoint: bool,
) -> bool {
    // A recurrent step always counts as waiting, so that `truncate` can tell one that was never
    // handed out, and has left the state as it was.
    let mut waits_for_copies = index.shape.num_recurrent > 0;
    for group in 0..state.tables.len() {
        let continued = blocks_to_continue(state, index, group);
        let missing = needs.missing(state, &index.shape, group);
        let (table, blocks) = (&mut state.tables[group].blocks, &mut index.blocks);
        for block in &mut table[continued] {
            if !blocks.is_writable(*block) {
                *block = blocks.copy_on_write(*block);
            } else if checkpoint && index.shape.groups[group].is_recurrent() {
                let block = blocks.duplicate(*block);
                state.checkpoints.push(Checkpoint { num_tokens: state.reserved, group, block });
            }
            waits_for_copies |= blocks.copies.involves(*block);
        }
        blocks.free.pop_into(missing, table);
    }
    waits_for_copies
}

/// Says why a reservation does not fit.
#[cold]
fn refusal(
    state: &SequenceState,
    index: &Index,
    is_alone: bool,
    needs: Needs,
    needed_blocks: usize,
) -> KvError {
    let (shape, available_blocks) = (&index.shape, index.num_available());
    let num_blocks = shape.num_blocks as usize;
    if let Err(never_fits) = shape.check_fits(needs.end, &state.keys) {
        return never_fits;
    }
    let at_once = if is_alone && state.num_uncommitted() == 0 {
        num_blocks - available_blocks + needed_blocks
    } else {
        // Steps under way will move the windows on before this one has to fit.
        let end = if needs.rolling.is_some() { needs.step_end } else { needs.end };
        let ahead = shape.num_full * (needs.end - end) as usize;
        let footprint = shape.footprint(state.reserved / shape.block_size, end, &state.keys);
        footprint + ahead + shape.num_recurrent * needs.num_drafts
    };
    if at_once > num_blocks {
        KvError::StepTooLarge { needed_blocks: at_once, num_blocks }
    } else {
        tracing::debug!(needed_blocks, available_blocks, "refused a reservation");
        KvError::OutOfBlocks { needed_blocks, available_blocks }
    }
}
