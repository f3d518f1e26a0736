//! The simulation's less usual calls: scheduling ahead, publishing, late keys and bad blocks.

use super::{Engine, Running, audit};
use crate::{KvError, Media};

/// What a run must have come across.
pub(super) const CASES: [&str; 11] = [
    "append-only duplicate",
    "dropped handle",
    "encoder hit",
    "hit with draft layers",
    "invalid sequence",
    "late media",
    "part of a step",
    "published before prepare",
    "published while queued",
    "rolling lookahead",
    "two steps ahead",
];

impl Engine {
    pub(super) fn use_a_mode(&mut self, at: usize) {
        match self.rng.u8(..16) {
            0 => self.damage(at),
            1 => {
                let (max_blocks, before) = (self.rng.usize(..8), self.kv.block_counts());
                assert!(self.kv.evict_idle(max_blocks) >= max_blocks.min(before.idle));
                assert_eq!(self.kv.block_counts().held, before.held);
            }
            2..4 => self.add_media(at),
            4..11 => {
                self.reserve(at);
                if self.rng.bool() {
                    self.prepare(Some(at));
                }
                self.publish(at);
            }
            _ => {
                for _ in 0..3 {
                    self.reserve(at);
                    self.prepare(Some(at));
                }
                self.see("two steps ahead", self.memory.num_queued(self.running[at].owner) >= 3);
                self.commit(at);
            }
        }
    }

    fn publish(&mut self, at: usize) {
        let state = self.kv.sequences.get(&self.running[at].sequence).unwrap();
        let (start, reserved) = (state.num_known() as usize, state.reserved as usize);
        let end = if self.rng.bool() { reserved } else { self.rng.usize(start..=reserved) };
        let outcome = self.attempt(|kv, running| {
            kv.publish(&running[at].sequence, &running[at].request.tokens[start..end])
        });
        assert!(matches!(outcome, Ok(()) | Err(KvError::CopiesNotTaken)), "{outcome:?}");
        let is_prepared = end <= self.running[at].prepared;
        let case = if is_prepared { "published while queued" } else { "published before prepare" };
        self.see(case, outcome.is_ok() && start < end);
        self.check_in_flight(at);
    }

    fn add_media(&mut self, at: usize) {
        let Running { sequence, request, .. } = &mut self.running[at];
        let (reserved, len) = (self.kv.num_reserved(sequence).unwrap(), request.tokens.len());
        let Some(start) = self.rng.choice(reserved..len) else { return };
        let media = [Media::new(start..self.rng.usize(start + 1..=len), &[self.rng.u8(..2)])];
        if self.kv.add_media(sequence, &media).is_ok() {
            request.media.extend(media);
            request.sort_media();
            self.see("late media", true);
        }
    }

    /// Overwrites one of a sequence's blocks, and tells the manager.
    fn damage(&mut self, at: usize) {
        let group = self.rng.usize(..self.kv.groups().len());
        let table = self.kv.block_table(&self.running[at].sequence, group).unwrap();
        let blocks =
            Vec::from_iter(table.iter().copied().enumerate().filter(|(_, b)| !b.is_null()));
        let Some((position, block)) = self.rng.choice(blocks) else { return };
        self.memory.wait_for_all();
        self.copy_all();
        self.memory.block_after(0, block).fill((group, 0));
        self.kv.invalidate(&[block]);

        let Running { sequence, request, .. } = &self.running[at];
        let state = self.kv.sequences.get(sequence).unwrap();
        let valid_tokens = position * self.kv.block_size();
        if self.kv.groups()[group].table_kind().is_by_position() && !state.keys.is_private() {
            assert!(self.kv.num_valid(sequence).unwrap() <= valid_tokens);
            let is_indexed = position < self.kv.index.tree[state.last].end as usize;
            assert!(!is_indexed || self.kv.probe(request.prompt()).unwrap_or(0) <= valid_tokens);
        }
    }

    /// Truncates or releases the sequences that have used a bad block.
    pub(super) fn recover(&mut self) {
        let is_invalid = |engine: &Self, running: &Running| {
            engine.kv.sequences.get(&running.sequence).unwrap().is_invalid
        };
        while let Some(at) = self.running.iter().position(|running| is_invalid(self, running)) {
            let valid_tokens = self.kv.num_valid(&self.running[at].sequence).unwrap();
            let refusal = self.attempt(|kv, running| kv.reserve(&running[at].sequence, 1));
            assert_eq!(refusal, Err(KvError::Invalidated { valid_tokens }));
            if self.rng.u8(..4) == 0 || !self.truncate_to(at, valid_tokens) {
                self.release(at);
            }
            self.see("invalid sequence", true);
            audit(&self.kv);
        }
    }
}
