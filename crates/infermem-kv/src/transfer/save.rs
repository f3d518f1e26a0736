//! Blocks that are being given to a store, a prompt at a time and from its start.
//!
//! There are two kinds of [`Save`]. The first hands a store new blocks. The second, a *check*,
//! follows a release: it names the whole prompt, so that the store counts those blocks as used and
//! says which of them it has lost. The queues behind both are in `index::save_queues`.

use std::{collections::VecDeque, sync::Arc};

use super::{Digest, Generation, Prefix, Transfer, TransferId, Transfers};
use crate::index::{Index, Location, MAX_RUN_BLOCKS, NodeId};
use crate::{BlockId, Event, Foreign, KvManager, Medium, OffloadedBlock};

/// Some blocks of one prompt, for one store, until [`finish_save`](KvManager::finish_save).
///
/// It is either new blocks to store, or a [check](Self::is_check) of a whole prompt.
#[derive(Debug)]
#[must_use = "a save holds its blocks until it is finished"]
pub struct Save {
    /// The manager that made it, and between which resets.
    owner: u32,
    generation: Generation,
    /// Absent if it holds nothing. A [`Lease`](super::Lease) takes over what it holds.
    pub(super) id: Option<TransferId>,
    tier: usize,
    is_check: bool,
    prefix: Arc<Prefix>,
    indices: Vec<u32>,
    blocks: Vec<BlockId>,
    /// The prefix's first position, and the run with its last.
    start: u32,
    last: NodeId,
    /// The fingerprint of the last block, which tells whether `last` is still the same run.
    fingerprint: u32,
}

impl Save {
    /// What names the blocks.
    pub fn prefix(&self) -> &Arc<Prefix> {
        &self.prefix
    }

    /// The blocks' indices in the [prefix](Prefix), in rising order.
    pub fn indices(&self) -> &[u32] {
        &self.indices
    }

    /// Where each of them is on the device. A check has none, unless the store
    /// [must have everything](KvManager::check_all).
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// Whether the store should have these blocks already. Once it has taken all earlier saves, ask
    /// it for them in order, which tells it that they are in use, and store only those that it lacks.
    pub fn is_check(&self) -> bool {
        self.is_check
    }
}

/// Listed blocks along one path: the position and group of each, in rising order, and its id.
pub(super) struct PathBlocks {
    pub(super) last: NodeId,
    pub(super) places: Vec<(u32, u32)>,
    pub(super) blocks: Vec<BlockId>,
}

impl KvManager {
    /// The next thing to do for a [store](crate::KvManagerBuilder::num_tiers): up to `max_blocks`
    /// that it lacks, or once a sequence has been released, a check of its prompt.
    ///
    /// A store gets only what can be hit: a prompt from its start, and of windows and recurrent
    /// states those where prompts end or diverge. If it falls behind, it gets the newest prompts,
    /// and each to its end. A block that waits its turn can be evicted like any other, and is then
    /// [counted](Self::num_missed).
    pub fn begin_save(&mut self, tier: usize, max_blocks: usize) -> Option<Save> {
        while max_blocks > 0 && self.index.unwritten.is_empty() {
            let index = &mut self.index;
            let node = index.save_queues.current(&index.tree, tier, VecDeque::pop_back)?;
            let unsaved = take_unsaved(index, tier, node, max_blocks, Index::is_worth_copying);
            if !unsaved.blocks.is_empty() {
                match self.save(tier, unsaved, false, true) {
                    Some(save) => return Some(save),
                    None => continue,
                }
            }
            let used = &mut index.save_queues.flags(node).used;
            if std::mem::replace(used, *used & !(1 << tier)) >> tier & 1 == 1 {
                let holds = index.save_queues.queues[tier].is_checking;
                let whole = list_path(index, node, holds);
                if let Some(save) = self.save(tier, whole, true, holds) {
                    return Some(save);
                }
            }
        }
        None
    }

