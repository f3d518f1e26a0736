//! What each byte of a shard's block stands for.
//!
//! Whatever its format, a tensor is some *rows* that each count along one of its dimensions: K in
//! `[head, token, dim]` is a row of tokens for each head, and also one row of heads. So the slots of
//! later tokens are the end of each row of tokens, and a run of heads is a run in each row of heads.

use std::ops::Range;

use crate::{Array, KvFormat, KvLayout, LayoutError, Placement, Span, TensorPlace};

/// A layout over a number of shards: which bytes of a block are written, which shards hold the same
/// bytes, and how blocks are built from those of another number of shards.
///
/// ```
/// use infermem_dtype::DType;
/// use infermem_model::KvLayout;
///
/// let layout = KvLayout::new(1, 2, 64, DType::BF16).with_block_size(16);
/// let (two, four) = (layout.sharding(2)?, layout.sharding(4)?);
/// assert_eq!(four.unwritten(0, 10), [1280..2048, 3328..4096]);
/// assert_eq!([0, 1, 2, 3].map(|shard| four.first_replica(0, shard)), [0, 0, 2, 2]);
///
/// let pieces = two.pieces_from(&four)?;
/// assert_eq!((pieces[1].from.shard, pieces[1].to.shard, pieces[1].len_bytes), (2, 1, 4096));
/// # Ok::<(), infermem_model::LayoutError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sharding {
    /// The layout before it was sharded.
    pub(crate) whole: KvLayout,
    pub(crate) num_shards: usize,
    placement: Placement,
    /// Each tensor once, in an order that is the same for any number of shards.
    pub(crate) tensors: Vec<Tensor>,
    /// For each group, the indices of its tensors in the order of their offsets.
    pub(crate) members: Vec<Vec<usize>>,
}

/// One block of one of a shard's tensors.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub(crate) layer: usize,
    pub(crate) place: TensorPlace,
    /// The dimension that counts entries, unless there is one entry a block.
    token_axis: Option<usize>,
    tokens_per_entry: usize,
    pub(crate) spread: Spread,
}

/// How a tensor is spread over the shards.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Spread {
    /// Every shard has all of it.
    Replicated,
    /// The shards divide or repeat its heads.
    Heads {
        /// The dimension that counts heads.
        axis: usize,
        /// Its heads in the whole model.
        num_heads: usize,
        /// For a side array, the most heads that any K and V beside it have in the whole model.
        num_kv_heads: Option<usize>,
    },
    /// Each shard has bytes of its own, of which no more is known.
    Opaque { reason: &'static str },
}

impl Tensor {
    /// The number of rows that count along the dimension `axis`, and the bytes in each.
    pub(crate) fn rows(&self, axis: usize) -> (usize, usize) {
        let num_rows: usize = self.place.shape[..axis].iter().product();
        (num_rows, self.place.len_bytes() / num_rows)
    }

    /// The bytes of the block that hold its first `num_tokens` tokens, in order.
    fn written(&self, num_tokens: usize) -> impl Iterator<Item = Range<usize>> {
        let TensorPlace { ref shape, offset_bytes, .. } = self.place;
        let num_entries = num_tokens.div_ceil(self.tokens_per_entry);
        let (num_rows, row_bytes, len_bytes) = match self.token_axis {
            Some(axis) if num_entries < shape[axis] => {
                let (num_rows, row_bytes) = self.rows(axis);
                (num_rows, row_bytes, row_bytes / shape[axis] * num_entries)
            }
            _ => (1, 0, self.place.len_bytes()),
        };
        let starts = (0..num_rows).map(move |row| offset_bytes + row * row_bytes);
        starts.map(move |start| start..start + len_bytes).filter(|range| !range.is_empty())
    }
}

