//! Names for blocks that leave the process.

use std::fmt;

use sha2::{Digest as _, Sha256};

use crate::BlockKeys;

/// A SHA-256 digest of a prefix that ends with a whole block: all its tokens and all its keys.
///
/// It says nothing of the model, so whatever names stored bytes must add that.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Digest([u8; 32]);

impl Digest {
    /// That of the empty prefix.
    pub(crate) const ROOT: Self = Self([0; 32]);

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// That of this prefix and one more block. `tokens` include the draft depth's, and `keys` are
    /// from [`encode_keys`].
    ///
    /// Stored blocks are found by these, so what is hashed must never change. Every field has a
    /// fixed size or starts with its length, so no two blocks give the same bytes.
    pub(crate) fn extend(&self, tokens: &[u32], keys: &[u8]) -> Self {
        let mut hasher = Sha256::new_with_prefix(self.0);
        hasher.update((tokens.len() as u32).to_le_bytes());
        for tokens in tokens.chunks(16) {
            let mut words = [0; 16];
            words.iter_mut().zip(tokens).for_each(|(word, token)| *word = token.to_le());
            hasher.update(bytemuck::cast_slice::<u32, u8>(&words[..tokens.len()]));
        }
        Self(hasher.chain_update(keys).finalize().into())
    }
}

/// The bytes that are hashed for keys that are not private.
pub(super) fn encode_keys(keys: &BlockKeys) -> Vec<u8> {
    let mut encoded = Vec::new();
    let mut field = |tag: u8, bytes: &[u8]| {
        encoded.push(tag);
        encoded.extend((bytes.len() as u64).to_le_bytes());
        encoded.extend(bytes);
    };
    if let Some(adapter) = keys.adapter() {
        field(b'A', adapter.name().as_bytes());
        field(b'W', adapter.digest());
    }
    keys.salt().inspect(|salt| field(b'S', salt));
    for media in keys.media() {
        let span = [media.span().start, media.span().end];
        field(b'P', span.map(|at| (at as u64).to_le_bytes()).as_flattened());
        field(b'M', media.digest());
        if media.is_bidirectional() {
            field(b'B', &[]);
        }
        if media.encoder_tokens() > 0 {
            field(b'E', &(media.encoder_tokens() as u64).to_le_bytes());
        }
    }
    encoded
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// What a whole block holds, in terms that mean the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BlockName {
    /// The prefix that ends with the block.
    pub digest: Digest,
    /// The layer group.
    pub group: usize,
}
