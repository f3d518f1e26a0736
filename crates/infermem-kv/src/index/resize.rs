//! Changing the size of the pool.

use std::cmp::Reverse;

use super::{Index, Location, NodeId};
use crate::{BlockId, group::TableKind};

impl Index {
    /// Makes `1..=num_blocks` the pool, together with any higher blocks that are still held.
    pub(crate) fn resize(&mut self, num_blocks: u32) {
        if (num_blocks as usize) < self.blocks.num_ids() - 1 {
            let before = self.blocks.free.len();
            self.evict_above(BlockId(num_blocks));
            self.evicted_blocks += (self.blocks.free.len() - before) as u64;
        }
        self.shape.num_blocks = self.blocks.resize(num_blocks);
        tracing::debug!(num_blocks = self.shape.num_blocks, "resized the pool");
        // Evictions for a resize say nothing about future demand, so the margin must not grow by
        // them.
        self.host.margin.shortfall_blocks = 0;
    }

    /// Evicts every idle block above `last`, and with a full-attention block all that follows it.
    fn evict_above(&mut self, last: BlockId) {
        self.cross_cache.evict_if(&mut self.blocks, |block| block > last);
        for block in (last.0 + 1..self.blocks.num_ids() as u32).map(BlockId) {
            if self.blocks.idle.backlink(block).is_some() && !self.blocks.is_shared(block) {
                self.evict_block(block);
            }
        }

        // Parents come before their children here, and are cut after them.
        let is_idle = |id: &NodeId| self.tree[*id].holds == 0;
        let is_on_device = |id: &NodeId| self.tree[*id].location != Location::Host;
        let mut idle = Vec::from_iter(self.tree.runs().filter(is_idle).filter(is_on_device));
        idle.sort_by_key(|&id| self.tree[id].start);
        let mut is_cut = vec![false; idle.iter().map(|id| id.index() + 1).max().unwrap_or(0)];
        let mut cuts = Vec::new();
        for id in idle {
            let run = &self.tree[id];
            let full = self.shape.groups_of_kind(TableKind::Prefix).map(|(group, _)| group);
            let first_above =
                full.filter_map(|group| self.tree.blocks(id, group).iter().position(|&b| b > last));
            let kept = if is_cut.get(run.parent.index()) == Some(&true) {
                Some(0)
            } else {
                first_above.min()
            };
            if let Some(kept) = kept {
                is_cut[id.index()] = true;
                cuts.push((id, run.start + kept as u32));
            }
        }
        cuts.sort_by_key(|&(_, end)| Reverse(end));
        for (id, end) in cuts {
            // Pruning a child may have dropped an expired parent already.
            if end >= self.tree[id].end {
                continue;
            }
            if self.host.is_on() {
                if end > self.tree[id].start {
                    self.split_at(id, end);
                }
                self.evict_from_device(id);
            } else {
                let rest = if end > self.tree[id].start { id } else { self.tree[id].parent };
                self.leaves.remove(id);
                self.cut(id, end);
                self.prune_and_queue(rest);
            }
        }
    }
}
