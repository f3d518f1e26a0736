//! For each store, a queue of the runs that it has yet to be given, or to be told are in use.
//!
//! A block is *unsaved* from when it is indexed until `begin_save` hands it out. Its run is flagged
//! and queued meanwhile. A flagged run is served only after its flagged ancestors, so a store
//! always gets a prompt from its start. The queue holds no block: one that is evicted before its
//! turn is counted as missed, so a slow store cannot keep blocks from the engine.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::{Location, NodeId, Tree};
use crate::BlockId;
use crate::transfer::{Digest, Prefix, TransferId};

/// What is due for one run. Each mask has a bit for each store.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SaveFlags {
    /// Whether the run may have unsaved blocks.
    pub(crate) unsaved: u8,
    /// Whether a sequence has ended at this run since the store last heard of its path.
    pub(crate) used: u8,
    /// Whether a check has found that the store lost the prompt's start. The prompt may be larger than
    /// the store, so saving it again leads to no further check until it is next used.
    pub(crate) repaired: u8,
    /// Whether `SaveQueues::digests` has an entry for the run.
    has_digest: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StoreQueue {
    /// Oldest first. A run may be here twice, or no longer be flagged.
    pub(crate) runs: VecDeque<NodeId>,
    /// The run whose path is partly handed out.
    pub(crate) current: Option<NodeId>,
    /// The tokens of the whole path to that run, if the save with this id has copied them. The
    /// check that follows reuses them.
    pub(crate) whole_path: Option<(TransferId, NodeId, Arc<Prefix>)>,
    /// Whether every cached prompt is being checked against the store.
    pub(crate) is_checking: bool,
    pub(crate) missed_blocks: u64,
}

/// With no stores, the queues cost one untaken branch for each run.
#[derive(Debug, Default)]
pub(crate) struct SaveQueues {
    pub(crate) queues: Vec<StoreQueue>,
    /// By block id, a bit for each store that has not been given the block.
    unsaved: Vec<u8>,
    /// By run.
    flags: Vec<SaveFlags>,
    /// For some runs, a position in the run and the digest of the prefix that ends there.
    digests: HashMap<u32, (u32, Digest)>,
}

impl SaveQueues {
    pub(crate) fn new(num_tiers: usize) -> Self {
        Self { queues: vec![StoreQueue::default(); num_tiers], ..Self::default() }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        !self.queues.is_empty()
    }

    fn every_tier(&self) -> u8 {
        ((1u16 << self.queues.len()) - 1) as u8
    }

    #[inline]
    pub(crate) fn flags(&mut self, node: NodeId) -> &mut SaveFlags {
        if self.flags.len() <= node.index() {
            self.flags.resize(node.index() + 1, SaveFlags::default());
        }
        &mut self.flags[node.index()]
    }

    #[inline]
    pub(crate) fn digest(&mut self, node: NodeId) -> Option<(u32, Digest)> {
        self.flags(node).has_digest.then(|| self.digests[&node.0])
    }

    pub(crate) fn set_digest(&mut self, node: NodeId, digest: Option<(u32, Digest)>) {
        self.flags(node).has_digest = digest.is_some();
        match digest {
            Some(digest) => self.digests.insert(node.0, digest),
            None => self.digests.remove(&node.0),
        };
    }

    /// The stores that have not been given a listed block.
    #[inline]
    pub(crate) fn unsaved(&mut self, block: BlockId) -> &mut u8 {
        if self.unsaved.len() <= block.index() {
            self.unsaved.resize(block.index() + 1, 0);
        }
        &mut self.unsaved[block.index()]
    }

    /// Notes that a store, given by its bit, is handed `blocks`, unless it has had some of them.
    #[inline]
    pub(crate) fn take_all(&mut self, blocks: &[BlockId], bit: u8) -> bool {
        let is_unsaved =
            |block: &BlockId| self.unsaved.get(block.index()).is_some_and(|it| it & bit != 0);
        let are_all = blocks.iter().all(is_unsaved);
        if are_all {
            blocks.iter().for_each(|block| self.unsaved[block.index()] &= !bit);
        }
        are_all
    }

    /// `blocks` have been listed in `node`.
    #[inline]
    pub(crate) fn listed(&mut self, node: NodeId, blocks: &[BlockId]) {
        if self.is_on() {
            self.mark_unsaved(node, blocks, self.every_tier());
        }
    }

    /// `tiers` lack these `blocks` of `node`.
    pub(crate) fn mark_unsaved(&mut self, node: NodeId, blocks: &[BlockId], tiers: u8) {
        if let Some(&highest) = blocks.iter().max() {
            self.unsaved(highest);
            blocks.iter().for_each(|block| self.unsaved[block.index()] |= tiers);
        }
        self.flags(node).unsaved |= tiers;
        self.push(node, tiers, VecDeque::push_back);
    }

