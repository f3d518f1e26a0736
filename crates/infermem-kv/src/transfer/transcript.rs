//! A whole sequence, to be continued later or elsewhere.

use super::load::{ENCODER, LoadKind, Waiter};
use super::{Generation, Lease, Load, MatchedBlocks, Transfer};
use crate::group::TableKind;
use crate::manager::encoder;
use crate::prompt::{Keys, Request};
use crate::sequence::{EncoderStage, Phase};
use crate::{Adapter, BlockKeys, KvError, KvManager, Media, Prompt, Sequence};

/// A sequence's committed tokens and keys. With the bytes of its blocks, that is all of it.
///
/// The blocks are those that it needs in order to go on, by position and then by group: the last
/// one even if it is not full, the windows, and the recurrent states. Cross attention's come last.
#[derive(Clone, Debug)]
pub struct Transcript {
    generation: Generation,
    prompt_tokens: usize,
    tokens: Vec<u32>,
    keys: Keys,
    num_blocks: usize,
    /// Whether cross attention's blocks are left out, because they are not written yet.
    needs_encoder: bool,
}

/// Where one of a [`Transcript`]'s blocks lies in its sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockPlace {
    /// The layer group.
    pub group: usize,
    /// Its position, in blocks. A recurrent state has that of the last token, and cross attention
    /// counts the encoder's tokens.
    pub position: usize,
    /// How many of its slots the sequence has written.
    pub num_tokens: usize,
}

impl Transcript {
    /// The tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// How many blocks go with it.
    pub fn num_blocks(&self) -> usize {
        self.num_blocks
    }

    /// The adapter.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.keys.iter().next()?.adapter()
    }

    /// The salt.
    pub fn salt(&self) -> Option<&[u8]> {
        self.keys.iter().next()?.salt()
    }

    /// The media spans, unless a [`Prompt`] of its tokens could not have its keys.
    pub fn media(&self) -> Result<Vec<Media>, KvError> {
        let num_tokens = self.tokens.len();
        if self.keys.has_media_after(num_tokens) || self.needs_encoder {
            return Err(KvError::UnfinishedMedia { num_tokens });
        }
        Ok(self.keys.iter().flat_map(BlockKeys::media).cloned().collect())
    }
}

impl KvManager {
    /// Describes a sequence with no step under way, and leases its blocks as they are now. The
    /// sequence can go on, or be released.
    ///
    /// Run the [pending copies](Self::pending_copies) before reading the blocks. An append-only
    /// sequence cannot write to a leased block, so it may have to wait for the lease to end.
    pub fn lease_sequence(&mut self, sequence: &Sequence) -> Result<(Transcript, Lease), KvError> {
        self.sequences.get(sequence)?.check_loaded()?;
        if !self.index.unwritten.is_empty() {
            return Err(KvError::Unwritten);
        }
        // The fork freezes the blocks: the sequence must copy any of them before it writes.
        let fork = self.share(sequence)?;
        let ([state, frozen], tree) = (self.sequences.pair(sequence, &fork), &self.index.tree);
        // Releasing the fork must not count in the statistics or teach the policy.
        frozen.phase = Phase::Waiting;

        let tokens = tree.tokens_from(state.last, 0).chain(state.tail.iter().copied()).collect();
        let shape = &self.index.shape;
        let mut blocks = Vec::from_iter(shape.places(state.committed).map(|(position, group)| {
            let at = if shape.groups[group].is_recurrent() { 0 } else { position as usize };
            frozen.tables[group].blocks[at]
        }));
        blocks.extend(encoder::blocks(frozen, &self.index));
        let transcript = Transcript {
            generation: self.transfers.generation,
            prompt_tokens: state.usage.prompt_tokens as usize,
            tokens,
            keys: state.keys.clone(),
            num_blocks: blocks.len(),
            needs_encoder: encoder::has_encoder(frozen, &self.index)
                && frozen.encoder_stage != EncoderStage::Written,
        };
        let id = self.transfers.insert(Transfer { sequence: Some(fork), ..Transfer::default() });
        Ok((transcript, Lease { id, blocks, names: Vec::new(), entries: Vec::new() }))
    }

