//! What a request looks up: its tokens, and everything else that its K and V depend on.

use std::{ops::Range, sync::Arc};

use crate::{KvError, MAX_SEQUENCE_TOKENS};

/// A request's tokens and keys. Only a request with the same of both gets its blocks.
///
/// ```
/// use infermem_kv::{Adapter, Media, Prompt};
///
/// let sql = Adapter::new("sql", b"digest of the adapter's weights");
/// let images = [Media::new(2..6, b"digest of the image")];
/// let prompt = Prompt::new(&[1, 2, 9, 9, 9, 9, 3]).adapter(&sql).media(&images).salt(b"tenant 7");
/// # assert_eq!(prompt.tokens().len(), 7);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Prompt<'a> {
    tokens: &'a [u32],
    adapter: Option<&'a Adapter>,
    salt: Option<&'a [u8]>,
    media: &'a [Media],
    is_resumed: bool,
}

impl<'a> Prompt<'a> {
    /// A prompt of these token ids, with no keys.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self { tokens, adapter: None, salt: None, media: &[], is_resumed: false }
    }

    /// The adapter (such as a LoRA) that the request runs under.
    pub fn adapter(self, adapter: &'a Adapter) -> Self {
        Self { adapter: Some(adapter), ..self }
    }

    /// Keeps tenants apart: only requests with the same salt share blocks, so one tenant cannot
    /// learn another's prompts from the time to the first token.
    pub fn salt(self, salt: &'a [u8]) -> Self {
        Self { salt: Some(salt), ..self }
    }

    /// The spans whose tokens are placeholders for an image, a sound or an embedding.
    ///
    /// Media has a key only if it is listed here, so a sequence that gains more must be admitted anew.
    pub fn media(self, media: &'a [Media]) -> Self {
        Self { media, ..self }
    }

    /// Marks a preempted request that is admitted again. The [statistics](crate::Stats) leave it
    /// out, since finding its own blocks is no saving.
    pub fn resumed(self, is_resumed: bool) -> Self {
        Self { is_resumed, ..self }
    }

    /// The token ids.
    pub fn tokens(&self) -> &'a [u32] {
        self.tokens
    }

    /// Checks the prompt, and files each key under the first block that it affects.
    pub(crate) fn keys(&self, block_size: u32) -> Result<Keys, KvError> {
        let num_tokens = self.tokens.len();
        if num_tokens == 0 {
            return Err(KvError::EmptyPrompt);
        }
        if num_tokens > MAX_SEQUENCE_TOKENS {
            return Err(KvError::TooLong { num_tokens });
        }
        let mut keys = Vec::new();
        if self.adapter.is_some() || self.salt.is_some() {
            let (adapter, salt) = (self.adapter.cloned(), self.salt.map(Arc::from));
            keys.push((0, BlockKeys { adapter, salt, media: Vec::new(), nonce: 0 }));
        }
        let mut media: Vec<&Media> = self.media.iter().collect();
        media.sort_by_key(|&media| (media.span.start, media.span.end, &media.digest));
        for media in media {
            let Range { start, end } = media.span;
            if start >= end || end > num_tokens {
                return Err(KvError::BadMediaSpan { start, end, num_tokens });
            }
            let position = start as u32 / block_size;
            match keys.last_mut() {
                Some((last, keys)) if *last == position => keys.media.push(media.clone()),
                _ => {
                    let media = vec![media.clone()];
                    keys.push((position, BlockKeys { adapter: None, salt: None, media, nonce: 0 }));
                }
            }
        }
        Ok(Keys(keys.into_iter().map(|(position, keys)| (position, Arc::new(keys))).collect()))
    }
}

/// What the statistics need to know of a prompt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) prompt_tokens: usize,
    pub(crate) is_resumed: bool,
}

impl From<Prompt<'_>> for Request {
    #[inline]
    fn from(prompt: Prompt<'_>) -> Self {
        Self { prompt_tokens: prompt.tokens.len(), is_resumed: prompt.is_resumed }
    }
}

/// The identity of an adapter's weights. Cloning it is cheap.
///
/// A name alone is not enough: engines reload a name with other weights, and the old blocks must
/// not be served under it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Adapter {
    name: Arc<str>,
    digest: Arc<[u8]>,
}

impl Adapter {
    /// `digest` is any bytes that change whenever the weights do.
    pub fn new(name: &str, digest: &[u8]) -> Self {
        Self { name: name.into(), digest: digest.into() }
    }

    /// The adapter's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The digest of its weights.
    pub fn digest(&self) -> &[u8] {
        &self.digest
    }
}

/// A span of placeholder tokens, and the digest of the input that they stand for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Media {
    span: Range<usize>,
    digest: Arc<[u8]>,
}

impl Media {
    /// `span` counts tokens from the start of the prompt.
    pub fn new(span: Range<usize>, digest: &[u8]) -> Self {
        Self { span, digest: digest.into() }
    }

    /// The placeholder tokens.
    pub fn span(&self) -> Range<usize> {
        self.span.clone()
    }

    /// The digest of the input.
    pub fn digest(&self) -> &[u8] {
        &self.digest
    }
}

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

    /// The media spans that start in this block, in order.
    pub fn media(&self) -> &[Media] {
        &self.media
    }

    /// Whether no other request can hit this block or any after it, as after a cut inside a media
    /// span. Such keys show nothing else.
    pub fn is_private(&self) -> bool {
        self.nonce != 0
    }
}

/// A sequence's keys by block position, in order. Most sequences have none.
#[derive(Clone, Debug, Default)]
pub(crate) struct Keys(Vec<(u32, Arc<BlockKeys>)>);

impl Keys {
    pub(crate) fn is_private(&self) -> bool {
        self.iter().any(BlockKeys::is_private)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &BlockKeys> {
        self.0.iter().map(|(_, keys)| &**keys)
    }

    /// Whether a media span ends after `num_tokens`, or may.
    pub(crate) fn has_media_after(&self, num_tokens: usize) -> bool {
        self.is_private()
            || self
                .0
                .iter()
                .flat_map(|(_, keys)| &keys.media)
                .any(|media| media.span.end > num_tokens)
    }

    /// Keeps the blocks from `position` on from being shared with any other sequence.
    pub(crate) fn make_private(&mut self, position: u32, nonce: u64) {
        self.0.retain(|(at, _)| *at < position);
        self.0.push((
            position,
            Arc::new(BlockKeys { adapter: None, salt: None, media: Vec::new(), nonce }),
        ));
    }

    /// The keys at `position`, and how many blocks there are from it to the next that has any.
    #[inline]
    pub(crate) fn at(&self, position: u32) -> (Option<&Arc<BlockKeys>>, u32) {
        let (reached, ahead) = self.0.split_at(self.0.partition_point(|(at, _)| *at <= position));
        let here = reached.last().filter(|(at, _)| *at == position).map(|(_, keys)| keys);
        (here, ahead.first().map_or(u32::MAX, |(at, _)| at - position))
    }
}