impl KvLayout {
    /// The bytes of this layout's blocks on `num_shards` tensor-parallel devices.
    pub fn sharding(&self, num_shards: usize) -> Result<Sharding, LayoutError> {
        let placement = self.shard(num_shards)?.placement()?;
        let mut tensors = Vec::new();
        for (layer, spec) in self.specs().iter().enumerate() {
            let num_shared = spec.source().map_or(0, |source| placement.tensors(source).len());
            let mut places = placement.tensors(layer)[num_shared..].iter().cloned();
            for (span, arrays) in spec.spans() {
                for array in arrays {
                    let pieces = array.pieces(self.format(), self.block_size());
                    tensors.extend(pieces.iter().zip(&mut places).map(|(piece, place)| Tensor {
                        layer,
                        place,
                        token_axis: piece.token_axis,
                        tokens_per_entry: array.tokens_per_entry(),
                        spread: self.spread(span, array, arrays, piece.head_axis),
                    }));
                }
            }
        }

        let mut members = vec![Vec::new(); placement.groups().len()];
        for (index, tensor) in tensors.iter().enumerate() {
            members[tensor.place.group].push(index);
        }
        for indices in &mut members {
            indices.sort_by_key(|&index| tensors[index].place.offset_bytes);
        }
        Ok(Sharding { whole: self.clone(), num_shards, placement, tensors, members })
    }

    /// How [`shard`](Self::shard) spreads `array`, one of the `arrays` that a layer keeps for `span`.
    fn spread(&self, span: Span, array: &Array, arrays: &[Array], axis: usize) -> Spread {
        if self.is_short_form() && span == Span::Recurrent {
            let reason = "`Layer::Recurrent` does not say where its heads lie; use a `LayerSpec`";
            return Spread::Opaque { reason };
        }
        // The short form divides its heads even where the format joins them into one latent.
        if self.is_short_form() && self.format() == KvFormat::Mla {
            return Spread::Heads { axis, num_heads: self.num_kv_heads(), num_kv_heads: None };
        }
        if array.is_replicated() {
            return Spread::Replicated;
        }
        let Some(num_heads) = array.first_dim() else {
            let reason = "it has no dimension for heads, and is not `replicated()`";
            return Spread::Opaque { reason };
        };
        let divided_kv = arrays.iter().filter(|other| other.is_kv() && !other.is_replicated());
        let num_kv_heads = divided_kv.filter_map(Array::first_dim).max().filter(|_| !array.is_kv());
        Spread::Heads { axis, num_heads, num_kv_heads }
    }
}

impl Sharding {
    /// Where one shard's tensors lie. It is the same on every shard.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The bytes of a shard's block of `group` that a sequence has not written when the block holds
    /// `num_tokens` tokens: padding, and the slots of later tokens. They may be another sequence's.
    ///
    /// The ranges are sorted, and no two touch. States and other [per-block](Array::per_block) arrays
    /// count as written, and so does an entry for several tokens from its first token on. More tokens
    /// than a block holds count as a whole block, and a group that does not exist has written nothing.
    pub fn unwritten(&self, group: usize, num_tokens: usize) -> Vec<Range<usize>> {
        let written = self.tensors_of(group).flat_map(|tensor| tensor.written(num_tokens));
        let block_bytes = self.placement.bytes_per_block();
        let (mut gaps, mut end) = (Vec::new(), 0);
        for range in written.chain(std::iter::once(block_bytes..block_bytes)) {
            if end < range.start {
                gaps.push(end..range.start);
            }
            end = range.end;
        }
        gaps
    }

    /// How many shards are left if those that [repeat](Self::first_replica) another in every group
    /// are not counted.
    pub fn num_distinct_shards(&self) -> usize {
        let groups = 0..self.placement().groups().len();
        let replicas =
            |shard| Vec::from_iter(groups.clone().map(|group| self.first_replica(group, shard)));
        std::collections::HashSet::<_>::from_iter((0..self.num_shards).map(replicas)).len()
    }

    /// The lowest shard whose block of `group` is written with the same bytes as that of `shard`,
    /// since the two hold the same heads of every tensor. For a group or a shard that does not exist,
    /// it is `shard`.
    pub fn first_replica(&self, group: usize, shard: usize) -> usize {
        if shard >= self.num_shards {
            return shard;
        }
        let first = |tensor: &Tensor| match tensor.spread {
            Spread::Replicated => 0,
            Spread::Heads { num_heads, .. } => shard - shard % self.num_shards.div_ceil(num_heads),
            Spread::Opaque { .. } => shard,
        };
        self.tensors_of(group).map(first).max().unwrap_or(shard)
    }

    fn tensors_of(&self, group: usize) -> impl Iterator<Item = &Tensor> {
        self.members.get(group).into_iter().flatten().map(|&index| &self.tensors[index])
    }
}
