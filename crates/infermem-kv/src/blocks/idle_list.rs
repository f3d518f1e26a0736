//! Window blocks and checkpoints that are indexed but unused.
//!
//! Full-attention blocks are held and evicted a run at a time. These cannot be: a sequence gives
//! them back while it still runs, so each has its own place in a list.

use super::BlockId;
use crate::index::NodeId;

/// How likely an idle block is to complete a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HitChance {
    /// A window has passed over it, in a place where no prompt is known to end. Evicted first.
    Unlikely,
    /// It lies where a prompt ended or diverged, and stays as long as its run if it can.
    Likely,
}

/// Points from a block back to where the tree lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backlink {
    pub(crate) node: NodeId,
    pub(crate) group: u8,
    pub(crate) position: u32,
    pub(crate) hit_chance: HitChance,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    backlink: Option<Backlink>,
    older: BlockId,
    newer: BlockId,
}

const UNLISTED: Link = Link { backlink: None, older: BlockId::NULL, newer: BlockId::NULL };

#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: BlockId,
    newest: BlockId,
}

/// One first-in, first-out list for each [`HitChance`], threaded through the blocks.
#[derive(Debug)]
pub(crate) struct IdleLists {
    links: Vec<Link>,
    ends: [Ends; 2],
    len: usize,
    num_unlikely: usize,
}

impl IdleLists {
    pub(crate) fn new(num_ids: usize) -> Self {
        let ends = Ends { oldest: BlockId::NULL, newest: BlockId::NULL };
        Self { links: vec![UNLISTED; num_ids], ends: [ends; 2], len: 0, num_unlikely: 0 }
    }

    pub(super) fn resize(&mut self, num_ids: usize) {
        if !self.links.is_empty() {
            self.links.resize(num_ids, UNLISTED);
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn num_unlikely(&self) -> usize {
        self.num_unlikely
    }

    #[inline]
    pub(crate) fn backlink(&self, block: BlockId) -> Option<Backlink> {
        self.links.get(block.index())?.backlink
    }

    pub(crate) fn oldest(&self, hit_chance: HitChance) -> Option<BlockId> {
        Some(self.ends[hit_chance as usize].oldest).filter(|block| !block.is_null())
    }

    /// Marks a block as likely to be hit, if it is indexed. The block must be in use, and so in no
    /// list.
    pub(crate) fn mark_likely(&mut self, block: BlockId) {
        if let Some(backlink) = &mut self.links[block.index()].backlink {
            backlink.hit_chance = HitChance::Likely;
        }
    }

    /// Updates the backlink of a block whose run was split.
    pub(crate) fn move_backlink(&mut self, block: BlockId, node: NodeId) {
        if let Some(backlink) = &mut self.links[block.index()].backlink {
            backlink.node = node;
        }
    }

    pub(super) fn set_backlink(&mut self, block: BlockId, backlink: Backlink) {
        self.links[block.index()].backlink = Some(backlink);
    }

    pub(super) fn clear_backlink(&mut self, block: BlockId) {
        self.links[block.index()].backlink = None;
    }

    pub(super) fn push(&mut self, block: BlockId) {
        let list = self.list_of(block);
        let older = std::mem::replace(&mut self.ends[list].newest, block);
        match older {
            BlockId::NULL => self.ends[list].oldest = block,
            _ => self.links[older.index()].newer = block,
        }
        let link = &mut self.links[block.index()];
        (link.older, link.newer) = (older, BlockId::NULL);
        self.len += 1;
        self.num_unlikely += usize::from(list == HitChance::Unlikely as usize);
    }

    pub(super) fn remove(&mut self, block: BlockId) {
        let list = self.list_of(block);
        let Link { older, newer, .. } = self.links[block.index()];
        match older {
            BlockId::NULL => self.ends[list].oldest = newer,
            _ => self.links[older.index()].newer = newer,
        }
        match newer {
            BlockId::NULL => self.ends[list].newest = older,
            _ => self.links[newer.index()].older = older,
        }
        self.len -= 1;
        self.num_unlikely -= usize::from(list == HitChance::Unlikely as usize);
    }

    fn list_of(&self, block: BlockId) -> usize {
        self.backlink(block).expect("only indexed blocks are idle").hit_chance as usize
    }
}
