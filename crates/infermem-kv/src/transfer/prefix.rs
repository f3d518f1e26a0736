//! Tokens on their way to whoever computes their digests.

use std::{fmt, sync::OnceLock};

use super::{Digest, digest::encode_keys};
use crate::{
    index::{Index, NodeId},
    prompt::Keys,
    shape::Shape,
};

/// Consecutive whole blocks of one sequence, with all that their [`Digest`]s depend on.
///
/// Making one only copies tokens. The hashing is in [`digests`](Self::digests), which any thread can
/// call, or with the feature `serde` any process. Its blocks are indexed by position and then by
/// layer group: block `i` is that of group `i % num_groups` for digest `i / num_groups`.
#[derive(Clone)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Prefix {
    /// The digest of all before these blocks.
    parent: Digest,
    block_size: u32,
    draft_depth: u32,
    /// Those of the blocks, and then the draft depth's.
    pub(super) tokens: Vec<u32>,
    /// The blocks in which keys take effect, in order, each with the bytes that are hashed for them.
    keys: Vec<(u32, Vec<u8>)>,
    #[cfg_attr(feature = "serde", serde(skip))]
    digests: OnceLock<Vec<Digest>>,
}

impl Prefix {
    /// The first blocks of a prompt.
    pub(super) fn of_prompt(tokens: &[u32], keys: &Keys, shape: &Shape) -> Self {
        let keys = keys.by_position().map(|(position, keys)| (position, encode_keys(keys)));
        Self::new(Digest::ROOT, tokens.to_vec(), keys.collect(), shape)
    }

    /// The positions `start..end` of the path to `node`, after the prefix with the digest `parent`.
    /// There are none if the blocks are private to one sequence.
    pub(super) fn of_path(
        index: &Index,
        node: NodeId,
        (start, parent): (u32, Digest),
        end: u32,
    ) -> Option<Self> {
        let (tree, shape) = (&index.tree, &index.shape);
        let (block_size, depth) = (tree.block_size(), shape.draft_depth as usize);
        let path = tree.path(tree.ancestor_reaching(node, end));
        let runs = Vec::from_iter(path.take_while(|&id| tree[id].end > start));
        let mut tokens = Vec::with_capacity((end - start) as usize * block_size + depth);
        let mut keys = Vec::new();
        for &id in runs.iter().rev() {
            let run = &tree[id];
            if let Some(own) = run.keys.as_deref().filter(|_| run.start >= start) {
                if own.is_private() {
                    return None;
                }
                keys.push((run.start - start, encode_keys(own)));
            }
            let offset = |position: u32| (position - run.start) as usize * block_size;
            let last = if run.end < end { offset(run.end) } else { offset(end) + depth };
            tokens.extend_from_slice(&tree.keyed_tokens(id)[offset(start.max(run.start))..last]);
        }
        Some(Self::new(parent, tokens, keys, shape))
    }

    fn new(parent: Digest, tokens: Vec<u32>, keys: Vec<(u32, Vec<u8>)>, shape: &Shape) -> Self {
        let Shape { block_size, draft_depth, .. } = *shape;
        Self { parent, block_size, draft_depth, tokens, keys, digests: OnceLock::new() }
    }

    /// How many digests it has.
    pub fn num_positions(&self) -> usize {
        let num_tokens = self.tokens.len().saturating_sub(self.draft_depth as usize);
        num_tokens.checked_div(self.block_size as usize).unwrap_or(0)
    }

    /// The digest of the prefix that ends with each block. The first call computes them.
    pub fn digests(&self) -> &[Digest] {
        self.digests.get_or_init(|| {
            let (block_size, depth) = (self.block_size as usize, self.draft_depth as usize);
            let (mut digest, mut keys) = (self.parent, self.keys.iter().peekable());
            let next = |position: usize| {
                let own = keys.next_if(|(at, _)| *at as usize == position);
                let tokens = &self.tokens[position * block_size..][..block_size + depth];
                digest = digest.extend(tokens, own.map_or(&[], |(_, bytes)| bytes));
                digest
            };
            (0..self.num_positions()).map(next).collect()
        })
    }
}

/// It leaves out the tokens and the keys, which are a user's.
impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let num_positions = self.num_positions();
        f.debug_struct("Prefix").field("num_positions", &num_positions).finish_non_exhaustive()
    }
}