    /// Gives nothing if there are no blocks, or they are private to one sequence.
    pub(super) fn save(
        &mut self,
        tier: usize,
        PathBlocks { last, places, blocks }: PathBlocks,
        is_check: bool,
        holds: bool,
    ) -> Option<Save> {
        let index = &mut self.index;
        let (first, end) = (places.first()?.0, places.last()?.0 + 1);
        let is_used = index.save_queues.flags(last).used >> tier & 1 == 1;
        let is_check_next = is_used && !is_check && index.tree[last].end == end;
        let last = index.tree.ancestor_reaching(last, end);
        let shared =
            index.save_queues.queues[tier].whole_path.take().filter(|(transfer, node, prefix)| {
                // While the save holds the run, its path cannot have changed.
                self.transfers.in_flight.contains_key(transfer)
                    && (*node, prefix.num_positions()) == (last, end as usize)
            });
        let (start, prefix) = match shared {
            Some((.., prefix)) => (0, prefix),
            None => {
                let mut path = index.tree.path(last).take_while(|_| !is_check_next && first > 0);
                let known =
                    path.find_map(|id| index.save_queues.digest(id).filter(|&(at, _)| at <= first));
                let (start, parent) = known.unwrap_or((0, Digest::ROOT));
                (start, Arc::new(Prefix::of_path(index, last, (start, parent), end)?))
            }
        };
        let num_groups = index.shape.groups.len() as u32;
        let indices = places.iter().map(|&(at, group)| (at - start) * num_groups + group).collect();
        let fingerprint =
            index.tree.fingerprints(last)[(end - 1 - index.tree[last].start) as usize];

        let id = holds.then(|| {
            index.hold(last);
            let mut transfer = Transfer { nodes: vec![last], ..Transfer::default() };
            if index.shape.is_hybrid() {
                transfer
                    .blocks
                    .extend(blocks.iter().filter(|&&b| index.blocks.idle.backlink(b).is_some()));
                transfer.blocks.iter().for_each(|&block| index.blocks.share(block));
            }
            self.transfers.insert(transfer)
        });
        if let Some(transfer) = id.filter(|_| is_check_next && start == 0) {
            index.save_queues.queues[tier].whole_path = Some((transfer, last, Arc::clone(&prefix)));
        }
        let blocks = if holds { blocks } else { Vec::new() };
        let Transfers { owner, generation, .. } = self.transfers;
        Some(Save {
            owner,
            generation,
            id,
            tier,
            is_check,
            prefix,
            indices,
            blocks,
            start,
            last,
            fingerprint,
        })
    }

    /// Ends a save, once nothing reads its blocks any more.
    ///
    /// `is_due` is given a position in [`Save::indices`], and tells whether that block should be
    /// offered again: because its turn never came, or a check found it missing. `digest` is the
    /// prefix's last, which spares the next save the tokens before it.
    pub fn finish_save(
        &mut self,
        save: Save,
        is_due: impl Fn(usize) -> bool,
        digest: Option<Digest>,
    ) -> Result<(), Foreign<Box<Save>>> {
        let transfer = match save.id.map(|id| self.transfers.in_flight.remove(&id)) {
            Some(None) => return Err(Foreign(save.into())),
            None if save.owner != self.transfers.owner => return Err(Foreign(save.into())),
            transfer => transfer.flatten(),
        };
        let (index, end) = (&mut self.index, save.start + save.prefix.num_positions() as u32);
        if let Some(mut node) = save.find_last(index, self.transfers.generation) {
            if let Some(digest) = digest.filter(|_| transfer.is_some()) {
                index.save_queues.set_digest(node, Some((end, digest)));
            }
            let mut due = Vec::new();
            for at in (0..save.indices.len()).rev().filter(|&at| is_due(at)) {
                let (position, group) = save.place(index, at);
                node = index.tree.ancestor_reaching(node, position + 1);
                due.push((node, index.tree.block_at(node, group, position)));
            }
            let bit = 1 << save.tier;
            let has_lost_start = if save.is_check && is_due(0) { bit } else { 0 };
            for &(node, block) in due.iter().rev().filter(|(_, block)| !block.is_null()) {
                index.save_queues.mark_unsaved(node, &[block], bit);
                index.save_queues.flags(node).repaired |= has_lost_start;
            }
            // Queue another check for when the store has the rest. That makes the prompt's start
            // the store's most recently used part.
            if let Some(&(last, _)) = due.first().filter(|_| transfer.is_some())
                && index.save_queues.flags(last).repaired & bit == 0
            {
                index.save_queues.mark_used(last, bit);
            }
        }
        transfer.into_iter().for_each(|transfer| self.end_transfer(transfer));
        Ok(())
    }

