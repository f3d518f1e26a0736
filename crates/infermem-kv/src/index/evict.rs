//! Taking blocks out of the index: always from the tail, so that what stays is still a prefix.
//!
//! The order is: window blocks and checkpoints that are unlikely to be hit; then the tree's leaves
//! as the policy ranks them, with cross attention's entries in between by age; and last the likely
//! blocks of runs that are still held.

use std::time::Duration;

use super::{Index, Location, NodeId, usage};
use crate::{BlockId, blocks::HitChance};

impl Index {
    /// Evicts until `wanted` blocks are free. The caller has checked that so many are available.
    #[inline]
    pub(crate) fn make_free(&mut self, wanted: usize) {
        let before = self.blocks.free.len();
        while self.blocks.free.len() < wanted {
            if let Some(block) = self.blocks.idle.oldest(HitChance::Unlikely) {
                self.evict_block(block);
                continue;
            }
            let leaf = self.next_to_evict();
            let tick = leaf.map_or(u64::MAX, |leaf| self.tree[leaf].eviction.tick);
            if self.cross_cache.is_idle_since(tick) {
                self.cross_cache.evict_oldest(&mut self.blocks);
            } else if let Some(leaf) = leaf {
                self.evict(leaf, wanted);
            } else {
                let block = self.blocks.idle.oldest(HitChance::Likely);
                self.evict_block(block.expect("the caller counted the available blocks"));
            }
        }
        let num_evicted = self.blocks.free.len() - before;
        self.evicted_blocks += num_evicted as u64;
        self.host.margin.evicted_blocks += num_evicted;
    }

    #[inline]
    fn next_to_evict(&mut self) -> Option<NodeId> {
        let leaving = if self.host.is_on() { self.victim(Location::Leaving) } else { None };
        leaving.or_else(|| self.victim(Location::Device))
    }

    /// Evicts from a leaf of the device, towards `wanted` free blocks.
    #[inline]
    fn evict(&mut self, leaf: NodeId, wanted: usize) {
        if !self.host.is_on() {
            return self.shrink(leaf, wanted);
        }
        // A leaving run goes whole. Any other gives up no more than it must.
        let (run, missing) = (&self.tree[leaf], wanted - self.blocks.free.len());
        let new_end = self.end_after_freeing(leaf, missing);
        if run.location == Location::Device && new_end > run.start && new_end < run.end {
            self.split_at(leaf, new_end);
        }
        self.evict_from_device(leaf);
    }

    /// Moves the clock forward and drops what has expired.
    pub(crate) fn advance(&mut self, now: Duration) {
        if now <= self.now {
            return;
        }
        self.now = now;

        let now = usage::micros(now);
        for location in [Location::Host, Location::Leaving, Location::Device] {
            while let Some(leaf) = self.queue(location).expired(now) {
                self.prune_and_queue(leaf);
            }
        }
    }

    /// Empties the device, and host memory unless it `keeps_host`. Nothing may be held.
    pub(crate) fn clear(&mut self, keeps_host: bool) {
        let (logging, stats) = (self.events.pause(), self.host.stats());
        self.save_queues.clear();
        while let Some(leaf) = self.next_to_evict() {
            self.evict(leaf, usize::MAX);
        }
        while !keeps_host && let Some(leaf) = self.victim(Location::Host) {
            self.drop_from_host(leaf, usize::MAX);
        }
        for id in Vec::from_iter(self.tree.runs()) {
            self.tree[id].is_unannounced = true;
        }
        self.host.margin = Default::default();
        (self.host.evicted_blocks, self.host.missed_blocks) =
            (stats.evicted_blocks, stats.missed_blocks);
        self.cross_cache.evict_if(&mut self.blocks, |_| true);
        self.history.clear(usage::forget(&mut *self.policy));
        self.events.resume_cleared(logging);
    }

    /// If `id` has become an idle leaf, drops its expired or empty positions and queues the rest
    /// for eviction.
    pub(super) fn prune_and_queue(&mut self, id: NodeId) {
        if self.host.is_on() { self.prune_and_queue_with_host(id) } else { self.shrink(id, 0) }
    }

