//! Sorting a model's layers into groups of about equal bytes, so that one pool of blocks serves all.
//!
//! A *part* of the model is what one layer keeps for one span: a [`LayerSpan`]. A group is some
//! consecutive parts with the same span, and any block may serve any group, so a block is as large
//! as the largest group. Whatever a smaller group leaves of its block is wasted:
//!
//! ```text
//! full:       | K 3 | V 3 | K 7 | V 7 |      one group, whose bytes follow the block size
//! recurrent:  | state 0 | state 1 |   |      three groups, whose bytes do not
//!             | state 2 | state 4 |   |
//!             | state 5 | state 6 |   |
//! ```
//!
//! Two numbers decide the waste: the tokens in a block, and the bytes that a group may take, which
//! is its *capacity*. Both are found by trying candidates against one cost.

use crate::{
    Array, KvLayout, LayerSpec, Span,
    array::{Piece, VECTOR_BYTES},
    kv,
    span::Lengths,
};

/// The sequence whose memory the choices are made for.
const TYPICAL: Lengths = Lengths { context_tokens: 32_768, encoder_tokens: 4096 };
/// Each group is one more table to write in each step. That counts as this share of wasted memory.
const COST_OF_A_GROUP: f64 = 0.002;

/// What one layer keeps for one span, in one block.
pub(crate) struct LayerSpan<'a> {
    pub(crate) layer: usize,
    /// Its position among that layer's spans.
    pub(crate) index: usize,
    pub(crate) pieces: Vec<Piece<'a>>,
}

/// All the parts with one span, in the order of their layers.
pub(crate) struct SpanClass<'a> {
    pub(crate) span: Span,
    pub(crate) parts: Vec<LayerSpan<'a>>,
    /// Where each part would start, and the last one end, if all were in one group.
    pub(crate) offsets: Vec<usize>,
}

impl SpanClass<'_> {
    /// The bytes of one block's worth of tokens, with no padding.
    pub(crate) fn len_bytes(&self) -> usize {
        self.parts.iter().flat_map(|part| &part.pieces).map(Piece::len_bytes).sum()
    }

    /// Fills one group after another, and gives the range of parts in each.
    pub(crate) fn groups(&self, capacity: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
        let from = move |start: usize| {
            let end =
                self.offsets.partition_point(|&end| end <= self.offsets[start] + capacity) - 1;
            (start < end).then_some(start..end)
        };
        std::iter::successors(from(0), move |last| from(last.end))
    }
}

/// A valid model's parts at one block size, sorted by span and ready to be cut into groups.
pub(crate) struct Grouping<'a> {
    pub(crate) classes: Vec<SpanClass<'a>>,
    /// If a `KvLayout::new` model has recurrent layers, it pads every layer to a page of this size.
    pub(crate) page_bytes: Option<usize>,
    block_size: usize,
    is_short_form: bool,
}

impl<'a> Grouping<'a> {
    pub(crate) fn new(layout: &KvLayout, specs: &'a [LayerSpec], block_size: usize) -> Self {
        let mut classes: Vec<SpanClass<'_>> = Vec::new();
        for (layer, spec) in specs.iter().enumerate() {
            for (index, (span, arrays)) in spec.spans().enumerate() {
                let pieces =
                    arrays.iter().flat_map(|array| array.pieces(layout.format(), block_size));
                let part = LayerSpan { layer, index, pieces: pieces.collect() };
                match classes.iter_mut().find(|class| class.span == span) {
                    Some(class) => class.parts.push(part),
                    None => {
                        classes.push(SpanClass { span, parts: vec![part], offsets: Vec::new() })
                    }
                }
            }
        }

        let is_short_form = layout.is_short_form();
        let is_paged = is_short_form && classes.iter().any(|class| class.span == Span::Recurrent);
        let page_bytes = is_paged.then(|| {
            let parts = classes.iter().flat_map(|class| &class.parts);
            let lens = parts.map(|part| part.pieces.iter().map(Piece::len_bytes).sum::<usize>());
            lens.max().unwrap_or(0).next_multiple_of(VECTOR_BYTES)
        });
        for class in &mut classes {
            let mut end = 0;
            class.offsets.push(end);
            for part in &class.parts {
                end += page_bytes.unwrap_or_else(|| part.pieces.iter().map(aligned_bytes).sum());
                class.offsets.push(end);
            }
        }
        Self { classes, page_bytes, block_size, is_short_form }
    }

    /// The bytes that a group may take. Every part fits in them.
    pub(crate) fn capacity(&self) -> usize {
        if self.is_short_form { self.capacity_by_count() } else { self.capacity_by_cost() }
    }