    /// Records an [`Event::Offloaded`] for the blocks of an unfinished `save` that have a tag, if
    /// events are on. `tag` is given a position in [`Save::indices`].
    pub fn log_saved(&mut self, medium: Medium, save: &Save, tag: impl Fn(usize) -> Option<u64>) {
        let index = &mut self.index;
        let Some(last) =
            save.find_last(index, self.transfers.generation).filter(|_| index.events.is_on())
        else {
            return;
        };
        let tagged =
            (0..save.indices.len()).filter_map(|at| Some((save.place(index, at), tag(at)?)));
        let tagged = Vec::from_iter(tagged);
        log_offloaded(index, medium, last, &tagged);
    }

    /// Queues a check of every cached prompt, the most recently used last. Until those have been
    /// handed out, each check holds its blocks, so that the store can be given what it lacks at once.
    /// It takes time in proportion to the pool.
    pub fn check_all(&mut self, tier: usize) {
        let Index { tree, save_queues, .. } = &mut self.index;
        let Some(queue) = save_queues.queues.get_mut(tier) else { return };
        queue.is_checking = true;
        let is_cached =
            |id: &NodeId| tree[*id].location != Location::Host && !tree[*id].eviction.is_invalid;
        let mut is_last = vec![true; tree.num_ids()];
        tree.runs().filter(is_cached).for_each(|id| is_last[tree[id].parent.index()] = false);
        let mut ends =
            Vec::from_iter(tree.runs().filter(is_cached).filter(|id| is_last[id.index()]));
        ends.sort_by_key(|&id| (tree[id].holds > 0, tree[id].eviction.tick));
        ends.into_iter().rev().for_each(|id| save_queues.mark_used(id, 1 << tier));
    }

    /// How many blocks the device has evicted before their turn to be saved to `tier`.
    pub fn num_missed(&self, tier: usize) -> u64 {
        self.index.save_queues.queues.get(tier).map_or(0, |queue| queue.missed_blocks)
    }
}

impl Save {
    fn place(&self, index: &Index, at: usize) -> (u32, usize) {
        let num_groups = index.shape.groups.len() as u32;
        (self.start + self.indices[at] / num_groups, (self.indices[at] % num_groups) as usize)
    }

    /// The run with its last block, if that is still cached on the device.
    fn find_last(&self, index: &Index, generation: Generation) -> Option<NodeId> {
        let (tree, end) = (&index.tree, self.start + self.prefix.num_positions() as u32);
        if self.generation != generation || tree[self.last].len() == 0 {
            return None;
        }
        let id = tree.ancestor_reaching(self.last, end);
        let run = &tree[id];
        let fingerprint = tree.fingerprints(id).get((end - 1 - run.start) as usize);
        (fingerprint == Some(&self.fingerprint)
            && run.location != Location::Host
            && !run.eviction.is_invalid)
            .then_some(id)
    }
}

/// Records that a store has these blocks of the path to `last`, which come in rising order.
pub(super) fn log_offloaded(
    index: &mut Index,
    medium: Medium,
    mut last: NodeId,
    tagged: &[((u32, usize), u64)],
) {
    let mut blocks = Vec::with_capacity(tagged.len());
    for &((position, group), tag) in tagged.iter().rev() {
        last = index.tree.ancestor_reaching(last, position + 1);
        let entry = index.events.entry(&index.tree, last, position);
        blocks.push(OffloadedBlock { entry, group, tag });
    }
    blocks.reverse();
    if !blocks.is_empty() {
        index.events.pending.push(Event::Offloaded { medium, blocks });
    }
}

