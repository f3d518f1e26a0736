//! Following each release through the age bins, to see when its blocks come back.

use std::{collections::VecDeque, time::Duration};

use super::{
    age::{self, NUM_BINS},
    class::Class,
    model::Model,
    warmup::Warmup,
};
use crate::Released;

/// Beyond this many entries, the oldest are dropped.
const MAX_ENTRIES: usize = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    released_seconds: f64,
    pub(super) class: Class,
    pub(super) turn: u8,
    pub(super) prompt_tokens: u32,
    num_uses: u32,
    /// The weight of one block as evidence. A release's blocks mostly come back together or not at
    /// all, so a long release is worth only the square root of its length.
    weight: f32,
    /// Blocks still waited for, and blocks that came back during the present bin.
    num_open: u32,
    num_reused: u32,
}

impl Entry {
    pub(super) fn new(blocks: &Released, class: Class, turn: u8) -> Self {
        Self {
            released_seconds: blocks.now.as_secs_f64(),
            class,
            turn,
            prompt_tokens: blocks.prompt_tokens as u32,
            num_uses: blocks.num_uses,
            weight: 1.0 / (blocks.num_blocks as f32).sqrt(),
            num_open: blocks.num_blocks as u32,
            num_reused: 0,
        }
    }
}

/// An entry is reported for a bin only once it has aged past it. So a release that is still young
/// says nothing about greater ages, and what is still open is never taken for unused.
#[derive(Debug)]
pub(super) struct ReuseTracker {
    entries: VecDeque<Entry>,
    /// The number of the first entry. Numbers wrap.
    first: u32,
    /// For each bin, the number of the first entry that has not aged past it.
    cursors: [u32; NUM_BINS],
    now: Duration,
}

impl ReuseTracker {
    pub(super) fn new() -> Self {
        Self {
            entries: VecDeque::with_capacity(MAX_ENTRIES),
            first: 0,
            cursors: [0; NUM_BINS],
            now: Duration::ZERO,
        }
    }

    pub(super) fn get(&self, number: u32) -> Option<&Entry> {
        self.entries.get(number.wrapping_sub(self.first) as usize)
    }

    /// Adds an entry and gives its number.
    pub(super) fn open(&mut self, entry: Entry) -> u32 {
        if self.entries.len() == MAX_ENTRIES {
            let dropped = self.first;
            self.entries.pop_front();
            self.first = dropped.wrapping_add(1);
            self.cursors
                .iter_mut()
                .filter(|cursor| **cursor == dropped)
                .for_each(|cursor| *cursor = self.first);
        }
        self.entries.push_back(entry);
        self.first.wrapping_add(self.entries.len() as u32 - 1)
    }

    /// Stops waiting for some of an entry's blocks.
    pub(super) fn close(&mut self, number: u32, num_blocks: usize, is_reuse: bool) {
        if let Some(entry) = self.entries.get_mut(number.wrapping_sub(self.first) as usize) {
            let num_blocks = entry.num_open.min(num_blocks as u32);
            entry.num_open -= num_blocks;
            entry.num_reused += if is_reuse { num_blocks } else { 0 };
        }
    }

    /// Reports every bin that an entry has aged past since the last call.
    pub(super) fn advance(&mut self, now: Duration, model: &mut Model, warmup: &mut Warmup) {
        if std::mem::replace(&mut self.now, now) == now {
            return;
        }
        let now = now.as_secs_f64();
        for (bin, cursor) in self.cursors.iter_mut().enumerate() {
            let released_by = now - f64::from(age::start_of(bin + 1));
            while let Some(entry) = self.entries.get_mut(cursor.wrapping_sub(self.first) as usize)
                && entry.released_seconds <= released_by
            {
                // The first bin also has all that a stopped or slow clock could not time.
                if bin > 0 && entry.num_reused > 0 {
                    warmup.count(entry.class, entry.num_reused, entry.num_uses);
                }
                let reused = std::mem::take(&mut entry.num_reused) as f32 * entry.weight;
                model.observe(
                    entry.class,
                    bin,
                    reused,
                    reused + entry.num_open as f32 * entry.weight,
                );
                *cursor = cursor.wrapping_add(1);
            }
        }
    }
}
