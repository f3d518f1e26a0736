//! From the device to a store.
//!
//! All that reaches a store's write thread passes through its feed thread and then the mover, so
//! saves, checks and syncs reach the store in the order in which they were planned.

use std::sync::{Arc, OnceLock};

use super::mover::{Direction, Move, Mover};
use super::{Part, Queue, Shared, Worker};
use crate::plan::{Named, Purpose};
use crate::{Block, Key, Result, lock};

/// The way from a store's feed thread to its write thread.
#[derive(Clone)]
struct Route {
    shared: Arc<Shared>,
    store: usize,
    mover: Queue<Mover>,
    writer: Queue,
}

impl Route {
    /// Has the write thread do `work` once it has stored every block that has been fed so far.
    fn write(&self, work: impl FnOnce(&Shared) + Send + 'static) {
        let Self { shared, store, writer, .. } = self.clone();
        self.mover.run(move |mover| {
            mover.after_batches(move || {
                writer.run(move |()| {
                    work(&shared);
                    shared.release_room(store, 0);
                });
            });
        });
    }
}

/// Room in a store's staging memory, until this is dropped.
struct Room {
    route: Route,
    num_blocks: usize,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.route.shared.release_room(self.route.store, self.num_blocks);
    }
}

impl Shared {
    /// Tells a store's feed thread and the scheduler that the store has got further.
    fn release_room(&self, store: usize, num_blocks: usize) {
        self.stores[store].staging.release(num_blocks);
        self.news.signal.raise();
    }
}

struct Saving {
    route: Route,
    part: Part,
    named: Named,
    indices: Vec<u32>,
    ids: Vec<u32>,
    wants_tags: bool,
}

impl Worker {
    fn route(&self, store: usize) -> Route {
        let (mover, writer) = (self.to_host.clone(), self.queues[store].write.clone());
        Route { shared: Arc::clone(&self.shared), store, mover, writer }
    }

    /// The job ends once its blocks are off the device, which is before the store has written them.
    pub(super) fn save(
        &self,
        part: Part,
        named: Named,
        indices: Vec<u32>,
        ids: Vec<u32>,
        is_check: bool,
    ) {
        let (feed, route) = (&self.queues[named.store].feed, self.route(named.store));
        let saving = Saving { route, part, named, indices, ids, wants_tags: self.wants_tags };
        feed.run(move |()| match is_check {
            false => saving.feed((0..saving.ids.len() as u32).collect()),
            true if saving.ids.is_empty() => saving.check(),
            true => saving.check_and_repair(),
        });
    }

    pub(super) fn sync(&self, part: Part, store: usize) {
        self.write(store, move |shared| {
            shared.stores[store].write(|store| store.flush());
            let error = lock(&shared.stores[store].write_error).take();
            part.report(|outcome| outcome.error = error);
        });
    }

    pub(super) fn clear(&self, part: Part, store: usize) {
        self.write(store, move |shared| {
            shared.stores[store].write(|store| store.clear());
            drop(part);
        });
    }

    fn write(&self, store: usize, work: impl FnOnce(&Shared) + Send + 'static) {
        let route = self.route(store);
        self.queues[store].feed.run(move |()| route.write(work));
    }
}

impl Saving {
    /// Tells the store that the blocks are in use, and the scheduler which of them it has.
    fn check(self) {
        let Self { route, part, named, indices, .. } = self;
        let keys = route.shared.keys(&named, &indices);
        route.write(move |shared| match shared.has(&named, &indices, &keys, Purpose::Write) {
            Ok(found) => part.report(|outcome| outcome.done = found),
            Err(error) => part.report(|outcome| outcome.error = Some(error)),
        });
    }

