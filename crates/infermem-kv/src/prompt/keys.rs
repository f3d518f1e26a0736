//! A sequence's keys, each filed under the first block that it affects.

use std::{ops::Range, sync::Arc};

use super::{Adapter, Media};
use crate::{KvError, MAX_SEQUENCE_TOKENS, shape::Shape};

/// The keys that take effect in one block. They hold for every later block too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockKeys {
    adapter: Option<Adapter>,
    salt: Option<Arc<[u8]>>,
    media: Vec<Media>,
    /// If not 0, this makes the block and all after it unlike any other.
    nonce: u64,
}

impl BlockKeys {
    /// The adapter, in a sequence's first block.
    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref()
    }

    /// The salt, in a sequence's first block.
    pub fn salt(&self) -> Option<&[u8]> {
        self.salt.as_deref()
    }

    /// The media spans that start in this block, in order. With a
    /// [draft depth](crate::KvManagerBuilder::draft_depth), those that start that much later.
    pub fn media(&self) -> &[Media] {
        &self.media
    }

    /// Whether no other request can hit this block or any after it, as after a cut inside a media
    /// span. Such keys show nothing else.
    pub fn is_private(&self) -> bool {
        self.nonce != 0
    }
}

const NO_KEYS: BlockKeys = BlockKeys { adapter: None, salt: None, media: Vec::new(), nonce: 0 };

/// All that cross attention's blocks depend on. The decoder's tokens are not part of it.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct EncoderKey {
    adapter: Option<Adapter>,
    salt: Option<Arc<[u8]>>,
    /// The digest and the tokens of each input, in the order of their spans.
    inputs: Vec<(Arc<[u8]>, usize)>,
    num_tokens: u32,
}

/// A sequence's keys. Most sequences have none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Keys {
    /// By block position, in order.
    by_block: Vec<(u32, Arc<BlockKeys>)>,
    /// The spans that attend both ways, by their start.
    bidirectional: Vec<Range<u32>>,
    pub(crate) encoder: Option<Arc<EncoderKey>>,
    /// Whether some media came after admission, and so is not among the prompt's keys.
    pub(crate) has_late_media: bool,
}

impl Keys {
    /// The keys of the whole sequence. Each of `media` is still to be [added](Self::add).
    pub(super) fn new(
        adapter: Option<&Adapter>,
        salt: Option<&[u8]>,
        media: &[Media],
    ) -> Result<Self, KvError> {
        let (mut keys, adapter, salt) = (Self::default(), adapter.cloned(), salt.map(Arc::from));
        let mut encoded = Vec::from_iter(media.iter().filter(|media| media.encoder_tokens > 0));
        if !encoded.is_empty() {
            encoded.sort_by_key(|&media| media.rank());
            let num_tokens =
                encoded.iter().map(|media| media.encoder_tokens).fold(0, usize::saturating_add);
            if num_tokens > MAX_SEQUENCE_TOKENS {
                return Err(KvError::TooLong { num_tokens });
            }
            keys.encoder = Some(Arc::new(EncoderKey {
                adapter: adapter.clone(),
                salt: salt.clone(),
                inputs: encoded.iter().map(|it| (it.digest.clone(), it.encoder_tokens)).collect(),
                num_tokens: num_tokens as u32,
            }));
        }
        if adapter.is_some() || salt.is_some() {
            keys.by_block.push((0, Arc::new(BlockKeys { adapter, salt, ..NO_KEYS })));
        }
        Ok(keys)
    }

    /// Files a span that has been checked.
    pub(crate) fn add(&mut self, media: &Media, shape: &Shape) {
        let span = media.span.start as u32..media.span.end as u32;
        let position = shape.final_blocks(span.start);
        if media.is_bidirectional {
            let at = self.bidirectional.partition_point(|other| other.start <= span.start);
            self.bidirectional.insert(at, span);
        }
        let at =
            self.by_block.binary_search_by_key(&position, |(at, _)| *at).unwrap_or_else(|at| {
                self.by_block.insert(at, (position, Arc::new(NO_KEYS)));
                at
            });
        let keys = Arc::make_mut(&mut self.by_block[at].1);
        if !keys.is_private() {
            let at = keys.media.partition_point(|other| other.rank() <= media.rank());
            keys.media.insert(at, media.clone());
        }
    }

    pub(crate) fn is_private(&self) -> bool {
        self.iter().any(BlockKeys::is_private)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &BlockKeys> {
        self.by_block.iter().map(|(_, keys)| &**keys)
    }

    pub(crate) fn by_position(&self) -> impl Iterator<Item = (u32, &BlockKeys)> {
        self.by_block.iter().map(|(position, keys)| (*position, &**keys))
    }

    #[inline]
    pub(crate) fn encoder_tokens(&self) -> u32 {
        self.encoder.as_ref().map_or(0, |key| key.num_tokens)
    }

    /// Whether a media span ends after `num_tokens`, or may.
    pub(crate) fn has_media_after(&self, num_tokens: usize) -> bool {
        self.is_private()
            || self.iter().flat_map(BlockKeys::media).any(|media| media.span.end > num_tokens)
    }

    /// The end of a bidirectional span that a cut after `num_tokens` would split.
    pub(crate) fn end_of_span_around(&self, num_tokens: u32) -> Option<u32> {
        self.bidirectional.iter().find(|span| splits(span, num_tokens)).map(|span| span.end)
    }

    /// The most blocks, up to `end`, that split no bidirectional span.
    #[inline]
    pub(crate) fn outside_spans(&self, end: u32, block_size: u32) -> u32 {
        outside_spans(self.bidirectional.iter().rev().cloned(), end, block_size)
    }

    /// Keeps the blocks from `position` on from being shared with any other sequence.
    pub(crate) fn make_private(&mut self, position: u32, nonce: u64) {
        self.by_block.retain(|(at, _)| *at < position);
        self.by_block.push((position, Arc::new(BlockKeys { nonce, ..NO_KEYS })));
    }

    /// The keys at `position`, and how many blocks there are from it to the next that has any.
    #[inline]
    pub(crate) fn at(&self, position: u32) -> (Option<&Arc<BlockKeys>>, u32) {
        let (reached, ahead) =
            self.by_block.split_at(self.by_block.partition_point(|(at, _)| *at <= position));
        let here = reached.last().filter(|(at, _)| *at == position).map(|(_, keys)| keys);
        (here, ahead.first().map_or(u32::MAX, |(at, _)| at - position))
    }
}

/// Whether a cut after `num_tokens` leaves some of `span` on each side.
#[inline]
fn splits(span: &Range<u32>, num_tokens: u32) -> bool {
    span.start < num_tokens && num_tokens < span.end
}

/// The most blocks, up to `end`, that split none of `spans`, which come latest start first.
#[inline]
pub(crate) fn outside_spans(
    spans: impl Iterator<Item = Range<u32>>,
    end: u32,
    block_size: u32,
) -> u32 {
    let back_off = |end, span: Range<u32>| {
        if splits(&span, end * block_size) { span.start / block_size } else { end }
    };
    spans.fold(end, back_off)
}
