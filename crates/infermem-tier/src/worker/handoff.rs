//! Between the device and the rows of a hand-off message, which has one for each rank of each block.

use std::collections::HashMap;
use std::sync::Arc;

use infermem_kv::transfer::ShardPiece;

use super::mover::{Direction, Move, Mover};
use super::{JobHandle, Shared, Worker};
use crate::plan::{Import, Rows};
use crate::{Checksum, Error, Namespace, Result};

impl Worker {
    /// Each of `blocks` is an id, a group and the slots that the sequence has written.
    pub(super) fn export(
        &self,
        handle: JobHandle,
        blocks: Vec<(u32, usize, usize)>,
        namespace: Namespace,
    ) {
        let shared = Arc::clone(&self.shared);
        self.to_host.run(move |mover| match shared.export(mover, &handle, &blocks, namespace) {
            Ok(rows) => handle.report(|outcome| outcome.rows.extend(rows)),
            Err(error) => handle.fail(error),
        });
    }

    /// It stops at a block that fails its checksum.
    pub(super) fn import(&self, handle: JobHandle, import: Arc<Import>) {
        let shared = Arc::clone(&self.shared);
        self.to_device.run(move |mover| {
            shared.import(mover, &handle, &import).unwrap_or_else(|error| handle.fail(error));
        });
    }
}

fn checksum(namespace: Namespace, row: usize, bytes: &[u8]) -> Checksum {
    namespace.key(&[0; 32], 0, row).checksum(bytes)
}

impl Shared {
    /// Pinned memory for every rank of the blocks with these ids.
    fn stage(&self, ids: impl Iterator<Item = u32>) -> Result<Vec<Move>> {
        let places = ids.flat_map(|id| (0..self.ranks.len()).map(move |rank| (id, rank)));
        places.map(|(id, rank)| Ok(Move { rank, id, block: self.pools[rank].take()? })).collect()
    }

    /// Gives nothing if a copy failed or was cancelled.
    fn export(
        &self,
        mover: &Mover,
        handle: &JobHandle,
        blocks: &[(u32, usize, usize)],
        namespace: Namespace,
    ) -> Result<Option<Rows>> {
        let (ranks, mut bytes, mut checksums) = (&self.ranks, Vec::new(), Vec::new());
        let len_bytes = (self.pools[0].block_bytes() * ranks.len()).saturating_mul(blocks.len());
        bytes.try_reserve_exact(len_bytes).map_err(Error::store)?;
        for (first, batch) in (0..).step_by(self.batch_blocks).zip(blocks.chunks(self.batch_blocks))
        {
            let moves = self.stage(batch.iter().map(|&(id, ..)| id))?;
            if !handle.copy(mover, Direction::ToHost, first..first + batch.len() as u32, &moves) {
                return Ok(None);
            }
            for ((at, &(_, group, num_tokens)), moves) in
                (first..).zip(batch).zip(moves.chunks(ranks.len()))
            {
                let unwritten = ranks.layout.unwritten(group, num_tokens);
                for Move { rank, block, .. } in moves {
                    let start = bytes.len();
                    block.read(|block| bytes.extend_from_slice(block))?;
                    let row = &mut bytes[start..];
                    unwritten.iter().for_each(|range| row[range.clone()].fill(0));
                    let number = at as usize * ranks.total + ranks.range.start + rank;
                    checksums.push(checksum(namespace, number, row));
                }
            }
        }
        Ok(Some(Rows { ranks: ranks.range.clone(), bytes: bytes.into(), checksums }))
    }

    fn import(&self, mover: &Mover, handle: &JobHandle, import: &Import) -> Result<()> {
        let (ranks, mut rows) = (&self.ranks, CheckedRows::new(import));
        // By group and rank. There are none if each block is one of the message's rows.
        let mut pieces = HashMap::<_, Vec<ShardPiece>>::new();
        if import.num_ranks != ranks.total {
            for piece in ranks.layout.reshard_from(import.num_ranks).map_err(Error::store)?.pieces {
                pieces.entry((piece.to.group, piece.to.shard)).or_default().push(piece);
            }
        }
        let mut fill = |position: usize, group: usize, rank: usize, block: &mut [u8]| {
            if import.num_ranks == ranks.total {
                return rows.get(position, group, rank).map(|row| block.copy_from_slice(row));
            }
            block.fill(0);
            for ShardPiece { from, to, len_bytes, .. } in
                pieces.get(&(group, rank)).into_iter().flatten()
            {
                let row = rows.get(position, from.group, from.shard)?;
                block[to.offset_bytes..][..*len_bytes]
                    .copy_from_slice(&row[from.offset_bytes..][..*len_bytes]);
            }
            Ok(())
        };
        let batches = import.blocks.chunks(self.batch_blocks);
        for (first, batch) in (0..).step_by(self.batch_blocks).zip(batches) {
            let moves = self.stage(batch.iter().map(|&(id, ..)| id))?;
            for (&(_, position, group), moves) in batch.iter().zip(moves.chunks(ranks.len())) {
                for Move { rank, block, .. } in moves {
                    block
                        .write(|block| fill(position, group, ranks.range.start + rank, block))??;
                }
            }
            if !handle.copy(mover, Direction::ToDevice, first..first + batch.len() as u32, &moves) {
                break;
            }
        }
        Ok(())
    }
}

/// A message's rows, each of which is checked when it is first read.
struct CheckedRows<'a> {
    import: &'a Import,
    /// The exporter's blocks, by position and group.
    blocks: HashMap<(usize, usize), usize>,
    is_checked: Vec<bool>,
}

impl<'a> CheckedRows<'a> {
    fn new(import: &'a Import) -> Self {
        let blocks = import.sources.iter().copied().zip(0..).collect();
        Self { import, blocks, is_checked: vec![false; import.checksums.len()] }
    }

    fn get(&mut self, position: usize, group: usize, rank: usize) -> Result<&'a [u8]> {
        let Import { num_ranks, namespace, ref bytes, ref checksums, .. } = *self.import;
        let (row, row_bytes) =
            (self.blocks[&(position, group)] * num_ranks + rank, bytes.len() / checksums.len());
        let bytes = &bytes[row * row_bytes..][..row_bytes];
        self.is_checked[row] =
            self.is_checked[row] || checksums[row] == checksum(namespace, row, bytes);
        self.is_checked[row]
            .then_some(bytes)
            .ok_or_else(|| Error::store(format!("block {row} is damaged")))
    }
}
