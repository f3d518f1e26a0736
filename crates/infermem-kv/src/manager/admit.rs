//! Looking up a prompt, and holding what is found.

use super::{KvManager, encoder};
use crate::{
    BlockId, Foreign, KvError, MAX_SEQUENCE_TOKENS, Media, PinnedPrefix, Prompt, Retention,
    Sequence,
    group::TableKind,
    index::{Index, NodeId, SequenceUsage},
    prompt::{Keys, Request},
    sequence::{SequenceState, Table},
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
        let _span = tracing::debug_span!("admit", prompt_tokens = prompt.tokens().len()).entered();
        let keys = prompt.keys(&self.index.shape)?;
        let sequence = self.open(prompt.into(), self.reusable(prompt.tokens(), &keys)?, keys);
        let hit_tokens = self.sequences.states[sequence.slot as usize].hit_tokens;
        tracing::debug!(sequence = ?sequence.id(), hit_tokens, "looked up a prompt");
        Ok(sequence)
    }

    /// The tokens of a prompt that a lookup may compare, unless it can never fit.
    pub(crate) fn reusable<'a>(
        &self,
        tokens: &'a [u32],
        keys: &Keys,
    ) -> Result<&'a [u32], KvError> {
        let shape = &self.index.shape;
        let needed_blocks =
            shape.check_fits((tokens.len() as u32).div_ceil(shape.block_size), keys)?;
        // To start from checkpoints, there must be room for them beside their copies.
        let has_room = needed_blocks + shape.num_recurrent <= self.num_blocks();
        Ok(if has_room { &tokens[..shape.comparable(tokens.len())] } else { &[] })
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

    /// Gives a running sequence the keys of more media, as when a streaming session gains an image.
    /// No span may start among the tokens that it has committed or published.
    ///
    /// Its blocks are then found by a prompt that lists the same media. The sequence counts as
    /// started, so it cannot be [refreshed](Self::refresh) afterwards.
    pub fn add_media(&mut self, sequence: &Sequence, media: &[Media]) -> Result<(), KvError> {
        let (state, index) = (self.sequences.get_mut(sequence)?, &self.index);
        state.check_loaded()?;
        // A hit depends on the draft depth's tokens after it.
        let indexed = index.tree[state.last].end * index.shape.block_size;
        let depth = if indexed > 0 { index.shape.draft_depth } else { 0 };
        let num_tokens = state.num_known().max(indexed + depth) as usize;
        for media in media {
            let std::ops::Range { start, end } = media.span();
            if start >= end || end > MAX_SEQUENCE_TOKENS {
                return Err(KvError::BadMediaSpan { start, end, num_tokens });
            }
            if start < num_tokens || media.encoder_tokens() > 0 {
                return Err(KvError::LateMedia { start, num_tokens });
            }
        }
        media.iter().for_each(|media| state.keys.add(media, &index.shape));
        state.keys.has_late_media |= !media.is_empty();
        Ok(())
    }

    /// How many tokens [`admit`](Self::admit) would find cached, or why it would refuse. This changes
    /// nothing, so a scheduler or a router can ask about any number of requests.
    pub fn probe(&self, prompt: Prompt<'_>) -> Result<usize, KvError> {
        let keys = prompt.keys(&self.index.shape)?;
        let tokens = self.reusable(prompt.tokens(), &keys)?;
        let found = self.index.lookup(tokens, &keys, Request::from(prompt).max_hit_tokens);
        Ok(found.hit as usize * self.block_size())
    }

    /// Keeps whatever is now cached of `prompt` from being evicted or expiring.
    pub fn pin(&mut self, prompt: Prompt<'_>) -> Result<PinnedPrefix, KvError> {
        let keys = prompt.keys(&self.index.shape)?;
        // The prompt itself stops a token short of a longer one, and so may need an earlier window
        // or checkpoint.
        let len = prompt.tokens().len();
        let sequences = [len, self.index.shape.comparable(len)]
            .map(|len| self.open(prompt.into(), &prompt.tokens()[..len], keys.clone()));
        for sequence in &sequences {
            self.sequences.get_mut(sequence)?.is_pin = true;
        }
        self.num_pin_sequences += sequences.len();
        Ok(PinnedPrefix { num_tokens: self.num_committed(&sequences[0])?, sequences })
    }

    /// Lets a pinned prefix be evicted again.
    pub fn unpin(&mut self, pinned: PinnedPrefix) -> Result<(), Foreign<PinnedPrefix>> {
        if self.sequences.get(&pinned.sequences[0]).is_err() {
            return Err(Foreign(pinned));
        }
        for sequence in pinned.sequences {
            self.close(sequence, Retention::new());
        }
        Ok(())
    }

    /// Makes a sequence for a request that holds what is cached of its first `tokens`.
    pub(crate) fn open(&mut self, request: Request, tokens: &[u32], keys: Keys) -> Sequence {
        let (index, Request { prompt_tokens, is_resumed, max_hit_tokens }) =
            (&mut self.index, request);
        let found = index.lookup(tokens, &keys, max_hit_tokens);
        // A resumed request matches only its own earlier blocks, which says nothing about next
        // turns.
        let divergence = (index.shape.is_hybrid() && !is_resumed)
            .then(|| index.divergence(found, prompt_tokens as u32));
        let sequence = self.sequences.insert();
        let state = &mut self.sequences.states[sequence.slot as usize];
        state.last = index.hold_prefix(found.node, found.hit);
        let last = &mut index.tree[state.last];
        last.eviction.is_branch_point |= last.num_children > 0 && found.on_device == found.matched;

        state.rest_at(found.hit * index.shape.block_size);
        (state.is_resumed, state.matched_run) = (is_resumed, found.node);
        state.usage = SequenceUsage {
            prompt_tokens: prompt_tokens as u32,
            divergence,
            ..SequenceUsage::default()
        };
        state.divergence_tokens = index.divergence_model.distance_tokens();
        (state.hit_tokens, state.matched_blocks, state.keys) =
            (state.committed, found.matched, keys);
        let capacity = prompt_tokens / index.shape.block_size as usize + SPARE_TABLE_BLOCKS;
        for (group_index, table) in state.tables.iter_mut().enumerate() {
            let group = index.shape.groups[group_index];
            if group.table_kind().is_by_position() {
                table.blocks.reserve(capacity);
                table.blocks.resize(found.hit as usize, BlockId::NULL);
            }
            if group.keeps_every_block() {
                index.read_table(state.last, group_index, &mut table.blocks);
            } else if group.table_kind() == TableKind::Window {
                table.first = found.hit;
            }
        }
        if index.shape.is_hybrid() {
            hold_sparse_blocks(state, index, state.last, found.hit);
            encoder::hold_cached(state, index);
        }
        sequence
    }
}

