//! What a request looks up: its tokens, and everything else that its K and V depend on.

mod keys;

use std::{num::NonZeroUsize, ops::Range, sync::Arc};

use sha2::{Digest as _, Sha256};

pub use self::keys::BlockKeys;
pub(crate) use self::keys::{EncoderKey, Keys, outside_spans};
use crate::{KvError, MAX_SEQUENCE_TOKENS, shape::Shape};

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
    max_hit_tokens: usize,
}

impl<'a> Prompt<'a> {
    /// A prompt of these token ids, with no keys.
    pub fn new(tokens: &'a [u32]) -> Self {
        Self {
            tokens,
            adapter: None,
            salt: None,
            media: &[],
            is_resumed: false,
            max_hit_tokens: usize::MAX,
        }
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
    /// Media has a key only if it is listed here, or [added](crate::KvManager::add_media) later.
    pub fn media(self, media: &'a [Media]) -> Self {
        Self { media, ..self }
    }

    /// Marks a preempted request that is admitted again. The [statistics](crate::Stats) leave it
    /// out, since finding its own blocks is no saving. Do not mark one that never committed a
    /// token: it has not been counted yet.
    pub fn resumed(self, is_resumed: bool) -> Self {
        Self { is_resumed, ..self }
    }

    /// Serves at most this many tokens from the cache, as when the prompt's log probabilities are
    /// wanted. What the request computes is cached as usual.
    pub fn max_hit_tokens(self, max_hit_tokens: usize) -> Self {
        Self { max_hit_tokens, ..self }
    }

    /// The token ids.
    pub fn tokens(&self) -> &'a [u32] {
        self.tokens
    }

    /// Checks the prompt, and files each key under the first block that it affects.
    pub(crate) fn keys(&self, shape: &Shape) -> Result<Keys, KvError> {
        let num_tokens = self.tokens.len();
        if num_tokens == 0 {
            return Err(KvError::EmptyPrompt);
        }
        if num_tokens > MAX_SEQUENCE_TOKENS {
            return Err(KvError::TooLong { num_tokens });
        }
        let mut keys = Keys::new(self.adapter, self.salt, self.media)?;
        // In order, so that each is filed at the end.
        let mut media: Vec<&Media> = self.media.iter().collect();
        media.sort_by_key(|&media| media.rank());
        for media in media {
            let Range { start, end } = media.span;
            if start >= end || end > num_tokens {
                return Err(KvError::BadMediaSpan { start, end, num_tokens });
            }
            keys.add(media, shape);
        }
        Ok(keys)
    }
}

/// What admission needs to know of a prompt, besides its tokens and keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) prompt_tokens: usize,
    pub(crate) is_resumed: bool,
    pub(crate) max_hit_tokens: usize,
}

impl From<Prompt<'_>> for Request {
    #[inline]
    fn from(prompt: Prompt<'_>) -> Self {
        let Prompt { tokens, is_resumed, max_hit_tokens, .. } = prompt;
        Self { prompt_tokens: tokens.len(), is_resumed, max_hit_tokens }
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
    is_bidirectional: bool,
    encoder_tokens: usize,
}

impl Media {
    /// `span` counts tokens from the start of the prompt.
    pub fn new(span: Range<usize>, digest: &[u8]) -> Self {
        Self { span, digest: digest.into(), is_bidirectional: false, encoder_tokens: 0 }
    }

    /// The spans for tokens that are given as embeddings of `token_bytes` each, from `first_token`
    /// on. Give those tokens any fixed id.
    ///
    /// There is a span for each block, with a SHA-256 digest of its bytes, so that prompts share
    /// as many blocks as their embeddings agree in.
    ///
    /// ```
    /// use std::num::NonZeroUsize;
    /// use infermem_kv::{Media, Prompt};
    ///
    /// let [token_bytes, block_size] = [8, 4].map(|n| NonZeroUsize::new(n).unwrap());
    /// let spans = Media::embeddings(0, &[7; 10 * 8], token_bytes, block_size);
    /// let prompt = Prompt::new(&[0; 10]).media(&spans);
    /// assert_eq!(spans[2].span(), 8..10);
    /// ```
    pub fn embeddings(
        first_token: usize,
        mut bytes: &[u8],
        token_bytes: NonZeroUsize,
        block_size: NonZeroUsize,
    ) -> Vec<Self> {
        let (mut spans, mut start) = (Vec::new(), first_token);
        while !bytes.is_empty() {
            let room_bytes =
                (block_size.get() - start % block_size).saturating_mul(token_bytes.get());
            let (block, rest) = bytes.split_at(room_bytes.min(bytes.len()));
            let end = start.saturating_add(block.len().div_ceil(token_bytes.get()));
            spans.push(Self::new(start..end, &Sha256::digest(block)));
            (start, bytes) = (end, rest);
        }
        spans
    }

    /// Marks a span whose tokens attend to each other both ways, as Gemma 3's images do. No hit
    /// ends inside it, and no step of the engine's may.
    #[must_use]
    pub fn bidirectional(self) -> Self {
        Self { is_bidirectional: true, ..self }
    }

    /// Marks an input that [cross attention](crate::Group::Cross) reads, as this many tokens of an
    /// encoder's output. The span starts at the first token that attends to it: Llama Vision's image
    /// token, or token 0 for Whisper.
    #[must_use]
    pub fn encoded(self, encoder_tokens: usize) -> Self {
        Self { encoder_tokens, ..self }
    }

    /// Whether it is [`bidirectional`](Self::bidirectional).
    pub fn is_bidirectional(&self) -> bool {
        self.is_bidirectional
    }

    /// The tokens that it is [`encoded`](Self::encoded) as, or 0.
    pub fn encoder_tokens(&self) -> usize {
        self.encoder_tokens
    }

    /// The order of spans in a key, which does not depend on the order in which they were given.
    fn rank(&self) -> impl Ord {
        (self.span.start, self.span.end, &self.digest, self.is_bidirectional, self.encoder_tokens)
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
