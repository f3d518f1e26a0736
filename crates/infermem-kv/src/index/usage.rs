//! How runs have been used, which decides the order of eviction.
//!
//! The eviction policy sees a run at two moments. When a sequence is released, the policy gives its
//! runs a [`Mark`]. That mark is then *pending* until the policy hears either that the run was
//! reused or that it was forgotten, which is how the policy learns.

use std::{cmp, time::Duration};

use super::{Index, NodeId, divergence::Divergence, history::ReuseStats};
use crate::{EvictionPolicy, Mark, Released, Retention};

/// A priority and its expiry, from the [`Retention`] of one release.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TimedPriority {
    /// Lower levels are evicted first. Zero is below every [`Retention::priority`].
    pub(crate) level: u16,
    /// [`u64::MAX`] is never.
    pub(crate) expires_micros: u64,
}

impl TimedPriority {
    fn new(retention: Retention, now_micros: u64) -> Self {
        let expires_micros =
            retention.time_to_live.map_or(u64::MAX, |ttl| now_micros.saturating_add(micros(ttl)));
        Self { level: (i16::from(retention.priority) + 129) as u16, expires_micros }
    }

    #[inline]
    pub(crate) fn has_expired(self, now_micros: u64) -> bool {
        self.expires_micros <= now_micros
    }
}

/// What eviction knows of a run. Both halves of a split run inherit it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EvictionState {
    /// When it was last released, in microseconds and in [`Index::tick`]s.
    pub(crate) released_micros: u64,
    pub(crate) tick: u64,
    /// Of the priorities that releases have given the run: the highest, which applies until it
    /// expires, and the one that expires last. Both start out expired, so a run that no release has
    /// asked to cache is dropped once it is unheld.
    pub(crate) highest: TimedPriority,
    longest: TimedPriority,
    pub(crate) mark: Mark,
    /// Sequences that have used it, counting those before an eviction that history recalls.
    pub(crate) num_uses: u32,
    /// Whether the policy waits to hear what becomes of `mark`.
    pub(crate) is_mark_pending: bool,
    /// Whether prompts have diverged at the end of the run.
    pub(crate) is_branch_point: bool,
    /// Whether it has left the index, and stays only until nobody holds it.
    pub(crate) is_invalid: bool,
}

/// The policy cannot tell apart runs for which this is equal.
pub(super) type Rank = (u64, u8, u16);

impl EvictionState {
    #[inline]
    pub(super) fn rank(&self) -> Rank {
        (self.tick, self.mark.class, self.highest.level)
    }

    pub(super) fn new(num_uses: u32) -> Self {
        Self { num_uses, ..Self::default() }
    }

    pub(super) fn invalid() -> Self {
        Self { is_invalid: true, ..Self::default() }
    }

    /// Falls back on the longest-lived priority if the highest has expired.
    #[inline]
    pub(crate) fn drop_expired_priority(&mut self, now_micros: u64) {
        if self.highest.has_expired(now_micros) {
            self.highest = self.longest;
        }
    }

    fn add_priority(&mut self, priority: TimedPriority, now_micros: u64) {
        self.longest = cmp::max_by_key(self.longest, priority, |t| (t.expires_micros, t.level));
        self.drop_expired_priority(now_micros);
        self.highest = cmp::max_by_key(self.highest, priority, |t| (t.level, t.expires_micros));
    }

    #[inline]
    pub(super) fn reuse_stats(&self) -> ReuseStats {
        ReuseStats {
            pending_mark: self.is_mark_pending.then_some(self.mark),
            num_uses: self.num_uses,
        }
    }
}

/// What one sequence has found in the index, for the statistics and the policy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SequenceUsage {
    pub(crate) prompt_tokens: u32,
    /// Leading blocks that an earlier sequence had too, whether or not they were still cached.
    pub(crate) known_blocks: u32,
    /// Blocks that it computed because they had been evicted.
    pub(crate) recomputed_blocks: u32,
    /// The mark on the last of the known blocks.
    pub(crate) previous: Option<Mark>,
    pub(crate) started: Duration,
    /// How the prompt diverged from an earlier one. This is taken when the sequence starts.
    pub(crate) divergence: Option<Divergence>,
}

/// Stops short of the value that means never.
pub(crate) fn micros(time: Duration) -> u64 {
    time.as_micros().min(u128::from(u64::MAX - 1)) as u64
}

