//! Choosing the runs to copy to host memory, and making room for them there.
//!
//! A block that is in both places adds nothing to the capacity, so a run is copied only shortly
//! before the device would evict it. A device block is *ready* if it is free, unlikely to be hit,
//! or in a run that is [leaving](Location::Leaving). Each step tops the ready blocks up to the
//! [margin](super::host::Margin):
//!
//! 1. `choose_runs` marks the device's next victims as leaving.
//! 2. `plan_copies` takes host blocks for them, dropping lower-ranked runs there if it must.
//! 3. `list_copies` records the copies in the tree once the workers have made them.

use std::time::Duration;

use super::{Index, Location, NodeId, usage};
use crate::{BlockId, blocks::HitChance};

/// Once the margin is short, copies go past it by this share of it, so that they come in batches.
const BATCHES_IN_MARGIN: usize = 2;

/// The device blocks to copy to host memory.
#[derive(Debug, Default)]
pub(crate) struct HostCopies {
    /// The rows of held runs that have them, in order.
    pub(crate) rows: Vec<RunCopies>,
    /// Each block on the device, and its block in host memory.
    pub(crate) blocks: Vec<(BlockId, BlockId)>,
}

/// Some of one group's blocks in one run.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunCopies {
    pub(crate) node: NodeId,
    pub(crate) group: u32,
    /// The run's first position when it was chosen, and a bit for each block from there on.
    start: u32,
    mask: u32,
}

impl RunCopies {
    pub(crate) fn len(self) -> usize {
        self.mask.count_ones() as usize
    }

    fn positions(self) -> impl Iterator<Item = u32> {
        let mut mask = self.mask;
        std::iter::from_fn(move || {
            let offset = (mask != 0).then(|| mask.trailing_zeros())?;
            mask &= mask - 1;
            Some(self.start + offset)
        })
    }
}

impl Index {
    /// The device blocks that can be reused at no loss, now or once their copies have ended.
    fn num_ready(&self) -> usize {
        self.blocks.free.len() + self.blocks.idle.num_unlikely() + self.host.leaving_blocks
    }

    fn margin(&self) -> usize {
        self.host.margin.num_blocks(self.shape.num_blocks as usize, self.host.num_blocks())
    }

    /// Whether taking `num_blocks` would evict some that could still be copied first. Half the margin
    /// is left for the sequences that are running.
    pub(crate) fn would_lose(&self, num_blocks: usize) -> bool {
        let held_blocks = self.host.leaving_blocks - self.host.idle_leaving_blocks;
        let wanted = (num_blocks + self.margin() / 2).min(self.num_available() + held_blocks);
        let can_copy_more = !self.leaves.is_empty()
            && self.unwritten.is_empty()
            && self.can_leave(self.tree.run_blocks() * self.shape.groups.len());
        self.num_ready() - held_blocks < wanted && (held_blocks > 0 || can_copy_more)
    }

    /// Whether host memory could have copies of `num_blocks` besides those of the leaving runs.
    fn can_leave(&self, num_blocks: usize) -> bool {
        let leaving_blocks = self.host.leaving_blocks;
        leaving_blocks == 0 || leaving_blocks + num_blocks <= self.host.num_blocks()
    }

    /// If host memory cannot hold all the idle blocks, marks those that are worth least as leaving
    /// with no copy, so that it has room for the rest.
    pub(crate) fn leave_excess_uncopied(&mut self) {
        let is_copying = self.host.idle_leaving_blocks < self.host.leaving_blocks;
        let num_idle =
            self.num_idle() - self.blocks.idle.num_unlikely() - self.cross_cache.num_idle_blocks();
        if is_copying || self.leaves.is_empty() || num_idle <= self.host.num_blocks() {
            return;
        }
        // Runs that were chosen earlier may have copies that others need more, so all are ranked anew.
        let is_leaving = |id: &NodeId| self.tree[*id].location == Location::Leaving;
        for id in Vec::from_iter(self.tree.runs().filter(is_leaving)) {
            // Letting go of a child with no blocks may have dropped this run already.
            if self.tree[id].location == Location::Leaving {
                self.hold(id);
                self.keep_on_device(id);
                self.unhold(id);
            }
        }
        let mut excess = num_idle - self.host.num_blocks();
        while excess > 0
            && let Some(id) = self.victim(Location::Device)
        {
            let (run, num_blocks) = (&self.tree[id], self.count_worth_copying(id).0);
            let kept = run.len() - (excess * run.len()).div_ceil(num_blocks.max(1)).min(run.len());
            if kept > 0 {
                self.split_at(id, run.start + kept as u32);
            }
            excess = excess.saturating_sub(self.count_worth_copying(id).0);
            self.free_host_blocks(id, self.tree[id].start, |_| true);
            self.tree[id].was_copied = false;
            self.start_leaving(id, 0);
            self.enqueue(id);
        }
    }

