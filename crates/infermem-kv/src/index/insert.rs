//! Adding committed blocks to the index.

use super::{Index, Location, MAX_RUN_BLOCKS, NodeId, Standing, Visit, history, usage};
use crate::{
    BlockId,
    blocks::{Home, Worth},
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
        visit: &mut Visit,
    ) -> Inserted {
        let Some((child, end)) = self.tree.follow(last, tokens, keys) else {
            return Inserted { node: self.append(last, tokens, keys, visit), is_new: true };
        };
        let node = self.split_at(child, end);
        let is_new = self.tree[node].location == Location::Host;
        if is_new {
            self.revive(node);
        }
        self.hold(node);
        self.recall(node);
        self.tree[last].holds -= 1;
        if visit.known_blocks == self.tree[node].start {
            visit.known_blocks = end;
            visit.previous = self.tree[node].standing.legacy().awaited.or(visit.previous);
        }
        self.reuse(node);
        Inserted { node, is_new }
    }

    #[inline]
    fn append(&mut self, last: NodeId, tokens: &[u32], keys: &Keys, visit: &mut Visit) -> NodeId {
        let block_size = self.shape.block_size;
        let position = self.tree[last].end;
        let (keys, blocks_to_next_keys) = keys.at(position);
        // The output starts a run of its own, since it is often worth less than the prompt.
        let prompt_blocks = visit.prompt_tokens / block_size;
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
        if visit.known_blocks == position
            && let Some((legacy, count)) = self.history.recall(
                position,
                &fingerprints[..len],
                usage::forget(&mut *self.policy),
            )
        {
            (len, num_uses) = (count, legacy.num_uses.saturating_add(1));
            visit.known_blocks += count as u32;
            visit.recalled_blocks += count as u32;
            if let Some(mark) = legacy.awaited {
                visit.previous = Some(mark);
                self.policy.reused(mark, count, self.now);
            }
        }

        let run = &self.tree[last];
        let is_private = run.holds == 1 && run.num_children == 0 && run.standing.tick == 0;
        let continues = is_private
            && run.standing.num_uses == num_uses
            && keys.is_none()
            && position != prompt_blocks
            && self.tree.offset(position) != 0
            && self.tree.is_followed_by(last, tokens);
        let mut node = last;
        if !continues {
            self.tree[last].standing.is_junction |= self.tree[last].num_children > 0;
            node = self.tree.start_run(last, keys.cloned(), Standing::new(num_uses));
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
        worth: Worth,
    ) {
        self.tree.set_block(node, group, position, block);
        self.blocks.enter_index(block, Home { node, group: group as u8, position, worth });
        self.events.filled(&self.tree, node, group, position);
        self.outbox.listed(node, &[block]);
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
        if self.outbox.is_on() {
            *self.outbox.unsaved(block) = std::mem::take(self.outbox.unsaved(listed));
        }
        self.blocks.release(listed);
        true
    }

    /// Takes over `block`, which holds a group's state after `end` blocks of the path to `node`.
    pub(crate) fn add_checkpoint(
        &mut self,
        node: NodeId,
        group: usize,
        end: u32,
        block: BlockId,
        worth: Worth,
    ) {
        let node = self.tree.ancestor_reaching(node, end);
        let listed = self.tree.block_at(node, group, end - 1);
        if listed.is_null() {
            self.fill(node, group, end - 1, block, worth);
        } else if worth == Worth::Kept {
            // An idle block changes lists only while it has another owner.
            self.blocks.share(listed);
            self.keep(listed);
            self.blocks.release(listed);
        }
        self.blocks.release(block);
    }
}
