//! A copy of the index built from its events alone, as a router would keep.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::model::{least_blocks, needed_tokens};
use crate::{
    BlockKeys, EntryId, Event, Group, KvManager, Medium, Prompt, index::Location, prompt::Request,
};

type Name = (Option<EntryId>, Vec<u32>, Option<Arc<BlockKeys>>);

#[derive(Default)]
pub(super) struct Mirror {
    by_name: HashMap<Name, EntryId>,
    entries: HashMap<EntryId, (Name, BTreeSet<usize>)>,
    /// The tags of the blocks in host memory.
    on_host: BTreeSet<u64>,
    /// Whether host memory may have blocks from before the last `Cleared`.
    may_miss_copies: bool,
}

impl Mirror {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Applies the manager's new events, and checks that it then has as many entries as the index.
    pub(super) fn catch_up(&mut self, kv: &mut KvManager) {
        let block_size = kv.block_size();
        kv.drain_events().for_each(|event| self.apply(event, block_size));
        let tree = &kv.index.tree;
        if tree.is_searchable() {
            let valid = tree.runs().filter(|&id| !tree[id].eviction.is_invalid);
            let valid = valid.filter(|&id| tree[id].location != Location::Host);
            assert_eq!(self.len(), valid.map(|id| tree[id].len()).sum::<usize>());
        }
        if kv.index.host.is_on() {
            let copies = |id| (0..kv.groups().len()).flat_map(move |it| tree.host_blocks(id, it));
            let copies = tree.runs().flat_map(copies).filter(|block| !block.is_null());
            let tags = BTreeSet::from_iter(copies.map(|block| u64::from(block.0)));
            self.may_miss_copies &= self.on_host != tags;
            assert!(self.on_host.is_subset(&tags), "a copy has gone unannounced");
            assert!(self.may_miss_copies || self.on_host == tags, "a copy was never announced");
        }
    }

    fn apply(&mut self, event: Event, block_size: usize) {
        match event {
            Event::Stored { mut parent, entries, token_ids, next_token_ids, mut keys } => {
                assert!(parent.is_none_or(|parent| self.entries.contains_key(&parent)));
                assert_eq!(entries.len() * block_size, token_ids.len());
                let (len, token_ids) =
                    (block_size + next_token_ids.len(), [token_ids, next_token_ids].concat());
                for (entry, tokens) in
                    entries.into_iter().zip(token_ids.windows(len).step_by(block_size))
                {
                    let name = (parent.replace(entry), tokens.to_vec(), keys.take());
                    assert_eq!(self.by_name.insert(name.clone(), entry), None, "stored twice");
                    assert!(self.entries.insert(entry, (name, BTreeSet::new())).is_none());
                }
            }
            Event::Removed { entries } => {
                for entry in entries {
                    self.by_name.remove(&self.entries.remove(&entry).unwrap().0);
                    assert!(self.by_name.keys().all(|(parent, ..)| *parent != Some(entry)));
                }
            }
            Event::Filled { entry, group } => {
                assert!(self.entries.get_mut(&entry).unwrap().1.insert(group))
            }
            Event::Emptied { entry, group } => {
                assert!(self.entries.get_mut(&entry).unwrap().1.remove(&group))
            }
            Event::Offloaded { medium, blocks } => {
                for block in blocks {
                    assert!(self.entries.contains_key(&block.entry));
                    assert!(medium != Medium::Host || self.on_host.insert(block.tag));
                }
            }
            Event::Dropped { medium: Medium::Host, tags } => {
                assert!(tags.iter().all(|tag| self.on_host.remove(tag) || self.may_miss_copies))
            }
            Event::Dropped { .. } => {}
            Event::Cleared => *self = Self { may_miss_copies: true, ..Self::default() },
        }
    }

    /// The hit that `prompt` ought to get: none if there is no room to copy checkpoints.
    pub(super) fn hit(&self, kv: &KvManager, prompt: Prompt<'_>) -> usize {
        let encoder_tokens = prompt.keys(&kv.index.shape).unwrap().encoder_tokens() as usize;
        let needed =
            least_blocks(kv, prompt.tokens().len(), encoder_tokens) + kv.index.shape.num_recurrent;
        if needed > kv.num_blocks() { 0 } else { self.longest(kv, prompt) }
    }

    /// The entries that match `prompt`.
    fn path(&self, kv: &KvManager, prompt: Prompt<'_>) -> Vec<EntryId> {
        let (block_size, tokens) = (kv.block_size(), prompt.tokens());
        let keys = prompt.keys(&kv.index.shape).unwrap();
        let blocks =
            tokens.windows(block_size + kv.index.shape.draft_depth as usize).step_by(block_size);
        let longest = (tokens.len() - 1).min(Request::from(prompt).max_hit_tokens);
        let mut path: Vec<EntryId> = Vec::new();
        for (position, block) in (0..).zip(blocks.take(longest / block_size)) {
            let name = (path.last().copied(), block.to_vec(), keys.at(position).0.cloned());
            let Some(&entry) = self.by_name.get(&name) else { break };
            path.push(entry);
        }
        path
    }

    /// The blocks of `prompt` that the device has, as indices by position and then by group.
    pub(super) fn listed(&self, kv: &KvManager, prompt: Prompt<'_>) -> Vec<usize> {
        let (path, groups) = (self.path(kv, prompt), kv.groups());
        let has = |index: &usize| {
            let (entry, group) = (path[index / groups.len()], index % groups.len());
            groups[group] == Group::Full || self.entries[&entry].1.contains(&group)
        };
        (0..path.len() * groups.len()).filter(has).collect()
    }

    /// The longest prefix that every group can serve, by trying every length.
    pub(super) fn longest(&self, kv: &KvManager, prompt: Prompt<'_>) -> usize {
        let (block_size, path) = (kv.block_size(), self.path(kv, prompt));
        let keys = prompt.keys(&kv.index.shape).unwrap();
        let serves = |len: usize| {
            let mut media = keys.iter().flat_map(BlockKeys::media).filter(|m| m.is_bidirectional());
            !media.any(|media| media.span().start < len && len < media.span().end)
                && kv.groups().iter().enumerate().all(|(index, group)| {
                    let has = |token| self.entries[&path[token / block_size]].1.contains(&index);
                    *group == Group::Full || needed_tokens(kv, *group, len).all(has)
                })
        };
        (1..=path.len()).rev().map(|len| len * block_size).find(|&len| serves(len)).unwrap_or(0)
    }
}
