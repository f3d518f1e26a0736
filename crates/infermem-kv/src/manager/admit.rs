//! Looking up a prompt, and holding what is found.

use super::KvManager;
use crate::{
    BlockId, Foreign, Group, KvError, PinnedPrefix, Prompt, Retention, Sequence,
    index::{Index, NodeId, Visit},
    prompt::Keys,
    sequence::{Phase, State, Table},
};

/// Tables start with room for this many blocks beyond the prompt, so that decoding seldom has to
/// grow them.
pub(super) const SPARE_TABLE_BLOCKS: usize = 256;

impl KvManager {
    /// Starts a sequence, which holds the longest cached prefix of `prompt`.
    ///
    /// [`num_committed`](Self::num_committed) tells how long that is. It is whole blocks, and never
    /// the whole prompt, since the last token must be computed to get logits. Nothing is allocated
    /// or evicted yet, so the only lack of room that this reports is [`KvError::NeverFits`].
    pub fn admit(&mut self, prompt: Prompt<'_>) -> Result<Sequence, KvError> {
        let (shape, tokens) = (&self.index.shape, prompt.tokens());
        let keys = prompt.keys(shape.block_size)?;
        let end = (tokens.len() as u32).div_ceil(shape.block_size);
        let (needed_blocks, num_blocks) = (shape.footprint(end - 1, end), self.num_blocks());
        if needed_blocks > num_blocks {
            return Err(KvError::NeverFits { needed_blocks, num_blocks });
        }
        Ok(self.open(&tokens[..tokens.len() - 1], tokens.len(), keys))
    }

    /// Repeats the lookup for a sequence that has not reserved anything yet, and tells how many
    /// tokens are now cached.
    ///
    /// This is how requests that arrive together share: hold back all but one, and refresh them
    /// once it has committed the common prefix.
    pub fn refresh(&mut self, sequence: &Sequence, prompt: Prompt<'_>) -> Result<usize, KvError> {
        let state = self.sequences.get(sequence)?;
        if state.phase != Phase::Waiting || state.num_uncommitted() > 0 {
            return Err(KvError::AlreadyStarted);
        }
        let other = self.admit(prompt)?;
        self.sequences.swap(sequence, &other);
        self.close(other, Retention::new());
        self.num_committed(sequence)
    }

    /// How many tokens [`admit`](Self::admit) would find cached. This changes nothing, so a
    /// scheduler or a router can ask about any number of requests.
    pub fn probe(&self, prompt: Prompt<'_>) -> Result<usize, KvError> {
        let (keys, tokens) = (prompt.keys(self.index.shape.block_size)?, prompt.tokens());
        Ok(self.index.lookup(&tokens[..tokens.len() - 1], &keys).hit as usize * self.block_size())
    }

    /// Keeps whatever is now cached of `prompt` from being evicted or expiring.
    pub fn pin(&mut self, prompt: Prompt<'_>) -> Result<PinnedPrefix, KvError> {
        let keys = prompt.keys(self.index.shape.block_size)?;
        let sequence = self.open(prompt.tokens(), prompt.tokens().len(), keys);
        self.num_pins += 1;
        Ok(PinnedPrefix { num_tokens: self.num_committed(&sequence)?, sequence })
    }

    /// Lets a pinned prefix be evicted again.
    pub fn unpin(&mut self, pinned: PinnedPrefix) -> Result<(), Foreign<PinnedPrefix>> {
        if self.sequences.get(&pinned.sequence).is_err() {
            return Err(Foreign(pinned));
        }
        self.num_pins -= 1;
        self.close(pinned.sequence, Retention::new());
        Ok(())
    }

    /// Makes a sequence that holds the cached prefix of `tokens`.
    fn open(&mut self, tokens: &[u32], prompt_tokens: usize, keys: Keys) -> Sequence {
        let index = &mut self.index;
        let found = index.lookup(tokens, &keys);
        let sequence = self.sequences.insert();
        let state = &mut self.sequences.states[sequence.slot as usize];
        state.last = index.hold_prefix(found.node, found.hit);
        let last = &mut index.tree[state.last];
        last.standing.is_junction |= last.num_children > 0;

        state.rest_at(found.hit * index.shape.block_size);
        state.visit = Visit { prompt_tokens: prompt_tokens as u32, ..Visit::default() };
        (state.hit_tokens, state.matched_blocks, state.keys) =
            (state.committed, found.matched, keys);
        let capacity = prompt_tokens / index.shape.block_size as usize + SPARE_TABLE_BLOCKS;
        for (table, group) in state.tables.iter_mut().zip(&index.shape.groups) {
            if !group.is_recurrent() {
                table.blocks.reserve(capacity);
                table.blocks.resize(found.hit as usize, BlockId::NULL);
                table.first = found.hit;
            }
        }
        load_tables(state, index, state.last, found.hit);
        sequence
    }
}

/// Takes from the path to `node` whatever the tables lack in order to continue after `end` blocks.
pub(super) fn load_tables(state: &mut State, index: &mut Index, node: NodeId, end: u32) {
    for (group_index, Table { blocks, first }) in state.tables.iter_mut().enumerate() {
        let group = index.shape.groups[group_index];
        let loaded = if group.is_recurrent() {
            blocks.extend(
                index.blocks_backwards(node, end, group_index).next().map(|(_, block)| block),
            );
            &blocks[..]
        } else {
            let needed = index.shape.first_needed(group, end);
            let missing = &mut blocks[..std::mem::replace(first, needed) as usize];
            index.read_table(node, group_index, needed, missing);
            &missing[needed as usize..]
        };
        if group != Group::Full {
            for &block in loaded {
                index.blocks.share(block);
                index.blocks.idle.keep(block);
            }
        }
    }
}
