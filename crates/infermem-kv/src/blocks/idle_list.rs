//! Window blocks and checkpoints that are indexed but unused.
//!
//! Full-attention blocks are held and evicted a run at a time. These cannot be: a sequence gives
//! them back while it still runs, so each has its own place in a list.

use super::BlockId;
use crate::index::NodeId;

/// How likely an idle block is to complete a hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Worth {
    /// A window has passed over it, in a place where no prompt is known to end. Evicted first.
    Spare,
    /// It lies where a prompt ended or branched, and stays as long as its run if it can.
    Kept,
}

/// Where in the index a block is listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Home {
    pub(crate) node: NodeId,
    pub(crate) group: u8,
    pub(crate) position: u32,
    pub(crate) worth: Worth,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    home: Option<Home>,
    older: BlockId,
    newer: BlockId,
}

const UNLISTED: Link = Link { home: None, older: BlockId::NULL, newer: BlockId::NULL };

#[derive(Clone, Copy, Debug)]
struct Ends {
    oldest: BlockId,
    newest: BlockId,
}

/// One first-in, first-out list for each [`Worth`], threaded through the blocks.
#[derive(Debug)]
pub(crate) struct IdleLists {
    links: Vec<Link>,
    ends: [Ends; 2],
    len: usize,
    num_spare: usize,
}

impl IdleLists {
    pub(crate) fn new(num_ids: usize) -> Self {
        let ends = Ends { oldest: BlockId::NULL, newest: BlockId::NULL };
        Self { links: vec![UNLISTED; num_ids], ends: [ends; 2], len: 0, num_spare: 0 }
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

    pub(crate) fn num_spare(&self) -> usize {
        self.num_spare
    }

    #[inline]
    pub(crate) fn home(&self, block: BlockId) -> Option<Home> {
        self.links.get(block.index())?.home
    }

    pub(crate) fn oldest(&self, worth: Worth) -> Option<BlockId> {
        Some(self.ends[worth as usize].oldest).filter(|block| !block.is_null())
    }

    /// Raises the worth of a block that is in use, if it is indexed.
    pub(crate) fn keep(&mut self, block: BlockId) {
        if let Some(home) = &mut self.links[block.index()].home {
            home.worth = Worth::Kept;
        }
    }

    /// Follows a block whose run was split.
    pub(crate) fn move_home(&mut self, block: BlockId, node: NodeId) {
        if let Some(home) = &mut self.links[block.index()].home {
            home.node = node;
        }
    }

    pub(super) fn set_home(&mut self, block: BlockId, home: Home) {
        self.links[block.index()].home = Some(home);
    }

    pub(super) fn clear_home(&mut self, block: BlockId) {
        self.links[block.index()].home = None;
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
        self.num_spare += usize::from(list == Worth::Spare as usize);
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
        self.num_spare -= usize::from(list == Worth::Spare as usize);
    }

    fn list_of(&self, block: BlockId) -> usize {
        self.home(block).expect("only indexed blocks are idle").worth as usize
    }
}