/// Takes from the path to `node` the window blocks and checkpoints that the tables lack in order to
/// continue after `end` blocks.
pub(super) fn hold_sparse_blocks(
    state: &mut SequenceState,
    index: &mut Index,
    node: NodeId,
    end: u32,
) {
    for (group_index, Table { blocks, first, .. }) in state.tables.iter_mut().enumerate() {
        let group = index.shape.groups[group_index];
        match group.table_kind() {
            TableKind::Prefix | TableKind::Encoder => {}
            TableKind::Recurrent if end == 0 || !blocks.is_empty() => {}
            TableKind::Recurrent => {
                blocks.push(hold(
                    index,
                    index.tree.ancestor_reaching(node, end),
                    group_index,
                    end - 1,
                ));
            }
            TableKind::Window => {
                let needed = index.shape.first_needed(group, end);
                let missing = needed..*first;
                *first = needed.min(*first);
                let (mut node, num_sinks) = (node, index.shape.sink_blocks(group).min(needed));
                for position in (0..num_sinks).chain(missing).rev() {
                    if blocks[position as usize].is_null() {
                        node = index.tree.ancestor_reaching(node, position + 1);
                        blocks[position as usize] = hold(index, node, group_index, position);
                    }
                }
            }
        }
    }
}

/// Gives the caller a reference on a listed block. Having been hit, the block is likely to be hit
/// again.
fn hold(index: &mut Index, node: NodeId, group: usize, position: u32) -> BlockId {
    let block = index.tree.block_at(node, group, position);
    index.blocks.share(block);
    index.mark_likely(block);
    block
}
