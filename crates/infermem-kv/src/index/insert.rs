//! Adding committed blocks to the index.

use super::{
    EvictionState, Index, Location, MAX_RUN_BLOCKS, NodeId, SequenceUsage, history, usage,
};
use crate::{
    BlockId,
    blocks::{Backlink, HitChance},
    prompt::Keys,
};

/// How far one call to [`Index::insert`] got.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inserted {
    /// The run that now ends the sequence. The caller's hold has moved to it.
    pub(crate) node: NodeId,
    /// Whether the blocks are new to the device. If so, the caller fills in their ids.
    pub(crate) is_new: bool,
}

impl Index {
    /// Indexes some of the whole blocks in `tokens`, at least one, after the held run `last`.
    #[inline]
    pub(crate) fn insert(
        &mut self,
        last: NodeId,
        tokens: &[u32],
        keys: &Keys,
        usage: &mut SequenceUsage,
    ) -> Inserted {
        let Some((child, end)) = self.tree.follow(last, tokens, keys) else {
            return Inserted { node: self.append(last, tokens, keys, usage), is_new: true };
        };
        let node = self.split_at(child, end);
        let is_new = self.tree[node].location == Location::Host;
        if is_new {
            self.promote_to_device(node);
        }
        self.hold(node);
        self.keep_on_device(node);
        self.tree[last].holds -= 1;
        if usage.known_blocks == self.tree[node].start {
            usage.known_blocks = end;
            usage.previous = self.tree[node].eviction.reuse_stats().pending_mark.or(usage.previous);
        }
        self.record_reuse(node);
        Inserted { node, is_new }
    }

    #[inline]
    fn append(
        &mut self,
        last: NodeId,
        tokens: &[u32],
        keys: &Keys,
        usage: &mut SequenceUsage,
    ) -> NodeId {
        let block_size = self.shape.block_size;
        let position = self.tree[last].end;
        let (keys, blocks_to_next_keys) = keys.at(position);
        // The output starts a run of its own, since it is often worth less than the prompt.
        let prompt_blocks = usage.prompt_tokens / block_size;
        let blocks_to_output =
            if position < prompt_blocks { prompt_blocks - position } else { u32::MAX };
        let len = self
            .shape
            .final_blocks(tokens.len() as u32)
            .min(blocks_to_next_keys)
            .min(blocks_to_output);
        let mut len = self.tree.room_from(position).min(len as usize);

        let mut fingerprints = [0; MAX_RUN_BLOCKS];
        let previous = self.tree.fingerprints(last).last().copied().unwrap_or(0);
        history::fingerprint(previous, keys, tokens, block_size as usize, &mut fingerprints[..len]);

        let mut num_uses = 1;
        if usage.known_blocks == position
            && let Some((reuse_stats, count)) = self.history.recall(
                position,
                &fingerprints[..len],
                usage::forget(&mut *self.policy),
            )
        {
            (len, num_uses) = (count, reuse_stats.num_uses.saturating_add(1));
            usage.known_blocks += count as u32;
            usage.recomputed_blocks += count as u32;
            if let Some(mark) = reuse_stats.pending_mark {
                usage.previous = Some(mark);
                self.policy.reused(mark, count, self.now);
            }
        }

        let run = &self.tree[last];
        let is_private = run.holds == 1 && run.num_children == 0 && run.eviction.tick == 0;
        let continues = is_private
            && run.eviction.num_uses == num_uses
            && keys.is_none()
            && position != prompt_blocks
            && self.tree.offset(position) != 0
            && self.tree.is_followed_by(last, tokens);
        let mut node = last;
        if !continues {
            self.tree[last].eviction.is_branch_point |= self.tree[last].num_children > 0;
            node = self.tree.start_run(last, keys.cloned(), EvictionState::new(num_uses));
            // The caller's hold on `last` becomes the new run's.
            self.tree[node].holds = 1;
        }
        let tokens = &tokens[..len * block_size as usize + self.shape.draft_depth as usize];
        self.tree.append(node, tokens, &fingerprints[..len]);
        self.events.stored(&self.tree, node, position, tokens, keys);
        node
    }

    /// Lists the caller's window block or checkpoint in a run that lacks one there.
    pub(crate) fn fill(
        &mut self,
        node: NodeId,
        group: usize,
        position: u32,
        block: BlockId,
        hit_chance: HitChance,
    ) {
        self.tree.set_block(node, group, position, block);
        self.blocks.enter_index(block, Backlink { node, group: group as u8, position, hit_chance });
        self.events.filled(&self.tree, node, group, position);
        self.save_queues.listed(node, &[block]);
    }

    /// Lists the caller's full-attention block in place of an equal one, and frees that, unless
    /// someone else may be reading it. Otherwise the caller's hold on the run would keep both, and a
    /// sequence that computes a cached prompt again would need twice its size.
    pub(crate) fn replace(
        &mut self,
        node: NodeId,
        group: usize,
        position: u32,
        block: BlockId,
    ) -> bool {
        let listed = self.tree.block_at(node, group, position);
        if self.tree[node].holds > 1 || self.blocks.is_shared(listed) {
            return false;
        }
        self.tree.set_block(node, group, position, block);
        if self.save_queues.is_on() {
            *self.save_queues.unsaved(block) = std::mem::take(self.save_queues.unsaved(listed));
        }
        self.blocks.release(listed);
        true
    }

    /// Gives the index the caller's `block`, which holds a group's state after `end` blocks of the
    /// path to `node`.
    pub(crate) fn add_checkpoint(
        &mut self,
        node: NodeId,
        group: usize,
        end: u32,
        block: BlockId,
        hit_chance: HitChance,
    ) {
        let node = self.tree.ancestor_reaching(node, end);
        let listed = self.tree.block_at(node, group, end - 1);
        if listed.is_null() {
            self.fill(node, group, end - 1, block, hit_chance);
        } else if hit_chance == HitChance::Likely {
            // An idle block changes lists only while it has another owner.
            self.blocks.share(listed);
            self.mark_likely(listed);
            self.blocks.release(listed);
        }
        self.blocks.release(block);
    }
}
