//! Taking blocks with bad bytes out of the index, and everything that was computed from them.
//!
//! A run that a sequence holds cannot be freed, so it is marked invalid. No lookup, event or tier
//! sees it from then on, nothing is added after it, and it is dropped once it is unheld.

use super::{EvictionState, Index, Location, NodeId, usage};
use crate::BlockId;

impl Index {
    /// Invalidates each position that lists a bad block, and each in `places`, which names it by a
    /// run on whose path it lies. It takes time in proportion to the pool.
    pub(crate) fn invalidate(
        &mut self,
        is_bad: impl Fn(BlockId) -> bool,
        places: &[(NodeId, u32)],
    ) {
        self.cross_cache.evict_if(&mut self.blocks, &is_bad);
        let mut places = places.to_vec();
        for id in self.tree.runs() {
            let groups = 0..self.shape.groups.len();
            let bad = groups
                .filter_map(|group| self.tree.blocks(id, group).iter().position(|&b| is_bad(b)));
            places.extend(bad.min().map(|offset| (id, self.tree[id].start + offset as u32)));
        }

        for (id, position) in &mut places {
            *position = self.tree.outside_spans(*id, *position);
        }

        // A split leaves the second part its id, so that the places still to come stay right.
        for &(id, position) in &places {
            self.split_at(id, position);
        }
        let firsts =
            Vec::from_iter(places.iter().map(|&(id, at)| self.tree.ancestor_reaching(id, at + 1)));

        let mut runs = Vec::from_iter(self.tree.runs());
        let mut is_doomed = vec![false; runs.last().map_or(0, |id| id.index() + 1)];
        firsts.iter().for_each(|id| is_doomed[id.index()] = true);
        runs.sort_by_key(|&id| self.tree[id].start);
        runs.retain(|&id| {
            is_doomed[id.index()] |= is_doomed[self.tree[id].parent.index()];
            is_doomed[id.index()] && !self.tree[id].eviction.is_invalid
        });

        for &id in runs.iter().rev() {
            if self.tree[id].location != Location::Host {
                self.events.removed(&self.tree, id, self.tree[id].start);
            }
            if self.host.is_on() {
                self.free_host_blocks(id, self.tree[id].start, |_| true);
            }
            self.dequeue(id);
            let run = &mut self.tree[id];
            usage::forget(&mut *self.policy)(run.eviction.reuse_stats(), run.len() as u32);
            run.eviction = EvictionState::invalid();
        }
        for &id in runs.iter().rev() {
            // Pruning a child may have dropped its parent already.
            if self.tree[id].len() > 0 {
                self.prune_and_queue(id);
            }
        }
    }

    /// The last valid run on the path to `id`.
    #[inline]
    pub(crate) fn last_valid(&self, id: NodeId) -> NodeId {
        self.tree.path(id).find(|&id| !self.tree[id].eviction.is_invalid).unwrap_or(NodeId::ROOT)
    }
}
