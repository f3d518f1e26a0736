//! From a store to the device.
//!
//! A read thread gets one batch from the store into pinned memory and hands it to a mover. It reads
//! the next batch while that one is copied to the device.

use std::sync::{Arc, mpsc};

use infermem_device::Device;

use super::builder::BATCH_BYTES;
use super::mover::{Direction, Move, Mover};
use super::{JobHandle, Queue, Shared, Worker};
use crate::Result;
use crate::plan::{StoreCopy, StoredPrompt};

/// A load of this many whole batches is divided among a store's read threads.
const MIN_DIVIDED_BATCHES: usize = 4;

/// The state of one of a store's read threads.
pub(super) struct Reader {
    number: usize,
    /// If the CPU does the copying, the core that has just read a batch is the fastest at it.
    own_mover: Option<Mover>,
    /// This channel disconnects when the mover is done with the last batch.
    last_copy: Option<mpsc::Receiver<()>>,
}

impl Reader {
    pub(super) fn new(number: usize, devices: &[Device]) -> Result<Self> {
        Ok(Self { number, own_mover: Mover::inline(devices)?, last_copy: None })
    }
}

/// What one store contributes to a load.
struct Reading {
    shared: Arc<Shared>,
    handle: JobHandle,
    prompt: StoredPrompt,
    blocks: std::vec::IntoIter<StoreCopy>,
    batch_blocks: usize,
    wants_tags: bool,
    mover: Queue<Mover>,
}

impl Worker {
    /// What proves missing or damaged is left uncopied.
    pub(super) fn load(&self, handle: JobHandle, prompt: StoredPrompt, blocks: Vec<StoreCopy>) {
        let (block_bytes, readers) =
            (self.shared.pools[0].block_bytes(), &self.queues[prompt.store].read);
        let is_long = blocks.len() * block_bytes >= MIN_DIVIDED_BATCHES * BATCH_BYTES;
        let num_readers = if is_long { readers.len() } else { 1 };
        let batch_blocks = self.shared.batch_blocks.div_ceil(num_readers);
        // Each thread gets consecutive blocks, which a disk has next to each other.
        for (queue, blocks) in
            readers.iter().zip(blocks.chunks(blocks.len().div_ceil(num_readers).max(1)))
        {
            let mut reading = Reading {
                shared: Arc::clone(&self.shared),
                handle: handle.clone(),
                prompt: prompt.clone(),
                blocks: Vec::from(blocks).into_iter(),
                batch_blocks,
                wants_tags: self.wants_tags,
                mover: self.to_device.clone(),
            };
            queue.take_turns(move |reader| reading.read_batch(reader));
        }
    }
}

impl Reading {
    /// Tells whether there is more to read.
    fn read_batch(&mut self, reader: &mut Reader) -> bool {
        if self.handle.is_cancelled() {
            return false;
        }
        let Shared { ranks, stores, pools, .. } = &*self.shared;
        let store = &stores[self.prompt.store];
        let batch = Vec::from_iter(self.blocks.by_ref().take(self.batch_blocks));
        let parts =
            Vec::from_iter(batch.iter().flat_map(|block| ranks.parts(&self.prompt, block.index)));
        let Ok(found) = store.get(reader.number, self.handle.id(), &parts, pools) else {
            // The load may have ended already, but the store's health is news too.
            self.shared.completions.signal.raise();
            return false;
        };

        let (mut places, mut moves, mut tags) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first, mut num_parts) = (0, 0);
        for &StoreCopy { at, id, index } in &batch {
            let own = first..first + ranks.num_parts(index);
            let (parts, found) = (&parts[own.clone()], &found[own.clone()]);
            first = own.end;
            let num_unreadable = found.iter().filter(|block| block.is_none()).count();
            if num_unreadable > 0 {
                tracing::debug!(
                    transfer = self.handle.id(),
                    index,
                    "a stored block is gone or damaged"
                );
                store.count(|stats| stats.unreadable_blocks += num_unreadable as u64);
                store.note_dropped(parts.iter().map(|&(_, key)| key));
                continue;
            }
            for (rank, &which) in ranks.part_of(index).iter().enumerate() {
                let Some(block) = found[which].clone() else { continue };
                let is_own = parts[which].0 == rank;
                match if is_own { Ok(block) } else { block.copy_into(&pools[rank]) } {
                    Ok(block) => moves.push(Move { rank, id, block }),
                    Err(error) => {
                        self.handle.fail(error);
                        return false;
                    }
                }
            }
            places.push(at);
            tags.extend(self.wants_tags.then(|| (at, parts[0].1.tag())));
            num_parts += parts.len() as u64;
        }
        drop(found);
        self.handle.report(|outcome| outcome.tags.append(&mut tags));

        let (shared, store, handle) =
            (Arc::clone(&self.shared), self.prompt.store, self.handle.clone());
        let (done, is_done) = mpsc::channel();
        let end = move |is_copied: bool| {
            let num_parts = num_parts * u64::from(is_copied);
            shared.stores[store].count(|stats| {
                stats.loaded_blocks += num_parts;
                stats.loaded_bytes += num_parts * shared.pools[0].block_bytes() as u64;
            });
            shared.completions.signal.raise();
            drop(done);
        };
        let copy = move |mover: &mut Mover| {
            handle.start_copy(mover, Direction::ToDevice, places, moves, end)
        };
        match &mut reader.own_mover {
            Some(mover) => copy(mover),
            None => self.mover.run(copy),
        }
        // The batch was queued before this wait, so that the mover goes straight on to it.
        reader.last_copy.replace(is_done).inspect(|copy| _ = copy.recv());
        self.blocks.len() > 0
    }
}