    /// Marks the device's victim as leaving, which makes `num_blocks` ready. It is then in no queue.
    fn start_leaving(&mut self, id: NodeId, num_blocks: usize) {
        let (parent, rank) = (self.tree[id].parent, self.tree[id].eviction.rank());
        self.dequeue(id);
        self.relocate(id, Location::Leaving);
        self.tree[id].leaving_blocks = num_blocks as u32;
        self.host.leaving_blocks += num_blocks;
        self.host.idle_leaving_blocks += num_blocks;
        self.enqueue(parent);
        self.continue_with(parent, Location::Device, rank);
    }

    /// Marks the next runs to be evicted as leaving, until the margin and `wanted` blocks are ready.
    /// Gives the copies that they need, with the runs that those hold.
    pub(crate) fn choose_copies(
        &mut self,
        wanted: usize,
        max_blocks: usize,
    ) -> (Vec<NodeId>, HostCopies) {
        self.host.margin.update(self.shape.num_blocks as usize);
        let margin = self.margin();
        let target = match wanted {
            0 if self.num_ready() >= margin => 0,
            0 => margin + margin / BATCHES_IN_MARGIN,
            wanted => wanted.saturating_add(margin),
        };
        let (runs, num_blocks) = self.choose_runs(target, max_blocks);
        // Making room may drop what follows a run, which must not take the run with it. A run's
        // children come first, so most are held through those.
        let mut held = Vec::new();
        for &(id, _) in &runs {
            if self.tree[id].holds == 0 {
                self.hold(id);
                held.push(id);
            }
        }
        let rows = Vec::with_capacity(runs.len());
        let mut copies = HostCopies { rows, blocks: Vec::with_capacity(num_blocks) };
        runs.into_iter()
            .for_each(|(id, num_uncopied)| self.plan_copies(id, num_uncopied, &mut copies));
        if copies.blocks.is_empty() {
            held.drain(..).for_each(|id| self.unhold(id));
        }
        (held, copies)
    }

    /// Marks runs as leaving until `target` blocks are ready, and further while host memory has
    /// free room. Gives them, each after its children and with its blocks to copy, and the sum of those.
    fn choose_runs(&mut self, target: usize, max_blocks: usize) -> (Vec<(NodeId, usize)>, usize) {
        let (mut runs, mut total) = (Vec::new(), 0);
        while total < max_blocks
            && (self.num_ready() < target || total < self.host.num_free())
            && let Some(id) = self.victim(Location::Device)
        {
            let (num_blocks, num_uncopied) = self.count_worth_copying(id);
            let is_free_room = total + num_uncopied <= self.host.num_free();
            if !(is_free_room || self.can_leave(num_blocks) && self.num_ready() < target) {
                break;
            }
            self.start_leaving(id, num_blocks);
            runs.push((id, num_uncopied));
            total += num_uncopied;
        }
        (runs, total)
    }

    /// Whether a listed block is likely to be part of a hit.
    #[inline]
    pub(crate) fn is_worth_copying(&self, block: BlockId) -> bool {
        !block.is_null()
            && self.blocks.idle.backlink(block).is_none_or(|it| it.hit_chance == HitChance::Likely)
    }

    /// Whether a run on the device has a block in every cell, and has never been copied.
    #[inline]
    fn is_dense_and_uncopied(&self, id: NodeId) -> bool {
        !self.shape.is_hybrid() && !self.tree[id].was_copied
    }

    /// How many of a run's device blocks are worth copying, and how many of those have no copy.
    pub(super) fn count_worth_copying(&self, id: NodeId) -> (usize, usize) {
        if self.is_dense_and_uncopied(id) {
            let num_blocks = self.tree[id].len() * self.shape.num_full;
            return (num_blocks, num_blocks);
        }
        let (mut num_blocks, mut num_uncopied) = (0, 0);
        for group in 0..self.shape.groups.len() {
            let pairs = self.tree.blocks(id, group).iter().zip(self.tree.host_blocks(id, group));
            for (_, copy) in pairs.filter(|(block, _)| self.is_worth_copying(**block)) {
                num_blocks += 1;
                num_uncopied += usize::from(copy.is_null());
            }
        }
        (num_blocks, num_uncopied)
    }

