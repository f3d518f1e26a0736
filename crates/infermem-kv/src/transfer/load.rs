//! Blocks that are being copied into the pool.
//!
//! A load has a *shadow* sequence of its own, which holds the cached prefix. When the load ends,
//! the shadow takes the new blocks as if it had computed them, and then swaps states with the
//! engine's sequence, the *waiter*. So the engine can release or cancel its sequence at any time
//! without disturbing the load.
//!
//! The index may have some of the blocks beyond the hit. Those in host memory are loaded from there.
//! Those on the device, which lacked only a window or a checkpoint to be a hit, are borrowed.

use super::{MatchedBlocks, Transfer, TransferId, save::log_offloaded};
use crate::index::Index;
use crate::manager::{commit::append_tokens, encoder, release::drop_recurrent_states};
use crate::sequence::{Phase, SequenceState};
use crate::{BlockId, Foreign, KvError, KvManager, Medium, Sequence, SequenceId};
use crate::{blocks::HitChance, group::TableKind};

/// The position of cross attention's blocks in a load, which is after all others.
pub(super) const ENCODER: u32 = u32::MAX;

/// The engine's sequence, for as long as it still waits for this load.
#[derive(Clone, Copy, Debug)]
pub(super) struct Waiter {
    pub(super) sequence: SequenceId,
    pub(super) number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoadKind {
    /// As many whole blocks as arrive, which become an ordinary hit.
    Prefix,
    /// All the tokens or none.
    Sequence,
}

/// Blocks that nobody else gets until [`finish_load`](KvManager::finish_load) consumes this.
#[derive(Debug)]
#[must_use = "a load holds its blocks until it is finished"]
pub struct Load {
    pub(crate) id: TransferId,
    waiter: Waiter,
    kind: LoadKind,
    /// Those after the cached prefix. A prefix's include the draft depth's.
    tokens: Vec<u32>,
    blocks: Vec<(usize, BlockId)>,
    /// The position and group of each block, in rising order.
    places: Vec<(u32, usize)>,
    /// The copy in host memory of each block, or null.
    host_blocks: Vec<BlockId>,
    /// The blocks that the device had, with their positions and groups.
    borrowed: Vec<((u32, usize), BlockId)>,
    /// What the stores call the blocks that came from them, by position in `blocks`.
    tags: Vec<(Medium, usize, u64)>,
}

impl Load {
    /// The blocks to fill. Each comes with its index among the [names](super::Wanted::names) that
    /// were wanted, or among the blocks of the [`Transcript`](super::Transcript).
    pub fn blocks(&self) -> &[(usize, BlockId)] {
        &self.blocks
    }

    /// The block of host memory, counted from 0, that has the bytes for this position in
    /// [`blocks`](Self::blocks). If there is none, they come from a store or from the transcript.
    pub fn host_block(&self, position: usize) -> Option<usize> {
        self.host_blocks.get(position)?.index().checked_sub(1)
    }

