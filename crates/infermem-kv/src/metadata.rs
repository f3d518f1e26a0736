//! The arrays that attention kernels read.

use crate::{BlockId, KvError};

/// The engine's slices for one layer group, which [`prepare`](crate::KvManager::prepare) fills.
/// Give it only those that your kernels take.
///
/// Every slice is written to its end, so to pad a batch up to a bucket, pass slices of the bucket's
/// size. Padding names no real block and leaves nothing of an earlier step.
///
/// ```
/// use infermem_kv::{KvManager, Metadata, Prompt};
///
/// let mut kv = KvManager::new(8, 4)?;
/// let seq = kv.admit(Prompt::new(&[1, 2, 3, 4, 5]))?;
/// kv.reserve(&seq, 5)?;
///
/// // A bucket of 2 rows and 8 tokens.
/// let (mut tables, mut slots, mut lens) = ([9; 2 * 3], [9; 8], [9; 2]);
/// let mut metadata = Metadata::new()
///     .block_tables(&mut tables, 3)
///     .slot_mapping(&mut slots)
///     .context_lens(&mut lens);
/// kv.prepare([&seq], &mut metadata)?;
///
/// assert_eq!(tables, [1, 2, 0, 0, 0, 0]);
/// assert_eq!(slots, [4, 5, 6, 7, 8, -1, -1, -1]);
/// assert_eq!(lens, [5, 0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Metadata<'a> {
    block_tables: Option<(&'a mut [i32], usize)>,
    slot_mapping: Option<&'a mut [i64]>,
    positions: Option<&'a mut [i64]>,
    context_lens: Option<&'a mut [i32]>,
    cu_seqlens_q: Option<&'a mut [i32]>,
    cu_seqlens_k: Option<&'a mut [i32]>,
    indptr: Option<&'a mut [i32]>,
    indices: Option<&'a mut [i32]>,
    last_page_len: Option<&'a mut [i32]>,
}

/// One sequence's part in a step: its tokens `start..end`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row<'a> {
    pub(crate) start: u32,
    pub(crate) end: u32,
    pub(crate) blocks: &'a [BlockId],
    /// False for recurrent states, which have no slots.
    pub(crate) is_paged: bool,
}

impl<'a> Row<'a> {
    /// The blocks that the step reads, which leaves out those reserved ahead.
    fn pages(&self, block_size: u32) -> &'a [BlockId] {
        if self.is_paged {
            &self.blocks[..self.end.div_ceil(block_size) as usize]
        } else {
            self.blocks
        }
    }
}

impl<'a> AsMut<[Metadata<'a>]> for Metadata<'a> {
    fn as_mut(&mut self) -> &mut [Metadata<'a>] {
        std::slice::from_mut(self)
    }
}

impl<'a> Metadata<'a> {
    /// The entry of [`slot_mapping`](Self::slot_mapping) that kernels skip.
    pub const PADDING_SLOT: i64 = -1;

    /// No slices.
    pub fn new() -> Self {
        Self::default()
    }

    /// One row of `width` block ids for each sequence, padded with the null block, 0.
    pub fn block_tables(self, out: &'a mut [i32], width: usize) -> Self {
        Self { block_tables: Some((out, width)), ..self }
    }

    /// For each token, where its K and V go: block id × block size + offset. Padding is −1, as is
    /// every entry of a recurrent group.
    pub fn slot_mapping(self, out: &'a mut [i64]) -> Self {
        Self { slot_mapping: Some(out), ..self }
    }

    /// Each token's position in its sequence. Padding is 0.
    pub fn positions(self, out: &'a mut [i64]) -> Self {
        Self { positions: Some(out), ..self }
    }

    /// Each sequence's length, this step included. Padding is 0.
    pub fn context_lens(self, out: &'a mut [i32]) -> Self {
        Self { context_lens: Some(out), ..self }
    }

    /// 0, then the running total of tokens in this step. Padding repeats the total. This is also
    /// FlashInfer's `qo_indptr`.
    pub fn cu_seqlens_q(self, out: &'a mut [i32]) -> Self {
        Self { cu_seqlens_q: Some(out), ..self }
    }

    /// 0, then the running total of context lengths. Padding repeats the total.
    pub fn cu_seqlens_k(self, out: &'a mut [i32]) -> Self {
        Self { cu_seqlens_k: Some(out), ..self }
    }

    /// FlashInfer's page table. Sequence `i` has the blocks `indices[indptr[i]..indptr[i + 1]]`,
    /// and `last_page_len[i]` tokens in the last, from 1 to the block size. A padding row has no
    /// blocks and a `last_page_len` of 1.
    pub fn flashinfer(
        self,
        indptr: &'a mut [i32],
        indices: &'a mut [i32],
        last_page_len: &'a mut [i32],
    ) -> Self {
        Self {
            indptr: Some(indptr),
            indices: Some(indices),
            last_page_len: Some(last_page_len),
            ..self
        }
    }

