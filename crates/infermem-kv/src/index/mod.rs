//! The prefix index: what is cached, who holds it, and what is evicted next.
//!
//! [`Tree`] is a radix tree whose nodes are *runs* of up to 16 consecutive blocks. A block's
//! *position* is its index in its sequence. [`Index`] adds the rules: holds, eviction, history and
//! events.
//!
//! ```text
//!   root ── system prompt ─┬─ chat A, turn 1 ── turn 2     held: a sequence ends here
//!           held           │  held
//!                          └─ chat B, turn 1 ── turn 2     an idle leaf: it can be evicted
//!                             idle
//! ```
//!
//! A *hold* is a reference count. A sequence or a transfer holds only its last run, and a held run
//! counts as one hold on its parent, so the whole prefix stays. A run with no hold is *idle*. Only
//! idle leaves are evicted, so what stays cached is always a prefix.
//!
//! Full-attention blocks come and go with their run. The blocks of *sparse* groups (windows and
//! recurrent states) are reference-counted one by one, so a run may lack some of them.

mod by_cell;
mod cross_cache;
mod divergence;
mod evict;
mod history;
mod host;
mod insert;
mod invalid;
mod location;
mod lookup;
mod offload;
mod resize;
mod save_queues;
mod tree;
mod usage;

use std::time::Duration;

pub(crate) use self::{
    by_cell::ByCell,
    location::Location,
    offload::HostCopies,
    tree::{MAX_RUN_BLOCKS, NodeId, Tree},
    usage::{EvictionState, SequenceUsage},
};
use self::{
    cross_cache::CrossCache, divergence::DivergenceModel, history::History, host::Host,
    save_queues::SaveQueues,
};
use crate::{
    BlockId, Event, EvictionPolicy, Medium, blocks::Blocks, events::EventLog, eviction::LeafQueue,
    shape::Shape,
};

#[derive(Debug)]
pub(crate) struct Index {
    pub(crate) shape: Shape,
    pub(crate) tree: Tree,
    pub(crate) blocks: Blocks,
    pub(crate) host: Host,
    pub(crate) events: EventLog,
    pub(crate) save_queues: SaveQueues,
    pub(crate) evicted_blocks: u64,
    pub(crate) leaves: LeafQueue,
    pub(crate) cross_cache: CrossCache,
    pub(crate) divergence_model: DivergenceModel,
    /// The slots of the sequences that have published blocks whose step is not prepared yet.
    pub(crate) unwritten: Vec<u32>,
    history: History,
    policy: Box<dyn EvictionPolicy>,
    /// Positions in the device's runs that nobody holds. Each has a block for every full-attention group.
    idle_positions: usize,
    now: Duration,
    /// Counts releases, to order those at one instant.
    tick: u64,
}

impl Index {
    pub(crate) fn new(
        shape: Shape,
        searchable: bool,
        events: bool,
        num_tiers: usize,
        host_blocks: usize,
        history_tokens: usize,
        policy: Box<dyn EvictionPolicy>,
    ) -> Self {
        let host = Host::new(if searchable { host_blocks } else { 0 });
        let tree = Tree::new(&shape, searchable, host.is_on());
        let history_runs = if searchable { history_tokens.div_ceil(tree.run_tokens()) } else { 0 };
        Self {
            blocks: Blocks::new(shape.num_blocks, shape.is_hybrid()),
            events: EventLog::new(events && searchable),
            save_queues: SaveQueues::new(if searchable { num_tiers } else { 0 }),
            evicted_blocks: 0,
            leaves: LeafQueue::new(tree.capacity()),
            cross_cache: CrossCache::default(),
            divergence_model: DivergenceModel::new(),
            unwritten: Vec::new(),
            history: History::new(history_runs),
            policy,
            idle_positions: 0,
            now: Duration::ZERO,
            tick: 0,
            host,
            shape,
            tree,
        }
    }

    /// Blocks that are cached and that nobody holds.
    #[inline]
    pub(crate) fn num_idle(&self) -> usize {
        self.idle_positions * self.shape.num_full
            + self.blocks.idle.len()
            + self.cross_cache.num_idle_blocks()
    }

    #[inline]
    pub(crate) fn num_available(&self) -> usize {
        self.blocks.free.len() + self.num_idle()
    }

    /// A number greater than any before it, and than 0.
    pub(crate) fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// Keeps `id` and everything before it from being evicted.
    ///
    /// A held run counts as one hold on its parent, so the walk stops at the first that is held.
    pub(crate) fn hold(&mut self, mut id: NodeId) {
        loop {
            let node = &mut self.tree[id];
            node.holds += 1;
            if node.holds > 1 {
                return;
            }
            self.idle_positions -= node.len();
            self.host.idle_leaving_blocks -= node.leaving_blocks as usize;
            let parent = node.parent;
            self.dequeue(id);
            id = parent;
        }
    }

    /// Undoes a [`hold`](Self::hold).
    pub(crate) fn unhold(&mut self, last: NodeId) {
        let mut id = last;
        loop {
            let node = &mut self.tree[id];
            node.holds -= 1;
            if node.holds > 0 {
                break;
            }
            self.idle_positions += node.len();
            self.host.idle_leaving_blocks += node.leaving_blocks as usize;
            let parent = node.parent;
            // An ancestor is a leaf of the device if all its children are leaving or have left.
            if self.host.is_on() && id != last {
                self.enqueue(id);
            }
            id = parent;
        }
        self.prune_and_queue(last);
    }

    /// Holds exactly the first `end` positions of the path to `id`, and gives the run that ends
    /// there.
    pub(crate) fn hold_prefix(&mut self, id: NodeId, end: u32) -> NodeId {
        let id = self.split_at(id, end);
        self.hold(id);
        self.keep_on_device(id);
        id
    }

    /// Gives the run on the path to `id` that ends at `end`, splitting one if need be.
    pub(crate) fn split_at(&mut self, id: NodeId, end: u32) -> NodeId {
        let tail = self.tree.ancestor_reaching(id, end);
        if end >= self.tree[tail].end {
            return tail;
        }
        let head = self.tree.split(tail, end);
        self.events.split(&self.tree, head, tail);
        self.save_queues.split(&self.tree, head, tail);
        for (group, _) in self.shape.sparse_groups() {
            for &block in self.tree.blocks(head, group) {
                self.blocks.idle.move_backlink(block, head);
            }
        }
        if self.tree[tail].is_listed_in_both
            && !std::mem::replace(&mut self.tree[head].is_listed_in_both, true)
        {
            self.host.in_both.push_back(head);
        }
        head
    }

    /// Marks a window block or checkpoint as [likely](crate::blocks::HitChance::Likely) to be hit,
    /// if it is indexed. The block must be in use.
    #[inline]
    pub(crate) fn mark_likely(&mut self, block: BlockId) {
        self.blocks.idle.mark_likely(block);
        if let Some(backlink) = self.blocks.idle.backlink(block) {
            self.save_queues.became_likely(backlink.node, block);
        }
    }

    pub(crate) fn log_dropped(&mut self, medium: Medium, mut tags: Vec<u64>) {
        match self.events.pending.last_mut() {
            _ if tags.is_empty() => {}
            Some(Event::Dropped { medium: same, tags: more }) if *same == medium => {
                more.append(&mut tags);
            }
            _ => self.events.pending.push(Event::Dropped { medium, tags }),
        }
    }
}
