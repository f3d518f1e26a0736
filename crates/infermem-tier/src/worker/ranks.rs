//! A worker's ranks: the keys of their blocks, and which of them have the same bytes.

use std::ops::Range;
use std::sync::Arc;

use infermem_kv::transfer::BlockLayout;

use crate::plan::StoredPrompt;
use crate::{Block, Key, Result, TierConfig};

/// Within a worker, ranks are counted from its first.
pub(super) struct Ranks {
    pub(super) range: Range<usize>,
    /// Of the whole engine.
    pub(super) total: usize,
    pub(super) layout: Arc<dyn BlockLayout>,
    groups: Vec<Group>,
}

/// One layer group's blocks. A *part* is one rank's bytes of a block. Ranks that have the same
/// heads have the same part, which is stored once, under the key of the engine's first such rank.
struct Group {
    /// For each part that is stored, the first rank here that has it, and the rank in its key.
    parts: Vec<(usize, usize)>,
    /// For each rank, its place in `parts`.
    part_of: Vec<usize>,
    padding: Vec<Range<usize>>,
}

impl Ranks {
    pub(super) fn new(config: &TierConfig, range: Range<usize>) -> Self {
        let layout = Arc::clone(&config.layout);
        let group = |group| {
            let (mut parts, mut part_of) = (Vec::<(usize, usize)>::new(), Vec::new());
            for (own, rank) in range.clone().enumerate() {
                let first = layout.first_replica(group, rank);
                part_of.push(parts.iter().position(|part| part.1 == first).unwrap_or_else(|| {
                    parts.push((own, first));
                    parts.len() - 1
                }));
            }
            Group { parts, part_of, padding: layout.unwritten(group, layout.block_size()) }
        };
        let groups = (0..layout.groups().len()).map(group).collect();
        Self { range, total: config.num_ranks, layout, groups }
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    pub(super) fn num_groups(&self) -> usize {
        self.groups.len()
    }

    /// For each rank, the first here that has the same bytes in every group.
    pub(super) fn first_replicas(&self) -> Vec<usize> {
        let is_same =
            |a: usize, b: usize| self.groups.iter().all(|it| it.part_of[a] == it.part_of[b]);
        (0..self.len())
            .map(|rank| (0..rank).find(|&other| is_same(other, rank)).unwrap_or(rank))
            .collect()
    }

    /// The fewest parts that any group's block is stored in.
    pub(super) fn fewest_distinct(&self) -> usize {
        self.groups.iter().map(|group| group.parts.len()).min().unwrap_or(1)
    }

    fn group(&self, index: u32) -> &Group {
        &self.groups[index as usize % self.groups.len()]
    }

    /// The stored parts of the block with this index in a prefix: a rank that has each, and its key.
    pub(super) fn parts(
        &self,
        prompt: &StoredPrompt,
        index: u32,
    ) -> impl Iterator<Item = (usize, Key)> {
        let (position, group) =
            (index as usize / self.groups.len(), index as usize % self.groups.len());
        let digest = prompt.prefix.digests()[position];
        let key = move |first| prompt.namespace.key(digest.as_bytes(), group, first);
        self.groups[group].parts.iter().map(move |&(rank, first)| (rank, key(first)))
    }

    pub(super) fn num_parts(&self, index: u32) -> usize {
        self.group(index).parts.len()
    }

    /// For each rank, which of a block's [parts](Self::parts) has its bytes.
    pub(super) fn part_of(&self, index: u32) -> &[usize] {
        &self.group(index).part_of
    }

    /// Zeroes the bytes of a whole block that belong to no tensor, and may be another sequence's.
    pub(super) fn clear_padding(&self, index: u32, block: &Block) -> Result<()> {
        match &self.group(index).padding[..] {
            [] => Ok(()),
            padding => block.write(|bytes| padding.iter().for_each(|it| bytes[it.clone()].fill(0))),
        }
    }
}
