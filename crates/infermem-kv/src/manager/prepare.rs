//! Turning reservations into a step that kernels can run.

use super::KvManager;
use crate::{BlockCopy, KvError, Metadata, Sequence, metadata::Row};

/// The size of a prepared step, and the copies that must run before it.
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
        self.batch.clear();
        self.num_batches += 1;
        for (row, sequence) in batch.into_iter().enumerate() {
            let state = self.sequences.get_mut(sequence)?;
            if std::mem::replace(&mut state.batch, self.num_batches) == self.num_batches {
                return Err(KvError::RepeatedSequence { row });
            }
            self.batch.push(sequence.slot);
        }
        self.prepare_batch(metadata.as_mut())
    }

    fn prepare_batch(&mut self, metadata: &mut [Metadata<'_>]) -> Result<Step<'_>, KvError> {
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
        let states = &self.sequences.states;
        let rows = |group: usize| {
            self.batch.iter().map(move |&slot| {
                let state = &states[slot as usize];
                let (start, end, blocks) =
                    (state.prepared, state.reserved, &state.tables[group].blocks[..]);
                Row { start, end, blocks, is_paged: !shape.groups[group].is_recurrent() }
            })
        };
        for (group, metadata) in metadata.iter().enumerate() {
            metadata.check(rows(group), shape.block_size)?;
        }
        for (group, metadata) in metadata.iter_mut().enumerate() {
            metadata.write(rows(group), shape.block_size);
        }

        let num_sequences = self.batch.len();
        let mut step = Step {
            num_sequences,
            num_tokens: 0,
            max_query_len: 0,
            max_context_len: 0,
            copies: &[],
        };
        for &slot in &self.batch {
            let state = &mut self.sequences.states[slot as usize];
            let query_len = (state.reserved - state.prepared) as usize;
            state.prepared = state.reserved;
            step.num_tokens += query_len;
            step.max_query_len = step.max_query_len.max(query_len);
            step.max_context_len = step.max_context_len.max(state.reserved as usize);
        }
        Ok(Step { copies: self.take_copies(), ..step })
    }

    /// The copies that the next [`prepare`](Self::prepare) will hand out. Running them more than
    /// once before the step is harmless.
    pub fn pending_copies(&self) -> &[BlockCopy] {
        self.index.blocks.copies.pending()
    }

    /// Hands out the pending copies, for engines that build their own metadata and so never call
    /// [`prepare`](Self::prepare). Call it for every step, and run them before the step.
    #[must_use = "the next step reads wrong bytes unless these are copied"]
    pub fn take_copies(&mut self) -> &[BlockCopy] {
        self.copy_round += 1;
        self.index.blocks.drain_copies(&mut self.copies);
        &self.copies
    }
}
