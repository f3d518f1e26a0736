//! The bytes of the cache on one device.

use std::mem;

use crate::{
    DType, Device, StridedBuffer,
    device::{self, Buffer, CopyPiece, CopyRange, Reservation, Stream},
    kv::{BlockCopy, BlockId},
    model::{Placement, TensorPlace},
};

/// What the cache's memory is called in statistics and leak reports.
const LABEL: &str = "KV cache";

/// One of a layer's tensors, for its kernels. The first dimension is the block id.
#[derive(Clone, Debug)]
pub struct KvTensor {
    buffer: Buffer,
    name: String,
    group: usize,
    dtype: DType,
    shape: Vec<usize>,
    block_stride_bytes: usize,
}

impl KvTensor {
    /// The memory, from the first element on.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The name of its [`Array`](crate::model::Array), or `k` or `v`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The layer group whose [`Metadata`](crate::Metadata) its kernels must use. A layer has one for
    /// each of its [spans](crate::model::Span).
    pub fn group(&self) -> usize {
        self.group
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

    /// The distance between blocks. Each block is contiguous. So is the whole tensor if the layers'
    /// tensors are all of one size, unless the engine's buffers have gaps.
    pub fn block_stride_bytes(&self) -> usize {
        self.block_stride_bytes
    }
}

/// Where a block's bytes are cut into buffers: the offset at which each buffer's share starts.
pub(crate) struct BufferOffsets(Vec<usize>);

impl BufferOffsets {
    pub(crate) fn new(block_bytes: impl Iterator<Item = usize>) -> Self {
        Self(block_bytes.scan(0, |end, len| Some(mem::replace(end, *end + len))).collect())
    }

    /// The buffer in which a tensor starts, and its offset in that buffer's share of a block.
    pub(crate) fn find(&self, place: &TensorPlace) -> (usize, usize) {
        let index = self.0.partition_point(|&start| start <= place.offset_bytes) - 1;
        (index, place.offset_bytes - self.0[index])
    }
}

/// A buffer that holds a share of every block.
#[derive(Debug)]
pub(crate) struct StorageBuffer {
    buffer: Buffer,
    block_bytes: usize,
    stride_bytes: usize,
    /// The addresses that it can grow into, if it can be resized.
    reservation: Option<Reservation>,
}

impl StorageBuffer {
    pub(crate) fn adopted(theirs: StridedBuffer) -> Self {
        let (block_bytes, stride_bytes) = (theirs.block_bytes(), theirs.stride_bytes());
        Self { buffer: theirs.buffer().clone(), block_bytes, stride_bytes, reservation: None }
    }

    pub(crate) fn fixed(
        device: &Device,
        block_bytes: usize,
        num_ids: usize,
    ) -> device::Result<Self> {
        let buffer = device.alloc(block_bytes.saturating_mul(num_ids), LABEL)?;
        Ok(Self { buffer, block_bytes, stride_bytes: block_bytes, reservation: None })
    }

    /// A buffer with no memory yet, and addresses for `max_ids` blocks.
    pub(crate) fn resizable(
        device: &Device,
        block_bytes: usize,
        max_ids: usize,
    ) -> device::Result<Self> {
        let reservation = device.reserve(block_bytes.saturating_mul(max_ids), LABEL)?;
        let buffer = reservation.buffer(..0)?;
        Ok(Self { buffer, block_bytes, stride_bytes: block_bytes, reservation: Some(reservation) })
    }
}

#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) stream: Stream,
    storages: Vec<StorageBuffer>,
    placement: Placement,
    pub(crate) layers: Vec<Vec<KvTensor>>,
    /// Always empty. Its capacity serves each batch of block copies.
    pieces: Vec<CopyPiece<'static>>,
}

impl Shard {
    pub(crate) fn new(
        stream: Stream,
        storages: Vec<StorageBuffer>,
        placement: Placement,
        num_ids: usize,
    ) -> device::Result<Self> {
        let mut shard =
            Self { stream, storages, placement, layers: Vec::new(), pieces: Vec::new() };
        shard.map(num_ids)?;
        shard.expose(num_ids)?;
        Ok(shard)
    }

    /// Makes sure that there is memory for `num_ids` blocks.
    pub(crate) fn map(&mut self, num_ids: usize) -> device::Result<()> {
        // A mapping for each page, so that shrinking by any amount frees that much.
        self.reservations(num_ids).try_for_each(|(reservation, end)| {
            reservation.map_with(..end, reservation.page_bytes())
        })
    }

    /// Gives back the memory beyond `num_ids` blocks, and tells whether none of it is still in use.
    pub(crate) fn unmap(&mut self, num_ids: usize) -> bool {
        let outcomes =
            self.reservations(num_ids).map(|(reservation, end)| reservation.unmap(end..));
        let errors = outcomes.filter_map(Result::err);
        errors.inspect(|error| tracing::debug!(%error, "KV memory stays mapped for now")).count()
            == 0
    }

    /// Each reservation, with the end of the pages that `num_ids` blocks take in it.
    fn reservations(&mut self, num_ids: usize) -> impl Iterator<Item = (&mut Reservation, usize)> {
        self.storages.iter_mut().filter_map(move |storage| {
            let reservation = storage.reservation.as_mut()?;
            let end = (num_ids * storage.block_bytes).next_multiple_of(reservation.page_bytes());
            Some((reservation, end))
        })
    }

