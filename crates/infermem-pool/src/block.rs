//! Blocks: device memory with an element count and type.

use std::fmt;
use std::ops::Deref;

use infermem_device::{ALIGNMENT_BYTES, Buffer, DType, Device};

use crate::slabs::pin_blocks;
use crate::{Error, Result};

/// The size and element type of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BlockSpec {
    /// The number of elements.
    pub num_elements: usize,
    /// Their type.
    pub dtype: DType,
}

impl BlockSpec {
    /// A block of `num_elements` of `dtype`.
    pub const fn new(num_elements: usize, dtype: DType) -> Self {
        Self { num_elements, dtype }
    }

    pub(crate) fn size_in_bytes(self) -> Result<usize> {
        self.times(self.num_elements, self.dtype.size_in_bytes())
    }

    /// The least that a block takes of its device. Even an empty one has a cost, so that no count
    /// of blocks is without a limit.
    pub(crate) fn padded_bytes(self) -> Result<usize> {
        self.times(self.size_in_bytes()?.div_ceil(ALIGNMENT_BYTES).max(1), ALIGNMENT_BYTES)
    }

    pub(crate) fn times(self, count: usize, item_bytes: usize) -> Result<usize> {
        let cause = infermem_device::Error::SizeOverflow { count, item_bytes };
        count.checked_mul(item_bytes).ok_or(Error::Device { spec: self, cause })
    }
}

impl fmt::Display for BlockSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.num_elements, self.dtype)
    }
}

/// What [`PublicBlock`] and [`PrivateBlock`] have in common. Both dereference to it.
#[derive(Debug)]
pub struct TensorBlock {
    payload: Buffer,
    spec: BlockSpec,
}

impl TensorBlock {
    fn new(device: &Device, spec: BlockSpec, role: &str, is_pinned: bool) -> Result<Self> {
        let allocate = if is_pinned { Device::alloc_pinned } else { Device::alloc };
        let payload = allocate(device, spec.size_in_bytes()?, &format!("{role} block of {spec}"));
        Ok(Self { payload: payload.map_err(|cause| Error::Device { spec, cause })?, spec })
    }

    /// Its memory. [`Buffer::typed`] gives it as elements.
    #[inline]
    pub fn payload(&self) -> &Buffer {
        &self.payload
    }

    /// Its size and element type.
    pub fn spec(&self) -> BlockSpec {
        self.spec
    }

    /// The number of its elements.
    pub fn num_elements(&self) -> usize {
        self.spec.num_elements
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.payload.device()
    }

    /// The number of elements × the size of one.
    pub fn size_in_bytes(&self) -> usize {
        self.payload.len_bytes()
    }
}

/// The pool number of a block that was made on its own.
pub(crate) const NO_POOL: u64 = 0;

/// What is behind a [`PublicBlock`].
#[derive(Debug)]
struct Public {
    block: TensorBlock,
    pool: u64,
    id: usize,
}

/// One of a pool's uniform blocks, which users borrow in turn. It keeps its last user's bytes.
///
/// Dropping it frees its memory, and its pool goes on counting it as used. Blocks that share a
/// [pinned slab](crate::MemoryPool::pinned) are freed together, when the last of them is dropped.
#[derive(Debug)]
#[must_use = "a dropped block does not go back to its pool"]
// Boxed so that popping and freeing move one word.
pub struct PublicBlock(Box<Public>);

impl PublicBlock {
    /// Allocates a block that belongs to no pool.
    pub fn new(device: &Device, spec: BlockSpec) -> Result<Self> {
        let block = TensorBlock::new(device, spec, "public", false)?;
        Ok(Self(Box::new(Public { block, pool: NO_POOL, id: 0 })))
    }

    /// Allocates all the public blocks of a pool, in the order of their ids.
    pub(crate) fn all_in_pool(
        device: &Device,
        spec: BlockSpec,
        is_pinned: bool,
        pool: u64,
        num_blocks: usize,
    ) -> Result<Vec<Self>> {
        let (block_bytes, label) = (spec.size_in_bytes()?, format!("public block of {spec}"));
        let payloads = if is_pinned {
            pin_blocks(device, block_bytes, num_blocks, &label)
        } else {
            (0..num_blocks).map(|_| device.alloc(block_bytes, &label)).collect()
        };
        let payloads = payloads.map_err(|cause| Error::Device { spec, cause })?;
        let blocks = payloads.into_iter().map(|payload| TensorBlock { payload, spec });
        Ok(blocks.zip(0..).map(|(block, id)| Self(Box::new(Public { block, pool, id }))).collect())
    }

    /// Its number among its pool's public blocks, from 0.
    #[inline]
    pub fn id(&self) -> usize {
        self.0.id
    }

    #[inline]
    pub(crate) fn pool(&self) -> u64 {
        self.0.pool
    }
}

impl Deref for PublicBlock {
    type Target = TensorBlock;

    #[inline]
    fn deref(&self) -> &TensorBlock {
        &self.0.block
    }
}

/// A block that one user keeps for good. It starts zeroed.
///
/// Its memory is freed once the block and every clone of its payload are dropped.
#[derive(Debug)]
pub struct PrivateBlock(TensorBlock);

impl PrivateBlock {
    /// Allocates a block that belongs to no pool.
    pub fn new(device: &Device, spec: BlockSpec) -> Result<Self> {
        Self::in_pool(device, spec, false)
    }

    pub(crate) fn in_pool(device: &Device, spec: BlockSpec, is_pinned: bool) -> Result<Self> {
        TensorBlock::new(device, spec, "private", is_pinned).map(Self)
    }
}

impl Deref for PrivateBlock {
    type Target = TensorBlock;

    fn deref(&self) -> &TensorBlock {
        &self.0
    }
}
