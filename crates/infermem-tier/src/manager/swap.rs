//! A preempted sequence, kept in pinned memory.

use std::fmt;
use std::sync::{Arc, Mutex};

use infermem_kv::transfer::{Load, Transcript};
use infermem_kv::{KvError, Sequence};

use super::{TieredManager, TransferKind, log_if_foreign};
use crate::plan::{PinnedCopy, Task, TransferId};
use crate::{TransferError, lock};

pub(super) struct SwapSpace {
    num_blocks: usize,
    free_slots: Arc<Mutex<Vec<u32>>>,
}

impl SwapSpace {
    /// Its slots come after those of the host tier.
    pub(super) fn new(first_slot: usize, num_blocks: usize) -> Self {
        let slots = (first_slot..first_slot + num_blocks).rev().map(|slot| slot as u32);
        Self { num_blocks, free_slots: Arc::new(Mutex::new(slots.collect())) }
    }

    fn take(&self, needed_blocks: usize) -> Result<Vec<u32>, TransferError> {
        let mut free_slots = lock(&self.free_slots);
        let (free_blocks, num_blocks) = (free_slots.len(), self.num_blocks);
        match free_blocks.checked_sub(needed_blocks) {
            Some(left) => Ok(free_slots.drain(left..).rev().collect()),
            None => Err(TransferError::SwapFull { needed_blocks, free_blocks, num_blocks }),
        }
    }
}

/// A copy of a sequence in the [swap space](crate::TierConfig::swap_bytes). Dropping it gives the
/// space back.
#[must_use = "dropping it discards the sequence's K and V"]
pub struct Swapped {
    transcript: Transcript,
    /// The transfer that fills its slots.
    out: TransferId,
    slots: Vec<u32>,
    free_slots: Arc<Mutex<Vec<u32>>>,
}

impl Swapped {
    /// The sequence's committed tokens.
    pub fn tokens(&self) -> &[u32] {
        self.transcript.tokens()
    }
}

/// Workers run swaps in order, so a slot can be given out again while a copy still uses it.
impl Drop for Swapped {
    fn drop(&mut self) {
        lock(&self.free_slots).extend(self.slots.iter().rev());
    }
}

impl fmt::Debug for Swapped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Swapped").field("num_tokens", &self.tokens().len()).finish_non_exhaustive()
    }
}

impl TieredManager {
    /// Starts copying a sequence with no step under way to the swap space. Release the sequence
    /// next: its blocks become available once the copy has ended.
    pub fn swap_out(&mut self, sequence: &Sequence) -> Result<Swapped, TransferError> {
        if self.swap_space.num_blocks == 0 {
            return Err(TransferError::NoSwapSpace);
        }
        let (transcript, lease) = self.kv.lease_sequence(sequence)?;
        let slots = match self.swap_space.take(lease.blocks().len()) {
            Ok(slots) => slots,
            Err(error) => {
                log_if_foreign(self.kv.end_lease(lease));
                return Err(error);
            }
        };
        let blocks = (0..).zip(lease.blocks()).zip(&slots);
        let blocks =
            blocks.map(|((at, block), &slot)| PinnedCopy { at, id: block.index() as u32, slot });
        let task = Task::SwapOut(blocks.collect());
        let out = self.table.start(TransferKind::SwapOut(lease), task);
        Ok(Swapped { transcript, out, slots, free_slots: Arc::clone(&self.swap_space.free_slots) })
    }

    /// Starts a sequence from a swapped one, copying back what is no longer cached.
    /// [`poll_load`](Self::poll_load) tells when it can run.
    pub fn swap_in(&mut self, swapped: &Swapped) -> Result<Sequence, TransferError> {
        let (sequence, load) = self.begin_restore(&swapped.transcript)?;
        let blocks = (0..).zip(load.blocks()).map(|(at, &(index, block))| PinnedCopy {
            at,
            id: block.index() as u32,
            slot: swapped.slots[index],
        });
        let task = Task::SwapIn { blocks: blocks.collect(), out: swapped.out };
        self.await_restore(&sequence, load, task);
        Ok(sequence)
    }

    pub(super) fn begin_restore(
        &mut self,
        transcript: &Transcript,
    ) -> Result<(Sequence, Load), KvError> {
        self.kv.begin_restore(transcript).inspect_err(|error| self.cancel_backlogs_if_short(error))
    }
}
