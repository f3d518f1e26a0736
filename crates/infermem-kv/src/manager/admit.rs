//! Looking up a prompt, and holding what is found.

use super::KvManager;
use crate::{
    BlockId, Foreign, Group, KvError, PinnedPrefix, Prompt, Retention, Sequence,
    index::{Index, NodeId, Visit},
    prompt::{Keys, Request},
    sequence::{State, Table},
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
        let keys = prompt.keys(self.index.shape.block_size)?;
        Ok(self.open(prompt.into(), self.reusable(prompt.tokens())?, keys))
    }

    /// The tokens of a prompt that may come from the cache, unless it can never fit.
    pub(crate) fn reusable<'a>(&self, tokens: &'a [u32]) -> Result<&'a [u32], KvError> {
        let shape = &self.index.shape;
        let needed_blocks = shape.check_fits((tokens.len() as u32).div_ceil(shape.block_size))?;
        // To start from checkpoints, there must be room for them beside their copies.
        let has_room = needed_blocks + shape.num_recurrent <= self.num_blocks();
        Ok(if has_room { &tokens[..tokens.len() - 1] } else { &[] })
    }

    /// Repeats the lookup for a sequence that has not reserved anything yet, and tells how many
    /// tokens are now cached.
    ///
    /// This is how requests that arrive together share: hold back all but one, and refresh them
    /// once it has committed the common prefix.
    pub fn refresh(&mut self, sequence: &Sequence, prompt: Prompt<'_>) -> Result<usize, KvError> {
        self.sequences.get(sequence)?.check_waiting()?;
        let other = self.admit(prompt)?;
        self.sequences.swap(sequence, &other);
        self.close(other, Retention::new());
        self.num_committed(sequence)
    }

    /// How many tokens [`admit`](Self::admit) would find cached, or why it would refuse. This changes
    /// nothing, so a scheduler or a router can ask about any number of requests.
    pub fn probe(&self, prompt: Prompt<'_>) -> Result<usize, KvError> {
        let keys = prompt.keys(self.index.shape.block_size)?;
        let found = self.index.lookup(self.reusable(prompt.tokens())?, &keys);
        Ok(found.hit as usize * self.block_size())
    }

    /// Keeps whatever is now cached of `prompt` from being evicted or expiring.
    pub fn pin(&mut self, prompt: Prompt<'_>) -> Result<PinnedPrefix, KvError> {
        let keys = prompt.keys(self.index.shape.block_size)?;
        // The prompt itself stops a token short of a longer one, and so may need an earlier window
        // or checkpoint.
        let len = prompt.tokens().len();
        let sequences = [len, len - 1]
            .map(|len| self.open(prompt.into(), &prompt.tokens()[..len], keys.clone()));
        self.num_pins += 1;
        Ok(PinnedPrefix { num_tokens: self.num_committed(&sequences[0])?, sequences })
    }

    /// Lets a pinned prefix be evicted again.
    pub fn unpin(&mut self, pinned: PinnedPrefix) -> Result<(), Foreign<PinnedPrefix>> {
        if self.sequences.get(&pinned.sequences[0]).is_err() {
            return Err(Foreign(pinned));
        }
        self.num_pins -= 1;
        for sequence in pinned.sequences {
            self.close(sequence, Retention::new());
        }
        Ok(())
    }

    /// Makes a sequence for a request that holds what is cached of its first `tokens`.
    pub(crate) fn open(&mut self, request: Request, tokens: &[u32], keys: Keys) -> Sequence {
        let (index, Request { prompt_tokens, is_resumed }) = (&mut self.index, request);
        let found = index.lookup(tokens, &keys);
        let sequence = self.sequences.insert();
        let state = &mut self.sequences.states[sequence.slot as usize];
        state.last = index.hold_prefix(found.node, found.hit);
        let last = &mut index.tree[state.last];
        last.standing.is_junction |= last.num_children > 0;

        state.rest_at(found.hit * index.shape.block_size);
        state.is_resumed = is_resumed;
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
