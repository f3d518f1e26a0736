//! The names of stored blocks. Stored data depends on everything that is hashed here.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

/// Everything that a block's bytes depend on, apart from its tokens: the model's fingerprint and
/// the layout of its cache. Blocks of different namespaces never share a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespace([u8; 32]);

impl Namespace {
    /// The namespace that these parts describe, in this order.
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Sha256::new_with_prefix(b"infermem namespace 1");
        for part in parts {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }

    /// Its digest.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key of one shard's block of one layer group, given a cryptographic digest of the tokens
    /// and keys of the prefix that ends with it.
    pub fn key(&self, prefix_digest: &[u8; 32], group: usize, shard: usize) -> Key {
        let hasher = Sha256::new_with_prefix(self.0).chain_update(prefix_digest);
        let place = [group, shard].map(|index| (index as u64).to_le_bytes());
        Key(hasher.chain_update(place.as_flattened()).finalize().into())
    }
}

/// Names the bytes of one block: equal keys mean equal contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key([u8; 32]);

/// What [`Key::checksum`] gives.
pub type Checksum = [u8; 16];

impl Key {
    /// The key with these bytes, which must be a cryptographic digest.
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Its first 64 bits, by which events name a stored block. A collision there does no harm.
    pub fn tag(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }

    /// Detects damage to `bytes`, and bytes that belong to another key. It is XXH3-128 of this key
    /// followed by XXH3-128 of `bytes`, both little-endian, and is no defence against forgery.
    pub fn checksum(&self, bytes: &[u8]) -> Checksum {
        let mut both = [0; 48];
        both[..32].copy_from_slice(&self.0);
        both[32..].copy_from_slice(&XxHash3_128::oneshot(bytes).to_le_bytes());
        XxHash3_128::oneshot(&both).to_le_bytes()
    }
}

/// In lower-case hexadecimal.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
