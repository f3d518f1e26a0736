//! Buffers for gathered frames.

use std::fmt;

use bytes::Bytes;

use crate::Tensor;
use crate::error::{ErrorKind, Result};

const MAX_BUFFERS: usize = 16;
const MAX_BYTES: usize = 256 << 20;

/// Keeps a share of the frames gathered last, oldest first, and reuses one once it has the only
/// share. Fresh memory costs more in page faults than the gather itself.
#[derive(Default)]
pub(super) struct Scratch {
    buffers: Vec<Bytes>,
}

impl Scratch {
    pub(super) fn gather(&mut self, tensor: &Tensor) -> Result<Bytes> {
        let len_bytes = tensor.len_bytes();
        let mut buffer = match self.take(len_bytes) {
            Some(buffer) => buffer,
            None => bytemuck::try_zeroed_vec(len_bytes)
                .map_err(|()| ErrorKind::OutOfMemory { len_bytes })?,
        };
        tensor.copy_to_slice(&mut buffer[..len_bytes])?;
        let buffer = Bytes::from(buffer);
        let frame = buffer.slice(..len_bytes);
        self.keep(buffer);
        Ok(frame)
    }

    /// A free buffer that is large enough, but not so large that a small frame would pin it.
    fn take(&mut self, len_bytes: usize) -> Option<Vec<u8>> {
        let fits = len_bytes..=len_bytes.saturating_mul(2);
        let index = self.buffers.iter().position(|b| fits.contains(&b.len()) && b.is_unique())?;
        Some(self.buffers.remove(index).into())
    }

    fn keep(&mut self, buffer: Bytes) {
        if buffer.len() > MAX_BYTES {
            return;
        }
        self.buffers.push(buffer);
        while self.buffers.len() > MAX_BUFFERS || self.len_bytes() > MAX_BYTES {
            self.buffers.remove(0);
        }
    }

    fn len_bytes(&self) -> usize {
        self.buffers.iter().map(Bytes::len).sum()
    }
}

/// Starts empty: a buffer that two encoders shared would never be free for either.
impl Clone for Scratch {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scratch").field("len_bytes", &self.len_bytes()).finish_non_exhaustive()
    }
}
