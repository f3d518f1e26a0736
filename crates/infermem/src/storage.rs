//! The bytes of the cache on one device.

use crate::{
    DType, KvLayout,
    device::{self, Buffer, CopyRange, Stream},
    grouping::Grouping,
    kv::BlockCopy,
};

/// One of a layer's tensors, for its kernels. The first dimension is the block id.
#[derive(Clone, Debug)]
pub struct KvTensor {
    buffer: Buffer,
    dtype: DType,
    shape: Vec<usize>,
    block_stride_bytes: usize,
}

impl KvTensor {
    /// The memory, from the first element on.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The dimensions, as its [`KvFormat`](crate::KvFormat) lists them. The first counts the null
    /// block too.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance between blocks. Each block is contiguous, and so is the whole tensor unless
    /// the model has recurrent layers.
    pub fn block_stride_bytes(&self) -> usize {
        self.block_stride_bytes
    }
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) stream: Stream,
    /// Each buffer, with the bytes that a block takes in it.
    buffers: Vec<(Buffer, usize)>,
    pub(crate) layers: Vec<Vec<KvTensor>>,
    ranges: Vec<CopyRange>,
}

impl Shard {
    /// `buffers` are those of [`KvLayout::buffer_block_bytes`], each with room for `num_ids` blocks.
    pub(crate) fn new(
        stream: Stream,
        buffers: Vec<(Buffer, usize)>,
        layout: &KvLayout,
        grouping: &Grouping,
        num_ids: usize,
    ) -> device::Result<Self> {
        let per_layer = buffers.len() / grouping.layers_per_group;
        let mut layers = Vec::with_capacity(layout.layers().len());
        for (layer, &(_, place)) in layout.layers().iter().copied().zip(&grouping.places) {
            let (mut tensors, mut offset) = (Vec::new(), 0);
            for (index, piece) in layout.pieces(layer).into_iter().enumerate() {
                let (buffer, block_stride_bytes) = &buffers[place * per_layer + index % per_layer];
                tensors.push(KvTensor {
                    buffer: buffer.slice(offset..num_ids * block_stride_bytes)?,
                    dtype: piece.dtype,
                    shape: [&[num_ids], &piece.shape[..]].concat(),
                    block_stride_bytes: *block_stride_bytes,
                });
                if per_layer == 1 {
                    offset += piece.len_bytes();
                }
            }
            layers.push(tensors);
        }
        Ok(Self { stream, buffers, layers, ranges: Vec::new() })
    }

    /// Queues the copies, as one batch a buffer.
    pub(crate) fn copy_blocks(&mut self, copies: &[BlockCopy]) -> device::Result<()> {
        for (buffer, len) in &self.buffers {
            let range = |copy: &BlockCopy| {
                CopyRange::new(copy.source.index() * len, copy.destination.index() * len, *len)
            };
            self.ranges.clear();
            self.ranges.extend(copies.iter().map(range));
            self.stream.copy_ranges(buffer, buffer, &self.ranges)?;
        }
        Ok(())
    }
}
