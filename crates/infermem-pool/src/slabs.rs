//! Many pinned blocks from few allocations.
//!
//! Pinning is slow, and each pinned allocation is a mapping of the process, of which Linux allows
//! 65,530 by default. So a pool pins large slabs and cuts them into blocks.

#![allow(unsafe_code)]

use infermem_device::{ALIGNMENT_BYTES, Buffer, Device, Result};

/// A slab has the fewest blocks that reach this size, or those that are left.
const SLAB_BYTES: usize = 1 << 30;
/// Up to this many blocks are quick to pin one by one, and each can then be freed alone.
const MAX_SEPARATE_BLOCKS: usize = 32;

/// Allocates zeroed, pinned blocks. A slab is freed when the last of its blocks is dropped.
///
/// The caller has checked that the size of all the blocks, with padding, does not overflow.
pub(crate) fn pin_blocks(
    device: &Device,
    block_bytes: usize,
    num_blocks: usize,
    label: &str,
) -> Result<Vec<Buffer>> {
    if num_blocks <= MAX_SEPARATE_BLOCKS || block_bytes == 0 {
        return (0..num_blocks).map(|_| device.alloc_pinned(block_bytes, label)).collect();
    }
    let stride_bytes = block_bytes.next_multiple_of(ALIGNMENT_BYTES);
    let mut blocks = Vec::new();
    while blocks.len() < num_blocks {
        let count = SLAB_BYTES.div_ceil(stride_bytes).min(num_blocks - blocks.len());
        let slab = device.alloc_pinned(count * stride_bytes, label)?;
        for address in (0..count).map(|index| slab.address() + index * stride_bytes) {
            // Adopt each block instead of slicing the slab. Slices would share the slab's claim, so
            // a copy to one block would hold up copies to all the others.
            // SAFETY: the block's bytes are inside the slab, which is zeroed. The block owns a
            // clone of `slab`, which keeps the memory alive. Blocks do not overlap, and nothing
            // reads or writes through `slab` itself.
            blocks.push(unsafe {
                device.adopt(address, block_bytes, slab.memory_type(), label, slab.clone())
            }?);
        }
    }
    Ok(blocks)
}
