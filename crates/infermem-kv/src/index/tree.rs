//! A radix tree of block runs, in flat arenas.
//!
//! A node is a run of consecutive blocks. Runs never cross a multiple of `run_blocks`, so every
//! node fits one fixed-size row of each arena, a block's place in the row follows from its position
//! in the sequence, and splitting costs the same however long the prompt is.
//!
//! An arena has a row for each node, and a row has a *cell* for each block. With runs of up to four
//! blocks, splitting the run of positions 4..8 at 6 gives:
//!
//! ```text
//!   offset         0   1   2   3
//!   new head     [ 4 | 5 |   |   ]
//!   same node    [   |   | 6 | 7 ]
//! ```
//!
//! With draft layers, a block also depends on the next few tokens. A row then has room for that many
//! more, and they are compared with the block's own, so blocks that differ only in them are siblings.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU32,
    ops::{self, Range},
    sync::Arc,
};

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::{EvictionState, Location};
use crate::{
    BlockId, BlockKeys, Media,
    prompt::{Keys, outside_spans},
    shape::Shape,
};

/// The most blocks in a run.
pub(crate) const MAX_RUN_BLOCKS: usize = 16;
/// With large blocks, runs are shortened to about this many tokens so that rows stay small.
const RUN_TOKENS: u32 = 256;

/// The default is the root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeId(pub(crate) u32);

impl NodeId {
    /// The empty prefix.
    pub(crate) const ROOT: Self = Self(0);

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug)]
// Two whole cache lines.
#[repr(align(64))]
pub(crate) struct Node {
    pub(crate) parent: NodeId,
    /// One child, found without hashing. Most runs have no other.
    inline_child: Option<NonZeroU32>,
    pub(crate) num_children: u32,
    /// The run's positions, counted in blocks from the start of the sequence.
    pub(crate) start: u32,
    pub(crate) end: u32,
    /// Sequences that end here, plus held children.
    pub(crate) holds: u32,
    /// The keys of the first block. Any block with keys starts a run.
    pub(crate) keys: Option<Arc<BlockKeys>>,
    pub(crate) eviction: EvictionState,
    /// The prompt length of the last released sequence that used this run, or 0.
    pub(crate) prompt_tokens: u32,
    /// The [weights](Tree::weights) that computed it.
    weights: u32,

    pub(crate) location: Location,
    /// Its children at each of the later locations.
    pub(crate) num_leaving_children: u32,
    pub(crate) num_host_children: u32,
    /// What this run adds to `Host::leaving_blocks`.
    pub(crate) leaving_blocks: u32,
    /// Whether it may have copies in host memory.
    pub(crate) was_copied: bool,
    /// Whether those copies still need an `Offloaded` event, because a `Cleared` event has made
    /// routers forget them.
    pub(crate) is_unannounced: bool,
    /// A bit for each store that had not been given all its blocks when it left the device.
    pub(crate) unsaved_tiers: u8,
    /// Whether a run after it has been copied to host memory.
    pub(crate) precedes_copies: bool,
    /// Whether its id is in `Host::in_both`.
    pub(crate) is_listed_in_both: bool,
}

impl Node {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    /// Whether it can be evicted now.
    #[inline]
    pub(crate) fn is_idle_leaf(&self) -> bool {
        self.holds == 0 && self.num_children == 0
    }

    /// Whether it starts blocks that no other sequence can hit.
    #[inline]
    pub(crate) fn is_private(&self) -> bool {
        self.keys.as_deref().is_some_and(BlockKeys::is_private)
    }

    /// Whether all its children are at later locations.
    #[inline]
    pub(crate) fn is_leaf_of_its_location(&self) -> bool {
        self.num_children
            == match self.location {
                Location::Device => self.num_leaving_children + self.num_host_children,
                Location::Leaving => self.num_host_children,
                Location::Host => 0,
            }
    }

    /// Counts a child at `location` in or out.
    #[inline]
    fn count_child(&mut self, location: Location, change: i32) {
        let count = match location {
            Location::Device => return,
            Location::Leaving => &mut self.num_leaving_children,
            Location::Host => &mut self.num_host_children,
        };
        *count = count.wrapping_add_signed(change);
    }
}

