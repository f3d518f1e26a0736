//! Where a run is, when there is host memory besides the device.
//!
//! ```text
//!   root ── Device ── Device ── Leaving ── Leaving ── Host ── Host
//!                        ▲ chosen next        ▲ evicted next     ▲ dropped next
//! ```
//!
//! Along any path the locations come in that order, and a run only moves right from the right-hand
//! end of its stretch. So the device always has a prefix, and host memory has what follows it. Each
//! of the three ends has a queue of leaves, and the one policy ranks all three. A hit moves a path
//! back to `Device`: at once from `Leaving`, and from `Host` when its blocks are loaded or computed.

use super::{Index, NodeId, usage};
use crate::{BlockId, Event, Medium, OffloadedBlock, eviction::LeafQueue};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    /// On the device, to stay for now. Host memory may still have an earlier copy.
    Device,
    /// On the device and chosen for eviction. It has been copied, is being, or is not worth it.
    Leaving,
    /// No longer on the device. A block that was not copied in time is null.
    Host,
}

impl Index {
    /// The queue in which a run at this location waits once it is a leaf there.
    pub(super) fn queue(&mut self, location: Location) -> &mut LeafQueue {
        match location {
            Location::Device => &mut self.leaves,
            Location::Leaving => &mut self.host.leaving,
            Location::Host => &mut self.host.leaves,
        }
    }

    #[inline]
    pub(super) fn dequeue(&mut self, id: NodeId) {
        self.queue(self.tree[id].location).remove(id);
    }

    /// Queues a run that nobody holds, if none of its children is at its own location.
    #[inline]
    pub(super) fn enqueue(&mut self, id: NodeId) {
        let run = &self.tree[id];
        if run.holds == 0 && run.is_leaf_of_its_location() {
            let (location, eviction, may_expire) =
                (run.location, run.eviction, run.num_children == 0);
            self.queue(location).insert(id, &eviction, may_expire);
        }
    }

    /// The leaf at this location to evict next.
    pub(super) fn victim(&mut self, location: Location) -> Option<NodeId> {
        let queue = match location {
            Location::Device => &mut self.leaves,
            Location::Leaving => &mut self.host.leaving,
            Location::Host => &mut self.host.leaves,
        };
        queue.victim(&self.tree, &*self.policy, usage::micros(self.now))
    }

    /// Makes `id` the next victim at `location`, if it is queued there and has the `rank` of the
    /// last victim.
    pub(super) fn continue_with(&mut self, id: NodeId, location: Location, rank: usage::Rank) {
        if self.tree[id].eviction.rank() == rank && self.queue(location).contains(id) {
            self.queue(location).continue_with(id);
        }
    }

    /// [`prune_and_queue`](Self::prune_and_queue) for a cache that has host memory.
    pub(super) fn prune_and_queue_with_host(&mut self, mut id: NodeId) {
        let now = usage::micros(self.now);
        while self.tree[id].is_idle_leaf() {
            self.dequeue(id);
            self.tree[id].eviction.drop_expired_priority(now);
            let run = &self.tree[id];
            let (parent, start, end) = (run.parent, run.start, run.end);
            let has_expired = run.eviction.highest.has_expired(now);
            let new_end = if has_expired { start } else { self.end_of_blocks(id) };
            if new_end < end {
                self.cut(id, new_end);
            }
            if new_end > start {
                break;
            }
            id = parent;
        }
        self.enqueue(id);
    }

    /// Where a run ends without its last positions that have no block anywhere.
    fn end_of_blocks(&self, id: NodeId) -> u32 {
        let len_of = |row: &[BlockId]| row.iter().rposition(|b| !b.is_null()).map_or(0, |i| i + 1);
        let lens = (0..self.shape.groups.len()).map(|group| {
            len_of(self.tree.blocks(id, group)).max(len_of(self.tree.host_blocks(id, group)))
        });
        self.tree[id].start + lens.max().unwrap_or(0) as u32
    }

