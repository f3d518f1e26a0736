//! Tensors packed on the host.

use std::sync::atomic::{AtomicU64, Ordering};

use infermem_device::{ALIGNMENT_BYTES, Buffer, Device, Element};

use super::{Error, Result};

/// Names a tensor in a [`Chunk`], wherever that chunk is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    pub(super) chunk: u64,
    start_bytes: usize,
    pub(super) end_bytes: usize,
}

impl TensorId {
    /// Its bytes in any copy of its chunk.
    pub(super) fn within(self, copy: &Buffer) -> Result<Buffer> {
        Ok(copy.slice(self.start_bytes..self.end_bytes)?)
    }
}

/// Read-only tensors that go to the device together, in one copy.
///
/// It keeps their home copy in pinned host memory, each aligned to 256 bytes. The
/// [module page](super) has an example.
#[derive(Debug)]
pub struct Chunk {
    pub(super) number: u64,
    home: Buffer,
    len_bytes: usize,
}

impl Chunk {
    /// An empty chunk for `device`.
    pub fn new(device: &Device, capacity_bytes: usize) -> Result<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let home = device.alloc_pinned(capacity_bytes, "home of a chunk")?;
        Ok(Self { number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed), home, len_bytes: 0 })
    }

    /// The least capacity that holds tensors of these sizes in this order, capped at `usize::MAX`.
    pub fn capacity_for(lens_bytes: impl IntoIterator<Item = usize>) -> usize {
        lens_bytes.into_iter().fold(0, |end, len_bytes| padded(end).saturating_add(len_bytes))
    }

    /// Copies a tensor in behind the others. On an error the chunk is as it was.
    pub fn push<T: Element>(&mut self, values: &[T]) -> Result<TensorId> {
        let (len_bytes, capacity_bytes) = (size_of_val(values), self.capacity_bytes());
        if len_bytes > capacity_bytes {
            return Err(Error::TensorTooLarge { needed_bytes: len_bytes, capacity_bytes });
        }
        let end_bytes = Self::capacity_for([self.len_bytes, len_bytes]);
        if end_bytes > capacity_bytes {
            return Err(Error::ChunkFull { needed_bytes: end_bytes, capacity_bytes });
        }
        let id = TensorId { chunk: self.number, start_bytes: end_bytes - len_bytes, end_bytes };
        id.within(&self.home)?.map_mut(|home: &mut [T]| home.copy_from_slice(values))?;
        self.len_bytes = end_bytes;
        Ok(id)
    }

    /// A tensor's home copy. It can stand in for the device's copy while a graph is recorded.
    pub fn home(&self, tensor: TensorId) -> Result<Buffer> {
        if tensor.chunk != self.number {
            return Err(Error::UnknownTensor);
        }
        tensor.within(&self.home)
    }

    /// The bytes that a load copies: its tensors and the padding between them.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The most that it can hold.
    pub fn capacity_bytes(&self) -> usize {
        self.home.len_bytes()
    }

    pub(super) fn contents(&self) -> Result<Buffer> {
        Ok(self.home.slice(..self.len_bytes)?)
    }
}

fn padded(len_bytes: usize) -> usize {
    len_bytes.checked_next_multiple_of(ALIGNMENT_BYTES).unwrap_or(usize::MAX)
}
