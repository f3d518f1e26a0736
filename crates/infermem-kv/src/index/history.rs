//! A bounded memory of evicted runs.
//!
//! It tells an evicted prefix from a cold one, and lets a policy learn from reuse that came too
//! late. It keeps fingerprints rather than tokens: a collision can only skew a statistic.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use hashbrown::{HashTable, hash_table::Entry};

use super::MAX_RUN_BLOCKS;
use crate::{BlockKeys, Mark};

/// What an evicted run takes with it, and hands to whoever computes it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Legacy {
    /// The mark that the policy still waits to hear about.
    pub(super) awaited: Option<Mark>,
    pub(super) num_uses: u32,
}

#[derive(Clone, Copy, Debug)]
struct Ghost {
    /// The first `len` are in use, last block first, so that eviction from the tail appends.
    fingerprints: [u32; MAX_RUN_BLOCKS],
    len: u32,
    end: u32,
    legacy: Legacy,
}

impl Ghost {
    /// The position and fingerprint of its first block.
    #[inline]
    fn key(&self) -> u64 {
        key(self.end - self.len, self.fingerprints[self.len as usize - 1])
    }
}

#[inline]
fn key(position: u32, fingerprint: u32) -> u64 {
    u64::from(position) << 32 | u64::from(fingerprint)
}

#[inline]
fn spread(key: u64) -> u64 {
    fold(key, ODD[0])
}

#[derive(Debug)]
pub(super) struct History {
    /// A ring: the oldest ghost makes way for the newest.
    ghosts: Vec<Ghost>,
    capacity: usize,
    newest: usize,
    /// Whether the newest ghost may still grow. Its key would change, so it is not listed yet.
    is_growing: bool,
    by_key: HashTable<u32>,
}

impl History {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            ghosts: Vec::with_capacity(capacity),
            capacity,
            newest: capacity.saturating_sub(1),
            is_growing: false,
            // At half load the table never has to grow to clear out its deleted entries.
            by_key: HashTable::with_capacity(2 * capacity),
        }
    }

    /// Remembers the blocks before `end`. Whatever is lost to make room is passed to `forget`.
    pub(super) fn record(
        &mut self,
        end: u32,
        fingerprints: &[u32],
        legacy: Legacy,
        continues_newest: bool,
        mut forget: impl FnMut(Legacy, u32),
    ) {
        if self.capacity == 0 {
            return forget(legacy, fingerprints.len() as u32);
        }
        // Decoding evicts a block at a time; without merging, each would take a ghost of its own.
        let merges = continues_newest && self.is_growing && {
            let newest = &self.ghosts[self.newest];
            newest.end - newest.len == end
                && newest.legacy == legacy
                && newest.len as usize + fingerprints.len() <= MAX_RUN_BLOCKS
        };
        if !merges {
            self.start_ghost(end, legacy, forget);
        }
        let ghost = &mut self.ghosts[self.newest];
        let cells = ghost.fingerprints[ghost.len as usize..].iter_mut();
        cells.zip(fingerprints.iter().rev()).for_each(|(cell, fingerprint)| *cell = *fingerprint);
        ghost.len += fingerprints.len() as u32;
    }

    fn start_ghost(&mut self, end: u32, legacy: Legacy, mut forget: impl FnMut(Legacy, u32)) {
        self.list_newest(&mut forget);
        self.newest = if self.newest + 1 == self.capacity { 0 } else { self.newest + 1 };
        self.is_growing = true;
        let empty = Ghost { fingerprints: [0; MAX_RUN_BLOCKS], len: 0, end, legacy };
        if self.newest == self.ghosts.len() {
            return self.ghosts.push(empty);
        }
        self.unlist(self.newest);
        let oldest = std::mem::replace(&mut self.ghosts[self.newest], empty);
        forget(oldest.legacy, oldest.len);
    }

    fn list_newest(&mut self, forget: impl FnMut(Legacy, u32)) {
        if std::mem::take(&mut self.is_growing) {
            self.list(self.newest, forget);
        }
    }

    /// Takes out as many of these blocks, which start at `position`, as one ghost remembers.
    pub(super) fn recall(
        &mut self,
        position: u32,
        fingerprints: &[u32],
        mut forget: impl FnMut(Legacy, u32),
    ) -> Option<(Legacy, usize)> {
        self.list_newest(&mut forget);
        let key = key(position, fingerprints[0]);
        let is_wanted = |&slot: &u32| self.ghosts[slot as usize].key() == key;
        let (slot, _) = self.by_key.find_entry(spread(key), is_wanted).ok()?.remove();
        let ghost = &mut self.ghosts[slot as usize];
        let remembered = ghost.fingerprints[..ghost.len as usize].iter().rev();
        let count = remembered.zip(fingerprints).take_while(|(a, b)| a == b).count();
        ghost.len -= count as u32;
        let legacy = ghost.legacy;
        if ghost.len > 0 {
            self.list(slot as usize, forget);
        }
        Some((legacy, count))
    }

    pub(super) fn clear(&mut self, mut forget: impl FnMut(Legacy, u32)) {
        self.ghosts.drain(..).for_each(|ghost| forget(ghost.legacy, ghost.len));
        self.by_key.clear();
        self.is_growing = false;
        self.newest = self.capacity.saturating_sub(1);
    }

    fn list(&mut self, slot: usize, mut forget: impl FnMut(Legacy, u32)) {
        let key = self.ghosts[slot].key();
        let key_of = |&slot: &u32| self.ghosts[slot as usize].key();
        match self.by_key.entry(spread(key), |s| key_of(s) == key, |s| spread(key_of(s))) {
            Entry::Vacant(entry) => drop(entry.insert(slot as u32)),
            Entry::Occupied(entry) => {
                let stale = std::mem::replace(entry.into_mut(), slot as u32);
                let stale = &mut self.ghosts[stale as usize];
                forget(stale.legacy, std::mem::take(&mut stale.len));
            }
        }
    }

    fn unlist(&mut self, slot: usize) {
        let ghost = &self.ghosts[slot];
        if ghost.len > 0
            && let Ok(entry) = self.by_key.find_entry(spread(ghost.key()), |&s| s as usize == slot)
        {
            entry.remove();
        }
    }
}

/// Arbitrary odd constants with about half their bits set.
const ODD: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xd1b5_4a32_d192_ed03, 0xa076_1d64_78bd_642f];

#[inline]
fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// Writes a fingerprint for each block of `tokens`, chained from that of the block before.
#[inline]
pub(super) fn fingerprint(
    mut previous: u32,
    keys: Option<&Arc<BlockKeys>>,
    tokens: &[u32],
    block_size: usize,
    out: &mut [u32],
) {
    if let Some(keys) = keys {
        let mut hasher = DefaultHasher::new();
        keys.hash(&mut hasher);
        previous ^= hasher.finish() as u32;
    }
    for (index, out) in out.iter_mut().enumerate() {
        let (quads, rest) = tokens[index * block_size..][..block_size].as_chunks::<4>();
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let mut hash = 0u64;
        for &[a, b, c, d] in quads {
            hash = hash.rotate_left(23) ^ fold(pair(a, b) ^ ODD[1], pair(c, d) ^ ODD[2]);
        }
        for &token in rest {
            hash = fold(hash ^ u64::from(token) ^ ODD[1], ODD[2]);
        }
        previous = ((hash ^ u64::from(previous)).wrapping_mul(ODD[0]) >> 32) as u32;
        *out = previous;
    }
}
