//! A bounded memory of evicted runs.
//!
//! It tells an evicted prefix from a cold one, and lets a policy learn from reuse that came too
//! late. It keeps fingerprints rather than tokens: a collision can only skew a statistic.
//!
//! Each evicted run leaves a *ghost* in a ring, as in ARC's ghost lists. Ghosts are found through
//! hash chains, newest first, from which nothing is ever removed: a chain ends where a later ghost
//! has taken the slot. New ghosts join their chains together, at the next lookup, so that the CPU's
//! cache misses overlap.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::MAX_RUN_BLOCKS;
use crate::{BlockKeys, Mark};

/// A lookup gives up after this many ghosts. Chains have about one.
const MAX_CHAIN: usize = 16;

/// What a ghost remembers of an evicted run's use. A run that is computed again takes it over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReuseStats {
    /// The mark that the policy still waits to hear about.
    pub(super) pending_mark: Option<Mark>,
    pub(super) num_uses: u32,
}

#[derive(Clone, Copy, Debug)]
struct Ghost {
    /// The first `len` are in use, last block first, so that eviction from the tail appends.
    fingerprints: [u32; MAX_RUN_BLOCKS],
    len: u32,
    end: u32,
    reuse_stats: ReuseStats,
    /// The chain that it is in, and the slot of the ghost that was first in it before.
    chain: u32,
    next: u32,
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

#[derive(Debug)]
pub(super) struct History {
    /// A ring: the oldest ghost makes way for the newest.
    ghosts: Vec<Ghost>,
    capacity: usize,
    newest: usize,
    /// How many of the newest ghosts are in no chain yet. Until then, the last of them may grow.
    num_unchained: usize,
    /// The slot of the ghost that was recalled last.
    last_found: usize,
    /// The slot of each chain's newest ghost. Their number is a power of two.
    heads: Vec<u32>,
}

impl History {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            ghosts: Vec::with_capacity(capacity),
            capacity,
            newest: capacity.saturating_sub(1),
            num_unchained: 0,
            last_found: 0,
            heads: vec![0; capacity.next_power_of_two()],
        }
    }

    /// Remembers the blocks before `end`. Whatever is lost to make room is passed to `forget`.
    #[inline]
    pub(super) fn record(
        &mut self,
        end: u32,
        fingerprints: &[u32],
        reuse_stats: ReuseStats,
        continues_newest: bool,
        mut forget: impl FnMut(ReuseStats, u32),
    ) {
        if self.capacity == 0 {
            return forget(reuse_stats, fingerprints.len() as u32);
        }
        // Decoding evicts a block at a time; without merging, each would take a ghost of its own.
        let merges = continues_newest && self.num_unchained > 0 && {
            let newest = &self.ghosts[self.newest];
            newest.end - newest.len == end
                && newest.reuse_stats == reuse_stats
                && newest.len as usize + fingerprints.len() <= MAX_RUN_BLOCKS
        };
        if !merges {
            self.start_ghost(end, reuse_stats, forget);
        }
        let ghost = &mut self.ghosts[self.newest];
        let cells = ghost.fingerprints[ghost.len as usize..].iter_mut();
        cells.zip(fingerprints.iter().rev()).for_each(|(cell, fingerprint)| *cell = *fingerprint);
        ghost.len += fingerprints.len() as u32;
    }

    #[inline]
    fn start_ghost(
        &mut self,
        end: u32,
        reuse_stats: ReuseStats,
        mut forget: impl FnMut(ReuseStats, u32),
    ) {
        self.newest = if self.newest + 1 == self.capacity { 0 } else { self.newest + 1 };
        self.num_unchained = self.capacity.min(self.num_unchained + 1);
        let empty = Ghost {
            fingerprints: [0; MAX_RUN_BLOCKS],
            len: 0,
            end,
            reuse_stats,
            chain: 0,
            next: 0,
        };
        match self.ghosts.get_mut(self.newest) {
            Some(oldest) => {
                forget(oldest.reuse_stats, oldest.len);
                *oldest = empty;
            }
            None => self.ghosts.push(empty),
        }
    }

    fn chain_newest(&mut self) {
        for age in (0..std::mem::take(&mut self.num_unchained)).rev() {
            let slot = self.newest.checked_sub(age).unwrap_or(self.newest + self.capacity - age);
            let chain = self.chain_of(self.ghosts[slot].key());
            let ghost = &mut self.ghosts[slot];
            ghost.chain = chain;
            ghost.next = std::mem::replace(&mut self.heads[chain as usize], slot as u32);
        }
    }

    #[inline]
    fn chain_of(&self, key: u64) -> u32 {
        fold(key, ODD[0]) as u32 & (self.heads.len() - 1) as u32
    }

    /// The slot of a ghost that starts with this block.
    fn find(&self, key: u64) -> Option<usize> {
        let is_wanted = |ghost: &Ghost| ghost.len > 0 && ghost.key() == key;
        // A prompt is evicted from its end, so its next run is usually one slot earlier.
        let earlier = self.last_found.wrapping_sub(1);
        if self.ghosts.get(earlier).is_some_and(is_wanted) {
            return Some(earlier);
        }
        let chain = self.chain_of(key);
        let mut slot = self.heads[chain as usize] as usize;
        for _ in 0..MAX_CHAIN {
            let ghost = self.ghosts.get(slot).filter(|ghost| ghost.chain == chain)?;
            if is_wanted(ghost) {
                return Some(slot);
            }
            slot = ghost.next as usize;
        }
        None
    }

    /// Takes out as many of these blocks, which start at `position`, as one ghost remembers.
    pub(super) fn recall(
        &mut self,
        position: u32,
        fingerprints: &[u32],
        forget: impl FnMut(ReuseStats, u32),
    ) -> Option<(ReuseStats, usize)> {
        self.chain_newest();
        self.last_found = self.find(key(position, fingerprints[0]))?;
        let ghost = &mut self.ghosts[self.last_found];
        let len = std::mem::take(&mut ghost.len) as usize;
        let remembered = ghost.fingerprints[..len].iter().rev();
        let count = remembered.zip(fingerprints).take_while(|(a, b)| a == b).count();
        let reuse_stats = ghost.reuse_stats;
        if count < len {
            // The rest starts with another block, and so needs a place in another chain.
            let rest = Ghost { len: (len - count) as u32, ..*ghost };
            self.start_ghost(rest.end, reuse_stats, forget);
            self.ghosts[self.newest] = rest;
            self.chain_newest();
        }
        Some((reuse_stats, count))
    }

    pub(super) fn clear(&mut self, mut forget: impl FnMut(ReuseStats, u32)) {
        self.ghosts.drain(..).for_each(|ghost| forget(ghost.reuse_stats, ghost.len));
        self.num_unchained = 0;
        self.newest = self.capacity.saturating_sub(1);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn reuse_stats(num_uses: u32) -> ReuseStats {
        ReuseStats { pending_mark: None, num_uses }
    }

    #[test]
    fn exactly_the_newest_ghosts_are_found() {
        for capacity in [1, 5, 64, 1000] {
            let (mut history, mut num_forgotten) = (History::new(capacity as usize), 0);
            for run in 0..7 * capacity {
                history
                    .record(2, &[run, 9], reuse_stats(run), false, |_, len| num_forgotten += len);
            }
            assert_eq!(num_forgotten, 2 * 6 * capacity);
            for run in 0..7 * capacity {
                let expected = (run >= 6 * capacity).then_some((reuse_stats(run), 2));
                assert_eq!(history.recall(0, &[run, 9], |_, _| panic!()), expected);
                assert_eq!(history.recall(0, &[run, 9], |_, _| panic!()), None);
            }
        }
    }

    #[test]
    fn the_rest_of_a_ghost_is_found_by_its_own_first_block() {
        for capacity in [1, 8] {
            let (mut history, lose_nothing) = (History::new(capacity), |_, len| assert_eq!(len, 0));
            history.record(7, &[1, 2, 3], reuse_stats(5), false, lose_nothing);
            assert_eq!(history.recall(4, &[1, 8], lose_nothing), Some((reuse_stats(5), 1)));
            assert_eq!(history.recall(4, &[1], lose_nothing), None);
            assert_eq!(history.recall(5, &[2, 3, 4], lose_nothing), Some((reuse_stats(5), 2)));
        }
    }
}
