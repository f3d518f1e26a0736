//! Finding the longest prefix that is cached and that every group can serve.

use super::{Index, Location, NodeId};
use crate::{BlockId, Group, prompt::Keys};

/// The result of a lookup, in blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    /// The last run that matched, wholly or in part.
    pub(crate) node: NodeId,
    /// Blocks whose tokens and keys are in the index.
    pub(crate) matched: u32,
    /// How many of the matched blocks are on the device.
    pub(crate) on_device: u32,
    /// How many of the blocks on the device every group can continue from.
    pub(crate) hit: u32,
}

impl Index {
    pub(crate) fn lookup(&self, tokens: &[u32], keys: &Keys, max_hit_tokens: usize) -> Found {
        let block_size = self.shape.block_size as usize;
        let found = self.follow(NodeId::ROOT, tokens, keys);
        let mut hit = (found.on_device as usize).min(max_hit_tokens / block_size) as u32;
        loop {
            hit = self.longest_servable(found.node, hit);
            match keys.outside_spans(hit, self.shape.block_size) {
                end if end == hit => return Found { hit, ..found },
                end => hit = end,
            }
        }
    }

    /// Matches a sequence's `tokens` beyond the device's run `node`, which is taken as the hit.
    #[inline]
    pub(crate) fn follow(&self, node: NodeId, tokens: &[u32], keys: &Keys) -> Found {
        let (block_size, hit) = (self.shape.block_size as usize, self.tree[node].end);
        let mut found = Found { node, matched: hit, on_device: hit, hit };
        while found.matched == self.tree[found.node].end
            && let Some(rest) = tokens.get(found.matched as usize * block_size..)
            && let Some(next) = self.tree.follow(found.node, rest, keys)
        {
            (found.node, found.matched) = next;
            if self.tree[found.node].location != Location::Host {
                found.on_device = found.matched;
            }
        }
        found
    }

    /// The first position of `tokens` that the device lacks beyond the run `last`, and a hash of the
    /// prefix that ends there.
    pub(crate) fn first_missing(
        &self,
        mut last: NodeId,
        tokens: &[u32],
        keys: &Keys,
    ) -> (u32, u32) {
        let (block_size, mut end) = (self.shape.block_size as usize, self.tree[last].end);
        let rest = |end: u32| tokens.get(end as usize * block_size..).unwrap_or(&[]);
        while end == self.tree[last].end
            && let Some(next) = self.tree.follow(last, rest(end), keys)
            && self.tree[next.0].location != Location::Host
        {
            (last, end) = next;
        }
        let known = &self.tree.fingerprints(last)[..(end - self.tree[last].start) as usize];
        let mut hash = [known.last().copied().unwrap_or(0)];
        if rest(end).len() >= block_size {
            super::history::fingerprint(hash[0], keys.at(end).0, rest(end), block_size, &mut hash);
        }
        (end, hash[0])
    }

    /// The greatest number of blocks, up to `end` on the path to `node`, that every group can
    /// continue from.
    pub(crate) fn longest_servable(&self, mut node: NodeId, mut end: u32) -> u32 {
        // Shortening the prefix for one group moves the window of another, so repeat until nothing
        // changes.
        loop {
            let before = end;
            for (index, group) in self.shape.sparse_groups() {
                node = self.tree.ancestor_reaching(node, end);
                end = self.longest_for_group(node, end, index, group);
            }
            if end == before {
                return end;
            }
        }
    }

    fn longest_for_group(&self, node: NodeId, mut end: u32, index: usize, group: Group) -> u32 {
        let sinks = self.blocks_backwards(node, self.shape.sink_blocks(group).min(end), index);
        end = sinks.filter(|(_, block)| block.is_null()).last().map_or(end, |(at, _)| at);
        for (position, block) in self.blocks_backwards(node, end, index) {
            if position < self.shape.first_needed(group, end) {
                break;
            }
            if block.is_null() {
                end = position;
            }
        }
        end
    }

    /// A group's blocks on the path to `node`, from the one before `end` back to the first.
    pub(crate) fn blocks_backwards(
        &self,
        node: NodeId,
        end: u32,
        group: usize,
    ) -> impl Iterator<Item = (u32, BlockId)> {
        let node = if end == 0 { NodeId::ROOT } else { node };
        self.tree.path(node).flat_map(move |id| {
            let run = &self.tree[id];
            (run.start..run.end.min(end))
                .rev()
                .map(move |at| (at, self.tree.block_at(id, group, at)))
        })
    }

    /// Fills a full-attention table from the path to `node`, which ends where the table does.
    pub(crate) fn read_table(&self, node: NodeId, group: usize, table: &mut [BlockId]) {
        for id in self.tree.path(node) {
            let run = &self.tree[id];
            table[run.start as usize..run.end as usize]
                .copy_from_slice(self.tree.blocks(id, group));
        }
    }
}
