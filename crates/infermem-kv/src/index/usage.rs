//! How runs have been used, and what that earns them.

use std::time::Duration;

use super::{Index, NodeId, history::Legacy};
use crate::{EvictionPolicy, Mark, Released, Retention};

/// A run's claim to stay cached. Both halves of a split run inherit it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Standing {
    /// When it was last released, in microseconds and in [`Index::tick`]s.
    pub(crate) released_micros: u64,
    pub(crate) tick: u64,
    /// When it is dropped. Zero until a release claims it, so an unclaimed run goes once unheld.
    pub(crate) expires_micros: u64,
    pub(crate) mark: Mark,
    /// Sequences that have used it, counting those before an eviction that history recalls.
    pub(crate) num_uses: u32,
    /// Lower levels are evicted first. Zero is below every [`Retention::priority`].
    pub(crate) level: u16,
    /// Whether the policy waits to hear what becomes of `mark`.
    pub(crate) awaited: bool,
    /// Whether sequences have gone different ways from its end.
    pub(crate) is_junction: bool,
}

impl Standing {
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
}

pub(crate) fn micros(time: Duration) -> u64 {
    time.as_secs().saturating_mul(1_000_000).saturating_add(time.subsec_micros().into())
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
        visit.known_blocks = self.tree[last].end;
        visit.previous = self.tree[last].standing.legacy().awaited;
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
        self.tick += 1;
        let (now, block_size) = (micros(self.now), self.shape.block_size);
        let expires =
            retention.time_to_live.map_or(u64::MAX, |ttl| now.saturating_add(micros(ttl)));
        let level = (i16::from(retention.priority) + 129) as u16;
        let prompt_blocks = visit.prompt_tokens / block_size;
        let mut is_last_use = retention.will_not_return;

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
                let shared = node.num_children > u32::from(id != last) || node.holds > 1;
                let standing = &mut node.standing;
                is_last_use &= !shared && !standing.is_junction;
                standing.level = if is_last_use { 0 } else { standing.level.max(level) };
                standing.expires_micros = standing.expires_micros.max(expires);
                (standing.released_micros, standing.tick) = (now, self.tick);
                (standing.mark, standing.awaited) = (mark, true);
                id = node.parent;
            }
        }
    }
}
