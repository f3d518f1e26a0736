//! Choosing the runs to copy to host memory, and making room for them there.

use std::time::Duration;

use super::{Index, Location, NodeId, usage};
use crate::{BlockId, blocks::Worth};

/// Copies start once the margin is short by this share of itself, so that they come in batches.
const BATCHES_IN_MARGIN: usize = 16;

/// One device block to copy to host memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HostCopy {
    /// A held run on whose path the block lies.
    pub(crate) node: NodeId,
    pub(crate) position: u32,
    pub(crate) group: u32,
    pub(crate) on_device: BlockId,
    pub(crate) on_host: BlockId,
}

impl Index {
    /// The device blocks that can be reused at no loss, now or once their copies have ended.
    fn num_ready(&self) -> usize {
        self.blocks.free.len() + self.blocks.idle.num_spare() + self.host.leaving_blocks
    }

    /// Whether `num_blocks` can be taken now at no loss, or as many as could be taken at all.
    pub(crate) fn has_ready(&self, num_blocks: usize) -> bool {
        let held_blocks = self.host.leaving_blocks - self.host.idle_leaving_blocks;
        self.num_ready() - held_blocks >= num_blocks.min(self.num_available())
    }

    /// Marks the next runs to be evicted as leaving, until the margin or `wanted` blocks are ready.
    /// Gives the copies that they need, with the runs that those hold.
    pub(crate) fn choose_copies(
        &mut self,
        wanted: usize,
        max_blocks: usize,
    ) -> (Vec<NodeId>, Vec<HostCopy>) {
        let margin =
            self.host.margin.update(self.shape.num_blocks as usize, self.host.num_blocks());
        let is_short = self.num_ready() + margin / BATCHES_IN_MARGIN < margin;
        let target = wanted.max(if is_short { margin } else { 0 });
        let (mut runs, num_blocks) = self.choose_runs(target, max_blocks);
        // Making room may drop what follows a run, which must not take the run with it.
        runs.iter().for_each(|&id| self.hold(id));
        let mut copies = Vec::with_capacity(num_blocks);
        let mut unneeded = Vec::new();
        runs.retain(|&id| {
            let before = copies.len();
            self.plan_copies(id, &mut copies);
            unneeded.extend((copies.len() == before).then_some(id));
            copies.len() > before
        });
        unneeded.into_iter().for_each(|id| self.unhold(id));
        (runs, copies)
    }

    /// Marks runs as leaving until `target` blocks are ready, and further while host memory has
    /// free room. Gives them, each after its children, and how many blocks they have to copy.
    fn choose_runs(&mut self, target: usize, max_blocks: usize) -> (Vec<NodeId>, usize) {
        let (mut runs, mut total) = (Vec::new(), 0);
        while total < max_blocks
            && (self.num_ready() < target || total < self.host.num_free())
            && let Some(id) = self.victim(Location::Device)
        {
            let (num_blocks, num_uncopied) = self.count_worth_copying(id);
            let is_free_room = total + num_uncopied <= self.host.num_free();
            let leaving_blocks = self.host.leaving_blocks;
            let fits = leaving_blocks == 0 || leaving_blocks + num_blocks <= self.host.num_blocks();
            if !(is_free_room || fits && self.num_ready() < target) {
                break;
            }
            let (parent, rank) = (self.tree[id].parent, self.tree[id].standing.rank());
            self.dequeue(id);
            self.relocate(id, Location::Leaving);
            self.tree[id].leaving_blocks = num_blocks as u32;
            self.host.leaving_blocks += num_blocks;
            self.host.idle_leaving_blocks += num_blocks;
            self.enqueue(parent);
            self.continue_with(parent, Location::Device, rank);
            runs.push(id);
            total += num_uncopied;
        }
        (runs, total)
    }

    /// Whether a listed block is likely to be part of a hit.
    #[inline]
    pub(crate) fn is_worth_copying(&self, block: BlockId) -> bool {
        !block.is_null() && self.blocks.idle.home(block).is_none_or(|it| it.worth == Worth::Kept)
    }