/// Takes up to `max_blocks` of the unsaved blocks that `is_wanted`, from `node` and the flagged
/// runs just before it, earliest first.
pub(super) fn take_unsaved(
    index: &mut Index,
    tier: usize,
    node: NodeId,
    max_blocks: usize,
    is_wanted: impl Fn(&Index, BlockId) -> bool,
) -> PathBlocks {
    let bit = 1 << tier;
    let is_marked = |id: &NodeId| *id == node || index.save_queues.flags(*id).unsaved & bit != 0;
    let mut runs = Vec::from_iter(index.tree.path(node).take_while(is_marked));
    // Private blocks have no names, and must not keep those before them from being saved.
    if let Some(at) =
        runs.iter().rposition(|&id| index.tree[id].is_private()).filter(|at| at + 1 < runs.len())
    {
        runs.drain(..=at);
    }
    let mut taken = PathBlocks { last: runs[0], places: Vec::new(), blocks: Vec::new() };
    let (is_one_row, num_runs) =
        (index.shape.groups.len() == 1 && index.shape.num_full == 1, runs.len());
    taken.places.reserve(max_blocks.min(num_runs * MAX_RUN_BLOCKS));
    taken.blocks.reserve(taken.places.capacity());
    for &id in runs.iter().rev() {
        let (run, row) = (&index.tree[id], index.tree.blocks(id, 0));
        // The usual run, of full attention and all new, goes whole.
        if is_one_row
            && row.len() <= max_blocks - taken.blocks.len()
            && index.save_queues.take_all(row, bit)
        {
            taken.places.extend((run.start..run.end).map(|position| (position, 0)));
            taken.blocks.extend_from_slice(row);
            index.save_queues.flags(id).unsaved &= !bit;
            continue;
        }
        for position in index.tree[id].start..index.tree[id].end {
            for group in 0..index.shape.groups.len() {
                let block = index.tree.block_at(id, group, position);
                if *index.save_queues.unsaved(block) & bit == 0 || !is_wanted(index, block) {
                    continue;
                }
                if taken.blocks.len() == max_blocks {
                    return taken;
                }
                *index.save_queues.unsaved(block) &= !bit;
                taken.places.push((position, group as u32));
                taken.blocks.push(block);
            }
        }
        index.save_queues.flags(id).unsaved &= !bit;
    }
    taken
}

/// The blocks on the path to `node` that a store should have. `with_running` adds the windows that
/// sequences hold now.
fn list_path(index: &mut Index, node: NodeId, with_running: bool) -> PathBlocks {
    let (tree, num_groups) = (&index.tree, index.shape.groups.len());
    let first_private = tree.path(node).filter(|&id| tree[id].is_private()).last();
    let node = first_private.map_or(node, |id| tree[id].parent);
    let capacity = tree[node].end as usize * index.shape.num_full;
    if num_groups == 1 && index.shape.num_full == 1 && !with_running {
        let places = (0..tree[node].end).map(|position| (position, 0)).collect();
        return PathBlocks { last: node, places, blocks: Vec::new() };
    }
    let (mut places, mut blocks) = (Vec::with_capacity(capacity), Vec::new());
    for id in Vec::from_iter(tree.path(node)).into_iter().rev() {
        for position in tree[id].start..tree[id].end {
            for group in 0..num_groups {
                let block = tree.block_at(id, group, position);
                if index.is_worth_copying(block) || with_running && index.blocks.is_shared(block) {
                    places.push((position, group as u32));
                    blocks.extend(with_running.then_some(block));
                }
            }
        }
    }
    PathBlocks { last: node, places, blocks }
}