#[derive(Debug)]
pub(crate) struct Tree {
    block_size: usize,
    draft_depth: usize,
    num_groups: usize,
    /// The rows of block ids that a run has: one a group, and with host memory as many again.
    num_rows: usize,
    /// Numbers the model's weights. Only the runs that these computed are found.
    pub(crate) weights: u32,
    /// A power of two.
    run_blocks: usize,
    /// False with the prefix cache off: runs then belong to their sequence and its forks alone.
    searchable: bool,
    nodes: Vec<Node>,
    vacant: Vec<NodeId>,
    tokens: Vec<u32>,
    /// For each group, the blocks present. On the device, full-attention groups have all of theirs.
    blocks: Vec<BlockId>,
    /// For each block, a hash of the whole prefix. It feeds the history and never selects a block.
    fingerprints: Vec<u32>,
    /// The children that are not inline, by parent, first block and keys.
    children: HashTable<NodeId>,
    /// Keyed at random, since users choose the tokens. No result depends on it.
    hasher: RandomState,
    #[cfg(test)]
    pub(crate) force_collisions: bool,
}

impl ops::Index<NodeId> for Tree {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl ops::IndexMut<NodeId> for Tree {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.index()]
    }
}

impl Tree {
    pub(crate) fn new(shape: &Shape, searchable: bool, has_host: bool) -> Self {
        let (block_size, num_groups) = (shape.block_size as usize, shape.groups.len());
        let (draft_depth, num_rows) =
            (shape.draft_depth as usize, num_groups << u8::from(has_host));
        let run_blocks =
            1 << (RUN_TOKENS / shape.block_size).clamp(1, MAX_RUN_BLOCKS as u32).ilog2();
        // Room for a full pool of half-full runs, up to 1 GiB of address space. The arenas grow
        // past that when they must.
        let expected = 2 * shape.num_blocks as usize / (run_blocks * shape.num_full.max(1)) + 16;
        let capacity = expected.min((1 << 28) / (run_blocks * (block_size + num_groups + 8)));
        let mut tree = Self {
            block_size,
            draft_depth,
            num_groups,
            num_rows,
            weights: 0,
            run_blocks,
            searchable,
            nodes: Vec::with_capacity(capacity),
            vacant: Vec::with_capacity(capacity),
            tokens: Vec::with_capacity(capacity * (run_blocks * block_size + draft_depth)),
            blocks: Vec::with_capacity(capacity * run_blocks * num_rows),
            fingerprints: Vec::with_capacity(capacity * run_blocks),
            children: HashTable::with_capacity(capacity.min(1 << 12)),
            hasher: RandomState::new(),
            #[cfg(test)]
            force_collisions: false,
        };
        let root = tree.allocate(NodeId::ROOT, 0, None, EvictionState::default());
        tree[root].holds = 1;
        tree
    }

    pub(crate) fn capacity(&self) -> usize {
        self.nodes.capacity()
    }

    /// One more than the highest id of a run.
    pub(crate) fn num_ids(&self) -> usize {
        self.nodes.len()
    }

    #[inline]
    pub(crate) fn is_searchable(&self) -> bool {
        self.searchable
    }

    #[inline]
    pub(crate) fn block_size(&self) -> usize {
        self.block_size
    }

    /// The tokens that one block depends on, besides those before it.
    #[inline]
    pub(crate) fn key_tokens(&self) -> usize {
        self.block_size + self.draft_depth
    }

    pub(crate) fn run_blocks(&self) -> usize {
        self.run_blocks
    }

    pub(crate) fn run_tokens(&self) -> usize {
        self.run_blocks * self.block_size
    }

    /// Where `position` lies in its run's row.
    #[inline]
    pub(crate) fn offset(&self, position: u32) -> usize {
        position as usize & (self.run_blocks - 1)
    }

    /// The most blocks that a run can have from `position` on.
    #[inline]
    pub(crate) fn room_from(&self, position: u32) -> usize {
        self.run_blocks - self.offset(position)
    }

    /// Where the run lies in an arena that has one cell a block.
    #[inline]
    pub(crate) fn cells(&self, id: NodeId) -> Range<usize> {
        self.cells_in_row(id.index(), &self[id])
    }

    #[inline]
    fn cells_in_row(&self, row: usize, node: &Node) -> Range<usize> {
        let first = row * self.run_blocks + self.offset(node.start);
        first..first + node.len()
    }

