//! What the peers have in place of a cache.

use anyhow::{Result, ensure};
use infermem::Device;
use infermem::device::Buffer;

use crate::PIECE_BYTES;
use crate::rig::{pattern, seconds};

/// The peers write and read this much at a time, as the tiers do.
pub const BATCH_BYTES: usize = 8 << 20;

/// Contiguous bytes, on the same kind of pages as the cache's, and filled and checked as those are.
pub struct Plain {
    buffer: Buffer,
    round: u32,
}

impl Plain {
    pub fn new(len_bytes: usize) -> Result<Self> {
        Ok(Self { buffer: Device::host().alloc(len_bytes, "plain")?, round: 0 })
    }

    /// Makes new bytes, and gives the seconds that `save` takes with them.
    pub fn save(&mut self, save: impl FnOnce(&[u8]) -> Result<()>) -> Result<f64> {
        self.round += 1;
        self.buffer.map_mut(|words: &mut [u64]| {
            for (index, piece) in words.chunks_mut(PIECE_BYTES / 8).enumerate() {
                piece
                    .iter_mut()
                    .zip(pattern(self.round, index, PIECE_BYTES))
                    .for_each(|(to, word)| *to = word);
            }
            seconds(|| save(bytemuck::cast_slice(words)))
        })?
    }

    /// Wipes the bytes, and gives the seconds that `load` takes to put them back.
    pub fn load(&mut self, load: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<f64> {
        self.buffer.map_mut(|words: &mut [u64]| {
            words.fill(0);
            let seconds = seconds(|| load(bytemuck::cast_slice_mut(words)))?;
            for (index, piece) in words.chunks(PIECE_BYTES / 8).enumerate() {
                ensure!(
                    piece.iter().copied().eq(pattern(self.round, index, PIECE_BYTES)),
                    "the peer is wrong"
                );
            }
            Ok(seconds)
        })?
    }
}
