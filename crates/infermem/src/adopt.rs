//! The engine's own buffers, and whether they can hold a cache.

use crate::{
    BuildError, StridedBuffer,
    device::{Buffer, Stream},
    model::Placement,
    storage::BufferOffsets,
};

/// How many blocks a buffer holds, the null block included. The last needs no gap after it.
fn num_ids(strided: &StridedBuffer) -> usize {
    let spare_bytes = strided.buffer().len_bytes().checked_sub(strided.block_bytes());
    spare_bytes.map_or(0, |spare_bytes| spare_bytes / strided.stride_bytes() + 1)
}

fn overlap(one: &StridedBuffer, other: &StridedBuffer) -> bool {
    if one.buffer().device() != other.buffer().device() || !one.buffer().overlaps(other.buffer()) {
        return false;
    }
    let is_first = one.buffer().address() <= other.buffer().address();
    let (low, high) = if is_first { (one, other) } else { (other, one) };
    let phase = (high.buffer().address() - low.buffer().address()) % low.stride_bytes();
    let is_in_gap = low.block_bytes() <= phase && high.block_bytes() <= low.stride_bytes() - phase;
    !(low.stride_bytes() == high.stride_bytes() && is_in_gap)
}

/// Takes each shard's buffers as those that the placement lists, with no gaps.
pub(crate) fn dense(
    buffers: Vec<Buffer>,
    placement: &Placement,
    num_shards: usize,
) -> Result<Vec<StridedBuffer>, BuildError> {
    let lens = placement.buffer_block_bytes();
    BuildError::check_count("storage buffers", buffers.len(), lens.len() * num_shards)?;
    let strided = |(buffer, &len)| StridedBuffer::new(buffer, len, len);
    Ok(buffers.into_iter().zip(lens.iter().cycle()).map(strided).collect())
}

/// Checks that each shard's buffers make up a block, and hold every tensor whole and aligned.
pub(crate) fn check_fit(
    buffers: &[StridedBuffer],
    placement: &Placement,
    num_shards: usize,
) -> Result<(), BuildError> {
    let needed = buffers.len().max(1).next_multiple_of(num_shards);
    BuildError::check_count("storage buffers", buffers.len(), needed)?;
    for (buffer, strided) in buffers.iter().enumerate() {
        let (block_bytes, stride_bytes) = (strided.block_bytes(), strided.stride_bytes());
        if !(1..=stride_bytes).contains(&block_bytes) {
            return Err(BuildError::BadStride { buffer, block_bytes, stride_bytes });
        }
    }
    let per_shard = needed / num_shards;
    for (shard, buffers) in buffers.chunks(per_shard).enumerate() {
        let lens = || buffers.iter().map(StridedBuffer::block_bytes);
        let total_bytes = lens().fold(0, usize::saturating_add);
        BuildError::check_count("bytes of each block", total_bytes, placement.bytes_per_block())?;
        let offsets = BufferOffsets::new(lens());
        for layer in 0..placement.num_layers() {
            for place in placement.tensors(layer) {
                let (index, offset) = offsets.find(place);
                let strided = &buffers[index];
                let is_aligned = |bytes: usize| bytes.is_multiple_of(place.dtype.size_in_bytes());
                let reason = if offset + place.len_bytes() > strided.block_bytes() {
                    "crosses the end of a block in"
                } else if !is_aligned(strided.buffer().address() + offset)
                    || !is_aligned(strided.stride_bytes())
                {
                    "is not aligned to its elements in"
                } else {
                    continue;
                };
                let (name, buffer) = (place.name.clone(), shard * per_shard + index);
                return Err(BuildError::MisplacedTensor { layer, name, reason, buffer });
            }
        }
    }
    Ok(())
}

/// How many blocks all the buffers hold, if each is its shard's and has its bytes to itself.
pub(crate) fn count_ids(
    buffers: &[StridedBuffer],
    streams: &[Stream],
) -> Result<usize, BuildError> {
    let per_shard = buffers.len() / streams.len();
    for (second, strided) in buffers.iter().enumerate() {
        streams[second / per_shard].check_buffer(strided.buffer())?;
        if let Some(first) = buffers[..second].iter().position(|other| overlap(other, strided)) {
            return Err(BuildError::OverlappingStorage { first, second });
        }
    }
    Ok(buffers.iter().map(num_ids).min().unwrap_or(0))
}
