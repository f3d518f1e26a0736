//! Building the blocks of one number of shards from those of another.

use std::ops::Range;

use crate::{
    BlockPart, LayoutError, ShardPiece, Sharding,
    sharding::{Spread, Tensor},
};

fn start_of(tensor: &Tensor, shard: usize) -> BlockPart {
    BlockPart { shard, group: tensor.place.group, offset_bytes: tensor.place.offset_bytes }
}

fn after(part: BlockPart, len_bytes: usize) -> BlockPart {
    BlockPart { offset_bytes: part.offset_bytes + len_bytes, ..part }
}

impl Sharding {
    /// The copies that build this sharding's blocks at one position of a sequence from the blocks of
    /// `source`, another sharding of the same layout, with every head in its place.
    ///
    /// They cover each tensor's bytes once and no padding, are merged where both sides are contiguous,
    /// and are sorted by [`to`](ShardPiece::to). The two groups of a copy have the same span. Bytes that
    /// several shards of the source hold come from the nearest, so equal numbers of shards copy shard
    /// to shard, and never fail.
    ///
    /// # Errors
    ///
    /// [`OtherLayout`](LayoutError::OtherLayout), or [`CannotReshard`](LayoutError::CannotReshard) if
    /// an array does not say which of its bytes belong to which head.
    pub fn pieces_from(&self, source: &Sharding) -> Result<Vec<ShardPiece>, LayoutError> {
        let mut fields = self.whole.describe(1).into_iter().zip(source.whole.describe(1));
        if let Some(((field, _), _)) = fields.find(|(ours, theirs)| ours != theirs) {
            return Err(LayoutError::OtherLayout { field });
        }
        let counts = ShardCounts { from_shards: source.num_shards, to_shards: self.num_shards };
        self.tensors.iter().try_for_each(|tensor| counts.check(tensor))?;

        let mut pieces = Vec::new();
        for shard in 0..self.num_shards {
            for &index in self.members.iter().flatten() {
                counts.copy(&source.tensors[index], &self.tensors[index], shard, &mut pieces);
            }
        }
        Ok(pieces)
    }
}

/// The numbers of shards before and after.
#[derive(Clone, Copy)]
struct ShardCounts {
    from_shards: usize,
    to_shards: usize,
}

impl ShardCounts {
    fn check(self, tensor: &Tensor) -> Result<(), LayoutError> {
        let Self { from_shards, to_shards } = self;
        let reason = match tensor.spread {
            _ if from_shards == to_shards => return Ok(()),
            Spread::Opaque { reason } => reason,
            // A scale is made from its own shard's K and V. Where shards with different KV heads repeat
            // one head of the scale, each may have another value, and no new shard may need two of them.
            Spread::Heads { num_heads, num_kv_heads: Some(num_kv_heads), .. }
                if from_shards.min(num_kv_heads) > num_heads
                    && !to_shards.is_multiple_of(from_shards.min(num_kv_heads)) =>
            {
                "it has fewer heads than K and V, so each shard may have its own value; \
                 give it as many, or make it `replicated()`"
            }
            Spread::Replicated | Spread::Heads { .. } => return Ok(()),
        };
        let (layer, name) = (tensor.layer, tensor.place.name.clone());
        Err(LayoutError::CannotReshard { layer, name, from_shards, to_shards, reason })
    }

    /// Adds the copies that build `target` on `shard` from `source`, the same tensor before the change.
    fn copy(self, source: &Tensor, target: &Tensor, shard: usize, pieces: &mut Vec<ShardPiece>) {
        // Any other tensor is copied whole, as if it were one head that every shard has.
        let (axis, num_heads) = match target.spread {
            Spread::Heads { axis, num_heads, .. } => (axis, num_heads),
            Spread::Replicated | Spread::Opaque { .. } => (0, 1),
        };
        let wanted = overlap(shard, self.to_shards, num_heads);
        let ((num_rows, to_row_bytes), (_, from_row_bytes)) =
            (target.rows(axis), source.rows(axis));
        let head_bytes = to_row_bytes / wanted.len();
        let nearest = shard * self.from_shards / self.to_shards;

        for row in 0..num_rows {
            let mut head = wanted.start;
            while head < wanted.end {
                let holders = overlap(head, num_heads, self.from_shards);
                let holder = nearest.clamp(holders.start, holders.end - 1);
                let held = overlap(holder, self.from_shards, num_heads);
                let end = held.end.min(wanted.end);
                let from = after(
                    start_of(source, holder),
                    row * from_row_bytes + (head - held.start) * head_bytes,
                );
                let to = after(
                    start_of(target, shard),
                    row * to_row_bytes + (head - wanted.start) * head_bytes,
                );
                push(pieces, ShardPiece { from, to, len_bytes: (end - head) * head_bytes });
                head = end;
            }
        }
    }
}

/// Cuts a line into `count` equal parts, and again into `other_count`, and gives those of the second
/// kind that part `index` of the first overlaps: a shard's heads, or a head's shards. One of the counts
/// divides the other.
fn overlap(index: usize, count: usize, other_count: usize) -> Range<usize> {
    let start = index * other_count / count;
    start..start + other_count.div_ceil(count)
}

/// Adds a copy, as part of the last one if it continues that on both sides.
fn push(pieces: &mut Vec<ShardPiece>, piece: ShardPiece) {
    if let Some(last) = pieces.last_mut()
        && after(last.from, last.len_bytes) == piece.from
        && after(last.to, last.len_bytes) == piece.to
    {
        last.len_bytes += piece.len_bytes;
    } else {
        pieces.push(piece);
    }
}
