//! What the index has of a prompt beyond its hit.

use crate::BlockId;
use crate::index::{Index, NodeId, Tree};
use crate::prompt::Keys;

/// The blocks from the end of the hit to the end of the match, by position and then by group.
pub(super) struct MatchedBlocks {
    start: u32,
    num_groups: usize,
    /// The last run that matches, and how many positions of its path are on the device.
    last: NodeId,
    device_end: u32,
    on_device: Vec<BlockId>,
    on_host: Vec<BlockId>,
}

impl MatchedBlocks {
    /// Lists what matches `tokens` after the run `hit`. Host memory is left out unless `with_host`.
    pub(super) fn new(
        index: &Index,
        hit: NodeId,
        tokens: &[u32],
        keys: &Keys,
        with_host: bool,
    ) -> Self {
        let (tree, num_groups) = (&index.tree, index.shape.groups.len());
        let (found, start) = (index.follow(hit, tokens, keys), tree[hit].end);
        let list = |end: u32, row: fn(&Tree, NodeId, usize) -> &[BlockId]| {
            let mut blocks = vec![BlockId::NULL; (end - start) as usize * num_groups];
            let path = tree.path(tree.ancestor_reaching(found.node, end));
            for id in path.take_while(|&id| id != hit) {
                for group in 0..num_groups {
                    let first = (tree[id].start - start) as usize * num_groups + group;
                    let cells = blocks[first..].iter_mut().step_by(num_groups);
                    cells.zip(row(tree, id, group)).for_each(|(cell, &block)| *cell = block);
                }
            }
            blocks
        };
        let host_end = if with_host && index.host.is_on() { found.matched } else { start };
        Self {
            start,
            num_groups,
            last: found.node,
            device_end: found.on_device,
            on_device: list(found.on_device, Tree::blocks),
            on_host: list(host_end, Tree::host_blocks),
        }
    }

    #[inline]
    pub(super) fn on_device(&self, position: u32, group: usize) -> BlockId {
        self.get(&self.on_device, position, group)
    }

    #[inline]
    pub(super) fn on_host(&self, position: u32, group: usize) -> BlockId {
        self.get(&self.on_host, position, group)
    }

    #[inline]
    pub(super) fn has(&self, position: u32, group: usize) -> bool {
        !self.on_host(position, group).is_null() || !self.on_device(position, group).is_null()
    }

    #[inline]
    fn get(&self, blocks: &[BlockId], position: u32, group: usize) -> BlockId {
        let at = (position - self.start) as usize * self.num_groups + group;
        blocks.get(at).copied().unwrap_or(BlockId::NULL)
    }

    /// Holds the runs beyond the hit that the device has, up to the position `end`, if there are any.
    pub(super) fn hold_on_device(&self, index: &mut Index, end: u32) -> Option<NodeId> {
        let end = end.min(self.device_end);
        (end > self.start).then(|| index.hold_prefix(self.last, end))
    }
}