    fn capacity_by_cost(&self) -> usize {
        let lens = self.classes.iter().flat_map(|class| class.offsets.windows(2));
        let largest_part = lens.map(|ends| ends[1] - ends[0]).max().unwrap_or(0);
        // At the best capacity some group fills its block exactly. So for each class and each `n`,
        // try the size of its first group when the class is cut into `n` groups.
        let mut candidates = Vec::new();
        for SpanClass { offsets, parts, .. } in &self.classes {
            for n in 1..=parts.len().min(kv::MAX_GROUPS) {
                let share = offsets[parts.len()].div_ceil(n);
                let capacity = offsets[offsets.partition_point(|&end| end < share)];
                candidates.push(capacity.max(largest_part));
            }
        }
        candidates.sort_unstable();
        candidates.dedup();
        let ideal = self.ideal_bytes(TYPICAL);
        let costs = candidates.into_iter().map(|capacity| (self.cost(capacity, ideal), capacity));
        costs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(largest_part, |(_, capacity)| capacity)
    }

    /// The short form's rule, on which its stored blocks depend. Its parts are all of one size.
    fn capacity_by_count(&self) -> usize {
        let counts = || self.classes.iter().map(|class| (class.span, class.parts.len()));
        let num_layers: usize = counts().map(|(_, count)| count).sum();
        // Fewer, larger groups mean fewer tables, but a group that is short of layers wastes the
        // rest of each block. Allow a quarter of waste, and none in what grows with the sequence.
        let is_good = |&size: &usize| {
            let padded: usize = counts().map(|(_, count)| count.next_multiple_of(size)).sum();
            4 * padded <= 5 * num_layers
                && counts().all(|(span, count)| span != Span::Full || count.is_multiple_of(size))
        };
        let largest = counts().map(|(_, count)| count).max().unwrap_or(1);
        (1..=largest).rev().find(is_good).unwrap_or(1) * self.classes[0].offsets[1]
    }

    /// The typical sequence's bytes in the pool as a multiple of its `ideal` bytes, plus the cost of
    /// the groups. It is infinite if the manager cannot have so many.
    fn cost(&self, capacity: usize, ideal: f64) -> f64 {
        let (mut num_groups, mut num_blocks) = (0, 0.0);
        for class in &self.classes {
            let count = class.groups(capacity).take(kv::MAX_GROUPS + 1).count();
            num_groups += count;
            num_blocks += count as f64 * self.typical_blocks(class.span);
        }
        if num_groups > kv::MAX_GROUPS {
            return f64::INFINITY;
        }
        num_blocks * capacity as f64 / ideal + COST_OF_A_GROUP * num_groups as f64
    }

    /// The blocks that the typical sequence may touch. This is a smooth function, so that a block
    /// size gains nothing by happening to divide the typical length.
    fn typical_blocks(&self, span: Span) -> f64 {
        let spare_tokens = if span == Span::Recurrent { 0 } else { self.block_size - 1 };
        (span.peak_tokens(TYPICAL, self.block_size) + spare_tokens) as f64 / self.block_size as f64
    }

    fn ideal_bytes(&self, lengths: Lengths) -> f64 {
        let bytes = |class: &SpanClass<'_>| {
            class.len_bytes() as f64 * class.span.peak_tokens(lengths, self.block_size) as f64
        };
        self.classes.iter().map(bytes).sum::<f64>() / self.block_size as f64
    }
}

/// The room that a tensor takes in its group, so that the next one is aligned.
pub(crate) fn aligned_bytes(piece: &Piece<'_>) -> usize {
    piece.len_bytes().next_multiple_of(VECTOR_BYTES)
}

/// The multiple of `multiple` and of every entry's tokens that costs least, or the smallest of equals.
pub(crate) fn choose_block_size(layout: &KvLayout, multiple: usize) -> usize {
    let specs = layout.specs();
    let mut step = multiple;
    for tokens in specs.iter().flat_map(LayerSpec::arrays).map(Array::tokens_per_entry) {
        let mut multiples = (step..=kv::MAX_BLOCK_SIZE).step_by(step);
        // If no block size suits every entry, validation says so.
        let Some(common) = multiples.find(|size| size.is_multiple_of(tokens)) else { return step };
        step = common;
    }

    let (mut best, mut least_cost, mut block_size) = (step, f64::INFINITY, step);
    while block_size <= kv::MAX_BLOCK_SIZE {
        let parts = Grouping::new(layout, &specs, block_size);
        let ideal = parts.ideal_bytes(TYPICAL);
        let cost = parts.cost(parts.capacity(), ideal);
        if cost < least_cost {
            (best, least_cost) = (block_size, cost);
        }
        // Partly filled blocks alone cost this much, and more at each larger size.
        let unpadded =
            |class: &SpanClass<'_>| class.len_bytes() as f64 * parts.typical_blocks(class.span);
        let floor = parts.classes.iter().map(unpadded).sum::<f64>() / ideal;
        if floor + COST_OF_A_GROUP * parts.classes.len() as f64 >= least_cost {
            break;
        }
        // Steps of under 1% would lengthen the search and gain next to nothing.
        block_size += step.max(block_size / 128 / step * step);
    }
    best
}
