//! A prompt that waits for more than the device has of it.

use std::sync::{Arc, OnceLock};

use super::load::{LoadKind, Waiter};
use super::{BlockName, Generation, Load, MatchedBlocks, Prefix};
use crate::group::TableKind;
use crate::index::NodeId;
use crate::prompt::{Keys, Request};
use crate::{KvError, KvManager, Prompt, Sequence};

/// What to ask the lower tiers for on behalf of one sequence. It holds no block.
#[derive(Clone, Debug)]
pub struct Wanted {
    generation: Generation,
    waiter: Waiter,
    request: Request,
    prefix: Arc<Prefix>,
    keys: Keys,
    names: OnceLock<Vec<BlockName>>,
    num_groups: usize,
    num_cached: usize,
    needs_stores: bool,
}

impl Wanted {
    /// Every block that could be a hit. Cross attention's blocks have indices in it too, but are
    /// never stored or asked for.
    pub fn prefix(&self) -> &Arc<Prefix> {
        &self.prefix
    }

    /// The name of each block of the [prefix](Self::prefix). The first call hashes the tokens.
    pub fn names(&self) -> &[BlockName] {
        let names = |&digest| (0..self.num_groups).map(move |group| BlockName { digest, group });
        self.names.get_or_init(|| self.prefix.digests().iter().flat_map(names).collect())
    }

    /// How many of the first blocks were for tokens that the pool already had.
    pub fn num_cached(&self) -> usize {
        self.num_cached
    }

    /// False if there are no stores, or the device and host memory had all of it between them.
    pub fn needs_stores(&self) -> bool {
        self.needs_stores
    }
}

impl KvManager {
    /// Makes a sequence that has not started wait for more of the `prompt` that it was admitted
    /// with, unless the pool has all of it that can be reused. Until
    /// [`stop_loading`](Self::stop_loading), it can only be released.
    ///
    /// With host memory and no stores, it waits only for what the index had at its admission.
    pub fn expect_load(
        &mut self,
        sequence: &Sequence,
        prompt: Prompt<'_>,
    ) -> Result<Option<Wanted>, KvError> {
        let (block_size, num_groups) = (self.block_size(), self.groups().len());
        let (keys, request) = (prompt.keys(&self.index.shape)?, Request::from(prompt));
        let depth = self.index.shape.draft_depth as usize;
        let tokens = self.reusable(prompt.tokens(), &keys)?;
        let (state, index) = (self.sequences.get_mut(sequence)?, &self.index);
        state.check_waiting()?;
        let mut end = tokens.len().saturating_sub(depth).min(request.max_hit_tokens) / block_size;
        if index.host.is_on() && !index.save_queues.is_on() {
            end = end.min(state.matched_blocks as usize);
        }
        let hit = state.committed as usize / block_size;
        if hit >= end || !index.tree.is_searchable() {
            return Ok(None);
        }

        let tokens = &tokens[..end * block_size + depth];
        let prefix = Arc::new(Prefix::of_prompt(tokens, &keys, &index.shape));
        let is_in_memory = || {
            let matched = MatchedBlocks::new(index, state.last, tokens, &keys, true);
            let has = |at, group| matched.has(at, group);
            index.shape.longest_served(hit as u32, end as u32, &keys, has) == end as u32
        };
        let needs_stores =
            index.save_queues.is_on() && !(state.matched_blocks as usize >= end && is_in_memory());
        let waiter = Waiter { sequence: sequence.id(), number: self.transfers.next_number() };
        state.awaited_load = Some(waiter.number);
        let (generation, num_cached, names) =
            (self.transfers.generation, hit * num_groups, OnceLock::new());
        Ok(Some(Wanted {
            generation,
            waiter,
            request,
            prefix,
            keys,
            names,
            num_groups,
            num_cached,
            needs_stores,
        }))
    }

    /// A hash of the first block that the device lacks of what is `wanted`, and all before it. It
    /// takes time only for what the device has beyond the sequence's hit.
    ///
    /// Loads for which it is equal would most likely fetch the same blocks, so all but one should wait.
    pub fn first_missing(&self, wanted: &Wanted) -> u64 {
        let waiter = self.sequences.get(&wanted.waiter.sequence.handle());
        let last = waiter.map_or(NodeId::ROOT, |state| state.last);
        let (position, hash) = self.index.first_missing(last, &wanted.prefix.tokens, &wanted.keys);
        u64::from(position) << 32 | u64::from(hash)
    }

    /// Takes blocks for the longest prefix that host memory and the stores can serve, going on from
    /// the device's hit. `is_stored` tells whether some store has the block with this index.
    ///
    /// The load may be empty. After [`KvError::OutOfBlocks`] it can be tried again.
    pub fn begin_load(
        &mut self,
        wanted: &Wanted,
        is_stored: impl Fn(usize) -> bool,
    ) -> Result<Load, KvError> {
        self.transfers.check_generation(wanted.generation)?;
        let Wanted { waiter, request, prefix, keys, .. } = wanted;
        let shadow = self.open(*request, &prefix.tokens, keys.clone());
        let (state, index) = (self.sequences.get_mut(&shadow)?, &self.index);
        let (shape, start) = (&index.shape, index.tree[state.last].end);
        let matched = MatchedBlocks::new(index, state.last, &prefix.tokens, keys, true);
        let index_of = |position: u32, group| position as usize * shape.groups.len() + group;
        let has = |at, group| matched.has(at, group) || is_stored(index_of(at, group));
        // Full attention's blocks show how much of the prompt an earlier one had, and so bound the
        // hit. A checkpoint or a window is kept there, as it is where prompts diverge on the
        // device.
        let mut known = prefix.num_positions() as u32;
        if shape.num_full > 0 {
            for (group, _) in shape.groups_of_kind(TableKind::Prefix) {
                known = (start..known).find(|&at| !has(at, group)).unwrap_or(known);
            }
            state.matched_blocks = state.matched_blocks.max(known);
        }
        let end = shape.longest_served(start, known, keys, has);

        let num_tokens = end * shape.block_size;
        let places = shape.places_from(start, num_tokens);
        let mut parts = Vec::with_capacity((end - start) as usize * shape.num_full);
        places.for_each(|(at, group)| parts.push((index_of(at, group), at, group)));
        let tokens = &prefix.tokens[..(num_tokens + shape.draft_depth) as usize];
        self.take_load(shadow, *waiter, LoadKind::Prefix, tokens, parts, &matched)
    }
}
