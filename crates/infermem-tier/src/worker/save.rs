//! From the device to a store.
//!
//! ```text
//!   feed thread ───────────▶ mover ───────────────▶ write thread
//!   waits for staging room   device → pinned        `Store::put`, then frees the room
//! ```
//!
//! All that reaches a store's write thread passes through its feed thread and then the mover, so
//! saves, checks and syncs reach the store in the order in which they were planned.

use std::sync::{Arc, mpsc};

use super::mover::{Direction, Move, Mover};
use super::{JobHandle, Queue, Shared, Worker};
use crate::plan::{Purpose, StoredPrompt};
use crate::{Block, Key, Result, lock};

/// The way from a store's feed thread to its write thread.
#[derive(Clone)]
struct WritePath {
    shared: Arc<Shared>,
    store: usize,
    mover: Queue<Mover>,
    writer: Queue,
}

impl WritePath {
    /// Has the write thread do `work` once it has stored every block that has been fed so far.
    fn write(&self, work: impl FnOnce(&Shared) + Send + 'static) {
        let Self { shared, store, writer, .. } = self.clone();
        self.mover.run(move |mover| {
            mover.after_batches(move || {
                writer.run(move |()| {
                    work(&shared);
                    // A save that waits for room may have been queued behind this.
                    shared.release_room(store, 0);
                });
            });
        });
    }
}

/// Room in a store's staging memory, until this is dropped.
struct StagingPermit {
    write_path: WritePath,
    num_blocks: usize,
}

impl Drop for StagingPermit {
    fn drop(&mut self) {
        self.write_path.shared.release_room(self.write_path.store, self.num_blocks);
    }
}

impl Shared {
    /// Tells a store's feed thread and the scheduler that the store has got further.
    fn release_room(&self, store: usize, num_blocks: usize) {
        self.stores[store].staging.release(num_blocks);
        self.completions.signal.raise();
    }
}

struct Saving {
    write_path: WritePath,
    handle: JobHandle,
    prompt: StoredPrompt,
    indices: Vec<u32>,
    ids: Vec<u32>,
    wants_tags: bool,
}

impl Worker {
    fn write_path(&self, store: usize) -> WritePath {
        let (mover, writer) = (self.to_host.clone(), self.queues[store].write.clone());
        WritePath { shared: Arc::clone(&self.shared), store, mover, writer }
    }

    /// The job ends once its blocks are off the device, which is before the store has written them.
    pub(super) fn save(
        &self,
        handle: JobHandle,
        prompt: StoredPrompt,
        indices: Vec<u32>,
        ids: Vec<u32>,
        is_check: bool,
    ) {
        let (feed, write_path) = (&self.queues[prompt.store].feed, self.write_path(prompt.store));
        let saving =
            Saving { write_path, handle, prompt, indices, ids, wants_tags: self.wants_tags };
        feed.run(move |()| match is_check {
            _ if saving.handle.is_cancelled() => {}
            false => _ = saving.feed((0..saving.ids.len() as u32).collect()),
            true if saving.ids.is_empty() => saving.check(drop),
            true => saving.check_and_repair(),
        });
    }

    pub(super) fn sync(&self, handle: JobHandle, store: usize) {
        self.write(store, move |shared| {
            shared.stores[store].write(|store| store.flush());
            let error = lock(&shared.stores[store].write_error).take();
            handle.report(|outcome| outcome.error = error);
        });
    }

    pub(super) fn clear(&self, handle: JobHandle, store: usize) {
        self.write(store, move |shared| {
            shared.stores[store].write(|store| store.clear());
            drop(handle);
        });
    }

    fn write(&self, store: usize, work: impl FnOnce(&Shared) + Send + 'static) {
        let write_path = self.write_path(store);
        self.queues[store].feed.run(move |()| write_path.write(work));
    }
}

impl Saving {
    /// Tells the store that the blocks are in use, and the scheduler and `then` which of them it has.
    fn check(&self, then: impl FnOnce(Vec<bool>) + Send + 'static) {
        let (handle, prompt, indices) =
            (self.handle.clone(), self.prompt.clone(), self.indices.clone());
        let keys = self.write_path.shared.keys(&prompt, &indices);
        self.write_path.write(move |shared| {
            if handle.is_cancelled() {
                return;
            }
            match shared.has(&prompt, &indices, &keys, Purpose::Write) {
                Ok(found) => {
                    handle.report(|outcome| {
                        (outcome.done, outcome.is_answered) = (found.clone(), true)
                    });
                    then(found);
                }
                Err(error) => {
                    shared.stores[prompt.store].fail_write(error);
                    handle.job().cancel();
                }
            }
        });
    }