    /// Where the run's tokens lie, with the draft depth's after them.
    #[inline]
    fn token_cells(&self, id: NodeId) -> Range<usize> {
        let (cells, skipped) = (self.cells(id), id.index() * self.draft_depth);
        let start = cells.start * self.block_size + skipped;
        start..start + cells.len() * self.block_size + self.draft_depth
    }

    #[inline]
    fn block_cells(&self, id: NodeId, group: usize) -> Range<usize> {
        self.cells_in_row(id.index() * self.num_rows + group, &self[id])
    }

    #[inline]
    pub(crate) fn tokens(&self, id: NodeId) -> &[u32] {
        &self.keyed_tokens(id)[..self[id].len() * self.block_size]
    }

    /// The run's tokens, and the later ones that its last block depends on.
    #[inline]
    pub(crate) fn keyed_tokens(&self, id: NodeId) -> &[u32] {
        &self.tokens[self.token_cells(id)]
    }

    /// Whether `tokens` start as the run's last block expects.
    #[inline]
    pub(crate) fn is_followed_by(&self, id: NodeId, tokens: &[u32]) -> bool {
        self.draft_depth == 0 || self.keyed_tokens(id).ends_with(&tokens[..self.draft_depth])
    }

    /// The tokens on the path to `id`, from the block at `position` on.
    pub(crate) fn tokens_from(&self, id: NodeId, position: u32) -> impl Iterator<Item = u32> {
        let runs = self.path(id).take_while(|&id| self[id].end > position);
        SmallVec::<[_; 4]>::from_iter(runs).into_iter().rev().flat_map(move |id| {
            let skipped = position.saturating_sub(self[id].start) as usize;
            self.tokens(id)[skipped * self.block_size..].iter().copied()
        })
    }

    /// The most blocks, up to `end` on the path to `id`, that split no bidirectional span.
    pub(crate) fn outside_spans(&self, id: NodeId, end: u32) -> u32 {
        let keys = self.path(id).filter_map(|id| self[id].keys.as_deref());
        let media = keys.flat_map(|keys| keys.media().iter().rev());
        let spans = media.filter(|media| media.is_bidirectional()).map(Media::span);
        let spans = spans.map(|span| span.start as u32..span.end as u32);
        outside_spans(spans, end, self.block_size as u32)
    }

    #[inline]
    pub(crate) fn blocks(&self, id: NodeId, group: usize) -> &[BlockId] {
        &self.blocks[self.block_cells(id, group)]
    }

    #[inline]
    pub(crate) fn blocks_mut(&mut self, id: NodeId, group: usize) -> &mut [BlockId] {
        let cells = self.block_cells(id, group);
        &mut self.blocks[cells]
    }

    /// The copies in host memory of a group's blocks, if there is host memory.
    #[inline]
    pub(crate) fn host_blocks(&self, id: NodeId, group: usize) -> &[BlockId] {
        self.blocks(id, self.num_groups + group)
    }

    /// A group's blocks on the device, and their copies in host memory.
    #[inline]
    pub(crate) fn both_blocks_mut(
        &mut self,
        id: NodeId,
        group: usize,
    ) -> (&[BlockId], &mut [BlockId]) {
        let [device, host] = [group, self.num_groups + group].map(|row| self.block_cells(id, row));
        let (before, after) = self.blocks.split_at_mut(host.start);
        (&before[device], &mut after[..host.len()])
    }

    pub(super) fn relocate(&mut self, id: NodeId, location: Location) {
        let (parent, was) = (self[id].parent, std::mem::replace(&mut self[id].location, location));
        self[parent].count_child(was, -1);
        self[parent].count_child(location, 1);
    }

    #[inline]
    pub(crate) fn block_at(&self, id: NodeId, group: usize, position: u32) -> BlockId {
        self.blocks(id, group)[(position - self[id].start) as usize]
    }

    pub(crate) fn set_block(&mut self, id: NodeId, group: usize, position: u32, block: BlockId) {
        let start = self[id].start;
        self.blocks_mut(id, group)[(position - start) as usize] = block;
    }

    #[inline]
    pub(crate) fn fingerprints(&self, id: NodeId) -> &[u32] {
        &self.fingerprints[self.cells(id)]
    }

    /// The first run on the path to `id` that covers `end` positions.
    pub(crate) fn ancestor_reaching(&self, mut id: NodeId, end: u32) -> NodeId {
        while id != NodeId::ROOT && self[id].start >= end {
            id = self[id].parent;
        }
        id
    }