    /// Makes the layers' tensors cover `num_ids` blocks, which have memory.
    pub(crate) fn expose(&mut self, num_ids: usize) -> device::Result<()> {
        for storage in &mut self.storages {
            if let Some(reservation) = &storage.reservation {
                storage.buffer = reservation.buffer(..num_ids * storage.block_bytes)?;
            }
        }
        let offsets = BufferOffsets::new(self.storages.iter().map(|storage| storage.block_bytes));
        let tensor = |place: &TensorPlace| {
            let (index, offset) = offsets.find(place);
            let StorageBuffer { buffer, stride_bytes, .. } = &self.storages[index];
            // The engine's buffer may end with its last block's bytes, short of a whole stride.
            let end = num_ids.saturating_mul(*stride_bytes).min(buffer.len_bytes());
            Ok(KvTensor {
                buffer: buffer.slice(offset..end)?,
                name: place.name.clone(),
                group: place.group,
                dtype: place.dtype,
                shape: [&[num_ids], &place.shape[..]].concat(),
                block_stride_bytes: *stride_bytes,
            })
        };
        let layer = |layer| self.placement.tensors(layer).iter().map(tensor).collect();
        self.layers = (0..self.placement.num_layers()).map(layer).collect::<device::Result<_>>()?;
        Ok(())
    }

    /// The buffers, as the worker takes them.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = StridedBuffer> {
        self.storages
            .iter()
            .map(|it| StridedBuffer::new(it.buffer.clone(), it.block_bytes, it.stride_bytes))
    }

    /// Queues the copies in all the buffers as one operation.
    pub(crate) fn copy_blocks(&mut self, copies: &[BlockCopy]) -> device::Result<()> {
        let mut pieces = mem::take(&mut self.pieces);
        // Copy by copy: the pieces of one copy never depend on each other, so a back end that must
        // split the batch where they do still gets long runs.
        for copy in copies {
            let (from, to) = (copy.source.index(), copy.destination.index());
            pieces.extend(self.storages.iter().map(
                |StorageBuffer { buffer, block_bytes, stride_bytes, .. }| {
                    let range =
                        CopyRange::new(from * stride_bytes, to * stride_bytes, *block_bytes);
                    CopyPiece::new(buffer, buffer, range)
                },
            ));
        }
        let outcome = self.stream.copy_pieces(&pieces);
        self.pieces = recycle(pieces);
        outcome
    }

    /// Queues the zeroing of `blocks` as two operations, however many blocks and buffers there are:
    /// the null block is zeroed where it is widest, and those zeros are copied everywhere.
    pub(crate) fn clear_blocks(&mut self, blocks: &[BlockId]) -> device::Result<()> {
        let Some(widest) = self.storages.iter().max_by_key(|storage| storage.block_bytes) else {
            return Ok(());
        };
        self.stream.memset(&widest.buffer.slice(..widest.block_bytes)?, 0)?;
        let mut pieces = mem::take(&mut self.pieces);
        // A window's table names the null block, so that is cleared in the other buffers too.
        let others = self.storages.iter().filter(|&storage| !std::ptr::eq(storage, widest));
        pieces.extend(others.map(|StorageBuffer { buffer, block_bytes, .. }| {
            CopyPiece::new(&widest.buffer, buffer, CopyRange::new(0, 0, *block_bytes))
        }));
        for block in blocks {
            pieces.extend(self.storages.iter().map(
                |StorageBuffer { buffer, block_bytes, stride_bytes, .. }| {
                    let range = CopyRange::new(0, block.index() * stride_bytes, *block_bytes);
                    CopyPiece::new(&widest.buffer, buffer, range)
                },
            ));
        }
        let outcome = self.stream.copy_pieces(&pieces);
        self.pieces = recycle(pieces);
        outcome
    }
}

/// Empties a list and ends its borrows. `collect` keeps the allocation, as the items have one size.
#[expect(clippy::unnecessary_filter_map, reason = "the items' lifetime changes")]
fn recycle(pieces: Vec<CopyPiece<'_>>) -> Vec<CopyPiece<'static>> {
    pieces.into_iter().filter_map(|_| None).collect()
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, KvCache, KvLayout, Prompt};

    #[test]
    fn block_copies_on_an_inline_stream_allocate_only_the_first_time() {
        let layout = KvLayout::new(32, 1, 8, DType::F16);
        let mut cache = KvCache::builder(&Device::host(), layout).num_blocks(2).build().unwrap();
        let parent = cache.admit(Prompt::new(&[1])).unwrap();
        cache.reserve(&parent, 1).unwrap();
        cache.commit(&parent, &[1]).unwrap();
        let fork = cache.fork(&parent).unwrap();
        cache.reserve(&fork, 1).unwrap();
        let (shard, copies) = (&mut cache.shards[0], cache.manager.pending_copies());
        let [first, second] = [(); 2].map(|()| {
            allocation_counter::measure(|| shard.copy_blocks(copies).unwrap()).count_total
        });
        assert!(first > 0 && second == 0, "{first} allocations, and then {second}");
    }
}