    /// Whether every slice can hold these rows, so that a refusal writes nothing.
    pub(crate) fn check<'r>(
        &self,
        rows: impl Iterator<Item = Row<'r>>,
        block_size: u32,
    ) -> Result<(), KvError> {
        let (mut num_rows, mut num_tokens, mut num_context, mut num_pages, mut widest) =
            (0, 0, 0, 0, 0);
        for row in rows {
            num_rows += 1;
            num_tokens += (row.end - row.start) as usize;
            num_context += row.end as usize;
            num_pages += row.pages(block_size).len();
            widest = widest.max(row.blocks.len());
        }
        fn len<T>(slice: &Option<&mut [T]>) -> Option<usize> {
            slice.as_ref().map(|slice| slice.len())
        }
        let width = self.block_tables.as_ref().map(|(_, width)| *width);
        let tables_len = self.block_tables.as_ref().map(|(out, _)| out.len());
        let total = |slice: &Option<&mut [i32]>| slice.as_ref().map(|_| i32::MAX as usize);
        let needs = [
            ("a row of block_tables", width, widest),
            ("block_tables", tables_len, width.unwrap_or(0).saturating_mul(num_rows)),
            ("slot_mapping", len(&self.slot_mapping), num_tokens),
            ("positions", len(&self.positions), num_tokens),
            ("context_lens", len(&self.context_lens), num_rows),
            ("cu_seqlens_q", len(&self.cu_seqlens_q), num_rows + 1),
            ("cu_seqlens_k", len(&self.cu_seqlens_k), num_rows + 1),
            ("indptr", len(&self.indptr), num_rows + 1),
            ("indices", len(&self.indices), num_pages),
            ("last_page_len", len(&self.last_page_len), num_rows),
            ("an i32 of cu_seqlens_q", total(&self.cu_seqlens_q), num_tokens),
            ("an i32 of cu_seqlens_k", total(&self.cu_seqlens_k), num_context),
            ("an i32 of indptr", total(&self.indptr), num_pages),
        ];
        needs.into_iter().try_for_each(|(name, len, needed)| match len {
            Some(len) if len < needed => Err(KvError::MetadataTooSmall { name, len, needed }),
            _ => Ok(()),
        })
    }

    pub(crate) fn write<'r>(
        &mut self,
        rows: impl Iterator<Item = Row<'r>> + Clone,
        block_size: u32,
    ) {
        let rows = || rows.clone();
        if let Some((out, width)) = &mut self.block_tables {
            write_runs(out, rows(), 0, |row, out| {
                write_ids(row.blocks, out);
                out[row.blocks.len()..*width].fill(0);
                *width
            });
        }
        if let Some(out) = &mut self.slot_mapping {
            write_runs(out, rows(), Self::PADDING_SLOT, |row, out| {
                write_slots(row, block_size, out)
            });
        }
        if let Some(out) = &mut self.positions {
            write_runs(out, rows(), 0, |row, out| {
                out.iter_mut().zip(row.start..row.end).map(|(out, at)| *out = at.into()).count()
            });
        }
        if let Some(out) = &mut self.context_lens {
            write_each(out, rows().map(|row| row.end), 0);
        }
        if let Some(out) = &mut self.cu_seqlens_q {
            write_totals(out, rows().map(|row| row.end - row.start));
        }
        if let Some(out) = &mut self.cu_seqlens_k {
            write_totals(out, rows().map(|row| row.end));
        }
        if let Some(out) = &mut self.indptr {
            write_totals(out, rows().map(|row| row.pages(block_size).len() as u32));
        }
        if let Some(out) = &mut self.indices {
            write_runs(out, rows(), 0, |row, out| write_ids(row.pages(block_size), out));
        }
        if let Some(out) = &mut self.last_page_len {
            write_each(out, rows().map(|row| row.end.saturating_sub(1) % block_size + 1), 1);
        }
    }
}

/// Lets each row write at the front of what is left of `out`, then pads the rest.
fn write_runs<'r, T: Copy>(
    out: &mut [T],
    rows: impl Iterator<Item = Row<'r>>,
    padding: T,
    mut write: impl FnMut(Row<'r>, &mut [T]) -> usize,
) {
    let written = rows.fold(0, |written, row| written + write(row, &mut out[written..]));
    out[written..].fill(padding);
}

fn write_ids(blocks: &[BlockId], out: &mut [i32]) -> usize {
    for (out, block) in out[..blocks.len()].iter_mut().zip(blocks) {
        *out = block.0 as i32;
    }
    blocks.len()
}

fn write_slots(row: Row<'_>, block_size: u32, out: &mut [i64]) -> usize {
    let out = &mut out[..(row.end - row.start) as usize];
    if row.is_paged {
        let (mut position, mut offset) =
            ((row.start / block_size) as usize, row.start % block_size);
        for out in out.iter_mut() {
            *out = i64::from(row.blocks[position].0) * i64::from(block_size) + i64::from(offset);
            (position, offset) =
                if offset + 1 == block_size { (position + 1, 0) } else { (position, offset + 1) };
        }
    } else {
        out.fill(Metadata::PADDING_SLOT);
    }
    out.len()
}

fn write_each(out: &mut [i32], mut values: impl Iterator<Item = u32>, padding: u32) {
    out.fill_with(|| values.next().unwrap_or(padding) as i32);
}

fn write_totals(out: &mut [i32], mut values: impl Iterator<Item = u32>) {
    let mut total = 0;
    for out in out {
        *out = total;
        total += values.next().unwrap_or(0) as i32;
    }
}