    /// A window block or checkpoint of `node` has become likely to be hit, and so worth saving.
    #[inline]
    pub(crate) fn became_likely(&mut self, node: NodeId, block: BlockId) {
        if self.is_on() {
            let tiers = *self.unsaved(block);
            self.mark_unsaved(node, &[], tiers);
        }
    }

    /// A sequence has ended at `node`.
    #[inline]
    pub(crate) fn used(&mut self, node: NodeId) {
        if self.is_on() && node != NodeId::ROOT {
            self.flags(node).repaired = 0;
            self.mark_used(node, self.every_tier());
        }
    }

    pub(crate) fn mark_used(&mut self, node: NodeId, tiers: u8) {
        self.flags(node).used |= tiers;
        self.push(node, tiers, VecDeque::push_back);
    }

    fn push(&mut self, node: NodeId, tiers: u8, push: fn(&mut VecDeque<NodeId>, NodeId)) {
        for (tier, queue) in self.queues.iter_mut().enumerate() {
            if tiers >> tier & 1 == 0 || queue.runs.back() == Some(&node) {
                continue;
            }
            // A store that is down leaves its queue to grow. Only each run's newest entry counts.
            if queue.runs.len() > 2 * self.flags.len() {
                let mut is_seen = vec![false; self.flags.len()];
                let is_new = |id: &NodeId| !std::mem::replace(&mut is_seen[id.index()], true);
                queue.runs = queue.runs.drain(..).rev().filter(is_new).collect();
                queue.runs.make_contiguous().reverse();
            }
            push(&mut queue.runs, node);
        }
    }

    /// `head` has been split off the front of `tail`.
    #[inline]
    pub(crate) fn split(&mut self, tree: &Tree, head: NodeId, tail: NodeId) {
        if !self.is_on() {
            return;
        }
        let unsaved = self.flags(tail).unsaved;
        *self.flags(head) = SaveFlags { unsaved, ..SaveFlags::default() };
        if let Some(digest) = self.digest(tail).filter(|&(end, _)| end <= tree[head].end) {
            self.set_digest(tail, None);
            self.set_digest(head, Some(digest));
        }
        self.push(head, unsaved, VecDeque::push_front);
    }

    /// The device is about to evict a listed block.
    #[inline]
    pub(crate) fn evicted(&mut self, block: BlockId, is_worth_saving: bool) {
        let tiers = std::mem::take(self.unsaved(block));
        if tiers != 0 && is_worth_saving {
            for (tier, queue) in self.queues.iter_mut().enumerate() {
                queue.missed_blocks += u64::from(tiers >> tier & 1);
            }
        }
    }

    /// The device is about to lose the positions of `node` from `new_end` on.
    pub(crate) fn shortened(&mut self, tree: &Tree, node: NodeId, new_end: u32) {
        if self.digest(node).is_some_and(|(end, _)| end > new_end) {
            self.set_digest(node, None);
        }
        if new_end == tree[node].start {
            let (used, parent) = (std::mem::take(self.flags(node)).used, tree[node].parent);
            if used != 0 && parent != NodeId::ROOT {
                self.flags(parent).used |= used;
                self.push(parent, used, VecDeque::push_front);
            }
        }
    }

    /// `block` came from `tier`, so neither that tier nor a lower one needs it.
    pub(crate) fn came_from(&mut self, block: BlockId, tier: usize) {
        if tier < self.queues.len() {
            *self.unsaved(block) &= !(!0 << tier);
        }
    }

    /// Forgets what is due, without counting it as missed.
    pub(crate) fn clear(&mut self) {
        self.unsaved.clear();
        self.flags.clear();
        self.digests.clear();
        for queue in &mut self.queues {
            *queue = StoreQueue { missed_blocks: queue.missed_blocks, ..StoreQueue::default() };
        }
    }

    /// Whether `tier` may have something to come.
    #[inline]
    pub(crate) fn is_pending(&self, tier: usize) -> bool {
        self.queues.get(tier).is_some_and(|it| it.current.is_some() || !it.runs.is_empty())
    }

    /// The run to serve next for `tier`: the one that is partly served, or else what `pop` takes.
    pub(crate) fn current(
        &mut self,
        tree: &Tree,
        tier: usize,
        pop: fn(&mut VecDeque<NodeId>) -> Option<NodeId>,
    ) -> Option<NodeId> {
        loop {
            let queue = self.queues.get_mut(tier)?;
            let Some(node) = queue.current.take().or_else(|| pop(&mut queue.runs)) else {
                queue.is_checking = false;
                return None;
            };
            let (run, flags) = (&tree[node], self.flags(node));
            if (flags.unsaved | flags.used) >> tier & 1 == 1
                && run.location != Location::Host
                && !run.eviction.is_invalid
            {
                self.queues[tier].current = Some(node);
                return Some(node);
            }
        }
    }
}
