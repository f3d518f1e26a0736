//! Turning reservations into a step that kernels can run.

use super::KvManager;
use crate::{
    BlockCopy, BlockId, KvError, Metadata, Sequence,
    group::TableKind,
    metadata::Row,
    sequence::{EncoderStage, SequenceState},
    shape::Shape,
};

/// The size of a prepared step, and the copies and clearing that must come before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step<'a> {
    /// Rows in the batch, before padding.
    pub num_sequences: usize,
    /// Tokens in the batch, before padding.
    pub num_tokens: usize,
    /// The most tokens that one sequence has in this step.
    pub max_query_len: usize,
    /// The length of the longest sequence, this step included.
    pub max_context_len: usize,
    /// Blocks to copy after all earlier steps and before this one. Only forks, truncation and
    /// recurrent groups cause any.
    pub copies: &'a [BlockCopy],
    /// Blocks to fill with zeros after all earlier steps and before this one. No copy involves them.
    ///
    /// They are new to their sequence, and the step leaves some of their slots unwritten. Stale
    /// bytes there may read as NaN, which a kernel that masks by multiplying would spread. See
    /// [`clear_blocks`](crate::KvManagerBuilder::clear_blocks).
    pub clears: &'a [BlockId],
}

impl KvManager {
    /// Writes the metadata for one step: for each sequence of `batch`, the slots that it has
    /// reserved since it was last prepared.
    ///
    /// Pass one [`Metadata`], or for a hybrid model an array of one for each layer group.
    pub fn prepare<'a, 'm>(
        &mut self,
        batch: impl IntoIterator<Item = &'a Sequence>,
        metadata: &mut (impl AsMut<[Metadata<'m>]> + ?Sized),
    ) -> Result<Step<'_>, KvError> {
        self.prepare_with(batch, metadata, |_| Ok(()))
    }

    /// As [`prepare`](Self::prepare), for an engine that may fail to queue the step's copies and
    /// clearing. `queue` is given the step first, and if it fails, the step is not prepared.
    pub fn prepare_with<'a, 'm, E: From<KvError>>(
        &mut self,
        batch: impl IntoIterator<Item = &'a Sequence>,
        metadata: &mut (impl AsMut<[Metadata<'m>]> + ?Sized),
        queue: impl FnOnce(Step<'_>) -> Result<(), E>,
    ) -> Result<Step<'_>, E> {
        self.release_dropped_publishers();
        self.batch.clear();
        self.num_batches += 1;
        let mut step = Step {
            num_sequences: 0,
            num_tokens: 0,
            max_query_len: 0,
            max_context_len: 0,
            copies: &[],
            clears: &[],
        };
        for (row, sequence) in batch.into_iter().enumerate() {
            let state = self.sequences.get_mut(sequence)?;
            state.check_valid()?;
            if std::mem::replace(&mut state.batch, self.num_batches) == self.num_batches {
                return Err(KvError::RepeatedSequence { row }.into());
            }
            self.batch.push(sequence.slot);
            let query_len = (state.reserved - state.prepared) as usize;
            step.num_sequences += 1;
            step.num_tokens += query_len;
            step.max_query_len = step.max_query_len.max(query_len);
            step.max_context_len = step.max_context_len.max(state.reserved as usize);
        }
        self.plan_batch(metadata.as_mut())?;
        queue(Step { copies: self.pending_copies(), clears: &self.clears, ..step })?;
        self.hand_out_batch(metadata.as_mut());
        Ok(Step { copies: &self.copies, clears: &self.clears, ..step })
    }

    /// Checks that the metadata can hold the batch, and lists the blocks to clear.
    fn plan_batch(&mut self, metadata: &[Metadata<'_>]) -> Result<(), KvError> {
        let (shape, num_groups) = (&self.index.shape, self.groups().len());
        if metadata.len() > num_groups {
            return Err(KvError::NoSuchGroup { group: num_groups, num_groups });
        }
        if metadata.len() < num_groups {
            return Err(KvError::MetadataTooSmall {
                name: "metadata",
                len: metadata.len(),
                needed: num_groups,
            });
        }
        let states = self.batch.iter().map(|&slot| &self.sequences.states[slot as usize]);
        for (group, metadata) in metadata.iter().enumerate() {
            let table_kind = shape.groups[group].table_kind();
            metadata.check(states.clone().map(|state| row(state, table_kind, group)), shape)?;
        }
        self.clears.clear();
        for state in states.take_while(|_| self.clear_blocks) {
            self.clears
                .extend((0..num_groups).flat_map(|group| blocks_to_clear(state, shape, group)));
        }
        Ok(())
    }

    fn hand_out_batch(&mut self, metadata: &mut [Metadata<'_>]) {
        let (shape, states) = (&self.index.shape, &mut self.sequences.states);
        for (group, metadata) in metadata.iter_mut().enumerate() {
            let table_kind = shape.groups[group].table_kind();
            let rows =
                self.batch.iter().map(|&slot| row(&states[slot as usize], table_kind, group));
            metadata.write(rows, shape.block_size);
        }
        for &slot in &self.batch {
            let state = &mut states[slot as usize];
            if encodes(state) {
                state.encoder_stage = EncoderStage::Prepared;
            }
            state.prepared = state.reserved;
            if self.clear_blocks {
                state
                    .tables
                    .iter_mut()
                    .for_each(|table| table.num_clean = table.blocks.len() as u32);
            }
        }
        let is_unwritten = |state: &SequenceState| state.num_known() > state.prepared;
        self.index.unwritten.retain(|&slot| is_unwritten(&states[slot as usize]));
        self.drain_copies();
    }

    /// How many leading tokens all of `batch` have committed in the same blocks of a group, for
    /// cascade attention. They are whole blocks, and 0 unless the group has full attention.
    pub fn common_prefix_tokens<'a>(
        &self,
        batch: impl IntoIterator<Item = &'a Sequence>,
        group: usize,
    ) -> Result<usize, KvError> {
        let mut common: Option<&[BlockId]> = None;
        for sequence in batch {
            let table = self.block_table(sequence, group)?;
            let whole = self.index.shape.final_blocks(self.sequences.get(sequence)?.committed);
            let table = if self.groups()[group].keeps_every_block() {
                &table[..whole as usize]
            } else {
                &[]
            };
            let len = common.unwrap_or(table).iter().zip(table).take_while(|(a, b)| a == b).count();
            common = Some(&table[..len]);
        }
        Ok(common.map_or(0, <[_]>::len) * self.block_size())
    }

    /// The copies that the next [`prepare`](Self::prepare) will hand out. Running them more than
    /// once before the step is harmless.
    pub fn pending_copies(&self) -> &[BlockCopy] {
        self.index.blocks.copies.pending()
    }

    /// Hands out the pending copies, for engines that build their own metadata and so never call
    /// [`prepare`](Self::prepare). Call it for every step, and run them before the step.
    /// Only `prepare` lists the [blocks to clear](Step::clears).
    #[must_use = "the next step reads wrong bytes unless these are copied"]
    pub fn take_copies(&mut self) -> &[BlockCopy] {
        self.release_dropped_publishers();
        for slot in self.index.unwritten.drain(..) {
            let state = &mut self.sequences.states[slot as usize];
            state.handed_out = state.num_known();
        }
        self.drain_copies();
        &self.copies
    }

    /// A sequence that was dropped after publishing is in no batch, so its blocks will never be
    /// written. That cannot wait for the next `advance`.
    #[inline]
    fn release_dropped_publishers(&mut self) {
        if !self.index.unwritten.is_empty() {
            self.release_dropped();
        }
    }

    fn drain_copies(&mut self) {
        self.copy_round += 1;
        self.index.blocks.drain_copies(&mut self.copies);
    }
}

/// Whether the sequence's next step is the one that writes cross attention's K and V, if it has any.
#[inline]
fn encodes(state: &SequenceState) -> bool {
    state.encoder_stage == EncoderStage::Due && state.reserved > state.prepared
}

#[inline]
fn row(state: &SequenceState, table_kind: TableKind, group: usize) -> Row<'_> {
    let (start, end, blocks) = (state.prepared, state.reserved, &state.tables[group].blocks[..]);
    let row = Row { start, end, first_written: start, context_len: end, blocks, is_paged: true };
    match table_kind {
        TableKind::Prefix | TableKind::Window => row,
        TableKind::Recurrent => Row { is_paged: false, ..row },
        TableKind::Encoder if encodes(state) => {
            Row { first_written: 0, context_len: state.keys.encoder_tokens(), ..row }
        }
        TableKind::Encoder => {
            let len = if state.encoder_stage == EncoderStage::Due {
                0
            } else {
                state.keys.encoder_tokens()
            };
            Row { first_written: len, context_len: len, ..row }
        }
    }
}

/// The blocks of a group that are new to the sequence, and that its next step does not fill.
fn blocks_to_clear<'a>(state: &'a SequenceState, shape: &Shape, group: usize) -> &'a [BlockId] {
    let (table, size) = (&state.tables[group], shape.block_size);
    let first = match shape.groups[group].table_kind() {
        TableKind::Prefix | TableKind::Window if table.num_clean as usize == table.blocks.len() => {
            return &[];
        }
        TableKind::Prefix | TableKind::Window => {
            table.num_clean.max(state.committed.div_ceil(size)).max(state.reserved / size)
        }
        TableKind::Encoder if encodes(state) => state.keys.encoder_tokens() / size,
        // A recurrent kernel is told when to start from zeros.
        TableKind::Recurrent | TableKind::Encoder => return &[],
    };
    &table.blocks[first as usize..]
}
