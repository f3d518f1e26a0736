//! The shape of a pool: its size, its block size and its layer groups.

use smallvec::SmallVec;

use crate::{ConfigError, Group, KvError, group::TableKind, prompt::Keys};

/// The most blocks that a pool may have.
pub const MAX_BLOCKS: usize = 1 << 26;
/// The most tokens that a block may hold.
pub const MAX_BLOCK_SIZE: usize = 1 << 16;
/// The most layer groups that a model may have.
pub const MAX_GROUPS: usize = 64;
/// The most tokens that a sequence may hold: kernels take lengths as `i32`.
pub const MAX_SEQUENCE_TOKENS: usize = i32::MAX as usize;
/// The greatest [draft depth](crate::KvManagerBuilder::draft_depth).
const MAX_DRAFT_DEPTH: u32 = 64;

#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) num_blocks: u32,
    pub(crate) block_size: u32,
    /// How many tokens after a block its contents depend on.
    pub(crate) draft_depth: u32,
    pub(crate) groups: Vec<Group>,
    pub(crate) num_full: usize,
    pub(crate) num_recurrent: usize,
    pub(crate) num_cross: usize,
}

impl Shape {
    pub(crate) fn new(
        num_blocks: usize,
        block_size: usize,
        draft_depth: usize,
        groups: Vec<Group>,
    ) -> Result<Self, ConfigError> {
        let num_blocks = ConfigError::check("num_blocks", num_blocks, 1, MAX_BLOCKS as u32)?;
        let block_size = ConfigError::check("block_size", block_size, 1, MAX_BLOCK_SIZE as u32)?;
        let draft_depth = ConfigError::check("draft_depth", draft_depth, 0, MAX_DRAFT_DEPTH)?;
        ConfigError::check("the number of groups", groups.len(), 1, MAX_GROUPS as u32)?;
        groups.iter().try_for_each(|group| group.check(block_size as usize))?;
        let [num_full, num_recurrent, num_cross] =
            [TableKind::Prefix, TableKind::Recurrent, TableKind::Encoder].map(|table_kind| {
                groups.iter().filter(|group| group.table_kind() == table_kind).count()
            });
        Ok(Self { num_blocks, block_size, draft_depth, groups, num_full, num_recurrent, num_cross })
    }

    /// Whether some group keeps anything but the whole sequence.
    #[inline]
    pub(crate) fn is_hybrid(&self) -> bool {
        self.num_full < self.groups.len()
    }

    /// The groups with this kind of table, with their indices.
    pub(crate) fn groups_of_kind(
        &self,
        table_kind: TableKind,
    ) -> impl Iterator<Item = (usize, Group)> {
        self.groups
            .iter()
            .copied()
            .enumerate()
            .filter(move |(_, group)| group.table_kind() == table_kind)
    }

    /// The groups of which the tree may lack some blocks, with their indices.
    pub(crate) fn sparse_groups(&self) -> impl Iterator<Item = (usize, Group)> {
        self.groups.iter().copied().enumerate().filter(|(_, group)| group.table_kind().is_sparse())
    }

    /// The whole blocks of `num_tokens` whose contents no later token can change.
    #[inline]
    pub(crate) fn final_blocks(&self, num_tokens: u32) -> u32 {
        num_tokens.saturating_sub(self.draft_depth) / self.block_size
    }

    /// How many of a prompt's tokens a lookup may compare. The last token is always computed, but a
    /// draft layer's blocks may depend on it.
    #[inline]
    pub(crate) fn comparable(&self, prompt_tokens: usize) -> usize {
        prompt_tokens.saturating_sub(usize::from(self.draft_depth == 0))
    }

    /// The first positions of `group`, which it never gives back.
    #[inline]
    pub(crate) fn sink_blocks(&self, group: Group) -> u32 {
        group.sink_tokens().div_ceil(self.block_size)
    }

    /// The first position, sinks aside, that `group` needs to continue after `end` whole blocks.
    #[inline]
    pub(crate) fn first_needed(&self, group: Group, end: u32) -> u32 {
        match group.table_kind() {
            TableKind::Prefix => 0,
            // A draft layer may have to write the last positions again.
            TableKind::Window => {
                group.first_read((end * self.block_size).saturating_sub(self.draft_depth))
                    / self.block_size
            }
            TableKind::Recurrent => end.saturating_sub(1),
            TableKind::Encoder => end,
        }
    }