/// Tells `policy` about blocks whose fate it will never learn.
pub(super) fn forget(policy: &mut dyn EvictionPolicy) -> impl FnMut(ReuseStats, u32) {
    |reuse_stats, num_blocks| {
        if let Some(mark) = reuse_stats.pending_mark
            && num_blocks > 0
        {
            policy.forgotten(mark, num_blocks as usize);
        }
    }
}

impl Index {
    /// Records that a sequence has really started from the prefix that ends with `last`.
    ///
    /// This waits for its first commit, so that a scheduler can admit and release a request any
    /// number of times without teaching the policy anything.
    pub(crate) fn record_start(&mut self, last: NodeId, usage: &mut SequenceUsage) {
        usage.started = self.now;
        if let Some(divergence) = usage.divergence.take() {
            self.divergence_model.learn(divergence, &self.shape);
        }
        usage.known_blocks = self.tree[last].end;
        usage.previous = self.tree[last].eviction.reuse_stats().pending_mark.or(usage.previous);
        let mut id = last;
        while id != NodeId::ROOT {
            self.record_reuse(id);
            id = self.tree[id].parent;
        }
    }

    #[inline]
    pub(super) fn record_reuse(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        node.eviction.num_uses = node.eviction.num_uses.saturating_add(1);
        if std::mem::take(&mut node.eviction.is_mark_pending) {
            self.policy.reused(node.eviction.mark, node.len(), self.now);
        }
    }

    /// Lets the runs that were loaded after `start` on the path to `last` stay cached, even if no
    /// sequence ever starts from them. The policy hears of them only when one does.
    pub(crate) fn record_load(&mut self, mut last: NodeId, start: u32) {
        let (now, tick) = (micros(self.now), self.next_tick());
        while self.tree[last].end > start {
            let node = &mut self.tree[last];
            node.eviction.num_uses = node.eviction.num_uses.saturating_sub(1);
            // A run that has been released before keeps the priority that it was given.
            if node.eviction.tick == 0 {
                node.eviction.add_priority(TimedPriority::new(Retention::new(), now), now);
            }
            (node.eviction.released_micros, node.eviction.tick) = (now, tick);
            last = node.parent;
        }
    }

    /// Records that a sequence of `num_tokens`, which ends with `last`, wants its blocks cached.
    ///
    /// A run gets the highest priority that any sequence gave it, so it outlasts the runs after it.
    pub(crate) fn record_release(
        &mut self,
        last: NodeId,
        usage: &SequenceUsage,
        num_tokens: u32,
        retention: Retention,
    ) {
        let tick = self.next_tick();
        let (now, block_size) = (micros(self.now), self.shape.block_size);
        let (priority, default_priority) =
            (TimedPriority::new(retention, now), TimedPriority::new(Retention::new(), now));
        let prompt_blocks = usage.prompt_tokens / block_size;
        let mut is_last_use = retention.will_not_return;
        self.save_queues.used(last);

        let mut id = last;
        while id != NodeId::ROOT {
            // Neighbouring runs that look the same to the policy get one mark between them.
            let features =
                |id| (self.tree[id].eviction.num_uses, self.tree[id].start >= prompt_blocks);
            let (num_uses, is_output) = features(id);
            let alike = self.tree.path(id).take_while(|&id| features(id) == (num_uses, is_output));
            let (start, end) = (self.tree[alike.last().unwrap_or(id)].start, self.tree[id].end);
            let mark = self.policy.mark(&Released {
                now: self.now,
                started: usage.started,
                num_blocks: (end - start) as usize,
                tokens: (start * block_size) as usize..(end * block_size) as usize,
                num_uses,
                is_output,
                prompt_tokens: usage.prompt_tokens as usize,
                output_tokens: num_tokens.saturating_sub(usage.prompt_tokens) as usize,
                known_tokens: (usage.known_blocks * block_size) as usize,
                previous: usage.previous,
            });

            while self.tree[id].end > start {
                let node = &mut self.tree[id];
                forget(&mut *self.policy)(node.eviction.reuse_stats(), node.len() as u32);
                node.prompt_tokens = usage.prompt_tokens;
                let shared = node.num_children > u32::from(id != last) || node.holds > 1;
                let eviction = &mut node.eviction;
                eviction.drop_expired_priority(now);
                is_last_use &= !shared
                    && !eviction.is_branch_point
                    && eviction.highest.level <= default_priority.level;
                eviction.add_priority(priority, now);
                if is_last_use {
                    (eviction.highest.level, eviction.longest.level) = (0, 0);
                }
                (eviction.released_micros, eviction.tick) = (now, tick);
                (eviction.mark, eviction.is_mark_pending) = (mark, true);
                id = node.parent;
            }
        }
    }
}