    /// Gives the store the blocks that it lacks.
    fn check_and_repair(self) {
        let keys = self.route.shared.keys(&self.named, &self.indices);
        let (answer, question) =
            (Arc::new(OnceLock::new()), Arc::new((self.named.clone(), self.indices.clone(), keys)));
        let ask = |answer: Arc<OnceLock<Vec<bool>>>| {
            let (question, part) = (Arc::clone(&question), self.part.clone());
            self.route.write(move |shared| {
                let (named, indices, keys) = &*question;
                let found =
                    shared.has(named, indices, keys, Purpose::Write).unwrap_or_else(|error| {
                        shared.stores[named.store].fail_write(error);
                        vec![true; indices.len()]
                    });
                part.report(|outcome| {
                    outcome.done.iter_mut().zip(&found).for_each(|(done, has)| *done |= has)
                });
                _ = answer.set(found);
            });
        };
        ask(Arc::clone(&answer));
        let staging = &self.route.shared.stores[self.route.store].staging;
        staging.wait_until(|_| answer.get().is_some() || self.part.is_cancelled());
        let Some(found) = answer.get() else { return self.part.job().cancel() };
        let missing = Vec::from_iter((0..).zip(found).filter(|(_, has)| !**has).map(|(at, _)| at));
        if !missing.is_empty() {
            tracing::debug!(
                transfer = self.part.id(),
                blocks = missing.len(),
                "a store lacks cached blocks"
            );
            self.feed(missing);
            // Again, so that the store takes the prompt's start for its newest part.
            self.route.write(move |shared| {
                _ = shared.stores[question.0.store].contains(Purpose::Write, &question.2)
            });
        }
    }

    /// Copies the blocks at `places` to the staging memory as it has room, until the store stalls.
    fn feed(&self, places: Vec<u32>) {
        let shared = &self.route.shared;
        let store = &shared.stores[self.route.store];
        let digest = self.named.prefix.digests().last().copied();
        self.part.report(|outcome| outcome.digest = digest);
        let mut rest = &places[..];
        while !rest.is_empty() && !self.part.is_cancelled() {
            let num_blocks = store
                .staging
                .take(rest.len().min(shared.batch_blocks), || self.part.is_cancelled());
            if num_blocks == 0 {
                tracing::debug!(
                    transfer = self.part.id(),
                    blocks = rest.len(),
                    "a store has stalled"
                );
                return;
            }
            let (batch, room) =
                (&rest[..num_blocks], Room { route: self.route.clone(), num_blocks });
            if let Err(error) = self.copy(batch, room) {
                return self.part.fail(error);
            }
            rest = &rest[num_blocks..];
        }
    }

    fn copy(&self, places: &[u32], room: Room) -> Result<()> {
        let Shared { ranks, pools, .. } = &*self.route.shared;
        let (mut moves, mut tags) = (Vec::new(), Vec::new());
        let (mut blocks, mut indices) = (Vec::<(Key, Block)>::new(), Vec::new());
        for &at in places {
            let (index, id, first) =
                (self.indices[at as usize], self.ids[at as usize], blocks.len());
            for (rank, key) in ranks.parts(&self.named, index) {
                let block = pools[rank].take()?;
                moves.push(Move { rank, id, block: block.clone() });
                blocks.push((key, block));
                indices.push(index);
            }
            tags.extend(self.wants_tags.then(|| (at, blocks[first].0.tag())));
        }
        self.part.report(|outcome| outcome.tags.append(&mut tags));

        // The blocks are dropped before the room, which lets the next batch take them.
        let (staged, writer) = ((blocks, room), self.route.writer.clone());
        let put = move |(): &mut ()| {
            let (blocks, Room { route: Route { shared, store, .. }, .. }) = &staged;
            let mut pairs = indices.iter().zip(blocks);
            match pairs
                .try_for_each(|(&index, (_, block))| shared.ranks.clear_padding(index, block))
            {
                Ok(()) => shared.stores[*store].put(blocks),
                Err(error) => shared.stores[*store].fail_write(error),
            }
        };
        let (part, places) = (self.part.clone(), places.to_vec());
        self.route.mover.run(move |mover| {
            let end = move |is_copied| {
                if is_copied {
                    writer.run(put);
                }
            };
            part.start_copy(mover, Direction::ToHost, places, moves, end);
        });
        Ok(())
    }
}
