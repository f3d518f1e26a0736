//! Finding the longest prefix that is cached and that every group can serve.

use super::{Index, NodeId};
use crate::{BlockId, Group, prompt::Keys};

/// The result of a lookup, in blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    /// The last run that matched, wholly or in part.
    pub(crate) node: NodeId,
    /// Blocks whose tokens and keys are in the index.
    pub(crate) matched: u32,
    /// Those of them that can be served.
    pub(crate) hit: u32,
}

impl Index {
    pub(crate) fn lookup(&self, tokens: &[u32], keys: &Keys) -> Found {
        let block_size = self.shape.block_size as usize;
        let (mut node, mut matched) = (NodeId::ROOT, 0);
        while matched == self.tree[node].end
            && let Some(next) =
                self.tree.follow(node, &tokens[matched as usize * block_size..], keys)
        {
            (node, matched) = next;
        }
        Found { node, matched, hit: self.longest_servable(node, matched) }
    }

    /// The greatest number of blocks, up to `end` on the path to `node`, that every group can
    /// continue from.
    pub(crate) fn longest_servable(&self, mut node: NodeId, mut end: u32) -> u32 {
        // Shortening the prefix for one group moves the window of another, so repeat until still.
        loop {
            let before = end;
            for (index, group) in self.shape.partial_groups() {
                node = self.tree.ancestor_reaching(node, end);
                end = self.longest_for_group(node, end, index, group);
            }
            if end == before {
                return end;
            }
        }
    }

    fn longest_for_group(&self, node: NodeId, mut end: u32, index: usize, group: Group) -> u32 {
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
        self.tree.path(node).flat_map(move |id| {
            let run = &self.tree[id];
            (run.start..run.end.min(end))
                .rev()
                .map(move |at| (at, self.tree.block_at(id, group, at)))
        })
    }

    /// Fills `table[first..]` from the path to `node`.
    pub(crate) fn read_table(&self, node: NodeId, group: usize, first: u32, table: &mut [BlockId]) {
        let end = table.len() as u32;
        for id in self.tree.path(node).take_while(|&id| self.tree[id].end > first) {
            let run = &self.tree[id];
            let (from, to) = (run.start.max(first), run.end.min(end));
            if from < to {
                let cells = (from - run.start) as usize..(to - run.start) as usize;
                table[from as usize..to as usize]
                    .copy_from_slice(&self.tree.blocks(id, group)[cells]);
            }
        }
    }
}
