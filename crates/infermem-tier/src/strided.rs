//! Where an engine keeps its blocks.

use infermem_device::Buffer;

/// One of the buffers that hold a share of every block.
#[derive(Clone, Debug)]
pub struct StridedBuffer {
    buffer: Buffer,
    block_bytes: usize,
    stride_bytes: usize,
}

impl StridedBuffer {
    /// A buffer in which block `i` has the `block_bytes` that start at `i * stride_bytes`. Buffers
    /// with the same stride may lie in each other's gaps.
    pub fn new(buffer: Buffer, block_bytes: usize, stride_bytes: usize) -> Self {
        Self { buffer, block_bytes, stride_bytes }
    }

    /// The memory.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The bytes that one block has in it.
    pub fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    /// The distance between its blocks.
    pub fn stride_bytes(&self) -> usize {
        self.stride_bytes
    }
}
