//! Buffers cut from private blocks of the pool, and their first use.

use std::array;

use anyhow::Result;
use infermem::device::{ALIGNMENT_BYTES, Buffer, Stream};
use infermem::dtype::DType;
use infermem::pool::{BlockSpec, MemoryPool};

/// Aligned buffers of `lens` elements, in one new block that lives as long as any of them.
///
/// Sharing makes a block large enough for huge pages, and a launch has fewer allocations to guard.
pub fn allocate<const N: usize>(
    pool: &mut MemoryPool,
    dtype: DType,
    lens: [usize; N],
) -> Result<[Buffer; N]> {
    let lens_bytes = lens.map(|len| len * dtype.size_in_bytes());
    let padded = |len_bytes: &usize| len_bytes.next_multiple_of(ALIGNMENT_BYTES);
    let num_elements = lens_bytes.iter().map(padded).sum::<usize>() / dtype.size_in_bytes();
    pool.allocate_private_blocks([BlockSpec::new(num_elements, dtype)])?;
    let mut rest = pool.get_private_block(num_elements, dtype)?.payload().clone();
    let mut buffers = array::from_fn(|_| rest.clone());
    for (buffer, len_bytes) in buffers.iter_mut().zip(lens_bytes) {
        (*buffer, rest) = (rest.slice(..len_bytes)?, rest.slice(padded(&len_bytes)..)?);
    }
    Ok(buffers)
}

/// Zeroes the huge page that a new buffer starts with, which any first request would fault in.
///
/// Unlike a GPU's, the host's memory appears only as it is touched. For all the tensors of a cache,
/// that takes longer than many steps, and belongs with loading the model.
pub fn warm_up(buffer: &Buffer, stream: &Stream) -> Result<()> {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    Ok(stream.memset(&buffer.slice(..buffer.len_bytes().min(HUGE_PAGE_BYTES))?, 0)?)
}