    /// Notes that a store has given the block at this position in [`blocks`](Self::blocks), so that
    /// finishing the load records an [`Event::Offloaded`](crate::Event::Offloaded) with this tag.
    /// Routers then hear of what an earlier process stored.
    pub fn tag(&mut self, position: usize, medium: Medium, tag: u64) {
        self.tags.extend((position < self.blocks.len()).then_some((medium, position, tag)));
    }
}

impl KvManager {
    /// Ends a load, once nothing writes its blocks any more. What has arrived and can be used
    /// becomes visible, and its sequence gets it if it is still waiting. The rest is freed.
    ///
    /// `source` is given a position in [`Load::blocks`]. It answers `None` unless that block now
    /// has the right bytes, and otherwise the tier that they came from (anything, for host memory
    /// or a restore).
    pub fn finish_load(
        &mut self,
        load: Load,
        source: impl Fn(usize) -> Option<usize>,
    ) -> Result<(), Foreign<Box<Load>>> {
        let Some(Transfer { sequence: Some(shadow), nodes, host_blocks, .. }) =
            self.transfers.in_flight.remove(&load.id)
        else {
            return Err(Foreign(load.into()));
        };
        let (state, index) = (&mut self.sequences.states[shadow.slot as usize], &mut self.index);
        let sources = Vec::from_iter((0..load.blocks.len()).map(source));
        let is_whole = sources.iter().all(Option::is_some);
        let start = index.tree[state.last].end;
        let is_invalid = |&node: &_| index.tree[node].eviction.is_invalid;
        let is_invalid = state.is_invalid || nodes.iter().any(is_invalid);
        let num_tokens = match load.kind {
            _ if is_invalid => state.committed,
            LoadKind::Prefix => {
                let has = |at, group| {
                    load.borrowed.binary_search_by_key(&(at, group), |it| it.0).is_ok()
                        || load
                            .places
                            .binary_search(&(at, group))
                            .is_ok_and(|i| sources[i].is_some())
                };
                let whole = start + index.shape.final_blocks(load.tokens.len() as u32);
                let end = if is_whole {
                    whole
                } else {
                    index.shape.longest_served(start, whole, &state.keys, has)
                };
                end * index.shape.block_size
            }
            LoadKind::Sequence => {
                state.committed + if is_whole { load.tokens.len() as u32 } else { 0 }
            }
        };

        let is_longer = num_tokens > state.committed;
        let loaded = load.places.iter().zip(&load.blocks);
        let mut kept = Vec::from_iter(loaded.map(|(&place, &(_, block))| (place, block)));
        if !load.borrowed.is_empty() {
            kept.extend(&load.borrowed);
            kept.sort_by_key(|&(place, _)| place);
        }
        let mut spare = Vec::new();
        if !(is_whole && is_longer) {
            let mut needed = index.shape.places_from(start, num_tokens).peekable();
            spare.extend(kept.extract_if(.., |(place, _)| {
                !(is_longer && (place.0 == ENCODER || needed.next_if_eq(place).is_some()))
            }));
        }
        spare.into_iter().rev().for_each(|(_, block)| index.blocks.release(block));
        if is_longer {
            take_blocks(state, index, num_tokens, &kept);
            state.usage.known_blocks = start;
            let depth = if load.kind == LoadKind::Prefix { index.shape.draft_depth } else { 0 };
            let len = num_tokens + depth - start * index.shape.block_size;
            append_tokens(state, index, &load.tokens[..len as usize]);
            state.usage.recomputed_blocks = 0;
            match load.kind {
                LoadKind::Prefix => {
                    become_a_hit(state, index, start);
                    note_sources(state, index, &load, &sources);
                }
                LoadKind::Sequence => resume(state, index),
            }
        }

        let is_better = is_longer || load.kind == LoadKind::Prefix && !is_invalid;
        let (waiter, awaited) = (load.waiter.sequence.handle(), Some(load.waiter.number));
        let is_awaited =
            self.sequences.get(&waiter).is_ok_and(|state| state.awaited_load == awaited);
        if is_awaited && is_better {
            self.sequences.swap(&waiter, &shadow);
            self.sequences.states[waiter.slot as usize].awaited_load = awaited;
        }
        self.end_transfer(Transfer {
            sequence: Some(shadow),
            nodes,
            host_blocks,
            blocks: Vec::new(),
        });
        Ok(())
    }

    /// Lets a sequence go on from what it has now, and tells how many tokens that is. A load that is
    /// not finished will no longer reach it.
    pub fn stop_loading(&mut self, sequence: &Sequence) -> Result<usize, KvError> {
        let state = self.sequences.get_mut(sequence)?;
        state.awaited_load = None;
        Ok(state.committed as usize)
    }

