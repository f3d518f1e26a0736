//! vLLM's block hashes.

use std::{fmt, sync::Arc};

use sha2::{Digest as _, Sha256};

/// A hash function, by vLLM's `--prefix-caching-hash-algo`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// `sha256_cbor`.
    #[default]
    Sha256Cbor,
    /// `xxhash_cbor`, which is XXH3-128.
    XxhashCbor,
}

impl Algorithm {
    fn digest(self, input: &[u8]) -> Digest {
        match self {
            Self::Sha256Cbor => Digest::new(&Sha256::digest(input)),
            Self::XxhashCbor => Digest::new(&twox_hash::XxHash3_128::oneshot(input).to_be_bytes()),
        }
    }
}

/// The whole hash of a block and of all before it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest {
    bytes: [u8; 32],
    len: u8,
}

impl Digest {
    fn new(digest: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes[..digest.len()].copy_from_slice(digest);
        Self { bytes, len: digest.len() as u8 }
    }

    /// Its 32 bytes, or 16 from xxHash.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// The integer that stands for it in events: its last 8 bytes, big-endian.
    pub fn to_u64(&self) -> u64 {
        self.as_bytes().iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(self.as_bytes()))
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What a block's hash covers besides tokens. vLLM lists a block's keys in the order given here.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExtraKey {
    /// The adapter, in every block.
    Lora {
        /// Its name.
        name: Arc<str>,
        /// Where it was loaded from.
        path: Arc<str>,
    },
    /// An image or a sound, in every block that it overlaps.
    Media {
        /// The hash of the input.
        id: Arc<str>,
        /// Where its span starts, from the block's start. It is negative in later blocks.
        offset_tokens: i64,
    },
    /// A salt that is not empty, in the first block only.
    Salt(Arc<str>),
    /// The SHA-256 of the block's prompt embeddings.
    PromptEmbeds([u8; 32]),
}

/// Hashes blocks as vLLM 0.35.0 does.
///
/// ```
/// use infermem_events::{BlockHasher, ExtraKey};
///
/// let mut hasher = BlockHasher::default();
/// let first = hasher.hash(None, &[1, 2, 3, 4], &[ExtraKey::Salt("tenant 7".into())]);
/// let second = hasher.hash(Some(&first), &[5, 6, 7, 8], &[]);
/// assert_ne!(second, hasher.hash(None, &[5, 6, 7, 8], &[]));
/// ```
#[derive(Clone, Debug)]
pub struct BlockHasher {
    algorithm: Algorithm,
    root: Digest,
    cbor: Cbor,
}

impl Default for BlockHasher {
    /// `sha256_cbor`, with the [default seed](Self::DEFAULT_SEED).
    fn default() -> Self {
        Self::new(Algorithm::default(), Self::DEFAULT_SEED)
    }
}

impl BlockHasher {
    /// vLLM's seed for SHA-256 when `PYTHONHASHSEED` is not set. For xxHash it draws one at random.
    pub const DEFAULT_SEED: &str = "vllm-none-hash";

    /// `seed` is the text that vLLM takes from `PYTHONHASHSEED`.
    pub fn new(algorithm: Algorithm, seed: &str) -> Self {
        let mut cbor = Cbor::default();
        cbor.text(seed);
        Self { algorithm, root: algorithm.digest(&cbor.0), cbor }
    }

    /// The hash of a full block. A sequence's first has no parent.
    pub fn hash(&mut self, parent: Option<&Digest>, tokens: &[u32], keys: &[ExtraKey]) -> Digest {
        self.hash_with_lookahead(parent, tokens, keys, &[])
    }

    /// As [`hash`](Self::hash), for a block that a drafter makes depend on the tokens after it.
    pub fn hash_with_lookahead(
        &mut self,
        parent: Option<&Digest>,
        tokens: &[u32],
        keys: &[ExtraKey],
        lookahead: &[u32],
    ) -> Digest {
        let cbor = &mut self.cbor;
        cbor.0.clear();
        cbor.array(3).bytes(parent.unwrap_or(&self.root).as_bytes());
        cbor.array(tokens.len()).tokens(tokens);
        if !lookahead.is_empty() {
            cbor.array(1 + lookahead.len());
        }
        cbor.keys(keys).tokens(lookahead);
        self.algorithm.digest(&cbor.0)
    }
}

/// The few items of canonical CBOR (RFC 8949) that a block is made of.
#[derive(Clone, Debug, Default)]
struct Cbor(Vec<u8>);

impl Cbor {
    const NULL: u8 = 0xf6;

    fn keys(&mut self, keys: &[ExtraKey]) -> &mut Self {
        if keys.is_empty() {
            return self.raw(&[Self::NULL]);
        }
        keys.iter().fold(self.array(keys.len()), |cbor, key| match key {
            ExtraKey::Lora { name, path } => cbor.array(3).text("lora").text(name).text(path),
            ExtraKey::Media { id, offset_tokens } => {
                cbor.array(3).text("mm").text(id).int(*offset_tokens)
            }
            ExtraKey::Salt(salt) => cbor.array(2).text("cache_salt").text(salt),
            ExtraKey::PromptEmbeds(digest) => cbor.array(2).text("prompt_embeds").bytes(digest),
        })
    }

    fn tokens(&mut self, tokens: &[u32]) -> &mut Self {
        tokens.iter().fold(self, |cbor, &token| cbor.int(token.into()))
    }

    fn int(&mut self, value: i64) -> &mut Self {
        if value < 0 { self.head(1, !value as u64) } else { self.head(0, value as u64) }
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.head(2, bytes.len() as u64).raw(bytes)
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.head(3, text.len() as u64).raw(text.as_bytes())
    }

    fn array(&mut self, len: usize) -> &mut Self {
        self.head(4, len as u64)
    }

    #[inline]
    fn head(&mut self, major_type: u8, value: u64) -> &mut Self {
        let (first, bytes) = (major_type << 5, value.to_be_bytes());
        match value {
            0..24 => self.raw(&[first | bytes[7]]),
            24..=0xff => self.raw(&[first | 24, bytes[7]]),
            0x100..=0xffff => self.raw(&[first | 25]).raw(&bytes[6..]),
            0x1_0000..=0xffff_ffff => self.raw(&[first | 26]).raw(&bytes[4..]),
            _ => self.raw(&[first | 27]).raw(&bytes),
        }
    }

    #[inline]
    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }
}
