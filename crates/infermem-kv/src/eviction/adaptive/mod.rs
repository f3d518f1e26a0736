//! A policy that learns, as it runs, which blocks come back and when.
//!
//! Each release is given a [`Class`]. The [`ReuseTracker`] follows the release as it ages, and
//! counts at which age its blocks are reused. From those counts the [`Model`] estimates each
//! class's hit density at each age: expected hits for each second in the cache, as in LHD. The
//! lowest density is evicted first.

mod age;
mod class;
mod model;
mod tracker;
mod warmup;

use std::{fmt, time::Duration};

use self::{
    class::Class,
    model::Model,
    tracker::{Entry, ReuseTracker},
    warmup::Warmup,
};
use super::{EvictionPolicy, Mark, Released};

/// The model is fitted again after this many marks, and more often while it has seen few.
const REFIT_MARKS: u64 = 512;

/// Evicts the blocks that are expected to give the fewest hits for the time that they would stay.
///
/// It sorts released blocks by how far their conversation has got, how much its last turn added
/// and how long the answer was, and learns for each class the chance of reuse at each age, from
/// evicted prefixes too. It has no settings, uses bounded memory and follows changes in the
/// traffic. Conversations go in the order of [`Lru`](crate::Lru) until a few dozen have come back,
/// and all blocks do if the clock is never [advanced](crate::KvManager::advance).
pub struct Adaptive {
    tracker: ReuseTracker,
    model: Model,
    warmup: Warmup,
    num_marks: u64,
    next_fit: u64,
}

impl Adaptive {
    /// A policy that has learned nothing yet.
    pub fn new() -> Self {
        Self {
            tracker: ReuseTracker::new(),
            model: Model::new(),
            warmup: Warmup::default(),
            num_marks: 0,
            next_fit: 0,
        }
    }

    /// How many turns came before this sequence. It continues the one whose blocks it last
    /// reused, unless it shares only a small part of it, or a part that many share.
    fn turn_of(&self, blocks: &Released) -> u8 {
        let previous = blocks.previous.and_then(|mark| self.tracker.get(mark.memo));
        let continued = previous.filter(|previous| {
            !previous.class.is_shared()
                && 2 * blocks.known_tokens >= previous.prompt_tokens as usize
        });
        continued.map_or(0, |previous| previous.turn.saturating_add(1))
    }
}

impl Default for Adaptive {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Adaptive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adaptive").field("num_marks", &self.num_marks).finish_non_exhaustive()
    }
}

impl EvictionPolicy for Adaptive {
    fn mark(&mut self, blocks: &Released) -> Mark {
        self.tracker.advance(blocks.now, &mut self.model, &mut self.warmup);
        if self.num_marks == self.next_fit {
            let interval = (self.num_marks / 16).clamp(8, REFIT_MARKS);
            self.model.fit(interval, self.warmup.trust());
            self.next_fit += interval;
        }
        self.num_marks += 1;

        let turn = self.turn_of(blocks);
        let of_prompt = Class::of_prompt(blocks, turn);
        let class =
            if blocks.is_output && !of_prompt.is_shared() { Class::OUTPUT } else { of_prompt };
        let memo = self.tracker.open(Entry::new(blocks, class, turn));
        // Some services send answers back in the next prompt, and some drop or rewrite them. Where
        // they come back, they share the fate of their prompt.
        let ranked = if self.model.outputs_return() { of_prompt } else { class };
        Mark { class: ranked.0, memo }
    }

    fn value(&self, class: u8, age: Duration) -> f32 {
        self.model.value(Class(class), age)
    }

    fn reused(&mut self, mark: Mark, num_blocks: usize, now: Duration) {
        self.tracker.advance(now, &mut self.model, &mut self.warmup);
        self.tracker.close(mark.memo, num_blocks, true);
    }

    fn forgotten(&mut self, mark: Mark, num_blocks: usize) {
        self.tracker.close(mark.memo, num_blocks, false);
    }
}
