//! The bytes of the cache on one device.

use crate::{
    DType, Device, KvLayout,
    device::{self, Buffer, CopyRange, Reservation, Stream},
    kv::BlockCopy,
};

/// What the cache's memory is called in statistics and leak reports.
pub(crate) const LABEL: &str = "KV cache";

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

/// One of the buffers of [`KvLayout::buffer_block_bytes`].
#[derive(Debug)]
pub(crate) struct Slab {
    buffer: Buffer,
    block_bytes: usize,
    /// The addresses that it can grow into, if it can be resized.
    reservation: Option<Reservation>,
}

impl Slab {
    pub(crate) fn fixed(buffer: Buffer, block_bytes: usize) -> Self {
        Self { buffer, block_bytes, reservation: None }
    }

    /// A slab with no memory yet, and addresses for `max_ids` blocks.
    pub(crate) fn resizable(
        device: &Device,
        block_bytes: usize,
        max_ids: usize,
    ) -> device::Result<Self> {
        let reservation = device.reserve(block_bytes.saturating_mul(max_ids), LABEL)?;
        Ok(Self { buffer: reservation.buffer(..0)?, block_bytes, reservation: Some(reservation) })
    }
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) stream: Stream,
    slabs: Vec<Slab>,
    layout: KvLayout,
    pub(crate) layers: Vec<Vec<KvTensor>>,
    ranges: Vec<CopyRange>,
}

impl Shard {
    pub(crate) fn new(
        stream: Stream,
        slabs: Vec<Slab>,
        layout: KvLayout,
        num_ids: usize,
    ) -> device::Result<Self> {
        let mut shard = Self { stream, slabs, layout, layers: Vec::new(), ranges: Vec::new() };
        shard.map(num_ids)?;
        shard.expose(num_ids)?;
        Ok(shard)
    }

    /// Makes sure that there is memory for `num_ids` blocks.
    pub(crate) fn map(&mut self, num_ids: usize) -> device::Result<()> {
        self.reservations(num_ids).try_for_each(|(reservation, end)| reservation.map(..end))
    }

    /// Gives back the memory beyond `num_ids` blocks, and tells whether none of it is still in use.
    pub(crate) fn unmap(&mut self, num_ids: usize) -> bool {
        let outcomes =
            self.reservations(num_ids).map(|(reservation, end)| reservation.unmap(end..));
        outcomes.filter(Result::is_err).count() == 0
    }

    /// Each reservation, with the end of the pages that `num_ids` blocks take in it.
    fn reservations(&mut self, num_ids: usize) -> impl Iterator<Item = (&mut Reservation, usize)> {
        self.slabs.iter_mut().filter_map(move |slab| {
            let reservation = slab.reservation.as_mut()?;
            let end = (num_ids * slab.block_bytes).next_multiple_of(reservation.page_bytes());
            Some((reservation, end))
        })
    }

    /// Makes the layers' tensors cover `num_ids` blocks, which have memory.
    pub(crate) fn expose(&mut self, num_ids: usize) -> device::Result<()> {
        for slab in &mut self.slabs {
            if let Some(reservation) = &slab.reservation {
                slab.buffer = reservation.buffer(..num_ids * slab.block_bytes)?;
            }
        }
        let grouping = self.layout.grouping();
        let per_layer = self.slabs.len() / grouping.layers_per_group;
        self.layers.clear();
        for (&layer, &(_, place)) in self.layout.layers().iter().zip(&grouping.places) {
            let (mut tensors, mut offset) = (Vec::new(), 0);
            for (index, piece) in self.layout.pieces(layer).into_iter().enumerate() {
                let slab = &self.slabs[place * per_layer + index % per_layer];
                tensors.push(KvTensor {
                    buffer: slab.buffer.slice(offset..num_ids * slab.block_bytes)?,
                    dtype: piece.dtype,
                    shape: [&[num_ids], &piece.shape[..]].concat(),
                    block_stride_bytes: slab.block_bytes,
                });
                if per_layer == 1 {
                    offset += piece.len_bytes();
                }
            }
            self.layers.push(tensors);
        }
        Ok(())
    }

    /// Each buffer, with the bytes that a block has in it.
    pub(crate) fn slabs(&self) -> Vec<(Buffer, usize)> {
        self.slabs.iter().map(|slab| (slab.buffer.clone(), slab.block_bytes)).collect()
    }

    /// Queues the copies, as one batch a buffer.
    pub(crate) fn copy_blocks(&mut self, copies: &[BlockCopy]) -> device::Result<()> {
        for Slab { buffer, block_bytes: len, .. } in &self.slabs {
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
