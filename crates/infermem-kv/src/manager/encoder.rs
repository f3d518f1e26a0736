//! Cross attention's blocks.
//!
//! A sequence whose media are cached holds their blocks from admission. Any other takes blocks with
//! its first reservation, writes them in its first step, and caches them with its first commit.

use super::KvManager;
use crate::{
    BlockId, KvError, Sequence,
    group::TableKind,
    index::Index,
    sequence::{EncoderStage, SequenceState},
};

impl KvManager {
    /// Whether the sequence's next step must run the encoder, and write the K and V of
    /// [cross attention](crate::Group::Cross). Ask before [`prepare`](Self::prepare).
    pub fn needs_encoder(&self, sequence: &Sequence) -> Result<bool, KvError> {
        let state = self.sequences.get(sequence)?;
        Ok(has_encoder(state, &self.index) && state.encoder_stage == EncoderStage::Due)
    }
}

pub(crate) fn has_encoder(state: &SequenceState, index: &Index) -> bool {
    index.shape.num_cross > 0 && state.keys.encoder.is_some()
}

/// The sequence's blocks, of each cross-attention group in turn.
pub(crate) fn blocks(state: &SequenceState, index: &Index) -> Vec<BlockId> {
    let groups = index.shape.groups_of_kind(TableKind::Encoder);
    groups.flat_map(|(group, _)| &state.tables[group].blocks).copied().collect()
}

/// Gives a sequence that has none the written `blocks`, of which it is an owner.
pub(crate) fn set_blocks(state: &mut SequenceState, index: &Index, blocks: &[BlockId]) {
    let by_group = blocks.chunks(index.shape.encoder_blocks(&state.keys) as usize);
    for ((group, _), blocks) in index.shape.groups_of_kind(TableKind::Encoder).zip(by_group) {
        state.tables[group].blocks.extend_from_slice(blocks);
    }
    state.encoder_stage = EncoderStage::Written;
}

pub(super) fn hold_cached(state: &mut SequenceState, index: &mut Index) {
    if let Some(key) = &state.keys.encoder
        && let Some(cached) = index.cross_cache.hold(key, &mut index.blocks).map(<[_]>::to_vec)
    {
        set_blocks(state, index, &cached);
    }
}

/// Records that the sequence's blocks are written, and lets other requests find them.
pub(crate) fn cache(state: &mut SequenceState, index: &mut Index) {
    state.encoder_stage = EncoderStage::Written;
    if let Some(key) = &state.keys.encoder
        && index.shape.num_cross > 0
        && index.tree.is_searchable()
    {
        let written = blocks(state, index);
        index.cross_cache.insert(key, written, &mut index.blocks);
    }
}

/// Gives back the sequence's blocks. Unless they `may_stay`, its last holder frees what is cached.
pub(super) fn drop_blocks(state: &mut SequenceState, index: &mut Index, may_stay: bool) {
    state.encoder_stage = EncoderStage::Due;
    let Some(key) = &state.keys.encoder else { return };
    for (group, _) in index.shape.groups_of_kind(TableKind::Encoder) {
        let table = &mut state.tables[group];
        table.blocks.drain(..).rev().for_each(|block| index.blocks.release(block));
    }
    let tick = may_stay.then(|| index.next_tick());
    index.cross_cache.release(key, tick, &mut index.blocks);
}
