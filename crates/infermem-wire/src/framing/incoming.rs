//! An aligned buffer that grows only as bytes arrive, so that a false length cannot allocate much.

use crate::error::{ErrorKind, Result};

/// Aligned for every element type.
type Word = u128;
const WORD_BYTES: usize = size_of::<Word>();

/// What may be reserved before any input has backed it.
const FIRST_BYTES: usize = 64 << 10;
/// `Read` needs initialised memory. Zeroing this much at a time leaves it in the cache for the read.
const STEP_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Incoming {
    words: Vec<Word>,
    len_bytes: usize,
}

impl Incoming {
    pub(super) fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// Room for some of the bytes up to `total_bytes`, which is more than it has. It reserves no
    /// further ahead than the `received_bytes` that the message has delivered so far.
    pub(super) fn room(&mut self, total_bytes: usize, received_bytes: usize) -> Result<&mut [u8]> {
        let len = self.words.len();
        if self.len_bytes == len * WORD_BYTES {
            let missing = total_bytes.div_ceil(WORD_BYTES) - len;
            if self.words.capacity() == len {
                let more = missing.min(received_bytes.max(FIRST_BYTES) / WORD_BYTES);
                self.words
                    .try_reserve_exact(more)
                    .map_err(|_| ErrorKind::OutOfMemory { len_bytes: total_bytes })?;
            }
            let more = missing.min(STEP_BYTES / WORD_BYTES).min(self.words.capacity() - len);
            self.words.resize(len + more, 0);
        }
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        let end = total_bytes.min(bytes.len());
        Ok(&mut bytes[self.len_bytes..end])
    }

    /// Keeps the first `len_bytes` of the last [`room`](Self::room).
    pub(super) fn advance(&mut self, len_bytes: usize) {
        self.len_bytes += len_bytes;
    }

    pub(super) fn clear(&mut self) {
        self.len_bytes = 0;
    }
}

impl AsRef<[u8]> for Incoming {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len_bytes]
    }
}
