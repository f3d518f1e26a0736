//! What a decode keeps track of, and the limits that it enforces on the way.

use bytes::Bytes;
use serde::de::DeserializeSeed;
use smallvec::SmallVec;

use super::read::{Reader, Token, truncated};
use crate::error::Result;
use crate::limits::Depth;

pub(super) struct Deserializer<'de> {
    pub(super) reader: Reader<'de>,
    pub(super) depth: Depth,
    pub(super) header: &'de Bytes,
    /// Frames 1 and up.
    pub(super) tensor_frames: &'de [Bytes],
    /// A bit for each of `tensor_frames` that a tensor has taken.
    taken: SmallVec<[u64; 2]>,
    /// How many more elements arrays and maps may declare. Each element has a first byte of its own,
    /// so all of them together cannot outnumber the header's bytes. Checking each length against the
    /// rest of the input alone would let every level of nesting reserve memory for the same bytes.
    undeclared: usize,
}

impl<'de> Deserializer<'de> {
    #[inline]
    pub(super) fn new(header: &'de Bytes, tensor_frames: &'de [Bytes], max_depth: usize) -> Self {
        Self {
            reader: Reader::new(header),
            depth: Depth::new(max_depth),
            header,
            tensor_frames,
            taken: SmallVec::from_elem(0, tensor_frames.len().div_ceil(64)),
            undeclared: header.len(),
        }
    }

    /// Deserializes the next value, and gives its offset to an error that has none.
    #[inline(always)]
    pub(super) fn located<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let start = self.reader.position();
        seed.deserialize(self).map_err(|error| error.at(start))
    }

    /// Enters an array or a map that declares this many values, keys included.
    #[inline(always)]
    pub(super) fn enter(&mut self, num_values: usize) -> Result<()> {
        let available = self.undeclared.min(self.reader.remaining());
        if num_values > available {
            return Err(truncated(num_values, available));
        }
        self.undeclared -= num_values;
        self.depth.enter()
    }

    /// Passes over values without building them.
    pub(super) fn skip(&mut self, num_values: usize) -> Result<()> {
        for _ in 0..num_values {
            let start = self.reader.position();
            self.skip_one().map_err(|error| error.at(start))?;
        }
        Ok(())
    }

    #[inline]
    fn skip_one(&mut self) -> Result<()> {
        let num_values = match self.reader.token()? {
            Token::Array(len) => len,
            Token::Map(len) => len.saturating_mul(2),
            _ => return Ok(()),
        };
        self.enter(num_values)?;
        self.skip(num_values)?;
        self.depth.leave();
        Ok(())
    }

    /// The index in the message of the first frame that no tensor has taken.
    pub(super) fn unused_frame(&self) -> Option<usize> {
        let is_unused = |slot: &usize| self.taken[slot / 64] >> (slot % 64) & 1 == 0;
        (0..self.tensor_frames.len()).find(is_unused).map(|slot| slot + 1)
    }

    /// Marks one of `tensor_frames` as taken, and says whether it was free.
    #[inline]
    pub(super) fn take_frame(&mut self, slot: usize) -> bool {
        let (word, bit) = (&mut self.taken[slot / 64], 1 << (slot % 64));
        let free = *word & bit == 0;
        *word |= bit;
        free
    }
}
