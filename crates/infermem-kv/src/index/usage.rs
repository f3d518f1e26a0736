//! How runs have been used, and what that earns them.

use std::{cmp, time::Duration};

use super::{Index, NodeId, history::Legacy, parting::Parting};
use crate::{EvictionPolicy, Mark, Released, Retention};

/// What one release asked for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    /// Lower levels are evicted first. Zero is below every [`Retention::priority`].
    pub(crate) level: u16,
    /// [`u64::MAX`] is never.
    pub(crate) expires_micros: u64,
}

impl Terms {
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

/// A run's claim to stay cached. Both halves of a split run inherit it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Standing {
    /// When it was last released, in microseconds and in [`Index::tick`]s.
    pub(crate) released_micros: u64,
    pub(crate) tick: u64,
    /// Of all its claims, the one with the highest level, which holds until it expires, and the one
    /// that expires last. Both start out expired, so an unclaimed run goes once it is unheld.
    pub(crate) highest: Terms,
    longest: Terms,
    pub(crate) mark: Mark,
    /// Sequences that have used it, counting those before an eviction that history recalls.
    pub(crate) num_uses: u32,
    /// Whether the policy waits to hear what becomes of `mark`.
    pub(crate) awaited: bool,
    /// Whether sequences have gone different ways from its end.
    pub(crate) is_junction: bool,
    /// Whether it has left the index, and stays only until nobody holds it.
    pub(crate) is_invalid: bool,
}

/// The policy cannot tell apart runs for which this is equal.
pub(super) type Rank = (u64, u8, u16);

impl Standing {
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

    /// Falls back on the longest claim if the highest has expired.
    #[inline]
    pub(crate) fn lapse(&mut self, now_micros: u64) {
        if self.highest.has_expired(now_micros) {
            self.highest = self.longest;
        }
    }

    fn grant(&mut self, terms: Terms, now_micros: u64) {
        self.longest = cmp::max_by_key(self.longest, terms, |t| (t.expires_micros, t.level));
        self.lapse(now_micros);
        self.highest = cmp::max_by_key(self.highest, terms, |t| (t.level, t.expires_micros));
    }

    #[inline]
    pub(super) fn legacy(&self) -> Legacy {
        Legacy { awaited: self.awaited.then_some(self.mark), num_uses: self.num_uses }
    }
}

/// What one sequence has found in the index, for the statistics and the policy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Visit {
    pub(crate) prompt_tokens: u32,
    /// Leading blocks that an earlier sequence had too, whether or not they were still cached.
    pub(crate) known_blocks: u32,
    /// Blocks that it computed because they had been evicted.
    pub(crate) recalled_blocks: u32,
    /// The mark on the last of the known blocks.
    pub(crate) previous: Option<Mark>,
    pub(crate) started: Duration,
    /// How its prompt parted from an earlier one, until the sequence starts.
    pub(crate) parting: Option<Parting>,
}

/// Stops short of the value that means never.
pub(crate) fn micros(time: Duration) -> u64 {
    time.as_micros().min(u128::from(u64::MAX - 1)) as u64
}

/// Tells `policy` about blocks whose fate it will never learn.
pub(super) fn forget(policy: &mut dyn EvictionPolicy) -> impl FnMut(Legacy, u32) {
    |legacy, num_blocks| {
        if let Some(mark) = legacy.awaited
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
    pub(crate) fn start(&mut self, last: NodeId, visit: &mut Visit) {
        visit.started = self.now;
        if let Some(parting) = visit.parting.take() {
            self.partings.learn(parting, &self.shape);
        }
        visit.known_blocks = self.tree[last].end;
        visit.previous = self.tree[last].standing.legacy().awaited.or(visit.previous);
        let mut id = last;
        while id != NodeId::ROOT {
            self.reuse(id);
            id = self.tree[id].parent;
        }
    }

    #[inline]
    pub(super) fn reuse(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        node.standing.num_uses = node.standing.num_uses.saturating_add(1);
        if std::mem::take(&mut node.standing.awaited) {
            self.policy.reused(node.standing.mark, node.len(), self.now);
        }
    }

    /// Lets the runs that were loaded after `start` on the path to `last` stay cached, even if no
    /// sequence ever starts from them. The policy hears of them only when one does.
    pub(crate) fn welcome(&mut self, mut last: NodeId, start: u32) {
        let (now, tick) = (micros(self.now), self.next_tick());
        while self.tree[last].end > start {
            let node = &mut self.tree[last];
            node.standing.num_uses = node.standing.num_uses.saturating_sub(1);
            // A run that has been released before keeps the terms that it was given.
            if node.standing.tick == 0 {
                node.standing.grant(Terms::new(Retention::new(), now), now);
            }
            (node.standing.released_micros, node.standing.tick) = (now, tick);
            last = node.parent;
        }
    }

    /// Records that a sequence of `num_tokens`, which ends with `last`, wants its blocks cached.
    ///
    /// A run gets the best terms that any sequence gave it, so it outlasts the runs after it.
    pub(crate) fn claim(
        &mut self,
        last: NodeId,
        visit: &Visit,
        num_tokens: u32,
        retention: Retention,
    ) {
        let tick = self.next_tick();
        let (now, block_size) = (micros(self.now), self.shape.block_size);
        let (terms, usual) = (Terms::new(retention, now), Terms::new(Retention::new(), now));
        let prompt_blocks = visit.prompt_tokens / block_size;
        let mut is_last_use = retention.will_not_return;
        self.outbox.used(last);

        let mut id = last;
        while id != NodeId::ROOT {
            // Neighbouring runs that look the same to the policy are put to it as one.
            let traits =
                |id| (self.tree[id].standing.num_uses, self.tree[id].start >= prompt_blocks);
            let (num_uses, is_output) = traits(id);
            let alike = self.tree.path(id).take_while(|&id| traits(id) == (num_uses, is_output));
            let (start, end) = (self.tree[alike.last().unwrap_or(id)].start, self.tree[id].end);
            let mark = self.policy.mark(&Released {
                now: self.now,
                started: visit.started,
                num_blocks: (end - start) as usize,
                tokens: (start * block_size) as usize..(end * block_size) as usize,
                num_uses,
                is_output,
                prompt_tokens: visit.prompt_tokens as usize,
                output_tokens: num_tokens.saturating_sub(visit.prompt_tokens) as usize,
                known_tokens: (visit.known_blocks * block_size) as usize,
                previous: visit.previous,
            });

            while self.tree[id].end > start {
                let node = &mut self.tree[id];
                forget(&mut *self.policy)(node.standing.legacy(), node.len() as u32);
                node.prompt_tokens = visit.prompt_tokens;
                let shared = node.num_children > u32::from(id != last) || node.holds > 1;
                let standing = &mut node.standing;
                standing.lapse(now);
                is_last_use &=
                    !shared && !standing.is_junction && standing.highest.level <= usual.level;
                standing.grant(terms, now);
                if is_last_use {
                    (standing.highest.level, standing.longest.level) = (0, 0);
                }
                (standing.released_micros, standing.tick) = (now, tick);
                (standing.mark, standing.awaited) = (mark, true);
                id = node.parent;
            }
        }
    }
}
