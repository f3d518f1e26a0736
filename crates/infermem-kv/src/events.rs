//! Changes to the index, as plain values, for whoever mirrors it.

use std::sync::Arc;

use crate::{
    BlockKeys,
    index::{ByCell, NodeId, Tree},
};

/// Names one block's worth of one prefix, from when it is stored until it is removed. No id is
/// used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EntryId(u64);

/// A change to the index. Applying the events in order always gives its current contents.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Consecutive blocks were indexed. Every full-attention group has them.
    #[non_exhaustive]
    Stored {
        /// The entry before the first, unless that starts a sequence.
        parent: Option<EntryId>,
        /// One entry a block.
        entries: Vec<EntryId>,
        /// Their tokens.
        token_ids: Vec<u32>,
        /// The tokens after those that the blocks also depend on, as many as the
        /// [draft depth](crate::KvManagerBuilder::draft_depth).
        next_token_ids: Vec<u32>,
        /// The keys that take effect in the first of them.
        keys: Option<Arc<BlockKeys>>,
    },
    /// Entries left the index, in every group. Each comes after all that followed it.
    #[non_exhaustive]
    Removed {
        /// The entries, last block first.
        entries: Vec<EntryId>,
    },
    /// A window or recurrent group gained its block or checkpoint for an entry.
    #[non_exhaustive]
    Filled {
        /// The entry.
        entry: EntryId,
        /// The layer group.
        group: usize,
    },
    /// A window or recurrent group lost its block or checkpoint for an entry.
    #[non_exhaustive]
    Emptied {
        /// The entry.
        entry: EntryId,
        /// The layer group.
        group: usize,
    },
    /// Blocks of the index are being written to a lower tier.
    #[non_exhaustive]
    Offloaded {
        /// The kind of tier.
        medium: Medium,
        /// The blocks.
        blocks: Vec<OffloadedBlock>,
    },
    /// A lower tier has lost blocks, or failed to take them. Some of the tags may be unknown, and a
    /// remote tier's expiry is not reported.
    #[non_exhaustive]
    Dropped {
        /// The kind of tier.
        medium: Medium,
        /// The [tags](OffloadedBlock::tag) of the blocks.
        tags: Vec<u64>,
    },
    /// The index was emptied, and what lower tiers were said to have no longer counts.
    Cleared,
}

/// What a lower tier keeps its blocks in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Medium {
    /// The host's memory.
    Host,
    /// A local disk.
    Disk,
    /// Another machine.
    Remote,
}

/// One block of an [`Event::Offloaded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OffloadedBlock {
    /// Its entry, which is in the index at this point.
    pub entry: EntryId,
    /// Its layer group.
    pub group: usize,
    /// What an [`Event::Dropped`] will call it, perhaps long after the entry is removed.
    pub tag: u64,
}

/// Collects events. When events are off, the log costs one untaken branch for each run.
#[derive(Debug)]
pub(crate) struct EventLog {
    enabled: bool,
    pub(crate) pending: Vec<Event>,
    entries: ByCell<EntryId>,
    num_stored: u64,
}

impl EventLog {
    pub(crate) fn new(enabled: bool) -> Self {
        Self { enabled, pending: Vec::new(), entries: ByCell::new(EntryId(0)), num_stored: 0 }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.enabled
    }

    /// `node` has grown from `position` on.
    #[inline]
    pub(crate) fn stored(
        &mut self,
        tree: &Tree,
        node: NodeId,
        position: u32,
        tokens: &[u32],
        keys: Option<&Arc<BlockKeys>>,
    ) {
        if !self.enabled {
            return;
        }
        let first = self.num_stored;
        self.num_stored += u64::from(tree[node].end - position);
        let entries: Vec<_> = (first..self.num_stored).map(EntryId).collect();
        self.entries.tail_mut(tree, node, position).copy_from_slice(&entries);
        let (tokens, next_tokens) = tokens.split_at(entries.len() * tree.block_size());
        self.pending.push(Event::Stored {
            parent: self.entries.before(tree, node, position),
            entries,
            token_ids: tokens.to_vec(),
            next_token_ids: next_tokens.to_vec(),
            keys: keys.cloned(),
        });
    }

    /// `head` has been split off the front of `tail`.
    #[inline]
    pub(crate) fn split(&mut self, tree: &Tree, head: NodeId, tail: NodeId) {
        if self.enabled {
            self.entries.split(tree, head, tail);
        }
    }

    /// `node` is about to be shortened to `new_end`.
    #[inline]
    pub(crate) fn removed(&mut self, tree: &Tree, node: NodeId, new_end: u32) {
        if !self.enabled || tree[node].eviction.is_invalid {
            return;
        }
        let gone = self.entries.tail_mut(tree, node, new_end).iter().rev();
        match self.pending.last_mut() {
            Some(Event::Removed { entries }) => entries.extend(gone),
            _ => self.pending.push(Event::Removed { entries: gone.copied().collect() }),
        }
    }

    #[inline]
    pub(crate) fn filled(&mut self, tree: &Tree, node: NodeId, group: usize, position: u32) {
        if self.enabled {
            self.pending.push(Event::Filled { entry: self.entry(tree, node, position), group });
        }
    }

    #[inline]
    pub(crate) fn emptied(&mut self, tree: &Tree, node: NodeId, group: usize, position: u32) {
        if self.enabled && !tree[node].eviction.is_invalid {
            self.pending.push(Event::Emptied { entry: self.entry(tree, node, position), group });
        }
    }

    /// Stops logging while the index is emptied, and tells whether it was on.
    pub(crate) fn pause(&mut self) -> bool {
        std::mem::take(&mut self.enabled)
    }

    pub(crate) fn resume_cleared(&mut self, enabled: bool) {
        self.enabled = enabled;
        self.pending.extend(enabled.then_some(Event::Cleared));
    }

    pub(crate) fn entry(&self, tree: &Tree, node: NodeId, position: u32) -> EntryId {
        self.entries.get(tree, node, position)
    }
}
