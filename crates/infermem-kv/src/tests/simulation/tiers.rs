//! A naive model of the lower tiers.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use super::Request;
use crate::tests::model::{Slot, needed_tokens};
use crate::{KvManager, transfer::BlockName};

#[derive(Default)]
pub(super) struct Tiers {
    /// Every name that has come up, both ways.
    contents: HashMap<BlockName, Vec<Slot>>,
    names: HashMap<Vec<Slot>, HashSet<BlockName>>,
    /// For each tier, what it has now.
    stored: Vec<HashSet<BlockName>>,
    /// For each tier, what the manager has reason to think it has.
    given: Vec<HashSet<BlockName>>,
}

impl Tiers {
    pub(super) fn new(num_tiers: usize) -> Self {
        let empty = vec![HashSet::new(); num_tiers];
        Self { stored: empty.clone(), given: empty, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.stored.len()
    }

    /// Checks that equal names mean equal contents, and the other way round.
    pub(super) fn learn(&mut self, kv: &KvManager, name: BlockName, slots: &[Slot]) {
        let slots = if kv.groups()[name.group].is_recurrent() { &slots[..1] } else { slots };
        assert_eq!(self.contents.entry(name).or_insert(slots.to_vec()), slots, "one name for two");
        let names = self.names.entry(slots.to_vec()).or_default();
        names.insert(name);
        // A state does not depend on the draft depth's tokens, though its name does.
        let may_differ = kv.groups()[name.group].is_recurrent() && kv.index.shape.draft_depth > 0;
        assert!(names.len() == 1 || may_differ, "two names for one");
    }

    pub(super) fn contents(&self, name: BlockName) -> &[Slot] {
        &self.contents[&name]
    }

    pub(super) fn give(&mut self, tier: usize, name: BlockName, is_lost: bool) {
        self.given[tier].insert(name);
        self.stored[tier].extend((!is_lost).then_some(name));
    }

    pub(super) fn came_from(&mut self, tier: usize, name: BlockName) {
        self.given[tier..].iter_mut().for_each(|given| _ = given.insert(name));
    }

    pub(super) fn was_given(&self, tier: usize, slots: &[Slot]) -> bool {
        self.names.get(slots).is_some_and(|names| !self.given[tier].is_disjoint(names))
    }

    pub(super) fn has(&self, slots: &[Slot]) -> bool {
        self.names.get(slots).into_iter().flatten().any(|&name| self.first_with(name).is_some())
    }

    /// Empties a tier.
    pub(super) fn wipe(&mut self, tier: usize) {
        self.stored[tier].clear();
        self.given[tier].clear();
    }

    /// Loses about one block in eight, whatever order the set has.
    pub(super) fn decay(&mut self, tier: usize, rng: &mut Rng) {
        let (at, unlucky) = (rng.usize(..32), rng.usize(..8));
        let lot = |name: &BlockName| (usize::from(name.digest.as_bytes()[at]) + name.group) % 8;
        self.stored[tier].retain(|name| lot(name) != unlucky);
    }

    pub(super) fn is_in(&self, tier: usize, name: BlockName) -> bool {
        self.stored[tier].contains(&name)
    }

    pub(super) fn first_with(&self, name: BlockName) -> Option<usize> {
        self.stored.iter().position(|stored| stored.contains(&name))
    }
}

/// What each whole block of a request must hold, by position and then by group.
pub(super) fn blocks_of(kv: &KvManager, request: &Request) -> Vec<Vec<Slot>> {
    let mut blocks = Vec::new();
    let (size, depth) = (kv.block_size(), kv.index.shape.draft_depth as usize);
    let len = request.tokens.len().saturating_sub(depth);
    let (contents, states) = (request.contents(len, depth, len), request.states(len));
    for (contents, states) in contents.chunks_exact(size).zip(states.chunks(size)) {
        for (index, group) in kv.groups().iter().enumerate() {
            let kept = if group.is_recurrent() { &states[size - 1..] } else { contents };
            blocks.push(kept.iter().map(|&content| (index, content)).collect());
        }
    }
    blocks
}

/// The indices, among those blocks, that a hit of `len` tokens needs beyond one of `start`.
pub(super) fn needed(kv: &KvManager, start: usize, len: usize) -> Vec<usize> {
    let (mut indices, groups) = (Vec::new(), kv.groups());
    for (index, &group) in groups.iter().enumerate().filter(|_| len > start) {
        let tokens = needed_tokens(kv, group, len).filter(|&token| token >= start);
        indices.extend(tokens.map(|token| token / kv.block_size() * groups.len() + index));
    }
    indices.sort_unstable();
    indices.dedup();
    indices
}

/// The longest hit from `start` to `end` for which `has` every block, by trying every length.
pub(super) fn longest(
    kv: &KvManager,
    request: &Request,
    start: usize,
    end: usize,
    has: impl Fn(usize) -> bool,
) -> usize {
    let lens = (start..=end).step_by(kv.block_size()).filter(|&len| !request.splits_a_span(len));
    lens.filter(|&len| needed(kv, start, len).into_iter().all(&has)).max().unwrap()
}
