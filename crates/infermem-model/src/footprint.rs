//! What a token and a sequence cost.

use crate::{
    Array, KvLayout, LayoutError, Span, error::check, grouping::Grouping, kv, span::Lengths,
};

/// What a [`KvLayout`] costs. For one device's share, ask its [shard](KvLayout::shard).
///
/// A token's bytes are summed over the layers, side arrays included, and rounded up. A sequence's
/// count each span at its peak, while the sequence grows to its length a token a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// A token's bytes that are kept for the whole sequence.
    pub full_bytes_per_token: usize,
    /// A token's bytes that are kept while it is in a window, with or without sinks.
    pub window_bytes_per_token: usize,
    /// A token's bytes that are kept until its chunk ends.
    pub chunked_bytes_per_token: usize,
    /// The bytes for each token of the encoder's output.
    pub cross_bytes_per_encoder_token: usize,
    /// The elements in all of a sequence's recurrent states.
    pub state_elements_per_sequence: usize,
    /// The bytes in those states.
    pub state_bytes_per_sequence: usize,
    /// The sequence's bytes that kernels read.
    pub ideal_bytes: usize,
    /// The bytes of the blocks that the manager holds for the sequence, padding included. The
    /// sequence can run in a pool of this size, since checkpoints take only blocks that are spare.
    pub pool_bytes: usize,
}

impl KvLayout {
    /// What a token costs, and a sequence of `context_tokens`. `encoder_tokens` is the length of its
    /// encoder's output, which matters only with [cross attention](Span::Cross).
    pub fn footprint(
        &self,
        context_tokens: usize,
        encoder_tokens: usize,
    ) -> Result<Footprint, LayoutError> {
        let bytes_per_block = self.bytes_per_block()?;
        check("the context", context_tokens, kv::MAX_SEQUENCE_TOKENS)?;
        check("the encoder's length", encoder_tokens.max(1), kv::MAX_SEQUENCE_TOKENS)?;
        let (specs, block_size) = (self.specs(), self.block_size());
        let parts = Grouping::new(self, &specs, block_size);
        let (lengths, capacity) = (Lengths { context_tokens, encoder_tokens }, parts.capacity());

        let (mut cost, mut ideal, mut num_blocks) = (Footprint::default(), 0, 0);
        // Draft layers hold a window back: by the blocks that are not final yet, and by the positions
        // that they write again. This is the most that it can come to.
        let depth = self.draft_depth();
        let lag_blocks = (depth + depth.next_multiple_of(block_size)).div_ceil(block_size);
        for class in &parts.classes {
            let (span, bytes) = (class.span, class.len_bytes());
            let per_token = bytes.div_ceil(block_size);
            match span {
                Span::Full => cost.full_bytes_per_token += per_token,
                Span::Window { .. } | Span::SinkWindow { .. } => {
                    cost.window_bytes_per_token += per_token
                }
                Span::Chunked { .. } => cost.chunked_bytes_per_token += per_token,
                Span::Cross => cost.cross_bytes_per_encoder_token += per_token,
                Span::Recurrent => cost.state_bytes_per_sequence += bytes,
            }
            ideal += bytes as u128 * span.peak_tokens(lengths, block_size) as u128;
            let mut held = span.peak_blocks(lengths, block_size);
            if !matches!(span, Span::Cross | Span::Recurrent) {
                held = (held + lag_blocks).min(context_tokens.div_ceil(block_size));
            }
            num_blocks += class.groups(capacity).count() * held;
        }
        let states =
            specs.iter().flat_map(|spec| spec.spans()).filter(|(span, _)| *span == Span::Recurrent);
        cost.state_elements_per_sequence =
            states.flat_map(|(_, arrays)| arrays).map(Array::num_elements).sum();
        cost.ideal_bytes = ideal.div_ceil(block_size as u128).try_into().unwrap_or(usize::MAX);
        cost.pool_bytes = num_blocks.saturating_mul(bytes_per_block);
        Ok(cost)
    }
}