    /// How many of a run's device blocks are worth copying, and how many of those have no copy.
    pub(super) fn count_worth_copying(&self, id: NodeId) -> (usize, usize) {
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

    /// Takes host blocks for a leaving run, from its start, unless what they hold is worth more.
    fn plan_copies(&mut self, id: NodeId, copies: &mut Vec<HostCopy>) {
        if !self.make_room_for(id, self.count_worth_copying(id).1) {
            return;
        }
        let (parent, start, end) = (self.tree[id].parent, self.tree[id].start, self.tree[id].end);
        self.tree[parent].precedes_copies = true;
        for position in start..end {
            for group in 0..self.shape.groups.len() {
                let on_device = self.tree.block_at(id, group, position);
                let copy = self.tree.host_blocks(id, group)[(position - start) as usize];
                if !copy.is_null() || !self.is_worth_copying(on_device) {
                    continue;
                }
                if self.host.num_free() == 0 {
                    self.host.missed_blocks += 1;
                    continue;
                }
                let (group, on_host) = (group as u32, self.host.take());
                copies.push(HostCopy { node: id, position, group, on_device, on_host });
            }
        }
    }

    /// Frees `wanted` host blocks, or as many as it can. It stops, and gives false, if the next to
    /// go would be worth more than the run `id`.
    fn make_room_for(&mut self, id: NodeId, wanted: usize) -> bool {
        while self.host.num_free() < wanted {
            if let Some(doubled) = self.host.doubled.pop_front() {
                self.tree[doubled].is_doubled = false;
                let run = &self.tree[doubled];
                if run.location == Location::Device {
                    self.free_host_blocks(doubled, run.start, |original| !original.is_null());
                }
                continue;
            }
            let Some(victim) = self.victim(Location::Host) else { break };
            let run = &self.tree[id];
            // Without this run, the copies of those after it would be of no use.
            let is_needed = run.precedes_copies && run.num_children > 0;
            if !is_needed && self.worth(id) < self.worth(victim) {
                return false;
            }
            self.drop_from_host(victim, wanted - self.host.num_free());
        }
        true
    }

    /// What the queues order leaves by.
    fn worth(&self, id: NodeId) -> (u16, f32, u64) {
        let standing = &self.tree[id].standing;
        let age = usage::micros(self.now).saturating_sub(standing.released_micros);
        let value = self.policy.value(standing.mark.class, Duration::from_micros(age));
        (standing.highest.level, value, standing.tick)
    }

    /// Shortens a leaf in host memory by at least one position, until `count` blocks have gone.
    pub(super) fn drop_from_host(&mut self, id: NodeId, count: usize) {
        let run = &self.tree[id];
        let (parent, start, rank) = (run.parent, run.start, run.standing.rank());
        let (mut new_end, mut num_dropped) = (run.end, 0);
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
        self.settle_anywhere(rest);
        self.continue_with(rest, Location::Host, rank);
    }

    /// Lists a finished copy beside its original, and gives the run that has them. A copy that is
    /// of no more use is freed.
    #[inline]
    pub(crate) fn list_copy(&mut self, copy: HostCopy, is_copied: bool) -> Option<NodeId> {
        let HostCopy { position, on_device, on_host, .. } = copy;
        // The run may have been split, and a window block evicted and computed again, meanwhile.
        let id = self.tree.ancestor_reaching(copy.node, position + 1);
        let (offset, is_invalid) =
            ((position - self.tree[id].start) as usize, self.tree[id].standing.is_invalid);
        let (originals, copies) = self.tree.both_blocks_mut(id, copy.group as usize);
        if !is_copied || is_invalid || originals[offset] != on_device || !copies[offset].is_null() {
            self.host.release(on_host);
            return None;
        }
        copies[offset] = on_host;
        let run = &mut self.tree[id];
        if run.location == Location::Device && !std::mem::replace(&mut run.is_doubled, true) {
            self.host.doubled.push_back(id);
        }
        Some(id)
    }
}