    /// The runs from `id` back to the first.
    pub(crate) fn path(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| Some(self[id].parent))
            .take_while(|&id| id != NodeId::ROOT)
    }

    /// The child of `parent` that `tokens` continue into, and the position up to which they agree.
    #[inline]
    pub(crate) fn follow(
        &self,
        parent: NodeId,
        tokens: &[u32],
        keys: &Keys,
    ) -> Option<(NodeId, u32)> {
        if self[parent].num_children == 0 || !self.searchable {
            return None;
        }
        let position = self[parent].end;
        let (keys, blocks_to_next_keys) = keys.at(position);
        let child = self.find_child(parent, tokens.get(..self.key_tokens())?, keys)?;

        let stored = self.keyed_tokens(child);
        let len = stored.len().min(tokens.len());
        let same_tokens = if stored[..len] == tokens[..len] {
            len
        } else {
            stored.iter().zip(tokens).take_while(|(a, b)| a == b).count()
        };
        let same_blocks = (same_tokens - self.draft_depth) as u32 / self.block_size as u32;
        Some((child, position + same_blocks.min(blocks_to_next_keys)))
    }

    #[inline]
    fn find_child(
        &self,
        parent: NodeId,
        block: &[u32],
        keys: Option<&Arc<BlockKeys>>,
    ) -> Option<NodeId> {
        let is_wanted = |&id: &NodeId| {
            self[id].parent == parent
                && self[id].keys.as_ref() == keys
                && self[id].weights == self.weights
                && !self[id].eviction.is_invalid
                && self.keyed_tokens(id).starts_with(block)
        };
        let Node { inline_child, num_children, .. } = self[parent];
        inline_child.map(|id| NodeId(id.get())).filter(is_wanted).or_else(|| {
            let has_others = num_children > u32::from(inline_child.is_some());
            has_others
                .then(|| self.children.find(self.hash(parent, block, keys), is_wanted))?
                .copied()
        })
    }

    /// Starts an empty run after `parent`. It is found once it has been [`append`](Self::append)ed to.
    #[inline(always)]
    pub(crate) fn start_run(
        &mut self,
        parent: NodeId,
        keys: Option<Arc<BlockKeys>>,
        eviction: EvictionState,
    ) -> NodeId {
        self.allocate(parent, self[parent].end, keys, eviction)
    }

    /// Lengthens a run by one block a fingerprint. `tokens` include the draft depth's. The caller
    /// fills in the block ids.
    #[inline]
    pub(crate) fn append(&mut self, id: NodeId, tokens: &[u32], fingerprints: &[u32]) {
        let was = self.cells(id);
        // The next append reads the last fingerprint, and would wait for the larger write if that
        // came first.
        self.fingerprints[was.end..][..fingerprints.len()].copy_from_slice(fingerprints);
        self.tokens[was.end * self.block_size + id.index() * self.draft_depth..][..tokens.len()]
            .copy_from_slice(tokens);
        self[id].end += fingerprints.len() as u32;
        for row in self.num_groups..self.num_rows {
            self.blocks_mut(id, row)[was.len()..].fill(BlockId::NULL);
        }
        if was.is_empty() {
            self.link(id);
        }
    }

    /// Cuts a run in two at `position` and gives the new first part. The second part keeps `id`,
    /// so whatever refers to the run's end stays right.
    pub(crate) fn split(&mut self, id: NodeId, position: u32) -> NodeId {
        self.unlink(id);
        let keys = self[id].keys.take();
        let Node { parent, start, holds, eviction, prompt_tokens, .. } = self[id];
        let head = self.allocate(parent, start, keys, eviction);
        (self[head].end, self[head].prompt_tokens) = (position, prompt_tokens);
        self[head].eviction.is_branch_point = false;
        self[head].holds = holds.min(1);
        (self[head].weights, self[head].location) = (self[id].weights, self[id].location);
        let Node { was_copied, is_unannounced, unsaved_tiers, .. } = self[id];
        (self[head].was_copied, self[head].is_unannounced) = (was_copied, is_unannounced);
        self[head].unsaved_tiers = unsaved_tiers;
        self[head].precedes_copies = self[id].location != Location::Device;
        let leaving_blocks = self[id].leaving_blocks * (position - start) / self[id].len() as u32;
        self[head].leaving_blocks = leaving_blocks;
        self[id].leaving_blocks -= leaving_blocks;

        fn copy<T: Copy>(arena: &mut [T], from: Range<usize>, to: Range<usize>) {
            arena.copy_within(from.start..from.start + to.len(), to.start);
        }
        let (from, to) = (self.token_cells(id), self.token_cells(head));
        copy(&mut self.tokens, from, to);
        let (from, to) = (self.cells(id), self.cells(head));
        copy(&mut self.fingerprints, from, to);
        for row in 0..self.num_rows {
            let (from, to) = (self.block_cells(id, row), self.block_cells(head, row));
            copy(&mut self.blocks, from, to);
        }

        self[id].start = position;
        self[id].parent = head;
        self.link(head);
        self.link(id);
        head
    }

    /// Shortens a leaf to end at `end`, and removes it if nothing is left.
    #[inline]
    pub(crate) fn shorten(&mut self, id: NodeId, end: u32) {
        if end == self[id].start {
            self.unlink(id);
            self[id].keys = None;
            self.vacant.push(id);
        }
        self[id].end = end;
    }

    // This and `start_run` are inlined so that they read no argument back from the stack. Such a
    // read would wait for the tokens that the last run has just stored.
    #[inline(always)]
    fn allocate(
        &mut self,
        parent: NodeId,
        start: u32,
        keys: Option<Arc<BlockKeys>>,
        eviction: EvictionState,
    ) -> NodeId {
        let node = Node {
            parent,
            inline_child: None,
            num_children: 0,
            start,
            end: start,
            holds: 0,
            keys,
            eviction,
            prompt_tokens: 0,
            weights: self.weights,
            location: Location::Device,
            num_leaving_children: 0,
            num_host_children: 0,
            leaving_blocks: 0,
            was_copied: false,
            is_unannounced: false,
            unsaved_tiers: 0,
            precedes_copies: false,
            is_listed_in_both: false,
        };
        if let Some(id) = self.vacant.pop() {
            self[id] = Node { is_listed_in_both: self[id].is_listed_in_both, ..node };
            return id;
        }
        self.nodes.push(node);
        let num_cells = self.nodes.len() * self.run_blocks;
        self.tokens.resize(num_cells * self.block_size + self.nodes.len() * self.draft_depth, 0);
        self.blocks.resize(num_cells * self.num_rows, BlockId::NULL);
        self.fingerprints.resize(num_cells, 0);
        NodeId(self.nodes.len() as u32 - 1)
    }

    #[inline]
    fn link(&mut self, id: NodeId) {
        let Node { parent, location, .. } = self[id];
        self[parent].count_child(location, 1);
        self[parent].num_children += 1;
        if self[parent].inline_child.is_none() {
            self[parent].inline_child = NonZeroU32::new(id.0);
        } else if self.searchable {
            let mut children = std::mem::take(&mut self.children);
            children.insert_unique(self.hash_of(id), id, |&id| self.hash_of(id));
            self.children = children;
        }
    }

    #[inline]
    fn unlink(&mut self, id: NodeId) {
        let Node { parent, location, .. } = self[id];
        self[parent].count_child(location, -1);
        self[parent].num_children -= 1;
        if self[parent].inline_child == NonZeroU32::new(id.0) {
            self[parent].inline_child = None;
        } else if let Ok(entry) = self.children.find_entry(self.hash_of(id), |&other| other == id) {
            entry.remove();
        }
    }

    fn hash_of(&self, id: NodeId) -> u64 {
        self.hash(
            self[id].parent,
            &self.keyed_tokens(id)[..self.key_tokens()],
            self[id].keys.as_ref(),
        )
    }

    fn hash(&self, parent: NodeId, block: &[u32], keys: Option<&Arc<BlockKeys>>) -> u64 {
        #[cfg(test)]
        if self.force_collisions {
            return 0;
        }
        self.hasher.hash_one((parent.0, block, keys))
    }

    /// Gives an empty tree the short runs that large blocks would.
    #[cfg(test)]
    pub(crate) fn limit_runs(&mut self, run_blocks: usize) {
        self.run_blocks = run_blocks;
    }

    /// Every run but the root.
    pub(crate) fn runs(&self) -> impl Iterator<Item = NodeId> {
        (1..self.nodes.len() as u32).map(NodeId).filter(|&id| self[id].len() > 0)
    }
}