    /// Takes host blocks for a leaving run, from its start, unless that would drop a run that ranks
    /// higher.
    fn plan_copies(&mut self, id: NodeId, num_uncopied: usize, copies: &mut HostCopies) {
        if !self.make_room_for(id, num_uncopied) {
            return;
        }
        let (parent, start) = (self.tree[id].parent, self.tree[id].start);
        self.tree[parent].precedes_copies = true;
        let (num_groups, before) = (self.shape.groups.len(), copies.blocks.len());
        let has_room = self.host.num_free() >= num_uncopied;
        let len = if has_room { usize::MAX } else { self.host.num_free() / num_groups };
        for group in 0..num_groups {
            let (originals, mut mask) = (self.tree.blocks(id, group), 0);
            if has_room && self.is_dense_and_uncopied(id) {
                mask = (1 << originals.len()) - 1;
                copies
                    .blocks
                    .extend(originals.iter().map(|&original| (original, self.host.take())));
            } else {
                let pairs = originals.iter().zip(self.tree.host_blocks(id, group));
                for (offset, (&original, copy)) in pairs.enumerate().take(len) {
                    if copy.is_null() && self.is_worth_copying(original) {
                        mask |= 1 << offset;
                        copies.blocks.push((original, self.host.take()));
                    }
                }
            }
            copies.rows.extend((mask != 0).then_some(RunCopies {
                node: id,
                group: group as u32,
                start,
                mask,
            }));
        }
        self.host.missed_blocks += num_uncopied.saturating_sub(copies.blocks.len() - before) as u64;
    }

    /// Frees `wanted` host blocks, or as many as it can. Stops and returns false if host memory's
    /// next victim ranks higher than the run `id`.
    fn make_room_for(&mut self, id: NodeId, wanted: usize) -> bool {
        while self.host.num_free() < wanted {
            if let Some(in_both) = self.host.in_both.pop_front() {
                self.tree[in_both].is_listed_in_both = false;
                let run = &self.tree[in_both];
                if run.location == Location::Device {
                    self.free_host_blocks(in_both, run.start, |original| !original.is_null());
                }
                continue;
            }
            let Some(victim) = self.victim(Location::Host) else { break };
            let run = &self.tree[id];
            // Without this run, the copies of those after it would be of no use.
            let is_needed = run.precedes_copies && run.num_children > 0;
            if !is_needed && self.eviction_key(id) < self.eviction_key(victim) {
                return false;
            }
            self.drop_from_host(victim, wanted - self.host.num_free());
        }
        true
    }

    /// What the queues order leaves by.
    fn eviction_key(&self, id: NodeId) -> (u16, f32, u64) {
        let eviction = &self.tree[id].eviction;
        let age = usage::micros(self.now).saturating_sub(eviction.released_micros);
        let value = self.policy.value(eviction.mark.class, Duration::from_micros(age));
        (eviction.highest.level, value, eviction.tick)
    }

    /// Shortens a leaf in host memory by at least one position, until `count` blocks have gone.
    pub(super) fn drop_from_host(&mut self, id: NodeId, count: usize) {
        let run = &self.tree[id];
        let (parent, start, rank) = (run.parent, run.start, run.eviction.rank());
        let (mut new_end, mut num_dropped) = (run.end, 0);
        let rows = (0..self.shape.groups.len()).flat_map(|group| self.tree.host_blocks(id, group));
        let num_copies = rows.filter(|copy| !copy.is_null()).count();
        if num_copies <= count {
            (new_end, num_dropped) = (start, num_copies);
        }
        while new_end > start && num_dropped < count {
            new_end -= 1;
            let has = |group: &usize| {
                !self.tree.host_blocks(id, *group)[(new_end - start) as usize].is_null()
            };
            num_dropped += (0..self.shape.groups.len()).filter(has).count();
        }
        self.host.evicted_blocks += num_dropped as u64;
        self.dequeue(id);
        self.cut(id, new_end);
        let rest = if new_end > start { id } else { parent };
        self.prune_and_queue_with_host(rest);
        self.continue_with(rest, Location::Host, rank);
    }

    /// Lists the finished `copies` of a row beside their originals, and tells `listed` the run and the
    /// position of each. One that is not `is_copied`, or is of no more use, is freed.
    #[inline]
    pub(crate) fn list_copies(
        &mut self,
        row: RunCopies,
        copies: &[(BlockId, BlockId)],
        is_copied: impl Fn(usize) -> bool,
        mut listed: impl FnMut(NodeId, u32, BlockId),
    ) {
        let (mut positions, mut at) = (row.positions(), 0);
        let mut next = positions.next();
        // The run may have been split meanwhile.
        while let Some(first) = next {
            let id = self.tree.ancestor_reaching(row.node, first + 1);
            let run = &mut self.tree[id];
            let (start, end, is_valid) = (run.start, run.end, !run.eviction.is_invalid);
            run.was_copied = true;
            if run.location == Location::Device
                && !std::mem::replace(&mut run.is_listed_in_both, true)
            {
                self.host.in_both.push_back(id);
            }
            let (_, cells) = self.tree.both_blocks_mut(id, row.group as usize);
            while let Some(position) = next.filter(|&position| position < end) {
                let ((_, copy), offset) = (copies[at], (position - start) as usize);
                if is_copied(at) && is_valid && cells[offset].is_null() {
                    cells[offset] = copy;
                    listed(id, position, copy);
                } else {
                    self.host.missed_blocks += u64::from(is_valid && cells[offset].is_null());
                    self.host.release(copy);
                }
                (next, at) = (positions.next(), at + 1);
            }
        }
    }
}
