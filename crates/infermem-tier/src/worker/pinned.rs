//! Between the device and the pinned memory whose places the scheduler hands out: the host tier's,
//! and then the swap space's.

use std::sync::{Arc, Mutex};

use super::mover::{Direction, Move, Mover};
use super::{JobHandle, Shared, Worker};
use crate::plan::{PinnedCopy, TransferId};
use crate::{Block, BlockPool, Result, lock};

pub(super) struct PinnedSlots {
    /// For each rank, its blocks by slot. A rank that repeats another's bytes has none.
    blocks: Vec<Vec<Block>>,
    /// For each rank, the rank whose blocks have its bytes.
    sources: Vec<usize>,
    num_host_slots: usize,
    /// For each slot of the swap space, the transfer that last filled it.
    swapped_by: Mutex<Vec<Option<TransferId>>>,
}

impl PinnedSlots {
    /// Takes the host tier's blocks from `pools`, and pins the swap space.
    pub(super) fn new(
        pools: &[BlockPool],
        sources: Vec<usize>,
        num_host_slots: usize,
        num_swap_slots: usize,
    ) -> Result<Self> {
        let blocks = |(rank, pool): (usize, &BlockPool)| {
            if sources[rank] != rank {
                return Ok(Vec::new());
            }
            let swap = BlockPool::new(pool.device(), pool.block_bytes(), num_swap_slots)?;
            let mut blocks = pool.take_many(num_host_slots)?;
            blocks.extend(swap.take_many(num_swap_slots)?);
            Ok(blocks)
        };
        let blocks = pools.iter().enumerate().map(blocks).collect::<Result<_>>()?;
        Ok(Self { blocks, sources, num_host_slots, swapped_by: vec![None; num_swap_slots].into() })
    }

    pub(super) fn num_distinct_ranks(&self) -> usize {
        self.sources.iter().enumerate().filter(|(rank, source)| rank == *source).count()
    }
}

impl Shared {
    fn moves(&self, blocks: &[PinnedCopy], direction: Direction) -> Result<Vec<Move>> {
        let mut moves = Vec::with_capacity(blocks.len() * self.ranks.len());
        for (rank, &source) in self.slots.sources.iter().enumerate() {
            for &PinnedCopy { id, slot, .. } in blocks {
                let kept = &self.slots.blocks[source][slot as usize];
                let block = match direction {
                    _ if source == rank => kept.clone(),
                    Direction::ToHost => break,
                    Direction::ToDevice => kept.copy_into(&self.pools[rank])?,
                };
                moves.push(Move { rank, id, block });
            }
        }
        Ok(moves)
    }

    /// Copies `blocks` a batch at a time, and tells whether all of them were copied.
    fn copy_all(
        &self,
        mover: &Mover,
        handle: &JobHandle,
        direction: Direction,
        blocks: &[PinnedCopy],
    ) -> bool {
        blocks.chunks(self.host_batch_blocks).all(|batch| {
            let moves = self.moves(batch, direction).map_err(|error| handle.fail(error));
            moves.is_ok_and(|moves| {
                handle.copy(mover, direction, batch.iter().map(|it| it.at), &moves)
            })
        })
    }

    fn swap_slot(&self, block: &PinnedCopy) -> usize {
        block.slot as usize - self.slots.num_host_slots
    }
}

impl Worker {
    /// Copies to or from the host tier, with other transfers taking turns between its batches.
    pub(super) fn copy_host(
        &self,
        handle: JobHandle,
        direction: Direction,
        blocks: Vec<PinnedCopy>,
    ) {
        if blocks.is_empty() {
            return;
        }
        let (queue, batch_blocks) = match direction {
            Direction::ToHost => (&self.to_host, self.shared.batch_blocks),
            Direction::ToDevice => (&self.to_device, self.shared.host_batch_blocks),
        };
        let (shared, mut first) = (Arc::clone(&self.shared), 0);
        queue.take_turns(move |mover| {
            let batch = &blocks[first..blocks.len().min(first + batch_blocks)];
            let Ok(moves) = shared.moves(batch, direction).map_err(|error| handle.fail(error))
            else {
                return false;
            };
            handle.start_copy(
                mover,
                direction,
                batch.iter().map(|it| it.at).collect(),
                moves,
                drop,
            );
            first += batch.len();
            first < blocks.len() && !handle.is_cancelled()
        });
    }

    /// Swaps in both directions take one queue, whole, which keeps their uses of a slot in order.
    pub(super) fn swap_out(&self, handle: JobHandle, blocks: Vec<PinnedCopy>, id: TransferId) {
        let shared = Arc::clone(&self.shared);
        self.to_host.run(move |mover| {
            let filled_by =
                shared.copy_all(mover, &handle, Direction::ToHost, &blocks).then_some(id);
            let mut swapped_by = lock(&shared.slots.swapped_by);
            blocks.iter().for_each(|block| swapped_by[shared.swap_slot(block)] = filled_by);
        });
    }

    /// If the swap out was not whole, nothing is copied.
    pub(super) fn swap_in(&self, handle: JobHandle, blocks: Vec<PinnedCopy>, out: TransferId) {
        let shared = Arc::clone(&self.shared);
        self.to_host.run(move |mover| {
            let swapped_by = lock(&shared.slots.swapped_by);
            if blocks.iter().all(|block| swapped_by[shared.swap_slot(block)] == Some(out)) {
                shared.copy_all(mover, &handle, Direction::ToDevice, &blocks);
            }
        });
    }
}