    /// Describes the sequence that another manager, of the same groups and block size, has after
    /// committing all of `prompt`.
    pub fn transcribe(&self, prompt: Prompt<'_>) -> Result<Transcript, KvError> {
        let (shape, tokens) = (&self.index.shape, prompt.tokens());
        let keys = prompt.keys(shape)?;
        let encoder_blocks = shape.num_cross * shape.encoder_blocks(&keys) as usize;
        Ok(Transcript {
            generation: self.transfers.generation,
            keys,
            prompt_tokens: tokens.len(),
            tokens: tokens.to_vec(),
            num_blocks: shape.places(tokens.len() as u32).count() + encoder_blocks,
            needs_encoder: false,
        })
    }

    /// Where each of a transcript's blocks lies, in their order.
    pub fn places(&self, transcript: &Transcript) -> Vec<BlockPlace> {
        let (shape, block_size) = (&self.index.shape, self.block_size());
        let place = |group, position: u32, len: usize| {
            let (position, before) = (position as usize, position as usize * block_size);
            BlockPlace { group, position, num_tokens: (len - before).min(block_size) }
        };
        let (len, encoded) = (transcript.tokens.len(), transcript.keys.encoder_tokens() as usize);
        let own = shape.places(len as u32).map(|(position, group)| place(group, position, len));
        let crossed = shape.groups_of_kind(TableKind::Encoder).flat_map(|(group, _)| {
            (0..shape.encoder_blocks(&transcript.keys)).map(move |at| place(group, at, encoded))
        });
        own.chain(crossed).take(transcript.num_blocks).collect()
    }

    /// Starts a sequence that holds what is cached of `transcript`, and takes blocks for the rest.
    ///
    /// If all of them are loaded, the sequence has all the tokens. Otherwise it has just the cached
    /// ones, and the engine computes the others.
    pub fn begin_restore(&mut self, transcript: &Transcript) -> Result<(Sequence, Load), KvError> {
        self.transfers.check_generation(transcript.generation)?;
        let tokens = &transcript.tokens;
        let reusable =
            if tokens.is_empty() { &[] } else { self.reusable(tokens, &transcript.keys)? };
        match self.restore_beyond(transcript, reusable) {
            // The cached prefix's window or checkpoint may not fit beside the last one.
            Err(KvError::StepTooLarge { .. }) => self.restore_beyond(transcript, &[]),
            outcome => outcome,
        }
    }

    /// Restores all but what is cached of the `reusable` tokens.
    fn restore_beyond(
        &mut self,
        transcript: &Transcript,
        reusable: &[u32],
    ) -> Result<(Sequence, Load), KvError> {
        let Transcript { prompt_tokens, ref tokens, ref keys, .. } = *transcript;
        let request = Request { prompt_tokens, is_resumed: true, max_hit_tokens: usize::MAX };
        let [sequence, shadow] = [(); 2].map(|()| self.open(request, reusable, keys.clone()));
        let waiter = Waiter { sequence: sequence.id(), number: self.transfers.next_number() };
        let (state, index) = (self.sequences.get_mut(&sequence)?, &mut self.index);
        let start = index.tree[state.last].end;
        state.awaited_load = Some(waiter.number);
        if keys.is_private() {
            state.keys.make_private(start, index.next_tick());
        }

        let places = index.shape.places(tokens.len() as u32).enumerate();
        let places = places.filter(|&(_, (position, _))| position >= start);
        let mut parts =
            Vec::from_iter(places.map(|(index, (position, group))| (index, position, group)));
        if state.encoder_stage == EncoderStage::Due {
            let first = index.shape.places(tokens.len() as u32).count();
            parts.extend((first..transcript.num_blocks).map(|index| (index, ENCODER, 0)));
        }
        let matched = MatchedBlocks::new(index, state.last, reusable, keys, false);
        match self.take_load(shadow, waiter, LoadKind::Sequence, tokens, parts, &matched) {
            Ok(load) => Ok((sequence, load)),
            Err(error) => {
                self.release(sequence)?;
                Err(error)
            }
        }
    }
}
