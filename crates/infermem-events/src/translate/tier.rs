//! The blocks of a lower tier, which outlive their entries in the index.

use std::collections::{BTreeMap, HashMap};

use crate::Digest;

/// A block's hash and its layer group.
type Name = (Digest, usize);

#[derive(Debug, Default)]
pub(super) struct Tier {
    by_tag: HashMap<u64, (u64, Name)>,
    tags_by_turn: BTreeMap<u64, u64>,
    num_turns: u64,
}

impl Tier {
    /// Makes `tag` the newest, and returns what it stood for before.
    pub(super) fn insert(&mut self, tag: u64, name: Name) -> Option<Name> {
        let replaced = self.remove(tag);
        self.num_turns += 1;
        self.by_tag.insert(tag, (self.num_turns, name));
        self.tags_by_turn.insert(self.num_turns, tag);
        replaced
    }

    pub(super) fn remove(&mut self, tag: u64) -> Option<Name> {
        let (turn, name) = self.by_tag.remove(&tag)?;
        self.tags_by_turn.remove(&turn);
        Some(name)
    }

    /// Removes the oldest block, if there are more than `max_blocks`.
    pub(super) fn trim(&mut self, max_blocks: usize) -> Option<Name> {
        let (_, &oldest) = self.tags_by_turn.first_key_value()?;
        if self.by_tag.len() > max_blocks { self.remove(oldest) } else { None }
    }
}