    /// Evicts from the tail of `id` until `wanted` blocks are free, going on through its ancestors
    /// as long as they rank the same as `id`.
    fn shrink(&mut self, mut id: NodeId, wanted: usize) {
        let rank = |index: &Self, id| index.tree[id].eviction.rank();
        let victim_rank = rank(self, id);
        let now = usage::micros(self.now);
        while self.tree[id].is_idle_leaf() {
            if self.tree[id].eviction.highest.has_expired(now) {
                self.leaves.remove(id);
                self.tree[id].eviction.drop_expired_priority(now);
            }
            let run = &self.tree[id];
            let (parent, start, end) = (run.parent, run.start, run.end);
            let missing = wanted.saturating_sub(self.blocks.free.len());
            let new_end = if run.eviction.highest.has_expired(now) {
                start
            } else {
                self.end_after_freeing(id, if rank(self, id) == victim_rank { missing } else { 0 })
            };
            if new_end < end {
                self.cut(id, new_end);
            }
            if new_end > start {
                self.leaves.insert(id, &self.tree[id].eviction, true);
                if wanted > 0 && rank(self, id) == victim_rank {
                    self.leaves.continue_with(id);
                }
                return;
            }
            self.leaves.remove(id);
            id = parent;
        }
    }

    /// Where a leaf ends once it has given up `count` blocks, and any positions that have none.
    #[inline]
    fn end_after_freeing(&self, id: NodeId, mut count: usize) -> u32 {
        let run = &self.tree[id];
        if self.shape.groups.len() == 1 && self.shape.num_full == 1 {
            return run.end - count.min(run.len()) as u32;
        }
        for position in (run.start..run.end).rev() {
            let is_present = |group: &usize| !self.tree.block_at(id, *group, position).is_null();
            let num_present = (0..self.shape.groups.len()).filter(is_present).count();
            if count == 0 && num_present > 0 {
                return position + 1;
            }
            count = count.saturating_sub(num_present);
        }
        run.start
    }

    /// Frees the positions of an idle leaf from `new_end` on.
    #[inline]
    pub(super) fn cut(&mut self, id: NodeId, new_end: u32) {
        if self.tree[id].location != Location::Host {
            self.free_device_blocks(id, new_end);
        }
        if self.host.is_on() {
            self.free_host_blocks(id, new_end, |_| true);
            if new_end == self.tree[id].start {
                self.relocate(id, Location::Host);
            }
        }
        let run = &self.tree[id];
        let kept = (new_end - run.start) as usize;
        if run.eviction.tick > 0 {
            let (fingerprints, reuse_stats) =
                (&self.tree.fingerprints(id)[kept..], run.eviction.reuse_stats());
            let same_run = self.tree.offset(run.end) != 0;
            self.history.record(
                run.end,
                fingerprints,
                reuse_stats,
                same_run,
                usage::forget(&mut *self.policy),
            );
        }
        self.tree.shorten(id, new_end);
    }

    /// Frees the device blocks of an idle run from `position` on. They stay listed.
    #[inline]
    pub(super) fn free_device_blocks(&mut self, id: NodeId, position: u32) {
        let run = &self.tree[id];
        let kept = (position - run.start) as usize;
        self.idle_positions -= run.len() - kept;
        if self.save_queues.is_on() {
            // A block that has expired, or is invalid, is no loss.
            let is_wanted = !run.eviction.highest.has_expired(usage::micros(self.now));
            let has_unsaved = is_wanted && self.save_queues.flags(id).unsaved != 0;
            for group in (0..self.shape.groups.len()).take_while(|_| has_unsaved) {
                for &block in &self.tree.blocks(id, group)[kept..] {
                    self.save_queues.evicted(block, self.is_worth_copying(block));
                }
            }
            self.save_queues.shortened(&self.tree, id, position);
        }
        for (index, group) in self.shape.groups.iter().enumerate() {
            let blocks = &self.tree.blocks(id, index)[kept..];
            if group.keeps_every_block() {
                self.blocks.free.push_run(blocks);
            } else {
                blocks.iter().filter(|b| !b.is_null()).for_each(|&b| self.blocks.leave_index(b));
            }
        }
        self.events.removed(&self.tree, id, position);
    }

    /// Frees one idle window block or checkpoint.
    pub(super) fn evict_block(&mut self, block: BlockId) {
        let backlink = self.blocks.idle.backlink(block).expect("only indexed blocks are idle");
        let group = usize::from(backlink.group);
        if self.save_queues.is_on() {
            self.save_queues.evicted(block, backlink.hit_chance == HitChance::Likely);
        }
        if self.host.is_on() && backlink.hit_chance == HitChance::Likely {
            let offset = (backlink.position - self.tree[backlink.node].start) as usize;
            self.host.missed_blocks +=
                u64::from(self.tree.host_blocks(backlink.node, group)[offset].is_null());
        }
        self.blocks.leave_index(block);
        self.tree.set_block(backlink.node, group, backlink.position, BlockId::NULL);
        self.events.emptied(&self.tree, backlink.node, group, backlink.position);
        self.prune_and_queue(backlink.node);
    }
}