    /// Frees the device blocks of an idle run that has no child on the device.
    pub(super) fn evict_from_device(&mut self, id: NodeId) {
        self.dequeue(id);
        let run = &self.tree[id];
        let (parent, start, location, rank) =
            (run.parent, run.start, run.location, run.eviction.rank());
        if location == Location::Device {
            let (num_blocks, num_uncopied) = self.count_worth_copying(id);
            self.host.margin.shortfall_blocks += num_blocks;
            self.host.missed_blocks += num_uncopied as u64;
        } else if !run.was_copied {
            self.host.evicted_blocks += self.count_worth_copying(id).1 as u64;
        }
        if self.save_queues.is_on() {
            self.tree[id].unsaved_tiers = self.save_queues.flags(id).unsaved;
        }
        self.free_device_blocks(id, start);
        for group in 0..self.shape.groups.len() {
            self.tree.blocks_mut(id, group).fill(BlockId::NULL);
        }
        self.relocate(id, Location::Host);
        self.enqueue(parent);
        if self.tree[id].num_children == 0 {
            self.prune_and_queue_with_host(id);
        }
        self.continue_with(parent, location, rank);
    }

    /// Changes the location of a run that is in no queue.
    pub(super) fn relocate(&mut self, id: NodeId, location: Location) {
        let num_blocks = std::mem::take(&mut self.tree[id].leaving_blocks) as usize;
        self.host.leaving_blocks -= num_blocks;
        self.host.idle_leaving_blocks -= if self.tree[id].holds == 0 { num_blocks } else { 0 };
        self.tree.relocate(id, location);
    }

    /// Keeps the held run `id`, and the path to it, on the device.
    #[inline]
    pub(crate) fn keep_on_device(&mut self, mut id: NodeId) {
        while self.tree[id].location != Location::Device {
            self.relocate(id, Location::Device);
            if !std::mem::replace(&mut self.tree[id].is_listed_in_both, true) {
                self.host.in_both.push_back(id);
            }
            id = self.tree[id].parent;
        }
    }

    /// Keeps a run in host memory, and so the path to it, until [`unprotect`](Self::unprotect).
    /// No other hold may come or go on it in between.
    pub(crate) fn protect(&mut self, id: NodeId) {
        self.dequeue(id);
        self.tree[id].holds += 1;
    }

    pub(crate) fn unprotect(&mut self, id: NodeId) {
        self.tree[id].holds -= 1;
        self.prune_and_queue(id);
    }

    /// Brings a run from host memory back into the device's index, as an idle one. The caller
    /// holds it and fills in the block ids.
    pub(super) fn promote_to_device(&mut self, id: NodeId) {
        self.dequeue(id);
        self.keep_on_device(id);
        self.idle_positions += self.tree[id].len();
        let (start, keys) = (self.tree[id].start, self.tree[id].keys.as_ref());
        self.events.stored(&self.tree, id, start, self.tree.keyed_tokens(id), keys);
        if std::mem::take(&mut self.tree[id].is_unannounced) && self.events.is_on() {
            let mut blocks = Vec::new();
            for (offset, position) in (start..self.tree[id].end).enumerate() {
                let entry = self.events.entry(&self.tree, id, position);
                for group in 0..self.shape.groups.len() {
                    let tag = u64::from(self.tree.host_blocks(id, group)[offset].0);
                    blocks.extend((tag > 0).then_some(OffloadedBlock { entry, group, tag }));
                }
            }
            self.events.pending.push(Event::Offloaded { medium: Medium::Host, blocks });
        }
    }

    /// Frees the host blocks of a run from `position` on for which `is_unwanted`, which is given
    /// the device's block at the same position.
    pub(super) fn free_host_blocks(
        &mut self,
        id: NodeId,
        position: u32,
        is_unwanted: impl Fn(&BlockId) -> bool,
    ) {
        let (skipped, mut tags) = ((position - self.tree[id].start) as usize, Vec::new());
        let has_events = self.events.is_on();
        for group in 0..self.shape.groups.len() {
            let (on_device, on_host) = self.tree.both_blocks_mut(id, group);
            for (original, copy) in on_device[skipped..].iter().zip(&mut on_host[skipped..]) {
                if !copy.is_null() && is_unwanted(original) {
                    if has_events {
                        tags.push(u64::from(copy.0));
                    }
                    self.host.release(std::mem::replace(copy, BlockId::NULL));
                }
            }
        }
        self.log_dropped(Medium::Host, tags);
    }
}