    /// The most blocks that a window holds from before the block in which a step starts.
    pub(crate) fn most_behind(&self, group: Group) -> u32 {
        let reach = match self.draft_depth {
            0 => group.reach(self.block_size),
            depth => group.reach(1) + depth + depth.next_multiple_of(self.block_size),
        };
        self.sink_blocks(group).saturating_add(reach.div_ceil(self.block_size))
    }

    /// The blocks of each cross-attention group, for a sequence with these keys.
    #[inline]
    pub(crate) fn encoder_blocks(&self, keys: &Keys) -> u32 {
        keys.encoder_tokens().div_ceil(self.block_size)
    }

    /// The position and group of each block of its own tokens that a sequence needs to go on after
    /// `num_tokens`, in rising order. A recurrent state counts as the last position's.
    pub(crate) fn places(&self, num_tokens: u32) -> impl Iterator<Item = (u32, usize)> {
        self.places_from(0, num_tokens)
    }

    /// Those of the [`places`](Self::places) from the position `from` on.
    pub(crate) fn places_from(
        &self,
        from: u32,
        num_tokens: u32,
    ) -> impl Iterator<Item = (u32, usize)> {
        let (whole, end) = (num_tokens / self.block_size, num_tokens.div_ceil(self.block_size));
        // For each group, the positions between its sinks and what else it needs.
        let gaps = SmallVec::<[_; 8]>::from_iter(self.groups.iter().map(|&group| {
            let reached = if group.table_kind().is_by_position() { whole } else { end };
            self.sink_blocks(group)..self.first_needed(group, reached)
        }));
        let start = gaps.iter().map(|gap| gap.end).min().unwrap_or(0);
        let sinks = gaps.iter().map(|gap| gap.start).max().unwrap_or(0);
        let positions = (from..sinks.min(start)).chain(start.max(from)..end);
        let all = positions.flat_map(|at| (0..self.groups.len()).map(move |group| (at, group)));
        all.filter(move |&(at, group)| !gaps[group].contains(&at))
    }

    /// The most blocks, up to `end`, that a sequence with these keys can continue from, given that
    /// it can from `start`, and that `has` tells which later positions of which groups are to be had.
    pub(crate) fn longest_served(
        &self,
        start: u32,
        mut end: u32,
        keys: &Keys,
        has: impl Fn(u32, usize) -> bool,
    ) -> u32 {
        loop {
            let before = end;
            end = keys.outside_spans(end, self.block_size).max(start);
            for (index, &group) in self.groups.iter().enumerate() {
                let mut sinks = start..self.sink_blocks(group).min(end);
                end = sinks.find(|&position| !has(position, index)).unwrap_or(end);
                let mut position = end;
                while position > start.max(self.first_needed(group, end)) {
                    position -= 1;
                    if !has(position, index) {
                        end = position;
                    }
                }
            }
            if end == before {
                return end;
            }
        }
    }

    /// The blocks that a sequence holds at once while it computes the positions `start..end`.
    pub(crate) fn footprint(&self, start: u32, end: u32, keys: &Keys) -> usize {
        let of_group = |&group: &Group| match group.table_kind() {
            TableKind::Prefix => end,
            TableKind::Window => {
                // A window moves with the indexed blocks, which a draft depth holds back.
                let indexed = self.final_blocks(start * self.block_size);
                end - self.first_needed(group, indexed).saturating_sub(self.sink_blocks(group))
            }
            TableKind::Recurrent => 1,
            TableKind::Encoder => self.encoder_blocks(keys),
        };
        self.groups.iter().map(|group| of_group(group) as usize).sum()
    }

    /// The least that a sequence must hold at once on its way to `end` blocks, unless the pool is
    /// smaller.
    pub(crate) fn check_fits(&self, end: u32, keys: &Keys) -> Result<usize, KvError> {
        // Chunked attention holds the most just before a chunk ends.
        let period = self.groups.iter().filter_map(|group| group.restart_tokens()).max();
        let first = end.saturating_sub(period.map_or(1, |tokens| tokens / self.block_size + 2));
        let needed_blocks = (first..end).map(|at| self.footprint(at, at + 1, keys)).max();
        let (needed_blocks, num_blocks) = (needed_blocks.unwrap_or(0), self.num_blocks as usize);
        if needed_blocks > num_blocks {
            return Err(KvError::NeverFits { needed_blocks, num_blocks });
        }
        Ok(needed_blocks)
    }
}