    /// Takes or borrows a block for each of `parts`, which has its index, position and group.
    pub(super) fn take_load(
        &mut self,
        shadow: Sequence,
        waiter: Waiter,
        kind: LoadKind,
        tokens: &[u32],
        mut parts: Vec<(usize, u32, usize)>,
        matched: &MatchedBlocks,
    ) -> Result<Load, KvError> {
        let is_alone = self.sequences.len() == 2
            && self.transfers.len() == 0
            && self.sequences.get(&waiter.sequence.handle()).is_ok();
        let (start, index) = (self.num_committed(&shadow)?, &mut self.index);
        let mut transfer = Transfer { sequence: Some(shadow), ..Transfer::default() };
        let end = parts.last().map_or(0, |&(_, position, _)| position.saturating_add(1));
        transfer.nodes.extend(matched.hold_on_device(index, end));
        let mut borrowed = Vec::new();
        parts.retain(|&(_, position, group)| {
            let block = matched.on_device(position, group);
            borrowed.extend((!block.is_null()).then_some(((position, group), block)));
            block.is_null()
        });
        transfer.blocks.extend(borrowed.iter().map(|&(_, block)| block));
        transfer.blocks.iter().for_each(|&block| index.blocks.share(block));

        let (needed_blocks, available_blocks) = (parts.len(), index.num_available());
        if needed_blocks > available_blocks {
            let (shape, num_blocks) = (&index.shape, index.shape.num_blocks as usize);
            // The waiter may hold an earlier window or checkpoint besides.
            let held_blocks = if is_alone {
                num_blocks - available_blocks
            } else {
                shape.places(start as u32).count() + borrowed.len()
            };
            let at_once = needed_blocks + held_blocks;
            self.end_transfer(transfer);
            return Err(if at_once > num_blocks {
                KvError::StepTooLarge { needed_blocks: at_once, num_blocks }
            } else {
                KvError::OutOfBlocks { needed_blocks, available_blocks }
            });
        }
        let on_host =
            |&(_, position, group): &(usize, u32, usize)| matched.on_host(position, group);
        let host_blocks = Vec::from_iter(parts.iter().map(on_host));
        transfer.host_blocks.extend(host_blocks.iter().filter(|block| !block.is_null()));
        transfer.host_blocks.iter().for_each(|&block| index.host.share(block));
        index.make_free(needed_blocks);
        let mut taken = Vec::with_capacity(needed_blocks);
        index.blocks.free.pop_into(needed_blocks, &mut taken);
        let blocks =
            parts.iter().zip(&taken).map(|(&(index, ..), &block)| (index, block)).collect();
        let places = parts.iter().map(|&(_, position, group)| (position, group)).collect();
        transfer.blocks.append(&mut taken);
        let (id, tokens) = (self.transfers.insert(transfer), tokens[start..].to_vec());
        let tags = Vec::new();
        Ok(Load { id, waiter, kind, tokens, blocks, places, host_blocks, borrowed, tags })
    }
}

/// Notes that the blocks which came from a store need not be saved to it again, and tells routers
/// that the stores have those.
fn note_sources(state: &SequenceState, index: &mut Index, load: &Load, sources: &[Option<usize>]) {
    let sources = if index.save_queues.is_on() { sources } else { &[] };
    for (at, (&(_, block), source)) in load.blocks.iter().zip(sources).enumerate() {
        // The stores were given what host memory has, unless its run says otherwise.
        let tier = source.map(|tier| if load.host_block(at).is_some() { 0 } else { tier });
        tier.inspect(|&tier| index.save_queues.came_from(block, tier));
    }
    let start = load.places.first().map_or(u32::MAX, |&(position, _)| position);
    let Index { tree, save_queues, shape, .. } = index;
    let path = tree.path(state.last).take_while(|&id| save_queues.is_on() && tree[id].end > start);
    for id in Vec::from_iter(path.filter(|&id| tree[id].unsaved_tiers != 0)).into_iter().rev() {
        let tiers = std::mem::take(&mut tree[id].unsaved_tiers);
        for group in 0..shape.groups.len() {
            let blocks = tree.blocks(id, group).iter().filter(|block| !block.is_null());
            blocks.for_each(|&block| save_queues.mark_unsaved(id, &[block], tiers));
        }
    }
    let end = index.tree[state.last].end;
    for same in
        load.tags.chunk_by(|a, b| a.0 == b.0).filter(|_| index.events.is_on()).collect::<Vec<_>>()
    {
        let tagged = same.iter().map(|&(_, at, tag)| (load.places[at], tag));
        let mut tagged = Vec::from_iter(tagged.filter(|((position, _), _)| *position < end));
        tagged.sort_unstable();
        log_offloaded(index, same[0].0, state.last, &tagged);
    }
}

/// Makes the tables those of a sequence of `num_tokens`, from what they have and `loaded`.
fn take_blocks(
    state: &mut SequenceState,
    index: &mut Index,
    num_tokens: u32,
    loaded: &[((u32, usize), BlockId)],
) {
    drop_recurrent_states(state, index);
    let shape = &index.shape;
    for (&group, table) in shape.groups.iter().zip(&mut state.tables) {
        if !group.table_kind().is_by_position() {
            continue;
        }
        let first = shape.first_needed(group, num_tokens / shape.block_size);
        let passed = table.blocks.iter_mut().take(first as usize);
        for behind in passed.skip(table.first.max(shape.sink_blocks(group)) as usize) {
            index.blocks.release(std::mem::replace(behind, BlockId::NULL));
        }
        table.first = first;
        table.blocks.resize(num_tokens.div_ceil(shape.block_size) as usize, BlockId::NULL);
    }
    let (own, encoded) = loaded.split_at(loaded.partition_point(|((at, _), _)| *at < ENCODER));
    for &((position, group), block) in own {
        match shape.groups[group].table_kind() {
            TableKind::Prefix | TableKind::Window => {
                state.tables[group].blocks[position as usize] = block
            }
            TableKind::Recurrent | TableKind::Encoder => state.tables[group].blocks.push(block),
        }
    }
    if !encoded.is_empty() {
        encoder::set_blocks(state, index, &Vec::from_iter(encoded.iter().map(|&(_, block)| block)));
        encoder::cache(state, index);
    }
    state.rest_at(num_tokens);
}

/// Leaves the shadow as admission would have, had the blocks after `start` been in the pool.
fn become_a_hit(state: &mut SequenceState, index: &mut Index, start: u32) {
    let end = index.tree[state.last].end;
    // The draft depth's tokens were there only to be compared.
    state.tail.clear();
    for (group, table) in state.tables.iter().enumerate() {
        match index.shape.groups[group].table_kind() {
            TableKind::Prefix | TableKind::Encoder => {}
            TableKind::Window => {
                let window = &table.blocks[table.first as usize..];
                window.iter().for_each(|&block| index.mark_likely(block));
            }
            TableKind::Recurrent => {
                index.blocks.share(table.blocks[0]);
                index.add_checkpoint(state.last, group, end, table.blocks[0], HitChance::Likely);
            }
        }
    }
    index.record_load(state.last, start);
    (state.hit_tokens, state.matched_blocks) = (state.committed, state.matched_blocks.max(end));
}

/// Makes the shadow a sequence that has started.
fn resume(state: &mut SequenceState, index: &mut Index) {
    index.record_start(state.last, &mut state.usage);
    state.phase = Phase::Decode;
    // The original may still be running, and what the two compute from here on may differ.
    if state.keys.is_private() {
        state.keys.make_private(index.tree[state.last].end, index.next_tick());
    }
}
