//! Learning how far before the end of a prompt the next turn diverges from it.
//!
//! A chat template rewrites the end of the last prompt, so the next turn matches a little less than
//! all of it:
//!
//! ```text
//!   turn 1   ──────────────────────┬────────┤
//!   turn 2   ──────────────────────┴╌╌╌╌╌╌╌╌╌╌╌╌╌╌╌╌╌┤
//!                                  ├distance┤
//! ```
//!
//! Full attention then loses only those few tokens. A window or a recurrent state loses the whole
//! hit, unless its blocks for that very position were kept. So a sequence keeps them for every
//! position within some distance of its prompt's end.
//!
//! A longer distance serves more turns, but takes room from other prompts. The tree shows where
//! prompts diverge whether or not they could be served, so the gain and the cost can be estimated
//! for every distance. Hits grow roughly with the square root of the number of prompts that a pool
//! holds, so the chosen distance maximises tokens served ÷ √(blocks kept for each prompt).

use super::{Index, lookup::Found};
use crate::{group::TableKind, shape::Shape};

/// The distance before there is evidence, and the least ever.
const MIN_TOKENS: u32 = 32;
/// The distances go up by a quarter of an octave at a time, to 16,384 tokens.
const NUM_DISTANCES: usize = 37;
/// Evidence fades by this much with each prompt, so that it follows the last thousand or so.
const FADE: f32 = 1.0 - 1.0 / 1024.0;

fn distance(index: usize) -> u32 {
    (MIN_TOKENS + MIN_TOKENS / 4 * (index as u32 % 4)) << (index / 4)
}

/// One observation: where a new prompt diverged from an earlier one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Divergence {
    /// The least distance at which an earlier prompt would have kept the place where this one
    /// diverges.
    distance_tokens: u32,
    /// The blocks that it would then hit, or 0 if the distance makes no difference to it.
    served_blocks: u32,
    /// The blocks that it adds to the tree.
    new_blocks: u32,
}

#[derive(Debug)]
pub(crate) struct DivergenceModel {
    /// For each distance, the blocks that it serves and the next shorter one does not.
    served_blocks: [f32; NUM_DISTANCES],
    /// For each distance, the number of prompts that those blocks belong to.
    served_prompts: [f32; NUM_DISTANCES],
    new_blocks: f32,
    num_prompts: f32,
    distance_tokens: u32,
}

impl DivergenceModel {
    pub(super) fn new() -> Self {
        Self {
            served_blocks: [0.0; NUM_DISTANCES],
            served_prompts: [0.0; NUM_DISTANCES],
            new_blocks: 0.0,
            num_prompts: 0.0,
            distance_tokens: MIN_TOKENS,
        }
    }

    pub(crate) fn distance_tokens(&self) -> u32 {
        self.distance_tokens
    }

    pub(super) fn learn(&mut self, divergence: Divergence, shape: &Shape) {
        self.served_blocks.iter_mut().chain(&mut self.served_prompts).for_each(|it| *it *= FADE);
        if divergence.served_blocks > 0
            && let Some(index) =
                (0..NUM_DISTANCES).find(|&i| distance(i) >= divergence.distance_tokens)
        {
            self.served_blocks[index] += divergence.served_blocks as f32;
            self.served_prompts[index] += 1.0;
        }
        self.new_blocks = self.new_blocks * FADE + divergence.new_blocks as f32;
        self.num_prompts = self.num_prompts * FADE + 1.0;

        let new_blocks = self.new_blocks / self.num_prompts;
        let (mut served, mut best) = (0.0, (0.0, MIN_TOKENS));
        for (index, &more) in self.served_blocks.iter().enumerate().filter(|(_, more)| **more > 0.0)
        {
            served += more;
            let kept = kept_blocks(shape, distance(index), new_blocks);
            let score = (served - self.overshoot(shape, index)) / kept.sqrt();
            if score > best.0 {
                best = (score, distance(index));
            }
        }
        self.distance_tokens = best.1;
    }

    /// The blocks that nearer turns lose to a distance, by going back to an earlier checkpoint than
    /// they need. The nearest are served by the checkpoint at the prompt's last block.
    fn overshoot(&self, shape: &Shape, index: usize) -> f32 {
        let intervals = shape.groups.iter().filter_map(|group| group.checkpoint_tokens());
        let Some(interval) = intervals.min() else { return 0.0 };
        let lost_tokens = |nearer| (distance(index) - distance(nearer)).min(interval / 2) as f32;
        let lost: f32 = (1..index).map(|at| self.served_prompts[at] * lost_tokens(at)).sum();
        lost / shape.block_size as f32
    }
}

/// About how many blocks stay cached for a prompt of `new_blocks`, at this distance.
fn kept_blocks(shape: &Shape, distance_tokens: u32, new_blocks: f32) -> f32 {
    let of_group = |group: &crate::Group| match group.table_kind() {
        TableKind::Prefix => new_blocks,
        TableKind::Window => {
            (shape.most_behind(*group) as f32).min(new_blocks)
                + distance_tokens as f32 / shape.block_size as f32
        }
        TableKind::Recurrent => {
            let interval = group.checkpoint_tokens().unwrap_or(u32::MAX);
            2.0 + distance_tokens as f32 / interval as f32
        }
        TableKind::Encoder => 0.0,
    };
    shape.groups.iter().map(of_group).sum()
}

impl Index {
    /// The observation from a lookup for a prompt of `prompt_tokens`. Call this before holding the
    /// hit, which splits the run.
    pub(crate) fn divergence(&self, found: Found, prompt_tokens: u32) -> Divergence {
        let (run, shape) = (&self.tree[found.node], &self.shape);
        let at_end = found.matched == run.end;
        // At a branch point, the blocks are kept anyway. And where the rest of the earlier prompt
        // has been evicted, there is no telling how much more would have matched.
        let is_branch_point = at_end && (run.eviction.is_branch_point || run.num_children > 1);
        let is_cut =
            at_end && run.num_children == 0 && run.end < shape.final_blocks(run.prompt_tokens);
        let is_evidence = run.prompt_tokens > 0 && !is_branch_point && !is_cut;
        let last_shared = (found.matched + 1) * shape.block_size + shape.draft_depth - 1;
        Divergence {
            distance_tokens: run.prompt_tokens.saturating_sub(last_shared),
            served_blocks: if is_evidence { found.matched } else { 0 },
            new_blocks: (prompt_tokens / shape.block_size).saturating_sub(found.matched),
        }
    }
}