    /// The blocks that the store lacks, unless it fails or the scheduler stops the wait.
    fn missing(&self) -> Vec<u32> {
        let (sender, answer) = mpsc::channel();
        self.check(move |found| _ = sender.send(found));
        let found = answer.recv().unwrap_or_default();
        (0..).zip(found).filter(|(_, has)| !has).map(|(at, _)| at).collect()
    }

    /// Gives the store the blocks that it lacks.
    fn check_and_repair(&self) {
        let (missing, transfer) = (self.missing(), self.handle.id());
        if missing.is_empty() {
            return;
        }
        tracing::debug!(transfer, blocks = missing.len(), "a store lacks cached blocks");
        // Asking again also has the store take the prompt's start for its newest part.
        if self.feed(missing) && !self.missing().is_empty() {
            tracing::debug!(transfer, "a prompt is too large for its store, so it goes end first");
            self.feed((0..self.ids.len() as u32).rev().collect());
        }
    }

    /// Copies the blocks at `places` to the staging memory as it has room, until the store stalls.
    /// Tells whether they are all on their way.
    fn feed(&self, places: Vec<u32>) -> bool {
        let shared = &self.write_path.shared;
        let store = &shared.stores[self.write_path.store];
        let digest = self.prompt.prefix.digests().last().copied();
        self.handle.report(|outcome| outcome.digest = digest);
        let mut rest = &places[..];
        while !rest.is_empty() && !self.handle.is_cancelled() {
            let num_blocks = store
                .staging
                .take(rest.len().min(shared.batch_blocks), || self.handle.is_cancelled());
            if num_blocks == 0 {
                tracing::debug!(
                    transfer = self.handle.id(),
                    blocks = rest.len(),
                    "a store has stalled"
                );
                break;
            }
            let (batch, permit) = (
                &rest[..num_blocks],
                StagingPermit { write_path: self.write_path.clone(), num_blocks },
            );
            if let Err(error) = self.copy(batch, permit) {
                self.handle.fail(error);
                break;
            }
            rest = &rest[num_blocks..];
        }
        rest.is_empty()
    }

    fn copy(&self, places: &[u32], permit: StagingPermit) -> Result<()> {
        let Shared { ranks, pools, .. } = &*self.write_path.shared;
        let (mut moves, mut tags) = (Vec::new(), Vec::new());
        let (mut blocks, mut indices) = (Vec::<(Key, Block)>::new(), Vec::new());
        for &at in places {
            let (index, id, first) =
                (self.indices[at as usize], self.ids[at as usize], blocks.len());
            for (rank, key) in ranks.parts(&self.prompt, index) {
                let block = pools[rank].take()?;
                moves.push(Move { rank, id, block: block.clone() });
                blocks.push((key, block));
                indices.push(index);
            }
            tags.extend(self.wants_tags.then(|| (at, blocks[first].0.tag())));
        }
        self.handle.report(|outcome| outcome.tags.append(&mut tags));

        // The tuple drops the blocks before the permit, so they are free when the next batch is let
        // in.
        let (staged, writer) = ((blocks, permit), self.write_path.writer.clone());
        let put = move |(): &mut ()| {
            let (blocks, StagingPermit { write_path: WritePath { shared, store, .. }, .. }) =
                &staged;
            let mut pairs = indices.iter().zip(blocks);
            match pairs
                .try_for_each(|(&index, (_, block))| shared.ranks.clear_padding(index, block))
            {
                Ok(()) => shared.stores[*store].put(blocks),
                Err(error) => shared.stores[*store].fail_write(error),
            }
        };
        let (handle, places) = (self.handle.clone(), places.to_vec());
        self.write_path.mover.run(move |mover| {
            let end = move |is_copied| {
                if is_copied {
                    writer.run(put);
                }
            };
            handle.start_copy(mover, Direction::ToHost, places, moves, end);
        });
        Ok(())
    }
}
